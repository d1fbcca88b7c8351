"""Adam with gradient clipping, as one fused step over plain tensors.

Making a `torch.optim.Adam` imports torch's compiler, which costs every start seconds and about 90 MB.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.adam import adam

from harness.errors import Diverged
from harness.trees import State

# The moments of a dead unit shrink into denormal numbers, which CPUs are slow on. They are zeroed first.
TINY, FLUSH_EVERY = 1e-30, 100
FUSED_ADAM: dict[str, Any] = {"fused": True, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0}
FUSED_ADAM |= {"amsgrad": False, "maximize": False}


class Adam:
    def __init__(self, parameters: Iterable[torch.Tensor], clip: float, eps: float = 1e-8) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._clip, self._eps = clip, eps
        self._means = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in self._parameters]
        self._counts = [torch.zeros(()) for _ in self._parameters]
        self.updates = 0

    def minimize(self, loss: torch.Tensor, lr: float) -> float:
        """Takes one step, and returns the gradient's norm before clipping."""
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        with torch.no_grad():
            # The fused step walks memory in order, so a gradient must be laid out as its parameter is.
            laid_out = [
                gradient if gradient.stride() == like.stride() else torch.empty_like(like).copy_(gradient)
                for gradient, like in zip(gradients, self._parameters, strict=True)
            ]
            norm = float(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(laid_out))))
            if not math.isfinite(norm):
                raise Diverged(
                    f"Learning diverged: the loss is {float(loss):g} and its gradient's norm is {norm}. "
                    "Try a lower agent.lr, or smaller rewards and observations."
                )
            if norm + 1e-6 > self._clip:
                torch._foreach_mul_(laid_out, self._clip / (norm + 1e-6))
            state: Any = (self._parameters, laid_out, self._means, self._squares, [], self._counts)
            adam(*state, lr=lr, eps=self._eps, **FUSED_ADAM)
            self.updates += 1
            if self.updates % FLUSH_EVERY == 0:
                for moment in self._means + self._squares:
                    moment[moment.abs() < TINY] = 0
        return norm

    def save(self) -> State:
        tensors = self._means + self._squares + self._counts
        return {"tensors": [tensor.numpy() for tensor in tensors], "updates": self.updates}

    def load(self, state: State) -> None:
        for tensor, array in zip(self._means + self._squares + self._counts, state["tensors"], strict=True):
            tensor.copy_(torch.from_numpy(array))
        self.updates = state["updates"]
