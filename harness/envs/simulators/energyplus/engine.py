"""Runs simulations in a process of their own, and reports EnergyPlus's errors.

EnergyPlus never frees about a megabyte of each simulation, so a process that has grown is replaced.
"""

import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from harness.envs.simulators import arguments
from harness.envs.simulators.energyplus import child
from harness.errors import CannotMakeEnv
from harness.util import temporary
from harness.util.units import MIB
from harness.worker.keeper.process_tree import describe_exit

MOST_GROWTH_BYTES = 24 * MIB
SETTLING_SIMULATIONS = 2  # After these, only a leak makes the process grow.
ERROR = re.compile(r"^ *\*\* +(?:Severe|Fatal) +\*\*.*(?:\n *\*\* +~~~ +\*\*.*)*", re.MULTILINE)
MOST_ERROR_CHARACTERS = 2000


def package_folder() -> Path:
    return Path(str(arguments.package("pyenergyplus", "energyplus").__file__)).parent


def examples(kind: str) -> dict[str, Path]:
    """Returns the files that the package ships, by their names. `kind` is "model" or "weather"."""
    return {path.name: path for path in (package_folder() / "data" / kind).glob("*")}


class Engine:
    """Holds at most one simulation, with a folder for its files. `child.py` has the messages."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._simulations = 0  # that the process has begun
        self._pid = 0
        self._settled_bytes = 0
        self._folder: Path | None = None
        self._has_begun = False
        self._is_waiting = False  # whether the simulation waits for an answer

    def begin(self, write: Callable[[Path], Path], weather: Path, wanted: dict[str, Any]) -> dict[str, Any]:
        """Runs up to the first timestep, and returns the handles of the variables, meters and actuators.

        `write` puts the building into a folder, and returns its path.
        """
        self.stop()
        if self._needs_new_process():
            self._start_process()
        self._simulations += 1
        self._has_begun = False
        self._folder = temporary.folder("energyplus-")
        options = ["-d", self._folder, "-w", weather, write(self._folder)]
        handles = self.ask(
            child.JSON, wanted | {"folder": str(self._folder), "options": list(map(str, options))}
        )
        self._has_begun = True
        self._pid = handles["pid"]
        return handles

    def ask(self, kind: int, content: Any) -> Any:
        """Sends the simulation a message, and returns its answer. If it ends instead, that is an error."""
        kind, answer = self._exchange(kind, content)
        if kind == child.END:
            raise self._failure(f"exit code {answer}")
        self._is_waiting = True
        return answer

    def stop(self, wanted_suffix: str | None = None) -> str:
        """Ends any simulation and removes its files. Returns the text of its output with that suffix."""
        if not self._is_waiting:
            if self._folder:  # An interrupt has left it running.
                self.close()
            return ""
        _, exit_code = self._exchange(child.END, None)
        if exit_code:
            raise self._failure(f"exit code {exit_code}")
        errors = self._errors()
        wanted = self._output(wanted_suffix) if wanted_suffix else ""
        self._remove_folder()
        if errors:
            warnings.warn(f"EnergyPlus went on after these errors:\n{errors}", stacklevel=1)
        return wanted

    def close(self) -> None:
        self._end_process()
        self._remove_folder()

    def _exchange(self, kind: int, content: Any) -> tuple[int, Any]:
        self._is_waiting = False
        try:
            self._line.send(kind, content)
            return self._line.receive()
        except OSError:
            assert self._process
            how = describe_exit(self._process.wait())
            raise RuntimeError(f"EnergyPlus's process ended ({how}).\n{self._last_words()}") from None

    def _failure(self, how: str) -> Exception:
        errors = self._last_words()
        if self._has_begun:
            return RuntimeError(f"EnergyPlus failed, with {how}:\n{errors}")
        return CannotMakeEnv(f"EnergyPlus ended before its first timestep, with {how}:\n{errors}")

    def _last_words(self) -> str:
        """Returns the errors of a simulation that has failed, and leaves nothing of it."""
        errors = self._errors()
        self.close()
        return errors

    def _errors(self) -> str:
        return "\n".join(ERROR.findall(self._output(".err")))[:MOST_ERROR_CHARACTERS]

    def _output(self, suffix: str) -> str:
        assert self._folder
        path = self._folder / f"eplusout{suffix}"
        return path.read_text("utf-8", errors="replace") if path.exists() else ""

    def _needs_new_process(self) -> bool:
        if self._process is None or self._process.poll() is not None:
            return True
        held_bytes: int = psutil.Process(self._pid).memory_info().rss
        if self._simulations <= SETTLING_SIMULATIONS:
            self._settled_bytes = held_bytes
            return False
        return held_bytes > self._settled_bytes + MOST_GROWTH_BYTES

    def _start_process(self) -> None:
        self._end_process()
        command = [sys.executable, "-P", "-S", child.__file__, str(package_folder().parent)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._process.stdin
        assert self._process.stdout
        self._line = child.Line(self._process.stdout, self._process.stdin)
        self._simulations = 0

    def _end_process(self) -> None:
        self._is_waiting = False
        if self._process:
            with suppress(OSError), self._process:  # That closes the pipes, and waits.
                self._process.kill()
            self._process = None

    def _remove_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None
