"""From stacked observations to a network's input: each image with its channels last, and one vector."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from harness.envs.spec import Part, Spec
from harness.replay.lane import Observation

VECTOR = "vector"

Inputs = torch.Tensor | dict[str, torch.Tensor]


class Features:
    """A single input is a bare tensor in a Box space. Several are a dict, in a Dict space.

    Every input is in memory of torch's own, which is always aligned alike: sums can differ with alignment.
    """

    def __init__(self, spec: Spec, frame_stack: int) -> None:
        self._images = {
            name: (part.image, part.scale) for name, part in spec.observation.items() if part.image
        }
        self._vectors = {name: part for name, part in spec.observation.items() if not part.image}
        shapes: dict[str, tuple[int, ...]] = {}
        for index, ((planes, height, width, channels), _) in enumerate(self._images.values()):
            shapes[f"image{index}"] = (height, width, frame_stack * planes * channels)
        if self._vectors:
            widths = (sum(part.categories or (math.prod(part.shape),)) for part in self._vectors.values())
            shapes[VECTOR] = (frame_stack * sum(widths),)
        self._names = list(shapes)
        boxes: dict[str, Any] = {name: spaces.Box(-np.inf, np.inf, shape) for name, shape in shapes.items()}
        self.space: spaces.Space[Any] = spaces.Dict(boxes) if len(boxes) > 1 else boxes[self._names[0]]

    def __call__(self, observations: Observation) -> Inputs:
        inputs = [_image(observations[name], *how) for name, how in self._images.items()]
        if self._vectors:
            columns = [_columns(observations[name], part) for name, part in self._vectors.items()]
            inputs.append(torch.cat([torch.from_numpy(each) for each in columns], dim=1))
        return inputs[0] if len(inputs) == 1 else dict(zip(self._names, inputs, strict=True))


def _image(stacks: np.ndarray, shape: tuple[int, int, int, int], scale: float) -> torch.Tensor:
    _, height, width, channels = shape
    # Moving whole pixels, still in their own dtype, is several times faster than moving channels as floats.
    pixel = np.dtype((np.void, channels * stacks.itemsize))
    planes = np.ascontiguousarray(stacks).reshape(len(stacks), -1, height, width, channels).view(pixel)
    pixels = np.empty((len(stacks), height, width, planes.shape[1]), pixel)
    for plane in range(planes.shape[1]):
        pixels[..., plane] = planes[:, plane, :, :, 0]
    return torch.from_numpy(pixels.view(stacks.dtype)).to(torch.float32, copy=True).mul_(scale)


def _columns(stacks: np.ndarray, part: Part) -> np.ndarray:
    if not part.categories:
        columns = stacks.reshape(len(stacks), -1).astype(np.float32)
        return columns if part.scale == 1 else columns * np.float32(part.scale)
    chosen = stacks.reshape(*stacks.shape[:2], -1) + np.cumsum((0, *part.categories[:-1]))
    one_hot = np.zeros((*stacks.shape[:2], sum(part.categories)), np.float32)
    np.put_along_axis(one_hot, chosen, 1, axis=2)
    return one_hot.reshape(len(stacks), -1)
