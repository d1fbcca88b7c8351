"""Importing this makes the env's process take all the memory that it can get when it is sent SIGRTMIN."""

import signal

import harness.envs.simulators.driving  # noqa: F401  Registers CarlaStub-v0.


def _hog(*_: object) -> None:
    taken = []
    while True:
        taken.append(b"x" * 2**24)


signal.signal(signal.SIGRTMIN, _hog)
