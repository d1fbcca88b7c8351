"""What the value losses share."""

from typing import Any

import numpy as np


def bootstrap(batch: dict[str, Any], gamma: float, next_values: np.ndarray) -> np.ndarray:
    discounts = np.float32(gamma) ** batch["n_step"].numpy().astype(np.float32)
    return batch["rewards"].numpy() + np.where(batch["terminateds"].numpy(), 0, discounts * next_values)


def huber(errors: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The weighted mean of Huber's loss, and its gradient."""
    clipped = np.minimum(np.maximum(errors, -1), 1)
    slopes = clipped * weights / len(errors)
    return float((slopes * (errors - clipped / 2)).sum()), slopes
