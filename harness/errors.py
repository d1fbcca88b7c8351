"""The failures that a user is told of. A message gives the cause, its numbers and what to do next."""


class HarnessError(Exception):
    """A failure that needs no traceback to be understood."""

    exit_code = 1


class Refused(HarnessError):
    """The request cannot work, and no training was done."""

    exit_code = 2


class Corrupt(HarnessError):
    """Stored or received bytes are not what was written."""


class EnvFault(HarnessError):
    """The env broke Gymnasium's contract, so a restart would not help."""


class CannotMakeEnv(EnvFault):
    """The config names an env, arguments or wrappers that do not exist or do not fit."""


class WriteFailed(HarnessError):
    """The disk refused a write, most often because it is full."""


class Diverged(HarnessError):
    """Learning produced a NaN or an infinity, as it would again after a restart."""


class NoGoodCheckpoint(HarnessError):
    """The run had checkpoints, and damage has spoiled them all."""


class ReplayOutOfReach(HarnessError):
    """The replay's folder has no files, and may only be moved or unmounted."""
