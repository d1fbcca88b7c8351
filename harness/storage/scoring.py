"""What counts as a score: the env's own return, over episodes that all came to an end, or were all cut alike.

Under eval.max_steps=auto, an episode is played until the env ends it. One that outlasts the horizon shows
that there may be no end. Every episode of that evaluation is then scored by its first ENDLESS_STEPS steps, so
that the others are cheap, and so that all cut scores can be compared.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

# Raise this when a change makes new scores incomparable with stored ones.
RULES = 2

ENDLESS_STEPS = 1000
# The shortest horizons. Training evaluates again and again, so it gives up sooner than `eval` does.
TRAINING_HORIZON_STEPS = 10_000
EVAL_HORIZON_STEPS = 100_000
MAX_FAILURES_IN_A_ROW = 3


class Episode(NamedTuple):
    total_reward: float
    length: int
    has_ended: bool  # by the env's own doing
    early_reward: float  # the return of its first ENDLESS_STEPS steps

    @staticmethod
    def of(rewards: Sequence[float], *, has_ended: bool) -> "Episode":
        return Episode(math.fsum(rewards), len(rewards), has_ended, math.fsum(rewards[:ENDLESS_STEPS]))


# Takes an episode's number, and its most steps or None for the horizon. It gives None if the env failed.
Play = Callable[[int, int | None], Episode | None]


@dataclass(frozen=True)
class Score:
    """The episodes of one policy, in the order of their seeds."""

    max_steps: int | None  # the user's limit, or None for eval.max_steps=auto
    played: list[Episode | None] = field(default_factory=list)  # None where the env failed
    is_cut: bool = False

    @property
    def cut_at(self) -> int | None:
        """The most steps that count of each episode, or None if all of them are whole."""
        if not self.is_cut:
            return None
        return self.max_steps or ENDLESS_STEPS

    @property
    def failed_episodes(self) -> int:
        return self.played.count(None)

    @property
    def returns(self) -> list[float]:
        """The returns of the episodes that did not fail."""
        if self.is_cut and not self.max_steps:
            return [episode.early_reward for episode in self.played if episode]
        return [episode.total_reward for episode in self.played if episode]

    @property
    def lengths(self) -> list[int]:
        return [min(episode.length, self.cut_at or episode.length) for episode in self.played if episode]

    @property
    def mean_return(self) -> float | None:
        """None if any episode failed: an env often fails in just the episodes that go badly."""
        if self.failed_episodes or not self.played:
            return None
        return statistics.fmean(self.returns)

    def as_cut(self) -> "Score":
        """Returns the same episodes, scored as if one of them had met the limit."""
        return replace(self, is_cut=True)

    def extended(self, play: Play, episodes: int) -> "Score":
        """Plays on until there are so many episodes in all, or the env keeps failing."""
        played = list(self.played)
        is_cut = self.is_cut
        while len(played) < episodes and played[-MAX_FAILURES_IN_A_ROW:].count(None) < MAX_FAILURES_IN_A_ROW:
            own_limit = ENDLESS_STEPS if is_cut else None
            episode = play(len(played), self.max_steps or own_limit)
            played.append(episode)
            if episode and not episode.has_ended:
                is_cut = True
        return Score(self.max_steps, played, is_cut)

    @staticmethod
    def of(max_steps: int | None, played: Sequence[Sequence[object] | None]) -> "Score":
        """Makes a score from episodes that went through JSON."""
        episodes = [Episode._make(each) if each else None for each in played]
        return Score(max_steps, episodes, any(not episode.has_ended for episode in episodes if episode))


def horizon(least_steps: int, longest_episode: int) -> int:
    """Says after how many steps an episode is taken to have no end, given training's longest."""
    return max(least_steps, 2 * longest_episode)


def on_equal_terms(scores: Sequence[Score]) -> list[Score]:
    """Cuts all of these scores if any is cut. They must have the same eval.max_steps."""
    if any(score.is_cut for score in scores):
        return [score.as_cut() for score in scores]
    return list(scores)


def cut_words(cut_at: int) -> str:
    return f"cut at {cut_at:,} steps"
