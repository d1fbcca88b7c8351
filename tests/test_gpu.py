"""On a real GPU, in local processes: `pytest -m gpu`. Each test has the card as if no other run held it."""

import json

import numpy as np
import pytest

from bootstrap import ROOT
from driver import Run
from harness import api
from harness.host.claims import gpus
from harness.testing import assert_resumes_exactly
from tests.support import ENVS, harness

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

ON_GPU = ["runtime=local", "budget.gpus=1", "budget.memory=8GiB"]
OWN = f"env=gym env.code={ENVS}"
EXAMPLES = f"env.code={ROOT / 'examples'}"
SOON = "agent.learning_starts=100 agent.batch_size=32"
SHORT = "agent.rollout_steps=128 agent.batch_size=64 agent.epochs=2"
NESTED = f"{OWN} env.id=shapes:Spaced env.kwargs.sees=nested env.ignore_state=[shapes.SPACES]"
SCRIPT = f"agent=script agent.path=on_device.py env=cartpole env.code={ENVS}"
# Each case's steps and overrides.
CASES = {
    "dqn": (
        1200,
        f"agent=dqn env=cartpole {SOON} agent.target_every_steps=70 agent.lr=[[0,1e-3],[900,1e-4]]",
    ),
    "dqn_pictures": (800, f"agent=dqn env=carla_stub {SOON}"),
    "dqn_overlap": (800, f"agent=dqn env=carla_stub {SOON} train.overlap=true train.envs=4"),
    "dqn_combinations": (800, f"agent=dqn {NESTED} env.kwargs.does=multi_discrete {SOON}"),
    "dqn_hindsight": (
        800,
        f"agent=dqn env=gym {EXAMPLES} env.id=puzzles:BitFlip agent.hindsight=future {SOON}",
    ),
    "dqn_own_module": (
        800,
        f"agent=dqn env=cartpole env.code={ENVS} {SOON} agent.module=own_classes:DroppingOut "
        "agent.model.dropout=0.2 agent.learner=own_classes:Logging",
    ),
    "ppo": (1536, f"agent=ppo env=pendulum {SHORT} train.envs=4 agent.value_clip=0.2 agent.target_kl=0.02"),
    "ppo_pictures": (768, f"agent=ppo env=carla_stub {SHORT} agent.clip=[[0,0.2],[700,0.1]]"),
    "ppo_mixed": (1024, f"agent=ppo {NESTED} env.kwargs.does=mixed {SHORT}"),
    "ppo_recurrent": (
        1536,
        f"agent=ppo env=gym {EXAMPLES} env.id=puzzles:Doors env.action_mask=true agent.recurrent=lstm "
        f"{SHORT} train.envs=4",
    ),
    "sac": (400, f"agent=sac env=pendulum {SOON}"),
    "sac_pictures": (300, f"agent=sac env=carla_stub env.kwargs.continuous=true {SOON}"),
    "td3": (500, f"agent=td3 env=pendulum {SOON} agent.layer_norm=true agent.prioritized=true"),
    "td7": (500, f"agent=td7 env=pendulum {SOON} agent.target_every_updates=50"),
    "dqn_options": (500, f"agent=dqn env=carla_stub {SOON} agent.quantiles=11 agent.random_shifts=2"),
    "sac_in_torch": (300, f"agent=sac env=pendulum {SOON} agent.compiled=false"),
    "compiled_agent": (
        500,
        f"agent=custom agent.target=sac:Sac {EXAMPLES} env=pendulum agent.settings.random_steps=100",
    ),
    "subclass": (
        1024,
        f"agent=custom agent.target=bonus:CuriousPpo {EXAMPLES} env=cartpole "
        + SHORT.replace("agent.", "agent.settings."),
    ),
    "script": (500, SCRIPT),
    "script_with_a_default_device": (300, f"{SCRIPT} agent.settings.is_default=true"),
    "sb3": (400, f"agent=script agent.path=baselines.py {EXAMPLES} env=pendulum"),
}


@pytest.fixture(autouse=True)
def _card(own_machine):
    if not gpus.find():
        pytest.skip("nvidia-smi lists no GPU.")
    own_machine("20GiB")


@pytest.mark.parametrize("case", CASES)
def test_a_killed_run_ends_with_the_same_weights(case, tmp_path):
    steps, overrides = CASES[case]
    evaluated = []
    if "agent=script" not in overrides:
        evaluated = [f"eval.every_steps={steps // 2}", "eval.episodes=1", "eval.max_steps=20"]
    assert_resumes_exactly([*overrides.split(), *evaluated, *ON_GPU], steps=steps, root=tmp_path)

    unbroken, killed = ((tmp_path / name / "metrics.csv").read_text() for name in ("unbroken", "killed"))
    assert killed == unbroken
    assert "runs in torch from now on" not in (tmp_path / "killed" / "run.log").read_text()
    assert gpus.find()[0].name in (tmp_path / "killed" / "run.json").read_text()
    assert json.loads((tmp_path / "killed" / "run.json").read_text())["plan"]["predicted_gpu_bytes"] > 0


def test_what_a_gpu_trained_plays_and_goes_on_without_one(tmp_path):
    import onnxruntime

    run = api.train([*CASES["dqn"][1].split(), *ON_GPU, "train.steps=300", f"run.root={tmp_path}"]).path
    assert harness("eval", run, "--episodes", 2).returncode == 0
    session = onnxruntime.InferenceSession(api.export(run).path)
    seen = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
    policy = api.load_policy(run)
    exported = session.run(None, {session.get_inputs()[0].name: seen})[0]
    assert list(exported) == [policy.act(each) for each in seen]

    moved = api.resume(run, ["budget.gpus=0", "train.steps=400"])
    assert moved.state == "done"
    assert moved.record.exact is False


@pytest.mark.parametrize(
    ("job", "steps", "mark"),
    [("agent=sac env=pendulum", 10_000, -250), ("agent=ppo env=cartpole", 40_000, 400)],
)
def test_an_agent_learns_on_it(job, steps, mark, tmp_path):
    run = api.train([*job.split(), *ON_GPU, f"train.steps={steps}", f"run.root={tmp_path}"]).path
    assert "run as CUDA graphs" in (run / "run.json").read_text()
    assert api.evaluate(run, episodes=20).mean_return > mark


def test_an_rllib_algorithm_learns_on_it(tmp_path):
    overrides = ["agent=rllib", "agent.algorithm=PPO", "agent.config.train_batch_size_per_learner=256"]
    overrides += ["agent.config.num_epochs=2", "env=cartpole", "train.steps=512"]
    result = api.train([*overrides, *ON_GPU, f"run.root={tmp_path}"])
    assert result.state == "done", result.message
    assert api.resume(result.path, ["train.steps=2048"]).record.steps >= 2048
    assert harness("eval", result.path, "--episodes", 1).returncode == 0


def test_doctor_updates_on_it():
    assert "An update ran on it" in harness("doctor", *ON_GPU).stdout


def test_more_than_its_memory_is_refused_by_the_plan():
    hoard = f"agent.settings.hoard_bytes={2 * gpus.find()[0].memory_bytes}"
    planned = harness("plan", *SCRIPT.split(), hoard, *ON_GPU)
    assert planned.returncode == 2
    assert "out of GPU memory" in planned.stderr


def test_the_jobs_of_a_sweep_take_turns_on_it(tmp_path):
    swept = harness(
        "-m", *CASES["dqn"][1].split()[:4], *ON_GPU, "train.steps=200", "seed=1,2", f"run.root={tmp_path}"
    )
    assert swept.returncode == 0, swept.stderr
    first, second = sorted(
        [event["time"] for event in Run(path.parent).events("start", "checkpoint")]
        for path in tmp_path.glob("*/*/events.jsonl")
    )
    assert first[-1] < second[0]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_it_sees_the_pictures_that_a_cpu_sees(dtype):
    import torch

    from harness.rl.features import _image

    stacks = np.random.default_rng(0).integers(256, size=(5, 4, 6, 7, 3)).astype(dtype)
    here, there = (_image(stacks, (1, 6, 7, 3), 1 / 255, torch.device(each)) for each in ("cpu", "cuda"))
    assert there.is_contiguous()
    assert there.cpu().equal(here)
