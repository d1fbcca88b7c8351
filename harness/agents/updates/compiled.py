"""What all compiled updates share: their programs for each batch size, and an update that runs behind."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from harness.agents.adam import require_finite
from harness.agents.changes import Changes
from harness.agents.updates.actor import Actor
from harness.agents.updates.base import AgentParts, Result, Updates
from harness.agents.updates.graph import Graph, Numbers, ObservationNodes, own_numbers
from harness.agents.updates.optimizer_step import OptimizerStep
from harness.kernels import library, threads
from harness.kernels.program import Memory
from harness.rl.features import Features, Inputs
from harness.util.trees import State

KEPT_PROGRAMS = 16
NO_ERRORS = np.empty(0, np.float32)

# Returns the program for a number of rows and a variant, and builds it at the first such call.
Programs = Callable[..., Graph]


class CompiledUpdates(Updates):
    """Updates in the harness's kernels. A subclass has `fit`, and builds the programs.

    If the agent lags, an update goes on in another thread after `fit` has returned. The envs are then played
    by a copy of the weights, which changes only in `publish`, so timing never moves a result.
    """

    IS_COMPILED = True

    def __init__(self, agent: AgentParts) -> None:
        self.module = agent.module
        self.settings = agent.settings
        self.actions = agent.actions
        self.lags = agent.lags
        self.has_masks = agent.has_masks
        self.optimizer_steps = {name: OptimizerStep(each) for name, each in agent.optimizers.items()}
        self._shapes = agent.features.shapes
        self._pool = threads.pool(agent.threads if agent.lags else agent.threads - 1)
        self._running: Graph | None = None
        self._result = _no_result()
        self._noises: dict[object, tuple[torch.Tensor, np.ndarray]] = {}

        self._copies: dict[torch.Tensor, np.ndarray] = {}  # of the actor's parameters, to play the envs
        if agent.lags:
            for network in self.actor():
                self._copies |= {each: own_numbers(each).copy() for each in network.parameters()}
        self._originals = [own_numbers(each) for each in self._copies]

        self._learning_memory = Memory()
        self._acting_programs = _programs(self._build_acting, Memory(), own_numbers)
        self._playing_programs = _programs(self._build_acting, Memory(), self._copies.__getitem__)
        self._update_programs = self.learning_programs(self.build_update)

    @abstractmethod
    def actor(self) -> Iterable[torch.nn.Module]:
        """Returns the networks that choose actions."""

    @abstractmethod
    def build_outputs(self, graph: Graph, observation: ObservationNodes) -> np.ndarray:
        """Adds the actor's forward pass to the graph, and returns where its outputs will be."""

    @abstractmethod
    def build_update(self, graph: Graph, *variant: Any) -> None:
        """Adds one whole update to the graph. `variant` is what `fit` gave to `update`."""

    def describe(self) -> str:
        return f"compiled for {library.instructions()}, since the networks and the loss are the default ones"

    def outputs(self, inputs: Inputs, *, exploring: bool) -> np.ndarray:
        if exploring and self.lags:
            programs = self._playing_programs
        else:
            programs = self._acting_programs
            if self._running:
                self.wait()
        if type(inputs) is np.ndarray:
            # One vector is the program's only input. Writing it in place saves calls at every step.
            graph = programs(len(inputs))
            graph.inputs[0][2][...] = inputs
            self._pool.run(graph)
        else:
            graph = programs(_rows(inputs))
            graph.feed({"obs": inputs})
            self._pool.run(graph)
            graph.unbind()
        return graph.outputs["outputs"]

    def make_actor(self, features: Features, envs: int) -> Actor:
        """Returns a quicker way to the `outputs` for these envs, if the agent does not lag."""
        return Actor(features, envs, self.build_outputs, self._pool)

    def follow(self, changes: Changes) -> None:
        changes.require_same_layers()
        if changes.has_frozen_or_thawed():
            self.wait()
            self._update_programs = self.learning_programs(self.build_update)

    def wait(self) -> None:
        graph = self._running
        if graph:
            self._pool.finish()
            self._running = None
            self._result = self._result_of(graph)

    def publish(self) -> None:
        self.wait()
        for copy, original in zip(self._copies.values(), self._originals, strict=True):
            copy[:] = original

    def save(self) -> State:
        self.wait()
        return {"played": list(self._copies.values()), "result": self._result}

    def load(self, state: State) -> None:
        self.wait()
        for copy, saved in zip(self._copies.values(), state["played"], strict=True):
            copy[:] = saved
        self._result = state["result"]

    def noise(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Returns what `torch.randn` would. It holds until the next call for this name."""
        key = name, shape
        if key not in self._noises:
            tensor = torch.empty(shape)
            self._noises[key] = tensor, tensor.numpy()
        tensor, array = self._noises[key]
        tensor.normal_()
        return array

    def observation(self, graph: Graph, name: str) -> ObservationNodes:
        """Adds the batch's observation of this name to the graph's inputs."""
        return graph.observation(name, self._shapes)

    def learning_programs(self, build: Callable[..., None]) -> Programs:
        """Returns programs that share their memory with the update's, so run one only after `wait`."""
        return _programs(build, self._learning_memory, own_numbers)

    def run(self, programs: Programs, batch: dict[str, Any]) -> dict[str, np.ndarray]:
        """Runs one of the `learning_programs` on a batch, and returns copies of its outputs."""
        self.wait()
        graph = programs(_rows(batch["obs"]))
        graph.feed(batch)
        self._pool.run(graph)
        graph.unbind()
        return {name: output.copy() for name, output in graph.outputs.items()}

    def update(self, batch: dict[str, Any], lr: float, optimizers: Iterable[str], *variant: Any) -> Result:
        """Runs one update, in which the named optimizers step.

        If the agent lags, this only begins the update, and returns the result of the one before.
        """
        self.wait()
        graph = self._update_programs(_rows(batch["obs"]), *variant)
        graph.feed(batch)
        for name in optimizers:
            self.optimizer_steps[name].prepare(lr)
        if not self.lags:
            self._pool.run(graph)
            return self._result_of(graph)
        self._pool.begin(graph)
        self._running = graph
        result = self._result
        self._result = _no_result()
        return result

    def transitions(self, graph: Graph) -> tuple[Any, ...]:
        """Returns the fields of a `struct batch`, with which the arguments of each value loss begin."""
        td_errors = graph.empty(graph.rows)
        graph.outputs["td_errors"] = td_errors
        return (
            graph.rows,
            graph.input("rewards"),
            graph.input("weights"),
            graph.input("n_step", dtype=np.int64),
            graph.input("terminateds", dtype=bool),
            float(self.settings.gamma),
            td_errors,
        )

    def _result_of(self, graph: Graph) -> Result:
        """Reads the result of an update that has ended."""
        graph.unbind()
        for step in self.optimizer_steps.values():
            require_finite(step.norm.item())
        metrics = {name: output.item() for name, output in graph.outputs.items() if name != "td_errors"}
        return metrics, graph.outputs.get("td_errors", NO_ERRORS).copy()

    def _build_acting(self, graph: Graph) -> None:
        graph.outputs["outputs"] = self.build_outputs(graph, self.observation(graph, "obs"))


def _programs(build: Callable[..., None], memory: Memory, weights: Numbers) -> Programs:
    @lru_cache(KEPT_PROGRAMS)
    def program(rows: int, *variant: Any) -> Graph:
        graph = Graph(rows, memory, weights)
        build(graph, *variant)
        return graph

    return program


def _no_result() -> Result:
    return {}, np.empty(0, np.float32)


def _rows(inputs: Inputs) -> int:
    if isinstance(inputs, dict):
        inputs = next(iter(inputs.values()))
    return inputs.shape[0]
