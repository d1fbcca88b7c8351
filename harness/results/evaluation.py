"""Plays a run's policy greedily, under the run's own caps, and films it if asked."""

import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

from harness import durable
from harness.errors import HarnessError, Refused
from harness.results.trained import Say, Trained
from harness.runs.folder import RunFolder
from harness.supervise import errand
from harness.supervise.caps import Caps
from harness.supervise.crew import Task


@dataclass(frozen=True)
class Evaluation:
    mean_return: float
    std_return: float
    episodes: int
    failed_episodes: int
    step: int  # of the policy
    returns: list[float]
    lengths: list[int]
    videos: list[str]


def evaluate(trained: Trained, say: Say, videos: Path | None) -> Evaluation:
    config, plan = trained.config, trained.plan
    sim_bytes = plan.caps.sim_bytes if config.env.sidecar else 0
    caps = Caps(plan.trainer_bytes, sim_bytes, int(config.env.sidecar), plan.server_bytes)
    if config.env.sidecar and not sim_bytes:
        raise Refused("The run was planned without a sidecar, so it is evaluated without one.")
    if videos:
        with durable.writing(videos):
            videos.mkdir(parents=True, exist_ok=True)
    alone = config.but(train={"envs": 1, "runners": 0})
    runtime = trained.todays_runtime(say) if videos else trained.own_runtime(say)
    with errand.scratch_folder("eval", trained.job_inputs()) as scratch:
        scratch.videos.mkdir()
        arguments = {"spec": trained.record.plan["footprint"]["spec"], "video": bool(videos)}
        task = Task("harness.train.evaluate", alone, scratch, arguments, role="probe")
        played = errand.run(runtime, task, caps).message["played"]
        filmed = _collect(scratch, videos, trained.policy.step) if videos else []
    if not played:
        raise HarnessError("The env failed in every episode of the evaluation that was tried.")
    returns, lengths = map(list, zip(*played, strict=True))
    return Evaluation(
        mean_return=statistics.fmean(returns),
        std_return=statistics.pstdev(returns),
        episodes=len(returns),
        failed_episodes=config.eval.episodes - len(returns),
        step=trained.policy.step,
        returns=returns,
        lengths=lengths,
        videos=filmed,
    )


def _collect(scratch: RunFolder, videos: Path, step: int) -> list[str]:
    with durable.writing(videos):
        made = sorted(scratch.videos.glob("*.mp4"), key=lambda path: int(path.stem))
        return [str(shutil.move(path, videos / f"{step}-{path.name}")) for path in made]
