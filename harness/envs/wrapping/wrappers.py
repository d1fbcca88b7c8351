"""Finds out what the wrappers round an env do to its observations and actions, so that a policy can too.

An observation is followed as a tree of the same form, with a `Node` in place of each array.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.utils import create_zero_array

from harness.envs.wrapping.conversions import ActionStep, Node, Numbers, ObservationKind, Wrappers, part_at
from harness.envs.wrapping.layers import layers_of

MOST_NUMBERS = 2**16  # in one constant of a wrapper, since a run's record holds it as text
ATARI = "AtariPreprocessing"
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
CONVERTING_METHODS = {"observation", "observations", "action", "actions"}
PLAYING_METHODS = {"reset", "step"}
# Gymnasium's wrappers that leave a policy nothing to do. Sticky actions are the env's own noise.
HARMLESS = {
    "AddWhiteNoise",
    "ArrayConversion",
    "Autoreset",
    "ClipReward",
    "DictInfoToList",
    "HumanRendering",
    "JaxToNumpy",
    "JaxToTorch",
    "NormalizeReward",
    "NumpyToTorch",
    "ObstructView",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "RewardWrapper",
    "StickyAction",
    "TimeLimit",
    "TransformReward",
    "VectorRewardWrapper",
    "VectorWrapper",
    "VectorizeTransformReward",
    "Wrapper",
}
OBSTACLES = {
    "AddRenderObservation": "takes its pictures from the env's render()",
    "MaxAndSkipObservation": "takes several steps of the env for each action",
    ATARI: "takes several steps of the env for each action",
    "TransformAction": "changes actions with a function that a policy cannot hold",
    "TransformObservation": "changes observations with a function that a policy cannot hold",
}
OWN_CODE = "changes observations or actions with code that a policy cannot hold"


class _CannotCarry(Exception):
    """A policy cannot do what a wrapper does.

    The text completes a sentence that begins with the wrapper's name.
    """


def layers(env: Any) -> list[Any]:
    """Gives the wrappers from the outermost in, and last the raw env.

    For a vector of plain envs, those of its first env follow. An Atari game begins at its preprocessing,
    which reads the emulator and skips frames, and whose small pictures no one can take for the game's own.
    """
    found = [env]
    while not _is_atari_game(env):
        if isinstance(env, gymnasium.Wrapper | VectorWrapper):
            env = env.env
        elif isinstance(env, SyncVectorEnv):
            env = env.envs[0]
        else:
            break
        found.append(env)
    return found


def describe(env: Any, paths: Mapping[str, list[Any]]) -> Wrappers:
    """Describes an env's wrappers. `paths` lead to each part of the observation that the agent sees."""
    *wrapping, raw = layers(env)
    found = Wrappers(part_of_env=ATARI if _is_atari_game(raw) else None)
    hidden = [name for name in _hidden_wrappers(raw) if name not in HARMLESS]
    if hidden and not found.part_of_env:
        return Wrappers(obstacle=f"{hidden[0]} is out of reach inside {type(raw).__name__}")
    observation = _raw_tree(spaces_of(raw)[0], [])
    for depth, layer in reversed(list(enumerate(wrapping))):
        if isinstance(layer, SyncVectorEnv):
            continue
        name = type(layer).__name__
        try:
            observation = _follow(layer, depth, observation, found)
        except _CannotCarry as obstacle:
            return Wrappers(obstacle=f"{name} {obstacle}")
        except (AttributeError, LookupError, TypeError, ValueError) as error:  # No reason not to train.
            return Wrappers(obstacle=f"{name} does not work as the harness expects ({error!r:.100})")
    if found.carried:
        found.observation = {name: part_at(observation, path) for name, path in paths.items()}
    return found


def _follow(layer: Any, depth: int, observation: Any, found: Wrappers) -> Any:
    """Adds one wrapper to what is found, and returns the observation that it gives."""
    name = type(layer).__name__
    kind, own_methods = _gymnasium_kind(layer)
    if "Reward" in kind:
        found.rewards.append(name)
    if not own_methods and kind in HARMLESS:
        return observation
    is_vectorized = isinstance(getattr(layer, "wrapper", None), gymnasium.Wrapper)
    if not own_methods and is_vectorized:  # It applies a plain wrapper to each env's row.
        return _follow(layer.wrapper, depth, observation, found)
    if not own_methods and kind in OBSERVATION_WRAPPERS:
        found.carried.append(name)
        return OBSERVATION_WRAPPERS[kind](layer, observation, depth)
    if not own_methods and kind in ACTION_WRAPPERS:
        found.carried.append(name)
        found.actions.insert(0, ACTION_WRAPPERS[kind](layer))
        return observation
    if not own_methods and kind in OBSTACLES:
        raise _CannotCarry(OBSTACLES[kind])
    if kind not in HARMLESS or spaces_of(layer) != spaces_of(layer.env):
        raise _CannotCarry(OWN_CODE)
    found.unknown.append(name)
    return observation


def _gymnasium_kind(layer: Any) -> tuple[str, set[str]]:
    """Gives the name of the wrapper's nearest class that is Gymnasium's, and what its subclasses override."""
    methods = set(vars(layer)) & CONVERTING_METHODS
    for kind in type(layer).__mro__:
        is_gymnasiums = kind.__module__.startswith("gymnasium.")
        if is_gymnasiums and issubclass(kind, gymnasium.Wrapper | VectorWrapper):
            return kind.__name__, methods
        methods |= set(vars(kind)) & (CONVERTING_METHODS | PLAYING_METHODS)
    raise TypeError("it is no wrapper")


def _is_atari_game(env: Any) -> bool:
    return (
        isinstance(env, gymnasium.wrappers.AtariPreprocessing)
        and env.observation_space.shape != env.env.observation_space.shape
    )


def _hidden_wrappers(raw: Any) -> list[str]:
    """Names the wrappers that are in another process, or are of the old gym package."""
    if not isinstance(raw, AsyncVectorEnv):
        return [type(layer).__name__ for layer in layers_of(raw)[1:-1]]
    # A wrapped env is written as <TimeLimit<Maze instance>>, or with an id as <TimeLimit<Maze<Maze-v0>>>.
    names = re.findall(r"<(\w+)", raw.call("__str__")[0])
    has_id = raw.get_attr("spec")[0] is not None
    return names[: -2 if has_id else -1]


def spaces_of(env: Any) -> tuple[Any, Any]:
    """Gives the spaces of one env's observations and actions, also for a vector of envs."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def _raw_tree(space: spaces.Space[Any], path: list[Any]) -> Any:
    """Returns a tree with a raw `Node` for each array.

    None stands for a part that is no array, such as text.
    """
    if isinstance(space, spaces.Dict):
        parts: dict[Any, Any] = space.spaces
        return {
            key: _raw_tree(inner, [*path, key if type(key) is int else str(key)])
            for key, inner in parts.items()
        }
    if isinstance(space, spaces.Tuple):
        return tuple(_raw_tree(inner, [*path, place]) for place, inner in enumerate(space))
    if isinstance(space, ARRAY_SPACES):
        return Node(kind="raw", shape=space.shape or (), dtype=np.dtype(space.dtype).name, path=path)
    return None


def _map_arrays(function: Callable[[Node, list[Any]], Node], observation: Any, path: list[Any]) -> Any:
    if isinstance(observation, dict):
        return {key: _map_arrays(function, inner, [*path, key]) for key, inner in observation.items()}
    if isinstance(observation, tuple):
        return tuple(_map_arrays(function, inner, [*path, place]) for place, inner in enumerate(observation))
    return function(observation, path) if observation else None


def _numbers(**arrays: Any) -> Numbers:
    """Returns the arrays as flat lists. An infinity becomes a number that float32 and JSON both hold."""
    numbers = {}
    for name, array in arrays.items():
        flat = np.clip(np.asarray(array, np.float64).ravel(), -1e38, 1e38)
        if name in ("factor", "offset", "padding", "low", "high") and (flat == flat[0]).all():
            flat = flat[:1]
        if len(flat) > MOST_NUMBERS:
            raise _CannotCarry(f"has {len(flat):,} different constants, and a policy holds {MOST_NUMBERS:,}")
        numbers[name] = flat.tolist()
    return numbers


def _node(kind: ObservationKind, source: Node, shape: Any = None, dtype: Any = None, **arrays: Any) -> Node:
    """Returns a node with one input. Its shape and dtype are the source's unless they are given."""
    return Node(
        kind=kind,
        shape=source.shape if shape is None else tuple(map(int, shape)),
        dtype=np.dtype(source.dtype if dtype is None else dtype).name,
        inputs=[source],
        numbers=_numbers(**arrays),
    )


def _flat_pieces(space: spaces.Space[Any], observation: Any) -> list[Node]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [piece for key, inner in parts for piece in _flat_pieces(inner, observation[key])]
    if observation is None:
        raise _CannotCarry(f"flattens {space!r:.60}, which is no array that a policy could take")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return [_node("one_hot", observation, [np.sum(counts)], starts=space.start, counts=counts)]
    return [_node("reshape", observation, [math.prod(observation.shape)])]


def _flattened(space: spaces.Space[Any], observation: Any) -> Node:
    pieces = [piece for piece in _flat_pieces(space, observation) if piece.shape[0]]
    size = sum(piece.shape[0] for piece in pieces)
    dtype = np.result_type(*(piece.dtype for piece in pieces))
    return Node(kind="join", shape=(size,), dtype=dtype.name, inputs=pieces)


def _scale_factor(before: spaces.Box, after: spaces.Box) -> np.ndarray:
    """Gives the factor that takes one box's bounds to the other's. It is 1 where they are not finite."""
    widths = [box.high.astype(np.float64) - box.low for box in (before, after)]
    is_bounded = np.isfinite(widths[0]) & (widths[0] > 0)
    return np.divide(widths[1], widths[0], out=np.ones(before.shape), where=is_bounded)


def _flatten(layer: Any, observation: Any, _: int) -> Node:
    return _flattened(layer.env.observation_space, observation)


def _filter(layer: Any, observation: Any, _: int) -> Any:
    return layer.func(observation)


def _reshape(layer: Any, observation: Node, _: int) -> Node:
    return _node("reshape", observation, layer.observation_space.shape)


def _change_dtype(layer: Any, observation: Node, _: int) -> Node:
    return _node("cast", observation, dtype=layer.dtype)


def _grayscale(layer: Any, observation: Node, _: int) -> Node:
    return _node("grayscale", observation, layer.observation_space.shape)


def _resize(layer: Any, observation: Node, _: int) -> Node:
    return _node("resize", observation, layer.observation_space.shape)


def _rescale(layer: Any, observation: Node, _: int) -> Node:
    before = layer.env.observation_space
    factor = _scale_factor(before, layer.observation_space).astype(before.dtype)
    offset = layer.func(np.zeros(before.shape, before.dtype))
    dtype = np.result_type(observation.dtype, before.dtype)
    return _node("affine", observation, dtype=dtype, factor=factor, offset=offset)


def _normalize(layer: Any, observation: Node, depth: int) -> Node:
    stays_double = isinstance(layer, VectorEnv) and observation.dtype == "float64"
    node = _node("normalize", observation, dtype="f8" if stays_double else "f4", epsilon=layer.epsilon)
    node.statistics = f"{depth}.obs_rms"
    return node


def _discretize(layer: Any, observation: Node, _: int) -> Node:
    edges = np.concatenate(layer.bin_edges)
    return _node("discretize", observation, layer.observation_space.shape, "i8", bins=layer.bins, edges=edges)


def _stack_frames(layer: Any, observation: Any, _: int) -> Any:
    def stack(array: Node, path: list[Any]) -> Node:
        shape = (layer.stack_size, *array.shape)
        if layer.padding_type == "reset":
            return _node("stack", array, shape)
        return _node("stack", array, shape, padding=part_at(layer.padding_value, path))

    return _map_arrays(stack, observation, [])


def _delay(layer: Any, observation: Any, _: int) -> Any:
    zeros = create_zero_array(layer.observation_space)

    def delay(array: Node, path: list[Any]) -> Node:
        return _node("delay", array, steps=layer.delay, padding=part_at(zeros, path))

    return _map_arrays(delay, observation, []) if layer.delay else observation


def _add_time(layer: Any, observation: Any, _: int) -> Any:
    dtype = "float32" if layer.normalize_time else "int32"
    numbers = _numbers(limit=layer.max_timesteps if layer.normalize_time else 1)
    timed = layer._append_data_func(observation, Node(kind="time", shape=(1,), dtype=dtype, numbers=numbers))
    if not layer.flatten:
        return timed
    inner = layer.env.observation_space
    parts = layer._append_data_func(getattr(inner, "spaces", inner), spaces.Box(0, 1))
    return _flattened(spaces.Dict(parts) if isinstance(parts, dict) else spaces.Tuple(parts), timed)


def _action_step(kind: Any, layer: Any, **arrays: Any) -> ActionStep:
    space = layer.env.action_space
    return ActionStep(kind=kind, shape=space.shape, dtype=space.dtype.name, numbers=_numbers(**arrays))


def _clip_action(layer: Any) -> ActionStep:
    return _action_step("clip", layer, low=layer.env.action_space.low, high=layer.env.action_space.high)


def _rescale_action(layer: Any) -> ActionStep:
    before = layer.action_space
    offset = layer.func(np.zeros(before.shape, before.dtype))
    return _action_step("affine", layer, factor=_scale_factor(before, layer.env.action_space), offset=offset)


def _discretize_action(layer: Any) -> ActionStep:
    return _action_step("bin_centres", layer, bins=layer.bins, centres=np.concatenate(layer.bin_centers))


# Each takes a wrapper, the observation under it and its depth, and gives the observation over it.
OBSERVATION_WRAPPERS: dict[str, Callable[[Any, Any, int], Any]] = {
    "DelayObservation": _delay,
    "DiscretizeObservation": _discretize,
    "DtypeObservation": _change_dtype,
    "FilterObservation": _filter,
    "FlattenObservation": _flatten,
    "FrameStackObservation": _stack_frames,
    "GrayscaleObservation": _grayscale,
    "NormalizeObservation": _normalize,
    "RescaleObservation": _rescale,
    "ReshapeObservation": _reshape,
    "ResizeObservation": _resize,
    "TimeAwareObservation": _add_time,
}
ACTION_WRAPPERS: dict[str, Callable[[Any], ActionStep]] = {
    "ClipAction": _clip_action,
    "DiscretizeAction": _discretize_action,
    "RescaleAction": _rescale_action,
}
