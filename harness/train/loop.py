"""The training loop. Nothing in it that affects learning reads a clock or depends on a checkpoint."""

import time

from harness.config.schema import Config
from harness.config.values import due
from harness.errors import EnvFault
from harness.replay.segments import Damaged
from harness.train.timing import CheckpointTiming
from harness.train.trainer import Trainer
from harness.worker.link import Link, Stopped
from harness.worker.pulse import Phase

PROGRESS_EVERY_S = 0.5


def train(config: Config, trainer: Trainer, link: Link) -> None:
    try:
        try:
            _loop(config, trainer, link)
        except (Stopped, EnvFault) as ending:
            trainer.save("stop" if isinstance(ending, Stopped) else "env fault")
            raise
        trainer.save("end")
    except Damaged as damage:
        trainer.spoil(damage)
        raise
    trainer.results.mend()


def _loop(config: Config, trainer: Trainer, link: Link) -> None:
    agent, collector, results = trainer.agent, trainer.collector, trainer.results
    timing = CheckpointTiming(config, link, collector.step)
    reason, progress_due = None, 0.0

    _report(config, trainer)  # A stop may have cut an evaluation short.
    while collector.step < config.train.steps:
        link.check_stop()
        collector.prepare()
        if reason:
            trainer.save(reason)

        steps = collector.advance(agent.explore)
        for metrics in agent.learn(trainer.store, steps):
            results.add_metrics(metrics)
            link.pulse.beat(Phase.WORKING)
        _report(config, trainer)

        reason = timing.reason(steps)
        if collector.cut_an_episode:
            reason, collector.cut_an_episode = reason or "an episode was cut short", False

        if (now := time.monotonic()) >= progress_due:
            results.flush()
            link.send("progress", recent_return=results.recent_return)
            progress_due = now + PROGRESS_EVERY_S


def _report(config: Config, trainer: Trainer) -> None:
    results, step = trainer.results, trainer.collector.step
    steps = range(results.reported_step + 1, step + 1)
    evaluates = config.eval_every_steps and due(steps, config.eval_every_steps)
    if evaluates:
        trainer.evaluate()
    if evaluates or due(steps, config.train.log_every_steps):
        results.write_metrics(step)
    results.reported_step = step
