"""What DQN, PPO, SAC and TD3 share: an RLlib module and loss, behind the public agent interface."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
import yaml
from gymnasium import spaces

from harness import assets, seeds
from harness.agents.adam import Adam
from harness.agents.attributes import OwnAttributes
from harness.agents.direct.chain import ACTIVATION_NAMES
from harness.agents.learners import Loss
from harness.agents.normalizers import Normalizers
from harness.config import model_keys
from harness.config.agents import CustomConfig
from harness.envs.spec import Actions
from harness.job import devices
from harness.replay.observations import Observation
from harness.rl.agent import Agent, Setup, Weights
from harness.rl.features import Features
from harness.trees import State

NORMALIZER = "normalizer."


class BuiltIn(Agent):
    """A subclass of ours sets `optimizers`, and ends its `__init__` by leaving out all that it has made:
    `state_dict` saves those parts in their stored form. A user's subclass has its own attributes saved too.

    Agents call a module's `_forward_*` methods: the public ones walk every layer to set its mode, each time.
    """

    DEFAULTS: ClassVar[str]  # its file in conf/agent/
    optimizers: dict[str, Adam]

    def __init__(self, setup: Setup, rllib_config: Any) -> None:
        super().__init__(setup)
        config, spec, settings = setup.config, setup.spec, setup.settings
        if isinstance(config.agent, CustomConfig):  # Ours were checked when their config was composed.
            model_keys.check(settings, "agent.settings.")
        if settings.normalize_observations:
            self.features = Features(spec, config.env.frame_stack, True, self.device)
        self.normalizers = Normalizers(settings, self.features, self.envs)
        self.loss = Loss(rllib_config, self.features.space, _action_space(spec.actions), self.device)
        self.module = self.loss.module
        is_users = settings.module or settings.learner
        self._own_attributes = OwnAttributes(self.loss.learner, self.module) if is_users else None
        self.exploration = seeds.generator(config.seed, seeds.Stream.EXPLORATION)
        self.sampling = seeds.generator(config.seed, seeds.Stream.SAMPLING)
        self._has_modes = bool(settings.module)  # Only a user's module can have dropout or batch norm.
        is_default = not (is_users or settings.model)
        is_small = self.features.is_one_vector and self.device.type == "cpu"
        self.can_go_direct = is_default and is_small and settings.activation in ACTIVATION_NAMES
        if not settings.module:
            for part in self.module.modules():
                if isinstance(part, torch.nn.ReLU):
                    part.inplace = True

    @classmethod
    def default_settings(cls) -> dict[str, Any]:
        return _defaults(cls.DEFAULTS)

    def exploit(self, observations: Observation) -> np.ndarray:
        with self.acting():
            return self.greedy(self.features(observations)).numpy(force=True)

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
        own = self._tensors(targets=False) | {NORMALIZER + name: array for name, array in moments.items()}
        return super().weights() | own

    def modules(self) -> list[torch.nn.Module]:
        return [self.module, *super().modules()]

    def start_from(self, weights: Weights) -> None:
        """Older policies lack every layer whose name begins with `target`, and may hold a target network."""
        targets, trained = self.loss.target_names(), self._tensors(targets=False)
        lacking = {
            name: array
            for name, array in trained.items()
            if name not in weights and name.lstrip("_").startswith("target")
        }
        weights = lacking | {name: array for name, array in weights.items() if name not in targets}
        super().start_from(weights)
        self._load_weights(weights)
        if lacking:
            warnings.warn(
                f"This policy was stored without {', '.join(lacking)}, which stay untrained. "
                "Resume its run for some more steps to store them.",
                stacklevel=1,
            )
        if targets:
            self.loss.move_targets()

    def state_dict(self) -> State:
        return {
            "attributes": super().state_dict(),
            "own_attributes": self._own_attributes.save() if self._own_attributes else {},
            "weights": self.weights(),
            "targets": self._tensors(targets=True),
            "optimizers": {name: optimizer.save() for name, optimizer in self.optimizers.items()},
            "normalizers": self.normalizers.save(),
            "exploration": self.exploration.bit_generator.state,
            "sampling": self.sampling.bit_generator.state,
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state.get("attributes", {}))
        if self._own_attributes:
            self._own_attributes.load(state.get("own_attributes", {}))
        self._load_weights(state["weights"] | state["targets"])
        for name, optimizer in self.optimizers.items():
            optimizer.load(state["optimizers"][name])
        self.normalizers.load(state["normalizers"])
        self.exploration.bit_generator.state = state["exploration"]
        self.sampling.bit_generator.state = state["sampling"]

    def _tensors(self, *, targets: bool) -> Weights:
        named, target_names = self.module.state_dict().items(), self.loss.target_names()
        return {name: t.numpy(force=True) for name, t in named if (name in target_names) == targets}

    def _load_weights(self, weights: Weights) -> None:
        self.module.load_state_dict(
            {name: torch.tensor(array) for name, array in weights.items()}, strict=False
        )
        if self.features.moments:
            self.features.moments.load(
                {name: weights[NORMALIZER + name] for name in self.features.moments.save()}
            )


def _defaults(name: str) -> dict[str, Any]:
    own = yaml.safe_load((assets.CONF_DIR / "agent" / f"{name}.yaml").read_bytes())
    shared = [_defaults(each.partition("@")[0]) for each in own.pop("defaults", ()) if each != "_self_"]
    return {key: value for part in (*shared, own) for key, value in part.items()}


def _action_space(actions: Actions) -> spaces.Space[Any]:
    if actions.kind == "continuous":
        return spaces.Box(-1, 1, actions.shape, np.float32)
    is_single = actions.kind == "discrete"
    return spaces.Discrete(actions.choices[0]) if is_single else spaces.MultiDiscrete(list(actions.choices))
