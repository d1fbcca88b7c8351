"""Optuna's part in a search: the space as it sees it, and the next point to try."""

import json
import random
from typing import Any

import numpy as np
import optuna

from harness.config.sweeps import Dimension, SearchConfig
from harness.host.sweep import search_space
from harness.storage.sweeps import RULES, Entry

# Enough to find the last untried point of the largest search.
MOST_DRAWS = 200_000


def next_entry(search: SearchConfig, known: list[Entry], number: int) -> Entry:
    """Returns a new trial. Its values are those of no `known` one, which would train the same weights."""
    space = search_space.dimensions(search)
    seed = int(np.random.SeedSequence([search.seed, number]).generate_state(1)[0])
    tried = {_as_text(space, entry.point) for entry in known}
    point = _proposed(search, known, seed)
    generator = random.Random(seed)
    for _ in range(MOST_DRAWS):
        if _as_text(space, point) not in tried:
            break
        point = {key: _drawn(dimension, generator) for key, dimension in space.items()}
    overrides = search_space.as_overrides(search_space.values_of(space, point))
    return Entry(number=number, overrides=overrides, point=point)


def _proposed(search: SearchConfig, known: list[Entry], seed: int) -> dict[str, Any]:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=min(10, 2 + search.trials // 4))
    direction = "maximize" if search.mode == "max" else "minimize"
    study = optuna.create_study(direction=direction, sampler=sampler)
    space = {key: _distribution(dimension) for key, dimension in search_space.dimensions(search).items()}
    for entry in known:
        if entry.score is not None and entry.rules == RULES:
            study.add_trial(_finished(entry, space))
    return study.ask(space).params


def _finished(entry: Entry, space: dict[str, Any]) -> Any:
    """Returns a scored trial in Optuna's form.

    Optuna ranks a pruned trial by its step first, so a score at a rung is never taken for a final one.
    """
    if entry.is_finalist:
        return optuna.trial.create_trial(params=entry.point, distributions=space, value=entry.score)
    return optuna.trial.create_trial(
        params=entry.point,
        distributions=space,
        state=optuna.trial.TrialState.PRUNED,
        intermediate_values={entry.step or 0: entry.score or 0.0},
    )


def _distribution(dimension: Dimension) -> Any:
    if dimension.choices:
        return optuna.distributions.CategoricalDistribution(range(len(dimension.choices)))
    distributions = optuna.distributions
    kind = distributions.IntDistribution if dimension.is_whole else distributions.FloatDistribution
    return kind(dimension.low, dimension.high, log=dimension.log)


def _drawn(dimension: Dimension, generator: random.Random) -> float:
    if dimension.choices:
        return generator.randrange(len(dimension.choices))
    assert dimension.low is not None and dimension.high is not None
    if dimension.is_whole:
        return generator.randint(int(dimension.low), int(dimension.high))
    if dimension.log:
        return dimension.low * (dimension.high / dimension.low) ** generator.random()
    return generator.uniform(dimension.low, dimension.high)


def _as_text(space: dict[str, Dimension], point: dict[str, Any]) -> str:
    return json.dumps(search_space.values_of(space, point), sort_keys=True)
