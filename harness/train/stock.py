"""The trainer's and the probe's job for `agent=rllib`."""

import time
from typing import TYPE_CHECKING

from harness.agents import cluster
from harness.config.schema import Config
from harness.runs import locks
from harness.runs.checkpoints import ARCHIVE, Checkpoints, summarize
from harness.runs.folder import RunFolder
from harness.train import setup
from harness.train.episodes import Episode
from harness.train.results import Results
from harness.worker.link import Link, run_job
from harness.worker.pulse import Phase

if TYPE_CHECKING:
    from harness.agents.stock import Stock

# Ray only schedules by this number, and an actor that finds no free CPU would wait for ever.
LOGICAL_CPUS = 1024
PROBE_UPDATES, PROBE_LIMIT_S = 2, 120


def main(link: Link) -> None:
    config, folder = setup.open_job(link)
    with locks.write(folder):
        cluster.start(link.scratch, LOGICAL_CPUS)
        (_probe if link.job.get("probe") else _train)(config, folder, link)


def _train(config: Config, folder: RunFolder, link: Link) -> None:
    from harness.agents.stock import METRICS, Stock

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
    wanted = sorted(link.job["checkpoints_at"])

    while step < config.train.steps and not link.stop_asked:
        before, step = step, _iterate(agent, results, step, link)
        is_due = step // config.checkpoint.every_steps > saved_step // config.checkpoint.every_steps
        if wanted and wanted[0] < step + (step - before):  # The next iteration would pass it.
            is_due, wanted = True, wanted[1:]
        if step > saved_step and (is_due or link.take("checkpoint")):
            _save(agent, results, checkpoints, step, config, link)
            saved_step = step
    if step > saved_step:
        _save(agent, results, checkpoints, step, config, link)
    results.mend()
    link.send("finished" if step >= config.train.steps else "stopped")


def _iterate(agent: "Stock", results: Results, step: int, link: Link) -> int:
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
    agent: "Stock", results: Results, checkpoints: Checkpoints, step: int, config: Config, link: Link
) -> int:
    link.pulse.beat(Phase.SAVING)
    state = {"step": step, "agent": {"weights": agent.weights()}, **results.save()}
    size = checkpoints.write(step, state, {ARCHIVE: agent.save()})
    link.send("checkpoint", **summarize(state), reason="schedule", bytes=size)
    checkpoints.keep_only(config.checkpoint.keep)
    return size


def _probe(config: Config, folder: RunFolder, link: Link) -> None:
    """RLlib decides how many steps an update takes, so this probe may take more than the usual."""
    from harness.agents.stock import METRICS, Stock

    agent, results = Stock(config, link.scratch), Results(folder, METRICS)
    agent.learn_at_once()
    results.begin()
    step, episodes, updates, deadline = 0, 0, 0, time.monotonic() + PROBE_LIMIT_S
    while updates < PROBE_UPDATES and time.monotonic() < deadline:
        link.pulse.beat(Phase.ITERATING)
        step, ended, metrics = agent.iterate()
        episodes, updates = episodes + len(ended), updates + bool(metrics)
    size = _save(agent, results, Checkpoints(folder), step, config, link)
    measured = {"episode_steps": max(1, step) / max(1, episodes), "checkpoint_bytes": size}
    link.send(
        "finished", spec=None, repeatable=False, heap_bytes_each=agent.heap_bytes_per_transition(), **measured
    )


if __name__ == "__main__":
    run_job(main)
