"""Checking this machine."""

from harness.api import arguments
from harness.api.arguments import PathLike
from harness.config.compose import compose
from harness.config.mappings import Overrides, typed
from harness.host import diagnosis
from harness.host.diagnosis import Check
from harness.host.supervise.progress import SILENT, Watcher


def doctor(
    overrides: Overrides = (),
    *,
    config_dir: PathLike | None = None,
    config_file: PathLike | None = None,
    watcher: Watcher = SILENT,
) -> list[Check]:
    """Checks what a run needs of this machine: the runtime, its limits, the image, GPU, disk and paths.

    Args:
        overrides: The run's settings, as a list of `key=value` or a dict.
        config_dir: Your own config folder. The default is ./conf.
        config_file: A whole config, which the overrides change.
        watcher: Is told of warnings.

    Returns:
        The checks, each with its `name`, `verdict` and `finding`, and a `remedy` for what is missing.
    """
    config = compose(typed(overrides), arguments.sources(config_dir, config_file, watcher))
    return diagnosis.check_all(config)
