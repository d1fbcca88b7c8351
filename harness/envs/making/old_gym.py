"""Adapts envs and spaces of the old `gym` package through Shimmy, if `gym` has been imported."""

import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import gymnasium


def is_old(kind: Any) -> bool:
    return (
        "gym" in sys.modules
        and isinstance(kind, type)
        and issubclass(kind, sys.modules["gym"].Env)
        and not issubclass(kind, gymnasium.Env)
    )


def factory_of(name: str) -> Callable[..., Any] | None:
    """Returns the constructor for an id that only `gym` has registered, and None for any other.

    `gym.make` itself cannot wrap an env from before 0.26.
    """
    bare = name.rpartition(":")[2]
    if "gym" not in sys.modules or bare in gymnasium.registry:
        return None
    spec = sys.modules["gym"].envs.registry.get(bare)
    if not spec:
        return None
    kind = spec.entry_point if callable(spec.entry_point) else pkgutil.resolve_name(spec.entry_point)

    def factory(**arguments: Any) -> Any:
        return kind(**spec.kwargs | arguments)

    vars(factory)["max_episode_steps"] = spec.max_episode_steps
    return factory


def adapted(env: Any) -> Any:
    """Returns an env of the old package as a Gymnasium env, and any other as it is."""
    if not is_old(type(env)):
        return env
    import shimmy

    takes = inspect.signature(env.unwrapped.reset).parameters
    if "seed" in takes and "return_info" not in takes:
        return shimmy.GymV26CompatibilityV0(env=env)
    if "seed" in takes:  # In gym 0.22 to 0.25, a reset seeds the env, and `seed` is on its way out.
        env.seed = lambda seed: env.reset(seed=seed)
    elif not hasattr(env, "seed"):
        env.seed = lambda seed: setattr(env, "np_random", gymnasium.utils.seeding.np_random(seed)[0])
    return shimmy.GymV21CompatibilityV0(env=env)


def convert_spaces(env: Any) -> None:
    """Replaces the spaces of a Gymnasium env that kept those of the old package."""
    if "gym" not in sys.modules:
        return
    for name in ("observation_space", "action_space"):
        space = getattr(env, name)
        if isinstance(space, sys.modules["gym"].Space) and not isinstance(space, gymnasium.Space):
            from shimmy.openai_gym_compatibility import _convert_space

            setattr(env, name, _convert_space(space))
