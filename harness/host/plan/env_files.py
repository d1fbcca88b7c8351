"""Brings the files that an env's arguments name within reach of every worker.

`env.files` lists those arguments. A file in the archive of `env.code` is read from the run's own copy. Any
other joins `env.data`, so that it is mounted and has a checksum.
"""

import io
import zipfile
from pathlib import Path

from harness.config.schema import Config
from harness.storage.folder import CODE
from harness.storage.inputs import Inputs


def located(config: Config, inputs: Inputs) -> Config:
    """Returns the config with each such path as a worker will find it, and with env.data to match.

    A name that is no file here is left for the env, which may know it as one of its simulator's examples.
    """
    env = config.env
    if not env.files:
        return config
    code = Path(env.code) if env.code else None
    archived = zipfile.ZipFile(io.BytesIO(inputs[CODE])).namelist() if CODE in inputs else []
    data = list(env.data)

    def locate(name: str) -> str:
        if name in archived:
            return name
        path = _existing(name, code)
        if path is None:
            return name
        if code and path.is_relative_to(code) and path.relative_to(code).as_posix() in archived:
            return path.relative_to(code).as_posix()
        if not any(path.is_relative_to(folder) for folder in data):
            data.append(str(path))
        return str(path)

    kwargs = env.kwargs_with_files(locate)
    return config.but(env={"kwargs": kwargs, "data": data})


def _existing(name: str, code: Path | None) -> Path | None:
    """Returns the absolute path of a name, which is looked for in env.code and then in the current folder."""
    for folder in filter(None, (code, Path.cwd())):
        path = folder / Path(name).expanduser()
        if path.exists():
            return path.resolve()
    return None
