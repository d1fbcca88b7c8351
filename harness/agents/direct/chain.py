"""A run of fully connected layers, forwards and backwards."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from harness.agents.adam import Adam

aten: Any = torch.ops.aten
# Each activation, and how it scales a gradient given its own output. Both work in place.
ACTIVATIONS: dict[type, tuple[Callable[..., Any], Callable[..., Any]]] = {
    nn.ReLU: (torch.relu_, lambda g, out: aten.threshold_backward.grad_input(g, out, 0, grad_input=g)),
    nn.Tanh: (torch.tanh_, lambda g, out: aten.tanh_backward.grad_input(g, out, grad_input=g)),
}
ACTIVATION_NAMES = ("relu", "tanh")

# The input, and then each layer's output.
Trace = list[torch.Tensor]


@dataclass(slots=True)
class _Layer:
    weight: torch.Tensor
    transposed: torch.Tensor
    bias: torch.Tensor
    gradients: tuple[torch.Tensor, ...]
    activation: tuple[Callable[..., Any], Callable[..., Any]] | None = None


class Chain:
    def __init__(self, *networks: nn.Module, optimizer: Adam | None = None) -> None:
        """The networks run one after another. Their gradients go to `optimizer`."""
        self._layers: list[_Layer] = []
        for part in (part for network in networks for part in network.modules()):
            if isinstance(part, nn.Linear):
                gradients = tuple(map(optimizer.gradient_of, (part.weight, part.bias))) if optimizer else ()
                weight = part.weight.detach()
                self._layers.append(_Layer(weight, weight.t(), part.bias.detach(), gradients))
            elif not any(part.children()):
                self._layers[-1].activation = ACTIVATIONS[type(part)]

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        for layer in self._layers:
            inputs = torch.addmm(layer.bias, inputs, layer.transposed)
            if layer.activation:
                layer.activation[0](inputs)
        return inputs

    def trace(self, inputs: torch.Tensor) -> Trace:
        trace = [inputs]
        for layer in self._layers:
            trace.append(torch.addmm(layer.bias, trace[-1], layer.transposed))
            if layer.activation:
                layer.activation[0](trace[-1])
        return trace

    def learn(self, trace: Trace, gradient: torch.Tensor) -> torch.Tensor:
        """From the output's gradient, sets the weights'. Returns that before the first activation."""
        return self._back(trace, gradient, to_weights=True)

    def through(self, trace: Trace, gradient: torch.Tensor) -> torch.Tensor:
        """From the output's gradient to the input's, leaving the weights' as they are."""
        return self.to_input(self._back(trace, gradient, to_weights=False))

    def to_input(self, first_gradient: torch.Tensor) -> torch.Tensor:
        return torch.mm(first_gradient, self._layers[0].weight)

    def _back(self, trace: Trace, gradient: torch.Tensor, *, to_weights: bool) -> torch.Tensor:
        for index in reversed(range(len(self._layers))):
            layer = self._layers[index]
            if layer.activation:
                layer.activation[1](gradient, trace[index + 1])
            if to_weights:
                torch.mm(gradient.t(), trace[index], out=layer.gradients[0])
                torch.sum(gradient, 0, out=layer.gradients[1])
            if index:
                gradient = torch.mm(gradient, layer.weight)
        return gradient
