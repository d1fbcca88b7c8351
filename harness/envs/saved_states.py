"""Decides when the state of a long episode is saved, so that a rebuild need not begin at its seed.

A saved state is first a candidate. Some steps later the pool rebuilds the episode from it, and so checks it.
If those steps come out the same, the episode goes on in the rebuilt env, with the candidate as its base.

A state may lack something that shows only much later, such as a timer. So a run's first check waits until the
episode is all but over, or as long as it can be played again, and no episode loads a state before that.
From then on the unbroken run, too, has only what the saved state holds, so a restart cannot differ from it.
"""

import math
from typing import NamedTuple

from harness.config.schema import Config, EnvConfig
from harness.replay.observations import Observation
from harness.util.trees import State
from harness.util.units import MIB

MAX_BYTES = 16 * MIB  # of one state for each env. A base and a candidate are held at once.
MAX_CALLS = 1000  # of a script, in one episode. A rebuild repeats them all.
CHECKED_SHARE = 0.02  # of an interval, in each check after a run's first
LEAST_CHECKED_STEPS = 16
MOST_LOSSES = 3  # of a host, in one check


class SavedState(NamedTuple):
    """An episode after `length` steps."""

    length: int
    digest: int
    calls: int  # how many a script had made
    frames: Observation  # the env's frame stack
    content: bytes  # what its host gave
    check_length: int  # the episode's length at which it is checked


def interval(config: EnvConfig) -> int:
    """Returns the steps between two saved states of an episode. A rebuild may have to play two intervals."""
    return min(config.save_state_every_steps, config.max_rebuild_steps // 2)


class Saving:
    """The run's schedule of saved states, and what it has learned of them."""

    def __init__(self, config: Config) -> None:
        self.every_steps = interval(config.env)
        self._max_rebuild_steps = config.env.max_rebuild_steps
        self.max_bytes_each = MAX_BYTES // config.train.total_envs
        self.has_passed = False  # a check
        self.problem: str | None = None  # why no more states are saved
        self.due_step: float = 0  # the pool's next step at which a state may have to be saved or checked

    def give_up(self, problem: str) -> None:
        if not self.problem:
            self.problem = problem
            print(f"From now on, long episodes are rebuilt by playing them again: {problem}.")

    def is_due(self, length: int) -> bool:
        """Says whether an episode of this length is saved now."""
        return not self.problem and length > 0 and length % self.every_steps == 0

    def check_length(self, length: int, time_limit: int | None) -> int | None:
        """Returns the length at which a state that is saved now is checked, or None if it cannot be."""
        if not self.has_passed:
            latest = self._max_rebuild_steps - self._max_rebuild_steps % self.every_steps
            if time_limit:
                latest = min(latest, time_limit - 1)
            return latest if latest - length >= min(LEAST_CHECKED_STEPS, self.every_steps) else None
        steps = max(LEAST_CHECKED_STEPS, math.ceil(CHECKED_SHARE * self.every_steps))
        return length + min(steps, self.every_steps)

    def steps_until_due(self, length: int, candidate: SavedState | None) -> float:
        if candidate:
            return candidate.check_length - length
        if self.problem:
            return math.inf
        return self.every_steps - length % self.every_steps

    def save(self) -> State:
        return {"every_steps": self.every_steps, "has_passed": self.has_passed, "problem": self.problem}

    def load(self, state: State) -> None:
        self.every_steps = state["every_steps"]  # A resume may change env.max_rebuild_steps, but not this.
        self.has_passed = state["has_passed"]
        self.problem = state["problem"]
