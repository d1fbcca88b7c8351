"""Whatever the schema accepts passes the probe and trains, or is refused with a remedy that works."""

import copy
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from gymnasium import Env, spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st
from shapes import SPACES

from harness.config.compose import compose
from harness.errors import HarnessError
from harness.host.plan import footprint
from harness.storage.folder import RunFolder
from harness.worker.roles import probe
from tests.inprocess import RecordingLink, Trainer

MOST_REMEDIES = 3
ARRAYS = [space for space in SPACES.values() if space.shape is not None]
SIMPLE = [space for space in ARRAYS if len(space.shape) < 2]
SEEN = st.sampled_from([*ARRAYS, spaces.Box(0, 255, (5, 5, 3), "uint8"), spaces.Discrete(2**20)])


class Drawn(Env):
    def __init__(self):
        self.observation_space = copy.deepcopy(self.observation_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 1.0, *(self.np_random.random(2) < 0.1), {}


def nested(leaves):
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
            | st.dictionaries(st.sampled_from("ab"), inner, min_size=1).map(spaces.Dict)
        ),
        max_leaves=3,
    )


@st.composite
def configs(draw):
    def one(key, *values):
        return f"{key}={draw(st.sampled_from(values))}"

    common = [
        one("train.envs", 1, 3, 7, 16),
        one("agent.batch_size", 1, 5, 64, 256),
        one("env.frame_stack", 1, 3),
    ]
    common += [one("agent.layer_norm", False, True), one("agent.noise_correlation", 0, 0.5)]
    common += [one("agent.compiled", "auto", "auto", False), "agent.hidden=[4]", "agent.conv_hidden=4"]
    own = [
        one("agent.rollout_steps", 1, 10, 50),
        one("agent.recurrent", "null", "null", "gru"),
        "agent.epochs=1",
    ]
    own += [one("agent.normalize_advantages", "rollout", "minibatch")]
    replay = [
        one("replay.capacity", 1, 10, 1000),
        one("agent.n_step", 1, 4),
        one("agent.prioritized", False, True),
    ]
    replay += ["agent.learning_starts=48", "agent.update_every_steps=8"]
    return draw(st.sampled_from(["dqn", "ppo", "sac", "td3"])), common, own, replay


def rehearse(folder, config):
    """Runs the real probe, in this process."""
    folder = RunFolder(folder)
    folder.path.mkdir()
    folder.make_subfolders()
    link = RecordingLink(
        folder.path, folder=str(folder.path), config=footprint.for_probe(config).for_workers(), probe=True
    )
    quick = {"MOST_ROUNDS": 1, "LEAST_ROUNDS": 1, "LEAST_STEPS": 8, "STEPS_OF_EACH": 3}
    with (
        mock.patch("harness.job.probe.leave", side_effect=SystemExit),
        mock.patch.multiple(probe, **quick),
        pytest.raises(SystemExit),
    ):
        probe.main(link)
    return link.sent[-1]["answer"]


@settings(max_examples=30)
@given(
    nested(SEEN) | SEEN.map(lambda part: spaces.Dict(a=part, words=SPACES["text"])),
    nested(st.sampled_from(SIMPLE)),
    configs(),
)
@example(
    SPACES["box"],
    SPACES["discrete"],
    ("ppo", ["train.envs=16", "agent.batch_size=256"], ["agent.rollout_steps=64"], []),
)
def test_a_config_trains_or_its_remedy_does(sees, does, drawn):
    agent, common, own, replay = drawn
    remedies = []
    with (
        mock.patch.multiple(Drawn, observation_space=sees, action_space=does, create=True),
        mock.patch("shapes.Drawn", Drawn, create=True),
    ):
        for _ in range(MOST_REMEDIES + 1):
            overrides = [
                f"agent={agent}",
                "env=gym",
                "env.id=shapes:Drawn",
                *common,
                *(own if agent == "ppo" else replay),
            ]
            overrides += [*remedies, "train.steps=70", "eval.every_steps=60", "eval.episodes=1"]
            try:
                with tempfile.TemporaryDirectory() as folder:
                    assert rehearse(Path(folder, "probe"), compose(overrides))["spec"]
                    trainer = Trainer(Path(folder, "run"), *overrides).train()
                    assert min(each.updates for each in trainer.parts.agent.optimizers.values()) > 0
                    assert trainer.sent("evaluation")
                    return
            except HarnessError as refusal:
                message = str(refusal)
                remedy = re.search(r"(?:Use|use|Set) (agent|env\.\w+)=([\w\[\]]+)", message)
                assert remedy, message
                key, value = remedy.groups()
                if key == "agent":
                    agent = value
                else:
                    remedies.append(f"{key}={value}")
    pytest.fail(f"The remedies led nowhere: {message}")
