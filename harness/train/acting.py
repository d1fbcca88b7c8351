"""A trained policy in the caller's own process."""

from collections import deque
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch

from harness.agents import base
from harness.agents.portable import Portable
from harness.config.schema import Config
from harness.envs.spec import Interface, Spec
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


def portable(config: Config, spec: Spec, interface: Interface, policy: Policy) -> Portable:
    """On the CPU. Torch's thread count and random stream stay as the caller had them."""
    on_cpu = config.but(budget={"gpus": 0}, train={"threads": torch.get_num_threads()})
    with torch.random.fork_rng(devices=[]):
        agent = base.make(on_cpu, spec)
    agent.start_from(policy.weights)
    return Portable(agent, spec, interface, config.env.frame_stack)
