"""DQN, PPO, SAC and TD3, over RLlib's modules and losses. Each can be subclassed: see docs/own-agent.md."""

import importlib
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
    """Each is imported at its first use, with its part of RLlib."""
    if name not in ("Dqn", "Ppo", "Sac", "Td3"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_rllib()
    return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
