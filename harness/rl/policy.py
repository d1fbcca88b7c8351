"""A stored policy, with all of its preprocessing, in the caller's own process."""

import math
import sys
import tempfile
import zipfile
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.config import DEFINITIONS_MODULE
from harness.config.schema import Config
from harness.envs import code
from harness.envs.checks import masks
from harness.envs.spec import MASK, Interface, Spec
from harness.envs.wrapping.conversions import ASK_FOR_WRAPPED, Node, part_at
from harness.errors import EnvFault, Refused
from harness.rl import agent as agents
from harness.rl.agent import Agent
from harness.rl.portable import Portable
from harness.storage.folder import RunFolder
from harness.storage.policies import Policy
from harness.util import streams


class Actor:
    """Plays a stored policy. Call `reset` at each episode's start, and `act` with each observation."""

    def __init__(self, config: Config, spec: Spec, interface: Interface, policy: Policy) -> None:
        self.step = policy.step
        self.statistics = policy.statistics  # of the env's normalizing wrappers
        self._module = portable(config, spec, interface, policy)
        self._spec = spec
        self._interface = interface
        self._depth = config.env.frame_stack
        self._frames: deque[list[np.ndarray]] = deque(maxlen=self._depth)
        self.reset()

    def reset(self) -> None:
        """Forgets the stacked frames and any recurrent state."""
        self._frames.clear()
        size = self._module.state_size
        self._states = [torch.zeros(1, size)] if size else []

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """Returns the greedy action, in the env's own action space.

        `observation` is as the env gives it. `action_mask` is for a policy that was trained with masks, and
        is not needed if the observation has it.
        """
        masks = self._masks(observation, action_mask)
        arrays = [self._array(observation, node) for node in self._module.converter.raw.values()]
        frames = [*self._frames, arrays][-self._depth :] if self._frames else [arrays] * self._depth
        stacks = [torch.from_numpy(np.stack(each)) for each in zip(*frames, strict=True)]
        if self._depth > 1:  # A single frame's stack axis serves as the batch axis.
            stacks = [stack[None] for stack in stacks]
        given = [*stacks, *masks, *self._states]
        with torch.no_grad():
            parts, memory = self._module.observe(given)
            for name, part in parts.items():
                if part.isnan().any():
                    raise ValueError(f"{name} has a NaN.")
            outputs = self._module.respond(parts, memory, given)
        self._frames.extend(frames)
        count = len(self._module.action_names)
        self._states = outputs[count:]
        return self._action([each.numpy()[0] for each in outputs[:count]])

    def _action(self, arrays: list[np.ndarray]) -> Any:
        nested = self._interface.nested
        if not nested:
            is_one_choice = self._spec.actions.kind == "discrete" and not self._module.wrappers.actions
            return int(arrays[0]) if is_one_choice else arrays[0]
        parts = {}
        for part, array in zip(nested, arrays, strict=True):
            parts[tuple(part.path)] = array if part.action_shape or part.is_continuous else int(array)
        return _nested(parts)

    def _masks(self, observation: Any, given: Any) -> list[torch.Tensor]:
        if MASK not in self._spec.observation:
            if given is not None:
                raise Refused("This policy was trained without env.action_mask, and takes no mask.")
            return []
        if given is None and isinstance(observation, Mapping):
            given = observation.get(MASK)
        if given is None:
            raise Refused("This policy was trained with env.action_mask. Call act(observation, action_mask).")
        paths = [each.path for each in self._interface.nested if not each.is_continuous]
        try:
            return [torch.from_numpy(masks.checked(given, self._spec.actions, paths))]
        except EnvFault as fault:
            raise Refused(str(fault)) from None

    def _array(self, observation: Any, node: Node) -> np.ndarray:
        array = np.array(part_at(observation, node.path), node.dtype)
        if array.size != math.prod(node.shape):
            name = "observation" + "".join(f"[{key!r}]" for key in node.path)
            raise ValueError(
                f"{name} has the shape {array.shape}, and the policy takes {node.shape}.{self._which_env()}"
            )
        return array.reshape(node.shape)

    def _which_env(self) -> str:
        wrappers = self._module.wrappers
        text = ""
        if wrappers.part_of_env:
            text += f" It plays the env under {wrappers.part_of_env}, as the run's config has it."
        if wrappers.carried:
            text += f" It does the work of {', '.join(wrappers.carried)} itself. {ASK_FOR_WRAPPED}"
        return text


def _nested(parts: dict[tuple[Any, ...], Any]) -> Any:
    """Builds the dicts and tuples that have these values at these paths."""
    if () in parts:
        return parts[()]
    inner = {}
    for key in dict.fromkeys(path[0] for path in parts):
        inner[key] = _nested({path[1:]: each for path, each in parts.items() if path[0] == key})
    is_tuple = list(inner) == list(range(len(inner)))
    return tuple(inner.values()) if is_tuple else inner


@contextmanager
def own_code(config: Config, folder: RunFolder) -> Iterator[None]:
    """Lets the run's modules stand in for any of the same names: the caller's, or another run's."""
    if config.agent.is_all_ours:
        yield
        return
    names = {DEFINITIONS_MODULE}
    roots: list[str] = []
    if config.env.code:
        roots = code.import_roots(zipfile.Path(folder.code))
        names |= _top_level_names(folder.code, roots)
    theirs = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}
    path = list(sys.path)
    with tempfile.TemporaryDirectory() as scratch:
        sys.path[:0] = roots
        code.define(config.env.definitions, Path(scratch))
        try:
            yield
        finally:
            sys.path[:] = path + roots  # for what it imports only when it acts
            sys.modules.update(theirs)


def _top_level_names(archive: Path, roots: list[str]) -> set[str]:
    """Returns the names of the modules and packages that can be imported from the run's archive."""
    with zipfile.ZipFile(archive) as opened:
        files = [archive / name for name in opened.namelist() if name.endswith(".py")]
    names = set()
    for root in roots:
        for file in files:
            if file.is_relative_to(root):
                names.add(file.relative_to(root).parts[0].removesuffix(".py"))
    return names - {"harness"}


def trained_agent(config: Config, spec: Spec, policy: Policy) -> Agent:
    """Makes the agent on the CPU. Torch's thread count and the random streams stay as they were."""
    on_cpu = config.but(budget={"gpus": 0}, train={"threads": torch.get_num_threads()})
    with streams.borrowed():
        agent = agents.make(on_cpu, spec)
    agent.start_from(policy.weights)
    return agent


def portable(config: Config, spec: Spec, interface: Interface, policy: Policy) -> Portable:
    """Makes the policy for the raw env, or refuses if the env's wrappers do not allow one."""
    if interface.wrappers:
        interface.wrappers.require_no_obstacle()
    agent = trained_agent(config, spec, policy)
    return Portable(agent, spec, interface, config.env.frame_stack, policy.statistics)
