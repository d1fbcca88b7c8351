"""Puts a trainer's parts together."""

from harness.agents import base
from harness.config.schema import Config
from harness.envs.banks import Bank
from harness.envs.spec import Spec
from harness.replay.store import Store
from harness.runs.checkpoints import Checkpoints
from harness.runs.folder import RunFolder
from harness.train.collector import Collector
from harness.train.persistence import Persistence
from harness.train.results import Results
from harness.worker.link import Link


def assemble(config: Config, spec: Spec, folder: RunFolder, banks: list[Bank], link: Link) -> Persistence:
    agent = base.make(config, spec)
    store = Store(folder.replay, spec.layout(config, config.capacity))
    results = Results(folder, agent.METRICS)
    collector = Collector(config, spec, banks, store, link, results.add_episode)
    return Persistence(Checkpoints(folder), agent, collector, store, results, link, config.checkpoint.keep)
