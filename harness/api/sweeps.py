"""Many runs under one memory budget."""

from collections.abc import Sequence

from harness.api import arguments
from harness.api.arguments import PathLike
from harness.config.multirun import multirun
from harness.runs.standings import Standing
from harness.supervise.progress import SILENT, SweepWatcher
from harness.sweep import starting
from harness.sweep.closing import SweepResult


def sweep(
    overrides: Sequence[str] = (),
    *,
    config_dir: PathLike | None = None,
    config_file: PathLike | None = None,
    watcher: SweepWatcher = SILENT,
    detach: bool = False,
) -> SweepResult:
    """One job for each combination of the overrides' values, as in `["agent=dqn,ppo", "seed=1,2,3"]`."""
    sources, results = arguments.sources(config_dir, config_file, watcher), []
    request = starting.Request(sources, arguments.command(["-m", *overrides], sources), watcher, detach)

    def launch(jobs: list[list[str]]) -> list[Standing]:
        results.append(starting.multirun(jobs, request))
        return results[0].jobs

    multirun(overrides, sources, launch)
    return results[0]


def search(
    overrides: Sequence[str] = (),
    *,
    config_dir: PathLike | None = None,
    config_file: PathLike | None = None,
    watcher: SweepWatcher = SILENT,
    detach: bool = False,
) -> SweepResult:
    """Tries `search.trials` points of `search.space`, stops poor ones early, and saves the best config."""
    sources = arguments.sources(config_dir, config_file, watcher)
    command = arguments.command(["search", *overrides], sources)
    return starting.search(overrides, starting.Request(sources, command, watcher, detach))
