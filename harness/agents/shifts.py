"""Random shifts of pictures, as in DrQ (Kostrikov et al. 2020)."""

import numpy as np
import torch
from torch import Tensor

from harness.envs.checks.pictures import MIN_IMAGE_SIDE
from harness.errors import Refused
from harness.rl.features import VECTOR, Features, Inputs


def require_pictures(features: Features, pixels: int, key: str) -> None:
    """Refuses shifts that have no picture to move, or that could move one wholly out of view."""
    sides = [min(shape[:2]) for name, shape in features.shapes.items() if name != VECTOR]
    if not sides:
        raise Refused(
            f"{key}={pixels} would do nothing, since the env has no pictures. Only an array with sides of "
            f"{MIN_IMAGE_SIDE} or more counts as one. Leave the key out."
        )
    if pixels >= min(sides):
        raise Refused(f"{key}={pixels} must be less than a picture's shortest side, which is {min(sides)}.")


def shifted(inputs: Inputs, pixels: int, rng: np.random.Generator) -> Inputs:
    """Returns a network's inputs with each picture moved by up to `pixels` along each of its axes."""
    if not isinstance(inputs, dict):
        return _shifted_pictures(inputs, pixels, rng)
    return {
        name: each if name == VECTOR else _shifted_pictures(each, pixels, rng)
        for name, each in inputs.items()
    }


def _shifted_pictures(pictures: Tensor, pixels: int, rng: np.random.Generator) -> Tensor:
    """Moves all frames of a stack alike, and repeats the edges.

    It is not compiled: torch copies a pixel's channels at once, which is seven times as fast.
    """
    count, height, width, channels = pictures.shape
    down, across = torch.from_numpy(rng.integers(-pixels, pixels + 1, (2, count, 1)))
    rows = (torch.arange(height) + down).clamp(0, height - 1) + height * torch.arange(count)[:, None]
    columns = (torch.arange(width) + across).clamp(0, width - 1)
    sources = (rows[:, :, None] * width + columns[:, None, :]).to(pictures.device)
    return pictures.reshape(-1, channels).index_select(0, sources.flatten()).view(pictures.shape)
