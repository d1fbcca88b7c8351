"""What the training loop needs of an agent. Ours and a user's are both written on this."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, get_args

import numpy as np
import torch

from harness.config import defaults, effects
from harness.config.agents import CustomConfig, PlainConfig, ShippedConfig
from harness.config.checking import validate_as
from harness.config.schema import Config
from harness.config.values import Section
from harness.envs.code import find
from harness.envs.spec import MASK, Spec
from harness.errors import Refused
from harness.job import Column, Replay, Stateful, devices, seeding
from harness.job.collector import Transition
from harness.job.replay import as_array
from harness.job.state import Capture, modules
from harness.replay.observations import Observation
from harness.rl import acting_state
from harness.rl.acting_state import ROOT, ActingState
from harness.rl.features import SCALE, Features
from harness.storage.checkpoints import without_plain_state
from harness.util import seeds, streams
from harness.util.trees import State
from harness.worker import provenance

Metrics = dict[str, float]
Weights = dict[str, np.ndarray]

MASK_CAUSE = "the action mask that the env gives. env.action_mask=false turns that off"
AGENTS_FOR = {
    "discrete": "dqn or ppo",
    "multi_discrete": "ppo",
    "continuous": "ppo, sac or td3",
    "mixed": "ppo",
}


class Settings(Section):
    """An agent's settings. Subclass it with typed fields and defaults, which `agent.settings.NAME` sets."""


@dataclass(frozen=True)
class Setup:
    """What an agent is made from: the run's whole config, the env's spaces, and its own settings."""

    config: Config
    spec: Spec
    settings: Any  # an instance of the agent's Settings


class Agent(Stateful, ABC):
    """The base of every agent. A subclass has `explore`, `greedy` and `learn`.

    Every attribute is saved in each checkpoint. A policy has the torch modules, and what acting reads.

    Observations are a dict of (envs, frame stack, ...) arrays, which `features` turns into a network's input.
    Choices count from 0, and bounded actions run from -1 to 1.
    """

    Settings: ClassVar[type[Any]] = Settings
    ACTION_KINDS: ClassVar[tuple[str, ...]] = ("discrete", "multi_discrete", "continuous")
    NEEDS_BOUNDS: ClassVar[bool] = False
    METRICS: ClassVar[tuple[str, ...]] = ()  # columns of metrics.csv from the start; others come when logged

    settings: Any
    columns: Mapping[str, Column] = MappingProxyType({})  # stored with each step
    capacity: int | None = None  # of the replay, if the plan is not to choose: a rollout's length, say
    priorities: tuple[float, float] | None = None  # alpha and beta, for prioritized samples
    heap_bytes_per_transition = 0  # what the agent itself holds for each one in replay
    recurrent_size = 0  # of the state that a recurrent policy carries through an episode
    recurrent_state: torch.Tensor  # with a row for each env, for `explore` to read and replace
    _acting_state: ActingState | None = None

    def __init__(self, setup: Setup) -> None:
        config = setup.config
        self.settings = setup.settings
        self.actions = setup.spec.actions
        self.envs = config.train.total_envs
        self._check_actions(config)
        provenance.ARITHMETIC_CHANGES.clear()
        torch.set_num_threads(config.train.threads)
        torch.manual_seed(seeds.derive(config.seed, seeds.Stream.WEIGHTS))
        self.device = devices.prepare(config.budget.gpus)
        self.features = Features(setup.spec, config.env.frame_stack, False, self.device)
        self.leave_out(
            "settings", "actions", "envs", "device", "features", "columns", "capacity", "priorities"
        )

    @abstractmethod
    def explore(self, observations: Observation, step: int) -> Any:
        """Returns an action for each env's row of `observations`, as an array or a tensor.

        `step` is the number of env steps so far. An agent with `columns` returns a pair: the actions, and a
        dict of those columns' values.
        """

    @abstractmethod
    def greedy(self, inputs: Any, *_: Any, **__: Any) -> Any:
        """Returns the best actions for `inputs`, a batch of `features`.

        It must be in torch alone, so that it can be exported. Under env.action_mask it is also given `mask`.
        A recurrent agent's is given `state`, and returns a pair: the actions and the next state.
        """

    @abstractmethod
    def learn(self, replay: Replay, steps: range) -> Iterable[Metrics]:
        """Does the updates that are due at `steps`, which `replay` has just stored. Yields their metrics."""

    def rewards(self, transition: Transition) -> Any:
        """Returns the rewards of `transition` to store and learn from. Reported returns stay the env's own.

        It may also set `transition.columns` that are only known after the step.
        """
        return transition.rewards

    def after_transition(self, transition: Transition) -> None:
        """Is told of each step of all the envs once it is stored, and before `learn` gets that step."""

    def begin_episodes(self, envs: np.ndarray) -> None:
        """Clears a recurrent agent's state for the numbers in `envs`, before their episodes' first steps."""
        self.recurrent_state = self.recurrent_state.index_fill(0, torch.tensor(envs, device=self.device), 0)

    def rehearse(self, replay: Replay) -> Iterable[Metrics]:
        """May do updates of the real size, however little `replay` has, so that the probe ends sooner."""
        raise NotImplementedError

    @classmethod
    def default_settings(cls) -> dict[str, Any]:
        """Returns values for the fields of `Settings` that have no default of their own."""
        if issubclass(cls.Settings, PlainConfig):
            return defaults.of_agent(get_args(cls.Settings.model_fields["name"].annotation)[0])
        return {}

    def describe_updates(self) -> str:
        """Returns how the updates are done, for the plan."""
        return f"{type(self).__name__}'s own"

    def steps_between_long_updates(self) -> int:
        """Returns the env steps from one long update to the next, for an agent with a `capacity`."""
        return self.capacity or 0

    def next_learning_step(self, replay: Replay, step: int) -> int:
        """Returns the first step after this one at which `learn` may have anything to do.

        Until then, `explore` must keep no observation, and must not draw on the global random streams.
        """
        return step + 1

    def wait_for_update(self) -> None:
        """Returns once no update is running behind, so that other code may touch the weights."""

    def exploit(self, observations: Observation) -> np.ndarray:
        """Returns the best actions for `observations`. A recurrent agent acts as at an episode's start."""
        return self._play_in_torch(observations, None)[0]

    def play(self, observations: Observation, state: Any = None) -> tuple[np.ndarray, Any]:
        """Returns the best actions for `observations`, and the next call's `state`, which begins as None."""
        if self.recurrent_size:
            return self._play_in_torch(observations, state)
        return self.exploit(observations), None

    def decide(self, inputs: Any, mask: torch.Tensor | None, state: Any) -> tuple[torch.Tensor, Any]:
        """Calls `greedy` with as much as this run has."""
        more = {} if mask is None else {"mask": mask}
        if not self.recurrent_size:
            return self.greedy(inputs, **more), None
        found = self.greedy(inputs, state=state, **more)
        if not (isinstance(found, tuple) and len(found) == 2 and found[1].shape == state.shape):
            raise Refused(
                f"{type(self).__name__} has a recurrent_size, so its greedy() must return a pair: the "
                f"actions, and the next state with the shape {tuple(state.shape)}."
            )
        return found

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Puts the modules into `eval()` mode. What acting changes inside it is undone afterwards."""
        with self.keeping_plain_state():
            own = self.modules()
            modes = {part: part.training for module in own for part in module.modules()}
            for module in own:
                module.eval()
            was_measuring = self.features.is_measuring
            self.features.is_measuring = False
            try:
                yield
            finally:
                self.features.is_measuring = was_measuring
                for part, mode in modes.items():
                    part.training = mode

    def keeping_plain_state(self, weights: Weights | None = None) -> AbstractContextManager[None]:
        """Undoes what acting does to attributes inside it, and what `start_from(weights)` does."""
        return self._acting_state.undoing(weights) if self._acting_state else nullcontext()

    @property
    def has_plain_state(self) -> bool:
        """Says whether any of its code is the user's, and so may keep state anywhere."""
        return True

    def modules(self) -> list[torch.nn.Module]:
        return [each for each in self._attributes().networks.values() if isinstance(each, torch.nn.Module)]

    def modules_by_prefix(self) -> dict[str, torch.nn.Module]:
        """Returns each module by what comes before the names of its weights."""
        networks = self._attributes().networks.items()
        return {f"{path}.": each for path, each in networks if isinstance(each, torch.nn.Module)}

    def weights(self) -> Weights:
        """Returns what a policy file holds: `trained_arrays`, and the plain state that acting may read."""
        plain_state = self._acting_state.save() if self._acting_state else {}
        return self.trained_arrays() | plain_state

    def trained_arrays(self) -> Weights:
        """Returns what `weights_sha256` covers."""
        named = self._acting_state.named_arrays() if self._acting_state else {}
        arrays = {name: as_array(each) for name, each in named.items()}
        return self._attributes().weights() | arrays | self.features.scale_weights()

    def state_dict(self) -> State:
        return super().state_dict() | {"features": self.features.save_scales()}

    def load_state_dict(self, state: State) -> None:
        # A migration cannot add this key, since a subclass may keep this state anywhere in its own.
        self.features.load_scales(state.get("features", {}))
        super().load_state_dict({name: each for name, each in state.items() if name != "features"})

    def start_from(self, weights: Weights) -> None:
        """Makes the agent act as this policy does."""
        self.features.fix_scales(weights)
        if self._acting_state:
            self._acting_state.load(weights)
        plain_state = acting_state.unpack(weights)
        arrays = {
            name: each for name, each in without_plain_state(weights).items() if not name.startswith(SCALE)
        }
        for prefix, module in self.modules_by_prefix().items():
            _make_room(module, prefix, arrays, plain_state["late_buffers"])
        targets = self._attributes().tensors() | self._own_arrays(arrays)
        self._require_fit(arrays, targets, plain_state["slots"])
        for name in targets.keys() & arrays.keys():
            target = targets[name]
            own = target.detach() if isinstance(target, torch.Tensor) else torch.from_numpy(target)
            own.copy_(as_tensor(arrays[name]))

    def train_from(self, weights: Weights) -> None:
        """Starts a new run from a policy. What acting does not read, such as a counter, begins anew."""
        self.start_from(weights)
        if self._acting_state:
            self._acting_state.forget_what_acting_does_not_read()

    def note_untrained_state(self, observations: Observation) -> None:
        """Remembers the agent as it was made. `observations` is one made-up row, for trials of acting."""

        def act() -> None:
            with streams.borrowed():
                self.play(observations)

        self.leave_out("_acting_state", "_first_weights")
        self._first_weights = set(self.trained_arrays())
        if not self.has_plain_state:
            return
        if any(modules.is_lazy(each) for module in self.modules() for each in module.parameters()):
            # Or else an evaluation might be the first to give a lazy layer an input, and draw its weights.
            with self.evaluating(), suppress(Exception):
                self.play(observations)
        self._acting_state = ActingState(self, lambda: self._attributes().networks.values(), act)

    def _play_in_torch(self, observations: Observation, state: Any) -> tuple[np.ndarray, Any]:
        if state is None and self.recurrent_size:
            rows = len(next(iter(observations.values())))
            state = torch.zeros(rows, self.recurrent_size, device=self.device)
        with torch.no_grad():
            actions, state = self.decide(self.features(observations), self.features.mask(observations), state)
        return actions.numpy(force=True), state

    def _own_arrays(self, names: Iterable[str]) -> dict[str, Any]:
        """Returns the tensors and arrays among the attributes of these names."""
        own = Stateful.state_dict(self)
        return {name: own[name] for name in names if isinstance(own.get(name), torch.Tensor | np.ndarray)}

    def _require_fit(self, arrays: Weights, targets: dict[str, Any], plain_state: State) -> None:
        ours = {name: tuple(each.shape) for name, each in (self.trained_arrays() | targets).items()}
        theirs = {name: each.shape for name, each in arrays.items()}
        for name in sorted(ours | theirs):
            is_elsewhere = name.startswith(SCALE) or f"{ROOT}.{name}" in plain_state
            may_lack = is_elsewhere or name not in self._first_weights
            if ours.get(name) == theirs.get(name) or (name not in theirs and may_lack):
                continue
            raise Refused(
                f"The policy's weights do not fit: {name} is {theirs.get(name, 'absent')} there and "
                f"{ours.get(name, 'absent')} here. A policy for train.init_from needs the same agent, "
                "network sizes, normalization, frame stack and spaces."
            )

    def _attributes(self) -> Capture:
        return Capture(Stateful.state_dict(self))

    def _check_actions(self, config: Config) -> None:
        who = f"agent={config.agent.name}" if isinstance(config.agent, ShippedConfig) else type(self).__name__
        has = f"{config.env.id} takes {self.actions.space}"
        if self.actions.kind not in self.ACTION_KINDS:
            remedy = f"Use agent={AGENTS_FOR[self.actions.kind]}"
            if "continuous" in config.env.kwargs and self.actions.kind == "discrete":
                remedy += ", or set env.kwargs.continuous=true"
            raise Refused(f"{who} needs {self.ACTION_KINDS[0]} actions, and {has}. {remedy}.")
        if self.NEEDS_BOUNDS and not self.actions.bounded:
            raise Refused(f"{who} needs bounded actions, and {has}. Bound them, or use agent=ppo.")


def _make_room(module: torch.nn.Module, prefix: str, arrays: Weights, late_buffers: list[str]) -> None:
    """Gives lazy layers their shapes, and makes the buffers that training added to the policy's module."""
    own = module.state_dict()
    home = f"{ROOT}.{prefix or 'module.'}"
    for name, array in arrays.items():
        inner = name.removeprefix(prefix)
        if name.startswith(prefix) and (modules.is_lazy(own.get(inner)) or home + inner in late_buffers):
            modules.make_room(module, inner, torch.tensor(array))


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory, unless torch cannot take it as it is."""
    return torch.as_tensor(np.require(array, requirements=["W", "C"]))


def overrides(agent: Agent, method: str) -> bool:
    """Says whether the agent has its own version of this method."""
    return getattr(type(agent), method) is not getattr(Agent, method)


def make(config: Config, spec: Spec) -> Agent:
    """Makes the agent that the config names, or refuses one that does not keep to the interface."""
    config = config.but(env={"action_mask": MASK in spec.observation})
    assert isinstance(config.agent, ShippedConfig | CustomConfig)
    kind = _find_class(config.agent)
    named = f"agent.target={config.agent.target}"
    if not (isinstance(kind, type) and issubclass(kind, Agent)):
        raise Refused(f"{named} must be a subclass of harness.rl.Agent.")
    seeding.catch_up()
    if inspect.isabstract(kind):
        raise Refused(f"{named} must define {', '.join(sorted(kind.__abstractmethods__))}.")
    settings = _settings(kind, config.agent) if isinstance(config.agent, CustomConfig) else config.agent
    if isinstance(config.agent, CustomConfig) and isinstance(settings, PlainConfig):
        effects.check(settings, config, "agent.settings.")
    agent = kind(Setup(config, spec, settings))
    if not hasattr(agent, "features"):
        raise Refused(f"{named} must call super().__init__(setup) first.")
    if config.env.action_mask:
        _require_argument(agent, "mask", MASK_CAUSE)
    if agent.recurrent_size:
        _require_argument(agent, "state", "its recurrent_size")
        agent.recurrent_state = torch.zeros(agent.envs, agent.recurrent_size, device=agent.device)
    agent.note_untrained_state(_blank_observation(spec, config.env.frame_stack))
    return agent


def _find_class(config: ShippedConfig | CustomConfig) -> Any:
    if isinstance(config, CustomConfig):
        return find("agent.target", config.target)
    # Importing RLlib draws from `random`. A worker does that before it seeds the streams, and others after.
    with streams.borrowed():
        return find("agent.target", config.target)


def _blank_observation(spec: Spec, frame_stack: int) -> Observation:
    """Returns a batch of one, with zeros, and a mask that allows everything."""
    return {
        name: np.full((1, frame_stack, *part.shape), name == MASK, part.dtype)
        for name, part in spec.observation.items()
    }


def _require_argument(agent: Agent, name: str, cause: str) -> None:
    try:
        inspect.signature(agent.greedy).bind_partial(**{name: None})
    except TypeError:
        raise Refused(
            f"{type(agent).__name__}.greedy() must take an argument `{name}`, for {cause}."
        ) from None


def _settings(kind: type[Agent], config: CustomConfig) -> Section:
    if not (isinstance(kind.Settings, type) and issubclass(kind.Settings, Section)):
        raise Refused(f"{kind.__name__}.Settings must be a subclass of harness.rl.Settings.")
    lacking = {name for name, field in kind.Settings.model_fields.items() if field.is_required()}
    usual = {name: value for name, value in kind.default_settings().items() if name in lacking}
    if "max_capacity" in usual and "max_capacity" in config.settings:
        raise Refused("The plan reads agent.max_capacity. Set that in place of agent.settings.max_capacity.")
    return validate_as(kind.Settings, usual | config.settings, "agent.settings.")
