"""Saves and loads torch's tensors and modules. It never imports torch itself."""

import sys
from typing import Any

import numpy as np

from harness.util.trees import State


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_module(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def is_optimizer(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].optim.Optimizer)


def is_lazy(value: Any) -> bool:
    """Says whether it is a tensor of a lazy layer that has not had its first input."""
    return is_tensor(value) and sys.modules["torch"].nn.parameter.is_lazy(value)


def to_array(tensor: Any) -> np.ndarray:
    """Returns a tensor's values. NumPy has no bfloat16, and a float32 holds each one exactly."""
    if str(tensor.dtype) == "torch.bfloat16":
        tensor = tensor.float()
    return tensor.numpy(force=True)


def state_of(module: Any) -> State:
    """Returns a module's `state_dict`, without the tensors that have no shape yet."""
    state = module.state_dict()
    for name in [name for name, value in state.items() if is_lazy(value)]:
        del state[name]
    return state


def load(module: Any, state: State) -> None:
    """Loads what `state_of` gave, with any buffer that training has added or given another shape."""
    own = module.state_dict()
    for name, value in state.items():
        present = own.get(name)
        if not is_tensor(value) or is_lazy(present):  # A lazy layer takes its shapes from what it loads.
            continue
        if not is_tensor(present) or present.shape != value.shape:
            make_room(module, name, value)
    module.load_state_dict(state, strict=not any(map(is_lazy, own.values())))


def make_room(module: Any, name: str, like: Any) -> None:
    """Gives a lazy tensor its shape, or makes the buffer of this name like that tensor."""
    inner, _, own_name = name.rpartition(".")
    try:
        owner = module.get_submodule(inner)
    except AttributeError:  # A module may give its `state_dict` other names than its layers have.
        return
    present: Any = getattr(owner, own_name, None)
    if is_lazy(present):
        present.materialize(like.shape)
        return
    is_buffer = own_name in owner._buffers
    is_new = present is None and own_name not in owner._parameters and own_name != "_extra_state"
    if (is_buffer and (present is None or present.shape != like.shape)) or is_new:
        device = next((each.device for each in module.parameters()), like.device)
        vars(owner).pop(own_name, None)
        owner.register_buffer(own_name, like.new_zeros(like.shape, device=device))
