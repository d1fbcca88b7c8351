"""What a plan knows of replay.start_from, and the room that such data takes in a replay."""

import math

from pydantic import BaseModel

from harness.config.schema import Config
from harness.errors import Refused
from harness.util.units import show_episodes, show_return

KINDS = {"minari": "a Minari dataset", "recordings": "recordings", "run": "a run's replay"}


class Survey(BaseModel):
    kind: str
    steps: int
    idle_steps: int  # of those, which only give frames to the stacks of later ones
    episodes: int
    mean_return: float
    checksum: str
    reader_bytes: int = 0  # of the process that read it

    def rows(self, config: Config) -> int:
        """Returns how many of the replay's transitions the data fills."""
        envs = config.train.total_envs
        return envs * (math.ceil(self.steps / envs) + lead_steps(config))

    def describe(self) -> str:
        return (
            f"{self.steps:,} steps in {show_episodes(self.episodes)} with a mean return of "
            f"{show_return(self.mean_return)}, from {KINDS[self.kind]} with the checksum {self.checksum}"
        )


def lead_steps(config: Config) -> int:
    """Returns the idle steps before each env's share of the data, which may begin inside an episode."""
    if config.train.total_envs == 1:
        return 0
    return max(1, config.env.frame_stack - 1)


def require_checksum(config: Config, found: Survey) -> None:
    """Refuses data that is not what replay.checksum names."""
    expected = config.replay.checksum
    if expected and found.checksum != expected:
        raise Refused(
            f"The data in replay.start_from={config.replay.start_from} has changed: its checksum is "
            f"{found.checksum}, and replay.checksum is {expected}. Put the first data back, or start a new "
            "run with replay.checksum=auto."
        )


def require_room(config: Config, found: Survey, capacity: int) -> None:
    """Refuses a replay that would lose some of the data, or would hold mostly idle steps."""
    rows = found.rows(config)
    if rows > capacity:
        raise Refused(
            f"The data in replay.start_from takes {rows:,} transitions, and replay.capacity is "
            f"{capacity:,}. Set replay.capacity=auto, or {rows} or more."
        )
    if rows > 4 * (found.steps - found.idle_steps):
        raise Refused(
            f"The data in replay.start_from has {found.steps:,} steps, which is too few for "
            f"{config.train.total_envs:,} envs and env.frame_stack={config.env.frame_stack}. "
            "Lower train.envs."
        )
