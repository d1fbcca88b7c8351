"""The training loop. Nothing in it that affects learning reads a clock or depends on a checkpoint."""

import time

from harness.agents.base import due
from harness.config.schema import Config
from harness.errors import EnvFault
from harness.replay.segments import Damaged
from harness.train.persistence import Persistence
from harness.worker.link import Link, Stopped

REPORT_EVERY_S = 0.5


def train(config: Config, parts: Persistence, link: Link) -> None:
    try:
        try:
            _loop(config, parts, link)
        except (Stopped, EnvFault) as ending:
            parts.save("stop" if isinstance(ending, Stopped) else "env fault")
            raise
        parts.save("end")
    except Damaged as damage:
        parts.spoil(damage)
        raise
    parts.results.mend()


def _loop(config: Config, parts: Persistence, link: Link) -> None:
    agent, collector, results = parts.agent, parts.collector, parts.results
    # Steps that the supervisor wants a checkpoint at or just before, after a failure.
    wanted = sorted(step for step in link.job["checkpoints_at"] if step > collector.step)
    reason, report_due = None, 0.0

    while collector.step < config.train.steps:
        link.check_stop()
        collector.prepare()
        if reason:
            parts.save(reason)

        steps = collector.advance(agent.explore)
        for metrics in agent.learn(parts.store, steps):
            results.add_metrics(metrics)
        if due(steps, config.train.log_every_steps):
            results.write_metrics(collector.step)

        reason = None
        if due(steps, config.checkpoint.every_steps):
            reason = "schedule"
        elif link.take("checkpoint"):
            reason = "near the memory cap"
        elif collector.cut_an_episode:
            reason, collector.cut_an_episode = "an episode was cut short", False
        elif wanted and wanted[0] < collector.step + len(steps):
            reason, wanted = "before the last failure", wanted[1:]

        if (now := time.monotonic()) >= report_due:
            results.flush()
            link.send("progress", recent_return=results.recent_return)
            report_due = now + REPORT_EVERY_S
