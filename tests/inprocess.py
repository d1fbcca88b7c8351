"""A trainer inside the test's own process: the real parts, with no supervisor round them."""

from harness.config.compose import compose
from harness.envs.banks import LocalBank, call
from harness.envs.spec import Spec
from harness.runs.folder import RunFolder
from harness.train import loop, trainer
from harness.worker.link import Link
from harness.worker.pulse import Pulse


class RecordingLink(Link):
    def __init__(self, scratch, **job):
        self.job = {"checkpoints_at": [], **job}
        self.pulse = Pulse(scratch, create=True)
        self.stop_asked = False
        self._orders = set()
        self.sent = []

    def send(self, kind, **fields):
        self.sent.append({"kind": kind, **fields})


class Trainer:
    def __init__(self, path, *overrides, **job):
        self.config = compose(["replay.capacity=1000", *overrides]).but(env={"sidecar": False})
        if self.config.agent.name == "ppo":
            self.config = self.config.but(replay={"capacity": self.config.agent.rollout_steps})
        self.folder = RunFolder(path)
        path.mkdir(exist_ok=True)
        self.folder.make_subfolders()
        self.link = RecordingLink(path, **job)
        self.banks = [LocalBank(self.config, self.link)]
        self.spec = Spec.model_validate(call(self.banks[0], "describe", 0)["spec"])
        self.parts = trainer.Trainer(self.config, self.spec, self.folder, self.banks, self.link)

    def train(self):
        self.parts.restore(expected=False)
        loop.train(self.config, self.parts, self.link)
        return self

    def sent(self, *kinds):
        return [message for message in self.link.sent if message["kind"] in kinds]

    @property
    def result(self):
        weights = self.sent("checkpoint", "restored")[-1]["weights_sha256"]
        return weights, self.folder.episodes.read_bytes(), self.folder.metrics.read_bytes()
