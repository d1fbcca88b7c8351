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
    """Works out what fits the budget, and trains nothing.

    Args:
        overrides: The run's settings, as a list of `key=value` or a dict.
        config_dir: Your own config folder. The default is ./conf.
        config_file: A whole config, which the overrides change.
        watcher: Is told of the runtime, and of a build of its image.

    Returns:
        The resolved `config`, the `plan` and its `warnings`.
    """
    config = compose(typed(overrides), arguments.sources(config_dir, config_file, watcher))
    planned = plan_new(config, watcher.say)
    if config.launcher.is_slurm:
        commands.check(planned.request())
    return planned
