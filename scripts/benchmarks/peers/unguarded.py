"""The harness's own agent, replay and env, with no container, sidecar, supervisor or checkpoint."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.config.schema import Config
from harness.envs.banks import LocalBank, call
from harness.envs.spec import Spec
from harness.runs.folder import RunFolder
from harness.train.trainer import Trainer
from harness.worker.link import Link
from harness.worker.pulse import Pulse


class Unheard(Link):
    def __init__(self, scratch: Path) -> None:
        self.job, self.pulse, self._orders = {}, Pulse(scratch, create=True), set()

    def send(self, kind: str, **fields: object) -> None:
        """Nobody listens."""


def make_trainer(config: Config, path: Path) -> Trainer:
    (folder := RunFolder(path)).make_subfolders()
    bank = LocalBank(config, link := Unheard(path))
    trainer = Trainer(config, Spec.model_validate(call(bank, "describe", 0)["spec"]), folder, [bank], link)
    trainer.restore(expected=False)
    return trainer


def advance(trainer: Trainer, steps: int) -> int:
    """Returns the step that it has reached."""
    end = trainer.collector.step + steps
    while trainer.collector.step < end:
        trainer.collector.prepare()
        for _ in trainer.agent.learn(trainer.store, trainer.collector.advance(trainer.agent.explore)):
            pass
    return trainer.collector.step


def train(config: Config) -> Iterator[int]:
    """Yields the steps taken where a real run would checkpoint, so that both are timed on the same steps."""
    config = config.but(replay={"capacity": config.replay.capacity or 100_000})
    with tempfile.TemporaryDirectory(prefix="peer-") as scratch:
        trainer = make_trainer(config, Path(scratch))
        while True:
            yield advance(trainer, config.checkpoint.every_steps)
