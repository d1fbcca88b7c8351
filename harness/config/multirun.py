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


def multirun(typed: Sequence[str], sources: Sources, launch: Callable[[list[list[str]]], list[Any]]) -> None:
    """Expands a sweep, and calls `launch` with each job's overrides. It returns a result for each."""
    with plain_errors():
        found = Problems()
        parsed = overrides.parse_all(typed, sources.folders, found, multirun=True)
        found.refuse()
        lines = [*sources.hydra_overrides, *(str(override.input_line) for override in parsed)]
        Plugins.instance().register(CappedLauncher)
        with hydra.initialize_config_dir(str(assets.CONF_DIR), version_base="1.3"):
            engine = GlobalHydra.instance().hydra
        assert engine
        in_files = engine.compose_config("config", lines, RunMode.MULTIRUN).hydra.sweeper.params or {}
        swept = [
            overrides.parse(f"{key}={value}", sources.folders, multirun=True)
            for key, value in in_files.items()
        ]
        latest = {override.key_or_group: override for override in [*swept, *parsed]}
        jobs = math.prod(
            overrides.count_values(each, sources.folders, MAX_JOBS + 1) for each in latest.values()
        )
    if not 0 < jobs <= MAX_JOBS:
        count = "more" if jobs else "none"
        raise Refused(f"A sweep has from 1 to {MAX_JOBS:,} jobs, and this one has {count}.")

    # Hydra insists on a folder of its own, for a note that nothing needs.
    unused = tempfile.TemporaryDirectory()

    def task(batch: list[list[str]]) -> list[Any]:
        unused.cleanup()
        return launch([[overrides.as_typed(line) for line in job] for job in batch])

    ours = [
        f"hydra.sweep.dir={overrides.quoted(unused.name)}",
        "hydra/launcher=harness",
        "hydra.sweeper.max_batch_size=null",
        "hydra.sweeper.params=null",
        *sources.hydra_overrides,
    ]
    chosen = [str(override.input_line) for override in latest.values()]
    try:
        engine.multirun("config", task, [*ours, *chosen], with_log_configuration=False)
    except HydraException as error:
        raise refusal_for(error) from error
    finally:
        unused.cleanup()
