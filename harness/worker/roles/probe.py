"""The probe of an agent in the harness's own loop. One that can rehearse its updates is not waited for."""

import itertools
import statistics
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from harness.config.agents import CustomConfig
from harness.envs import code
from harness.envs.spec import mask_of
from harness.errors import Refused
from harness.job import Job
from harness.job.probe import LEAST_STEPS, MOST_ROUNDS, ROUNDS_S
from harness.job.trail import digest
from harness.util import streams
from harness.worker.protocol.link import Link, run_worker
from harness.worker.roles.ahead import import_agent

if TYPE_CHECKING:
    from harness.rl.loop import Loop

LEAST_ROUNDS, EVAL_STEPS, COMPARED_STEPS = 3, 4, 64
STEPS_OF_EACH = 31  # where that is quick, so that many envs also show their episodes' ends
REHEARSED_TURNS, TURNS_PER_UPDATE, LATE_STEP = 64, 16, 10**9


def main(link: Link) -> None:
    code.enter(link.task.code, link.scratch, link.task.config["env"])
    (run := Job(link)).collector()
    from harness.rl import agent as agents
    from harness.rl.loop import Loop

    probe = run.probe
    assert probe
    agent = (loop := Loop(run)).agent
    probe.found["updates"] = loop.updates
    probe.found["heap_bytes_each"] += agent.heap_bytes_per_transition
    if isinstance(run.config.agent, CustomConfig):  # With our defaults for it, so that the config is whole.
        ours = set(agent.default_settings()) - {"max_capacity"}
        probe.found["settings"] = agent.settings.model_dump(mode="json", include=ours)
    if not agents.overrides(agent, "rehearse"):
        probe.last_check = lambda: _check_policy(loop)
        _evaluate(loop)
        loop.train()
    run.total_steps = sys.maxsize
    next(turns := run.steps())
    if run.is_resumed:
        _evaluate(loop)
    else:
        _measure(loop)
        if probe.rehearsal:  # The timing of updates has moved the weights on.
            loop.collect(agent.explore)
            run.save("probe")
        if not probe.begin_rehearsal():
            probe.conclude()
    assert probe.rehearsal
    probe.rehearsal.most_turns = REHEARSED_TURNS
    for turn in itertools.count():  # The job ends the process.
        _take_rehearsed_turn(loop, turn)
        next(turns)


def _take_rehearsed_turn(loop: "Loop", turn: int) -> None:
    """As late in a run, where the network chooses the actions."""
    loop.collect(lambda observations, step: loop.agent.explore(observations, step + LATE_STEP))
    if not turn % TURNS_PER_UPDATE:
        loop.report(loop.agent.rehearse(loop.replay))
    if turn == TURNS_PER_UPDATE // 2 and loop.run.is_resumed:
        _evaluate(loop)


def _measure(loop: "Loop") -> None:
    run, agent, rng = loop.run, loop.agent, np.random.default_rng(0)
    assert run.probe
    began = time.perf_counter()
    for turn in range(max(least := max(1, LEAST_STEPS // agent.envs - 1), STEPS_OF_EACH)):
        if turn >= least and time.perf_counter() - began > ROUNDS_S / 2:
            break
        loop.collect(
            agent.explore
            if isinstance(run.config.agent, CustomConfig) or agent.columns
            else lambda seen, _: agent.actions.draw(agent.envs, rng, mask_of(seen))
        )
    collect_s = (time.perf_counter() - began) / run.step
    _evaluate(loop)
    # In the order of a restarted trainer, since the order decides how the heap is laid out.
    run.probe.reload()
    _time_updates(loop)
    loop.report(agent.learn(loop.replay, loop.collect(agent.explore)))
    run.probe.found["checkpoint_bytes"] = run.save("probe")
    update_s, act_s = _time_updates(loop)
    run.probe.found |= {"step_s": collect_s + act_s / agent.envs, "update_s": update_s}


def _time_updates(loop: "Loop") -> tuple[float, float]:
    """The usual time for a round of updates, and for choosing actions."""
    updating: list[float] = []
    acting = []
    while len(updating) < LEAST_ROUNDS or (len(updating) < MOST_ROUNDS and sum(updating) < ROUNDS_S / 2):
        began = time.perf_counter()
        loop.report(loop.agent.rehearse(loop.replay))
        updating.append((updated := time.perf_counter()) - began)
        loop.agent.exploit(loop.collector.pool.observations)
        acting.append(time.perf_counter() - updated)
        if len(updating) <= LEAST_ROUNDS:
            _copy_weights(loop)
    return statistics.median(updating), statistics.median(acting)


def _copy_weights(loop: "Loop") -> None:
    """As a run does between updates, for its trail and its best policy. That leaves gaps in the heap."""
    digest(loop.agent.weights())
    if loop.run.config.eval_every_steps:
        loop.contest.rehearse()


def _evaluate(loop: "Loop") -> None:
    from harness.envs.transport.clients import Lost
    from harness.rl.evaluation import EnvFailed

    if loop.run.config.eval_every_steps:
        with suppress(EnvFailed, Lost):  # The env may fail in evaluation without failing training.
            loop.evaluator.play(1, EVAL_STEPS)


def _check_policy(loop: "Loop") -> None:
    """A new agent that is given the saved policy must act alike."""
    from harness.rl import agent as agents

    if not len(loop.replay):
        return
    observations, actions = loop.replay.sample(COMPARED_STEPS).observations, []
    fresh = agents.make(loop.run.config, loop.collector.pool.spec)
    fresh.start_from(loop.agent.weights())
    for agent in (loop.agent, fresh):
        streams.OWN.seed(0)
        with agent.evaluating():
            actions.append(agent.exploit(observations))
    if not np.allclose(actions[0], actions[1], atol=1e-5):
        raise Refused(
            f"{type(fresh).__name__}.greedy() depends on state that no saved policy holds, so `eval` and "
            "`export` would act differently. Keep that state in an attribute, and do not leave it out."
        )


if __name__ == "__main__":
    run_worker(main, import_agent)
