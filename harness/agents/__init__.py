"""DQN, PPO, SAC and TD3, over RLlib's modules and losses. Each can be subclassed: see docs/own-agent.md."""

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING, Any

from harness.agents.lean_import import import_rllib
from harness.util import closed_ray

os.environ.update(closed_ray.QUIET | closed_ray.LOOPBACK)

if TYPE_CHECKING:
    from harness.agents.dqn import Dqn as Dqn
    from harness.agents.ppo import Ppo as Ppo
    from harness.agents.sac import Sac as Sac
    from harness.agents.td3 import Td3 as Td3


def __getattr__(name: str) -> Any:
    """Returns the agent class of this name, from the module with that name in lower case.

    Each is imported only at its first use, with its part of RLlib.
    """
    module = f"{__name__}.{name.lower()}"
    if not (name.isalnum() and name.istitle() and importlib.util.find_spec(module)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_rllib()
    return getattr(importlib.import_module(module), name)
