"""Which Python a script runs in: the harness's, an environment of the script's own, or its image's."""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness.util.assets import PACKAGE_DIR, SCRIPT_VENV
from harness.worker import provenance

# Any Python can run it. It leaves out the working folder, which comes first.
DESCRIBE = "import json, platform, sys; print(json.dumps([platform.python_version(), sys.path[1:]]))"


def variables(config: dict[str, Any]) -> dict[str, str]:
    """Returns this process's environment, changed so that `python` is the script's."""
    found = dict(os.environ)
    if config["agent"]["image"]:
        return found
    venv = _venv(config)
    programs = [venv / "bin", venv / "Scripts", venv] if venv else [Path(sys.executable).parent]
    found["PATH"] = os.pathsep.join([*map(str, programs), found.get("PATH", os.defpath)])
    if venv:
        found["VIRTUAL_ENV"] = str(venv)
    if config["agent"]["venv"]:  # If the harness was installed, that folder has all of its packages.
        paths = found.get("PYTHONPATH", "").split(os.pathsep)
        found["PYTHONPATH"] = os.pathsep.join(path for path in paths if path != str(PACKAGE_DIR.parent))
    return found


def setting(config: dict[str, Any]) -> dict[str, str]:
    """Returns what the script runs on, with the versions of its own Python and packages in place of ours."""
    ours = provenance.setting(config["train"]["threads"])
    if not (config["agent"]["image"] or _venv(config)):
        return ours
    machine = {key: value for key, value in ours.items() if not key.startswith(("package ", "python"))}
    return machine | _versions(variables(config))


def require_ours(config: dict[str, Any]) -> None:
    """Raises Refused if a script that uses harness.job, and so this Python, asks for another."""
    if config["agent"]["python"]:
        from harness.config import script_pins

        remedy = "A script that uses harness.job has the Python of runtime.base_image."
        script_pins.require_python(config["agent"]["python"], platform.python_version(), remedy)


def _venv(config: dict[str, Any]) -> Path | None:
    if config["agent"]["venv"]:
        return Path(config["agent"]["venv"])
    if config["runtime"]["kind"] != "local" and Path(SCRIPT_VENV).is_dir():
        return Path(SCRIPT_VENV)
    return None


def _versions(environment: dict[str, str]) -> dict[str, str]:
    """Asks the Python on that PATH for its version and its packages. An image need not have one."""
    path = environment.get("PATH")
    python = shutil.which("python", path=path) or shutil.which("python3", path=path)
    if not python:
        return {}
    try:
        answer = subprocess.run([python, "-c", DESCRIBE], env=environment, capture_output=True, check=True)
        version, folders = json.loads(answer.stdout.splitlines()[-1])
    except (IndexError, OSError, ValueError, subprocess.CalledProcessError):
        return {}  # The script will say what is wrong with it.
    return {"python": version} | provenance.packages(importlib.metadata.distributions(path=folders[::-1]))
