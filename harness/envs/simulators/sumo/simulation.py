"""Runs SUMO inside this process, through libsumo.

SUMO's own program would listen for TraCI on every interface, and cannot be told to keep to loopback. libsumo
has TraCI's functions and opens no port. It holds one simulation at a time.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from harness.envs.simulators.sumo import packages

STDERR = 2
MOST_SHOWN_CHARACTERS = 1500


class SumoFailed(RuntimeError):
    """SUMO could not load or go on with a simulation."""


class Simulation:
    """One simulation. `connection` has TraCI's functions, and is to be used under `watched`."""

    def __init__(self, options: Sequence[str]) -> None:
        self.connection = packages.libsumo()
        self._is_open = True
        with tempfile.TemporaryFile() as output:
            try:
                with _errors_into(output):  # An exception of a load does not say what is wrong.
                    self.connection.start(["sumo", *options])
            except (self.connection.TraCIException, self.connection.FatalTraCIError) as error:
                self._abandon()
                words = " ".join(_text_of(output).split())[-MOST_SHOWN_CHARACTERS:]
                raise SumoFailed(f"SUMO failed. {words or error}") from error
            print(_text_of(output), end="", file=sys.stderr)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Ends the simulation after any error. A fatal one of SUMO's becomes SumoFailed."""
        try:
            yield
        except self.connection.FatalTraCIError as error:
            self._abandon()
            raise SumoFailed(f"SUMO failed. {error}") from error
        except BaseException:
            self._abandon()
            raise

    def close(self) -> None:
        """Ends the simulation. SUMO then writes the outputs that it was asked for."""
        if self._is_open:
            self._is_open = False
            self.connection.close()

    def _abandon(self) -> None:
        with suppress(self.connection.TraCIException, self.connection.FatalTraCIError):
            self.close()


@contextmanager
def _errors_into(output: IO[bytes]) -> Iterator[None]:
    own = os.dup(STDERR)
    os.dup2(output.fileno(), STDERR)
    try:
        yield
    finally:
        os.dup2(own, STDERR)
        os.close(own)


def _text_of(output: IO[bytes]) -> str:
    output.seek(0)
    return output.read().decode(errors="replace")
