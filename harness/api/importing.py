"""Turning another library's config into an experiment file. See docs/migrating.md."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.config import mappings
from harness.config import overrides as grammar
from harness.config.compose import plain_errors
from harness.config.folders import Folders
from harness.config.problems import Problems
from harness.errors import Refused
from harness.host.importing import entries, origins, reading
from harness.host.importing.experiment import Experiment
from harness.host.importing.translation import NO_CLASS, Finding, is_count
from harness.util import durable, paths


@dataclass(frozen=True)
class Imported:
    path: Path
    source: str  # whose config the file was read as
    translated: list[Finding]
    not_needed: list[Finding]
    without_equal: list[Finding]
    missing: list[str]  # our keys that the file could not give, and that a command must
    command: str | None  # that trains it, if it is in the experiment/ of a config folder


def import_config(
    file: str | Path,
    overrides: mappings.Overrides = (),
    *,
    output: str | Path | None = None,
    entry: str | None = None,
    algorithm: str | None = None,
    force: bool = False,
    config_dir: str | Path | None = None,
) -> Imported:
    """Writes an RLlib config or an entry of RL Zoo as an experiment file, and says what became of each key.

    The overrides are stored in the file. `output` is by default in the config folder's experiment/, and is
    replaced only with `force`.
    """
    path = paths.absolute(file)
    folders = Folders.find(config_dir)
    found = Problems()
    with plain_errors():
        parsed = grammar.parse_all(mappings.typed(overrides), folders, found)
    found.refuse()
    asked: Any = {each.key_or_group: each.value() for each in parsed}.get("train.steps")
    steps = int(asked) if is_count(asked) else None

    translation, source, label = entries.translate(reading.read(path), path, entry, algorithm, steps)
    experiment = Experiment(translation, parsed)
    try:
        experiment.check(folders)
    except Refused as refusal:
        typed = [each.key_or_group for each in parsed]
        translation.problems.add(origins.reworded(refusal, translation, typed))
        if not translation.problems:
            raise
    translation.problems.refuse()

    target = paths.absolute(output) if output else _usual_path(path, label, folders)
    if target.exists() and target.samefile(path):
        raise Refused(f"{target} is the file to import. Give another with -o.")
    if target.is_dir():
        raise Refused(f"{target} is a folder. Give a file with -o, such as conf/experiment/mine.yaml.")
    if target.exists() and not force:
        raise Refused(f"{target} exists already. Give another file with -o, or add --force to replace it.")
    if target.parent.name == "experiment" and target.stem in Folders().choices("experiment"):
        raise Refused(f"The harness has an experiment {target.stem} of its own. Give another name with -o.")
    origin = f"{path.name}, {label}" if label else path.name
    target.parent.mkdir(parents=True, exist_ok=True)
    durable.replace(target, experiment.text(f"{origin}: {source}").encode())
    return Imported(
        path=target,
        source=source,
        translated=translation.translated,
        not_needed=translation.not_needed,
        without_equal=translation.without_equal,
        missing=experiment.missing,
        command=_command(target, experiment.missing),
    )


def _usual_path(file: Path, entry: str | None, folders: Folders) -> Path:
    name = re.sub(r"\W+", "_", f"{file.stem} {entry or ''}", flags=re.ASCII).strip("_").lower()
    if not name[:1].isalpha():
        name = f"imported_{name}".strip("_")
    return (folders.users or paths.absolute("conf")) / "experiment" / f"{name}.yaml"


def _command(file: Path, missing: list[str]) -> str | None:
    if file.parent.name != "experiment" or file.suffix != ".yaml":
        return None
    words = ["python", "-m", "harness", f"+experiment={file.stem}"]
    if file.parents[1] != Folders.find().users:
        words += ["--config-dir", str(file.parents[1])]
    if missing:
        words += ["env.code=.", *(f"{key}={NO_CLASS}" for key in missing)]
    return shlex.join(words)
