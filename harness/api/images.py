"""An image as a file, for machines that have Apptainer and no network."""

import shutil
from pathlib import Path

from harness.api import arguments
from harness.api.arguments import PathLike
from harness.config import requirements
from harness.config.compose import compose
from harness.config.mappings import Overrides, typed
from harness.errors import Refused
from harness.host.runtimes import image_file
from harness.host.supervise.progress import SILENT, Watcher
from harness.util import durable
from harness.util.paths import absolute


def image(
    overrides: Overrides = (),
    *,
    output: PathLike | None = None,
    config_dir: PathLike | None = None,
    config_file: PathLike | None = None,
    watcher: Watcher = SILENT,
) -> Path:
    """Builds a run's image as one file for Apptainer, which is what `runtime.image` takes.

    Args:
        overrides: The run's settings, as a list of `key=value` or a dict.
        output: The file to write, which must not exist. The default is harness.sif.
        config_dir: Your own config folder. The default is ./conf.
        config_file: A whole config, which the overrides change.
        watcher: Is told how the build goes.

    Returns:
        The file's path.
    """
    config = compose(typed(overrides), arguments.sources(config_dir, config_file, watcher))
    target = absolute(output or "harness.sif")
    if target.exists():
        raise Refused(f"{target} exists, and a run may need it. Name another file with -o, or delete it.")
    if not target.parent.is_dir():
        raise Refused(f"There is no folder {target.parent}.")
    image_file.program()  # It refuses where there is no Apptainer.
    built = image_file.ensure(requirements.resolved(config, watcher.say), watcher.say)
    draft = target.with_name(f"{target.name}.part")
    with durable.writing(target):
        shutil.copyfile(built, draft)
    durable.rename(draft, target)
    return target
