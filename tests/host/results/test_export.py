"""An exported policy, in a process that cannot import the harness, takes the actions that evaluation took."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from games import Strict

from harness.agents import exports
from harness.envs.spec import Interface
from harness.rl.policy import Actor, portable
from harness.storage import policies
from tests.inprocess import Trainer

SPACED = ["env=gym", "env.id=shapes:Spaced"]
CASES = {
    "dqn-pictures": ["agent=dqn", "env=carla_stub", "env.kwargs.size=32"],
    "dqn-nested": ["agent=dqn", *SPACED, "env.kwargs={sees: nested, does: multi_discrete}"],
    "ppo": [
        "agent=ppo",
        *SPACED,
        "env.kwargs={sees: multi_discrete, does: multi_discrete}",
        "env.frame_stack=2",
    ],
    "ppo-continuous": ["agent=ppo", "env=pendulum", "env.leave_out=0", "env.clip_observations=0.5"],
    "sac": ["agent=sac", *SPACED, "env.kwargs={sees: channels_first, does: matrix}"],
    "td3": ["agent=td3", "env=pendulum", "agent.normalize_observations=true"],
    "td7": ["agent=td7", "env=pendulum", "agent.width=8", "agent.embedding_size=8"],
    "dqn-quantiles": ["agent=dqn", "env=cartpole", "agent.hidden=[8]", "agent.quantiles=4"],
}
WITHOUT_HARNESS = """
import pathlib, sys
import numpy as np
sys.modules["harness"] = None
for path in sorted(pathlib.Path(sys.argv[1]).glob("*.npz")):
    seen = dict(np.load(path))
    if sys.argv[2] == "onnx":
        sys.modules["torch"] = sys.modules["ray"] = None
        import onnxruntime
        (actions,) = onnxruntime.InferenceSession(path.with_suffix(".onnx")).run(["action"], seen)
    else:
        import torch
        from ray.rllib.core.rl_module import RLModule
        batch = {"obs": {name: torch.from_numpy(part) for name, part in seen.items()}}
        actions = RLModule.from_checkpoint(path.with_suffix("")).forward_inference(batch)["actions"].numpy()
    np.save(path.with_suffix(f".{sys.argv[2]}.npy"), actions)
"""


def play(trainer):
    """Plays one evaluation episode, and returns the observations and actions as the env saw them."""
    trainer.parts.evaluator.make_env()
    env = trainer.pool._clients[0].host._envs[1].env
    seen = []
    taken = []
    reset = env.reset
    step = env.step

    def noted_reset(**options):
        result = reset(**options)
        seen.append(result[0])
        return result

    def noted_step(action):
        result = step(action)
        taken.append(action)
        seen.append(result[0])
        return result

    env.reset = noted_reset
    env.step = noted_step
    trainer.parts.evaluator.play(5, 40)
    return seen[-len(taken) - 1 : -1], np.array(taken)  # A new env gets one reset before its state is set.


def stacked(seen, path, part, depth):
    for key in path:
        seen = [observation[key] for observation in seen]
    frames = np.array(seen, part.dtype).reshape(-1, *part.shape)
    places = np.maximum(0, np.arange(len(frames))[:, None] + np.arange(1 - depth, 1))
    return frames[places] if depth > 1 else frames


@pytest.mark.timeout(900)
def test_every_agents_exports_and_loaded_policy_act_as_in_evaluation(tmp_path):
    expected = {}
    for name, overrides in CASES.items():
        soon = "agent.rollout_steps=50" if name.startswith("ppo") else "agent.learning_starts=90"
        trainer = Trainer(
            tmp_path / f"run-{name}", *overrides, soon, "agent.batch_size=8", "train.steps=110"
        ).train()
        seen, expected[name] = play(trainer)
        interface = Interface(**trainer.pool.description["interface"])
        parts = trainer.config, trainer.spec, interface, policies.latest(trainer.folder)
        actor = Actor(*parts)
        policy = portable(*parts)
        np.testing.assert_allclose(
            [actor.act(observation) for observation in seen], expected[name], atol=1e-5
        )
        exports.write_onnx(policy, tmp_path / f"{name}.onnx", {})
        exports.write_rl_module(policy, tmp_path / name, {})
        depth = trainer.config.env.frame_stack
        named = zip(policy.input_names, trainer.spec.observation.items(), strict=True)
        np.savez(
            tmp_path / name,
            **{key: stacked(seen, interface.paths[own], part, depth) for key, (own, part) in named},
        )
    assert sum(len(np.unique(actions)) > 1 for actions in expected.values()) >= 4

    for kind in ("onnx", "rlmodule"):
        subprocess.run(
            [sys.executable, "-I", "-c", WITHOUT_HARNESS, tmp_path, kind], check=True, cwd=tmp_path
        )
        for name, actions in expected.items():
            found = np.load(tmp_path / f"{name}.{kind}.npy")
            assert found.shape == actions.shape
            assert found.dtype == actions.dtype
            np.testing.assert_allclose(found, actions, atol=1e-5, err_msg=f"{name} as {kind}")


@pytest.mark.parametrize(("agent", "does"), [("dqn", "several"), ("ppo", "mixed")])
def test_an_export_takes_a_mask_and_gives_each_part_of_an_action(tmp_path, agent, does):
    masked = [
        "env=gym",
        "env.id=games:Strict",
        f"env.kwargs={{source: observation, does: {does}}}",
        "env.action_mask=true",
    ]
    trainer = Trainer(tmp_path, f"agent={agent}", *masked, "train.steps=10").train()
    parts = (
        trainer.config,
        trainer.spec,
        Interface(**trainer.pool.description["interface"]),
        policies.latest(trainer.folder),
    )
    exports.write_onnx(portable(*parts), tmp_path / "policy.onnx", {})
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    actor = Actor(*parts)
    env = Strict("observation", does)
    for bad, words in (([np.nan, 0], "has a NaN"), ([0], r"the policy takes \(2,\)")):
        with pytest.raises(ValueError, match=words):
            actor.act(env.reset()[0] | {"board": bad})
    for seed in range(20):
        seen, _ = env.reset(seed=seed)
        action = actor.act(seen)
        env.step(action)
        inputs = {"observation.board": seen["board"][None], "action_mask": seen["action_mask"][None] > 0}
        named = {"action": action}
        if does == "mixed":
            named = {f"action.{name}": each for name, each in action.items()}
        for (found,), wanted in zip(session.run(list(named), inputs), named.values(), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-5)
