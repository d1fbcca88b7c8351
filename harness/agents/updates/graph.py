"""Puts the passes of torch modules, forwards and backwards, into one program."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import nn

from harness.agents.distributions import FORBIDDEN
from harness.agents.encoders import Joined, WithAction
from harness.errors import Refused
from harness.job.replay import as_array
from harness.kernels.program import Activation, Memory, Program, steps

ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh"}
FORWARD = {"relu": Activation.RELU, "tanh": Activation.TANH}
BACKWARD = {"relu": Activation.RELU_BACKWARD, "tanh": Activation.TANH_BACKWARD}
# The containers of these packages only run their layers in order. Any other may do what it likes with them.
OWN_PACKAGES = ("ray.rllib.core.models.", "harness.agents.")

# A parameter's numbers, or those of its gradient or of a copy, as one vector in the order of its memory.
Numbers = Callable[[torch.Tensor], np.ndarray]
Padding = tuple[int, int, int, int]  # left, right, top and bottom, as in torch
NO_PADDING = (0, 0, 0, 0)
MOST_JOINED_COLUMNS = 32  # Up to here, copying inputs costs less than a second pass over the output.


def own_numbers(tensor: torch.Tensor) -> np.ndarray:
    """Returns the tensor's memory as a vector."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).numpy()


@dataclass
class Block:
    """A linear layer or a convolution, with what follows it."""

    layer: Any
    norm: Any = None  # a LayerNorm before the activation
    activation: str | None = None
    padding: Padding = NO_PADDING  # of a convolution's input


@dataclass(eq=False)
class Node:
    """An input, or a block's output. A picture has its channels last."""

    values: np.ndarray
    layer: Any = None
    activation: str | None = None
    inputs: tuple["Node", ...] = ()  # A linear layer takes several as if they were joined.
    norm: Any = None
    norm_fields: tuple[Any, ...] = ()  # with which both of that norm's structs begin
    padding: Padding = NO_PADDING

    def follows(self, other: "Node") -> bool:
        """Says whether this is the other node, or is computed from it."""
        return self is other or any(each.follows(other) for each in self.inputs)


ObservationNodes = dict[str, Node]  # the parts of an observation, named as in Features
Gradients = dict[Node, np.ndarray]  # of the loss, with respect to each node's values


class Graph(Program):
    """A program for batches with this many rows. `weights` says where it reads each parameter."""

    def __init__(self, rows: int, memory: Memory, weights: Numbers = own_numbers) -> None:
        super().__init__(memory)
        self.rows = rows
        self.weights = weights
        self.outputs: dict[str, np.ndarray] = {}
        # Each input's name in the batch, its name among an observation's parts, and its array.
        self.inputs: list[tuple[str, str, np.ndarray]] = []
        self._nodes: dict[object, Node] = {}
        self._joined: dict[tuple[Node, ...], np.ndarray] = {}
        # A batch of padded pictures is large, so all of one shape take turns in one array.
        self._padded_arrays: dict[tuple[int, ...], np.ndarray] = {}
        self._padded_last: dict[tuple[int, ...], tuple[Node, Padding]] = {}

    def input(self, name: str, *shape: int, dtype: Any = np.float32) -> np.ndarray:
        """Returns the array into which `feed` copies the batch's column of this name."""
        array = self.empty(self.rows, *shape, dtype=dtype)
        self.inputs.append((name, "", array))
        return array

    def observation(self, name: str, shapes: Mapping[str, tuple[int, ...]]) -> ObservationNodes:
        """Returns an input for each part of an observation. Pictures are read in place, and not copied."""
        nodes = {}
        for part, shape in shapes.items():
            is_picture = len(shape) == 3
            array = self.placeholder(self.rows, *shape) if is_picture else self.empty(self.rows, *shape)
            self.inputs.append((name, part, array))
            nodes[part] = Node(array)
        return nodes

    def metrics(self, *names: str) -> list[np.ndarray]:
        """Returns an output of one number for each name."""
        self.outputs |= {name: self.empty(1) for name in names}
        return [self.outputs[name] for name in names]

    def feed(self, batch: Mapping[str, Any]) -> None:
        """Gives the inputs their values for the next run."""
        for name, part, array in self.inputs:
            given = batch[name]
            if type(given) is not np.ndarray:
                given = as_array(given[part] if isinstance(given, dict) else given)
            if array.ndim == 4:
                self.bind(array, given)
            else:
                array[...] = given

    def encode(self, encoder: nn.Module, observation: ObservationNodes, *actions: Node) -> Node:
        """Adds the forward pass of one of the encoders in `harness.agents.encoders`."""
        if isinstance(encoder, WithAction):
            if encoder.observation:
                return self.chain(encoder.joint, self.encode(encoder.observation, observation), *actions)
            return self.chain(encoder.joint, *observation.values(), *actions)
        if isinstance(encoder, Joined):
            encoded = []
            for name, part in zip(encoder.config.parts, encoder.parts, strict=True):
                inputs = [observation[name]] if name else list(observation.values())
                encoded.append(self.chain(part, *inputs))
            if not encoder.join:
                return encoded[0]
            return self._forward(Block(encoder.join, encoder.norm, "relu"), tuple(encoded))
        return self.chain(encoder, *observation.values())

    def chain(self, network: nn.Module, *inputs: Node, then: str | None = None) -> Node:
        """Adds the forward pass of layers that follow one another. `then` is an activation for the last.

        It refuses a layer that the kernels do not have.
        """
        blocks = _blocks(network)
        if then:
            assert not blocks[-1].activation
            blocks[-1].activation = then
        for block in blocks:
            inputs = (self._forward(block, inputs),)
        return inputs[0]

    def forbid(self, scores: np.ndarray, mask: str) -> None:
        """Gives the lowest score to each choice that the input of this name does not allow."""
        allowed = self.input(mask, scores.shape[1], dtype=bool)
        self.add("forbid", scores, allowed, steps(scores)[0], *scores.shape, FORBIDDEN)

    def weights_changed(self) -> None:
        """Forgets the forward passes so far, so that none of them is used again."""
        self._nodes.clear()

    def empty_gradients(self, *nodes: Node) -> Gradients:
        """Returns an array for each node's gradient, for a loss to fill."""
        return {node: self.empty(*node.values.shape) for node in nodes}

    def backward(self, gradients: Gradients, parameter_gradients: Numbers) -> None:
        """Adds the backward pass from these outputs to the parameters of each layer that leads to them."""
        passed = self._backpropagate(dict(gradients), lambda node: node.layer, parameter_gradients)
        for node, gradient in passed:
            flat = gradient.reshape(-1, gradient.shape[-1])
            weight_gradient = parameter_gradients(node.layer.weight).reshape(flat.shape[1], -1)
            self.column_sums(flat, parameter_gradients(node.layer.bias))
            if isinstance(node.layer, nn.Conv2d):
                pictures = self._padded(node.inputs[0], node.padding)
                patches = _patches(pictures, node.layer).transpose(3, 4, 5, 0, 1, 2)
                transposed = self.empty(*patches.shape[:3], len(weight_gradient))
                self.long_product(patches, flat, transposed)
                self.copy(transposed.reshape(weight_gradient.shape[::-1]).T, weight_gradient)
            else:
                for matrix, columns in self._matrices(node.inputs):
                    self.product(flat.T, matrix, weight_gradient[:, columns])

    def gradient_at(self, wanted: Node, gradients: Gradients) -> np.ndarray:
        """Adds the backward pass from these outputs to an earlier node. No parameter's gradient changes."""
        gradients = dict(gradients)
        for _ in self._backpropagate(gradients, lambda node: node.follows(wanted), until=wanted):
            pass
        return gradients[wanted]

    def _forward(self, block: Block, inputs: tuple[Node, ...]) -> Node:
        """Adds a block's forward pass, unless the graph has it for these inputs already."""
        key = block.layer, inputs
        if key in self._nodes:
            return self._nodes[key]
        values = self._affine(block.layer, inputs, block.padding)
        norm_fields: tuple[Any, ...] = ()
        if block.norm:
            standardized = self.empty(*values.shape)
            factors = self.empty(self.rows)
            norm_fields = standardized, factors, self.weights(block.norm.weight), *values.shape
            self.add("layer_norm", *norm_fields, values, self.weights(block.norm.bias), float(block.norm.eps))
        if block.activation:
            self.activate(FORWARD[block.activation], values)
        node = Node(values, block.layer, block.activation, inputs, block.norm, norm_fields, block.padding)
        self._nodes[key] = node
        return node

    def _padded(self, node: Node, padding: Padding) -> np.ndarray:
        """Returns a node's pictures with zeros round them. They hold until others of that shape come."""
        if padding == NO_PADDING:
            return node.values
        shape = _padded_shape(node.values, padding)
        if shape not in self._padded_arrays:
            self._padded_arrays[shape] = self.empty(*shape)
        if self._padded_last.get(shape) != (node, padding):
            left, _, top, _ = padding
            self._shift(node.values, self._padded_arrays[shape], top, left)
            self._padded_last[shape] = node, padding
        return self._padded_arrays[shape]

    def _shift(self, source: np.ndarray, target: np.ndarray, down: int, across: int) -> None:
        """Adds a copy of pictures into those of another size, moved by so many pixels."""
        fields: list[Any] = []
        for pictures in (source, target):
            _, height, width, channels = pictures.shape
            fields += [pictures, height, width * channels]
        self.add("shift", *fields, down, across * channels, tasks=self.rows)

    def _affine(self, layer: Any, inputs: tuple[Node, ...], padding: Padding) -> np.ndarray:
        """Adds the product of a linear layer or a convolution, and returns where its result will be."""
        weight = self._matrix(layer)
        bias = self.weights(layer.bias)
        if isinstance(layer, nn.Conv2d):
            patches = _patches(self._padded(inputs[0], padding), layer)
            values = self.empty(*patches.shape[:3], len(weight))
            self.product(patches, weight.T, values, bias)
            return values
        values = self.empty(self.rows, len(weight))
        for flat, columns in self._matrices(inputs):
            self.product(flat, weight[:, columns].T, values, bias, adds=columns.start > 0)
        return values

    def _matrices(self, inputs: tuple[Node, ...]) -> list[tuple[np.ndarray, slice]]:
        """Returns a linear layer's inputs with their columns of its weight. Narrow ones are joined."""
        parts = [(each.values.reshape(self.rows, -1), columns) for each, columns in _with_columns(inputs)]
        width = parts[-1][1].stop
        if len(parts) == 1 or width > MOST_JOINED_COLUMNS:
            return parts
        if inputs not in self._joined:
            self._joined[inputs] = self.empty(self.rows, width)
            for flat, columns in parts:
                self.copy(flat, self._joined[inputs][:, columns])
        return [(self._joined[inputs], slice(0, width))]

    def _backpropagate(
        self,
        gradients: Gradients,
        needs_gradient: Callable[[Node], object],
        parameter_gradients: Numbers | None = None,
        until: Node | None = None,
    ) -> Iterator[tuple[Node, np.ndarray]]:
        """Goes back through the nodes, and adds to `gradients` those that need one.

        It yields each node with the gradient at its layer's product, before the norm and the activation.
        """
        for node in reversed(self._nodes.values()):
            if node not in gradients or node is until:
                continue
            gradient = gradients[node]
            if node.activation:
                self.activate(BACKWARD[node.activation], gradient, node.values)
            if node.norm:
                gain_gradient = parameter_gradients(node.norm.weight) if parameter_gradients else None
                bias_gradient = parameter_gradients(node.norm.bias) if parameter_gradients else None
                self.add("layer_norm_backward", *node.norm_fields, gradient, gain_gradient, bias_gradient)
            yield node, gradient
            for each, columns in _with_columns(node.inputs):
                if not needs_gradient(each):
                    continue
                has_gradient = each in gradients
                if not has_gradient:
                    gradients |= self.empty_gradients(each)
                if node.padding != NO_PADDING:
                    padded_gradient = self.empty(*_padded_shape(each.values, node.padding))
                    self._convolve_backward(node.layer, gradient, padded_gradient)
                    left, _, top, _ = node.padding
                    self._shift(padded_gradient, gradients[each], -top, -left)
                elif isinstance(node.layer, nn.Conv2d):
                    self._convolve_backward(node.layer, gradient, gradients[each])
                else:
                    flat = gradients[each].reshape(self.rows, -1)
                    self.product(gradient, self._matrix(node.layer)[:, columns], flat, adds=has_gradient)

    def _convolve_backward(self, layer: Any, gradient: np.ndarray, input_gradient: np.ndarray) -> None:
        """Adds the gradient at a convolution's input.

        It takes the kernel in pieces that are no wider than the stride, so that no piece overlaps itself.
        """
        self.add_each("fill", input_gradient.size, input_gradient, input_gradient.size, 0.0)
        height, width = layer.kernel_size
        weight = self._matrix(layer).reshape(layer.out_channels, height, -1)
        patches = _patches(input_gradient, layer)
        lines = patches.reshape(*patches.shape[:4], -1)
        piece_size = layer.stride[1] * layer.in_channels
        pairs = []
        for row in range(height):
            for start in range(0, width * layer.in_channels, piece_size):
                piece = slice(start, start + piece_size)
                pairs.append((weight[:, row, piece], lines[..., row, piece]))
        self.add_products(gradient, pairs)

    def _matrix(self, layer: Any) -> np.ndarray:
        """Returns the layer's weight, with a row for each output."""
        assert layer.weight.movedim(1, -1).is_contiguous()
        return self.weights(layer.weight).reshape(len(layer.weight), -1)


def _blocks(network: nn.Module) -> list[Block]:
    """Returns the network's layers as blocks. It refuses all that the kernels would compute otherwise."""
    blocks: list[Block] = []
    padding = NO_PADDING
    for layer, following in pairwise([*_layers(network), None]):
        assert layer is not None
        kind = type(layer)
        is_open = bool(blocks) and not blocks[-1].activation  # The last block can still take a layer.
        if _is_plain_affine(layer):
            blocks.append(Block(layer, padding=padding))
            padding = NO_PADDING
        elif type(layer) is nn.ZeroPad2d and type(following) is nn.Conv2d:
            padding = layer.padding
        elif is_open and _is_plain_norm(layer) and blocks[-1].layer.weight.ndim == 2 and not blocks[-1].norm:
            blocks[-1].norm = layer
        elif is_open and kind in ACTIVATIONS:
            blocks[-1].activation = ACTIVATIONS[kind]
        elif kind not in (nn.Flatten, nn.Identity):  # A linear layer flattens its inputs by itself.
            raise Refused(
                f"Compiled updates cannot run {kind.__name__}({layer.extra_repr()}) where the network has "
                "it. Set agent.compiled=false."
            )
    return blocks


def _layers(network: nn.Module) -> Iterator[nn.Module]:
    """Yields the layers of containers in order. Any other module counts as a layer, whatever it holds."""
    kind = type(network)
    is_container = kind is nn.Sequential or (kind.__module__.startswith(OWN_PACKAGES) and network._modules)
    if not is_container:
        yield network
        return
    for child in network._modules.values():  # `children` would skip a layer that comes twice.
        if child is not None:
            yield from _layers(child)


def _is_plain_affine(layer: nn.Module) -> bool:
    if type(layer) is nn.Conv2d:
        is_dense = layer.padding == (0, 0) and layer.dilation == (1, 1) and layer.groups == 1
        return is_dense and layer.bias is not None
    return type(layer) is nn.Linear and layer.bias is not None


def _is_plain_norm(layer: nn.Module) -> bool:
    return type(layer) is nn.LayerNorm and len(layer.normalized_shape) == 1 and layer.bias is not None


def _with_columns(inputs: tuple[Node, ...]) -> Iterator[tuple[Node, slice]]:
    """Yields each input of a layer, with the columns of the weight that take it."""
    start = 0
    for each in inputs:
        width = each.values.size // len(each.values)
        yield each, slice(start, start + width)
        start += width


def _padded_shape(pictures: np.ndarray, padding: Padding) -> tuple[int, ...]:
    count, height, width, channels = pictures.shape
    left, right, top, bottom = padding
    return count, top + height + bottom, left + width + right, channels


def _patches(pictures: np.ndarray, layer: Any) -> np.ndarray:
    """Returns a view by picture, the output's row and column, and the kernel's row, column and channel."""
    count, height, width, channels = pictures.shape
    whole, down, across, deep = pictures.strides
    kernel_height, kernel_width = layer.kernel_size
    row_stride, column_stride = layer.stride
    rows = (height - kernel_height) // row_stride + 1
    columns = (width - kernel_width) // column_stride + 1
    shape = count, rows, columns, kernel_height, kernel_width, channels
    strides = whole, down * row_stride, across * column_stride, down, across, deep
    return as_strided(pictures, shape, strides)
