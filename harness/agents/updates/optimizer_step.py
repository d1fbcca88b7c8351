"""An optimizer's step, and a target network's, as parts of a program."""

from typing import Any

import numpy as np
import torch

from harness.agents.adam import TINY, Adam
from harness.agents.updates.graph import Graph, own_numbers
from harness.kernels.program import chunks


class OptimizerStep:
    """Holds the gradients of one optimizer's parameters, and adds its step to a graph."""

    def __init__(self, optimizer: Adam) -> None:
        self.optimizer = optimizer
        self.norm = np.zeros(1, np.float32)  # of the last step's gradient, before clipping
        self._gradients = {each: own_numbers(torch.zeros_like(each)) for each in optimizer.parameters}
        self._rates = np.zeros(2, np.float32)

    def gradient(self, parameter: torch.Tensor) -> np.ndarray:
        return self._gradients[parameter]

    def prepare(self, lr: float) -> None:
        """Counts an update and sets its rates. Call it before each run of a program that has the step."""
        self._rates[:] = self.optimizer.count_update(lr)

    def add_to(self, graph: Graph) -> None:
        """Adds the clipping of the gradients, and then Adam's step for all that is not frozen."""
        groups = self._trained_groups()
        factors = self._add_clipping(graph, groups)
        for number, places in enumerate(groups):
            for place in places:
                self._add_adam(graph, place, factors[number:])
        graph.weights_changed()

    def _trained_groups(self) -> list[list[int]]:
        """Returns the places of the parameters that are not frozen, for each group that is clipped as one."""
        parameters = self.optimizer.parameters
        groups = self.optimizer.groups or [list(range(len(parameters)))]
        return [[place for place in places if parameters[place].requires_grad] for places in groups]

    def _add_clipping(self, graph: Graph, groups: list[list[int]]) -> np.ndarray:
        """Adds the gradients' norms, and returns where each group's clipping factor will be."""
        gradients = list(self._gradients.values())
        sums = graph.empty(sum(chunks(each.size) for each in gradients))
        factors = graph.empty(len(groups))
        used = 0
        ends = []
        for places in groups:
            for place in places:
                gradient = gradients[place]
                graph.add_each("squares", gradient.size, gradient, gradient.size, sums[used:])
                used += chunks(gradient.size)
            ends.append(used)
        clip = float(self.optimizer.clip)
        graph.add("clipping", sums, np.array(ends), len(groups), clip, factors, self.norm)
        return factors

    def _add_adam(self, graph: Graph, place: int, factor: np.ndarray) -> None:
        optimizer = self.optimizer
        parameter = optimizer.parameters[place]
        gradient = self._gradients[parameter]
        graph.add_each(
            "adam",
            gradient.size,
            own_numbers(parameter),
            own_numbers(optimizer.means[place]),
            own_numbers(optimizer.squares[place]),
            gradient,
            gradient.size,
            factor,
            self.norm,
            self._rates,
            float(optimizer.eps),
            TINY,
        )


def move_targets(graph: Graph, module: Any, tau: float) -> None:
    """Adds a Polyak step of each target network towards its online one."""
    for online, target in module.get_target_network_pairs():
        for source, follower in zip(online.parameters(), target.parameters(), strict=True):
            size = source.numel()
            graph.add_each("polyak", size, own_numbers(follower), own_numbers(source), size, float(tau))
