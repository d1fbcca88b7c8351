"""Collects what a new run takes from elsewhere on the machine: code, data folders and starting weights."""

import sys
from collections.abc import Callable
from pathlib import Path

from harness.config.schema import Config
from harness.errors import HarnessError, Refused
from harness.host.runs import mending
from harness.storage import policies, record
from harness.storage.folder import Folder, RunFolder
from harness.storage.inputs import Inputs
from harness.storage.policies import Policy


def _to_standard_error(text: str) -> None:
    print(text, file=sys.stderr)


def gather(
    config: Config, folder: Folder, say: Callable[[str], None] = _to_standard_error
) -> tuple[Config, Inputs]:
    """Also returns the config with those paths made absolute. It says what the archive leaves out."""
    inputs, data = {}, data_folders(config)
    config = config.but(env={"data": list(map(str, data))})
    if config.env.code:
        code = Path(config.env.code).expanduser().resolve()
        config = config.but(env={"code": str(code)})
        inputs[folder.code.name] = mending.archive(config, folder.path.parent, say)
    mending.require_included(config)
    if config.train.init_from:
        try:
            source, policy = _starting_policy(config.train.init_from)
        except (HarnessError, OSError) as error:
            raise Refused(f"train.init_from: {error}") from error
        inputs[folder.start_weights.name] = policy.pack()
        config = config.but(train={"init_from": source})
    return config, inputs


def data_folders(config: Config) -> list[Path]:
    folders = list(dict.fromkeys(Path(path).expanduser().resolve() for path in config.env.data))
    for folder in folders:
        if not folder.is_dir():
            raise Refused(f"env.data names {folder}, which is not a folder.")
    return folders


def _starting_policy(name: str) -> tuple[str, Policy]:
    """Of RUN, RUN@STEP, a checkpoint's folder or a policy's file. Also returns that name in full."""
    path, (run, _, step) = Path(name).expanduser().resolve(), name.rpartition("@")
    if path.suffix == policies.SUFFIX and not path.is_dir():
        return str(path), policies.read(path)
    if path.name.isdecimal() and path.parent == (folder := RunFolder(path.parent.parent)).checkpoints:
        return str(path), policies.at(folder, int(path.name))
    if run and step.isdecimal() and not path.exists():
        envs = record.read(folder := RunFolder.open(run)).total_envs
        return f"{folder.path}@{step}", policies.at(folder, int(step), envs)
    return str(path), policies.latest(RunFolder.open(name))
