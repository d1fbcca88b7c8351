"""The trainer's and the probe's job for `agent=rllib`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from harness import closed_ray
from harness.config.schema import Config
from harness.runs import locks
from harness.runs.checkpoints import ARCHIVE, Checkpoints, summarize
from harness.runs.folder import RunFolder
from harness.train import setup
from harness.train.episodes import Episode
from harness.train.timing import CheckpointTiming
from harness.worker.link import Link, run_job
from harness.worker.pulse import Phase

if TYPE_CHECKING:
    from harness.agents.stock import Stock
    from harness.train.results import Results

# Ray only schedules by this number, and an actor that finds no free CPU would wait for ever.
LOGICAL_CPUS = 1024
PROBE_UPDATES, PROBE_LIMIT_S = 2, 120


def main(link: Link) -> None:
    config, folder = setup.open_job(link)
    with locks.write(folder):
        closed_ray.start(link.scratch, LOGICAL_CPUS, gpus=config.budget.gpus)
        (_probe if link.job.get("probe") else _train)(config, folder, link)


def _train(config: Config, folder: RunFolder, link: Link) -> None:
    from harness.agents.stock import METRICS, Stock
    from harness.train.results import Results

    results, checkpoints = Results(folder, METRICS), Checkpoints(folder, link.send)
    state = checkpoints.restore(results.load, expected=link.job["expects_checkpoint"])
    step = saved_step = state["step"] if state else 0
    agent = Stock(config, link.scratch, step)
    if state:
        agent.load(state["files"][ARCHIVE])
    else:
        results.begin()
    link.send("setting", setting=setup.setting(config))
    link.send("restored", **summarize(state), inexact_reasons=[])
    timing = CheckpointTiming(config, link, step)

    while step < config.train.steps and not link.stop_asked:
        before, step = step, _iterate(agent, results, step, link)
        if step > before and (reason := timing.reason(range(before + 1, step + 1))):
            _save(agent, results, checkpoints, step, reason, config, link)
            saved_step = step
    if step > saved_step:
        _save(agent, results, checkpoints, step, "stop" if link.stop_asked else "end", config, link)
    results.mend()
    link.send("finished" if step >= config.train.steps else "stopped")


def _iterate(agent: Stock, results: Results, step: int, link: Link) -> int:
    link.pulse.set_step(step)
    link.pulse.beat(Phase.ITERATING)
    reached, episodes, metrics = agent.iterate()
    before, step = step, max(step, reached)
    for total_reward, length in episodes:
        results.add_episode(step, Episode(total_reward=total_reward, length=length))
    results.add_metrics(metrics)
    if step > before:
        results.write_metrics(step)
    results.flush()
    link.send("progress", recent_return=results.recent_return)
    return step


def _save(
    agent: Stock,
    results: Results,
    checkpoints: Checkpoints,
    step: int,
    reason: str,
    config: Config,
    link: Link,
) -> int:
    link.pulse.beat(Phase.SAVING)
    state = {"step": step, "agent": {"weights": agent.weights()}, **results.save()}
    size = checkpoints.write(step, state, {ARCHIVE: agent.save()})
    link.send("checkpoint", **summarize(state), reason=reason, bytes=size)
    checkpoints.keep_only(config.checkpoint.keep)
    return size


def _probe(config: Config, folder: RunFolder, link: Link) -> None:
    """RLlib decides how many steps an update takes, so this probe may take more than the usual."""
    from harness.agents import devices
    from harness.agents.stock import METRICS, Stock
    from harness.train.results import Results

    agent, results = Stock(config, link.scratch), Results(folder, METRICS)
    agent.learn_at_once()
    results.begin()
    step, episodes, updates, deadline = 0, 0, 0, time.monotonic() + PROBE_LIMIT_S
    while updates < PROBE_UPDATES and time.monotonic() < deadline:
        link.pulse.beat(Phase.ITERATING)
        step, ended, metrics = agent.iterate()
        episodes, updates = episodes + len(ended), updates + bool(metrics)
    size = _save(agent, results, Checkpoints(folder), step, "probe", config, link)
    measured = {"episode_steps": max(1, step) / max(1, episodes), "checkpoint_bytes": size}
    measured |= devices.gpu_use(config.budget.gpus) | {"heap_bytes_each_slot": agent.heap_bytes_per_slot()}
    link.send(
        "finished", spec=None, repeatable=False, heap_bytes_each=agent.heap_bytes_per_transition(), **measured
    )


if __name__ == "__main__":
    run_job(main)
