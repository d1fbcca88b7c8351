"""What the four compiled agents share: their programs for each batch size, and an update that runs behind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from harness.agents.adam import require_finite
from harness.agents.updates.descent import Descent
from harness.agents.updates.graph import Graph, Numbers, Seen, own_numbers
from harness.kernels import threads
from harness.kernels.program import Memory
from harness.rl.agent import Metrics
from harness.rl.features import Inputs
from harness.util.trees import State

if TYPE_CHECKING:
    from harness.agents.base import BuiltIn

KEPT_PROGRAMS = 16

Result = tuple[Metrics, np.ndarray]  # with each row's TD error, where there is one


class Compiled(ABC):
    """If the agent lags, an update goes on in another thread after `fit` has returned. The envs are then
    played by a copy of the weights, which changes only in `publish`, so timing never moves a result."""

    def __init__(self, agent: "BuiltIn") -> None:
        self.module, self.settings, self.actions = agent.module, agent.settings, agent.actions
        self.descents = {name: Descent(optimizer) for name, optimizer in agent.optimizers.items()}
        self._shapes, self.lags, self.has_masks = agent.features.shapes, agent.lags, agent.has_masks
        self._pool = threads.pool(agent.threads - 1 + agent.lags)
        self._running: Graph | None = None
        self._result = _nothing()
        played = [each for network in self.actor() for each in network.parameters()] if agent.lags else []
        self._copies: dict[torch.Tensor, np.ndarray] = {each: own_numbers(each).copy() for each in played}
        self._originals = list(map(own_numbers, played))
        self._learning_memory = Memory()
        self._acting = self._programs(self._build_acting, Memory(), own_numbers)
        self._playing = self._programs(self._build_acting, Memory(), self._copies.__getitem__)
        self._updates = self.learning_programs(self.build_update)

    @abstractmethod
    def actor(self) -> Iterable[torch.nn.Module]:
        """The networks that choose actions."""

    @abstractmethod
    def build_outputs(self, graph: Graph, seen: Seen) -> np.ndarray:
        """The actor's, from which the agent chooses."""

    @abstractmethod
    def build_update(self, graph: Graph, *variant: Any) -> None: ...

    def outputs(self, inputs: Inputs, *, exploring: bool) -> np.ndarray:
        """They hold until the next call."""
        if not (is_copy := exploring and self.lags) and self._running:
            self.wait()
        programs = self._playing if is_copy else self._acting
        if type(inputs) is np.ndarray:  # One vector, which is all that the program is fed.
            (graph := programs(len(inputs))).inputs[0][2][...] = inputs
            self._pool.run(graph)
        else:
            (graph := programs(_rows(inputs))).feed({"obs": inputs})
            self._pool.run(graph)
            graph.unbind()
        return graph.outputs["outputs"]

    def forget_updates(self) -> None:
        """Once other parameters are frozen."""
        self.wait()
        self._updates = self.learning_programs(self.build_update)

    def publish(self) -> None:
        self.wait()
        for copy, original in zip(self._copies.values(), self._originals, strict=True):
            copy[:] = original

    def wait(self) -> None:
        if graph := self._running:
            self._pool.finish()
            self._running = None
            self._collect(graph)

    def save(self) -> State:
        self.wait()
        return {"played": list(self._copies.values()), "result": self._result}

    def load(self, state: State) -> None:
        self.wait()
        for copy, saved in zip(self._copies.values(), state["played"], strict=True):
            copy[:] = saved
        self._result = state["result"]

    def seen(self, graph: Graph, name: str) -> Seen:
        return graph.seen(name, self._shapes)

    def learning_programs(self, build: Callable[..., None]) -> Callable[..., Graph]:
        """They share their memory, so run one only after `wait`."""
        return self._programs(build, self._learning_memory, own_numbers)

    def run(self, programs: Callable[..., Graph], batch: dict[str, Any]) -> dict[str, np.ndarray]:
        self.wait()
        (graph := programs(_rows(batch["obs"]))).feed(batch)
        self._pool.run(graph)
        graph.unbind()
        return {name: output.copy() for name, output in graph.outputs.items()}

    def update(self, batch: dict[str, Any], lr: float, stepping: Iterable[str], *variant: Any) -> Result:
        """`stepping` names the optimizers. If the agent lags, this returns the update before."""
        self.wait()
        (graph := self._updates(_rows(batch["obs"]), *variant)).feed(batch)
        for name in stepping:
            self.descents[name].prepare(lr)
        if self.lags:
            self._pool.begin(graph)
            self._running = graph
        else:
            self._pool.run(graph)
            self._collect(graph)
        result, self._result = self._result, _nothing()
        return result

    def transitions(self, graph: Graph) -> tuple[Any, ...]:
        """The start of a value loss's arguments: its `struct batch`."""
        graph.outputs["errors"] = errors = graph.empty(graph.rows)
        numbers = graph.given("rewards"), graph.given("weights"), graph.given("n_step", dtype=np.int64)
        return (
            graph.rows,
            *numbers,
            graph.given("terminateds", dtype=bool),
            float(self.settings.gamma),
            errors,
        )

    def _collect(self, graph: Graph) -> None:
        graph.unbind()
        for descent in self.descents.values():
            require_finite(descent.norm.item())
        metrics = {name: output.item() for name, output in graph.outputs.items() if name != "errors"}
        self._result = metrics, np.array(graph.outputs.get("errors", ()), np.float32)

    def _build_acting(self, graph: Graph) -> None:
        graph.outputs["outputs"] = self.build_outputs(graph, self.seen(graph, "obs"))

    @staticmethod
    def _programs(build: Callable[..., None], memory: Memory, weights: Numbers) -> Callable[..., Graph]:
        @lru_cache(KEPT_PROGRAMS)
        def program(rows: int, *variant: Any) -> Graph:
            build(graph := Graph(rows, memory, weights), *variant)
            return graph

        return program


def _nothing() -> Result:
    return {}, np.empty(0, np.float32)


def _rows(inputs: Inputs) -> int:
    return (next(iter(inputs.values())) if isinstance(inputs, dict) else inputs).shape[0]
