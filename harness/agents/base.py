"""What the training loop needs of an agent, and the state that every agent has."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces

from harness import seeds
from harness.agents import devices
from harness.agents.adam import Adam
from harness.agents.direct.chain import ACTIVATION_NAMES
from harness.agents.features import Features, Inputs
from harness.agents.learners import Loss
from harness.agents.normalizers import Normalizers
from harness.config.agents import OwnAgentConfig
from harness.config.schema import Config
from harness.envs.spec import Actions, Spec
from harness.errors import Refused
from harness.replay.lane import Observation
from harness.replay.store import Store
from harness.trees import State

Metrics = dict[str, float]
Weights = dict[str, np.ndarray]

AGENTS_FOR = {"discrete": "dqn or ppo", "multi_discrete": "ppo", "continuous": "ppo, sac or td3"}
NORMALIZER = "normalizer."


class Agent(ABC):
    """Observations come as (envs, frame stack, ...) arrays. A subclass sets `optimizers`.

    Agents call a module's `_forward_*` methods: the public ones walk every layer to set its mode, each time.
    """

    METRICS: ClassVar[tuple[str, ...]]
    ACTION_KINDS: ClassVar[tuple[str, ...]]
    NEEDS_BOUNDS: ClassVar[bool] = False

    optimizers: dict[str, Adam]
    heap_bytes_per_transition: int

    def __init__(self, config: Config, spec: Spec, rllib_config: Any) -> None:
        assert isinstance(config.agent, OwnAgentConfig)
        self._check_actions(config, spec.actions)
        torch.set_num_threads(config.train.threads)
        torch.manual_seed(seeds.derive(config.seed, seeds.Stream.WEIGHTS))
        self.actions, self.envs = spec.actions, config.train.total_envs
        self.device = devices.prepare(config.budget.gpus)
        self.features = Features(
            spec, config.env.frame_stack, config.agent.normalize_observations, self.device
        )
        self.normalizers = Normalizers(config.agent, self.features, self.envs)
        self.loss = Loss(rllib_config, self.features.space, _action_space(spec.actions), self.device)
        self.module = self.loss.module
        self.exploration = seeds.generator(config.seed, seeds.Stream.EXPLORATION)
        self.sampling = seeds.generator(config.seed, seeds.Stream.SAMPLING)
        self._has_modes = bool(config.agent.module)  # Only a user's module can have dropout or batch norm.
        is_default = not (config.agent.module or config.agent.learner or config.agent.model)
        is_small = self.features.is_one_vector and self.device.type == "cpu"
        self.can_go_direct = is_default and is_small and config.agent.activation in ACTIVATION_NAMES
        if not config.agent.module:
            for part in self.module.modules():
                if isinstance(part, torch.nn.ReLU):
                    part.inplace = True

    @abstractmethod
    def explore(self, observations: Observation, step: int) -> np.ndarray: ...

    @abstractmethod
    def greedy(self, inputs: Inputs) -> torch.Tensor:
        """The best actions, in torch alone, so that it can be exported. It draws no random number."""

    def exploit(self, observations: Observation) -> np.ndarray:
        with self.acting():
            return self.greedy(self.features(observations)).numpy(force=True)

    @abstractmethod
    def learn(self, store: Store, steps: range) -> Iterator[Metrics]:
        """Does the updates that fall due at these steps, which were just added to the store."""

    @abstractmethod
    def rehearse(self, store: Store) -> Iterator[Metrics]:
        """An update or a few of the real size, however little the store holds, for the planner to measure."""

    @contextmanager
    def acting(self) -> Iterator[None]:
        if self._has_modes:
            self.module.eval()
        with torch.no_grad():
            yield
        if self._has_modes:
            self.module.train()

    def seed_torch(self) -> None:
        """Before each update, so that torch's own stream holds no state for a checkpoint to miss."""
        devices.seed(self.device, int(self.sampling.integers(2**63)))

    def tensors(self, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        found = {name: torch.from_numpy(column) for name, column in columns.items()}
        return found if self.device.type == "cpu" else {name: t.to(self.device) for name, t in found.items()}

    def weights(self) -> Weights:
        """All that a policy needs, and the critics: no target, no optimizer."""
        moments = self.features.moments.save() if self.features.moments else {}
        return self._tensors(targets=False) | {NORMALIZER + name: array for name, array in moments.items()}

    def start_from(self, weights: Weights) -> None:
        shapes = [{name: array.shape for name, array in each.items()} for each in (weights, self.weights())]
        for name in sorted(shapes[0] | shapes[1]):
            if (theirs := shapes[0].get(name, "absent")) != (ours := shapes[1].get(name, "absent")):
                raise Refused(
                    f"The weights of train.init_from do not fit: {name} is {theirs} there and {ours} here. "
                    "Use the same agent, network sizes, normalization, frame stack and spaces."
                )
        self._load_weights(weights)
        if self._tensors(targets=True):
            self.loss.move_targets()

    def save(self) -> State:
        return {
            "weights": self.weights(),
            "targets": self._tensors(targets=True),
            "optimizers": {name: optimizer.save() for name, optimizer in self.optimizers.items()},
            "normalizers": self.normalizers.save(),
            "exploration": self.exploration.bit_generator.state,
            "sampling": self.sampling.bit_generator.state,
        }

    def load(self, state: State) -> None:
        self._load_weights(state["weights"] | state["targets"])
        for name, optimizer in self.optimizers.items():
            optimizer.load(state["optimizers"][name])
        self.normalizers.load(state["normalizers"])
        self.exploration.bit_generator.state = state["exploration"]
        self.sampling.bit_generator.state = state["sampling"]

    def _tensors(self, *, targets: bool) -> Weights:
        named = self.module.state_dict().items()
        return {
            name: t.numpy(force=True) for name, t in named if name.lstrip("_").startswith("target") == targets
        }

    def _load_weights(self, weights: Weights) -> None:
        self.module.load_state_dict(
            {name: torch.tensor(array) for name, array in weights.items()}, strict=False
        )
        if self.features.moments:
            self.features.moments.load(
                {name: weights[NORMALIZER + name] for name in self.features.moments.save()}
            )

    def _check_actions(self, config: Config, actions: Actions) -> None:
        has = f"{config.env.id} takes {actions.space}"
        if actions.kind not in self.ACTION_KINDS:
            remedy = f"Use agent={AGENTS_FOR[actions.kind]}"
            if "continuous" in config.env.kwargs and actions.kind == "discrete":
                remedy += ", or set env.kwargs.continuous=true"
            raise Refused(
                f"agent={config.agent.name} needs {self.ACTION_KINDS[0]} actions, and {has}. {remedy}."
            )
        if self.NEEDS_BOUNDS and not actions.bounded:
            raise Refused(
                f"agent={config.agent.name} needs bounded actions, and {has}. Bound them, or use agent=ppo."
            )


def make(config: Config, spec: Spec) -> Agent:
    """`agent.name` names a module of this package, which has an `AGENT` class."""
    return importlib.import_module(f"harness.agents.{config.agent.name}").AGENT(config, spec)


def _action_space(actions: Actions) -> spaces.Space[Any]:
    if actions.kind == "continuous":
        return spaces.Box(-1, 1, actions.shape, np.float32)
    is_single = actions.kind == "discrete"
    return spaces.Discrete(actions.choices[0]) if is_single else spaces.MultiDiscrete(list(actions.choices))
