"""Puts the passes of torch modules, forwards and backwards, into one program."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import nn

from harness.agents.distributions import FORBIDDEN
from harness.agents.encoders import Joined, WithAction
from harness.job.replay import as_array
from harness.kernels.program import Memory, Program, steps

ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "squash"}

# A parameter's numbers, or those of its gradient or of a copy, as one vector in the order of its memory.
Numbers = Callable[[torch.Tensor], np.ndarray]


def own_numbers(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().as_strided((tensor.numel(),), (1,)).numpy()


@dataclass(eq=False)
class Node:
    """An input, or a layer's output. A picture has its channels last."""

    values: np.ndarray
    layer: Any = None
    activation: str | None = None
    inputs: tuple["Node", ...] = ()  # A linear layer takes several as if they were joined.
    norm: Any = None  # a LayerNorm before the activation
    standardized: tuple[Any, ...] = ()  # the start of that norm's struct

    def follows(self, other: "Node") -> bool:
        return self is other or any(each.follows(other) for each in self.inputs)


Seen = dict[str, Node]  # the parts of an observation, named as in Features


class Graph(Program):
    def __init__(self, rows: int, memory: Memory, weights: Numbers = own_numbers) -> None:
        super().__init__(memory)
        self.rows, self.weights = rows, weights
        self.outputs: dict[str, np.ndarray] = {}
        self.inputs: list[tuple[str, str, np.ndarray]] = []
        self._nodes: dict[object, Node] = {}

    def given(self, name: str, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        """An input with a row for each of the batch's."""
        self.inputs.append((name, "", self.empty(self.rows, *shape, dtype=dtype)))
        return self.inputs[-1][2]

    def seen(self, name: str, shapes: Mapping[str, tuple[int, ...]]) -> Seen:
        """Pictures are read where they are, and all else is copied in."""
        found = {}
        for part, shape in shapes.items():
            found[part] = Node((self.placeholder if len(shape) == 3 else self.empty)(self.rows, *shape))
            self.inputs.append((name, part, found[part].values))
        return found

    def reported(self, *names: str) -> list[np.ndarray]:
        """A place for each of these single numbers."""
        self.outputs |= {name: self.empty(1) for name in names}
        return [self.outputs[name] for name in names]

    def feed(self, batch: Mapping[str, Any]) -> None:
        for name, part, place in self.inputs:
            if type(given := batch[name]) is not np.ndarray:
                given = as_array(given[part] if isinstance(given, dict) else given)
            if place.ndim == 4:
                self.bind(place, given)
            else:
                place[...] = given

    def encode(self, encoder: nn.Module, seen: Seen, *actions: Node) -> Node:
        if isinstance(encoder, WithAction):
            observed = [self.encode(encoder.observation, seen)] if encoder.observation else seen.values()
            return self.chain(encoder.joint, *observed, *actions)
        if isinstance(encoder, Joined):
            named = zip(encoder.config.parts, encoder.parts, strict=True)
            parts = [self.chain(part, *([seen[name]] if name else seen.values())) for name, part in named]
            return self._layer(encoder.join, "relu", encoder.norm, tuple(parts))
        return self.chain(encoder, *seen.values())

    def chain(self, network: nn.Module, *inputs: Node, then: str | None = None) -> Node:
        """Through layers that follow one another. `then` is an activation for the last."""
        layers: list[list[Any]] = []
        for part in network.modules():
            if isinstance(part, nn.Linear | nn.Conv2d):
                layers.append([part, then, None])
            elif isinstance(part, nn.LayerNorm):
                layers[-1][2] = part
            elif type(part) in ACTIVATIONS:
                layers[-1][1] = ACTIVATIONS[type(part)]
        for layer, activation, norm in layers:
            inputs = (self._layer(layer, activation, norm, inputs),)
        return inputs[0]

    def forbid(self, scores: np.ndarray, mask: str) -> None:
        """Gives the lowest score to each choice that the input of this name does not allow."""
        allowed = self.given(mask, scores.shape[1], dtype=bool)
        self.add("forbid", scores, allowed, steps(scores)[0], *scores.shape, FORBIDDEN)

    def weights_changed(self) -> None:
        """So that no pass from before is used again."""
        self._nodes.clear()

    def slopes_like(self, *nodes: Node) -> dict[Node, np.ndarray]:
        return {node: self.empty(*node.values.shape) for node in nodes}

    def learn(self, slopes: dict[Node, np.ndarray], gradients: Numbers) -> None:
        """From these outputs' slopes to the gradient of each layer that leads to them."""
        for node, slope in self._back(dict(slopes), lambda each: each.layer, gradients):
            flat = slope.reshape(-1, slope.shape[-1])
            gradient = gradients(node.layer.weight).reshape(flat.shape[1], -1)
            self.column_sums(flat, gradients(node.layer.bias))
            if isinstance(node.layer, nn.Conv2d):
                patches = _patches(node.inputs[0].values, node.layer).transpose(3, 4, 5, 0, 1, 2)
                turned = self.empty(*patches.shape[:3], len(gradient))
                self.long_product(patches, flat, turned)
                self.copy(turned.reshape(gradient.shape[::-1]).T, gradient)
            else:
                for each, columns in _joined(node.inputs):
                    self.product(flat.T, each.values.reshape(self.rows, -1), gradient[:, columns])

    def slope_at(self, wanted: Node, slopes: dict[Node, np.ndarray]) -> np.ndarray:
        """From these outputs' slopes to an earlier node's, leaving the gradients as they are."""
        list(self._back(slopes := dict(slopes), lambda each: each.follows(wanted), until=wanted))
        return slopes[wanted]

    def _layer(self, layer: Any, activation: str | None, norm: Any, inputs: tuple[Node, ...]) -> Node:
        if (layer, inputs) not in self._nodes:
            weight, bias = self._matrix(layer), self.weights(layer.bias)
            if isinstance(layer, nn.Conv2d):
                patches = _patches(inputs[0].values, layer)
                self.product(patches, weight.T, values := self.empty(*patches.shape[:3], len(weight)), bias)
            else:
                values = self.empty(self.rows, len(weight))
                for each, columns in _joined(inputs):
                    flat = each.values.reshape(self.rows, -1)
                    self.product(flat, weight[:, columns].T, values, bias, adds=columns.start > 0)
            kept: tuple[Any, ...] = ()
            if norm:
                kept = (
                    self.empty(*values.shape),
                    self.empty(self.rows),
                    self.weights(norm.weight),
                    *values.shape,
                )
                self.add("layer_norm", *kept, values, self.weights(norm.bias), norm.eps)
            if activation:
                self.add_each(activation, values.size, values, None, values.size)
            self._nodes[layer, inputs] = Node(values, layer, activation, inputs, norm, kept)
        return self._nodes[layer, inputs]

    def _back(
        self,
        slopes: dict[Node, np.ndarray],
        needs: Callable[[Node], object],
        gradients: Numbers | None = None,
        until: Node | None = None,
    ) -> Iterator[tuple[Node, np.ndarray]]:
        """Adds to `slopes` the nodes that need one. Yields each layer, and the slope of its product."""
        for node in (each for each in reversed(self._nodes.values()) if each in slopes and each is not until):
            slope, weight = slopes[node], self._matrix(node.layer)
            if node.activation:
                self.add_each(f"{node.activation}_back", slope.size, node.values, slope, slope.size)
            if norm := node.norm:
                own = map(gradients, (norm.weight, norm.bias)) if gradients else (None, None)
                self.add("layer_norm_back", *node.standardized, slope, *own)
            yield node, slope
            for each, columns in (pair for pair in _joined(node.inputs) if needs(pair[0])):
                if not (adds := each in slopes):
                    slopes |= self.slopes_like(each)
                if isinstance(node.layer, nn.Conv2d):
                    self._convolve_back(node.layer, slope, slopes[each])
                else:
                    self.product(slope, weight[:, columns], slopes[each].reshape(self.rows, -1), adds=adds)

    def _convolve_back(self, layer: Any, slope: np.ndarray, input_slope: np.ndarray) -> None:
        """In pieces of the kernel that are no wider than its stride, so that no piece overlaps itself."""
        self.add_each("fill", input_slope.size, input_slope, input_slope.size, 0.0)
        patches, (height, width), stride = _patches(input_slope, layer), layer.kernel_size, layer.stride[1]
        weight, channels = self._matrix(layer).reshape(layer.out_channels, height, -1), layer.in_channels
        lines = patches.reshape(*patches.shape[:4], -1)
        pieces = [slice(at, at + stride * channels) for at in range(0, width * channels, stride * channels)]
        pairs = [(weight[:, row, piece], lines[..., row, piece]) for row in range(height) for piece in pieces]
        self.add_products(slope, pairs)

    def _matrix(self, layer: Any) -> np.ndarray:
        assert layer.weight.movedim(1, -1).is_contiguous()
        return self.weights(layer.weight).reshape(len(layer.weight), -1)


def _joined(inputs: tuple[Node, ...]) -> Iterator[tuple[Node, slice]]:
    start = 0
    for each in inputs:
        yield each, slice(start, start := start + each.values.size // len(each.values))


def _patches(pictures: np.ndarray, layer: Any) -> np.ndarray:
    """A view: picture, the output's row and column, and then the kernel's row, column and channel."""
    (count, *sides, channels), (whole, down, across, deep) = pictures.shape, pictures.strides
    each_axis = zip(sides, layer.kernel_size, layer.stride, strict=True)
    outputs = [(side - kernel) // stride + 1 for side, kernel, stride in each_axis]
    strides = whole, down * layer.stride[0], across * layer.stride[1], down, across, deep
    return as_strided(pictures, (count, *outputs, *layer.kernel_size, channels), strides)
