"""A policy as one checksummed safetensors file: the best so far, or the one that a run starts from."""

import os
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import safetensors
import safetensors.numpy

from harness import durable
from harness.errors import Corrupt, HarnessError
from harness.runs.checkpoints import Checkpoints, weights_sha256
from harness.runs.folder import RunFolder
from harness.trees import State

WRAPPERS = "$wrappers."


@dataclass(frozen=True)
class Policy:
    weights: dict[str, np.ndarray]
    step: int
    mean_return: float = np.nan
    statistics: State = field(default_factory=dict)  # of the env's normalizing wrappers

    def pack(self) -> bytes:
        arrays = {name: np.asarray(array, order="C") for name, array in self.weights.items()}
        arrays |= {"$step": np.array(self.step), "$mean_return": np.array(self.mean_return)}
        arrays |= {WRAPPERS + name: np.asarray(value, order="C") for name, value in self.statistics.items()}
        return safetensors.numpy.save(arrays | {"$sha256": _checksum(arrays)})

    @staticmethod
    def unpack(content: bytes, source: str | os.PathLike[str]) -> "Policy":
        with suppress(KeyError, TypeError, ValueError, safetensors.SafetensorError):
            arrays = safetensors.numpy.load(content)
            if np.array_equal(arrays.pop("$sha256"), _checksum(arrays)):
                step, mean_return = int(arrays.pop("$step")), float(arrays.pop("$mean_return"))
                names = [name for name in arrays if name.startswith(WRAPPERS)]
                statistics = {name.removeprefix(WRAPPERS): arrays.pop(name) for name in names}
                return Policy(arrays, step, mean_return, statistics)
        raise Corrupt(f"{source} fails its checksum.")


def latest(folder: RunFolder) -> Policy:
    state = latest_state(folder)
    return Policy(state["weights"], state["step"], statistics=state.get("statistics", {}))


def latest_state(folder: RunFolder) -> State:
    """It needs only the checkpoint's own files, so one that was set aside will do."""
    for stored in Checkpoints(folder).all():
        with suppress(Corrupt):  # A live run may be deleting it.
            return stored.read()
    raise HarnessError(f"{folder.path} has no good checkpoint.")


def best(folder: RunFolder) -> Policy | None:
    return Policy.unpack(folder.best.read_bytes(), folder.best) if folder.best.exists() else None


def offer_as_best(folder: RunFolder, policy: Policy) -> bool:
    """The file is the only record of the best, so running a stretch again changes nothing."""
    with suppress(Corrupt):
        if (held := best(folder)) and held.mean_return >= policy.mean_return:
            return False
    durable.replace(folder.best, policy.pack())
    return True


def _checksum(arrays: dict[str, np.ndarray]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(weights_sha256(arrays)), np.uint8)
