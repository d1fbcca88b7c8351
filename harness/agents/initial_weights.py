"""Orthogonal first weights, with the gains that published PPO configs assume."""

import math
import re

import numpy as np
import torch

# The networks whose last layer is an output, by their names in the module, and that layer's gain.
OUTPUTS = {r"pi|actor": 0.01, r"vf|af|qf|qf_twin|critics\.\d": 1.0}
HIDDEN_GAIN = math.sqrt(2)


@torch.no_grad()
def make_orthogonal(module: torch.nn.Module, rng: np.random.Generator) -> None:
    """Draws new weights in NumPy, whose factorization rounds alike on every CPU of a portable run."""
    gains = _output_gains(module)
    for layer in _layers(module):
        rows = len(layer.weight)
        columns = layer.weight[0].numel()
        basis, triangle = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        basis *= np.sign(np.diag(triangle)) * gains.get(layer, HIDDEN_GAIN)
        matrix = basis if rows >= columns else basis.T
        layer.weight.copy_(torch.from_numpy(matrix).reshape(layer.weight.shape))
        if layer.bias is not None:
            layer.bias.zero_()


def _output_gains(module: torch.nn.Module) -> dict[torch.nn.Module, float]:
    gains: dict[torch.nn.Module, float] = {}
    for name, network in module.named_modules():
        for pattern, gain in OUTPUTS.items():
            if re.fullmatch(pattern, name) and _layers(network):
                gains[_layers(network)[-1]] = gain
    return gains


def _layers(network: torch.nn.Module) -> list[torch.nn.Linear | torch.nn.Conv2d]:
    return [each for each in network.modules() if isinstance(each, torch.nn.Linear | torch.nn.Conv2d)]
