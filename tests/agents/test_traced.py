"""Updates in torch go through the compiler, and on without it where that refuses them."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn.functional import dropout

from harness.agents.recurrent import Memory, pack
from harness.agents.updates.traces import LEARNING, Traces
from harness.compiler.history import MOST_VALUES
from harness.errors import Diverged, Refused
from harness.storage import migrations
from tests.agents.batches import random_batch, spaced
from tests.inprocess import Trainer

SMALL = ["agent.hidden=[6]", "agent.activation=elu", "agent.batch_size=4", "eval.every_steps=0"]
DQN = [*SMALL, "env=cartpole", "agent.learning_starts=4", "agent.update_every_steps=2", "train.steps=30"]
CASES = [
    ["agent=dqn", "env=cartpole", "agent.prioritized=true", "agent.grad_clip=0.05"],
    ["agent=ppo", *spaced("box", "mixed"), "agent.value_clip=0.3", "agent.entropy_coeff=0.3"],
    ["agent=sac", "env=pendulum", "agent.grad_clip=0.05", "agent.learn_alpha=false"],
    ["agent=td3", "env=pendulum", "agent.target_noise=0"],
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_traced_updates_give_what_eager_ones_do(tmp_path, monkeypatch, case):
    for name in ("sample", "rsample"):  # A program draws other numbers than torch.
        monkeypatch.setattr(torch.distributions.Normal, name, lambda self, *_: self.loc + self.scale / 3)
    traced = Trainer(tmp_path / "traced", *case, *SMALL, "agent.compiled=true").parts.agent
    eager = Trainer(tmp_path / "eager", *case, *SMALL, "agent.compiled=false").parts.agent
    for seed in range(4):
        batch = random_batch(eager, 16, seed)
        torch.testing.assert_close(traced.fit(batch, 0), eager.fit(batch, 0), rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(traced.module.state_dict(), eager.module.state_dict(), atol=2e-5, rtol=0)
    for name, optimizer in traced.optimizers.items():
        torch.testing.assert_close(optimizer.save(), eager.optimizers[name].save(), atol=1e-6, rtol=1e-3)
    outputs = [each.updater.outputs(batch["obs"], exploring=True) for each in (traced, eager)]
    np.testing.assert_allclose(*outputs, atol=1e-4)


def test_a_refused_loss_trains_as_if_it_had_never_been_traced(tmp_path):
    overrides = [*DQN, "agent.learner=own_parts:Drawing"]
    refused = Trainer(tmp_path / "auto", *overrides).train()
    next_draw = np.random.random()
    assert "in torch, since A draw from numpy.random" in refused.parts.agent.describe_updates()
    assert Trainer(tmp_path / "false", *overrides, "agent.compiled=false").train().result == refused.result
    assert np.random.random() == next_draw
    with pytest.raises(Refused, match=r"agent\.compiled is true, but A draw from numpy\.random"):
        Trainer(tmp_path / "true", *overrides, "agent.compiled=true").train()


def test_a_refusal_in_the_middle_of_a_run_comes_at_the_same_step_after_a_restart(tmp_path):
    overrides = [*DQN, "callbacks=[own_agents.Branching]", "checkpoint.every_steps=10", "checkpoint.keep=3"]
    unbroken = Trainer(tmp_path, *overrides).train()
    result = unbroken.result
    assert "own_agents.py" in unbroken.parts.agent.describe_updates()
    for lost in (["30"], ["30", "20"]):
        for step in lost:
            shutil.rmtree(tmp_path / "ckpt" / step)
        assert Trainer(tmp_path, *overrides).train().result == result


def test_diverging_fails(tmp_path):
    with pytest.raises(Diverged, match=r"lower agent\.lr"):
        Trainer(tmp_path, *DQN, "agent=td3", "env=pendulum", "agent.lr=1e30").train()


class Annealed:
    def __init__(self):
        self.calls = 0
        self.share = 0.5
        self.table = np.zeros(1, np.float32)
        self.rows = 1


def annealed(state, x):
    state.calls += 1
    return dropout(x, state.share) * state.calls + torch.tensor(state.table)


def anneal(state, what):
    if what == "share":
        state.share *= 0.9
    elif what == "table":
        state.table += 1
    else:
        state.rows += 1


@pytest.mark.parametrize("what", ["share", "table", "rows"])
def test_what_keeps_changing_ends_the_compiling_at_the_same_call_whatever_restarts(what):
    def refused_at(restart_every):
        state = Annealed()
        traces = Traces(None)
        for call in range(1, 100):
            traces.call(LEARNING, "annealed", annealed, state, torch.ones(state.rows))
            if traces.refusals:
                return call
            if call % 2 == 0:
                anneal(state, what)
            if call % restart_every == 0:
                saved = traces.save()
                traces = Traces(None)
                traces.load(saved)

    unbroken = refused_at(100)
    assert 2 * MOST_VALUES < unbroken < 2 * MOST_VALUES + 4
    assert refused_at(1) == unbroken
    assert refused_at(5) == unbroken


def test_what_a_refused_trace_has_changed_is_undone():
    class State:
        table = np.zeros(1)
        generator = np.random.default_rng(0)
        total = torch.zeros(())

    def fussy(state, x):
        state.table += 1
        state.total += state.generator.random()
        return torch.zeros({float: 2}[type(x.item())])

    state = State()
    traces = Traces(None)
    assert len(traces.call(LEARNING, "fussy", fussy, state, torch.ones(()))) == 2
    assert "its trace has raised KeyError" in traces.describe()
    assert state.table == 1
    assert state.total == np.float32(np.random.default_rng(0).random())


def test_a_stored_run_that_began_in_torch_stays_there(tmp_path):
    agent = Trainer(tmp_path, *DQN).parts.agent
    stored = {key: each for key, each in agent.state_dict().items() if key != "traces"}
    migrations.checkpoint({"tracked": {"agent": {"state": stored}}}, 3)
    agent.load_state_dict(stored)
    assert agent.describe_updates().endswith("in torch, since the run began so")


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_lanes_give_the_outputs_and_gradients_of_torchs_own_layers(kind):
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    memory = Memory(kind, 3, 4)
    shapes = set()
    for longest in [1, 2, 5, 6, 6, 6]:
        for shortest in range(1, longest + 1):
            lengths = rng.integers(shortest, longest + 1, 60)
            sequences = torch.tensor(np.repeat(rng.permutation(60), lengths)[:60])
            inputs = torch.randn(60, 3, requires_grad=True)
            states = torch.randn(60, memory.state_size)
            lanes = pack(sequences, 6)
            shapes.add(lanes.rows.shape)
            outputs = memory.unroll_lanes(inputs, states, lanes), memory.unroll(inputs, states, sequences)
            torch.testing.assert_close(*outputs)
            leaves = [inputs, *memory.parameters()]
            gradients = [torch.autograd.grad(each.square().sum(), leaves) for each in outputs]
            torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert shapes == {(6, 12), (6, 20)}
