"""Whether a run of one of our agents is too short for its first update."""

from collections.abc import Mapping
from typing import Any

from harness.util.units import round_up


def too_short(config: Mapping[str, Any], footprint: Mapping[str, Any], steps: int) -> str | None:
    """Returns a warning if nothing is learned in `steps`. The config and footprint are in stored form."""
    train = config["train"]
    if train["offline"]:
        return None
    settings = config["agent"]
    prefix = "agent."
    if footprint.get("settings"):  # The probe gives those only for a subclass of one of our agents.
        settings = settings["settings"]
        prefix = "agent.settings."

    envs = train["envs"] * max(1, train["runners"])
    if "rollout_steps" in settings:
        key = "rollout_steps"
        first = round_up(settings[key], envs)
    elif "learning_starts" in settings:
        key = "learning_starts"
        turn_start = max(1, round_up(settings[key], envs) - envs + 1)
        first = round_up(round_up(turn_start, settings["update_every_steps"]), envs)
    else:
        return None
    if train["overlap"]:  # It learns from each step during the next.
        first += envs
    if round_up(steps, envs) >= first:
        return None
    return (
        f"Nothing is learned in {steps:,} steps: the first update comes at step {first:,}. "
        f"Set train.steps={first} or more, or lower {prefix}{key}."
    )
