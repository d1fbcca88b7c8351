"""Hydra's multirun: its sweeper expands the overrides, and the harness's launcher is given the jobs."""

import math
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode

from harness.config import overrides
from harness.config.compose import Sources, plain_errors, refusal_for
from harness.config.problems import Problems
from harness.config.sweeps import MAX_JOBS
from harness.errors import Refused
from harness.util import assets
from hydra_plugins.harness_launcher import CappedLauncher

Jobs = list[list[str]]  # each job's overrides


def multirun(
    typed: Sequence[str],
    sources: Sources,
    launch: Callable[[Jobs], list[Any]],
    note_problems: Callable[[Jobs, Sources, Problems], None] | None = None,
) -> None:
    """Expands a sweep, and calls `launch` with each job's overrides. It returns a result for each.

    If an override is refused, `note_problems` gets the jobs of the others, so that one refusal lists all.
    """
    found = Problems()

    def only_check(jobs: Jobs) -> list[Any]:
        if note_problems:
            note_problems(jobs, sources, found)
        raise found.refusal()

    with found.noted():
        engine, chosen = _prepare(typed, sources, found)
        if found:
            _expand(engine, chosen, sources, only_check)
    found.refuse()
    _expand(engine, chosen, sources, launch)


def _prepare(typed: Sequence[str], sources: Sources, found: Problems) -> tuple[Any, list[str]]:
    """Returns Hydra, and the overrides that it can expand. The problem of each other one is noted."""
    with plain_errors():
        parsed = overrides.parse_all(typed, sources.folders, found, multirun=True)
        lines = [*sources.hydra_overrides, *(str(override.input_line) for override in parsed)]
        Plugins.instance().register(CappedLauncher)
        with hydra.initialize_config_dir(str(assets.CONF_DIR), version_base="1.3"):
            engine = GlobalHydra.instance().hydra
        assert engine
        in_files = engine.compose_config("config", lines, RunMode.MULTIRUN).hydra.sweeper.params or {}
        in_files_typed = [f"{key}={value}" for key, value in in_files.items()]
        swept = overrides.parse_all(in_files_typed, sources.folders, found, multirun=True)
        latest = {override.key_or_group: override for override in [*swept, *parsed]}
        counts = {}
        for key, override in latest.items():
            with found.noted():
                counts[key] = overrides.count_values(override, sources.folders, MAX_JOBS + 1)
        overrides.go_on_without(latest.keys() - counts.keys(), found)
    jobs = math.prod(counts.values())
    if not 0 < jobs <= MAX_JOBS:
        count = "more" if jobs else "none"
        raise Refused(f"A sweep has from 1 to {MAX_JOBS:,} jobs, and this one has {count}.")
    return engine, [str(latest[key].input_line) for key in counts]


def _expand(engine: Any, chosen: list[str], sources: Sources, launch: Callable[[Jobs], list[Any]]) -> None:
    # Hydra insists on a folder of its own, for a note that nothing needs.
    unused = tempfile.TemporaryDirectory()

    def task(batch: Jobs) -> list[Any]:
        unused.cleanup()
        return launch([[overrides.as_typed(line) for line in job] for job in batch])

    ours = [
        f"hydra.sweep.dir={overrides.quoted(unused.name)}",
        "hydra/launcher=harness",
        "hydra.sweeper.max_batch_size=null",
        "hydra.sweeper.params=null",
        *sources.hydra_overrides,
    ]
    try:
        engine.multirun("config", task, [*ours, *chosen], with_log_configuration=False)
    except HydraException as error:
        raise refusal_for(error) from error
    finally:
        unused.cleanup()
