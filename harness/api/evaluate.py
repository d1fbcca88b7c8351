"""Plays a run's policy greedily, under the run's own caps, code and image. The run is only read."""

import statistics
from typing import Any

from harness.config import compose
from harness.errors import HarnessError, Refused
from harness.plan import planner
from harness.plan.arithmetic import Plan
from harness.runs import inputs, policies, record
from harness.runs.folder import RunFolder
from harness.supervise import errand
from harness.supervise.caps import Caps
from harness.supervise.crew import Task
from harness.supervise.progress import Watcher


def evaluate(
    folder: RunFolder, overrides: list[str], watcher: Watcher, *, best: bool = False
) -> dict[str, Any]:
    run = record.read(folder)
    config = compose.amend(record.read_config(folder, run), overrides)
    if config.agent.name == "rllib":
        raise Refused(
            "agent=rllib is evaluated by RLlib itself: train with agent.config.evaluation_interval=N."
        )
    if not (policy := policies.best(folder) if best else policies.latest(folder)):
        raise Refused(f"{folder.path} has no best policy: it was never evaluated. Leave out --best.")
    if not best and policy.step < run.checkpoint_step:
        watcher.say(f"The checkpoint at step {run.checkpoint_step:,} cannot be read. Taking an earlier one.")

    plan = Plan.model_validate(run.plan)
    sim_bytes = plan.caps.sim_bytes if config.env.sidecar else 0
    caps = Caps(plan.trainer_bytes, sim_bytes, int(config.env.sidecar), plan.server_bytes)
    if config.env.sidecar and not sim_bytes:
        raise Refused("The run was planned without a sidecar, so it is evaluated without one.")
    runtime = planner.runtime_of(config, run, run.provenance.latest, watcher.say)
    given = inputs.read(folder, run.provenance.inputs_sha256) | {folder.start_weights.name: policy.pack()}
    alone = config.but(train={"envs": 1, "runners": 0})
    with errand.scratch_folder("eval", given) as scratch:
        task = Task(
            "harness.train.evaluate", alone, scratch, {"spec": run.plan["footprint"]["spec"]}, role="probe"
        )
        played = errand.run(runtime, task, caps).message["played"]
    if not played:
        raise HarnessError("The env failed in every episode of the evaluation that was tried.")
    returns, lengths = map(list, zip(*played, strict=True))
    return {
        "mean_return": statistics.fmean(returns),
        "std_return": statistics.pstdev(returns),
        "episodes": len(returns),
        "failed_episodes": config.eval.episodes - len(returns),
        "step": policy.step,
        "returns": returns,
        "lengths": lengths,
    }
