"""What an agent asks of its updates, and what the updates in torch share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
import torch

from harness.agents.adam import Adam
from harness.agents.changes import Changes
from harness.agents.learners import Loss
from harness.agents.updates.traces import ACTING, LEARNING, Traces
from harness.replay.observations import Observation
from harness.rl.agent import Metrics
from harness.rl.features import Features, Inputs
from harness.util.trees import State

T = TypeVar("T")
Result = tuple[Metrics, np.ndarray]  # with each row's TD error, where there is one


class AgentParts(Protocol):
    """What updates use of their agent."""

    METRICS: ClassVar[Any]  # a tuple of names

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
    update_traces: Traces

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


@dataclass(frozen=True)
class Learning:
    """All of an agent that an update in torch may read, and so all that the compiler has to watch."""

    module: Any
    loss: Loss
    optimizers: dict[str, Adam]
    settings: Any
    own_metrics: tuple[str, ...]

    def conclude(self, metrics: Metrics) -> tuple[Metrics, torch.Tensor | None]:
        """Ends an update. Returns its metrics with a user's own, and any TD errors for the priorities."""
        is_prioritized = getattr(self.settings, "prioritized", False)
        td_errors = self.loss.logged["td_error"] if is_prioritized else None
        self.loss.forget()
        return metrics | self.loss.users_numbers(self.own_metrics), td_errors


class TorchUpdates(Updates):
    """Updates through RLlib's module and loss, which are compiled if they can be. A subclass has `fit`.

    The agent's parts are read at each call, since the user's code may replace them at any time.
    """

    IS_COMPILED = False

    def __init__(self, agent: AgentParts) -> None:
        self.agent = agent

    def describe(self) -> str:
        return self.agent.update_traces.describe()

    def outputs(self, inputs: Inputs, *, exploring: bool) -> np.ndarray:
        return act(self.agent, self.actor_outputs, inputs).numpy(force=True)

    @staticmethod
    def actor_outputs(module: Any, inputs: Inputs) -> torch.Tensor:
        """Returns the inputs of the action distribution."""
        return module._forward_inference({"obs": inputs})["action_dist_inputs"].clone()

    def follow(self, changes: Changes) -> None:
        """Does nothing, since torch runs the layers as they are, and the compiler watches them."""

    def learn(self, update: Callable[..., Any], *arguments: Any) -> Result:
        """Calls a function of `Learning` and these arguments, which ends with `conclude`."""
        agent = self.agent
        parts = Learning(agent.module, agent.loss, agent.optimizers, agent.settings, agent.METRICS)
        metrics, td_errors = agent.update_traces.call(LEARNING, "the update", update, parts, *arguments)
        for optimizer in agent.optimizers.values():
            optimizer.catch_up()
        return metrics, np.empty(0) if td_errors is None else td_errors.numpy(force=True)


@contextmanager
def acting(module: Any, settings: Any) -> Iterator[None]:
    """Turns gradients off, and puts a user's module into `eval()` mode."""
    has_modes = bool(settings.module)  # Only a user's module can have dropout or batch norm.
    if has_modes:
        module.eval()
    with torch.no_grad():
        yield
    if has_modes:
        module.train()


def act(agent: AgentParts, function: Callable[..., T], *arguments: Any, purpose: str = ACTING) -> T:
    """Calls a function of the agent's module and these arguments, as it is called to act."""
    name = function.__name__
    return agent.update_traces.call(purpose, name, _act, function, agent.module, agent.settings, *arguments)


def _act(function: Callable[..., T], module: Any, settings: Any, *arguments: Any) -> T:
    with acting(module, settings):
        return function(module, *arguments)
