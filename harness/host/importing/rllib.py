"""Translates an RLlib config of either API stack: its env, its sampling, and when it stops and evaluates."""

import re
from collections.abc import Mapping
from typing import Any

from harness.host.importing import carla, envs, rllib_agents, rllib_keys, rllib_networks, rllib_stock
from harness.host.importing.translation import Translation, is_finite
from harness.host.importing.values import Code

DEPRECATED = -1  # RLlib's value for a setting that it has dropped
MAY_BE_NEGATIVE = ("env_config", "stop", "target_entropy", "v_min", "v_max")
MOST_RUNNERS = 64
ATARI_FRAME_SKIP = 4
# Tune's criteria for a stop, by the last part of their names.
STEPS = r"(agent_)?timesteps_total|num_(env|agent)_steps_sampled(_lifetime)?"
RETURNS = r"episode_(reward|return)_mean"
RLLIBS_OWN = re.compile(r"<(class '|function )(ray\.rllib\.|AlgorithmConfig\.DEFAULT).*")


def is_new_stack(config: Mapping[str, Any], algorithm: str, *, is_python: bool) -> bool:
    """Says which API stack a config is for, since their defaults and their networks differ."""
    if algorithm not in rllib_keys.NEW:
        return False
    for flag in rllib_keys.STACK_FLAGS:
        if isinstance(config.get(flag), bool):
            return bool(config[flag])
    for names, is_new in (
        (rllib_keys.ONLY_NEW, True),
        (rllib_keys.ONLY_OLD, False),
        (rllib_keys.NEWER_NAMES, True),
    ):
        if any(name in config for name in names.split()):
            return is_new
    return is_python


def translate(config: Mapping[str, Any], algorithm: str, steps: int | None, *, is_new: bool) -> Translation:
    """Returns the config as our settings. It may have the `env` and the `stop` of Tune's experiment."""
    translation = Translation(_todays_names(config), ["env_config"], steps)
    translation.defaults = dict((rllib_keys.NEW if is_new else rllib_keys.OLD)[algorithm])
    _skip_unset(translation)
    _env(translation, is_new=is_new)
    sampling = _runners(translation)
    if translation.value("seed") is not None:
        translation.put({"seed": translation.count("seed")}, "seed")
    if algorithm in rllib_stock.ALGORITHMS:
        rllib_stock.translate(translation, algorithm)
        iteration_steps = None
    else:
        translation.groups["agent"] = algorithm
        iteration_steps = rllib_agents.translate(translation, sampling, is_new=is_new)
        rllib_networks.translate(translation, is_new=is_new)
        _normalization(translation)
        _evaluation(translation, iteration_steps)
    _stop(translation, iteration_steps)
    translation.finish(rllib_keys.NOT_NEEDED, rllib_keys.OFF, rllib_keys.LACKING)
    return translation


def _todays_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """Renames the sections that have had several names, and what params.json keeps under a private one."""
    names = {
        "model_config_dict": "model_config",
        "_model_config": "model_config",
        "_model_config_dict": "model_config",
        "_train_batch_size_per_learner": "train_batch_size_per_learner",
        "optimization_config": "optimization",
        "Q_model": "q_model_config",
        "policy_model": "policy_model_config",
        "input_": "input",
    }
    renamed = dict(config)
    for old, new in names.items():
        if old in renamed and renamed.get(new) in (None, DEPRECATED, {}):
            renamed[new] = renamed.pop(old)
    return renamed


def _skip_unset(translation: Translation) -> None:
    """Drops what params.json holds for a setting that nobody has made."""
    for key, value in list(translation.given.items()):
        if value == DEPRECATED and key.partition(".")[0] not in MAY_BE_NEGATIVE:
            translation.skip(key, why="RLlib has dropped it, and marks that with -1")
            del translation.given[key]
        elif isinstance(value, str) and RLLIBS_OWN.fullmatch(value) and not key.endswith(".type"):
            translation.skip(key, why="it is one of RLlib's own parts")


def _env(translation: Translation, *, is_new: bool) -> None:
    env_config = translation.given.get("env_config")
    if carla.is_carlas(env_config):
        carla.translate(translation)
    else:
        envs.translate(translation, "env")
        if envs.is_atari(translation):
            _atari(translation, is_new=is_new)
        elif env_config:
            envs.put_kwargs(translation, "env_config", env_config)
    horizon = translation.count("horizon", 1)
    if horizon:
        envs.add_wrapper(
            translation, {"_target_": "gymnasium.wrappers.TimeLimit", "max_episode_steps": horizon}
        )
        translation.put({"env.wrappers": translation.settings["env.wrappers"]}, "horizon")

    translation.defaults["clip_rewards"] = envs.is_atari(translation) and not is_new
    clip = translation.value("clip_rewards")
    if clip is None:
        clip = translation.defaults["clip_rewards"]
    if clip is True and not envs.is_atari(translation):
        why = "RLlib keeps only a reward's sign, and we clip it to -1..1"
        translation.lacks("clip_rewards", why=why, nearest={"env.clip_reward": True})
    elif clip in (False, 1):
        translation.put({"env.clip_reward": bool(clip)}, "clip_rewards")
    elif is_finite(clip):
        limits = {"min_reward": -clip, "max_reward": clip}
        envs.add_wrapper(translation, {"_target_": "gymnasium.wrappers.ClipReward", **limits})
        ours = {"env.clip_reward": False, "env.wrappers": translation.settings["env.wrappers"]}
        translation.put(ours, "clip_rewards")


def _atari(translation: Translation, *, is_new: bool) -> None:
    """The game skips frames, or else RLlib's wrapper does. Ours is always the wrapper."""
    env_config = translation.given.get("env_config")
    frame_skip = ATARI_FRAME_SKIP
    if isinstance(env_config, dict) and env_config:
        others = translation.arguments(env_config, "env_config")
        own_skip = others.pop("frameskip", 1)
        if own_skip != 1:
            frame_skip = own_skip
        translation.put({"env.kwargs": translation.settings.get("env.kwargs", {}) | others}, "env_config")
    translation.defaults["model.dim"] = 84
    wrapper = envs.atari_wrapper(frame_skip=frame_skip, screen_size=translation.count("model.dim", 1))
    envs.add_wrapper(translation, wrapper)
    translation.put({"env.wrappers": [wrapper]}, "model.dim")
    if translation.value("model.framestack") is False:
        translation.put({"env.frame_stack": 1}, "model.framestack")
    envs.note_atari_differences(translation, ends_at_lost_life=not is_new)


def _runners(translation: Translation) -> rllib_agents.Sampling:
    runners_key = translation.spelling("num_env_runners", "num_rollout_workers", "num_workers")
    envs_key = translation.spelling("num_envs_per_env_runner", "num_envs_per_worker")
    runners = translation.count(runners_key)
    envs_each = translation.count(envs_key, 1)
    sampling = rllib_agents.Sampling(runners, envs_each)
    note = ""
    if runners > MOST_RUNNERS:
        total = runners * envs_each
        runners = max(each for each in range(1, MOST_RUNNERS + 1) if total % each == 0)
        envs_each = total // runners
        note = "as many envs in all"
    translation.put({"train.runners": runners, "train.envs": envs_each}, runners_key, envs_key, note=note)
    return sampling


def _normalization(translation: Translation) -> None:
    translation.put({"agent.normalize_rewards": False})
    key = "observation_filter"
    connector = translation.given.get("env_to_module_connector")
    if isinstance(connector, Code) and re.fullmatch(r"lambda [^:]*: \[?MeanStdFilter\(\)\]?", connector.text):
        translation.put({"agent.normalize_observations": True}, "env_to_module_connector")
        translation.skip(key, why="the connector takes its place")
    elif translation.value(key) in ("NoFilter", None):
        translation.put({"agent.normalize_observations": False}, key)
    elif translation.value(key) in ("MeanStdFilter", "ConcurrentMeanStdFilter"):
        translation.put({"agent.normalize_observations": True}, key)
    else:
        translation.lacks(
            key, why="give your own filter as env.wrappers", nearest={"agent.normalize_observations": False}
        )


def _evaluation(translation: Translation, iteration_steps: int) -> None:
    duration_key = translation.spelling("evaluation_duration", "evaluation_num_episodes")
    keys = duration_key, "evaluation_duration_unit"
    interval = translation.count("evaluation_interval")
    if not interval:
        translation.skip("evaluation_interval", *keys, why="a run evaluates every eval.every_steps anyway")
        return
    note = f"an iteration has at least {iteration_steps:,} steps"
    translation.put({"eval.every_steps": interval * iteration_steps}, "evaluation_interval", note=note)
    if translation.value(keys[1]) == "episodes" and translation.value(duration_key) != "auto":
        translation.put({"eval.episodes": translation.count(duration_key, 1)}, *keys)
    else:
        translation.lacks(*keys, why="an evaluation has a number of whole episodes, which is eval.episodes")


def _stop(translation: Translation, iteration_steps: int | None) -> None:
    """Translates Tune's criteria, of which the first to be met ends a run."""
    limits = {}
    callbacks = {}
    for key in translation.within("stop."):
        name = key.removeprefix("stop.").rpartition("/")[2]
        if not is_finite(translation.given[key]):
            continue
        if re.fullmatch(STEPS, name):
            limits[key] = translation.count(key, 1)
        elif name == "training_iteration" and iteration_steps:
            limits[key] = (translation.count(key, 1) or 0) * iteration_steps
        elif name == "time_total_s":
            note = "each start has the whole of it"
            translation.put({"train.time_limit": f"{round(translation.number(key))}s"}, key, note=note)
        elif re.fullmatch(RETURNS, name) and iteration_steps:
            callbacks[key] = _stop_at_return(translation, key)
    if callbacks:
        translation.put({"callbacks": list(callbacks.values())}, *callbacks)
    by_iterations = any(key.endswith("training_iteration") for key in limits)
    note = f"an iteration has at least {iteration_steps:,} steps" if by_iterations else ""
    translation.settle_steps(min(filter(None, limits.values()), default=None), *limits, note=note)


def _stop_at_return(translation: Translation, key: str) -> dict[str, Any]:
    callback = {"_target_": "harness.rl.StopAtReturn", "target": translation.number(key)}
    if key.startswith("stop.evaluation/"):
        return callback
    episodes_key = translation.spelling("metrics_num_episodes_for_smoothing", "metrics_smoothing_episodes")
    return callback | {"on": "training", "episodes": translation.count(episodes_key, 1)}
