"""Chooses a run's best policy: each one that is evaluated meets the best so far, on the same episodes.

The file is the only record of the best, and nothing in training depends on it.
"""

import hashlib
import json
import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from harness.config.schema import Config, EvalConfig
from harness.envs.lasting import carry
from harness.errors import Corrupt
from harness.job.state import Tracked
from harness.job.status import Status
from harness.rl.agent import Agent
from harness.rl.evaluation import Evaluator
from harness.storage import arrays, policies, scoring
from harness.storage.folder import RunFolder
from harness.storage.policies import Judgement, Policy
from harness.storage.scoring import Score
from harness.util import durable, streams, trees

# For eval.best_episodes=auto.
EPISODES_FOR_EACH = 4
MOST_EPISODES = 20
# A policy drops out early once it has played this many episodes, and trails by this many standard errors.
LEAST_EPISODES_TO_LOSE = 5
STANDARD_ERRORS_TO_LOSE = 2.5


class Contest:
    """`code` is the path of the archive of the user's code, if the run has one."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        code: str | None,
        status: Status,
        agent: Agent,
        evaluator: Evaluator,
    ) -> None:
        self._settings = config.eval
        self._folder = folder
        self._code = code
        self._status = status
        self._agent = agent
        self._evaluator = evaluator
        # Files stay mapped until their next use. The keeper would take a brief mapping for a spike of memory.
        self._mapped: dict[str, object] = {}
        self._episodes = episodes_to_choose(config.eval)

    @cached_property
    def settings_sha256(self) -> str:
        """A checksum of all that a resume may change about the episodes of an evaluation."""
        settings = self._settings
        known = [scoring.RULES, settings.max_steps, settings.seed, settings.env_state, self._episodes]
        checksum = hashlib.sha256(json.dumps(known).encode())
        if self._code and Path(self._code).is_file():  # Under --debug, a new run has the user's own folder.
            with Path(self._code).open("rb") as archive:
                checksum.update(hashlib.file_digest(archive, "sha256").digest())
        return checksum.hexdigest()

    def offer(self, score: Score) -> bool:
        """Enters the agent's policy, with the episodes that it has just played. Says whether it wins."""
        held = self._holder()
        if held and self._was_decided(held):
            return held.step == self._status.step
        if score.failed_episodes:
            return False
        score, best_score = self._play_out(score, held)
        if self._wins(score, best_score):
            self._keep(self._own_policy(), score)
            return True
        if held and best_score and best_score != self._stored_score(held):
            self._keep(held, best_score)
        return False

    def offer_final(self) -> None:
        """Enters the last policy of a run that ends between two evaluations.

        A longer run would never have held this contest. So the file as it was is put aside, to come back if
        the run is given more steps.
        """
        held = self._holder()
        if held and self._was_decided(held):
            return
        score, best_score = self._play_out(Score(self._settings.max_steps), held)
        if self._wins(score, best_score):
            self._displace(held, self._own_policy(), score)
        elif held and best_score and best_score != self._stored_score(held):
            self._displace(held, held, best_score)

    def rehearse(self) -> None:
        """Takes the memory that a contest does, for the probe, and plays no episode."""
        policies.write(self._folder.best, self._own_policy())
        with self._playing_as(policies.read(self._folder.best)):
            self._status.beat()

    def _displace(self, held: Policy | None, winner: Policy, score: Score) -> None:
        if held:
            policies.write(policies.displaced_path(self._folder), held)
        self._keep(winner, score, has_displaced=bool(held))

    def _holder(self) -> Policy | None:
        """Returns the best policy of the evaluations so far. A damaged file counts as none."""
        folder = self._folder
        self._mapped.pop("held", None)
        with suppress(Corrupt):
            held = policies.best(folder)
            displaced = policies.displaced_path(folder)
            if held and held.judgement and held.judgement.has_displaced and displaced.exists():
                held = policies.read(displaced)
                durable.rename(displaced, folder.best)
            self._mapped["held"] = held
            return held
        return None

    def _was_decided(self, held: Policy) -> bool:
        """Says whether the run has been at this step before, with the same policy, and has chosen since."""
        judgement = held.judgement
        if not judgement or self._status.inexact_reasons:
            return False
        return judgement.settings_sha256 == self.settings_sha256 and judgement.step >= self._status.step

    def _is_current(self, held: Policy) -> bool:
        """Says whether its stored score was taken on the episodes that are played now."""
        if not held.judgement:
            return False
        if held.judgement.settings_sha256 != self.settings_sha256:
            return False
        return held.judgement.env_state_sha256 == self._env_state_sha256()

    def _play_out(self, score: Score, held: Policy | None) -> tuple[Score, Score | None]:
        """Returns both policies' scores. They stop short once the agent's cannot be expected to win."""
        step = self._status.step
        first_look = max(len(score.played), min(LEAST_EPISODES_TO_LOSE, self._episodes))
        score = self._evaluator.extend(score, step, first_look)
        if score.failed_episodes:
            return score, None
        if not held:
            return self._evaluator.extend(score, step, self._episodes), None
        best_score = self._extend_held(held, self._stored_score(held), first_look)
        if not trails(score, best_score):
            best_score = self._extend_held(held, best_score, self._episodes)
        while len(score.played) < self._episodes and not (score.failed_episodes or trails(score, best_score)):
            score = self._evaluator.extend(score, step, len(score.played) + 1)
        return score, best_score

    def _wins(self, score: Score, best_score: Score | None) -> bool:
        if score.failed_episodes or len(score.played) < self._episodes:
            return False
        if not best_score or best_score.failed_episodes:
            return True
        ours, theirs = scoring.on_equal_terms([score, best_score])
        return statistics.fmean(ours.returns) > statistics.fmean(theirs.returns)

    def _stored_score(self, held: Policy) -> Score:
        """Returns those of its episodes that still count."""
        if held.judgement and self._is_current(held):
            return held.judgement.score
        return Score(self._settings.max_steps)

    def _extend_held(self, held: Policy, score: Score, episodes: int) -> Score:
        if len(score.played) >= episodes:
            return score
        with self._playing_as(held):
            return self._evaluator.extend(score, self._status.step, episodes, first_note=self._episodes)

    @contextmanager
    def _playing_as(self, policy: Policy) -> Iterator[None]:
        """Lends the agent to another policy. A second agent would take far more memory."""
        self._agent.wait_for_update()
        tracked = Tracked()
        tracked.add({"agent": self._agent}, {})
        self._mapped.pop("own state", None)
        own_state = arrays.copy_on_disk(tracked.capture().tree, self._folder.spare / "own-state")
        self._mapped["own state"] = own_state
        own_statistics = self._evaluator.statistics
        try:
            with self._agent.keeping_plain_state(policy.weights):
                with streams.borrowed():
                    self._agent.start_from(policy.weights)
                self._evaluator.statistics = lambda: policy.statistics
                yield
        finally:
            self._evaluator.statistics = own_statistics
            with streams.borrowed():
                tracked.restore(own_state)

    def _own_policy(self) -> Policy:
        return Policy(self._agent.weights(), self._status.step, statistics=self._evaluator.statistics())

    def _keep(self, policy: Policy, score: Score, *, has_displaced: bool = False) -> None:
        """Writes the best policy, old or new, with the env's present state, in which it was judged."""
        judgement = Judgement(
            score, self._status.step, self.settings_sha256, self._env_state_sha256(), has_displaced
        )
        judged = replace(
            policy,
            mean_return=math.nan if score.mean_return is None else score.mean_return,
            env_state=self._evaluator.trained_state(),
            holds_env_state=True,
            judgement=judgement,
        )
        policies.write(self._folder.best, judged)

    def _env_state_sha256(self) -> str:
        """Returns a checksum of the envs' state, without the normalizers: each policy plays with its own."""
        skeleton, leaves = trees.split(carry.without_statistics(self._evaluator.judged_state()))
        checksum = hashlib.sha256(json.dumps(skeleton).encode())
        for array in leaves:
            checksum.update(array.tobytes())
        return checksum.hexdigest()


def episodes_to_choose(settings: EvalConfig) -> int:
    """Says over how many episodes a policy must beat the best one."""
    if settings.best_episodes:
        return settings.best_episodes
    return max(settings.episodes, min(EPISODES_FOR_EACH * settings.episodes, MOST_EPISODES))


def trails(score: Score, best_score: Score) -> bool:
    """Says whether a policy's episodes so far show that it will not beat the best, which played them too."""
    if len(score.played) < LEAST_EPISODES_TO_LOSE or best_score.failed_episodes:
        return False
    ours, theirs = (each.returns for each in scoring.on_equal_terms([score, best_score]))
    if min(ours) == max(ours) and min(theirs) == max(theirs):
        return ours[0] <= theirs[0]
    leads = [own - other for own, other in zip(ours, theirs, strict=False)]
    standard_error = statistics.stdev(leads) / math.sqrt(len(leads))
    return statistics.fmean(leads) + STANDARD_ERRORS_TO_LOSE * standard_error < 0
