"""TD7's update against a plain computation, its policy checkpoints, and what it refuses."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from controllers import Heater
from torch.nn.functional import elu, relu

from harness.agents import Td7
from harness.agents.td7_assessment import Assessment, Verdict
from harness.config.compose import compose
from harness.errors import Diverged, Refused
from harness.rl import agent as agents
from tests.given.runs import heater_episodes, write_dataset
from tests.inprocess import Trainer

SMALL = ["agent.width=12", "agent.embedding_size=10", "agent.batch_size=16", "agent.learning_starts=20"]
PENDULUM = ["env=pendulum", "env.kwargs.max_episode_steps=10", "eval.every_steps=0"]
TD7 = ["agent=td7", *SMALL, *PENDULUM]
CHECKPOINTS = "agent.policy_checkpoints=true"
LR = 0.01
GAMMA = 0.9


@pytest.fixture
def untraced(monkeypatch):
    """Runs the update in eager torch, since tracing it takes seconds."""
    plain = Td7.fit.__wrapped__

    def fit(*arguments, **keywords):
        tensors = [torch.tensor(each) if isinstance(each, np.ndarray) else each for each in arguments]
        return plain(*tensors, **keywords)

    monkeypatch.setattr(Td7, "fit", fit)


def layers_of(module):
    """Returns each layer as one matrix and one bias, in doubles."""
    found = []
    for layer in module.modules():
        if hasattr(layer, "bias"):
            weight = torch.cat(list(layer.weights), dim=1) if hasattr(layer, "weights") else layer.weight
            found += [weight, layer.bias]
    return [each.detach().double().requires_grad_() for each in found]


def linear(weights, number, *inputs):
    return torch.cat(inputs, dim=1) @ weights[2 * number].T + weights[2 * number + 1]


def normalized(rows):
    return rows * rows.shape[1] / rows.abs().sum(dim=1, keepdim=True)


def zs(f, s):
    return normalized(linear(f, 2, elu(linear(f, 1, elu(linear(f, 0, s))))))


def zsa(f, z, a):
    return linear(f, 5, elu(linear(f, 4, elu(linear(f, 3, z, a)))))


def policy(pi, f, s):
    hidden = linear(pi, 1, normalized(linear(pi, 0, s)), zs(f, s))
    return linear(pi, 3, relu(linear(pi, 2, relu(hidden)))).tanh()


def twin_values(q, f, s, a):
    z = zs(f, s)
    values = []
    for one in (q[:8], q[8:]):
        hidden = linear(one, 1, normalized(linear(one, 0, s, a)), z, zsa(f, z, a))
        values.append(linear(one, 3, elu(linear(one, 2, elu(hidden))))[:, 0])
    return values


def copied(weights):
    return [each.detach().clone() for each in weights]


class Paper:
    """The paper's equations, in eager torch and in doubles. It has no target noise."""

    def __init__(self, agent, imitation):
        self.f = layers_of(agent.encoder)
        self.pi = layers_of(agent.actor)
        self.q = layers_of(agent.critics)
        self.optimizers = {name: torch.optim.Adam(getattr(self, name), LR) for name in ("f", "pi", "q")}
        self.imitation = imitation
        self.fixed = copied(self.f)
        self.targets = []
        self.copy_targets()

    def copy_targets(self):
        self.target_pi = copied(self.pi)
        self.target_q = copied(self.q)
        self.target_f = self.fixed
        self.fixed = copied(self.f)
        self.limits = (min(self.targets, default=0), max(self.targets, default=0))

    def descend(self, name, loss):
        self.optimizers[name].zero_grad()
        loss.backward()
        self.optimizers[name].step()

    def update(self, number, batch, given):
        s = torch.tensor(batch.observations["observation"][:, 0]).double()
        s2 = torch.tensor(batch.next_observations["observation"][:, 0]).double()
        a = torch.tensor(batch.actions).double()
        self.descend("f", ((zsa(self.f, zs(self.f, s), a) - zs(self.f, s2).detach()) ** 2).mean())

        a2 = policy(self.target_pi, self.target_f, s2)
        later = torch.minimum(*twin_values(self.target_q, self.target_f, s2, a2)).clamp(*self.limits)
        y = torch.tensor(batch.rewards) + GAMMA * torch.where(torch.tensor(batch.terminated), 0, later)
        self.targets += y.tolist()
        errors = [(each - y).abs() for each in twin_values(self.q, self.fixed, s, a)]
        self.descend("q", sum(torch.where(each < 1, each**2 / 2, each).mean() for each in errors))

        if number % 2 == 0:
            chosen = policy(self.pi, self.fixed, s)
            values = torch.stack(twin_values(self.q, self.fixed, s, chosen))
            distance = (((chosen - a) ** 2).mean(dim=1) * torch.tensor(batch.numbers < given)).mean()
            self.descend("pi", -values.mean() + self.imitation * values.abs().mean().item() * distance)
        if number % 3 == 0:
            self.copy_targets()
        return torch.maximum(*errors).clamp(min=1).detach().numpy()


@pytest.mark.parametrize(("imitation", "is_traced"), [(0, False), (0.5, True)])
def test_updates_are_those_of_the_paper(tmp_path, monkeypatch, request, imitation, is_traced):
    if not is_traced:
        request.getfixturevalue("untraced")
    own = [f"agent.lr={LR}", f"agent.gamma={GAMMA}", "agent.target_noise=0", "agent.target_every_updates=3"]
    trainer = Trainer(tmp_path, *TD7, *own, "agent.learning_starts=99", "train.steps=40")
    agent = trainer.parts.agent
    replay = trainer.parts.replay
    for _ in trainer.run.steps():
        trainer.parts.take_turn()
    agent.imitation = imitation
    replay.given = 25
    prioritized = []
    monkeypatch.setattr(replay, "prioritize", lambda *arguments: prioritized.append(arguments))
    replay.convert = with_ends_and_small_rewards
    paper = Paper(agent, imitation)

    for number in range(1, 11):
        agent.update(replay, 0)
        batch, priorities = prioritized[-1]
        np.testing.assert_allclose(priorities, paper.update(number, batch, replay.given), atol=1e-3)
    assert priorities.min() == 1
    assert priorities.max() > 1
    np.testing.assert_allclose(agent.value_range.limits, paper.limits, atol=1e-3)
    for module, expected in [
        (agent.encoder, paper.f),
        (agent.fixed_encoder, paper.fixed),
        (agent.target_encoder, paper.target_f),
        (agent.actor, paper.pi),
        (agent.target_actor, paper.target_pi),
        (agent.critics, paper.q),
        (agent.target_critics, paper.target_q),
    ]:
        torch.testing.assert_close(layers_of(module), expected, atol=2e-4, rtol=0)


def with_ends_and_small_rewards(batch):
    batch.terminated[::3] = True
    batch.rewards[:] = batch.rewards / 3 + 1
    return batch


@pytest.mark.usefixtures("untraced")
def test_it_learns_between_episodes_and_plays_the_policy_of_the_best_one(tmp_path):
    trainer = Trainer(tmp_path, *TD7, CHECKPOINTS, "agent.target_every_updates=15", "train.steps=120")
    agent = trainer.parts.agent
    states = torch.randn(4, 3)
    played = []
    for _ in trainer.run.steps():
        if trainer.run.step % 10 == 9:
            played.append(agent.actor(states, agent.fixed_encoder.state(states)))
        trainer.parts.take_turn()
        step = trainer.run.step
        assert agent.updates == (step // 10 * 10 - 19 if step >= 30 else 0)
    rewards = trainer.parts.replay.latest(120).rewards.reshape(12, 10).sum(axis=1)
    best = 2 + rewards[2:].argmax()
    assert 2 < best < 11
    assert agent.assessment.best_return == pytest.approx(rewards[best])
    assert torch.equal(agent.greedy(states), played[best])


@pytest.mark.usefixtures("untraced")
@pytest.mark.parametrize("overrides", [[], [CHECKPOINTS, "agent.max_assessed_steps=3"]])
def test_without_an_assessment_it_plays_the_newest_policy(tmp_path, overrides):
    agent = Trainer(tmp_path, *TD7, *overrides, "train.steps=28").train().parts.agent
    states = torch.randn(4, 3)
    assert agent.updates == 9
    assert torch.equal(agent.greedy(states), agent.actor(states, agent.fixed_encoder.state(states)))


def assessed(episodes, best_return):
    """Returns an assessment in which env 0 has just begun an episode."""
    assessment = Assessment()
    assessment.set_terms(episodes, 0)
    assessment.best_return = best_return
    assessment.follow([(0, -99.0)], 10)
    return assessment


def test_an_assessment_ends_at_the_first_episode_below_the_mark():
    assessment = assessed(3, 5.0)
    assert assessment.follow([(0, 6.0)], 10) is Verdict.UNDER_WAY
    assert assessment.follow([(0, 4.0)], 10) is Verdict.WORSE
    assert assessment.best_return == 5


def test_an_assessment_counts_the_first_episodes_to_begin_and_keeps_their_worst():
    assessment = assessed(2, 5.0)
    assert assessment.follow([(1, 0.0), (2, 0.0)], 10) is Verdict.UNDER_WAY  # An older policy began these.
    assert assessment.follow([(1, 9.0), (2, 0.0)], 10) is Verdict.UNDER_WAY
    assert assessment.follow([(1, 0.0)], 10) is Verdict.UNDER_WAY
    assert assessment.follow([(0, 7.0)], 10) is Verdict.BETTER
    assert assessment.best_return == 7


@pytest.mark.parametrize(("mark", "lowered"), [(100.0, 90), (-100.0, -110)])
def test_the_mark_drops_once_when_assessments_get_longer(mark, lowered):
    assessment = assessed(1, mark)
    assessment.set_terms(20, 0)
    assessment.set_terms(20, 0)
    assert assessment.best_return == lowered


def test_a_mark_does_not_hold_for_another_task():
    assessment = assessed(1, 5.0)
    assessment.set_terms(1, 1)
    assert assessment.best_return is None


@pytest.mark.usefixtures("untraced")
def test_a_new_run_takes_the_range_of_values_from_a_policy_and_no_counter(tmp_path):
    trainer = Trainer(tmp_path, *TD7, CHECKPOINTS, "agent.target_every_updates=5", "train.steps=40").train()
    trained = trainer.parts.agent
    new = agents.make(trainer.config, trainer.spec)
    new.train_from(trained.weights())
    assert new.value_range.limits[0] < 0
    assert torch.equal(new.value_range.limits, trained.value_range.limits)
    assert new.updates == 0
    assert new.assessment.best_return is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["agent.imitation=0.1"], "neither train.demonstrator nor"),
        (["agent.assessed_episodes=5"], "policy_checkpoints is false"),
        (["train.offline=true", "replay.start_from=data", "agent.max_assessed_steps=5"], "no episode"),
        (["train.offline=true", "replay.start_from=data", "agent.exploration_noise=0.3"], "no training"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(overrides, message):
    with pytest.raises(Refused, match=message):
        compose(["agent=td7", "env=pendulum", *overrides])


@pytest.mark.usefixtures("untraced")
def test_offline_it_imitates_and_plays_the_newest_policy(tmp_path):
    data = write_dataset(tmp_path / "data", heater_episodes(), Heater())
    offline = ["agent=td7", *SMALL[:-1], "env=gym", "env.id=controllers:Heater", data, "train.offline=true"]
    agent = Trainer(tmp_path / "run", *offline, "train.steps=6").train().parts.agent
    states = torch.randn(4, 2)
    assert agent.imitation == 0.1
    assert agent.updates == 6
    assert torch.equal(agent.greedy(states), agent.actor(states, agent.fixed_encoder.state(states)))


@pytest.mark.usefixtures("untraced")
def test_divergence_is_named(tmp_path):
    with pytest.raises(Diverged, match=r"lower agent\.lr"):
        Trainer(tmp_path, *TD7, "agent.lr=1e20", "train.steps=40").train()


def test_new_transitions_get_the_highest_present_priority_after_a_refresh(tmp_path):
    trainer = Trainer(tmp_path, *TD7, "agent.priority_alpha=1", "train.steps=2")
    replay = trainer.parts.replay
    turns = trainer.run.steps()
    next(turns)
    trainer.parts.take_turn()
    replay.prioritize(replay.sample(1), [900.0])
    replay.prioritize(replay.sample(1), [3.0])
    replay.refresh_highest_priority()
    trainer.parts.take_turn()
    assert replay.sample(100).numbers.sum() == 50


def test_pictures_are_refused(tmp_path):
    with pytest.raises(Refused, match="td7 learns from vectors"):
        Trainer(tmp_path, "agent=td7", "env=carla_stub", "env.kwargs={size: 16, continuous: true}")


def test_as_a_custom_agent_it_has_its_defaults_and_its_refusals(tmp_path):
    custom = ["agent=custom", "agent.target=harness.agents:Td7", "agent.settings.width=8", *PENDULUM]
    assert Trainer(tmp_path / "taken", *custom).parts.agent.settings.target_every_updates == 250
    with pytest.raises(Refused, match=r"agent\.settings\.imitation=0\.1 would do nothing"):
        Trainer(tmp_path / "refused", *custom, "agent.settings.imitation=0.1")


@pytest.mark.slow
def test_it_imports_no_rllib():
    code = "import sys; from harness.agents import Td7; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
