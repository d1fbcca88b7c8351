"""Plays and films the greedy policy, on its own seeds and env. `harness.storage.scoring` says what counts."""

import traceback
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from harness.config.schema import Config
from harness.envs.episodes import Stacks
from harness.envs.lasting import carry
from harness.envs.outcomes import Outcome, stacked
from harness.envs.pool import EnvPool
from harness.envs.spec import DEFAULT_FPS, Spec
from harness.envs.transport.clients import Lost
from harness.errors import HarnessError, Refused, WriteFailed
from harness.job import video
from harness.replay.observations import Observation
from harness.rl.agent import Agent
from harness.storage import scoring
from harness.storage.policies import Policy
from harness.storage.scoring import Episode, Score
from harness.util import seeds, streams
from harness.util.trees import State
from harness.worker.protocol import messages
from harness.worker.protocol.heartbeat import Phase
from harness.worker.protocol.link import Link
from harness.worker.protocol.tasks import PoolTask

Watch = Callable[[Observation], None]


class EnvFailed(Exception):
    """The env raised. An error of the agent's own is a crash, and no failed episode."""


class Evaluator:
    """Plays whole episodes in the evaluation env.

    By default it plays as during training: on the seeds that choose the best, in the pool's present state.
    """

    def __init__(self, config: Config, agent: Agent, pool: EnvPool, link: Link[PoolTask]) -> None:
        self._config = config
        self._agent = agent
        self._pool = pool
        self._link = link
        self._stacks = Stacks(pool.spec, 1, config.env.frame_stack)
        self._first: dict[str, Any] = {}  # the description of the env as it was made
        self._is_made = False
        self.last_error: BaseException | None = None
        self.last_failure: str | None = None  # of an episode that was given up
        self.statistics: Callable[[], State] = pool.statistics
        self.trained_state: Callable[[], Any] = pool.lasting_state
        self.stream = seeds.Stream.EVALUATION
        self.horizon_steps = scoring.TRAINING_HORIZON_STEPS  # unless the env declares a longer time limit

    def use_env_of(self, policy: Policy) -> None:
        """Plays in the env as a stored policy left it, with its normalizers and its curriculum."""
        self.statistics = lambda: policy.statistics
        self.trained_state = lambda: policy.env_state

    def judged_state(self) -> Any:
        """Returns the state that each episode begins in, or None for that of a new env."""
        if self._config.eval.env_state == "initial":
            return None
        return self.trained_state()

    def run(self, step: int, episodes: int | None = None) -> Score:
        """Plays so many episodes, by default eval.episodes."""
        return self.extend(Score(self._config.eval.max_steps), step, episodes or self._config.eval.episodes)

    def extend(self, score: Score, step: int, episodes: int, *, first_note: int = 0) -> Score:
        """Plays on from the episodes of `score`, until there are so many in all.

        The supervisor notes each episode, so that those which an earlier process played, or died in twice,
        are not played again. A second policy at the same step needs numbers of its own, from `first_note` on.
        """

        def play_once(episode: int, max_steps: int | None) -> Episode | None:
            note = first_note + episode
            self._link.heartbeat.set_evaluating(note + 1)
            notes = self._link.task.evaluated
            if f"{step}:{note}" in notes:
                (played,) = Score.of(None, [notes[f"{step}:{note}"]]).played
            else:
                played = self._attempt(step, episode, max_steps)
            self._link.send(messages.EpisodeEvaluated(step=step, episode=note, played=played))
            return played

        self._is_made = False  # Its process may have been replaced since the last time.
        score = score.extended(play_once, episodes)
        self._link.heartbeat.set_evaluating(0)
        self._link.heartbeat.beat(Phase.WORKING)
        return score

    def play(self, seed: int, max_steps: int, watch: Watch | None = None) -> tuple[float, int]:
        """Returns one episode's own return and its length. `watch` is shown each observation."""
        episode = self._play(seed, max_steps, watch)
        return episode.total_reward, episode.length

    def _play(self, seed: int, max_steps: int | None, watch: Watch | None = None) -> Episode:
        """Plays one episode. With no `max_steps`, it plays up to the horizon."""
        with streams.borrowed(), self._agent.evaluating():
            streams.OWN.seed(seed)
            self.make_env()
            max_steps = max_steps or max(self.horizon_steps, self._first["time_limit"] or 0)
            observation = self._call("reset", seed, self._first_carry())
            self._stacks.detach()
            self._stacks.begin(np.arange(1), stacked([observation]))
            if watch:
                watch(observation)
            rewards = array("d")
            actions = self._agent.actions
            dtype = np.dtype(actions.dtype)
            shape = (1, *actions.shape)
            state = None
            has_ended = False
            while len(rewards) < max_steps and not has_ended:
                self._link.check_stop()
                action, state = self._agent.play(self._stacks.observations, state)
                action = action.astype(dtype).reshape(shape)
                actions.require_allowed(action, self._stacks.observations)
                outcome = self._call("step", action[0, ...])
                if type(outcome) is not Outcome:  # Over a wire, it is a plain tuple.
                    outcome = Outcome(*outcome)
                self._stacks.push_alone({name: part.copy() for name, part in outcome.observation.items()})
                if watch:
                    watch(outcome.observation)
                rewards.append(outcome.score)
                has_ended = outcome.done
        return Episode.of(rewards, has_ended=has_ended)

    def _first_carry(self) -> Any:
        state = self.judged_state()
        if state is None:
            state = self._first["carry"]
        return carry.with_statistics(state, self.statistics())

    def make_env(self) -> None:
        if not self._is_made:
            description = self._call("describe")
            misfit = self._pool.spec.misfit(Spec.model_validate(description["spec"]))
            if misfit:
                raise Refused(f"The policy does not fit this env: {misfit}.")
            self._first = self._first or description
            self._is_made = True

    def play_episode(self, episode: int, seed: int, max_steps: int | None) -> Episode:
        return self._play(seed, max_steps)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._pool.call_evaluation_env(method, *arguments)
        except (Lost, Refused, WriteFailed):
            raise
        except Exception as error:
            raise EnvFailed(f"{error!s:.300}") from error

    def _attempt(self, step: int, episode: int, max_steps: int | None) -> Episode | None:
        """Plays an episode. Returns None if it fails twice, the second time in a new env."""
        seed = seeds.of_episode(self._config.seed, self.stream, self._config.eval.seed, episode)
        problem = ""
        for _ in range(2):
            try:
                try:
                    return self.play_episode(episode, seed, max_steps)
                except EnvFailed as error:
                    self.last_error = error.__cause__
                    traceback.print_exception(self.last_error)
                    problem = str(error)
                    self._is_made = False
                    with streams.borrowed():
                        self._pool.call_evaluation_env("drop")
            except Lost as loss:
                problem = str(loss)
                self._is_made = False
                self._pool.recover_evaluation(loss)
        self.last_failure = problem
        self._link.send(messages.EpisodeLeftOut(step=step, episode=episode, reason=problem))
        return None


class Filming(Evaluator):
    """Leaves a video of each episode: the env's own drawing, or else what the agent sees."""

    def __init__(self, folder: Path, *parts: Any) -> None:
        super().__init__(*parts)
        self._folder = folder
        self._camera = video.camera(self._pool.spec)
        self._fps: int | None = None

    def make_env(self) -> None:
        if not self._is_made:
            self._fps = self._call("open_camera")
        if not (self._fps or self._camera):
            raise Refused(
                "There is nothing to film: the env's observations are not pictures, and it does not take "
                'render_mode="rgb_array" and list that in metadata["render_modes"].'
            )
        super().make_env()

    def play_episode(self, episode: int, seed: int, max_steps: int | None) -> Episode:
        self.make_env()
        draft = self._folder / "draft"
        with video.writing(draft, self._fps or DEFAULT_FPS) as film:
            played = self._play(seed, max_steps, lambda seen: film.add(self._frame(seen)))
        draft.replace(self._folder / f"{episode}.mp4")
        return played

    def _frame(self, observation: Observation) -> Any:
        if self._camera and not self._fps:
            return video.picture(observation, *self._camera)
        try:
            return self._pool.call_evaluation_env("render")
        except (Lost, Refused):
            raise
        except HarnessError as error:
            raise Refused(f"The env cannot be filmed. {error}") from error
        except Exception as error:
            raise Refused(f"The env cannot be filmed. Its render() failed: {error!r:.300}") from error
