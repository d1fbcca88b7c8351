"""Collects what a new run takes from elsewhere on the machine: code, data folders and starting weights."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from harness.config import requirements
from harness.config.schema import Config
from harness.errors import HarnessError, Refused
from harness.host.plan import env_files, given_data
from harness.storage import policies, record
from harness.storage.archive import code_archive, project_files
from harness.storage.folder import Folder, RunFolder
from harness.storage.inputs import Inputs
from harness.storage.policies import Policy
from harness.util.secret_values import Hider


def _to_standard_error(text: str) -> None:
    print(text, file=sys.stderr)


def gather(
    config: Config, folder: Folder, say: Callable[[str], None] = _to_standard_error
) -> tuple[Config, Inputs]:
    """Returns the config with its paths made absolute, and the run's inputs."""
    inputs = {}
    config = config.but(env={"data": [str(path) for path in data_folders(config)]})
    config = with_full_data_path(config)
    if config.replay.start_from:
        given_data.source_of(config)  # It refuses a wrong path before any probe.
    if config.env.code:
        code = Path(config.env.code).expanduser().resolve()
        config = config.but(env={"code": str(code)})
        inputs[folder.code.name] = archive(config, folder.path.parent, say)
    require_included(config)
    config = env_files.located(config, inputs)
    if config.train.init_from:
        try:
            source, policy = _starting_policy(config.train.init_from)
        except (HarnessError, OSError) as error:
            raise Refused(f"train.init_from: {error}") from error
        inputs[folder.start_weights.name] = policy.pack()
        config = config.but(train={"init_from": source})
    return config, inputs


def with_full_data_path(config: Config) -> Config:
    """Returns the config with replay.start_from as an absolute path."""
    if not config.replay.start_from:
        return config
    return config.but(replay={"start_from": str(Path(config.replay.start_from).expanduser().resolve())})


def archive(config: Config, root: Path, say: Callable[[str], None]) -> bytes:
    """Returns the archive of env.code, and says what it leaves out. `root` is the folder of the runs."""
    code = Path(str(config.env.code)).expanduser().resolve()
    secrets = Hider(os.environ.get(name, "") for name in config.env.secrets)
    data = [*config.env.data, *filter(None, [config.replay.start_from])]
    made = code_archive.make(code, {root, *map(Path, data)}, config.env.include, secrets)
    if made.notice:
        say(made.notice)
    return made.content


def require_included(config: Config) -> None:
    """Raises Refused for an entry of env.include that names nothing in any folder that is copied."""
    lines = [*config.env.pip, *(config.env.requirements or ())]
    packages = [requirements.local_part(line) for line in lines]
    folders = [package[0] for package in packages if package]
    if config.env.code:
        folders.append(Path(config.env.code).expanduser().resolve())
    for pattern in config.env.include:
        if not any(project_files.matches(folder, pattern) for folder in folders):
            raise Refused(
                f"env.include names {pattern}, which is not in env.code. Give a path from the top of that "
                "folder. For a folder elsewhere, use env.data."
            )


def data_folders(config: Config) -> list[Path]:
    """Returns the entries of env.data as absolute paths, each once. Raises Refused if one is missing."""
    folders = list(dict.fromkeys(Path(path).expanduser().resolve() for path in config.env.data))
    for folder in folders:
        if not (folder.is_dir() or folder.is_file()):
            raise Refused(f"env.data names {folder}, which is not a folder or a file.")
    return folders


def _starting_policy(name: str) -> tuple[str, Policy]:
    """Returns the full name and the policy of RUN, RUN@STEP, a checkpoint's folder or a policy's file."""
    path = Path(name).expanduser().resolve()
    if path.suffix == policies.SUFFIX and not path.is_dir():
        return str(path), policies.read(path)
    grandparent = RunFolder(path.parent.parent)
    if path.name.isdecimal() and path.parent == grandparent.checkpoints:
        return str(path), policies.at(grandparent, int(path.name))
    run, _, step = name.rpartition("@")
    if run and step.isdecimal() and not path.exists():
        folder = RunFolder.open(run)
        envs = record.read(folder).total_envs
        return f"{folder.path}@{step}", policies.at(folder, int(step), envs)
    return str(path), policies.latest(RunFolder.open(name))
