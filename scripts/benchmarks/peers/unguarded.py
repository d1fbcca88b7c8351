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


def train(config: Config) -> Iterator[int]:
    """Yields the steps taken where a real run would checkpoint, so that both are timed on the same steps."""
    config = config.but(replay={"capacity": config.replay.capacity or 100_000})
    with tempfile.TemporaryDirectory(prefix="peer-") as scratch:
        (folder := RunFolder(Path(scratch))).make_subfolders()
        bank = LocalBank(config, link := Unheard(folder.path))
        trainer = Trainer(
            config, Spec.model_validate(call(bank, "describe", 0)["spec"]), folder, [bank], link
        )
        trainer.restore(expected=False)
        while True:
            trainer.collector.prepare()
            for _ in trainer.agent.learn(trainer.store, trainer.collector.advance(trainer.agent.explore)):
                pass
            if trainer.collector.step % config.checkpoint.every_steps == 0:
                yield trainer.collector.step
