"""Plays a stored run's policy under the run's own caps, and keeps the result in its folder."""

import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path

from harness.config.agents import RllibConfig
from harness.errors import Refused, WriteFailed
from harness.host.claims import claims
from harness.host.results.trained import Trained
from harness.host.supervise import one_off
from harness.host.supervise.policy import Caps
from harness.storage import evaluations, scoring, tables
from harness.storage.checkpoints import ARCHIVE, weights_sha256
from harness.storage.evaluations import Conditions, Kept
from harness.storage.folder import RunFolder
from harness.storage.scoring import Score
from harness.util import durable
from harness.util.units import MIB, exact_bytes, show_episodes, show_return
from harness.worker.protocol.tasks import EvaluateTask


@dataclass(frozen=True)
class Evaluation:
    mean_return: float | None  # None if any episode failed
    std_return: float | None
    episodes: int  # that did not fail
    failed_episodes: int
    step: int  # of the policy
    returns: list[float]
    lengths: list[int]
    videos: list[str]
    cut_at: int | None = None  # the step at which the episodes were cut, if any was
    failure: str | None = None  # what went wrong in the last episode that failed

    @staticmethod
    def of(kept: Kept, videos: list[str]) -> "Evaluation":
        has_score = not kept.failed_episodes
        return Evaluation(
            mean_return=statistics.fmean(kept.returns) if has_score else None,
            std_return=statistics.pstdev(kept.returns) if has_score else None,
            episodes=len(kept.returns),
            failed_episodes=kept.failed_episodes,
            step=kept.step,
            returns=kept.returns,
            lengths=kept.lengths,
            videos=videos,
            cut_at=kept.cut_at,
            failure=kept.failure,
        )

    @property
    def exit_code(self) -> int:
        return 1 if self.failed_episodes else 0

    def describe(self) -> str:
        """Returns the score in a sentence, or says why there is none."""
        policy = f"the policy of step {self.step:,}"
        if self.mean_return is None:
            tried = self.episodes + self.failed_episodes
            cause = self.failure or "its process died"
            return (
                f"No score for {policy}: the env failed in {self.failed_episodes} of {tried} episodes, and "
                f"the others need not be typical. The last failure: {cause}"
            )
        deviation = show_return(self.std_return or 0.0)
        figures = (
            f"{show_return(self.mean_return)}, deviation {deviation}, over {show_episodes(self.episodes)}"
        )
        if not self.cut_at:
            return f"Mean return {figures}, with {policy}."
        return (
            f"Mean cut return {figures}, with {policy}. The score is {scoring.cut_words(self.cut_at)}, since "
            "the env did not end every episode. Set eval.max_steps for another limit."
        )


def conditions(trained: Trained) -> Conditions:
    known = {
        "policy": str(trained.choice),
        "step": trained.policy.step,
        "weights_sha256": weights_sha256(trained.policy.weights),
        "episodes": trained.config.eval.episodes,
        "changes": trained.changes,
        "max_steps": trained.config.eval.max_steps,
    }
    return Conditions.model_validate(known)


def caps(trained: Trained) -> Caps:
    """Returns the run's own caps, unless the command has another budget."""
    config = trained.config
    budget = config.budget
    if isinstance(config.agent, RllibConfig):
        return Caps(budget.memory or trained.record.plan["trainer_bytes"], 0, 0)
    plan = trained.plan
    sims = 0
    sim_bytes = 0
    if config.env.sidecar:
        if not plan.sims:
            raise Refused("The run was planned without a sidecar, so it is evaluated without one.")
        sims = 1
        sim_bytes = budget.sim_memory or plan.caps.sim_bytes
    server_bytes = config.env.own_server.memory if config.env.own_server else 0
    memory_bytes = budget.memory or plan.memory_bytes
    least_bytes = (
        min(plan.memory_bytes - plan.server_bytes, plan.trainer_floor_bytes + sim_bytes) + server_bytes
    )
    if memory_bytes < least_bytes:
        raise Refused(
            f"budget.memory={exact_bytes(memory_bytes)} is too small. Set it to {least_bytes // MIB + 1}MiB."
        )
    return Caps(memory_bytes - sim_bytes - server_bytes, sim_bytes, sims, server_bytes)


def evaluate(
    trained: Trained, videos: Path | None, wait: claims.Wait | None = None, tick: one_off.Tick = lambda: None
) -> Evaluation:
    """Plays the policy in a worker and keeps the result. With `videos`, each episode is filmed into there."""
    config = trained.config
    given = trained.worker_inputs()
    longest_episode = _longest_episode(trained.folder)
    if isinstance(config.agent, RllibConfig):
        task = EvaluateTask(longest_episode=longest_episode)
        given = given | {ARCHIVE: trained.rllib_archive()}
    else:
        task = EvaluateTask(spec=trained.spec, video=bool(videos), longest_episode=longest_episode)
        config = config.for_playing()
    limits = caps(trained)
    if videos:
        with durable.writing(videos):
            videos.mkdir(parents=True, exist_ok=True)
    is_varied = any(key.startswith("env.") for key in trained.changes)
    runtime = trained.runtime()

    with one_off.scratch_folder("eval", given) as scratch:
        scratch.videos.mkdir()
        try:
            answer = one_off.run(runtime, config, scratch, task, limits, wait, tick)
        except one_off.OneOffFailed as failed:
            if is_varied and failed.error in ("Refused", "CannotMakeEnv"):
                raise Refused(failed.summary) from failed
            raise
        filmed = _collect(scratch, videos, trained.policy.step) if videos else []

    score = Score.of(config.eval.max_steps, answer.fields["played"])
    kept = Kept(
        **conditions(trained).model_dump(),
        returns=score.returns,
        lengths=score.lengths,
        failed_episodes=score.failed_episodes,
        failure=answer.fields["failure"],
        cut_at=score.cut_at,
        returns_if_cut=score.as_cut().returns,
    )
    try:
        evaluations.keep(trained.folder, kept)
    except WriteFailed as failure:
        trained.say(f"Warning: the result is not kept, so `report` will not have it. {failure}")
    return Evaluation.of(kept, filmed)


def _longest_episode(folder: RunFolder) -> int:
    lengths = (row.get("length", 0) for row in tables.numbers(folder, folder.episodes))
    return int(max(lengths, default=0))


def _collect(scratch: RunFolder, videos: Path, step: int) -> list[str]:
    """Moves the worker's videos to the user's folder, and returns their paths."""
    with durable.writing(videos):
        made = sorted(scratch.videos.glob("*.mp4"), key=lambda path: int(path.stem))
        return [str(shutil.move(path, videos / f"{step}-{path.name}")) for path in made]
