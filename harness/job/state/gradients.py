"""Saves and loads the gradients of tracked parameters, which code may add up over several turns."""

import sys
from typing import Any

from harness.job.state.modules import to_array
from harness.util.trees import State


def save(parameters: dict[str, Any]) -> State:
    found: State = {}
    for name, parameter in parameters.items():
        gradient = parameter.grad
        if gradient is None:
            continue
        if gradient.is_sparse:
            found[name] = {"indices": to_array(gradient._indices()), "values": to_array(gradient._values())}
        else:
            found[name] = to_array(gradient)
    return found


def load(parameters: dict[str, Any], saved: State) -> None:
    torch = sys.modules["torch"]
    for name, parameter in parameters.items():
        stored = saved.get(name)
        if stored is None:
            parameter.grad = None
        elif isinstance(stored, dict):
            indices = torch.tensor(stored["indices"])
            values = torch.tensor(stored["values"])
            gradient = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=True)
            parameter.grad = gradient.to(parameter)
        else:
            parameter.grad = torch.tensor(stored).to(parameter)
