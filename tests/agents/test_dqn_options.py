"""DQN's quantiles and its random shifts of pictures."""

import numpy as np
import pytest
import torch

from harness.agents import shifts
from harness.config.compose import compose
from harness.errors import Refused
from tests.agents.batches import random_batch
from tests.inprocess import Trainer

SMALL = ["agent=dqn", "agent.hidden=[8]", "agent.batch_size=8", "agent.learning_starts=20"]
PICTURES = ["env=carla_stub", "env.kwargs.size=16", "env.sidecar=false", "agent.conv_hidden=8"]


def plain_loss(agent, batch):
    """Returns the loss and the TD errors, one pair of quantiles at a time."""
    module = agent.module
    with torch.no_grad():
        now = module.compute_q_values({"obs": batch["obs"]})["quantiles"].numpy()
        online = module.compute_q_values({"obs": batch["new_obs"]})["quantiles"].numpy()
        target = module.forward_target({"obs": batch["new_obs"]})["quantiles"].numpy()
    count = agent.settings.quantiles
    pinballs = []
    sizes = []
    td_errors = []
    for row, action in enumerate(batch["actions"].tolist()):
        ranks = (online if agent.settings.double else target)[row].mean(axis=1)
        best = max(np.flatnonzero(batch["new_action_mask"][row]), key=lambda each: ranks[each])
        discount = 0 if batch["terminateds"][row] else agent.settings.gamma ** batch["n_step"][row].item()
        goals = batch["rewards"][row].item() + discount * target[row, best]
        total = 0
        for place, quantile in enumerate(now[row, action]):
            for error in goals - quantile:
                total += abs((2 * place + 1) / (2 * count) - (error < 0)) * abs(error)
                sizes.append(abs(error))
        td_errors.append(abs(goals.mean() - now[row, action].mean()))
        pinballs.append(total / count**2)
    losses = np.square(td_errors) / 2 + np.mean(sizes) * np.array(pinballs)
    return np.mean(batch["weights"].numpy() * losses), td_errors


@pytest.mark.parametrize("more", [[], ["agent.double=false", "agent.dueling=false", "agent.compiled=false"]])
def test_the_quantile_loss_is_the_plain_one(tmp_path, more):
    agent = Trainer(tmp_path, *SMALL, *PICTURES, "agent.quantiles=5", *more).parts.agent
    batch = random_batch(agent)
    batch["rewards"] = 4 * batch["rewards"] - 2
    batch["new_action_mask"] = torch.rand(16, 29) < 0.5
    agent.fit(batch, 0)  # The online network now differs from its target.
    loss, expected_errors = plain_loss(agent, batch)
    metrics, td_errors = agent.fit(batch, 0)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-4)
    np.testing.assert_allclose(td_errors, expected_errors, atol=1e-5)


def test_quantiles_find_a_distribution_with_no_range_given(tmp_path):
    settings = ["agent.quantiles=4", "agent.lr=[[0,0.1],[400,0.001]]", "agent.compiled=false"]
    agent = Trainer(tmp_path, *SMALL, "env=cartpole", *settings).parts.agent
    batch = random_batch(agent, size=100)
    batch |= {"obs": torch.ones(100, 4), "actions": torch.zeros(100).long(), "weights": torch.ones(100)}
    batch |= {"rewards": torch.linspace(-100, 300, 100), "terminateds": torch.ones(100).bool()}
    for step in range(400):
        agent.fit(batch, step)
    found = agent.module.compute_q_values({"obs": batch["obs"]})
    assert found["quantiles"][0, 0].tolist() == pytest.approx([-50, 50, 150, 250], abs=5)
    assert found["qf_preds"][0, 0].item() == pytest.approx(100, abs=5)


@pytest.mark.parametrize("share", [0.02, 0.1])
@pytest.mark.parametrize("reward", [1, 100])
def test_the_mean_of_the_quantiles_is_right_for_a_rare_reward_of_any_size(tmp_path, reward, share):
    settings = ["agent.quantiles=16", "agent.lr=[[0,0.02],[300,0.0001]]", "agent.compiled=false"]
    agent = Trainer(tmp_path, *SMALL, "env=cartpole", *settings).parts.agent
    batch = random_batch(agent, size=100)
    batch |= {"obs": torch.ones(100, 4), "actions": torch.zeros(100).long(), "weights": torch.ones(100)}
    batch |= {
        "rewards": (torch.arange(100) < 100 * share) * float(reward),
        "terminateds": torch.ones(100).bool(),
    }
    for step in range(300):
        agent.fit(batch, step)
    found = agent.module.compute_q_values({"obs": batch["obs"]})
    assert found["qf_preds"][0, 0].item() == pytest.approx(reward * share, rel=0.02)


def test_a_shift_is_a_crop_of_the_picture_with_its_edges_repeated():
    inputs = {"image0": torch.rand(300, 5, 7, 6), "vector": torch.rand(300, 2)}
    found = shifts.shifted(inputs, 2, np.random.default_rng(0))
    padded = np.pad(inputs["image0"].numpy(), [(0, 0), (2, 2), (2, 2), (0, 0)], mode="edge")
    corners = []
    for picture, wide in zip(found["image0"].numpy(), padded, strict=True):
        corners += [(y, x) for y, x in np.ndindex(5, 5) if (wide[y : y + 5, x : x + 7] == picture).all()]
    assert len(corners) == 300
    assert len(set(corners)) == 25
    assert found["vector"] is inputs["vector"]


def test_updates_see_shifted_pictures_and_acting_does_not(tmp_path):
    job = [*SMALL, *PICTURES, "train.steps=24"]
    plain = Trainer(tmp_path / "plain", *job).train()
    shifting = Trainer(tmp_path / "shifting", *job, "agent.random_shifts=2").train()
    assert shifting.result[0] != plain.result[0]
    observations = shifting.parts.replay.latest(8).observations
    shifting.parts.agent.start_from(plain.parts.agent.weights())
    np.testing.assert_array_equal(*(run.parts.agent.exploit(observations) for run in (shifting, plain)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env=cartpole", "agent.random_shifts=4"], "the env has no pictures"),
        ([*PICTURES, "agent.random_shifts=16"], "shortest side, which is 16"),
    ],
)
def test_shifts_need_a_picture_that_is_larger(tmp_path, overrides, message):
    with pytest.raises(Refused, match=message):
        Trainer(tmp_path, *SMALL, *overrides)


@pytest.mark.parametrize("key", ["module", "learner"])
def test_quantiles_take_no_module_and_no_learner(key):
    with pytest.raises(Refused, match=r"neither agent\.module nor agent\.learner"):
        compose(["agent=dqn", "agent.quantiles=8", f"agent.{key}=mine:Part"])
