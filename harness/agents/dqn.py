"""DQN: double, dueling, n-step and prioritized, on RLlib's module and loss."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog

from harness import seeds
from harness.agents.adam import Adam
from harness.agents.base import Agent, Metrics, due
from harness.agents.encoders import AnyObservation
from harness.agents.learners import Loss, with_networks
from harness.config.schema import Config, DqnConfig
from harness.envs.spec import Spec
from harness.replay.lane import Observation
from harness.replay.samplers import Prioritized, Uniform
from harness.replay.store import Store
from harness.trees import State


class Catalog(AnyObservation, DQNCatalog):
    pass


def rllib_config(settings: DqnConfig) -> Any:
    config = DQNConfig().training(
        lr=settings.lr,
        gamma=settings.gamma,
        grad_clip=settings.grad_clip,
        double_q=settings.double,
        dueling=settings.dueling,
    )
    return with_networks(config, Catalog, settings)


class Dqn(Agent):
    METRICS = ("loss", "q_mean", "q_max", "td_error", "grad_norm", "epsilon")
    ACTION_KINDS = ("discrete",)

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__(config, spec)
        self._settings = settings = config.agent
        self._choices, self._envs = spec.actions.choices[0], config.train.total_envs
        self._loss = Loss(rllib_config(settings), self.features.space, spaces.Discrete(self._choices))
        self.module = self._rl_module = self._loss.module
        self.optimizers = {"q": Adam(self.module.parameters(), settings.grad_clip)}
        rng = seeds.generator(config.seed, seeds.Stream.SAMPLING)
        self._sampler = Uniform(rng)
        if settings.prioritized:
            self._sampler = Prioritized(rng, config.capacity, settings.priority_alpha, settings.priority_beta)

    def explore(self, observations: Observation, step: int) -> np.ndarray:
        random_actions = self.rng.integers(self._choices, size=self._envs)
        at_random = self.rng.random(self._envs) < self._epsilon(step)
        if at_random.all():
            return random_actions
        return np.where(at_random, random_actions, self.exploit(observations))

    def exploit(self, observations: Observation) -> np.ndarray:
        with torch.inference_mode():
            return self._q_values(self.features(observations)).numpy().argmax(axis=1)

    def learn(self, store: Store, steps: range) -> list[Metrics]:
        if steps[-1] < self._settings.learning_starts:
            return []
        updates = [self._update(store) for _ in range(due(steps, self._settings.update_every_steps))]
        if due(steps, self._settings.target_every_steps):
            self._loss.move_targets()
        return [metrics | {"epsilon": self._epsilon(steps[-1])} for metrics in updates]

    def rehearse(self, store: Store) -> None:
        self._update(store)

    def fit(self, batch: dict[str, Any]) -> Metrics:
        """One gradient step on a batch in RLlib's form."""
        with torch.no_grad():
            outputs = {
                "qf_target_next_preds": self._rl_module.forward_target({"obs": batch["new_obs"]})["qf_preds"]
            }
            if self._settings.double:
                outputs["qf_next_preds"] = self._q_values(batch["new_obs"])
        loss = self._loss(batch, outputs | {"qf_preds": self._q_values(batch["obs"])})
        return {
            "grad_norm": self.optimizers["q"].minimize(loss, self._settings.lr),
            "loss": loss.item(),
            "q_mean": self._loss.number("qf_mean"),
            "q_max": self._loss.number("qf_max"),
            "td_error": self._loss.number("td_error_mean"),
        }

    def save(self) -> State:
        return super().save() | {"sampler": self._sampler.save()}

    def load(self, state: State) -> None:
        super().load(state)
        self._sampler.load(state["sampler"])

    def _update(self, store: Store) -> Metrics:
        numbers, weights = self._sampler.draw(store.window, self._settings.batch_size)
        batch = store.read(numbers, self._settings.n_step, self._settings.gamma)
        metrics = self.fit(
            {
                "obs": self.features(batch.observations),
                "new_obs": self.features(batch.next_observations),
                "actions": torch.from_numpy(batch.actions),
                "rewards": torch.from_numpy(batch.returns),
                "terminateds": torch.from_numpy(batch.terminated),
                "n_step": torch.from_numpy(batch.n_steps),
                "weights": torch.from_numpy(weights),
            }
        )
        self._sampler.update(numbers, self._loss.logged["td_error"].detach().numpy())
        return metrics

    def _q_values(self, inputs: Any) -> torch.Tensor:
        return self._rl_module.compute_q_values({"obs": inputs})["qf_preds"]

    def _epsilon(self, step: int) -> float:
        settings = self._settings
        if step < settings.learning_starts:
            return 1.0
        share = min(1.0, step / settings.epsilon_steps)
        return settings.epsilon_start + share * (settings.epsilon_end - settings.epsilon_start)


AGENT = Dqn
