"""What DQN, PPO, SAC and TD3 share: an RLlib module and loss, behind the public agent interface."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from inspect import isfunction, ismethod
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.rl_module.rl_module import RLModuleConfig

from harness.agents.adam import Adam
from harness.agents.changes import Changes
from harness.agents.initial_weights import make_orthogonal
from harness.agents.learners import Loss
from harness.agents.noise import Noise
from harness.agents.normalizers import Normalizers
from harness.agents.updates.base import Compiled
from harness.config import defaults, effects, model_keys
from harness.config.agents import CustomConfig, OffPolicyConfig
from harness.envs.spec import mask_of
from harness.errors import Refused
from harness.job import devices, leave_out
from harness.job.state import modules
from harness.kernels import library
from harness.replay.observations import Observation
from harness.rl.agent import Agent, Setup, Weights, as_tensor
from harness.rl.features import VECTOR, Features, Inputs
from harness.storage.checkpoints import without_plain_state
from harness.util import seeds
from harness.util.trees import State
from harness.util.units import show_bytes
from harness.worker import provenance

NORMALIZER = "normalizer."
# The parts of an RLlib Learner that training does not change, or that our loop does not use.
LEARNERS_SETUP = ("config", "metrics", "_module", "_module_spec", "_module_obj", "_learner_connector")
BYTES_PER_WEIGHT = 16  # itself, its gradient and Adam's two moments


class BuiltIn(Agent):
    """A subclass of ours sets `optimizers`, and ends its `__init__` with `made`.

    Agents call a module's `_forward_*` methods: the public ones walk every layer to set its mode, each time.
    """

    DEFAULTS: ClassVar[str]  # its file in conf/agent/
    optimizers: dict[str, Adam]

    def __init__(self, setup: Setup, rllib_config: Any) -> None:
        super().__init__(setup)
        config, spec, settings = setup.config, setup.spec, setup.settings
        if isinstance(config.agent, CustomConfig):  # Ours were checked when their config was composed.
            model_keys.check(settings, "agent.settings.")
            effects.check(settings, config, "agent.settings.")
        if settings.normalize_observations:
            self.features = Features(spec, config.env.frame_stack, True, self.device)
        _require_room(setup, self.features)
        self.normalizers = Normalizers(settings, self.features, self.envs)
        self.loss = Loss(rllib_config, self.features.space, self.action_space(), self.device)
        self.module = self.loss.module
        self.has_masks = bool(config.env.action_mask)
        self._shape_networks(config.seed)
        has_own_callback = any(not str(each["_target_"]).startswith("harness.") for each in config.callbacks)
        is_subclass = type(self).__module__.partition(".")[0] != "harness"
        self._meets_users_code = bool(settings.module or settings.learner or has_own_callback or is_subclass)
        leave_out(self.loss.learner, *LEARNERS_SETUP)
        if isinstance(self.module.config, RLModuleConfig):
            leave_out(self.module, "config")
        self.exploration = seeds.generator(config.seed, seeds.Stream.EXPLORATION)
        self.noise = Noise(self.exploration, settings.noise_correlation)
        self.sampling = seeds.generator(config.seed, seeds.Stream.SAMPLING)
        self._has_modes = bool(settings.module)  # Only a user's module can have dropout or batch norm.
        self.threads = config.train.threads
        # An update goes on while the envs step. A subclass's code could not be kept apart from it.
        self.lags = config.train.overlap and config.is_compiled
        self._needs_no_tensors = config.is_compiled  # A subclass's `fit` is promised them.
        self._is_subclass = isinstance(config.agent, CustomConfig)
        self._may_change = self._is_subclass or bool(config.callbacks)
        if not settings.module:
            for part in self.module.modules():
                if isinstance(part, torch.nn.ReLU):
                    part.inplace = True

    @classmethod
    def default_settings(cls) -> dict[str, Any]:
        return defaults.of_agent(cls.DEFAULTS)

    def action_space(self) -> spaces.Space[Any]:
        """The one that RLlib's module is made for."""
        actions = self.actions
        if actions.kind == "discrete":
            return spaces.Discrete(actions.choices[0])
        numbers = [spaces.Box(-1, 1, (actions.numbers,), np.float32)] if actions.numbers else []
        choices = [spaces.MultiDiscrete(list(actions.choices))] if actions.choices else []
        return spaces.Tuple([*choices, *numbers]) if choices and numbers else [*choices, *numbers][0]

    def made(self) -> None:
        """Leaves out all that is made so far, which `state_dict` saves in its stored form. A user's subclass
        has its own attributes saved too."""
        self._as_made = self._parts()
        self.leave_out(*vars(self), "compiled", "_changes")

    @abstractmethod
    def compile(self) -> Compiled: ...

    @abstractmethod
    def best_actions(self, outputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """As `greedy`, from the compiled actor's outputs."""

    @cached_property
    def compiled(self) -> Any:
        """First asked for once a subclass has had its say."""
        if self._may_change:
            self._changes.move_back()
        if not (reason := self._why_not_compiled()):
            provenance.ARITHMETIC_CHANGES.add("compiled updates")
            return self.compile()
        if self.settings.compiled is True:
            raise Refused(f"The updates cannot be compiled, since {reason}. Set agent.compiled=auto.")
        return None

    def describe_updates(self) -> str:
        if self.compiled:
            return (
                f"compiled for {library.instructions()}, since the networks and the loss are the default ones"
            )
        return f"RLlib's module and loss in torch, since {self._why_not_compiled()}"

    def wait_for_update(self) -> None:
        if self.lags:
            self.compiled.wait()

    def exploit(self, observations: Observation) -> np.ndarray:
        if self.compiled and type(self).greedy.__module__.startswith("harness."):
            return self.best_actions(
                self.compiled.outputs(self.inputs(observations), exploring=False), mask_of(observations)
            )
        with self.acting():
            return super().exploit(observations)

    def exploit_in_play(self, observations: Observation) -> np.ndarray:
        """Under train.overlap, with the weights from before the update that is running."""
        if self._needs_no_tensors:
            return self.best_actions(
                self.compiled.outputs(self.inputs(observations), exploring=True), mask_of(observations)
            )
        return self.exploit(observations)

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
        devices.seed(self.device, self.sampling.bit_generator.random_raw() >> 1)

    def inputs(self, observations: Observation) -> Inputs:
        """Each update and each compiled choice of actions begins with this."""
        if self._may_change:
            self._follow_changes()
        return (self.features.for_kernels if self._needs_no_tensors else self.features)(observations)

    def tensors(self, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        if self._needs_no_tensors:
            return columns
        found = {name: torch.from_numpy(column) for name, column in columns.items()}
        return found if self.device.type == "cpu" else {name: t.to(self.device) for name, t in found.items()}

    def parts_with_attributes(self) -> dict[str, Any]:
        return {"module": self.module, "learner": self.loss.learner} if self._meets_users_code else {}

    @property
    def has_plain_state(self) -> bool:
        return self._meets_users_code

    def trained_arrays(self) -> Weights:
        """All that a policy needs, and the critics: no target, no optimizer."""
        self.wait_for_update()
        moments = self.features.moments.save() if self.features.moments else {}
        own = self._tensors(targets=False) | {NORMALIZER + name: array for name, array in moments.items()}
        return super().trained_arrays() | own

    def modules(self) -> list[torch.nn.Module]:
        return [self.module, *super().modules()]

    def modules_by_prefix(self) -> dict[str, torch.nn.Module]:
        return super().modules_by_prefix() | {"": self.module}

    def start_from(self, weights: Weights) -> None:
        """Older policies lack every layer whose name begins with `target`, and may hold a target network."""
        targets, trained = self.loss.target_names(), self._tensors(targets=False)
        lacking = [name for name in trained if name not in weights and name.lstrip("_").startswith("target")]
        if lacking:
            raise Refused(
                f"This policy was stored without {', '.join(lacking)}, so it would not act as it was "
                "trained. Its run's checkpoints have them: resume that with a larger train.steps."
            )
        weights = {name: array for name, array in weights.items() if name not in targets}
        super().start_from(weights)
        self._load_weights(weights)
        if targets:
            self.loss.move_targets()
        if self.lags:
            self.compiled.publish()

    def state_dict(self) -> State:
        return {
            "behind": self.compiled.save() if self.lags else {},
            "attributes": super().state_dict(),
            "weights": self.trained_arrays(),
            "targets": self._tensors(targets=True),
            "buffers": self._buffer_names(),
            "optimizers": {name: optimizer.save() for name, optimizer in self.optimizers.items()},
            "frozen": [not each.requires_grad for each in self._optimized()],
            "normalizers": self.normalizers.save(),
            "exploration": self.exploration.bit_generator.state,
            "noise": self.noise.last,
            "sampling": self.sampling.bit_generator.state,
        }

    def load_state_dict(self, state: State) -> None:
        if bool(state.get("behind")) != self.lags:
            raise Refused(
                "With train.overlap, a run cannot move between a CPU and a GPU. Put budget.gpus back."
            )
        if self.lags:
            self.compiled.load(state["behind"])
        super().load_state_dict(state.get("attributes", {}))
        tensors = state["weights"] | state["targets"]
        for name in state.get("buffers", ()):
            modules.make_room(self.module, name, torch.tensor(tensors[name]))
        self._load_weights(tensors)
        for name, optimizer in self.optimizers.items():
            optimizer.load(state["optimizers"][name])
        for parameter, is_frozen in zip(self._optimized(), state.get("frozen", ()), strict=False):
            parameter.requires_grad_(not is_frozen)
        self.normalizers.load(state["normalizers"])
        self.exploration.bit_generator.state = state["exploration"]
        self.noise.last = state.get("noise", {})
        self.sampling.bit_generator.state = state["sampling"]

    def _shape_networks(self, seed: int) -> None:
        has_norm = any(isinstance(each, torch.nn.LayerNorm) for each in self.module.modules())
        if self.settings.layer_norm and not has_norm:
            raise Refused("agent.module builds its own layers, so agent.layer_norm would do nothing.")
        if self.settings.orthogonal_init:
            make_orthogonal(self.module, seeds.generator(seed, seeds.Stream.WEIGHTS))
            if self.loss.target_names():
                self.loss.move_targets()

    @cached_property
    def _changes(self) -> Changes:
        return Changes(self.module, self.optimizers.values())

    def _follow_changes(self) -> None:
        self._changes.move_back()
        if self.compiled:
            self._changes.require_same_layers(f"agent.{'settings.' * self._is_subclass}compiled")
            if self._changes.has_frozen_others():
                self.compiled.forget_updates()

    def _buffer_names(self) -> list[str]:
        """Training may add a buffer to a user's module, which a new process has yet to make."""
        stored = self.module.state_dict()
        return [name for name, _ in self.module.named_buffers(remove_duplicate=False) if name in stored]

    def _optimized(self) -> list[torch.Tensor]:
        return [each for optimizer in self.optimizers.values() for each in optimizer.parameters]

    def _why_not_compiled(self) -> str | None:
        had_own_path = self.features.is_one_vector and isinstance(self.settings, OffPolicyConfig)
        reasons = {
            "the run is on a GPU": self.device.type != "cpu",
            "the run began so": self.settings.compiled is None and not had_own_path,
            f"{type(self).__name__} has changed its networks, loss or optimizers": self._parts()
            != self._as_made,
        }
        return self.settings.why_not_compiled or next(
            (each for each, holds in reasons.items() if holds), None
        )

    def _parts(self) -> list[object]:
        """All that the kernels would not follow a change in."""
        networks = list(self.module.modules())
        hooks = [len(each._forward_hooks) + len(each._forward_pre_hooks) for each in networks]
        patched = [
            name
            for each in (*networks, self.loss.learner)
            for name, part in vars(each).items()
            if isfunction(part) or ismethod(part)
        ]
        trained = list(map(id, self.module.parameters()))
        return [self.loss, self.loss.learner, *self.optimizers.values(), networks, hooks, patched, trained]

    def _tensors(self, *, targets: bool) -> Weights:
        named, target_names = self.module.state_dict().items(), self.loss.target_names()
        return {name: t.numpy(force=True) for name, t in named if (name in target_names) == targets}

    def _load_weights(self, weights: Weights) -> None:
        tensors = {name: as_tensor(array) for name, array in without_plain_state(weights).items()}
        self.module.load_state_dict(tensors, strict=False)
        if self.features.moments:
            self.features.moments.load(
                {name: weights[NORMALIZER + name] for name in self.features.moments.save()}
            )


def _require_room(setup: Setup, features: Features) -> None:
    """Before a layer is made that could take minutes to fill the machine."""
    settings, budget = setup.settings, setup.config.budget
    if settings.module or settings.model or budget.gpus or not budget.memory or VECTOR not in features.shapes:
        return
    (width,) = features.shapes[VECTOR]
    if (needed := width * settings.hidden[0] * BYTES_PER_WEIGHT) > budget.memory:
        raise Refused(
            f"The observation is a vector of {width:,} numbers, so a first layer of {settings.hidden[0]:,} "
            f"takes {show_bytes(needed)} to train, and budget.memory is {show_bytes(budget.memory)}. Drop a "
            "part with env.leave_out, lower agent.hidden or raise the budget. A picture of floats needs a "
            "channel axis."
        )
