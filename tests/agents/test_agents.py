import csv

import numpy as np
import pytest
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.utils import update_target_network
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from harness.agents.rollouts import discounted
from harness.errors import Diverged, Refused
from harness.rl import agent as agents
from harness.rl.features import Features, Moments
from harness.storage import policies
from tests.agents.batches import own, random_batch, spaced
from tests.inprocess import Trainer

LR = 0.01
TAU = 0.3


@pytest.mark.parametrize(
    "activation", ["relu", "tanh", "elu"], ids=["compiled", "compiled tanh", "through RLlib"]
)
@pytest.mark.parametrize(
    ("agent_name", "env", "clip", "more"),
    [
        ("dqn", "cartpole", 0.05, []),
        ("dqn", "cartpole", 1e9, ["agent.double=false", "agent.dueling=false"]),
        ("ppo", "cartpole", 0.05, []),
        ("dqn", "carla_stub", 0.05, ["env.kwargs.size=32", "agent.conv_hidden=16"]),
        ("ppo", "pendulum", 0.05, []),
        ("sac", "pendulum", 1e9, []),
        ("sac", "pendulum", 0.05, []),
        ("td3", "pendulum", 0.05, []),
    ],
)
def test_updates_match_those_of_rllibs_own_learner(tmp_path, agent_name, env, clip, more, activation):
    overrides = [
        *more,
        f"agent.activation={activation}",
        f"agent.compiled={activation != 'elu'}",  # A traced update draws other numbers than RLlib.
        f"agent={agent_name}",
        f"env={env}",
        f"agent.lr={LR}",
        f"agent.grad_clip={clip}",
        "agent.hidden=[8,8]",
    ]
    if agent_name == "sac":
        overrides.append(f"agent.tau={TAU}")
    if agent_name == "td3":
        overrides.append("agent.policy_delay=99")
    agent = Trainer(tmp_path, *overrides).parts.agent
    config = agent.loss.config.copy(copy_frozen=False).training(grad_clip=clip, grad_clip_by="global_norm")
    if agent_name == "sac":
        config.update_from_dict({"actor_lr": LR, "critic_lr": LR, "alpha_lr": LR, "tau": TAU})
    else:
        config.update_from_dict({"lr": LR})
    learner = config.build_learner(spaces=agent.loss.spaces)
    learner.module[DEFAULT_MODULE_ID].load_state_dict(agent.module.state_dict())
    before = {name: tensor.clone() for name, tensor in agent.module.state_dict().items()}

    for seed in range(3):
        batch = random_batch(agent, seed=seed)
        torch.manual_seed(seed)
        agent.fit(dict(batch), 0)
        torch.manual_seed(seed)
        learner.update(batch=MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(batch)}, 16), timesteps={})

    ours = agent.module.state_dict()
    theirs = learner.module[DEFAULT_MODULE_ID].state_dict()
    assert max((ours[name] - before[name]).abs().max() for name in ours) > 2 * LR
    torch.testing.assert_close(ours, theirs, atol=LR / 200, rtol=0)
    if agent_name == "sac":
        our_log_alpha = agent.loss.learner.curr_log_alpha[DEFAULT_MODULE_ID].item()
        their_log_alpha = learner.curr_log_alpha[DEFAULT_MODULE_ID].item()
        assert our_log_alpha == pytest.approx(their_log_alpha, abs=LR / 200)


@pytest.mark.parametrize("activation", ["relu", "elu"], ids=["compiled", "through RLlib"])
def test_td3_clips_its_actor_apart_from_its_critics_and_moves_its_targets_by_tau(tmp_path, activation):
    settings = (
        f"lr={LR} tau={TAU} grad_clip=0.001 policy_delay=1 hidden=[8,8] activation={activation}".split()
    )
    overrides = ["agent=td3", "env=pendulum", *(f"agent.{each}" for each in settings)]
    trainer = Trainer(tmp_path, *overrides, f"agent.compiled={activation != 'elu'}")
    agent = trainer.parts.agent
    plain = agents.make(trainer.config, trainer.spec)
    module = plain.module
    optimizers = {net: torch.optim.Adam(net.parameters(), LR) for net in (module.critics, module.actor)}

    def step(net, loss):
        net.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(net.parameters(), 0.001) > 0.001
        optimizers[net].step()

    for seed in range(3):
        batch = random_batch(agent, seed=seed)
        torch.manual_seed(seed)
        agent.fit(dict(batch), 0)
        torch.manual_seed(seed)
        step(module.critics, plain.loss(batch, module._forward_train(batch)))
        step(module.actor, -module.value_of_policy(batch).mean())
        for online, target in module.get_target_network_pairs():
            update_target_network(main_net=online, target_net=target, tau=TAU)
    torch.testing.assert_close(agent.module.state_dict(), module.state_dict(), atol=LR / 200, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        ["agent=dqn", *own("Sign"), "train.steps=8000"],
        ["agent=ppo", *own("Sign"), "train.steps=4096"],
        ["agent=ppo", *own("FreeSteer"), "train.steps=6144", "train.envs=4", "agent.gamma=0.5"],
        ["agent=sac", *own("Steer"), "train.steps=1800", "agent.hidden=[32,32]"],
        ["agent=td3", *own("Steer"), "train.steps=1800", "agent.hidden=[32,32]", "agent.gamma=0.5"],
    ],
    ids=lambda overrides: " ".join(overrides[:3:2]),
)
def test_each_agent_learns_a_trivial_task(tmp_path, overrides):
    trainer = Trainer(tmp_path, *overrides).train()
    assert trainer.parts.evaluator.run(0).mean_return > 16


PATIENT = {
    "dqn": (200, "learning_starts=50 update_every_steps=1 target_every_steps=25 n_step=1 epsilon=0.5"),
    "ppo": (200, "rollout_steps=100 epochs=4"),
    "sac": (250, "learning_starts=100 tau=0.2"),
    "td3": (400, "learning_starts=100 tau=0.2 policy_delay=3 exploration_noise=1"),
}


@pytest.mark.parametrize("gamma", [0.9, 0])
@pytest.mark.parametrize("name", PATIENT)
def test_each_agent_saves_for_a_later_reward_unless_its_discount_is_zero(tmp_path, name, gamma):
    steps, own = PATIENT[name]
    settings = [f"agent.{each}" for each in f"{own} gamma={gamma} hidden=[64] lr=0.005 batch_size=32".split()]
    env = ["env=gym", f"env.id=tasks:{'Saving' if name in ('dqn', 'ppo') else 'SavingSome'}"]
    trainer = Trainer(tmp_path, f"agent={name}", *env, *settings, f"train.steps={steps}").train()
    assert trainer.parts.evaluator.play(0, 2)[0] == pytest.approx(3 if gamma else 1, abs=0.5)


def test_td3_moves_its_actor_and_targets_only_every_second_update(tmp_path):
    agent = Trainer(tmp_path, "agent=td3", "env=pendulum", "agent.hidden=[8]").parts.agent
    moved = []
    for _ in range(2):
        before = {name: tensor.clone() for name, tensor in agent.module.state_dict().items()}
        agent.fit(random_batch(agent), 0)
        now = agent.module.state_dict()
        moved.append({name.partition(".")[0] for name in now if not torch.equal(now[name], before[name])})
    assert moved == [{"critics"}, {"critics", "actor", "target_critics", "target_actor"}]


@pytest.mark.parametrize(
    ("agent_name", "sees", "does"),
    [
        ("dqn", "nested", "discrete"),
        ("dqn", "discrete", "discrete"),
        ("dqn", "grey", "discrete"),
        ("ppo", "multi_discrete", "multi_discrete"),
        ("ppo", "channels_first", "multi_binary"),
        ("ppo", "nested", "unbounded"),
        ("sac", "nested", "matrix"),
        ("sac", "multi_binary", "scalar"),
        ("td3", "channels_first", "box"),
        ("td3", "scalar", "box"),
        ("td3", "matrix", "box"),
    ],
)
def test_any_space_trains(tmp_path, agent_name, sees, does):
    soon = "agent.rollout_steps=20" if agent_name == "ppo" else "agent.learning_starts=30"
    overrides = [f"agent={agent_name}", *spaced(sees, does), soon]
    trainer = Trainer(tmp_path, *overrides, "agent.batch_size=8", "env.frame_stack=2", "train.steps=40")
    before = {name: array.copy() for name, array in trainer.parts.agent.weights().items()}
    after = policies.latest(trainer.train().folder).weights
    assert any(not np.array_equal(before[name], after[name]) for name in before if "normalizer" not in name)


def test_channels_first_and_last_give_the_network_the_same_input(tmp_path):
    first = Trainer(tmp_path, *own("Spaced"), "env.kwargs.sees=channels_first").spec
    part = first.observation["observation"].model_copy(update={"shape": (20, 24, 3), "image": (1, 20, 24, 3)})
    last = first.model_copy(update={"observation": {"observation": part}})
    stacks = np.random.default_rng(0).integers(256, size=(5, 2, 3, 20, 24), dtype=np.uint8)
    expected = torch.tensor(stacks.reshape(5, 6, 20, 24).transpose(0, 2, 3, 1) / 255, dtype=torch.float32)
    torch.testing.assert_close(Features(first, 2, False)({"observation": stacks}), expected)
    torch.testing.assert_close(
        Features(last, 2, False)({"observation": np.moveaxis(stacks, 2, -1)}), expected
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["agent=dqn", "env=pendulum"], "needs discrete actions.*Use agent=ppo, sac or td3"),
        (["agent=sac", "env=carla_stub"], "needs continuous actions.*env.kwargs.continuous=true"),
        (["agent=td3", *own("Spaced"), "env.kwargs.does=unbounded"], "needs bounded actions"),
        (["env=cartpole", "agent.module=shapes:Sign"], "must be a subclass of .*RLModule"),
    ],
)
def test_an_agent_that_does_not_fit_is_refused(tmp_path, overrides, message):
    with pytest.raises(Refused, match=message):
        Trainer(tmp_path, *overrides)


def test_a_users_own_learner_gives_the_loss(tmp_path):
    trainer = Trainer(tmp_path, "env=cartpole", "agent.learner=own_classes:Indifferent", "train.steps=1100")
    before = trainer.parts.agent.weights()["af.net.mlp.0.weight"].copy()
    assert np.array_equal(trainer.train().parts.agent.weights()["af.net.mlp.0.weight"], before)
    assert trainer.parts.agent.optimizers["q"].updates == 26


def test_diverging_fails_and_keeps_the_good_checkpoints(tmp_path):
    trainer = Trainer(tmp_path, "env=cartpole", "agent.lr=1e30", "checkpoint.every_steps=900")
    with pytest.raises(Diverged, match=r"lower agent\.lr"):
        trainer.train()
    assert policies.latest(trainer.folder).step == 900


def test_advantages_stop_at_an_episodes_end():
    begins = np.array([[True, True], [False, True], [False, False]])
    assert discounted(np.ones((3, 2)), begins, 0.5).tolist() == [[1.75, 1], [1.5, 1.5], [1, 1]]


@pytest.mark.parametrize("compiled", ["true", "false"])
@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_ppo_bootstraps_from_an_episodes_last_observation_only_if_it_was_truncated(
    tmp_path, ending, compiled
):
    settings = ["rollout_steps=6", "batch_size=6", "epochs=1", "gamma=0.5", "gae_lambda=1"]
    settings += ["normalize_rewards=false", "normalize_observations=false", f"compiled={compiled}"]
    settings += ["hidden=[1]", "activation=relu"]
    env = ["env=gym", "env.id=tasks:Clock", f"env.kwargs.ending={ending}", "train.steps=6"]
    trainer = Trainer(tmp_path, "agent=ppo", *env, *(f"agent.{each}" for each in settings))
    batches = []
    agent = trainer.parts.agent
    for name, parameter in agent.module.named_parameters():  # An observation is worth eight times itself.
        weight = 8 if name.startswith("vf") else 1
        parameter.detach().fill_(0 if "bias" in name else weight)
    agent.fit = lambda batch, _: batches.append(batch) or {}
    trainer.train()
    # The last observation is 3, so it is worth 24. Each step pays 1.
    targets = [4.75, 7.5, 13] if ending == "truncated" else [1.75, 1.5, 1]
    (batch,) = batches
    assert batch["value_targets"].tolist() == [targets[int(time)] for time in batch["obs"][:, 0]]


def test_running_moments_are_those_of_all_the_values():
    values = np.random.default_rng(0).normal(5, 3, (100, 2))
    moments = Moments((2,))
    for piece in np.split(values, [1, 30]):
        moments.add(piece)
    assert moments.standardize(values) == pytest.approx((values - values.mean(0)) / values.std(0), abs=1e-5)


def test_the_steps_and_the_update_after_the_last_full_row_get_a_row(tmp_path):
    trainer = Trainer(tmp_path, "agent=ppo", "env=cartpole", "agent.epochs=1", "train.steps=1024").train()
    rows = csv.DictReader(trainer.folder.metrics.open())
    assert [(row["step"], bool(row["policy_loss"])) for row in rows] == [("1000", False), ("1024", True)]
