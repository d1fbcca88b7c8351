"""The term that keeps an actor near given actions, as in TD3+BC, in torch and compiled.

It is each row's squared distance from the stored action, times that row's weight in the batch's column
`imitation`. It is scaled by the mean size of the critic's values, so that one weight suits any rewards.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from harness.agents.updates.graph import Graph, Node

COLUMN = "imitation"
METRIC = "imitation_loss"


def loss(batch: dict[str, Any], chosen: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns the term for the actor's `chosen` actions, which the critic gives these `values`."""
    distances = (chosen - batch["actions"]).square().mean(dim=1)
    return values.detach().abs().mean() * (batch[COLUMN] * distances).mean()


def add_gradient(
    graph: Graph,
    outputs: Node,
    taken: Node,
    values: Sequence[Node],
    gradient: np.ndarray,
    *,
    needs_tanh: bool,
) -> None:
    """Adds the term's gradient to `gradient`, which is at the actor's `outputs`.

    A row of those begins with the action, or with what gives it through tanh. The lowest of `values` counts.
    """
    graph.add(
        "imitate",
        outputs.values,
        taken.values,
        graph.input(COLUMN),
        values[0].values,
        values[-1].values,
        *taken.values.shape,
        outputs.values.shape[1],
        needs_tanh,
        gradient,
        *graph.metrics(METRIC),
    )
