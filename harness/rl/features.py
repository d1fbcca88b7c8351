"""From stacked observations to a network's input: each image with its channels last, and one vector."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from harness.envs.spec import Part, Spec, mask_of
from harness.errors import Refused
from harness.job.devices import CPU
from harness.kernels import pictures
from harness.replay.observations import Observation
from harness.rl import batch_memory
from harness.rl.scales import Scale
from harness.util.trees import State

CLIP = 10.0
# In a policy, these come before the name of a part that is not scaled by its bounds.
SCALE = "$scale."
OFFSET = "$scale.offset."


class Moments:
    """A running mean and variance."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._mean = np.empty(shape, np.float32)
        self._factor = np.empty(shape, np.float32)
        self.load({"count": np.zeros(()), "mean": np.zeros(shape), "variance": np.ones(shape)})

    def add(self, values: np.ndarray) -> None:
        count = self._state["count"]
        mean = self._state["mean"]
        variance = self._state["variance"]
        share = len(values) / (count + len(values))
        shift = values.mean(axis=0, dtype=np.float64) - mean
        variance = (1 - share) * (variance + share * shift**2) + share * values.var(axis=0, dtype=np.float64)
        self.load({"count": count + len(values), "mean": mean + share * shift, "variance": variance})

    def standardize(self, values: np.ndarray) -> np.ndarray:
        return self.rescale(values - self._mean)

    def rescale(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(values * self._factor, -CLIP), CLIP)

    def as_affine(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns what `standardize` subtracts, and then multiplies by. Both change in place."""
        return self._mean, self._factor

    def save(self) -> dict[str, np.ndarray]:
        return self._state

    def load(self, state: dict[str, np.ndarray]) -> None:
        self._state = {name: np.asarray(value) for name, value in state.items()}
        self._mean[...] = self._state["mean"]
        self._factor[...] = 1 / np.sqrt(self._state["variance"] + 1e-8)


VECTOR = "vector"

Inputs = Any  # a tensor, or a dict of them


class Features:
    """Turns observations into a network's input. Call it with a batch of them.

    A single input is a bare tensor in a Box space. Several are a dict, in a Dict space.
    Every input is aligned as memory of torch's own is: sums can differ with alignment.
    """

    def __init__(self, spec: Spec, frame_stack: int, normalize: bool, device: torch.device = CPU) -> None:
        _require_known_channels(spec)
        self._device = device
        self._is_on_cpu = device == CPU
        self._parts = spec.inputs
        self._frame_stack = frame_stack
        self._images = {name: part.image for name, part in spec.observation.items() if part.image}
        self.scales = {
            name: Scale(part)
            for name, part in spec.inputs.items()
            if part.image or (part.scaling == "observed" and not normalize)
        }
        self.is_measuring = True  # Evaluation must leave the scales as they are.
        self._vectors = {name: part for name, part in spec.inputs.items() if not part.image}
        shapes: dict[str, tuple[int, ...]] = {}
        for index, (planes, height, width, channels) in enumerate(self._images.values()):
            shapes[f"image{index}"] = (height, width, frame_stack * planes * channels)
        if self._vectors:
            widths = (sum(part.categories or (math.prod(part.shape),)) for part in self._vectors.values())
            shapes[VECTOR] = (frame_stack * sum(widths),)
        self.shapes = shapes
        self._names = list(shapes)
        boxes: dict[str, Any] = {name: spaces.Box(-np.inf, np.inf, shape) for name, shape in shapes.items()}
        self.space: spaces.Space[Any] = spaces.Dict(boxes) if len(boxes) > 1 else boxes[self._names[0]]
        self.is_one_vector = not self._images
        self.moments = Moments(shapes[VECTOR]) if normalize and self._vectors else None
        self.unscaled_part = None if self.scales else _unscaled_part(spec)

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of the one input, without its batch axis."""
        if len(self.shapes) > 1:
            raise Refused(f"This env gives several inputs, so use features.shapes: {self.shapes}.")
        return self.shapes[self._names[0]]

    def __call__(self, observations: Observation | np.ndarray) -> Inputs:
        """Gives the network's input for a batch. An observation of one part may come as a bare array."""
        if not isinstance(observations, dict):
            observations = self._from_array(observations)
        if self.unscaled_part is not None and self._is_on_cpu:  # The usual case is quicker this way.
            return torch.from_numpy(self.for_kernels(observations)).clone()
        return self._inputs(observations, for_kernels=False)

    def save_scales(self) -> State:
        return {name: scale.save() for name, scale in self.scales.items()}

    def load_scales(self, stored: State) -> None:
        """Restores the scales. A part with none stored was trained with the factor that its bounds give."""
        for name, scale in self.scales.items():
            if name in stored:
                scale.load(stored[name])
            else:
                scale.fix(scale.declared)

    def scale_weights(self) -> dict[str, np.ndarray]:
        """Gives what a policy holds of the scales: those that the bounds do not tell."""
        weights = {}
        for name, scale in self.scales.items():
            if scale.factor != scale.declared:
                weights[SCALE + name] = np.array(scale.factor)
            if scale.offset:
                weights[OFFSET + name] = np.array(scale.offset)
        return weights

    def fix_scales(self, weights: Mapping[str, np.ndarray]) -> None:
        """Keeps the scales that a policy was trained with."""
        for name, scale in self.scales.items():
            scale.fix(float(weights.get(SCALE + name, scale.declared)), float(weights.get(OFFSET + name, 0)))

    def mask(self, observations: Observation) -> torch.Tensor | None:
        """Returns whether each choice of each group is allowed in `observations`, or None without masks."""
        mask = mask_of(observations)
        return None if mask is None else torch.tensor(mask, device=self._device)

    def for_kernels(self, observations: Observation) -> Inputs:
        """Returns the same input as a call does, except that the vector stays an array."""
        if self.unscaled_part is None:
            return self._inputs(observations, for_kernels=True)
        stacks = observations[self.unscaled_part]
        vector = stacks.reshape(len(stacks), -1).astype(np.float32, copy=False)
        return self.moments.standardize(vector) if self.moments else vector

    def stack_shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape of one env's frame stack of this part."""
        return self._frame_stack, *self._parts[name].shape

    def measured_vector(self, observations: Observation) -> np.ndarray:
        """Returns what `vector` does, once the scales have taken in these observations."""
        self._measure(observations)
        return self.vector(observations)

    def vector(self, observations: Observation) -> np.ndarray:
        """Returns all parts but the images as one vector, before any normalization."""
        columns = [
            _columns(observations[name], part, self.scales.get(name)) for name, part in self._vectors.items()
        ]
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=1)

    def _from_array(self, given: Any) -> Observation:
        """Names the array, and gives it a stack axis if it has only one frame."""
        array = np.asarray(given)
        (name, part), *others = self._parts.items()
        if self._frame_stack == 1 and array.ndim and array.shape[1:] == part.shape:
            array = array[:, None]
        if others or array.shape[1:] != (self._frame_stack, *part.shape):
            forms = ", ".join(
                f"{key!r}: (rows, {', '.join(map(str, (self._frame_stack, *each.shape)))})"
                for key, each in self._parts.items()
            )
            raise Refused(
                f"features() was given an array of shape {np.shape(given)}. Give it the `observations` of "
                "explore(), a transition or a replay's batch. Those are a dict of arrays, with a row for "
                f"each env or step and then an axis for env.frame_stack: {{{forms}}}."
            )
        return {name: array.astype(np.int64) if part.categories else array}

    def _measure(self, observations: Observation) -> None:
        if self.is_measuring:
            for name, scale in self.scales.items():
                scale.measure(observations[name])

    def _inputs(self, observations: Observation, *, for_kernels: bool) -> Inputs:
        inputs: list[Any] = []
        self._measure(observations)
        for name, shape in self._images.items():
            inputs.append(_scaled_image(observations[name], shape, self.scales[name], self._device))
        if self._vectors:
            vector = self.vector(observations)
            if self.moments:
                vector = self.moments.standardize(vector)
            inputs.append(vector if for_kernels else torch.from_numpy(vector).to(self._device, copy=True))
        return inputs[0] if len(inputs) == 1 else dict(zip(self._names, inputs, strict=True))


def _unscaled_part(spec: Spec) -> str | None:
    """Returns the name of the observation's only part, if that has floats and a network takes it as it is."""
    (name, part), *others = spec.inputs.items()
    if others or part.image or part.categories:
        return None
    return name if part.dtype.startswith("float") and part.scale == 1 else None


def _require_known_channels(spec: Spec) -> None:
    for name, part in spec.inputs.items():
        if part.needs_channels:
            raise Refused(
                f"{name} is a picture of shape {part.shape}, which does not say where its channels are. Set "
                f"env.channels=first if it has {part.shape[-3]} of them, or env.channels=last if it has "
                f"{part.shape[-1]}."
            )


def _scaled_image(
    stacks: np.ndarray, shape: tuple[int, int, int, int], scale: Scale, device: torch.device
) -> torch.Tensor:
    if scale.offset:
        return _image(stacks, shape, 1.0, device).sub_(scale.offset).mul_(scale.factor)
    return _image(stacks, shape, scale.factor, device)


def _image(
    stacks: np.ndarray, shape: tuple[int, int, int, int], scale: float, device: torch.device
) -> torch.Tensor:
    """Returns scaled floats, channels last. Bytes go to a GPU as they are, at a quarter of the size."""
    _, height, width, channels = shape
    planes = stacks.reshape(len(stacks), -1, height * width, channels)
    if device == CPU and stacks.dtype == np.uint8:
        images = batch_memory.empty(len(stacks), height, width, planes.shape[1] * channels)
        pictures.weave(planes, scale, images.numpy())
        return images
    if planes.shape[1] > 1:
        pixels = np.empty((len(stacks), height * width, planes.shape[1], channels), stacks.dtype)
        # A channel at a time is several times faster than one permuting copy.
        for plane, channel in np.ndindex(planes.shape[1], channels):
            pixels[:, :, plane, channel] = planes[:, plane, :, channel]
        planes = pixels
    images = torch.from_numpy(planes.reshape(len(stacks), height, width, -1)).to(device)
    return images.to(torch.float32, copy=True).mul_(scale)


def _columns(stacks: np.ndarray, part: Part, scale: Scale | None) -> np.ndarray:
    if not part.categories:
        columns = stacks.reshape(len(stacks), -1).astype(np.float32, copy=False)
        if scale:
            return (columns - np.float32(scale.offset)) * np.float32(scale.factor)
        return columns if part.scale == 1 else columns * np.float32(part.scale)
    chosen = stacks.reshape(*stacks.shape[:2], -1) + np.cumsum((0, *part.categories[:-1]))
    one_hot = np.zeros((*stacks.shape[:2], sum(part.categories)), np.float32)
    np.put_along_axis(one_hot, chosen, 1, axis=2)
    return one_hot.reshape(len(stacks), -1)
