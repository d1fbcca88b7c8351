"""RLlib's configs of both API stacks, beside what the installed RLlib makes of the same settings."""

import json

import pytest
import yaml
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.dqn import calculate_rr_weights
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.tune.utils.util import SafeFallbackEncoder

from harness.errors import Refused
from harness.host.importing import rllib_keys
from tests import inprocess

CLASSES = {"dqn": DQNConfig, "ppo": PPOConfig, "sac": SACConfig}
DRIVING = """
num_workers: 1
rollout_fragment_length: 10
learning_starts: 300
buffer_size: 700
hiddens: [24, 40]
exploration_config: {type: SoftQ, temperature: 0.5}
model: {conv_filters: [[8, [3, 3], 2], [99, [16, 16], 1]]}
env_config:
  carla: {host: localhost, timestep: 0.1, timeout: 12.0, quality_level: Epic, show_display: False}
  experiment:
    hero:
      sensors: {above: {type: sensor.birdview, size: 32, radius: 20}}
      spawn_points: ["1.5,2,1"]
    town: Town02
    others: {framestack: 2}
"""
SCRIPT = """
import argparse
from ray import tune
from ray.rllib.algorithms import ppo
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EPISODE_RETURN_MEAN
from tasks.maze import Maze

parser = argparse.ArgumentParser()
parser.add_argument("--learners", type=int, default=2)
WIDTH = 2**5

def main():
    args = parser.parse_args()
    config = (
        ppo.PPOConfig()
        .environment(Maze, env_config={"size": (3, 4), "seed": pick_seed()})
        .env_runners(num_env_runners=3, env_to_module_connector=lambda env: MeanStdFilter())
        .learners(num_learners=args.learners)
        .training(lr=1e-4 * (args.learners or 1), gamma=load("gamma"), lambda_=tune.grid_search([0.9, 1]))
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[WIDTH] * 2, head_fcnet_hiddens=[8]))
    )
    config.training(train_batch_size_per_learner=300, minibatch_size=50, kl_coeff=0)
    config.num_epochs = 4
    if args.quick:
        config.training(num_epochs=1)
    stop = {"training_iteration": 10, f"{ENV_RUNNER_RESULTS}/{EPISODE_RETURN_MEAN}": 7}
    tune.Tuner("PPO", param_space=config, run_config=tune.RunConfig(stop=stop)).fit()

open("ran", "w")
"""


def experiment(run, env="CartPole-v1", stop=None, **config):
    return yaml.safe_dump({"mine": {"run": run, "env": env, "stop": stop, "config": config}})


def shapes(module):
    return sorted(tuple(each.shape) for each in module.parameters())


@pytest.mark.parametrize("name", CLASSES)
def test_the_new_stacks_defaults_are_the_installed_ones(name):
    theirs = CLASSES[name]()
    for key, value in rllib_keys.NEW[name].items():
        attribute, _, inner = key.partition(".")
        found = getattr(theirs, attribute)
        assert (found[inner] if inner else found) == value, key


@pytest.mark.parametrize(
    ("runners", "envs", "fragment", "intensity"),
    [(0, 1, "auto", None), (2, 3, 4, None), (0, 2, 4, 16), (3, 2, 1, 2), (2, 1, "auto", 50)],
)
def test_the_rate_of_updates_is_rllibs(imported, runners, envs, fragment, intensity):
    sampling = {
        "num_env_runners": runners,
        "num_envs_per_env_runner": envs,
        "rollout_fragment_length": fragment,
    }
    training = {"training_intensity": intensity, "n_step": 3, "train_batch_size_per_learner": 16}
    theirs = DQNConfig().env_runners(**sampling).training(**training).learners(num_learners=2)
    samples, updates = calculate_rr_weights(theirs)
    ours = imported("a.yaml", experiment("DQN", num_learners=2, **sampling, **training)).agent
    assert ours.update_every_steps == samples * theirs.get_rollout_fragment_length() * envs * max(runners, 1)
    assert ours.updates_at_once == updates
    assert ours.batch_size == theirs.total_train_batch_size


@pytest.mark.parametrize(
    ("name", "env", "model"),
    [
        ("ppo", "Pendulum-v1", {"fcnet_hiddens": [16, 8], "head_fcnet_hiddens": [4]}),
        ("ppo", "CartPole-v1", {"vf_share_layers": True}),
        ("dqn", "CartPole-v1", {"fcnet_hiddens": [16], "head_fcnet_hiddens": [12, 6]}),
    ],
)
def test_params_json_gives_rllibs_own_networks(imported, tmp_path, monkeypatch, name, env, model):
    theirs = CLASSES[name]().environment(env).rl_module(model_config=model).env_runners(num_env_runners=0)
    done = imported("params.json", json.dumps(theirs.to_dict(), cls=SafeFallbackEncoder))
    assert done.keys("without_equal") <= {"kl_coeff", "use_kl_loss", "vf_clip_param"}

    monkeypatch.setattr(inprocess, "compose", lambda _: done.config.but(replay={"capacity": 4000}))
    ours = inprocess.Trainer(tmp_path / "run").parts.agent
    learner = theirs.build_learner(spaces=ours.loss.spaces)
    assert shapes(ours.module) == shapes(learner.module["default_policy"])


def test_an_old_experiment_keeps_its_units_and_reports_each_key(imported):
    config = {"lambda": 0.9, "num_workers": 3, "num_envs_per_worker": 2, "sgd_minibatch_size": 100}
    config |= {"lr_schedule": [[0, 0.01], [900, 0]], "observation_filter": "MeanStdFilter", "horizon": 50}
    config |= {"framework": "tf", "batch_mode": "complete_episodes", "my_own": 3, "evaluation_interval": 2}
    stop = {"timesteps_total": 9000, "time_total_s": 600}
    done = imported("a.yaml", experiment("PPO", "Pendulum-v0", stop, model={"free_log_std": True}, **config))
    assert done.config.train.total_envs == 6
    assert done.config.train.steps == 9000
    assert done.config.train.time_limit == 600
    assert done.config.eval.every_steps == 8000
    assert done.config.is_compiled
    assert done.agent.rollout_steps == 4000
    assert done.agent.batch_size == 100
    assert done.agent.epochs == 30
    assert done.agent.lr == [(0, 0.01), (900, 0)]
    assert done.agent.normalize_observations
    assert not done.agent.normalize_rewards
    assert done.keys("not_needed") == {"framework", "model.free_log_std"}
    lacking = {"env", "batch_mode", "my_own", "kl_coeff", "use_kl_loss", "vf_clip_param"}
    assert done.keys("without_equal") == lacking
    assert done.keys("translated") >= config.keys() - lacking - {"framework"}


def test_td3s_targets_keep_their_speed(imported):
    ours = imported("a.yaml", experiment("TD3", "Pendulum-v1", tau=0.1, critic_hiddens=[8])).agent
    assert ours.tau == pytest.approx(1 - 0.9**2)
    assert ours.hidden == [400, 300]
    assert ours.critic_hidden == [8]
    assert ours.learning_starts == 10_000


def test_an_old_sac_has_its_own_sections_and_one_learning_rate(imported):
    rates = {"actor_learning_rate": 0.01, "critic_learning_rate": 0.002, "entropy_learning_rate": 0.002}
    text = experiment("SAC", "Pendulum-v1", Q_model={"fcnet_hiddens": [8]}, optimization=rates, lr=1)
    done = imported("a.yaml", text)
    assert done.agent.lr == 0.002
    assert done.agent.critic_hidden == [8]
    assert not done.agent.prioritized
    assert done.keys("without_equal") == {"optimization.actor_learning_rate"}


def test_a_carla_config_keeps_its_task_and_its_network(imported):
    done = imported("driving.yaml", DRIVING)
    assert done.done.missing == ["env.kwargs.experiment"]
    kwargs = done.config.env.kwargs
    assert kwargs["experiment"] == "your_module:YourClass"
    assert kwargs["hero"] == yaml.safe_load(DRIVING)["env_config"]["experiment"]["hero"]
    assert kwargs["config"] == {"others": {"framestack": 2}}
    assert kwargs["timeout_s"] == 12
    assert done.config.env.server.command[-1] == "-quality-level=Epic"
    assert done.agent.conv == [(8, (3, 3), 2, "same"), (256, (16, 16), 1)]
    assert done.agent.conv_hidden is None
    assert done.agent.head_hidden == [24, 40]
    assert done.agent.temperature == 0.5
    assert done.agent.update_every_steps == 10
    assert not done.keys("without_equal")


def test_a_script_is_followed_and_not_run(imported, tmp_path):
    done = imported("train.py", SCRIPT)
    assert not (tmp_path / "ran").exists()
    assert done.config.env.id == "tasks.maze:Maze"
    assert done.config.env.kwargs == {"size": {"_tuple_": [3, 4]}}
    assert done.config.train.steps == 6000
    assert done.config.callbacks[0]["target"] == 7
    assert done.agent.rollout_steps == 600
    assert done.agent.batch_size == 100
    assert done.agent.lr == 2e-4
    assert done.agent.hidden == [32, 32]
    assert done.agent.model["vf_share_layers"]
    assert done.agent.normalize_observations
    lacking = {"env_config.seed", "gamma", "lambda_", "num_epochs", "vf_clip_param"}
    assert done.keys("without_equal") == lacking


def test_an_old_scripts_dict_is_followed(imported):
    text = """
        from ray.rllib.agents import dqn
        config = dqn.DEFAULT_CONFIG.copy()
        config["model"]["fcnet_hiddens"] = [8]
        config.update({"learning_starts": 5})
        trainer = dqn.DQNTrainer(config=config, env="Acrobot-v1")
    """
    done = imported("old.py", text)
    assert done.config.env.id == "Acrobot-v1"
    assert done.agent.hidden == [8]
    assert done.agent.head_hidden == [256]
    assert done.agent.update_every_steps == 4


@pytest.mark.parametrize(("copied", "hidden"), [("{}.copy()", [8]), ("copy.deepcopy({})", [256, 256])])
def test_shallow_copies_of_an_old_default_config_share_their_sections(imported, copied, hidden):
    text = f"""
        import copy
        from ray.rllib.agents import dqn
        config = {copied.format("dqn.DEFAULT_CONFIG")}
        other = dqn.DEFAULT_CONFIG.copy()
        other["model"]["fcnet_hiddens"] = [8]
        trainer = dqn.DQNTrainer(config=config, env="Acrobot-v1")
    """
    assert imported("old.py", text).agent.hidden == hidden


def test_a_script_with_two_configs_needs_a_choice(imported):
    text = "slow = DQNConfig().environment('CartPole-v1')\nfast = slow.copy().training(lr=0.5)\n"
    with pytest.raises(Refused, match="Choose one with --entry: slow, fast"):
        imported("two.py", text)
    assert imported("two.py", text, entry="slow").agent.lr == 5e-4
    assert imported("two.py", text, entry="fast").agent.lr == 0.5


def test_appo_runs_under_rllib_with_todays_names(imported):
    done = imported("a.yaml", experiment("APPO", num_sgd_iter=2, vtrace=True, model={"fcnet_hiddens": [8]}))
    assert done.agent.algorithm == "APPO"
    assert done.agent.config == {"num_epochs": 2, "vtrace": True, "model_config": {"fcnet_hiddens": [8]}}


def test_a_change_that_cannot_be_followed_is_reported(imported):
    text = """
        from mazes import Maze
        register_env("maze", lambda settings: Maze(settings))
        def make():
            return DQNConfig().environment("maze")
        make()
        load().training(lr=0.5)
    """
    done = imported("made.py", text)
    assert done.config.env.id == "mazes:Maze"
    assert done.keys("without_equal") == {"lr at line 7"}
