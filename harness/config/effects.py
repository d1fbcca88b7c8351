"""Settings of our agents that would do nothing, given the others."""

from collections.abc import Iterator

from harness.config import defaults
from harness.config.agents import BuiltInConfig, OffPolicyConfig, PpoConfig, SacConfig, Trainee
from harness.config.schema import Config
from harness.errors import Refused


def check(settings: Trainee, config: Config, prefix: str = "agent.") -> None:
    if not isinstance(settings, BuiltInConfig):
        return
    fields = type(settings).model_fields
    for key, reason in _idle(settings, config, prefix):
        if (value := getattr(settings, key)) != (None if fields[key].is_required() else fields[key].default):
            raise Refused(f"{prefix}{key}={value} would do nothing, since {reason}.")
    if isinstance(settings, OffPolicyConfig) and settings.hindsight and config.train.overlap:
        raise Refused(
            f"{prefix}hindsight asks the env for rewards between its steps, so it takes no train.overlap."
        )


def warnings(settings: Trainee, *, has_images: bool, has_vectors: bool) -> Iterator[str]:
    """Names each idle key that is set. One experiment may set them for several envs, so they are allowed."""
    given = settings.model_dump(mode="json")
    for key, reason in idle_keys(settings, has_images=has_images, has_vectors=has_vectors).items():
        if given[key] != defaults.of_agent(given["name"])[key]:
            yield f"agent.{key} does nothing, since {reason}."


def idle_keys(settings: Trainee, *, has_images: bool, has_vectors: bool) -> dict[str, str]:
    """Returns each key that is for a part which this agent lacks on this env, with the reason."""
    idle: dict[str, str] = {}
    if not isinstance(settings, BuiltInConfig) or settings.module:
        return idle
    if not has_images:
        idle |= dict.fromkeys(("conv", "conv_hidden"), "the env has no pictures")
    if not has_vectors:
        idle |= dict.fromkeys(("hidden", "activation"), "the env has only pictures")
    if isinstance(settings, OffPolicyConfig) and not settings.prioritized:
        idle |= dict.fromkeys(("priority_alpha", "priority_beta"), "agent.prioritized is false")
    return idle


def _idle(settings: BuiltInConfig, config: Config, prefix: str) -> Iterator[tuple[str, str]]:
    """Each key that has no effect, and why."""
    if isinstance(settings, OffPolicyConfig) and not settings.hindsight:
        yield "hindsight_share", f"{prefix}hindsight is not set"
    if isinstance(settings, SacConfig) and not settings.learn_alpha:
        yield "target_entropy", f"{prefix}learn_alpha is false"
    if not isinstance(settings, PpoConfig):
        return
    steps_each = -(-settings.rollout_steps // config.train.total_envs)
    if not settings.recurrent:
        yield from ((key, f"{prefix}recurrent is not set") for key in ("recurrent_size", "sequence_steps"))
    elif settings.sequence_steps > settings.batch_size:
        yield (
            "sequence_steps",
            f"a sequence is no longer than {prefix}batch_size={settings.batch_size}. Raise that",
        )
    elif settings.sequence_steps > steps_each:
        yield "sequence_steps", f"a rollout has {steps_each} steps of each env. Raise {prefix}rollout_steps"
    if settings.epochs == 1 and settings.batch_size >= steps_each * config.train.total_envs:
        yield from ((key, "each rollout has only one update") for key in ("target_kl", "value_clip"))
