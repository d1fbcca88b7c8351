"""Translates an entry of RL Zoo, whose keys and defaults are those of Stable-Baselines3 2.x."""

import math
import re
from collections.abc import Mapping
from typing import Any

from harness.host.importing import envs, expressions, networks, zoo_envs, zoo_networks
from harness.host.importing.translation import Translation, is_count, is_finite, rounded
from harness.host.importing.values import Code, shown

SHARED = {"policy": "MlpPolicy", "n_envs": 1, "gamma": 0.99, "frame_stack": 1, "normalize": False}
OFF_POLICY = SHARED | {
    "buffer_size": 1_000_000,
    "learning_starts": 100,
    "batch_size": 256,
    "tau": 0.005,
    "train_freq": 1,
    "gradient_steps": 1,
    "n_steps": 1,
    "policy_kwargs.optimizer_kwargs.eps": 1e-8,
    "replay_buffer_kwargs.n_sampled_goal": 4,
    "replay_buffer_kwargs.goal_selection_strategy": "future",
}
PPO = SHARED | {
    "learning_rate": 3e-4,
    "n_steps": 2048,
    "batch_size": 64,
    "n_epochs": 10,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "normalize_advantage": True,
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
    "sde_sample_freq": -1,
    "policy_kwargs.ortho_init": True,
    "policy_kwargs.optimizer_kwargs.eps": 1e-5,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "dqn": OFF_POLICY
    | {
        "learning_rate": 1e-4,
        "batch_size": 32,
        "tau": 1.0,
        "train_freq": 4,
        "target_update_interval": 10_000,
        "exploration_fraction": 0.1,
        "exploration_initial_eps": 1.0,
        "exploration_final_eps": 0.05,
        "max_grad_norm": 10,
    },
    "ppo": PPO,
    "ppo_lstm": PPO
    | {"policy": "MlpLstmPolicy", "n_steps": 128, "batch_size": 128, "policy_kwargs.lstm_hidden_size": 256},
    "sac": OFF_POLICY
    | {
        "learning_rate": 3e-4,
        "ent_coef": "auto",
        "target_entropy": "auto",
        "target_update_interval": 1,
        "sde_sample_freq": -1,
    },
    "td3": OFF_POLICY
    | {"learning_rate": 1e-3, "policy_delay": 2, "target_policy_noise": 0.2, "target_noise_clip": 0.5},
}
# The keys that only one algorithm has.
SIGNS = {
    "dqn": "exploration_fraction exploration_final_eps exploration_initial_eps",
    "ppo": "n_epochs clip_range clip_range_vf",
    "sac": "target_entropy use_sde_at_warmup",
    "td3": "policy_delay target_policy_noise target_noise_clip",
}
ALL = (*DEFAULTS, "a2c", "ars", "crossq", "ddpg", "her", "qrdqn", "tqc", "trpo")  # as its files are named
EVALUATED = ("policy_kwargs", "replay_buffer_kwargs", "monitor_kwargs", "normalize")  # by RL Zoo, if texts
NOT_NEEDED = {
    "the replay is in files, and stores each observation once": "optimize_memory_usage",
    "a time limit is never taken for a terminal state": "replay_buffer_kwargs.handle_timeout_termination",
    "every run writes its log and its metrics": "verbose tensorboard_log stats_window_size",
    "it is about the machine. For a GPU, add budget.gpus=1": "device",
    "it is only for use_sde": (
        "sde_sample_freq use_sde_at_warmup policy_kwargs.use_expln policy_kwargs.full_std "
        "policy_kwargs.clip_mean policy_kwargs.log_std_init"
    ),
    "it is only for noise_type": "noise_std",
}
OFF = {
    "use_sde": (False,),
    "policy_kwargs.n_critics": (2,),
    "policy_kwargs.n_lstm_layers": (1,),
    "policy_kwargs.shared_lstm": (False,),
    "policy_kwargs.normalize_images": (True,),
    "policy_kwargs.squash_output": (False,),
}
LACKING = {
    "Stable-Baselines3's callbacks do not run here. See `callbacks` in docs/own-agent.md": "callback",
    "its vector wrappers do not run here. Give a plain one in env.wrappers": "vec_env_wrapper",
    "we have two critics": "policy_kwargs.n_critics",
    "give your own networks as agent.module": "policy_kwargs.features_extractor_*",
    "we have only Adam": "policy_kwargs.optimizer_*",
    "only TD3 adds noise to its actions": "noise_type",
    "each of our encoders has one LSTM, the critic's too": "policy_kwargs.*lstm*",
}
LINEAR = re.compile(r"lin_(\d+\.?\d*|\.\d+)(e-?\d+)?", re.I)
# Stable-Baselines3's Ornstein-Uhlenbeck noise has a theta of 0.15, and this time step.
OU_TIME_STEP = 0.01
OU_CORRELATION = 1 - 0.15 * OU_TIME_STEP
MOST_SDE_CORRELATION = 0.9
LEAST_ALPHA = 1e-8


def translate(
    values: Mapping[str, Any], algorithm: str, env_id: str | None, steps: int | None
) -> Translation:
    """Returns the entry as our settings. `env_id` is the entry's name, if that is an env's."""
    read = {key: _read_text(value) if key in EVALUATED else value for key, value in values.items()}
    if env_id:
        read["entry"] = env_id
    translation = Translation(read, ["env_kwargs", "env_wrapper"], steps)
    translation.defaults = dict(DEFAULTS[algorithm])
    translation.groups["agent"] = algorithm.removesuffix("_lstm")
    zoo_envs.translate(translation)

    steps = translation.settle_steps(translation.count("n_timesteps", 1), "n_timesteps")
    translation.put({"train.envs": translation.count("n_envs", 1)}, "n_envs")
    translation.put({"agent.lr": _schedule(translation, "learning_rate", steps)}, "learning_rate")
    translation.put({"agent.batch_size": translation.count("batch_size", 1)}, "batch_size")
    translation.put({"agent.gamma": translation.number("gamma")}, "gamma")
    if translation.value("seed") is not None:
        translation.put({"seed": translation.count("seed")}, "seed")
    _normalization(translation)
    if algorithm.startswith("ppo"):
        _ppo(translation, steps)
    else:
        _replay(translation)
        {"dqn": _dqn, "sac": _sac, "td3": _td3}[algorithm](translation, steps)
    zoo_networks.translate(translation, has_memory=algorithm == "ppo_lstm")
    translation.finish(NOT_NEEDED, OFF, LACKING)
    return translation


def _read_text(value: Any) -> Any:
    return expressions.from_text(value) if isinstance(value, str) else value


def _schedule(translation: Translation, key: str, steps: int) -> Any:
    """Returns a number, or for `lin_X` a line from X down to 0 at the run's end."""
    value = translation.value(key)
    if isinstance(value, str) and LINEAR.fullmatch(value):
        return [[0, float(value[4:])], [steps, 0]]
    return translation.number(key)


def _normalization(translation: Translation) -> None:
    keys = {
        "normalize.norm_obs": "agent.normalize_observations",
        "normalize.norm_reward": "agent.normalize_rewards",
    }
    if translation.within("normalize."):
        translation.defaults |= dict.fromkeys(keys, True)
        translation.copy(translation.flag, keys)
    else:
        is_on = translation.value("normalize") == {} or translation.flag("normalize")
        translation.put(dict.fromkeys(keys.values(), is_on), "normalize")


def _ppo(translation: Translation, steps: int) -> None:
    steps_each = translation.count("n_steps", 1)
    rollout_steps = steps_each * translation.count("n_envs", 1)
    translation.put({"agent.rollout_steps": rollout_steps}, "n_steps", "n_envs", note="of all envs")
    translation.put({"agent.epochs": translation.count("n_epochs", 1)}, "n_epochs")
    translation.put({"agent.clip": _schedule(translation, "clip_range", steps)}, "clip_range")
    same = {
        "gae_lambda": "agent.gae_lambda",
        "ent_coef": "agent.entropy_coeff",
        "vf_coef": "agent.value_coeff",
        "max_grad_norm": "agent.grad_clip",
    }
    translation.copy(translation.number, same)
    over = "minibatch" if translation.flag("normalize_advantage") else None
    translation.put({"agent.normalize_advantages": over}, "normalize_advantage")
    if translation.number("target_kl"):
        translation.copy(translation.number, {"target_kl": "agent.target_kl"})

    value_clip = _schedule(translation, "clip_range_vf", steps)
    if isinstance(value_clip, list):
        nearest = {"agent.value_clip": value_clip[0][1]}
        translation.lacks("clip_range_vf", why="ours takes no schedule", nearest=nearest)
    elif value_clip is not None:
        translation.put({"agent.value_clip": value_clip if value_clip > 0 else None}, "clip_range_vf")

    log_std = "policy_kwargs.log_std_init"
    if translation.flag("use_sde"):
        _state_dependent_noise(translation, steps_each)
    elif envs.is_discrete(translation):
        translation.skip(log_std, why="no action is continuous")
    elif log_std in translation.given:
        note = "for actions that are scaled to -1..1"
        translation.put({"agent.initial_log_std": translation.number(log_std) or 0.0}, log_std, note=note)


def _state_dependent_noise(translation: Translation, steps_between_updates: int) -> None:
    """Translates gSDE, whose noise is drawn anew after some steps, and with each round of updates."""
    given = translation.number("sde_sample_freq")
    held_steps = min(given, steps_between_updates) if given >= 1 else steps_between_updates
    nearest = {"agent.noise_correlation": rounded(min(1 - 1 / held_steps, MOST_SDE_CORRELATION))}
    translation.lacks(
        "use_sde", "sde_sample_freq", why="our noise does not depend on the state", nearest=nearest
    )
    if "policy_kwargs.log_std_init" in translation.given:
        why = "under use_sde it scales the noise of each feature, and not of an action. It is left out"
        translation.lacks("policy_kwargs.log_std_init", why=why)


def _replay(translation: Translation) -> None:
    same = {
        "learning_starts": "agent.learning_starts",
        "buffer_size": "replay.capacity",
        "n_steps": "agent.n_step",
    }
    translation.copy(translation.count, same)
    translation.put({"agent.prioritized": False})
    _update_rate(translation)
    given = translation.given.get("replay_buffer_class")
    name = given.text if isinstance(given, Code) else str(given)
    if not name.endswith("HerReplayBuffer"):
        return
    strategy_key = "replay_buffer_kwargs.goal_selection_strategy"
    strategy = str(translation.value(strategy_key)).lower()
    if strategy in ("future", "final"):
        translation.put({"agent.hindsight": strategy}, "replay_buffer_class", strategy_key)
    else:
        nearest = {"agent.hindsight": "future"}
        translation.lacks(
            "replay_buffer_class", strategy_key, why="we have future and final", nearest=nearest
        )
    goals = translation.count("replay_buffer_kwargs.n_sampled_goal", 1)
    translation.put(
        {"agent.hindsight_share": rounded(goals / (goals + 1))}, "replay_buffer_kwargs.n_sampled_goal"
    )


def _update_rate(translation: Translation) -> None:
    """Their train_freq counts the steps of each env, and ours counts those of all."""
    keys = "train_freq", "gradient_steps", "n_envs"
    envs_count = translation.count("n_envs", 1)
    updates = translation.count("gradient_steps", -1)
    frequency = translation.value("train_freq")
    unit = "step"
    if isinstance(frequency, list | tuple) and len(frequency) == 2:
        frequency, unit = frequency
    if not is_count(frequency) or unit not in ("step", "episode"):
        given = shown(translation.value("train_freq"))
        translation.problems.add([f"train_freq={given}: must be a number of steps, or as in [1, episode]."])
        frequency = 1
    every_steps = int(frequency) * envs_count
    if unit == "step":
        at_once = every_steps if updates == -1 else updates
        ours = {"agent.update_every_steps": every_steps, "agent.updates_at_once": at_once}
        translation.put(ours, *keys, note="the steps of all envs count")
    else:
        nearest = {"agent.update_every_steps": 1, "agent.updates_at_once": 1}
        translation.lacks(*keys, why="our updates fall by steps, and not by episodes", nearest=nearest)


def _dqn(translation: Translation, steps: int) -> None:
    translation.put({"agent.double": False, "agent.dueling": False})
    translation.put({"agent.grad_clip": translation.number("max_grad_norm")}, "max_grad_norm")
    keys = "exploration_initial_eps", "exploration_final_eps", "exploration_fraction"
    first, last, fraction = map(translation.number, keys)
    end = round(min(fraction, 1000) * steps)
    translation.put({"agent.epsilon": [[0, first], [end, last]] if end > 0 else last}, *keys)

    envs_count = translation.count("n_envs", 1)
    every_steps = max(translation.count("target_update_interval") // envs_count, 1) * envs_count
    networks.put_target_copies(translation, every_steps, "target_update_interval")


def _sac(translation: Translation, _: int) -> None:
    translation.put({"agent.grad_clip": None})
    alpha = translation.value("ent_coef")
    is_learned = isinstance(alpha, str) and bool(re.fullmatch(r"auto(_(\d+\.?\d*|\.\d+)(e-?\d+)?)?", alpha))
    initial = float(alpha.partition("_")[2] or 1) if is_learned else translation.number("ent_coef")
    if is_finite(initial):
        ours = {"agent.initial_alpha": initial or LEAST_ALPHA, "agent.learn_alpha": is_learned}
        translation.put(ours, "ent_coef")
    if not is_learned:
        translation.skip("target_entropy", why="the temperature is fixed")
    elif translation.value("target_entropy") == "auto":
        translation.put({"agent.target_entropy": None}, "target_entropy")
    else:
        translation.put({"agent.target_entropy": translation.number("target_entropy")}, "target_entropy")

    # Their interval counts the updates of one round, and each round begins with a move.
    at_once = max(translation.settings["agent.updates_at_once"], 1)
    interval = translation.count("target_update_interval", 1)
    moves = math.ceil(at_once / interval)
    note = ""
    if interval > 1 and at_once == 1:
        note = (
            "the interval does nothing: Stable-Baselines3 counts it anew in each round of gradient_steps, "
            "and a round of one update always moves the targets"
        )
    elif interval > 1:
        note = (
            f"Stable-Baselines3 moves the targets at {moves} of a round's {at_once} updates, and we at each"
        )
    networks.put_tau(translation, moves / at_once, "target_update_interval", note=note)
    if translation.flag("use_sde"):
        every_steps = translation.settings["agent.update_every_steps"] // translation.count("n_envs", 1)
        is_by_episode = "episode" in shown(translation.value("train_freq"))
        _state_dependent_noise(translation, 1000 if is_by_episode else max(every_steps, 1))
    translation.differs("the critics' squared loss", "ours is Huber's, which is the same for errors below 1")


def _td3(translation: Translation, _: int) -> None:
    translation.put({"agent.grad_clip": None})
    translation.put({"agent.policy_delay": translation.count("policy_delay", 1)}, "policy_delay")
    same = {
        "tau": "agent.tau",
        "target_policy_noise": "agent.target_noise",
        "target_noise_clip": "agent.target_noise_clip",
    }
    translation.copy(translation.number, same)
    kind = translation.value("noise_type")
    deviation = translation.number("noise_std")
    if kind is None:
        translation.put({"agent.exploration_noise": 0.0}, "noise_type")
    elif deviation is None or not re.search("normal|ornstein-uhlenbeck", str(kind)):
        translation.problems.add(["noise_type must be normal or ornstein-uhlenbeck, and needs a noise_std."])
    elif "normal" in str(kind):
        translation.put({"agent.exploration_noise": deviation}, "noise_type", "noise_std")
    else:
        settled = deviation * math.sqrt(OU_TIME_STEP / (1 - OU_CORRELATION**2))
        nearest = {"agent.exploration_noise": rounded(settled), "agent.noise_correlation": OU_CORRELATION}
        why = "our noise has its settled deviation throughout, and does not begin each episode at 0"
        translation.lacks("noise_type", "noise_std", why=why, nearest=nearest)
