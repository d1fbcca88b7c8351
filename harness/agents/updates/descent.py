"""An optimizer's step, and a target network's, as parts of a program."""

import numpy as np
import torch

from harness.agents.adam import TINY, Adam
from harness.agents.updates.graph import Graph, own_numbers
from harness.kernels.program import chunks


class Descent:
    def __init__(self, optimizer: Adam) -> None:
        self.optimizer, self.norm = optimizer, np.zeros(1, np.float32)
        self._gradients = {each: own_numbers(torch.zeros_like(each)) for each in optimizer.parameters}
        self._rates = np.zeros(2, np.float32)

    def gradient(self, parameter: torch.Tensor) -> np.ndarray:
        return self._gradients[parameter]

    def prepare(self, lr: float) -> None:
        """Before each run of a program that has the step."""
        self._rates[:] = self.optimizer.count_update(lr)

    def step(self, graph: Graph) -> None:
        optimizer, gradients = self.optimizer, list(self._gradients.values())
        groups = [
            [place for place in places if optimizer.parameters[place].requires_grad]
            for places in optimizer.groups or [list(range(len(gradients)))]
        ]
        sums, factors = graph.empty(sum(chunks(each.size) for each in gradients)), graph.empty(len(groups))
        ends = [0]
        for places in groups:
            ends.append(ends[-1])
            for gradient in (gradients[place] for place in places):
                graph.add_each("squares", gradient.size, gradient, gradient.size, sums[ends[-1] :])
                ends[-1] += chunks(gradient.size)
        graph.add(
            "clipping", sums, np.array(ends[1:]), len(groups), float(optimizer.clip), factors, self.norm
        )
        for group, places in enumerate(groups):
            for place in places:
                state = [
                    own_numbers(each[place])
                    for each in (optimizer.parameters, optimizer.means, optimizer.squares)
                ]
                size, shared = (
                    gradients[place].size,
                    (factors[group:], self.norm, self._rates, optimizer.eps, TINY),
                )
                graph.add_each("adam", size, *state, gradients[place], size, *shared)
        graph.weights_changed()


def move_targets(graph: Graph, module: torch.nn.Module, share: float) -> None:
    for online, target in module.get_target_network_pairs():  # type: ignore[operator]
        for source, follower in zip(online.parameters(), target.parameters(), strict=True):
            size = source.numel()
            graph.add_each("follow", size, own_numbers(follower), own_numbers(source), size, float(share))
