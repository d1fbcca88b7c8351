"""What DQN, PPO, SAC and TD3 share: an RLlib module and loss, behind the public agent interface."""

from contextlib import AbstractContextManager
from functools import cached_property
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
from harness.agents.updates.actor import Actor
from harness.agents.updates.base import TorchUpdates, Updates, acting
from harness.agents.updates.choice import Choice
from harness.agents.updates.compiled import CompiledUpdates
from harness.config import defaults, effects, model_keys
from harness.config.agents import CustomConfig
from harness.config.schema import Config
from harness.envs.spec import mask_of
from harness.errors import Refused
from harness.job import devices, leave_out
from harness.job.state import modules
from harness.replay.observations import Observation
from harness.rl.agent import Agent, Setup, Weights, as_tensor
from harness.rl.features import VECTOR, Features, Inputs
from harness.storage.checkpoints import without_plain_state
from harness.util import seeds
from harness.util.trees import State
from harness.util.units import show_bytes

NORMALIZER = "normalizer."
# The parts of an RLlib Learner that training does not change, or that our loop does not use.
LEARNERS_SETUP = ("config", "metrics", "_module", "_module_spec", "_module_obj", "_learner_connector")
BYTES_PER_WEIGHT = 16  # itself, its gradient and Adam's two moments


class BuiltIn(Agent):
    """The base of our agents. Each sets `optimizers`, and ends its `__init__` with `made`.

    Agents call a module's `_forward_*` methods: the public ones walk every layer to set its mode, each time.
    """

    DEFAULTS: ClassVar[str]  # its file in conf/agent/
    TORCH_UPDATES: ClassVar[type[TorchUpdates]]
    COMPILED_UPDATES: ClassVar[type[CompiledUpdates] | None] = None
    UPDATES_DRAW: ClassVar[bool] = True  # on torch's stream

    optimizers: dict[str, Adam]

    def __init__(self, setup: Setup, rllib_config: Any) -> None:
        super().__init__(setup)
        config = setup.config
        settings = setup.settings
        self._is_subclass = isinstance(config.agent, CustomConfig)
        if self._is_subclass:  # Our own agents' settings were checked when their config was composed.
            model_keys.check(settings, "agent.settings.")
            effects.check(settings, config, "agent.settings.")

        if settings.normalize_observations:
            self.features = Features(setup.spec, config.env.frame_stack, True, self.device)
        _require_room(setup, self.features)
        self.normalizers = Normalizers(settings, self.features, self.envs)
        self.has_masks = bool(config.env.action_mask)

        self.loss = Loss(rllib_config, self.features.space, self.action_space(), self.device)
        self.module = self.loss.module
        self._shape_networks(config.seed)
        leave_out(self.loss.learner, *LEARNERS_SETUP)
        if isinstance(self.module.config, RLModuleConfig):
            leave_out(self.module, "config")

        self.exploration = seeds.generator(config.seed, seeds.Stream.EXPLORATION)
        self.noise = Noise(self.exploration, settings.noise_correlation)
        self.sampling = seeds.generator(config.seed, seeds.Stream.SAMPLING)

        is_users_class = type(self).__module__.partition(".")[0] != "harness"
        self._meets_users_code = is_users_class or _names_users_code(config, settings)
        self._may_change = self._is_subclass or _names_users_callback(config)

        self._compiled_key = "agent.settings.compiled" if self._is_subclass else "agent.compiled"
        self._updates_choice = Choice(config)
        self.update_traces = self._updates_choice.make_traces(settings, self._compiled_key)
        self.threads = config.train.threads
        # These two need compiled updates and no subclass, which is what `is_compiled` says. A subclass's
        # code could not be kept from an update that runs while the envs step, and its `fit` gets tensors.
        self.lags = config.train.overlap and config.is_compiled
        self._needs_no_tensors = config.is_compiled

    @classmethod
    def default_settings(cls) -> dict[str, Any]:
        return defaults.of_agent(cls.DEFAULTS)

    def action_space(self) -> spaces.Space[Any]:
        """Returns the action space that RLlib's module is made for."""
        actions = self.actions
        if actions.kind == "discrete":
            return spaces.Discrete(actions.choices[0])
        parts: list[spaces.Space[Any]] = []
        if actions.choices:
            parts.append(spaces.MultiDiscrete(list(actions.choices)))
        if actions.numbers:
            parts.append(spaces.Box(-1, 1, (actions.numbers,), np.float32))
        return parts[0] if len(parts) == 1 else spaces.Tuple(parts)

    def made(self) -> None:
        """Marks all attributes so far as ours, which `state_dict` saves in their stored form.

        Those that a user's subclass adds afterwards are saved as any agent's are.
        """
        self._updates_choice.note_parts(self)
        self.leave_out(
            *vars(self),
            "updater",
            "_changes",
            "_exploring_program",
            "_evaluating_program",
            "_choosing_program",
        )

    @cached_property
    def updater(self) -> Updates:
        """Returns the agent's updates. They are chosen at the first use, after a subclass's `__init__`."""
        if self._may_change:
            self._changes.move_back()
        return self._updates_choice.make_updates(self, self.TORCH_UPDATES, self.COMPILED_UPDATES)

    def describe_updates(self) -> str:
        return self.updater.describe()

    def wait_for_update(self) -> None:
        if self.lags:
            self.updater.wait()

    def best_actions(self, outputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Returns what `greedy` would, from the outputs of the updater's actor."""
        raise NotImplementedError

    def exploit(self, observations: Observation) -> np.ndarray:
        if self._evaluating_program and len(next(iter(observations.values()))) == 1:
            return self.best_actions(self._evaluating_program(observations), mask_of(observations))
        if self.updater.IS_COMPILED and not self._is_users("greedy"):
            outputs = self.updater.outputs(self.inputs(observations), exploring=False)
            return self.best_actions(outputs, mask_of(observations))
        with self.acting():
            return super().exploit(observations)

    def exploit_in_play(self, observations: Observation) -> np.ndarray:
        """Returns the best actions for `explore`. An agent that lags uses its copy of the weights."""
        if not self._needs_no_tensors and any(map(self._is_users, ("exploit", "decide", "greedy"))):
            return self.exploit(observations)
        return self.best_actions(self.outputs_in_play(observations), mask_of(observations))

    def outputs_in_play(self, observations: Observation) -> np.ndarray:
        """Returns the actor's outputs for `explore`. They hold until the next call."""
        if self._exploring_program:
            return self._exploring_program(observations)
        return self.updater.outputs(self.inputs(observations), exploring=True)

    def _make_acting_program(self, rows: int) -> Actor | None:
        """Returns a program for so many observations, if only our own code touches the networks."""
        is_plain = self._needs_no_tensors and not (self.lags or self._may_change)
        if is_plain and self.features.is_one_vector and isinstance(self.updater, CompiledUpdates):
            return self.updater.make_actor(self.features, rows)
        return None

    @cached_property
    def _exploring_program(self) -> Actor | None:
        return self._make_acting_program(self.envs)

    @cached_property
    def _evaluating_program(self) -> Actor | None:
        return self._make_acting_program(1)

    def acting(self) -> AbstractContextManager[None]:
        """Turns gradients off, and puts a user's module into `eval()` mode."""
        return acting(self.module, self.settings)

    def seed_torch(self) -> None:
        """Seeds torch before each update, so that its stream holds no state for a checkpoint to miss."""
        seed = self.sampling.bit_generator.random_raw() >> 1
        if self.UPDATES_DRAW or self._meets_users_code:
            devices.seed(self.device, seed)

    def inputs(self, observations: Observation) -> Inputs:
        """Returns the networks' inputs, after catching up with what the user's code has done to them."""
        if self._may_change:
            self._changes.move_back()
            self.updater.follow(self._changes)
        if self._needs_no_tensors:
            return self.features.for_kernels(observations)
        return self.features(observations)

    def tensors(self, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        """Returns the columns as `fit` takes them: tensors on the device, or arrays for the kernels alone."""
        if self._needs_no_tensors:
            return columns
        tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
        if self.device.type == "cpu":
            return tensors
        return {name: tensor.to(self.device) for name, tensor in tensors.items()}

    def parts_with_attributes(self) -> dict[str, Any]:
        if not self._meets_users_code:
            return {}
        return {"module": self.module, "learner": self.loss.learner}

    @property
    def has_plain_state(self) -> bool:
        return self._meets_users_code

    def trained_arrays(self) -> Weights:
        """Returns all that a policy needs, and the critics. It has no target network and no optimizer."""
        self.wait_for_update()
        own = self._module_arrays(targets=False)
        if self.features.moments:
            own |= {NORMALIZER + name: array for name, array in self.features.moments.save().items()}
        return super().trained_arrays() | own

    def modules(self) -> list[torch.nn.Module]:
        return [self.module, *super().modules()]

    def modules_by_prefix(self) -> dict[str, torch.nn.Module]:
        return super().modules_by_prefix() | {"": self.module}

    def start_from(self, weights: Weights) -> None:
        # The oldest policies lack every layer whose name begins with `target`, and may hold a target network.
        trained = self._module_arrays(targets=False)
        lacking = [name for name in trained if name not in weights and name.lstrip("_").startswith("target")]
        if lacking:
            raise Refused(
                f"This policy was stored without {', '.join(lacking)}, so it would not act as it was "
                "trained. Its run's checkpoints have them: resume that with a larger train.steps."
            )
        targets = self.loss.target_names()
        weights = {name: array for name, array in weights.items() if name not in targets}
        super().start_from(weights)
        self._load_weights(weights)
        if targets:
            self.loss.move_targets()
        if self.lags:
            self.updater.publish()

    def state_dict(self) -> State:
        return {
            "behind": self.updater.save() if self.lags else {},
            "traces": self.update_traces.save(),
            "attributes": super().state_dict(),
            "weights": self.trained_arrays(),
            "targets": self._module_arrays(targets=True),
            "buffers": self._buffer_names(),
            "optimizers": {name: optimizer.save() for name, optimizer in self.optimizers.items()},
            "frozen": [not each.requires_grad for each in self._optimized()],
            "normalizers": self.normalizers.save(),
            "exploration": self.exploration.bit_generator.state,
            "noise": self.noise.last,
            "sampling": self.sampling.bit_generator.state,
        }

    def load_state_dict(self, state: State) -> None:
        if bool(state["behind"]) != self.lags:
            raise Refused(
                "With train.overlap, a run cannot move between a CPU and a GPU. Put budget.gpus back."
            )
        if self.lags:
            self.updater.load(state["behind"])
        self.update_traces.load(state["traces"])
        super().load_state_dict(state["attributes"])
        arrays = state["weights"] | state["targets"]
        for name in state["buffers"]:
            modules.make_room(self.module, name, torch.tensor(arrays[name]))
        self._load_weights(arrays)
        for name, optimizer in self.optimizers.items():
            optimizer.load(state["optimizers"][name])
        # An empty list leaves each parameter as it was made.
        for parameter, is_frozen in zip(self._optimized(), state["frozen"], strict=False):
            parameter.requires_grad_(not is_frozen)
        self.normalizers.load(state["normalizers"])
        self.exploration.bit_generator.state = state["exploration"]
        self.noise.last = state["noise"]
        self.sampling.bit_generator.state = state["sampling"]

    def _is_users(self, method: str) -> bool:
        return not getattr(self, method).__module__.startswith("harness.")

    def _shape_networks(self, seed: int) -> None:
        """Applies the settings that RLlib's catalog knows nothing of."""
        has_norm = any(isinstance(each, torch.nn.LayerNorm) for each in self.module.modules())
        if self.settings.layer_norm and not has_norm:
            raise Refused("agent.module builds its own layers, so agent.layer_norm would do nothing.")
        if self.settings.orthogonal_init:
            make_orthogonal(self.module, seeds.generator(seed, seeds.Stream.WEIGHTS))
            if self.loss.target_names():
                self.loss.move_targets()
        if not self.settings.module:
            for part in self.module.modules():
                if isinstance(part, torch.nn.ReLU):
                    part.inplace = True

    @cached_property
    def _changes(self) -> Changes:
        return Changes(self.module, self.optimizers.values(), self._compiled_key)

    def _buffer_names(self) -> list[str]:
        """Returns the stored buffers' names. Training may add one, which a new process has yet to make."""
        stored = self.module.state_dict()
        return [name for name, _ in self.module.named_buffers(remove_duplicate=False) if name in stored]

    def _optimized(self) -> list[torch.Tensor]:
        return [each for optimizer in self.optimizers.values() for each in optimizer.parameters]

    def _module_arrays(self, *, targets: bool) -> Weights:
        """Returns the arrays of the target networks, or else all the module's others."""
        tensors = self.module.state_dict()
        target_names = self.loss.target_names()
        names = [name for name in tensors if (name in target_names) == targets]
        return {name: tensors[name].numpy(force=True) for name in names}

    def _load_weights(self, weights: Weights) -> None:
        tensors = {name: as_tensor(array) for name, array in without_plain_state(weights).items()}
        self.module.load_state_dict(tensors, strict=False)
        moments = self.features.moments
        if moments:
            moments.load({name: weights[NORMALIZER + name] for name in moments.save()})


def _names_users_code(config: Config, settings: Any) -> bool:
    """Says whether the run has a module, a learner or a callback that is not ours."""
    return bool(settings.module or settings.learner) or _names_users_callback(config)


def _names_users_callback(config: Config) -> bool:
    return any(not str(each["_target_"]).startswith("harness.") for each in config.callbacks)


def _require_room(setup: Setup, features: Features) -> None:
    """Refuses a first layer that is too large, since making it could take minutes to fill the machine."""
    settings = setup.settings
    budget = setup.config.budget
    if settings.module or settings.model or budget.gpus or not budget.memory or VECTOR not in features.shapes:
        return
    (width,) = features.shapes[VECTOR]
    needed_bytes = width * settings.hidden[0] * BYTES_PER_WEIGHT
    if needed_bytes > budget.memory:
        raise Refused(
            f"The observation is a vector of {width:,} numbers, so a first layer of {settings.hidden[0]:,} "
            f"takes {show_bytes(needed_bytes)} to train, and budget.memory is {show_bytes(budget.memory)}. "
            "Drop a part with env.leave_out, lower agent.hidden or raise the budget. A picture of floats "
            "needs a channel axis."
        )
