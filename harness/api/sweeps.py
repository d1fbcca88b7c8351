"""Many runs under one memory budget."""

from harness.api import arguments
from harness.api.arguments import PathLike
from harness.config.mappings import Overrides, typed
from harness.config.multirun import multirun
from harness.host.supervise.progress import SILENT, SweepWatcher
from harness.host.sweep import composing, lifecycle
from harness.host.sweep.closing import SweepResult
from harness.host.sweep.starting import Request
from harness.storage.job_status import JobStatus


def sweep(
    overrides: Overrides = (),
    *,
    config_dir: PathLike | None = None,
    config_file: PathLike | None = None,
    watcher: SweepWatcher = SILENT,
    detach: bool = False,
) -> SweepResult:
    """Trains a run for each combination of the overrides' values, under one memory budget.

    Args:
        overrides: The settings and their values, as in `["agent=dqn,ppo", "seed=1,2,3"]`. In a dict, a list
            or a range is the values to try.
        config_dir: Your own config folder. The default is ./conf.
        config_file: A whole config, which the overrides change.
        watcher: Follows the jobs.
        detach: Return once a background process has taken the sweep over.

    Returns:
        The sweep's `path`, `state`, `message` and `exit_code`, and its table as `jobs`.
    """
    overrides = typed(overrides, sweep=True)
    sources = arguments.sources(config_dir, config_file, watcher)
    results = []
    request = Request(sources, arguments.command(["-m", *overrides], sources), watcher, detach)

    def launch(jobs: list[list[str]]) -> list[JobStatus]:
        results.append(lifecycle.multirun(jobs, request))
        return results[0].jobs

    multirun(overrides, sources, launch, composing.note_problems)
    return results[0]


def search(
    overrides: Overrides = (),
    *,
    config_dir: PathLike | None = None,
    config_file: PathLike | None = None,
    watcher: SweepWatcher = SILENT,
    detach: bool = False,
) -> SweepResult:
    """Tries `search.trials` points of `search.space`, stops poor ones early, and saves the best config.

    Args:
        overrides: The settings, with those of `search`, as a list of `key=value` or a dict.
        config_dir: Your own config folder. The default is ./conf.
        config_file: A whole config, which the overrides change.
        watcher: Follows the trials.
        detach: Return once a background process has taken the search over.

    Returns:
        The search's `path`, `state`, `message` and `exit_code`, and its table as `jobs`.
    """
    overrides = typed(overrides)
    sources = arguments.sources(config_dir, config_file, watcher)
    command = arguments.command(["search", *overrides], sources)
    return lifecycle.search(overrides, Request(sources, command, watcher, detach))
