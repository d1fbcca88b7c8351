"""Puts `agent.config` into an RLlib config. RLlib would take a mistyped key in silence."""

import difflib
import inspect
from typing import Any

from harness.config.agents import StockConfig
from harness.envs.code import find
from harness.errors import Refused

# RLlib's setters, for the settings that are more than an attribute.
SETTERS = ("rl_module", "multi_agent", "learners", "env_runners", "training", "evaluation", "callbacks")
OURS = {"env": "env.id", "env_config": "env.kwargs", "num_env_runners": "train.runners", "seed": "seed"}
OURS |= {"num_envs_per_env_runner": "train.envs"}


def apply_settings(rllib: Any, settings: StockConfig) -> None:
    values: dict[str, Any] = _resolve(settings.config) | ({"lr": settings.lr} if settings.lr else {})
    setters = {key: name for name in SETTERS for key in inspect.signature(getattr(rllib, name)).parameters}
    if "capacity" in values.get("replay_buffer_config", {}):
        raise Refused("The planner sets RLlib's buffer size. Use replay.capacity for it.")
    for key, value in values.items():
        if key in OURS:
            raise Refused(f"The harness sets agent.config.{key}. Use {OURS[key]} for it.")
        if key in setters:
            getattr(rllib, setters[key])(
                **{key: set(value) if key == "policies" and isinstance(value, list) else value}
            )
        elif hasattr(rllib, key):
            rllib.update_from_dict({key: value})
        else:
            close = difflib.get_close_matches(key, [*vars(rllib), *setters], n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise Refused(f"RLlib's {settings.algorithm} has no setting {key}, given in agent.config.{hint}")


def _resolve(value: Any) -> Any:
    """`{_object_: module:name}` stands for that function, class or object."""
    if isinstance(value, list):
        return [_resolve(item) for item in value]
    if not isinstance(value, dict):
        return value
    if set(value) == {"_object_"}:
        return find("agent.config", value["_object_"])
    return {key: _resolve(item) for key, item in value.items()}
