"""A trained policy in the caller's own process."""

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
from harness.envs.spec import Interface, Spec
from harness.rl import agent as agents
from harness.rl.portable import Portable
from harness.runs.folder import RunFolder
from harness.runs.policies import Policy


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
