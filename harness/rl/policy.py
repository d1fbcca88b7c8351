"""A trained policy with all of its preprocessing: as one torch module, and in the caller's own process."""

import sys
import tempfile
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness import streams
from harness.config import DEFINITIONS_MODULE
from harness.config.agents import BuiltInConfig
from harness.config.schema import Config
from harness.envs import code
from harness.envs.spec import Interface, Part, Spec
from harness.rl import agent as agents
from harness.rl.agent import Agent
from harness.rl.features import CLIP, VECTOR
from harness.runs.folder import RunFolder
from harness.runs.policies import Policy


class Portable(torch.nn.Module):
    """Takes each part of the observation with a batch axis, and then a stack axis if frames are stacked."""

    def __init__(self, agent: Agent, spec: Spec, interface: Interface, frame_stack: int) -> None:
        super().__init__()
        self.networks, self._greedy = torch.nn.ModuleList(agent.modules()), agent.greedy
        self._spec, self._interface, self._frame_stack = spec, interface, frame_stack
        self._moments = (
            [torch.tensor(each) for each in agent.features.moments.as_affine()]
            if agent.features.moments
            else []
        )
        self._scales = {name: scale.factor for name, scale in agent.features.scales.items()}
        self.input_names = [".".join(["observation", *map(str, path)]) for path in interface.paths.values()]
        self.eval()

    def examples(self) -> tuple[torch.Tensor, ...]:
        lead = (2, self._frame_stack) if self._frame_stack > 1 else (2,)
        parts = self._spec.observation.values()
        return tuple(torch.zeros(*lead, *part.shape, dtype=getattr(torch, part.dtype)) for part in parts)

    def forward(self, *parts: torch.Tensor) -> torch.Tensor:
        inputs: dict[str, torch.Tensor] = {}
        columns = []
        for (name, part), given in zip(self._spec.observation.items(), parts, strict=True):
            if part.image:
                planes = given.float().reshape(given.shape[0], -1, *part.image[1:])
                inputs[f"image{len(inputs)}"] = planes.permute(0, 2, 3, 1, 4).flatten(3) * self._scales[name]
            else:
                columns.append(self._columns(given, part, self._interface.starts[name]))
        if columns:
            vector = torch.cat(columns, dim=1)
            if self._moments:
                vector = ((vector - self._moments[0]) * self._moments[1]).clamp(-CLIP, CLIP)
            inputs[VECTOR] = vector
        return self._to_env(self._greedy(inputs if len(inputs) > 1 else next(iter(inputs.values()))))

    def _columns(self, given: torch.Tensor, part: Part, starts: list[int]) -> torch.Tensor:
        if not part.categories:
            return given.float().reshape(given.shape[0], -1) * part.scale
        entries = given.reshape(given.shape[0], self._frame_stack, -1)
        one_hots = [
            entries[:, :, place, None] == torch.arange(start, start + count)
            for place, (start, count) in enumerate(zip(starts, part.categories, strict=True))
        ]
        return torch.cat([each.float() for each in one_hots], dim=2).flatten(1)

    def _to_env(self, actions: torch.Tensor) -> torch.Tensor:
        wanted, dtype = self._interface, getattr(torch, self._interface.action_dtype)
        flat = actions.reshape(actions.shape[0], -1)
        flat = flat * torch.tensor(wanted.scale).to(flat.dtype) + torch.tensor(wanted.offset).to(flat.dtype)
        if self._spec.actions.kind == "continuous":
            flat = flat if dtype.is_floating_point else flat.round()
            flat = flat.maximum(torch.tensor(wanted.low)).minimum(torch.tensor(wanted.high))
        return flat.to(dtype).reshape(actions.shape[0], *wanted.action_shape)


class Actor:
    """Call `reset` at each episode's start, and `act` with each observation as the env gives it."""

    def __init__(self, config: Config, spec: Spec, interface: Interface, policy: Policy) -> None:
        self.step = policy.step
        self._module = portable(config, spec, interface, policy)
        self._spec, self._paths, self._depth = spec, interface.paths, config.env.frame_stack
        self._frames: deque[list[np.ndarray]] = deque(maxlen=self._depth)

    def reset(self) -> None:
        self._frames.clear()

    def act(self, observation: Any) -> Any:
        """The greedy action, in the env's own action space."""
        parts = [
            np.array(reduce(getitem, self._paths[name], observation), part.dtype).reshape(part.shape)
            for name, part in self._spec.observation.items()
        ]
        self._frames.extend([parts] * (1 if self._frames else self._depth))
        stacks = [torch.from_numpy(np.stack(frames)) for frames in zip(*self._frames, strict=True)]
        with torch.no_grad():
            action = self._module(*(stack[None] if self._depth > 1 else stack for stack in stacks)).numpy()[0]
        return int(action) if self._spec.actions.kind == "discrete" else action


@contextmanager
def own_code(config: Config, folder: RunFolder) -> Iterator[None]:
    """Inside it, the run's modules stand in for any of the same names: the caller's, or another run's."""
    agent = config.agent
    if isinstance(agent, BuiltInConfig) and not (agent.module or agent.learner):
        yield
        return
    names, archive = {DEFINITIONS_MODULE}, str(folder.code)
    if config.env.code:
        tops = {
            name.partition("/")[0] for name in zipfile.ZipFile(archive).namelist() if name.endswith(".py")
        }
        names |= {top.removesuffix(".py") for top in tops} - {"harness"}
    theirs = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}
    path = list(sys.path)
    with tempfile.TemporaryDirectory() as scratch:
        sys.path[:0] = [archive] * bool(config.env.code)
        code.define(config.env.definitions, Path(scratch))
        try:
            yield
        finally:
            sys.path[:] = path + [archive] * bool(config.env.code)  # for what it imports only when it acts
            sys.modules.update(theirs)


def portable(config: Config, spec: Spec, interface: Interface, policy: Policy) -> Portable:
    """On the CPU. Torch's thread count and the random streams stay as the caller had them."""
    on_cpu = config.but(budget={"gpus": 0}, train={"threads": torch.get_num_threads()})
    with streams.borrowed():
        agent = agents.make(on_cpu, spec)
    agent.start_from(policy.weights)
    return Portable(agent, spec, interface, config.env.frame_stack)
