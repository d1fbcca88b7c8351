"""Plays an export beside the run's own policy, and refuses one that acts differently."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch

from harness.envs.pool import EnvPool
from harness.envs.spec import MASK, Part
from harness.envs.wrapping.conversions import ASK_FOR_WRAPPED
from harness.errors import Refused
from harness.replay.observations import Observation
from harness.rl.agent import Agent
from harness.rl.evaluation import Evaluator
from harness.rl.portable import Portable
from harness.util import seeds, streams

MOST_STEPS = 200
MOST_WATCHED_STEPS = 1000  # A wrapper of the user's own may act only now and then.
LEAST_STEPS = 32
MOST_ENTRIES = 2**21  # of all the observations, which keeps the check of a large picture short
TOLERANCE = 1e-3
LEAST_TOLERANCE = 1e-6
MOST_RESIZED_SHARE = 0.01  # of pixels that differ, since builds of OpenCV round a few of them differently
MOST_TIED_SHARE = 0.02  # of steps
TIE_TRIALS = 32
TIE_NOISE = 1e-4

Frame = TypeVar("Frame")
Arrays = list[np.ndarray]
Play = Callable[[Arrays], Arrays]  # from an export's inputs to its outputs, each with a batch axis


@dataclass(frozen=True)
class Step:
    raw: Arrays  # what the raw env gave, in the order of the export's inputs
    seen: Observation  # what the agent got for it
    action: Arrays  # what the raw env then got


Episode = list[Step]


def play_in_env(module: Portable, evaluator: Evaluator, pool: EnvPool, seed: int) -> list[Episode]:
    """Plays the run's own policy through the env's real wrappers, and notes what passes under them."""
    paths = [list(path) for path in module.converter.raw]
    records = []

    def watch(seen: Observation) -> None:
        records.append((seen, pool.call_evaluation_env("watch_raw", paths, module.action_paths)))

    evaluator.make_env()
    pool.call_evaluation_env("watch_raw", paths, module.action_paths)
    steps = _steps_to_play(module)
    episodes: list[Episode] = []
    while sum(map(len, episodes)) < steps:
        records.clear()
        evaluator.play(seeds.derive(seed, seeds.Stream.EVALUATION, len(episodes)), steps // 2, watch)
        episodes.append(_episode(module, records))
    return episodes


def play_drawn(module: Portable, agent: Agent) -> list[Episode]:
    """Shows the run's own policy random observations, where there is no env and no wrapper to carry."""
    generator = np.random.default_rng(0)
    spec = module.spec
    frames: list[Observation] = []
    episode = []
    state = None
    for _ in range(_steps_to_play(module)):
        raw = {name: _drawn(module, agent, name, part, generator) for name, part in spec.inputs.items()}
        seen = {name: _as_agent_sees(module, name, array) for name, array in raw.items()}
        if MASK in spec.observation:
            seen[MASK] = generator.random(spec.observation[MASK].shape) < 0.7
            seen[MASK][spec.actions.firsts] = True
        frames = _pushed(frames, seen, module.frame_stack)
        stacks = {name: np.stack([frame[name] for frame in frames])[None] for name in seen}
        with streams.borrowed(), agent.evaluating():
            actions, state = agent.play(stacks, state)
        chosen = torch.tensor(actions.astype(spec.actions.dtype))
        episode.append(Step(list(raw.values()), seen, [each.numpy()[0] for each in module.for_env(chosen)]))
    return [episode]


@torch.no_grad()
def require_same(module: Portable, play: Play, episodes: list[Episode], beat: Callable[[], None]) -> None:
    """Refuses an export that sees or acts otherwise than the run's own policy did in these episodes."""
    steps = [step for episode in episodes for step in episode]
    sizes = [np.abs(part).max(axis=0) for part in zip(*(step.action for step in steps), strict=True)]
    ties = 0
    for step, inputs, actions in _replayed(module, play, episodes):
        beat()
        given = list(map(torch.from_numpy, inputs))
        parts, _ = module.observe(given)
        _require_same_observation(module, parts, step.seen)
        if _are_close(actions, step.action, sizes):
            continue
        ties += 1
        if ties > MOST_TIED_SHARE * len(steps) or not _is_tie(module, given, [actions, step.action], sizes):
            raise Refused(
                f"The policy would not play as it does in `eval`. It gave the action {_shown(actions)} where "
                f"the env got {_shown(step.action)} from the run's own policy. {_cause(module)}"
            )


def in_torch(module: Portable) -> Play:
    """Plays the module itself, as `load_policy` does."""

    def play(inputs: Arrays) -> Arrays:
        outputs = module(*map(torch.from_numpy, inputs))
        return [each.numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]

    return play


def _steps_to_play(module: Portable) -> int:
    entries = sum(math.prod(node.shape) for node in module.converter.raw.values()) * module.frame_stack
    most = MOST_WATCHED_STEPS if module.wrappers.unknown else MOST_STEPS
    return max(LEAST_STEPS, min(most, MOST_ENTRIES // max(1, entries)))


def _episode(module: Portable, records: list[tuple[Observation, dict[str, Any]]]) -> Episode:
    """Pairs each observation with the action that followed it."""
    counts = [len(raw["actions"]) for _, raw in records]
    if counts != [0] + [1] * (len(records) - 1):
        raise Refused(f"The raw env did not take one step for each of the policy's actions. {_cause(module)}")
    episode = []
    for (seen, raw), (_, following) in pairwise(records):
        arrays = []
        for array, node in zip(raw["observation"], module.converter.raw.values(), strict=True):
            if np.size(array) != math.prod(node.shape):
                raise Refused(f"The raw env's observation does not fit its space. {_cause(module)}")
            arrays.append(np.asarray(array, node.dtype).reshape(node.shape))
        episode.append(Step(arrays, seen, following["actions"][0]))
    return episode


def _replayed(module: Portable, play: Play, episodes: list[Episode]) -> Iterator[tuple[Step, Arrays, Arrays]]:
    """Yields each step, with the export's inputs and the actions that it gave for them."""
    count = len(module.action_names)
    for episode in episodes:
        frames: list[Arrays] = []
        state = [np.zeros((1, module.state_size), np.float32)] if module.state_size else []
        for step in episode:
            frames = _pushed(frames, step.raw, module.frame_stack)
            inputs = [np.stack(each) for each in zip(*frames, strict=True)]
            if module.frame_stack > 1:
                inputs = [stack[None] for stack in inputs]
            if MASK in step.seen:
                inputs.append(np.array(step.seen[MASK][None]))
            inputs += state
            outputs = play(inputs)
            state = outputs[count:]
            yield step, inputs, [each[0] for each in outputs[:count]]


def _pushed(frames: list[Frame], newest: Frame, depth: int) -> list[Frame]:
    """Returns the stack with its newest frame. An episode's first frame stands in for those before it."""
    return [*frames[1:], newest] if frames else [newest] * depth


def _require_same_observation(module: Portable, parts: dict[str, torch.Tensor], seen: Observation) -> None:
    for name, stack in parts.items():
        found = stack[0, -1].numpy()
        differs = ~np.isclose(found, seen[name], rtol=TOLERANCE, atol=TOLERANCE)
        if differs.mean() > (MOST_RESIZED_SHARE if module.converter.resizes else 0):
            raise Refused(
                f"The policy would not see what it sees in `eval`. It makes {_shown([found[differs]])} of "
                f"the raw env's {name}, where the agent got {_shown([seen[name][differs]])}. {_cause(module)}"
            )


def _are_close(actions: Arrays, wanted: Arrays, sizes: Sequence[np.ndarray]) -> bool:
    """Says whether choices are equal, and numbers equal up to a small share of the largest one played."""
    for found, other, size in zip(actions, wanted, sizes, strict=True):
        if found.size != other.size:
            return False
        tolerance = max(TOLERANCE * np.max(size), LEAST_TOLERANCE) if found.dtype.kind == "f" else 0
        if not np.allclose(found.ravel(), other.ravel(), rtol=0, atol=tolerance):
            return False
    return True


def _is_tie(module: Portable, given: list[torch.Tensor], pair: list[Arrays], sizes: Arrays) -> bool:
    """Says whether noise of the size of rounding, in the network's input, leads to each of two actions."""
    inputs = module.network_inputs(module.observe(given)[0])
    generator = torch.Generator().manual_seed(0)

    def shaken(values: Any) -> Any:
        if isinstance(values, dict):
            return {key: shaken(each) for key, each in values.items()}
        return values + TIE_NOISE * torch.randn(values.shape, generator=generator)

    reached = []
    for _ in range(TIE_TRIALS):
        noisy = shaken(inputs)
        reached.append([each.numpy()[0] for each in module.act(noisy, given)[0]])
    return all(any(_are_close(each, action, sizes) for each in reached) for action in pair)


def _cause(module: Portable) -> str:
    wrappers = module.wrappers
    if wrappers.unknown:
        return f"A policy cannot hold what {' or '.join(wrappers.unknown)} does. {ASK_FOR_WRAPPED}"
    cause = (
        "An agent's greedy() must be in torch alone, draw nothing at random, and keep nothing between calls "
        "but its `state`."
    )
    if wrappers.carried:
        return f"{cause} If it does so, the cause is in {' or '.join(wrappers.carried)}. {ASK_FOR_WRAPPED}"
    return cause


def _shown(arrays: Arrays) -> str:
    return ", ".join(np.array2string(np.asarray(each), precision=4, threshold=6) for each in arrays)


def _drawn(
    module: Portable, agent: Agent, name: str, part: Part, generator: np.random.Generator
) -> np.ndarray:
    """Draws one part of a raw observation, in about the range that the networks were trained on."""
    values: np.ndarray
    if part.categories:
        values = generator.integers(part.categories) + module.interface.starts[name]
    elif name in agent.features.scales:
        scale = agent.features.scales[name]
        values = scale.offset + generator.random(part.shape) / scale.factor
    elif np.dtype(part.dtype).kind == "f":
        values = generator.normal(size=part.shape)
    else:
        values = generator.random(part.shape) / part.scale + 0.5
    return np.reshape(values, part.shape).astype(part.dtype)


def _as_agent_sees(module: Portable, name: str, raw: np.ndarray) -> np.ndarray:
    interface = module.interface
    seen = np.array(np.clip(raw, *interface.limits[name]) if name in interface.limits else raw, raw.dtype)
    if name in interface.zeroed:
        seen[interface.zeroed[name]] = 0
    if module.spec.inputs[name].categories:
        seen -= np.reshape(interface.starts[name], seen.shape)
    return seen
