"""The probe of an agent in the harness's own loop. One that can rehearse its updates is not waited for."""

import itertools
import statistics
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.config.agents import CustomConfig
from harness.envs import code
from harness.envs.spec import mask_of
from harness.errors import Refused
from harness.job import Job
from harness.job.probe import LEAST_STEPS, MOST_ROUNDS, ROUNDS_S, Probe
from harness.job.trail import digest
from harness.replay.observations import Observation
from harness.util import streams
from harness.worker.protocol.link import Link

if TYPE_CHECKING:
    from harness.rl.loop import Loop

LEAST_ROUNDS = 3
EVAL_STEPS = 4
COMPARED_STEPS = 64
STEPS_OF_EACH = 31  # where that is quick, so that many envs also show their episodes' ends
REHEARSED_TURNS = 64
TURNS_PER_UPDATE = 16
LATE_STEP = 10**9


def main(link: Link) -> None:
    code.enter(link.task.code, link.scratch, link.task.config["env"])
    run = Job(link)
    run.collector()
    # A probe with a GPU has not imported torch yet, and does so now, while its sidecars start.
    from harness.rl import agent as agents
    from harness.rl.loop import Loop

    probe = run.probe
    assert probe
    loop = Loop(run)
    agent = loop.agent
    probe.found["updates"] = loop.updates
    probe.found["has_own_rewards"] = agents.overrides(agent, "rewards")
    probe.found["heap_bytes_each"] += agent.heap_bytes_per_transition
    if isinstance(run.config.agent, CustomConfig):  # With our defaults for it, so that the config is whole.
        ours = set(agent.default_settings()) - {"max_capacity"}
        probe.found["settings"] = agent.settings.model_dump(mode="json", include=ours)
    # Either way, the job ends the process once the probe has seen enough.
    if agents.overrides(agent, "rehearse"):
        _rehearse(loop, probe)
    else:
        probe.last_check = lambda: _check_policy(loop)
        _evaluate(loop)
        loop.train()


def _rehearse(loop: "Loop", probe: Probe) -> None:
    """Measures in one long turn, and then takes the turns of a rehearsed restart."""
    run = loop.run
    run.status.total_steps = sys.maxsize
    turns = run.steps()
    next(turns)
    if run.is_resumed:
        _evaluate(loop)
    else:
        _measure(loop, probe)
        if probe.rehearsal:  # The timing of updates has moved the weights on.
            loop.collect(loop.agent.explore)
            run.save("probe")
        if not probe.begin_rehearsal():
            probe.conclude()
    assert probe.rehearsal
    probe.rehearsal.most_turns = REHEARSED_TURNS
    for turn in itertools.count():
        _take_rehearsed_turn(loop, turn)
        next(turns)


def _take_rehearsed_turn(loop: "Loop", turn: int) -> None:
    """Takes a turn as late in a run, where the network chooses the actions."""
    loop.collect(lambda observations, step: loop.agent.explore(observations, step + LATE_STEP))
    if turn % TURNS_PER_UPDATE == 0:
        loop.report(loop.agent.rehearse(loop.replay))
    if turn == TURNS_PER_UPDATE // 2 and loop.run.is_resumed:
        _evaluate(loop)


def _measure(loop: "Loop", probe: Probe) -> None:
    agent = loop.agent
    collect_s = _time_steps(loop)
    _evaluate(loop)
    # In the order of a restarted trainer, since the order decides how the heap is laid out.
    probe.save_and_reload()
    _time_updates(loop)
    steps = loop.collect(agent.explore)
    loop.report(agent.learn(loop.replay, steps))
    probe.found["checkpoint_bytes"] = loop.run.save("probe")
    update_s, act_s = _time_updates(loop)
    probe.found["step_s"] = collect_s + act_s / agent.envs
    probe.found["update_s"] = update_s
    probe.found["updates"] = agent.describe_updates()  # The compiler has seen them only now.


def _time_steps(loop: "Loop") -> float:
    """Takes the first steps, and returns the mean time of one."""
    agent = loop.agent
    rng = np.random.default_rng(0)

    def explore(observations: Observation, step: int) -> Any:
        if isinstance(loop.run.config.agent, CustomConfig) or agent.columns:
            return agent.explore(observations, step)
        return agent.actions.draw(agent.envs, rng, mask_of(observations))

    least_turns = max(1, LEAST_STEPS // agent.envs - 1)
    began = time.perf_counter()
    for turn in range(max(least_turns, STEPS_OF_EACH)):
        if turn >= least_turns and time.perf_counter() - began > ROUNDS_S / 2:
            break
        loop.collect(explore)
    return (time.perf_counter() - began) / loop.run.step


def _time_updates(loop: "Loop") -> tuple[float, float]:
    """Returns the median time of a round of updates, and that of choosing actions."""
    updating: list[float] = []
    acting = []
    while len(updating) < LEAST_ROUNDS or (len(updating) < MOST_ROUNDS and sum(updating) < ROUNDS_S / 2):
        began = time.perf_counter()
        loop.report(loop.agent.rehearse(loop.replay))
        updated = time.perf_counter()
        loop.agent.exploit(loop.collector.pool.observations)
        acting.append(time.perf_counter() - updated)
        updating.append(updated - began)
        if len(updating) <= LEAST_ROUNDS:
            _copy_weights(loop)
    return statistics.median(updating), statistics.median(acting)


def _copy_weights(loop: "Loop") -> None:
    """Copies the weights as a run does for its trail and its best policy. That leaves gaps in the heap."""
    digest(loop.agent.weights())
    if loop.run.config.eval_every_steps:
        loop.contest.rehearse()


def _evaluate(loop: "Loop") -> None:
    from harness.envs.transport.clients import Lost
    from harness.rl.evaluation import EnvFailed

    config = loop.run.config
    if config.evaluates_apart and config.env.own_server:  # It would take what training's server takes.
        return
    if config.eval_every_steps:
        with suppress(EnvFailed, Lost):  # The env may fail in evaluation without failing training.
            loop.evaluator.play(1, EVAL_STEPS)


def _check_policy(loop: "Loop") -> None:
    """Refuses the agent unless a new one, given its saved policy, acts alike."""
    from harness.rl import agent as agents

    if not len(loop.replay):
        return
    observations = loop.replay.sample(COMPARED_STEPS).observations
    fresh = agents.make(loop.run.config, loop.collector.pool.spec)
    fresh.start_from(loop.agent.weights())
    actions = []
    for agent in (loop.agent, fresh):
        streams.OWN.seed(0)
        with agent.evaluating():
            actions.append(agent.exploit(observations))
    if not np.allclose(actions[0], actions[1], atol=1e-5):
        raise Refused(
            f"{type(fresh).__name__}.greedy() depends on state that no saved policy holds, so `eval` and "
            "`export` would act differently. Keep that state in an attribute, and do not leave it out."
        )
