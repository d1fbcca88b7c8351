"""Tries the envs for the probe, before any training: whether they repeat, and may share a process."""

import math

from harness.config.schema import Config
from harness.envs import saved_states
from harness.envs.checks import trials
from harness.envs.pool import EnvPool
from harness.envs.spec import Spec
from harness.envs.vector.pool import MAX_TAPE_BYTES, NO_STATE
from harness.errors import Refused
from harness.job.probe import Probe
from harness.job.status import Status

SHARED_PROCESS = (
    "Two copies of the env in one process disturb each other, and env.isolate=false keeps them there. Leave "
    "that setting out."
)
ONE_WORLD = (
    "Two envs on one server disturb each other, so it holds only one world. Leave env.server.shared out, and "
    "use train.runners for more envs."
)
ONE_VECTOR = "two copies of the vector env in one process disturb each other"
NO_SECOND = "a second copy of the env fails ({})"
MOST_ONE_HOT_COLUMNS = 2**19


def run(pool: EnvPool, config: Config, probe: Probe, status: Status) -> None:
    """Tries the envs, and adds to the probe's findings. If the config must change, the probe ends here."""
    env = config.env
    probe.found["spec"] = pool.spec.model_dump()
    probe.found["interface"] = pool.description["interface"]
    probe.found["time_limit"] = pool.description.get("time_limit")
    if env.one_hot is None and not config.agent.uses_env_spaces:
        _require_few_columns(pool.spec, env.frame_stack)
    played_alone = trials.repeats_itself(pool)
    probe.found["repeatable"] = played_alone is not None
    if pool.description.get("has_state") is False:
        probe.note(NO_STATE)
        probe.will_grow(MAX_TAPE_BYTES)
    longest = probe.found["time_limit"] or math.inf
    if pool.description["saves_episodes"] and longest > saved_states.interval(env):
        probe.will_grow(2 * saved_states.MAX_BYTES)

    is_evaluated = config.eval_every_steps and not (config.agent.own_loop or config.evaluates_apart)
    has_second_copy = is_evaluated or (config.train.envs > 1 and not env.vector)
    if env.is_preset or not has_second_copy:
        return
    if env.server and env.isolate and played_alone is not None and trials.is_disturbed(pool, played_alone):
        raise Refused(ONE_WORLD)
    if played_alone is not None and not env.isolate and trials.is_disturbed(pool, played_alone):
        if env.vector:
            probe.answer({"why_no_evaluation": ONE_VECTOR})
        if env.isolate is None:
            probe.answer({"isolate": True})
        status.inexact(SHARED_PROCESS)
    problem = trials.problem_with_second(pool)
    if problem:
        if env.isolate is None and not env.vector:
            probe.answer({"isolate": True})
        if is_evaluated:
            probe.answer({"why_no_evaluation": NO_SECOND.format(problem)})


def _require_few_columns(spec: Spec, frame_stack: int) -> None:
    widths = {name: frame_stack * sum(part.categories or ()) for name, part in spec.observation.items()}
    if sum(widths.values()) > MOST_ONE_HOT_COLUMNS:
        widest = max(widths, key=widths.__getitem__)
        raise Refused(
            f"One-hot codes would turn {widest} into {widths[widest]:,} columns, and the limit for all parts "
            f"is {MOST_ONE_HOT_COLUMNS:,}. Set env.one_hot=false to give its values as numbers, or "
            "env.one_hot=true to lift the limit."
        )
