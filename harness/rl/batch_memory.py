"""Memory for batches of pictures, used again once nothing refers to it.

Taken from the heap each time, such blocks leave gaps that the next does not fit, and the heap grows for
dozens of updates: further than the probe sees.
"""

import math
import weakref
from collections import deque

import numpy as np
import torch

from harness.kernels.program import ALIGNMENT, aligned

LEAST_BYTES = 2**20
MOST_IDLE = 6

_idle: deque[np.ndarray] = deque(maxlen=MOST_IDLE)


def empty(*shape: int) -> torch.Tensor:
    """Returns a tensor of float32, as `torch.empty` does."""
    size = 4 * math.prod(shape)
    if size < LEAST_BYTES:
        return torch.empty(shape, dtype=torch.float32)
    block = _take(size + ALIGNMENT)
    numbers = aligned(block)[:size].view(np.float32).reshape(shape)
    weakref.finalize(numbers, _idle.append, block)
    return torch.from_numpy(numbers)


def _take(size: int) -> np.ndarray:
    """Returns an idle block or a new one. A somewhat larger one will do, as for a rollout's short batch."""
    for _ in range(len(_idle)):
        block = _idle.popleft()
        if size <= len(block) < 4 * size:
            return block
        _idle.append(block)
    return np.empty(size, np.uint8)
