"""Does in torch what Gymnasium's wrappers did to observations and actions in training.

Every tensor has a batch axis. Observations are float32 on the way, or float64 where the env's were.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.envs.wrapping.conversions import ActionStep, Node
from harness.errors import Refused
from harness.rl.resizing import Resize

LUMINANCE = (0.2125, 0.7154, 0.0721)  # of red, green and blue, as GrayscaleObservation has them

Convert = Callable[[Tensor], Tensor]


@dataclass
class _Step:
    """What the nodes read and write during one step of an episode."""

    raw: Mapping[tuple[Any, ...], Tensor]
    memory: Any  # a tensor: the number of steps so far, and then each node's earlier frames
    next_frames: dict[int, Tensor] = field(default_factory=dict)  # by their first column in the memory


class ObservationConverter:
    """Turns the raw env's arrays into the parts that the agent was trained on."""

    def __init__(self, parts: Mapping[str, Node], statistics: Mapping[str, Any]) -> None:
        nodes = [node for part in parts.values() for node in part.walk()]
        self.raw = {tuple(node.path): node for node in nodes if node.kind == "raw"}
        self.resizes = any(node.kind == "resize" for node in nodes)
        self.memory_size = 1 if remembers(parts) else 0
        self._statistics = statistics
        self._parts = {name: self._build(node) for name, node in parts.items()}

    def __call__(
        self, raw: Mapping[tuple[Any, ...], Tensor], memory: Tensor | None
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """Returns the parts, and the memory for the next step. An episode's memory begins as zeros."""
        step = _Step(raw, memory)
        parts = {name: compute(step) for name, compute in self._parts.items()}
        if memory is None:
            return parts, None
        frames = [each for _, each in sorted(step.next_frames.items())]
        return parts, torch.cat([memory[:, :1] + 1, *frames], dim=1)

    def _build(self, node: Node) -> Callable[[_Step], Tensor]:
        sources = [self._build(each) for each in node.inputs]
        dtype = _float_type(node.dtype)
        if node.kind == "raw":
            return lambda step: step.raw[tuple(node.path)].to(dtype)
        if node.kind == "time":
            return lambda step: step.memory[:, :1] / node.numbers["limit"][0]
        if node.kind == "join":
            return lambda step: torch.cat([source(step).to(dtype) for source in sources], dim=1)
        if node.kind == "stack":
            return self._history(node, sources[0], node.shape[0] - 1)
        if node.kind == "delay":
            history = self._history(node, sources[0], int(node.numbers["steps"][0]))
            return lambda step: history(step)[:, 0]
        convert = self._normalize(node) if node.kind == "normalize" else CONVERTERS[node.kind](node)
        return lambda step: convert(sources[0](step)).to(dtype).reshape(-1, *node.shape)

    def _history(
        self, node: Node, source: Callable[[_Step], Tensor], earlier: int
    ) -> Callable[[_Step], Tensor]:
        """Stacks this many earlier frames before the newest, and makes room for them in the memory."""
        if not earlier:
            return lambda step: source(step)[:, None]
        frame = node.inputs[0]
        size = math.prod(frame.shape)
        columns = slice(self.memory_size, self.memory_size + earlier * size)
        self.memory_size = columns.stop
        padding = None
        if "padding" in node.numbers:
            padding = _constant(node.numbers["padding"], (size,), frame.dtype)

        def frames(step: _Step) -> Tensor:
            newest = source(step).reshape(-1, 1, size)
            held = step.memory[:, columns].reshape(-1, earlier, size).to(newest.dtype)
            begins = (step.memory[:, :1] == 0)[:, :, None]
            held = torch.where(begins, newest if padding is None else padding, held)
            stacked = torch.cat([held, newest], dim=1)
            step.next_frames[columns.start] = stacked[:, 1:].flatten(1).float()
            return stacked.reshape(-1, earlier + 1, *frame.shape)

        return frames

    def _normalize(self, node: Node) -> Convert:
        if f"{node.statistics}.mean" not in self._statistics:
            raise Refused(
                "The policy holds no statistics of the env's NormalizeObservation, so it cannot normalize "
                "as training did. They are kept under env.carry_state=true. With --wrapped, or wrapped=True "
                "in Python, you get a policy for observations that are already normalized."
            )
        dtype = _float_type(node.inputs[0].dtype)
        mean = torch.tensor(np.asarray(self._statistics[f"{node.statistics}.mean"]), dtype=dtype)
        variance = self._statistics[f"{node.statistics}.var"] + node.numbers["epsilon"][0]
        deviation = torch.tensor(np.asarray(np.sqrt(variance)), dtype=dtype)
        return lambda values: (values - mean) / deviation


def remembers(parts: Mapping[str, Node]) -> bool:
    """Says whether any part depends on earlier steps of its episode."""
    return any(node.kind in ("time", "stack", "delay") for part in parts.values() for node in part.walk())


def one_hot(entries: Tensor, starts: list[Any], counts: list[Any]) -> Tensor:
    """Replaces each entry of the last axis with a flag for each value that it can take."""
    flags = [
        entries[..., place, None] == torch.arange(int(start), int(start + count), dtype=entries.dtype)
        for place, (start, count) in enumerate(zip(starts, counts, strict=True))
    ]
    return torch.cat([each.float() for each in flags], dim=-1)


def action_converter(step: ActionStep) -> Convert:
    """Gives the function that does to a batch of actions what one wrapper did."""
    dtype = getattr(torch, step.dtype)
    if step.kind == "bin_centres":
        return _bin_centres(step)
    constants = {name: _constant(each, step.shape, step.dtype) for name, each in step.numbers.items()}
    if step.kind == "clip":
        return lambda actions: actions.maximum(constants["low"]).minimum(constants["high"]).to(dtype)
    return lambda actions: (actions * constants["factor"] + constants["offset"]).to(dtype)


def _bin_centres(step: ActionStep) -> Convert:
    bins = [int(each) for each in step.numbers["bins"]]
    centres = torch.tensor(step.numbers["centres"], dtype=torch.float64).to(getattr(torch, step.dtype))
    firsts = torch.tensor(list(accumulate(bins[:-1], initial=0)))
    counts = torch.tensor(bins)
    place_values = torch.tensor(_place_values(bins))

    def convert(actions: Tensor) -> Tensor:
        digits = actions.long()
        if digits.ndim == 1:  # One number holds the bins of all the entries.
            digits = digits[:, None] // place_values % counts
        return centres[digits + firsts]

    return convert


def _place_values(bins: list[int]) -> list[int]:
    return [math.prod(bins[place + 1 :]) for place in range(len(bins))]


def _float_type(dtype: str) -> torch.dtype:
    return torch.float64 if dtype == "float64" else torch.float32


def _constant(numbers: list[float], shape: tuple[int, ...], dtype: str) -> Tensor:
    return torch.tensor(numbers, dtype=_float_type(dtype)).reshape(shape if len(numbers) > 1 else ())


def _reshape(_: Node) -> Convert:
    return lambda values: values


def _cast(node: Node) -> Convert:
    dtype = np.dtype(node.dtype)
    narrow = torch.int64 if dtype.kind in "iu" else getattr(torch, dtype.name)
    return lambda values: values.to(narrow)


def _affine(node: Node) -> Convert:
    factor = _constant(node.numbers["factor"], node.shape, node.dtype)
    offset = _constant(node.numbers["offset"], node.shape, node.dtype)
    return lambda values: values * factor + offset


def _one_hot(node: Node) -> Convert:
    starts = node.numbers["starts"]
    counts = node.numbers["counts"]
    return lambda values: one_hot(values.reshape(-1, len(counts)), starts, counts)


def _grayscale(_: Node) -> Convert:
    """Converts in float64, since the sum for a grey pixel lies within rounding of a whole number."""
    weights = torch.tensor(LUMINANCE, dtype=torch.float64)

    def convert(pictures: Tensor) -> Tensor:
        shares = pictures.double() * weights
        return (shares[..., 0] + shares[..., 1] + shares[..., 2]).long()

    return convert


def _resize(node: Node) -> Convert:
    before = node.inputs[0].shape
    resize = Resize(before, node.shape)
    return lambda pictures: resize(pictures.reshape(-1, *before[:2], math.prod(before[2:])))


def _discretize(node: Node) -> Convert:
    bins = [int(each) for each in node.numbers["bins"]]
    edges = np.full((len(bins), max(bins)), np.inf)
    ends = list(accumulate(count - 1 for count in bins))
    for row, own in zip(edges, np.split(np.array(node.numbers["edges"]), ends[:-1]), strict=True):
        row[: len(own)] = own
    table = torch.tensor(edges, dtype=_float_type(node.inputs[0].dtype))
    last_bins = torch.tensor(bins, dtype=torch.float32) - 1
    place_values = torch.tensor(_place_values(bins), dtype=torch.float32)

    def convert(values: Tensor) -> Tensor:
        digits = (values[:, :, None] >= table).float().sum(dim=2).minimum(last_bins)
        return digits if node.shape else (digits * place_values).sum(dim=1)

    return convert


# Each gives the function for a node with one input. The result is then given the node's shape.
CONVERTERS: dict[str, Callable[[Node], Convert]] = {
    "affine": _affine,
    "cast": _cast,
    "discretize": _discretize,
    "grayscale": _grayscale,
    "one_hot": _one_hot,
    "reshape": _reshape,
    "resize": _resize,
}
