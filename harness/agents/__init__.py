"""DQN, PPO, SAC and TD3 on RLlib's modules, and TD7. Each can be subclassed: see docs/own-agent.md."""

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING, Any

from harness.agents.lean_import import import_rllib
from harness.config.agents import KINDS, PlainConfig
from harness.util import closed_ray

os.environ.update(closed_ray.QUIET | closed_ray.LOOPBACK)

if TYPE_CHECKING:
    from harness.agents.dqn import Dqn as Dqn
    from harness.agents.ppo import Ppo as Ppo
    from harness.agents.sac import Sac as Sac
    from harness.agents.td3 import Td3 as Td3
    from harness.agents.td7 import Td7 as Td7


def __getattr__(name: str) -> Any:
    """Returns the agent class of this name, from the module with that name in lower case.

    Each is imported only at its first use, with any part of RLlib that it needs.
    """
    module = f"{__name__}.{name.lower()}"
    if not (name.isalnum() and name.istitle() and importlib.util.find_spec(module)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not issubclass(KINDS.get(name.lower(), object), PlainConfig):
        import_rllib()
    return getattr(importlib.import_module(module), name)
