"""What the training loop needs of an agent, and the state that every agent has."""

import importlib
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch

from harness import seeds
from harness.agents.adam import Adam
from harness.agents.features import Features
from harness.config.schema import Config
from harness.envs.spec import Spec
from harness.errors import Refused
from harness.replay.lane import Observation
from harness.replay.store import Store
from harness.trees import State

Metrics = dict[str, float]


class Agent(ABC):
    """Observations come as (envs, frame stack, ...) arrays. A subclass sets `module` and `optimizers`."""

    METRICS: ClassVar[tuple[str, ...]]
    ACTION_KINDS: ClassVar[tuple[str, ...]]

    module: torch.nn.Module
    optimizers: dict[str, Adam]

    def __init__(self, config: Config, spec: Spec) -> None:
        if spec.actions.kind not in self.ACTION_KINDS:
            kinds = " or ".join(kind.replace("_", "-") for kind in self.ACTION_KINDS)
            raise Refused(
                f"agent={config.agent.name} needs {kinds} actions, and {config.env.id} takes "
                f"{spec.actions.space}. Give the env {kinds} actions."
            )
        torch.set_num_threads(config.train.threads)
        torch.manual_seed(seeds.derive(config.seed, seeds.Stream.WEIGHTS))
        self.features = Features(spec, config.env.frame_stack)
        self.rng = seeds.generator(config.seed, seeds.Stream.EXPLORATION)

    @abstractmethod
    def explore(self, observations: Observation, step: int) -> np.ndarray: ...

    @abstractmethod
    def exploit(self, observations: Observation) -> np.ndarray:
        """The greedy actions. It draws no random number and changes no state."""

    @abstractmethod
    def learn(self, store: Store, steps: range) -> list[Metrics]:
        """Does the updates that fall due at these steps, which were just added to the store."""

    @abstractmethod
    def rehearse(self, store: Store) -> None:
        """One update of the real size, however little the store holds, for the planner to measure."""

    def save(self) -> State:
        tensors = {name: tensor.numpy() for name, tensor in self.module.state_dict().items()}
        targets = {name: array for name, array in tensors.items() if name.lstrip("_").startswith("target")}
        return {
            "weights": {name: array for name, array in tensors.items() if name not in targets},
            "targets": targets,
            "optimizers": {name: optimizer.save() for name, optimizer in self.optimizers.items()},
            "exploration": self.rng.bit_generator.state,
        }

    def load(self, state: State) -> None:
        arrays = state["weights"] | state["targets"]
        self.module.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        for name, optimizer in self.optimizers.items():
            optimizer.load(state["optimizers"][name])
        self.rng.bit_generator.state = state["exploration"]


def make(config: Config, spec: Spec) -> Agent:
    """`agent.name` names a module of this package, which has an `AGENT` class."""
    module: Any = importlib.import_module(f"harness.agents.{config.agent.name}")
    return module.AGENT(config, spec)


def due(steps: range, every_steps: int) -> int:
    """How many multiples of `every_steps` are among the steps."""
    return (steps.stop - 1) // every_steps - (steps.start - 1) // every_steps
