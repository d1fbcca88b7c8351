"""A graph runs a network as torch does, or refuses it."""

import numpy as np
import pytest
import torch
from torch import nn

from harness.agents.updates.graph import Graph, Node
from harness.errors import Refused
from harness.kernels.program import Memory


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


class Doubled(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


def outputs_of(network, inputs):
    graph = Graph(len(inputs), Memory())
    outputs = graph.chain(network, Node(inputs)).values
    graph.run()
    return outputs


def test_known_layers_give_what_torch_gives_even_if_one_comes_twice():
    tanh = nn.Tanh()
    inner = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), tanh)
    network = nn.Sequential(nn.Flatten(), inner, nn.Linear(4, 4), tanh, nn.Linear(4, 2), nn.ReLU())
    inputs = torch.randn(3, 4)
    np.testing.assert_allclose(outputs_of(network, inputs.numpy()), network(inputs).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.ELU()],
        [nn.Dropout()],
        [nn.ReLU(), nn.Tanh()],
        [nn.ReLU(), nn.LayerNorm(4)],
        [nn.LayerNorm(4, elementwise_affine=False)],
        [nn.Linear(4, 4, bias=False)],
        [nn.Conv2d(1, 1, 3, padding=1)],
        [Doubled(4, 4)],
        [Residual(nn.Linear(4, 4))],
    ],
    ids=lambda layers: " ".join(type(each).__name__ for each in layers),
)
def test_a_layer_that_the_kernels_would_compute_otherwise_is_refused(layers):
    network = nn.Sequential(nn.Linear(4, 4), *layers)
    with pytest.raises(Refused, match=rf"cannot run {type(layers[-1]).__name__}\(.*agent\.compiled=false"):
        outputs_of(network, np.zeros((3, 4), np.float32))
