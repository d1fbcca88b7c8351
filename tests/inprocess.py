"""A trainer inside the test's own process: the real parts, with no supervisor round them."""

from harness.config.compose import compose
from harness.job import Job
from harness.rl.loop import Loop
from harness.storage.folder import RunFolder
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import TrainerTask


class RecordingLink(Link):
    def __init__(self, scratch, **task):
        self.sent = []
        super().__init__(TrainerTask(**task), scratch, self._keep)

    def _keep(self, report):
        self.sent.append({"kind": report.kind, **vars(report)})


class Start:
    """One start of a run in this folder, as far as its job."""

    def __init__(self, path, *overrides):
        self.config = compose(["replay.capacity=1000", *overrides])
        self.folder = RunFolder(path)
        path.mkdir(exist_ok=True)
        self.folder.make_subfolders()
        self.link = RecordingLink(path, folder=str(path), config=self.config.for_workers())
        self.run = Job(self.link)

    def sent(self, *kinds):
        return [message for message in self.link.sent if message["kind"] in kinds]

    @property
    def result(self):
        weights = self.sent("checkpoint", "restored")[-1]["weights_sha256"]
        return weights, self.folder.episodes.read_bytes(), self.folder.metrics.read_bytes()


class Trainer(Start):
    def __init__(self, path, *overrides):
        super().__init__(path, *overrides)
        self.parts = Loop(self.run)
        self.pool = self.parts.collector.pool
        self.spec = self.pool.spec

    def train(self):
        self.parts.train()
        return self
