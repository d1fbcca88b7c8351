"""The training loop, as a client of the job. No result depends on a clock or on a checkpoint."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVarTuple

import numpy as np
import torch

from harness.config.values import due
from harness.envs.outcomes import Stretch
from harness.errors import EnvFault, Refused
from harness.job import Job
from harness.job.lone_collector import LoneCollector
from harness.job.replay import as_array
from harness.replay.observations import Observation
from harness.rl import agent as agents
from harness.rl import callbacks
from harness.rl.agent import Metrics
from harness.rl.best import Contest
from harness.rl.callbacks import Callback
from harness.rl.demonstrator import Demonstrator
from harness.rl.evaluation import Evaluator
from harness.storage import policies, score_columns, scoring
from harness.util import streams
from harness.worker.protocol import messages
from harness.worker.protocol.link import Stopped

Explore = Callable[[Observation, int], Any]
Arguments = TypeVarTuple("Arguments")


class Loop:
    def __init__(self, run: Job) -> None:
        config = run.config
        self.run = run
        self.collector = run.collector()
        agent = agents.make(config, self.collector.pool.spec)
        self.agent = agent
        if config.replay.start_from and agents.overrides(agent, "rewards"):
            raise Refused(
                f"{type(agent).__name__} learns from its own rewards(), and the data of replay.start_from "
                "has the env's. Change the rewards of each batch in learn() instead."
            )
        self.replay = run.replay(agent.columns, capacity=agent.capacity, priorities=agent.priorities)
        self.evaluator = Evaluator(config, agent, self.collector.pool, run.link)
        self.contest = Contest(config, run.folder, run.link.task.code, run.status, agent, self.evaluator)
        self._status = run.status  # Its `step` is an attribute, and so quicker to read than the job's.
        self._own_rewards = agent.rewards if agents.overrides(agent, "rewards") else None
        self._observes = agents.overrides(agent, "after_transition")
        self._callbacks = [callbacks.make(entry, run, agent) for entry in config.callbacks]
        # Drawn and not yet taken, so that a run can be saved while it waits for its envs.
        self._chosen: dict[str, Any] = {"actions": None, "columns": {}}
        self._overlaps = config.train.overlap
        self._is_learning = False
        self._acts_in_kernels = config.is_compiled
        self.updates = agent.describe_updates()
        self._is_offline = config.train.offline and not run.probe  # The probe has no data.
        self._demonstrator: Demonstrator | None = None

        run.track(agent=agent, chosen=self._chosen)
        self._take_given_steps()
        if config.train.init_from and not run.is_resumed:
            agent.train_from(policies.read(run.folder.start_weights).weights)
        run.track(**{f"callbacks.{place}": each for place, each in enumerate(self._callbacks)})
        run.define_weights(agent.weights)
        info_columns = [f"info/{key}" for key in config.env.info_keys]
        run.metrics.declare([*agent.METRICS, score_columns.whole(config), *info_columns])
        if self._demonstrator:
            run.metrics.declare(Demonstrator.METRICS)
        if agent.capacity:
            late_steps = agent.envs if self._overlaps else 0
            run.saver.expect_updates(agent.steps_between_long_updates(), late_steps)
        if self._callbacks:
            run.tracked.restore_reached()
        self._tell(Callback.on_start)
        self._lone = None if self._overlaps or self._is_watched() else self.collector.for_lone_steps()
        self._explore_in_stretch: Explore = partial(self._explore, agent.explore)
        if self._acts_in_kernels and agent.actions.kind == "discrete":  # Its choices need no check.
            self._explore_in_stretch = agent.explore

    def train(self) -> None:
        run = self.run
        status = self._status
        run.begin()
        try:
            self._evaluate_if_due()  # A stop may have cut one short.
            for _ in run.steps():
                self.take_turn()
                if status.step >= status.quiet_until_step:
                    self._evaluate_if_due()
            self._offer_final_policy()
        except (Stopped, EnvFault) as ending:
            if not self._is_learning:  # Hindsight calls the env between two updates.
                run.save("stop" if isinstance(ending, Stopped) else "env fault")
            raise
        self._tell(Callback.on_end)
        run.close()

    def take_turn(self) -> None:
        """Takes one step in every env, and lets the agent learn.

        Under train.overlap, the agent learns from the step before while the envs take this one. Under
        train.offline, it only learns. One env that nothing watches may take a whole stretch of steps.
        """
        agent = self.agent
        step = self._status.step
        if self._is_offline:
            self._status.advance(1)
            self.report(agent.learn(self.replay, range(step + 1, step + 2)))
            return
        actions = self._choose(agent.explore)
        if self._lone:
            self._play_alone(self._lone, actions)
            step = self._status.step
            self.report(agent.learn(self.replay, range(step, step + 1)))
            return
        if not self._overlaps:
            self._take(actions)
            self.report(agent.learn(self.replay, range(step + 1, self._status.step + 1)))
            return
        self.collector.send(actions)
        if step > self._chosen.get("learned_step", 0):  # It is absent until the agent has first learned.
            self.report(agent.learn(self.replay, range(step - agent.envs + 1, step + 1)))
            self._chosen["learned_step"] = step
        self._take(actions)

    def collect(self, explore: Explore) -> range:
        """Takes one step in every env, and returns those steps' numbers."""
        before = self._status.step
        self._take(self._choose(explore))
        return range(before + 1, self._status.step + 1)

    def _take_given_steps(self) -> None:
        """Makes the demonstrator, and tells the replay how many transitions are not the agent's own."""
        run = self.run
        loaded = {"transitions": 0}
        if run.config.replay.start_from:
            _, loaded["transitions"] = self.replay.window
            run.track(loaded=loaded)
        self.replay.given = loaded["transitions"] + self.collector.demonstrated_steps
        if run.config.train.demonstrator:
            self._demonstrator = Demonstrator(run, self.replay)
            run.track(demonstrator=self._demonstrator.controllers)

    def _is_watched(self) -> bool:
        """Says whether any code is given each step's `Transition`."""
        has_hook = any(callbacks.overrides(each, "on_step") for each in self._callbacks)
        return has_hook or self._observes or self._own_rewards is not None

    def _choose(self, explore: Explore) -> Any:
        """Returns the next actions: those that were drawn before a stop, or else new ones."""
        pool = self.collector.pool
        chosen = self._chosen
        pool.prepare()
        if chosen["actions"] is not None:
            return chosen["actions"]
        if self.agent.recurrent_size:
            beginning = self.replay.beginning()
            if len(beginning):
                self.agent.begin_episodes(beginning)
        step = self._status.step
        if self._demonstrator and step < self._demonstrator.steps:
            chosen["actions"] = self._demonstrator.play(
                lambda: self._explore(explore, pool.observations, step)
            )
        else:
            chosen["actions"] = self._explore(explore, pool.observations, step)
        return chosen["actions"]

    def _explore(self, explore: Explore, observations: Observation, step: int) -> np.ndarray:
        """Returns the agent's checked actions, and keeps the columns that come with them."""
        if self._acts_in_kernels:  # Turning gradients off would take a twentieth of a cheap step.
            actions = explore(observations, step)
        else:
            with torch.no_grad():
                actions = explore(observations, step)
        if isinstance(actions, tuple):
            actions, columns = actions
            self._chosen["columns"] = {name: as_array(column) for name, column in columns.items()}
        return self.collector.checked(actions)

    def _play_alone(self, lone: LoneCollector, actions: np.ndarray) -> None:
        """Plays the only env until the agent learns, the episode ends or the job has something to do."""
        status = self._status
        last_step = min(self.agent.next_learning_step(self.replay, status.step), status.quiet_until_step)
        count: float = last_step - status.step
        if count > 1:
            count = min(count, lone.longest_stretch())
        try:
            if count > 1:
                self._play_stretch(lone, actions, int(count))
            else:
                self._play_singly(lone, actions, last_step)
        finally:
            streams.OWN.enter()
        if self._chosen["actions"] is not None:
            self._take(self._chosen["actions"])

    def _play_stretch(self, lone: LoneCollector, actions: np.ndarray, count: int) -> None:
        status = self._status
        steps = range(status.step, status.step + count)
        beat = self.run.link.heartbeat.beat_in_env
        stretch = Stretch(self._explore_in_stretch, beat, steps, status.quiet_until_s, actions)
        try:
            lone.play(stretch)
        finally:
            self._chosen["actions"] = stretch.actions

    def _play_singly(self, lone: LoneCollector, actions: np.ndarray, last_step: int) -> None:
        status = self._status
        chosen = self._chosen
        while not chosen["columns"] and lone.step(actions):
            chosen["actions"] = None
            if status.step >= last_step or not status.is_quiet():
                return
            actions = self._explore(self.agent.explore, self.collector.pool.observations, status.step)
            chosen["actions"] = actions

    def _take(self, actions: Any) -> None:
        chosen = self._chosen
        transition = self.collector.step(actions, chosen["columns"], self._own_rewards)
        chosen["actions"] = None
        chosen["columns"] = {}
        if self._observes:
            self.agent.after_transition(transition)
        if self._callbacks:
            self._tell(Callback.on_step, transition)
            for episode in transition.ended:
                self._tell(Callback.on_episode, episode)

    def report(self, updates: Iterable[Metrics] | None) -> None:
        """Runs the agent's updates, and logs the metrics of each. An empty dict is only a sign of life."""
        if isinstance(updates, dict):
            raise Refused("An agent's learn() must yield each update's metrics, and this one returned them.")
        run = self.run
        self._is_learning = True
        for metrics in updates or ():
            if not metrics:
                run.beat()
                continue
            run.metrics.add(metrics)
            run.updated()
            if self._callbacks:
                self._tell(Callback.on_update, metrics)
        self._is_learning = False

    def _evaluate_if_due(self) -> None:
        run = self.run
        every_steps = run.config.eval_every_steps
        if run.probe or not every_steps:
            return
        step = self._status.step
        if not due(run.metrics.unreported(step), every_steps):
            return
        self._set_horizon()
        score = self.evaluator.run(step)
        is_best = self.contest.offer(score)
        run.log(score_columns.cells(run.config, score))
        run.link.send(
            messages.Evaluated(
                step=step,
                mean_return=score.mean_return,
                episodes=len(score.returns),
                best=is_best,
                failed_episodes=score.failed_episodes,
                cut_at=score.cut_at,
            )
        )
        if score.mean_return is not None:
            evaluation = callbacks.Evaluation(
                score.mean_return, score.returns, score.lengths, score.cut_at, self.contest.settings_sha256
            )
            self._tell(Callback.on_evaluation, evaluation)
        run.metrics.write_row(step)

    def _offer_final_policy(self) -> None:
        """Lets the last policy compete for the best, if the run ends between two evaluations.

        It writes no row and tells no callback, since a longer run would not.
        """
        run = self.run
        every_steps = run.config.eval_every_steps
        if run.probe or not every_steps or run.step < every_steps:
            return
        last_steps = range(run.step - self.agent.envs + 1, run.step + 1)
        if not due(last_steps, every_steps):
            self._set_horizon()
            self.contest.offer_final()
            run.beat()

    def _set_horizon(self) -> None:
        longest = self.run.metrics.longest_episode
        self.evaluator.horizon_steps = scoring.horizon(scoring.TRAINING_HORIZON_STEPS, longest)

    def _tell(self, hook: Callable[[Callback, *Arguments], None], *arguments: *Arguments) -> None:
        """Calls a hook of `Callback` on each callback. One that overrides it finds no update under way."""
        name = hook.__name__
        for callback in self._callbacks:
            if callbacks.overrides(callback, name):
                self.agent.wait_for_update()
            getattr(callback, name)(*arguments)
