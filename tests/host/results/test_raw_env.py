"""What leaves a run scores on the raw env as the run does in `eval`, or is refused."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from score_envs import Offset, Sign

from harness import api
from harness.agents import exports
from harness.config.compose import compose
from harness.errors import Refused
from harness.worker.roles.rllib_export import what_lies_between
from tests.support import ENVS

LOCAL = ["env=gym", f"env.code={ENVS}", "runtime=local", "budget=small", "eval.every_steps=0"]
PPO = ["agent=ppo", *LOCAL, "agent.normalize_observations=false", "agent.gamma=0", "agent.lr=0.003"]
PPO += ["agent.hidden=[16]", "agent.rollout_steps=256", "train.steps=2048"]
NORMALIZED = "env.wrappers=[gymnasium.wrappers.NormalizeObservation]"


def score(env, act):
    total = 0
    for seed in range(30):
        observation, _ = env.reset(seed=seed)
        for _ in range(10):
            observation, reward, *_ = env.step(act(observation))
            total += reward
    return total / 30


def from_onnx(path):
    session = onnxruntime.InferenceSession(path)
    return lambda observation: session.run(["action"], {"observation": observation[None]})[0][0]


def from_rl_module(path):
    play = exports.read_rl_module(path)
    return lambda observation: play([observation[None]])[0][0]


def as_before_wrappers_were_noted(run, copy):
    shutil.copytree(run, copy)
    for path in copy.rglob("run.json"):
        record = json.loads(path.read_text())
        del record["plan"]["footprint"]["interface"]["wrappers"]
        path.write_text(json.dumps(record))
    return copy


@pytest.fixture(scope="module")
def licensed(tmp_path_factory):
    """A run of Offset under NormalizeObservation in a sidecar, and the file that its env needs."""
    root = tmp_path_factory.mktemp("runs")
    licence = root / "licence"
    licence.touch()
    env = ["env.id=wrapped:Licensed", f"env.kwargs.licence={licence}", NORMALIZED, "env.sidecar=true"]
    return api.train([*PPO, *env, "budget.memory=2GiB", f"run.root={root}"]).path, licence


@pytest.fixture
def unlicensed(licensed):
    run, licence = licensed
    licence.unlink()
    yield run
    licence.touch()


def test_an_export_of_offset_scores_on_the_raw_env(licensed):
    done = api.export(licensed[0])
    assert done.wrappers == ["NormalizeObservation"]
    assert done.played_steps == 200
    assert score(Offset(), from_onnx(done.path)) > 9.5


def test_a_loaded_policy_scores_on_the_raw_env_and_needs_none_to_load(unlicensed):
    assert score(Offset(), api.load_policy(unlicensed).act) > 9.5


def test_an_older_run_has_its_wrappers_found_in_its_env(licensed, tmp_path):
    older = as_before_wrappers_were_noted(licensed[0], tmp_path / "older")
    assert score(Offset(), api.load_policy(older).act) > 9.5


def test_without_its_env_only_a_policy_for_the_wrapped_env_is_written(unlicensed, tmp_path):
    path = tmp_path / "policy.onnx"
    with pytest.raises(Refused, match=r"(?s)cannot be played here.*licence.*--wrapped"):
        api.export(unlicensed, ["env.sidecar=false"], output=path)
    assert not path.exists()

    api.export(unlicensed, output=path, wrapped=True)
    notes = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    statistics = json.loads(notes["statistics"])
    mean = np.float32(statistics["0.obs_rms.mean"])
    deviation = np.sqrt(np.float32(statistics["0.obs_rms.var"]))
    for act in (from_onnx(path), api.load_policy(unlicensed, wrapped=True).act):
        assert score(Offset(), lambda observation, act=act: act((observation - mean) / deviation)) > 9.5


def test_a_factorys_lambda_is_refused_unless_the_policy_is_for_the_wrapped_env(tmp_path):
    run = api.train([*PPO, "env.id=wrapped:with_lambda", f"run.root={tmp_path}"]).path
    for leave in (api.export, api.load_policy):
        with pytest.raises(Refused, match=r"TransformObservation changes observations.*wrapped=True"):
            leave(run)
    policy = api.load_policy(run, wrapped=True)
    assert score(Sign(), lambda observation: policy.act(-observation)) > 9.5


def test_a_number_that_greedy_reads_leaves_with_the_policy_even_with_no_env_at_hand(tmp_path):
    licence = tmp_path / "licence"
    licence.touch()
    agent = ["agent=custom", "agent.target=score_agents:FlipsLate", "train.steps=4000"]
    env = ["env.id=wrapped:LicensedSign", f"env.kwargs.licence={licence}"]
    run = api.train([*agent, *LOCAL, *env, f"run.root={tmp_path}"]).path
    assert score(Sign(), api.load_policy(run).act) == 10
    assert score(Sign(), from_rl_module(api.export(run, format="rlmodule").path)) == 10
    licence.unlink()
    done = api.export(run)
    assert done.played_steps == 0
    assert score(Sign(), from_onnx(done.path)) == 10


@pytest.mark.parametrize(
    ("env", "between"),
    [
        (["env=cartpole"], []),
        (["env=cartpole", "env.vector=true"], []),
        (["env=gym", "env.id=own_classes:Pair"], []),
        (["env=cartpole", "env.frame_stack=2"], ["env.frame_stack"]),
        (["env=gym", "env.id=wrapped:normalized_offset"], ["NormalizeObservation"]),
        (["env=pendulum"], ["the conversion of its actions to Box(-2.0, 2.0, (1,), float32)"]),
        (["env=gym", "env.id=FrozenLake-v1"], ["the conversion of Discrete(16) to floats"]),
    ],
)
def test_all_that_rllibs_own_module_lacks_is_named(env, between):
    assert what_lies_between(compose(["agent=rllib", "agent.algorithm=PPO", *env])) == between
