"""What the training loop needs of an agent. Ours and a user's are both written on this."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch

from harness import seeds
from harness.config.agents import BuiltInConfig, CustomConfig
from harness.config.checking import validate_as
from harness.config.schema import Config
from harness.config.values import Section
from harness.envs.code import find
from harness.envs.spec import MASK, Spec
from harness.errors import Refused
from harness.job import Column, Replay, Stateful, devices
from harness.job.collector import Transition
from harness.job.replay import as_array
from harness.job.state import Capture
from harness.replay.observations import Observation
from harness.rl.features import SCALE, Features
from harness.trees import State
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
    """Subclass it with typed fields and their defaults. `agent.settings.NAME=VALUE` sets each."""


@dataclass(frozen=True)
class Setup:
    config: Config
    spec: Spec
    settings: Any  # an instance of the agent's Settings


class Agent(Stateful, ABC):
    """Every attribute is saved in each checkpoint, and the torch modules among them are the policy.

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

    def __init__(self, setup: Setup) -> None:
        config = setup.config
        self.settings, self.actions, self.envs = setup.settings, setup.spec.actions, config.train.total_envs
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
        """An action for each env, as an array or a tensor. With `columns`, a pair: that, and their values."""

    @abstractmethod
    def greedy(self, inputs: Any, *_: Any, **__: Any) -> Any:
        """The best actions for a batch of `features`, in torch alone, so that it can be exported.

        Under env.action_mask it is also given `mask`. A recurrent agent's is given `state`, and returns a
        pair: the actions and the next state.
        """

    @abstractmethod
    def learn(self, replay: Replay, steps: range) -> Iterable[Metrics]:
        """Does the updates that are due at these steps, which were just stored. Yields their metrics."""

    def rewards(self, transition: Transition) -> Any:
        """What is stored and learned from. Reported returns are always the env's own.

        It may also set `transition.columns` that are only known after the step.
        """
        return transition.rewards

    def begin_episodes(self, envs: np.ndarray) -> None:
        """For a recurrent agent, before it acts in the first step of these envs' episodes."""
        self.recurrent_state = self.recurrent_state.index_fill(0, torch.tensor(envs, device=self.device), 0)

    def rehearse(self, replay: Replay) -> Iterable[Metrics]:
        """Optional: updates of the real size, however little is stored, so that the probe need not wait."""
        raise NotImplementedError

    @classmethod
    def default_settings(cls) -> dict[str, Any]:
        """For the fields of `Settings` that have no default of their own."""
        return {}

    def describe_updates(self) -> str:
        """For the plan."""
        return f"{type(self).__name__}'s own"

    def steps_between_long_updates(self) -> int:
        """Between two long updates, for an agent with a `capacity`."""
        return self.capacity or 0

    def wait_for_update(self) -> None:
        """Until no update is running behind, so that other code may touch the weights."""

    def exploit(self, observations: Observation) -> np.ndarray:
        """A recurrent agent acts as at an episode's start."""
        return self._play_in_torch(observations, None)[0]

    def play(self, observations: Observation, state: Any = None) -> tuple[np.ndarray, Any]:
        """The best actions, and the state for the next call. An episode begins with None."""
        return (
            self._play_in_torch(observations, state)
            if self.recurrent_size
            else (self.exploit(observations), None)
        )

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
        modes = {part: part.training for module in self.modules() for part in module.modules()}
        for module in self.modules():
            module.eval()
        was_measuring, self.features.is_measuring = self.features.is_measuring, False
        try:
            yield
        finally:
            self.features.is_measuring = was_measuring
            for part, mode in modes.items():
                part.training = mode

    def modules(self) -> list[torch.nn.Module]:
        return [each for each in self._attributes().networks.values() if isinstance(each, torch.nn.Module)]

    def weights(self) -> Weights:
        """What a policy file holds, and `weights_sha256` covers."""
        scales = self.features.scale_weights()
        read = {name: as_array(each) for name, each in self._read_by_greedy().items()}
        return self._attributes().weights() | read | scales

    def state_dict(self) -> State:
        scales = {name: scale.save() for name, scale in self.features.scales.items()}
        return super().state_dict() | {"features": scales}

    def load_state_dict(self, state: State) -> None:
        for name, scale in self.features.scales.items():
            scale.load(state.get("features", {}).get(name))
        super().load_state_dict({name: each for name, each in state.items() if name != "features"})

    def start_from(self, weights: Weights) -> None:
        self.features.fix_scales(weights)
        shapes = [{name: array.shape for name, array in each.items()} for each in (weights, self.weights())]
        for name in sorted(name for name in shapes[0] | shapes[1] if not name.startswith(SCALE)):
            if (theirs := shapes[0].get(name, "absent")) != (ours := shapes[1].get(name, "absent")):
                raise Refused(
                    f"The weights of train.init_from do not fit: {name} is {theirs} there and {ours} here. "
                    "Use the same agent, network sizes, normalization, frame stack and spaces."
                )
        for name, tensor in self._attributes().tensors().items():
            tensor.detach().copy_(torch.as_tensor(np.require(weights[name], requirements="WC")))
        for name, value in self._read_by_greedy().items():
            torch.as_tensor(value).detach().copy_(torch.tensor(weights[name]))

    def _play_in_torch(self, observations: Observation, state: Any) -> tuple[np.ndarray, Any]:
        if state is None and self.recurrent_size:
            rows = len(next(iter(observations.values())))
            state = torch.zeros(rows, self.recurrent_size, device=self.device)
        with torch.no_grad():
            actions, state = self.decide(self.features(observations), self.features.mask(observations), state)
        return actions.numpy(force=True), state

    def _read_by_greedy(self) -> dict[str, Any]:
        """The tensors and arrays among the attributes that `greedy` names, or a method that it names."""
        names, waiting = {"greedy"}, ["greedy"]
        while waiting:
            methods = [vars(kind).get(waiting[-1]) for kind in type(self).__mro__]
            codes = [inspect.unwrap(each).__code__ for each in methods if inspect.isfunction(each)]
            new = {name for code in codes for name in _names_in(code)} - names
            names, waiting = names | new, [*waiting[:-1], *new]
        own, names = Stateful.state_dict(self).items(), names - {"recurrent_state"}
        return {
            name: each for name, each in own if name in names and isinstance(each, torch.Tensor | np.ndarray)
        }

    def _attributes(self) -> Capture:
        return Capture(Stateful.state_dict(self))

    def _check_actions(self, config: Config) -> None:
        who = f"agent={config.agent.name}" if isinstance(config.agent, BuiltInConfig) else type(self).__name__
        has = f"{config.env.id} takes {self.actions.space}"
        if self.actions.kind not in self.ACTION_KINDS:
            remedy = f"Use agent={AGENTS_FOR[self.actions.kind]}"
            if "continuous" in config.env.kwargs and self.actions.kind == "discrete":
                remedy += ", or set env.kwargs.continuous=true"
            raise Refused(f"{who} needs {self.ACTION_KINDS[0]} actions, and {has}. {remedy}.")
        if self.NEEDS_BOUNDS and not self.actions.bounded:
            raise Refused(f"{who} needs bounded actions, and {has}. Bound them, or use agent=ppo.")


def _names_in(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names_in(each)]
    return [*code.co_names, *inner]


def overrides(agent: Agent, method: str) -> bool:
    return getattr(type(agent), method) is not getattr(Agent, method)


def make(config: Config, spec: Spec) -> Agent:
    assert isinstance(config.agent, BuiltInConfig | CustomConfig)
    config = config.but(env={"action_mask": MASK in spec.observation})
    kind, named = find("agent.target", config.agent.target), f"agent.target={config.agent.target}"
    if not (isinstance(kind, type) and issubclass(kind, Agent)):
        raise Refused(f"{named} must be a subclass of harness.rl.Agent.")
    if inspect.isabstract(kind):
        raise Refused(f"{named} must define {', '.join(sorted(kind.__abstractmethods__))}.")
    settings = _settings(kind, config.agent) if isinstance(config.agent, CustomConfig) else config.agent
    agent = kind(Setup(config, spec, settings))
    if not hasattr(agent, "features"):
        raise Refused(f"{named} must call super().__init__(setup) first.")
    _require_argument(agent, "mask", config.env.action_mask and MASK_CAUSE)
    _require_argument(agent, "state", agent.recurrent_size and "its recurrent_size")
    if agent.recurrent_size:
        agent.recurrent_state = torch.zeros(agent.envs, agent.recurrent_size, device=agent.device)
    return agent


def _require_argument(agent: Agent, name: str, cause: object) -> None:
    try:
        inspect.signature(agent.greedy).bind_partial(**{name: None} if cause else {})
    except TypeError:
        raise Refused(
            f"{type(agent).__name__}.greedy() must take an argument `{name}`, for {cause}."
        ) from None


def _settings(kind: type[Agent], config: CustomConfig) -> Section:
    if not (isinstance(kind.Settings, type) and issubclass(kind.Settings, Section)):
        raise Refused(f"{kind.__name__}.Settings must be a subclass of harness.rl.Settings.")
    fields = kind.Settings.model_fields
    lacking = {name for name, field in fields.items() if field.is_required()}
    if "compiled" in fields and fields["compiled"].default is None:  # That default is for older runs only.
        lacking.add("compiled")
    defaults = {name: value for name, value in kind.default_settings().items() if name in lacking}
    if "max_capacity" in defaults and "max_capacity" in config.settings:
        raise Refused("The plan reads agent.max_capacity. Set that in place of agent.settings.max_capacity.")
    return validate_as(kind.Settings, defaults | config.settings, "agent.settings.")
