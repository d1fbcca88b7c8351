"""Makes the vector env that a config names, with its wrappers."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from harness.config.schema import ATARI, PRESET_WRAPPER, EnvConfig
from harness.envs import served
from harness.envs.making import construct, decoded, factory_of, wrapped
from harness.envs.making.ids import registered_id
from harness.errors import CannotMakeEnv

WRAPPERS = " With env.vector=true, wrappers are vector wrappers, such as those of gymnasium.wrappers.vector."
PREPROCESSING = {"noop_max": 30, "frame_skip": 4, "screen_size": 84, "grayscale_obs": True}  # its defaults


def make_vector(config: EnvConfig, count: int) -> VectorEnv[Any, Any, Any]:
    arguments = decoded("env.kwargs", served.kwargs_of(config))
    wrappers = list(config.wrappers)
    if "num_envs" in arguments:
        raise CannotMakeEnv("A vector env gets num_envs from train.envs. Set that in place of env.kwargs.")
    first = wrappers[0]["_target_"] if wrappers else None
    is_preprocessed = config.id.startswith(ATARI) and first == PRESET_WRAPPER
    if is_preprocessed:
        arguments = _atari_arguments(arguments, wrappers.pop(0))
    if config.id.startswith(ATARI) and config.score == "own":  # ale-py would clip them by default.
        arguments = {"reward_clipping": False} | arguments
    env = construct(config, lambda: _construct(config.id, count, arguments))
    _require_vector(env, config.id, count)
    if is_preprocessed and not wrappers:  # One frame, and not a stack of one.
        env.single_observation_space = gymnasium.spaces.Box(0, 255, env.observation_space.shape[2:], np.uint8)
    for wrapper in wrappers:
        env = wrapped(env, [wrapper], WRAPPERS)
        _require_vector(env, str(wrapper["_target_"]), count)
    return env


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    try:
        return AutoresetMode(env.metadata.get("autoreset_mode"))
    except ValueError:
        raise CannotMakeEnv(
            'The vector env must say how it resets. Set its metadata["autoreset_mode"] to NEXT_STEP, '
            "SAME_STEP or DISABLED of gymnasium.vector.AutoresetMode."
        ) from None


def _construct(name: str, count: int, arguments: dict[str, Any]) -> Any:
    factory = factory_of(name)
    if factory:
        return factory(num_envs=count, **arguments)
    return gymnasium.make_vec(
        registered_id(name), count, vectorization_mode="vector_entry_point", **arguments
    )


def _require_vector(env: Any, name: str, count: int) -> None:
    if not isinstance(env, VectorEnv):
        raise CannotMakeEnv(f"{name} gives a {type(env).__name__}, and env.vector=true needs a VectorEnv.")
    has_spaces = hasattr(env, "single_observation_space") and hasattr(env, "single_action_space")
    steps_all = getattr(env, "num_envs", None) == count and getattr(env, "batch_size", count) == count
    if not (has_spaces and steps_all):
        raise CannotMakeEnv(
            f"{name} must step all {count:,} envs at once, and set num_envs, single_observation_space and "
            "single_action_space when it is made."
        )


def _atari_arguments(given: dict[str, Any], wrapper: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments with which ale-py's vector env does AtariPreprocessing's work itself.

    Stacking and clipping stay ours.
    """
    unknown = sorted(wrapper.keys() - {"_target_", *PREPROCESSING})
    if unknown:
        raise CannotMakeEnv(
            f"With env.vector=true, AtariPreprocessing takes no {unknown[0]}. Set env.wrappers=[], and give "
            "AtariVectorEnv's own arguments in env.kwargs."
        )
    asked = PREPROCESSING | wrapper
    width, height = np.broadcast_to(np.asarray(asked["screen_size"]), 2).tolist()
    fixed = {
        "img_width": width,
        "img_height": height,
        "stack_num": 1,
        "noop_max": asked["noop_max"],
        "grayscale": asked["grayscale_obs"],
        "frameskip": 1,
    }
    clashes = sorted(key for key in fixed if key in given and given[key] != fixed[key])
    if clashes:
        raise CannotMakeEnv(f"AtariPreprocessing decides env.kwargs.{clashes[0]}. Leave one of the two out.")
    defaults = {"reward_clipping": False, "use_fire_reset": False}
    return defaults | given | fixed | {"frameskip": asked["frame_skip"]}
