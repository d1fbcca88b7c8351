"""Collects what a new run takes from elsewhere on the machine: code, data folders and starting weights."""

from pathlib import Path

from harness.config.schema import Config
from harness.errors import HarnessError, Refused
from harness.runs import policies, snapshot
from harness.runs.folder import Folder, RunFolder
from harness.runs.inputs import Inputs


def gather(config: Config, folder: Folder) -> tuple[Config, Inputs]:
    """Also returns the config with those paths made absolute."""
    inputs, data = {}, data_folders(config)
    config = config.but(env={"data": list(map(str, data))})
    if config.env.code:
        code = Path(config.env.code).expanduser().resolve()
        inputs[folder.code.name] = snapshot.take(code, {folder.path.parent, *data})
        config = config.but(env={"code": str(code)})
    if config.train.init_from:
        try:
            source = RunFolder.open(config.train.init_from)
            inputs[folder.start_weights.name] = policies.latest(source).pack()
        except HarnessError as error:
            raise Refused(f"train.init_from: {error}") from error
        config = config.but(train={"init_from": str(source.path)})
    return config, inputs


def data_folders(config: Config) -> list[Path]:
    folders = list(dict.fromkeys(Path(path).expanduser().resolve() for path in config.env.data))
    for folder in folders:
        if not folder.is_dir():
            raise Refused(f"env.data names {folder}, which is not a folder.")
    return folders
