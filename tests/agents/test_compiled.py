"""The compiled path, beside the one through RLlib, which test_agents.py holds to RLlib's own Learner."""

import ctypes
import re

import numpy as np
import pytest
import torch

from harness.agents import Dqn
from harness.errors import Refused
from harness.kernels import library
from tests.agents.batches import random_batch, spaced
from tests.inprocess import Trainer

SMALL = ["agent.hidden=[24,7]", "agent.conv=[[5,5,2],[18,3,2],[4,2,3]]", "agent.conv_hidden=9"]
CASES = [
    ["agent=dqn", "env=cartpole"],
    ["agent=dqn", *spaced("nested", "discrete"), "agent.double=false", "agent.dueling=false"],
    ["agent=dqn", *spaced("grey", "discrete"), "env.frame_stack=4"],
    ["agent=ppo", "env=cartpole", "agent.entropy_coeff=0.3"],
    ["agent=ppo", *spaced("channels_first", "multi_discrete"), "agent.entropy_coeff=0.3"],
    ["agent=ppo", *spaced("nested", "box"), "agent.entropy_coeff=0.3"],
    ["agent=ppo", *spaced("matrix", "unbounded"), "agent.activation=relu"],
    ["agent=sac", "env=pendulum", "agent.activation=tanh", "agent.target_entropy=0.5"],
    ["agent=sac", *spaced("nested", "matrix"), "agent.grad_clip=0.05"],
    ["agent=td3", "env=pendulum"],
    ["agent=td3", *spaced("channels_first", "box"), "agent.activation=tanh", "agent.grad_clip=0.05"],
    [
        "agent=ppo",
        *spaced("box", "mixed"),
        "agent.layer_norm=true",
        "agent.value_clip=0.3",
        "agent.entropy_coeff=0.3",
        "agent.clip=[[0,0.5],[60,0.01]]",
    ],
    [
        "agent=sac",
        *spaced("nested", "box"),
        "agent.layer_norm=true",
        "agent.learn_alpha=false",
        "agent.adam_eps=1e-4",
    ],
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join(case[:4]))


def soon(case):
    is_ppo = case[0] == "agent=ppo"
    first = ["agent.rollout_steps=24", "agent.epochs=2"] if is_ppo else ["agent.learning_starts=24"]
    return [*case, *SMALL, *first, "agent.batch_size=13", "train.steps=60", "train.envs=2"]


@each_case
def test_updates_give_the_weights_metrics_and_errors_of_those_through_rllib(tmp_path, case):
    has_td_errors = case[0] != "agent=ppo"
    overrides = [*case, *SMALL]
    if has_td_errors:
        overrides.append("agent.prioritized=true")
    compiled = Trainer(tmp_path / "compiled", *overrides, "agent.compiled=true").parts.agent
    in_torch = Trainer(tmp_path / "torch", *overrides, "agent.compiled=false").parts.agent
    assert compiled.updater.IS_COMPILED
    assert not in_torch.updater.IS_COMPILED

    def fit(agent, size, seed):
        torch.manual_seed(seed)
        found = agent.fit(random_batch(agent, size, seed), 0)
        return found if has_td_errors else (found, 0)

    for seed, size in enumerate([16, 16, 5, 33]):
        metrics, td_errors = fit(compiled, size, seed)
        expected_metrics, expected_td_errors = fit(in_torch, size, seed)
        assert metrics == pytest.approx(expected_metrics, rel=1e-3, abs=1e-5)
        assert td_errors == pytest.approx(expected_td_errors, abs=1e-4)
    torch.testing.assert_close(compiled.module.state_dict(), in_torch.module.state_dict(), atol=2e-5, rtol=0)
    # Adam's step hides a gradient's scale, and its means show it.
    for name, optimizer in compiled.optimizers.items():
        torch.testing.assert_close(optimizer.means, in_torch.optimizers[name].means, atol=1e-6, rtol=1e-3)


@each_case
def test_a_short_run_acts_and_ends_as_one_through_rllib(tmp_path, case):
    runs = [Trainer(tmp_path / each, *soon(case), f"agent.compiled={each}") for each in ("true", "false")]
    compiled, in_torch = (run.train().parts.agent for run in runs)
    torch.testing.assert_close(compiled.module.state_dict(), in_torch.module.state_dict(), atol=1e-4, rtol=0)
    seen = runs[0].parts.replay.latest(20).observations
    np.testing.assert_allclose(compiled.exploit(seen), in_torch.exploit(seen), atol=1e-4)


def test_neither_the_vector_width_nor_the_threads_move_a_weight(tmp_path, monkeypatch):
    """Vectors of sixteen are tried on any CPU, as pairs of its own. AVX-512 itself is tried where it is."""

    def results(name, *more):
        wide = ["agent.hidden=[200,72]", "agent.batch_size=100", "agent.conv_hidden=48"]
        cases = enumerate(CASES[place] for place in (2, 5, 9, 12))
        return [
            Trainer(tmp_path / f"{name}{at}", *soon(case), *wide, *more).train().result for at, case in cases
        ]

    usual = results("usual")
    assert results("threads", "train.threads=3") == usual
    torch.set_num_threads(1)
    level, *narrower = library.levels()
    other = library.build(narrower[0]) if level == "x86_64_v4" else library.build(level, "-DLANES=16")
    monkeypatch.setattr(library, "load", lambda: ctypes.CDLL(str(other)))
    assert results("other") == usual


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ([], "compiled for"),
        (["agent.activation=elu"], "traced from RLlib"),
        (["agent.learner=own_classes:Indifferent"], "traced from RLlib"),
        (["agent.compiled=false"], "RLlib.*since agent.compiled is false"),
        (["agent=custom", "agent.target=own_agents:HookedDqn"], "traced from RLlib"),
        (["agent=custom", "agent.target=harness.agents:Dqn"], "compiled for"),
    ],
)
def test_a_run_says_which_path_it_takes_and_why(tmp_path, overrides, words):
    assert re.match(words, Trainer(tmp_path, "env=cartpole", *overrides).parts.updates)


def test_an_agent_with_no_compiled_updates_says_what_to_set_and_then_trains_in_torch(tmp_path, monkeypatch):
    monkeypatch.setattr(Dqn, "COMPILED_UPDATES", None)
    overrides = soon(CASES[0])
    with pytest.raises(Refused, match=r"Dqn has no compiled updates\. Set agent\.compiled=false"):
        Trainer(tmp_path / "auto", *overrides)
    agent = Trainer(tmp_path / "torch", *overrides, "agent.compiled=false").train().parts.agent
    assert agent.optimizers["q"].updates > 0
