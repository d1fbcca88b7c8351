"""The simulated time of an episode: its start, its step and its length."""

import math
from dataclasses import dataclass
from typing import Any

from harness.errors import CannotMakeEnv


@dataclass(frozen=True)
class Clock:
    start_s: float
    step_s: float
    episode_steps: int | None  # None if only the FMU or an end condition ends an episode

    def at(self, steps: int) -> float:
        """Returns the time after so many steps. It multiplies, since a sum would drift."""
        return self.start_s + steps * self.step_s

    @property
    def stop_s(self) -> float | None:
        """Returns a time that the last step does not pass, however the FMU rounds."""
        if self.episode_steps is None:
            return None
        return max(self.at(self.episode_steps), self.at(self.episode_steps - 1) + self.step_s)


def clock_for(description: Any, start: Any, step: Any, episode: Any, *, has_end: bool) -> Clock:
    """Returns the clock for the env's arguments. The FMU's default experiment fills in for None."""
    start_s = number("start_seconds", start, _default(description, "startTime") or 0.0)
    assert start_s is not None
    if math.isinf(start_s):
        raise CannotMakeEnv("env.kwargs.start_seconds must be finite.")

    step_s = number("step_seconds", step, _default(description, "stepSize"))
    if step_s is None:
        raise CannotMakeEnv("The FMU names no step size. Set env.kwargs.step_seconds.")
    if not 0 < step_s < math.inf:
        raise CannotMakeEnv(f"env.kwargs.step_seconds must be above 0 and finite, and is {step_s:g}.")
    internal_s = float(description.coSimulation.fixedInternalStepSize or 0)
    if internal_s and not _is_multiple(step_s, internal_s):
        raise CannotMakeEnv(
            f"env.kwargs.step_seconds is {step_s:g}, and must be a multiple of the FMU's fixed step, "
            f"{internal_s:g} s."
        )

    stop_s = _default(description, "stopTime")
    default_s = None if stop_s is None else stop_s - (_default(description, "startTime") or 0.0)
    episode_s = number("episode_seconds", episode, default_s)
    if episode_s is None and not has_end:
        raise CannotMakeEnv("The FMU names no stop time. Set env.kwargs.episode_seconds, or env.kwargs.end.")
    if episode_s is None or episode_s == math.inf:
        return Clock(start_s, step_s, None)
    if not _is_multiple(episode_s, step_s):
        raise CannotMakeEnv(
            f"An episode of {episode_s:g} s is no whole number of steps of {step_s:g} s. Change "
            "env.kwargs.episode_seconds or step_seconds."
        )
    return Clock(start_s, step_s, round(episode_s / step_s))


def number(key: str, given: Any, default: float | None) -> float | None:
    if given is None:
        return default
    if isinstance(given, bool) or not isinstance(given, int | float) or math.isnan(given):
        raise CannotMakeEnv(f"env.kwargs.{key} must be a number, and is {given!r:.200}.")
    return float(given)


def _default(description: Any, name: str) -> float | None:
    value = getattr(description.defaultExperiment, name, None)
    return None if value is None else float(value)


def _is_multiple(whole: float, part: float) -> bool:
    return whole >= part * (1 - 1e-9) and math.isclose(whole / part, round(whole / part), rel_tol=1e-9)
