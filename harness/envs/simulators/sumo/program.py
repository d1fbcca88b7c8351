"""Runs SUMO as a child process, and connects to it through TraCI.

`traci.start` sleeps for a second at each start, keeps its connections in globals, and lets two envs pick the
same port. So the process is started here.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from harness.envs.simulators import arguments
from harness.envs.simulators.sumo import packages

LOOPBACK = "127.0.0.1"
POLL_S = 0.002
EXIT_S = 5.0  # for a SUMO that has closed its connection
MOST_SHOWN_BYTES = 1500


class SumoEnded(RuntimeError):
    """SUMO's process has ended unasked."""

    def __init__(self, exit_code: int, output: str) -> None:
        how = f"was killed by signal {-exit_code}" if exit_code < 0 else f"ended with exit code {exit_code}"
        super().__init__(f"SUMO {how}. {output}".rstrip())
        self.exit_code = exit_code


class Program:
    """One process of SUMO. `connection` is TraCI's, and is to be used under `watched`."""

    def __init__(self, options: Sequence[str], *, shows_warnings: bool) -> None:
        self._traci = arguments.package("traci", "sumo")
        self._shows_warnings = shows_warnings
        self.connection: Any = None
        home = packages.home()
        projections = str(home / "data" / "proj")
        variables = os.environ | {"SUMO_HOME": str(home), "PROJ_DATA": projections, "PROJ_LIB": projections}
        self._output = tempfile.TemporaryFile()  # noqa: SIM115  It has no name, so no kill leaves it behind.
        with _reserved_port() as port:
            self._process = subprocess.Popen(
                [home / "bin" / "sumo", *options, "--remote-port", str(port)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._output,
                env=variables,
            )
            with self.watched():
                self._connect(port)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Ends the process after any error. A lost connection becomes SumoEnded, with SUMO's own words."""
        try:
            yield
        except (self._traci.FatalTraCIError, ConnectionError) as error:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_S)
            output = self._last_output()
            self.kill()
            raise SumoEnded(self._process.returncode, output) from error
        except BaseException:
            self.kill()
            raise

    def finish(self) -> None:
        """Ends the simulation, and waits until SUMO has written the outputs that it was asked for."""
        with self.watched():
            self.connection.close()
        self.connection = None
        self.kill()

    def kill(self) -> None:
        """Ends the process at once, in whatever state it is."""
        if self._output.closed:
            return
        self._process.kill()
        self._process.wait()
        if self.connection:
            with suppress(self._traci.FatalTraCIError, OSError):
                self.connection.close()
        if self._shows_warnings:
            self._output.seek(0)
            print(self._output.read().decode(errors="replace"), end="", file=sys.stderr)
        self._output.close()

    def _connect(self, port: int) -> None:
        """Connects as soon as SUMO listens, which it does only until its one client has come."""
        while self._process.poll() is None:
            with suppress(self._traci.FatalTraCIError, self._traci.TraCIException):
                self.connection = self._traci.connect(port, 0, LOOPBACK, self._process)
                return
            time.sleep(POLL_S)
        raise ConnectionRefusedError

    def _last_output(self) -> str:
        size = self._output.seek(0, os.SEEK_END)
        self._output.seek(max(0, size - MOST_SHOWN_BYTES))
        return " ".join(self._output.read().decode(errors="replace").split())


@contextmanager
def _reserved_port() -> Iterator[int]:
    """Yields a free port.

    Linux lets SUMO bind it while this socket holds it, and meanwhile hands it to nobody else.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port
