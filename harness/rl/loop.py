"""The training loop, as a client of the job core. Nothing in it reads a clock or depends on a checkpoint."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from harness.config.values import due
from harness.errors import EnvFault, Refused
from harness.job import Job
from harness.job.replay import as_array
from harness.replay.observations import Observation
from harness.rl import agent as agents
from harness.rl import callbacks
from harness.rl.agent import Metrics
from harness.rl.best import Contest
from harness.rl.evaluation import Evaluator
from harness.storage import policies, score_columns, scoring
from harness.worker.protocol import messages
from harness.worker.protocol.link import Stopped


class Loop:
    def __init__(self, run: Job) -> None:
        config, self.run, self.collector = run.config, run, run.collector()
        self.agent = agent = agents.make(config, self.collector.pool.spec)
        self.replay = run.replay(agent.columns, capacity=agent.capacity, priorities=agent.priorities)
        self.evaluator = Evaluator(config, agent, self.collector.pool, run.link)
        self.contest = Contest(run, agent, self.evaluator)
        self._own_rewards = agent.rewards if agents.overrides(agent, "rewards") else None
        self._callbacks = [callbacks.make(entry, run, agent) for entry in config.callbacks]
        # Drawn and not yet taken, so that a run can be saved while it waits for its envs.
        self._chosen: dict[str, Any] = {"actions": None, "columns": {}}
        self._overlaps, self._is_learning = config.train.overlap, False
        self._acts_in_kernels = config.is_compiled
        self.updates = agent.describe_updates()
        run.track(agent=agent, chosen=self._chosen)
        if config.train.init_from and not run.is_resumed:
            agent.train_from(policies.read(run.folder.start_weights).weights)
        run.track(**{f"callbacks.{place}": each for place, each in enumerate(self._callbacks)})
        run.define_weights(agent.weights)
        info_columns = [f"info/{key}" for key in config.env.info_keys]
        run.metrics.declare([*agent.METRICS, score_columns.whole(config), *info_columns])
        if agent.capacity:
            run.expect_updates(agent.steps_between_long_updates(), agent.envs * self._overlaps)
        self._tell("on_start")

    def train(self) -> None:
        run = self.run
        run.begin()
        try:
            self._evaluate_if_due()  # A stop may have cut one short.
            for _ in run.steps():
                self.take_turn()
                self._evaluate_if_due()
            self._offer_final_policy()
        except (Stopped, EnvFault) as ending:
            if not self._is_learning:  # Hindsight calls the env between two updates.
                run.save("stop" if isinstance(ending, Stopped) else "env fault")
            raise
        self._tell("on_end")
        run.close()

    def take_turn(self) -> None:
        """Under train.overlap, the agent learns from the step before while the envs take this one."""
        agent, step = self.agent, self.run.step
        if not self._overlaps:
            self._take(self._choose(agent.explore))
            self.report(agent.learn(self.replay, range(step + 1, self.run.step + 1)))
            return
        self.collector.send(actions := self._choose(agent.explore))
        if step > self._chosen.get("learned_step", 0):
            self.report(agent.learn(self.replay, range(step - agent.envs + 1, step + 1)))
            self._chosen["learned_step"] = step
        self._take(actions)

    def collect(self, explore: Callable[[Observation, int], Any]) -> range:
        """Takes one step in every env, and returns those steps' numbers."""
        before = self.run.step
        self._take(self._choose(explore))
        return range(before + 1, self.run.step + 1)

    def _choose(self, explore: Callable[[Observation, int], Any]) -> Any:
        pool, chosen = self.collector.pool, self._chosen
        pool.prepare()
        if chosen["actions"] is None:
            if self.agent.recurrent_size and len(beginning := self.replay.beginning()):
                self.agent.begin_episodes(beginning)
            if self._acts_in_kernels:  # Turning gradients off would take a twentieth of a cheap step.
                actions = explore(pool.observations, self.run.step)
            else:
                with torch.no_grad():
                    actions = explore(pool.observations, self.run.step)
            if isinstance(actions, tuple):
                actions, columns = actions
                chosen["columns"] = {name: as_array(column) for name, column in columns.items()}
            chosen["actions"] = self.collector.checked(actions)
        return chosen["actions"]

    def _take(self, actions: Any) -> None:
        chosen = self._chosen
        transition = self.collector.step(actions, chosen["columns"], self._own_rewards)
        chosen["actions"], chosen["columns"] = None, {}
        if self._callbacks:
            self._tell("on_step", transition)
            for episode in transition.ended:
                self._tell("on_episode", episode)

    def report(self, updates: Iterable[Metrics] | None) -> None:
        """An empty dict is only a sign of life."""
        if isinstance(updates, dict):
            raise Refused("An agent's learn() must yield each update's metrics, and this one returned them.")
        self._is_learning = True
        for metrics in updates or ():
            self.run.log(metrics)
            if metrics:
                self.run.updated()
                if self._callbacks:
                    self._tell("on_update", metrics)
        self._is_learning = False

    def _evaluate_if_due(self) -> None:
        run, every_steps = self.run, self.run.config.eval_every_steps
        if run.probe or not (every_steps and due(run.metrics.unreported(run.step), every_steps)):
            return
        self._set_horizon()
        score = self.evaluator.run(run.step)
        is_best = self.contest.offer(score)
        run.log(score_columns.cells(run.config, score))
        run.link.send(
            messages.Evaluated(
                step=run.step,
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
            self._tell("on_evaluation", evaluation)
        run.metrics.write_row(run.step)

    def _offer_final_policy(self) -> None:
        """It writes no row and tells no callback, since a longer run would not."""
        run = self.run
        every_steps = run.config.eval_every_steps
        if run.probe or not every_steps or run.step < every_steps:
            return
        if not due(range(run.step - self.agent.envs + 1, run.step + 1), every_steps):
            self._set_horizon()
            self.contest.offer_final()
            run.beat()

    def _set_horizon(self) -> None:
        longest = self.run.metrics.longest_episode
        self.evaluator.horizon_steps = scoring.horizon(scoring.TRAINING_HORIZON_STEPS, longest)

    def _tell(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            if getattr(type(callback), hook) is not getattr(callbacks.Callback, hook):
                self.agent.wait_for_update()
            getattr(callback, hook)(*arguments)
