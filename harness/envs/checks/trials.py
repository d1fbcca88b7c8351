"""Plays short random episodes that show, before any training, whether an env repeats itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from harness.envs.lasting.carry import found_in, with_found
from harness.envs.outcomes import Outcome
from harness.envs.pool import EnvPool
from harness.envs.transport.clients import Lost

# One seed, another, and the first again. The one between moves any lasting state.
REPEAT_SEEDS = (1, 2, 1)
REPEAT_STEPS = 40
DISTURBING_STEPS = 3


class Repeat(NamedTuple):
    """An episode that the env gives whenever it has this carry."""

    digest: int
    carry: Any


def repeats_itself(pool: EnvPool) -> Repeat | None:
    """Returns an episode that the env repeats, or None if one seed gives different episodes."""
    while True:
        try:
            return _find_repeat(pool)
        except Lost as loss:
            pool.recover(0, loss)
            pool.call_first("describe")


def _find_repeat(pool: EnvPool) -> Repeat | None:
    given = with_found(pool.description["carry"], None)
    first, _, again = (_play(pool, seed, given) for seed in REPEAT_SEEDS)
    if first == again:
        return Repeat(first, given)
    if found_in(pool.description["carry"]) is None:
        return None
    # Its attributes may explain that. Then a new copy begins alike, and repeats itself once they are set.
    pool.renew_first()
    if _play(pool, REPEAT_SEEDS[0], given) != first:
        return None
    carry = pool.call_first("describe")["carry"]
    first, _, again = (_play(pool, seed, carry) for seed in REPEAT_SEEDS)
    return Repeat(first, carry) if first == again else None


def is_disturbed(pool: EnvPool, alone: Repeat) -> bool:
    """Says whether that episode changes when a second env is made and played in the middle of it."""
    has_played = False

    def disturb() -> None:
        nonlocal has_played
        _reset_second(pool)
        for action in pool.spec.actions.draw(DISTURBING_STEPS, np.random.default_rng(0)):
            if Outcome(*pool.call_evaluation_env("step", action)).done:
                break
        has_played = True

    try:
        return _play(pool, REPEAT_SEEDS[0], alone.carry, disturb) != alone.digest
    except Exception as error:
        if isinstance(error, Lost):
            pool.recover(0, error)
            pool.call_first("describe")
        return has_played  # A second env that fails by itself only costs the evaluation.


def problem_with_second(pool: EnvPool) -> str | None:
    """Returns why a second env cannot be made and reset beside the first, if it cannot."""
    try:
        _reset_second(pool)
    except Exception as error:
        if isinstance(error, Lost):
            pool.recover(0, error)
            pool.call_first("describe")
        return f"{error!s:.200}"
    return None


def _reset_second(pool: EnvPool) -> None:
    carry = pool.call_evaluation_env("describe")["carry"]
    pool.call_evaluation_env("reset", REPEAT_SEEDS[1], carry)


def _play(pool: EnvPool, seed: int, carry: Any, between: Callable[[], None] = lambda: None) -> int:
    """Plays the start of an episode at random, and returns its digest. It calls `between` after the reset."""
    rng = np.random.default_rng(seed)
    observation = pool.call_first("reset", seed, carry)
    if isinstance(observation, str):
        return 0
    digest = Outcome(observation).digest()
    between()
    for _ in range(REPEAT_STEPS):
        outcome = Outcome(*pool.call_first("step", pool.spec.actions.draw(1, rng)[0]))
        digest = outcome.digest(digest)
        if outcome.done:
            break
    return digest
