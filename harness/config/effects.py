"""Finds the settings of our agents that would do nothing, given the others or the env."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from harness.config import defaults, problems
from harness.config.agents import (
    BuiltInConfig,
    DqnConfig,
    OffPolicyConfig,
    PpoConfig,
    SacConfig,
    ShippedConfig,
    Td7Config,
    Trainee,
)
from harness.config.schema import Config

PRIORITY_KEYS = ("priority_alpha", "priority_beta")
PLAYING_KEYS = (
    "learning_starts",
    "update_every_steps",
    "updates_at_once",
    "noise_correlation",
    "exploration_noise",
    "epsilon",
    "temperature",
    "policy_checkpoints",
)
ASSESSMENT_KEYS = ("assessed_episodes", "assess_more_after_updates", "max_assessed_steps")


def check(settings: Trainee, config: Config, prefix: str = "agent.") -> None:
    """Raises Refused if a key is set that the other settings leave without effect."""
    if isinstance(settings, BuiltInConfig):
        problems.refuse(_problems(settings, config, prefix))
    if isinstance(settings, Td7Config):
        problems.refuse(_set_in_vain(settings, _idle_in_td7(settings, config, prefix), prefix))


def _problems(settings: BuiltInConfig, config: Config, prefix: str) -> Iterator[str]:
    yield from _set_in_vain(settings, _idle_by_settings(settings, config, prefix), prefix)
    if settings.conv_hidden is None and not isinstance(settings, DqnConfig | PpoConfig):
        yield f"{prefix}conv_hidden needs a size, since the critics join an action to that layer."
    if isinstance(settings, DqnConfig) and settings.quantiles and not settings.is_all_ours:
        yield (
            f"{prefix}quantiles has a module and a loss of its own, so it takes neither {prefix}module nor "
            f"{prefix}learner."
        )
    if isinstance(settings, OffPolicyConfig) and settings.hindsight and config.train.overlap:
        yield f"{prefix}hindsight asks the env for rewards between its steps, so it takes no train.overlap."


def check_priorities(settings: Trainee) -> None:
    """Does the same for the keys of prioritized replay. A stored run may have them, so it is spared this."""
    if isinstance(settings, BuiltInConfig):
        problems.refuse(_set_in_vain(settings, _idle_priorities(settings).items(), "agent."))


def check_given_steps(config: Config) -> None:
    """Does the same for the demonstrator's steps, and for the callbacks of an offline run."""
    found = []
    usual_steps = defaults.of_section("train")["demonstrator_steps"]
    if config.train.demonstrator_steps != usual_steps and not config.train.demonstrator:
        found.append("train.demonstrator_steps would do nothing without train.demonstrator.")
    for callback in config.callbacks:
        name = str(callback["_target_"])
        if config.train.offline and name.startswith("harness.") and callback.get("on") == "training":
            found.append(
                f"{name} with on=training would do nothing, since train.offline=true plays no training "
                "episode. Use on=evaluation."
            )
    problems.refuse(found)


def warnings(settings: Trainee, *, has_images: bool, has_vectors: bool) -> Iterator[str]:
    """Names each key that is set and does nothing on this env. One experiment may serve several envs."""
    given = settings.model_dump(mode="json")
    for key, reason in _idle_on_env(settings, has_images, has_vectors).items():
        if given[key] != defaults.of_agent(given["name"])[key]:
            yield f"agent.{key} does nothing, since {reason}."


def idle_keys(settings: Trainee, *, has_images: bool, has_vectors: bool) -> dict[str, str]:
    """Returns each key that is for a part which this agent lacks on this env, with the reason."""
    return _idle_on_env(settings, has_images, has_vectors) | _idle_priorities(settings)


def _set_in_vain(settings: ShippedConfig, idle: Iterable[tuple[str, str]], prefix: str) -> Iterator[str]:
    """Yields a problem for each of these idle keys that does not have its default."""
    for key, reason in idle:
        value = settings.model_dump(mode="json", include={key})[key]
        if value != _default(settings, key):
            yield f"{prefix}{key}={value} would do nothing, since {reason}."


def _default(settings: ShippedConfig, key: str) -> Any:
    field = type(settings).model_fields[key]
    if field.is_required():
        return defaults.of_agent(settings.name)[key]
    return field.default  # A user's subclass has given it one.


def _idle_on_env(settings: Trainee, has_images: bool, has_vectors: bool) -> dict[str, str]:
    idle: dict[str, str] = {}
    if not isinstance(settings, BuiltInConfig) or settings.module:
        return idle
    if not has_images:
        idle |= dict.fromkeys(("conv", "conv_hidden"), "the env has no pictures")
    if not has_vectors:
        idle |= dict.fromkeys(("hidden", "activation"), "the env has only pictures")
        if hasattr(settings, "critic_hidden"):
            idle["critic_hidden"] = "the env has only pictures"
    return idle


def _idle_priorities(settings: Trainee) -> dict[str, str]:
    if isinstance(settings, OffPolicyConfig) and not settings.prioritized:
        return dict.fromkeys(PRIORITY_KEYS, "agent.prioritized is false")
    return {}


def _idle_by_data(settings: ShippedConfig, config: Config) -> Iterator[tuple[str, str]]:
    """Yields each key that has no effect with only given data, or with none, and why."""
    if config.train.offline:
        for key in PLAYING_KEYS:
            if hasattr(settings, key):
                yield key, "train.offline=true plays no training episode, and takes one update at each step"
    has_data = config.train.demonstrator or config.replay.start_from
    if getattr(settings, "imitation", None) and not has_data:
        yield "imitation", "neither train.demonstrator nor replay.start_from is set"


def _idle_in_td7(settings: Td7Config, config: Config, prefix: str) -> Iterator[tuple[str, str]]:
    yield from _idle_by_data(settings, config)
    for key in ASSESSMENT_KEYS:
        if config.train.offline:
            yield key, "train.offline=true plays no episode to assess"
        elif not settings.policy_checkpoints:
            yield key, f"{prefix}policy_checkpoints is false"


def _idle_by_settings(settings: BuiltInConfig, config: Config, prefix: str) -> Iterator[tuple[str, str]]:
    """Yields each key that has no effect, and why."""
    if not settings.head_hidden:
        yield "head_activation", f"{prefix}head_hidden has no layers"
    if isinstance(settings, DqnConfig) and settings.temperature is not None:
        yield "epsilon", f"{prefix}temperature is set"
    if isinstance(settings, OffPolicyConfig) and not settings.hindsight:
        yield "hindsight_share", f"{prefix}hindsight is not set"
    if isinstance(settings, OffPolicyConfig):
        yield from _idle_by_data(settings, config)
    if isinstance(settings, SacConfig) and not settings.learn_alpha:
        yield "target_entropy", f"{prefix}learn_alpha is false"
    if not isinstance(settings, PpoConfig):
        return

    if settings.model.get("vf_share_layers"):
        yield "critic_hidden", f"{prefix}model.vf_share_layers gives the critic the actor's layers"
    steps_each = math.ceil(settings.rollout_steps / config.train.total_envs)
    if not settings.recurrent:
        for key in ("recurrent_size", "sequence_steps"):
            yield key, f"{prefix}recurrent is not set"
    elif settings.sequence_steps > settings.batch_size:
        reason = f"a sequence is no longer than {prefix}batch_size={settings.batch_size}. Raise that"
        yield "sequence_steps", reason
    elif settings.sequence_steps > steps_each:
        yield "sequence_steps", f"a rollout has {steps_each} steps of each env. Raise {prefix}rollout_steps"
    if settings.epochs == 1 and settings.batch_size >= steps_each * config.train.total_envs:
        for key in ("target_kl", "value_clip"):
            yield key, "each rollout has only one update"
