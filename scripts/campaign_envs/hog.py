"""Importing this makes the env's process take all the memory that it can get when it is sent SIGUSR1."""

import signal

import harness.envs.driving  # noqa: F401  Registers CarlaStub-v0.


def _hog(*_: object) -> None:
    taken = []
    while True:
        taken.append(b"x" * 2**24)


signal.signal(signal.SIGUSR1, _hog)
