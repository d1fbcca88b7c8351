"""The harness's own agent, replay and env, with no container, sidecar, supervisor or checkpoint."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.config.schema import Config
from harness.job import Job
from harness.rl.loop import Loop
from harness.storage.folder import RunFolder
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import TrainerTask


def make_loop(config: Config, path: Path) -> Loop:
    """Returns a loop in the middle of a turn that never ends, so that no checkpoint falls."""
    RunFolder(path).make_subfolders()
    loop = Loop(Job(Link(TrainerTask(folder=str(path), config=config.for_workers()), path, lambda _: None)))
    next(loop.run.steps())
    return loop


def advance(loop: Loop, steps: int) -> int:
    """Trains for that many steps, and returns the step that it has reached."""
    end = loop.run.step + steps
    while loop.run.step < end:
        for _ in loop.agent.learn(loop.replay, loop.collect(loop.agent.explore)):
            pass
    return loop.run.step


def train(config: Config) -> Iterator[int]:
    """Yields the steps taken where a real run would checkpoint, so that both are timed on the same steps."""
    config = config.but(replay={"capacity": config.replay.capacity or 100_000})
    with tempfile.TemporaryDirectory(prefix="peer-") as scratch:
        loop = make_loop(config, Path(scratch))
        while True:
            yield advance(loop, config.checkpoint.every_steps)
