"""Whether a run of one of our agents is too short for its first update."""

from collections.abc import Mapping
from typing import Any

from harness.util.units import round_up


def too_short(config: Mapping[str, Any], footprint: Mapping[str, Any], steps: int) -> str | None:
    """A warning if so. The config and the footprint are in their stored form."""
    agent, train = config["agent"], config["train"]
    # The probe gives settings only for a subclass of one of ours.
    prefix, settings = (
        ("agent.settings.", agent["settings"]) if footprint.get("settings") else ("agent.", agent)
    )
    envs = train["envs"] * max(1, train["runners"])
    if (key := "rollout_steps") in settings:
        first = round_up(settings[key], envs)
    elif (key := "learning_starts") in settings:
        turn_start = max(1, round_up(settings[key], envs) - envs + 1)
        first = round_up(round_up(turn_start, settings["update_every_steps"]), envs)
    else:
        return None
    first += envs * train.get("overlap", False)  # It learns from each step during the next.
    if round_up(steps, envs) >= first:
        return None
    return (
        f"Nothing is learned in {steps:,} steps: the first update comes at step {first:,}. "
        f"Set train.steps={first} or more, or lower {prefix}{key}."
    )
