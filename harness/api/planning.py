"""Planning alone."""

from harness.api import arguments
from harness.api.arguments import PathLike
from harness.config.compose import compose
from harness.config.mappings import Overrides, typed
from harness.host.plan.planner import Planned, plan_new
from harness.host.slurm import commands
from harness.host.supervise.progress import SILENT, Watcher


def plan(
    overrides: Overrides = (),
    *,
    config_dir: PathLike | None = None,
    config_file: PathLike | None = None,
    watcher: Watcher = SILENT,
) -> Planned:
    """Works out what fits, and trains nothing."""
    config = compose(typed(overrides), arguments.sources(config_dir, config_file, watcher))
    planned = plan_new(config, watcher.say)
    if config.launcher.is_slurm:
        commands.check(planned.request())
    return planned
