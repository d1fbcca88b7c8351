"""The trainer and the probe for `agent=rllib`: each turn is one of RLlib's own iterations."""

import sys
from pathlib import Path

from harness.envs import code
from harness.job import Job
from harness.storage import locks, policies
from harness.storage.folder import RunFolder
from harness.util import closed_ray
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link
from harness.worker.roles.ahead import importing

# Ray only schedules by this number, and an actor that finds no free CPU would wait for ever.
LOGICAL_CPUS = 1024
PROBE_LIMIT_S = 120


def main(link: Link) -> None:
    code.enter(link.task.code, link.scratch, link.task.config["env"])
    with locks.write(RunFolder(Path(link.task.folder))):
        run = Job(link)
        closed_ray.start(link.scratch, LOGICAL_CPUS, gpus=run.config.budget.gpus)
        _train(run)
    link.send(messages.Finished())


def _train(run: Job) -> None:
    with importing():
        from harness.agents.rllib.algorithm import METRICS, RllibAlgorithm

    agent = RllibAlgorithm(run.config, run.link.scratch, run.step)
    if run.config.train.init_from and not run.is_resumed:
        agent.start_from(policies.read(run.folder.start_weights).weights)
    agent.track(run)
    run.metrics.declare(METRICS)
    probe = run.probe
    if probe:
        agent.learn_at_once()
        run.status.total_steps = sys.maxsize
        probe.limit_s = PROBE_LIMIT_S
        probe.last_check = lambda: probe.found.update(agent.buffer_footprint())
    for step in run.steps():
        run.link.heartbeat.beat(Phase.ITERATING)
        reached, episodes, metrics = agent.iterate()
        run.advance(max(0, reached - step))
        for total_reward, length in episodes:
            run.log_episode(total_reward, length)
        if metrics:
            run.log(metrics)
            run.updated()
    run.close()
