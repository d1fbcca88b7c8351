"""What one step of an env gives."""

import struct
from typing import Any, NamedTuple

import xxhash

from harness.replay.observations import Observation

_PACK = struct.Struct("<d??").pack


class Outcome(NamedTuple):
    observation: Observation
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    carry: Any = None  # at an episode's end, the env's state that outlives it
    info: dict[str, float] | None = None  # the keys that the config asks for

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated

    def digest(self, before: int = 0) -> int:
        """A running hash of an episode, which tells whether playing it again gave the same."""
        digest = xxhash.xxh3_64_intdigest(_PACK(self.reward, self.terminated, self.truncated), before)
        for part in self.observation.values():
            digest = xxhash.xxh3_64_intdigest(part, digest)  # type: ignore[arg-type]
        return digest
