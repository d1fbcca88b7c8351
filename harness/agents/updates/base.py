"""What an agent asks of its updates, and what the updates in torch share."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import numpy as np
import torch

from harness.agents.adam import Adam
from harness.agents.changes import Changes
from harness.agents.learners import Loss
from harness.replay.observations import Observation
from harness.rl.agent import Metrics
from harness.rl.features import Features, Inputs
from harness.util.trees import State

Result = tuple[Metrics, np.ndarray]  # with each row's TD error, where there is one


class AgentParts(Protocol):
    """What updates use of their agent."""

    METRICS: ClassVar[tuple[str, ...]]

    settings: Any
    actions: Any
    envs: int
    device: torch.device
    recurrent_size: int
    features: Features
    module: Any
    loss: Loss
    optimizers: dict[str, Adam]
    has_masks: bool
    lags: bool
    threads: int

    def acting(self) -> AbstractContextManager[None]: ...

    def inputs(self, observations: Observation) -> Inputs: ...

    def tensors(self, columns: dict[str, np.ndarray]) -> dict[str, Any]: ...


class Updates(ABC):
    """Runs an agent's networks forwards to act, and takes its gradient steps."""

    IS_COMPILED: ClassVar[bool]

    @abstractmethod
    def describe(self) -> str:
        """Returns how the updates are done and why, for the plan."""

    @abstractmethod
    def fit(self, batch: dict[str, Any], lr: float, *more: Any, **named: Any) -> Any:
        """Takes one gradient step on a batch in RLlib's form. An agent may pass more scheduled values."""

    @abstractmethod
    def outputs(self, inputs: Inputs, *, exploring: bool) -> np.ndarray:
        """Returns the actor's outputs, from which the agent chooses. They hold until the next call."""

    @abstractmethod
    def follow(self, changes: Changes) -> None:
        """Takes in what the user's code has done to the layers, or refuses it."""

    # Only an agent that lags calls the rest, and only compiled updates can lag.

    def wait(self) -> None:
        """Returns once no update is running behind."""
        raise NotImplementedError

    def publish(self) -> None:
        """Waits, and then copies the weights to those that play the envs."""
        raise NotImplementedError

    def save(self) -> State:
        """Returns the weights that play the envs, and the result that `fit` has yet to return."""
        raise NotImplementedError

    def load(self, state: State) -> None:
        raise NotImplementedError


class TorchUpdates(Updates):
    """Updates through RLlib's module and loss. A subclass has `fit`.

    The agent's parts are read at each call, since the user's code may replace them at any time.
    """

    IS_COMPILED = False

    def __init__(self, agent: AgentParts, why_not_compiled: str) -> None:
        self.agent = agent
        self._why_not_compiled = why_not_compiled

    def describe(self) -> str:
        return f"RLlib's module and loss in torch, since {self._why_not_compiled}"

    def outputs(self, inputs: Inputs, *, exploring: bool) -> np.ndarray:
        """Returns the inputs of the action distribution. An agent with none acts through its `greedy`."""
        with self.agent.acting():
            outputs = self.agent.module._forward_inference({"obs": inputs})
        return outputs["action_dist_inputs"].numpy(force=True).copy()

    def follow(self, changes: Changes) -> None:
        """Does nothing, since torch runs the layers as they are."""

    def td_errors(self) -> np.ndarray:
        """Returns each row's TD error in the last loss, if the replay is prioritized."""
        if not self.agent.settings.prioritized:
            return np.empty(0)
        return self.agent.loss.logged["td_error"].numpy(force=True)
