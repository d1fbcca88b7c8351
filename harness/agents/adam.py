"""Adam with gradient clipping, as one fused step over plain tensors.

Making a `torch.optim.Adam` imports torch's compiler, which costs every start seconds and about 90 MB.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch

from harness.errors import Diverged
from harness.trees import State

# The moments of a dead unit shrink into denormal numbers, which CPUs are slow on. They are zeroed first.
TINY, FLUSH_EVERY = 1e-30, 100
FIXED: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class Adam:
    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        clip: float,
        eps: float = 1e-8,
        groups: Mapping[torch.Tensor, str] | None = None,
    ) -> None:
        """`groups` names each parameter's group, if each group is to be clipped by its own norm."""
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._groups: dict[str, list[int]] = {}
        if groups:
            for place, parameter in enumerate(self._parameters):
                self._groups.setdefault(groups[parameter], []).append(place)
        self._values = [parameter.detach() for parameter in self._parameters]
        self._clip, self._eps = clip, eps
        self._means = [torch.zeros_like(value) for value in self._values]
        self._squares = [torch.zeros_like(value) for value in self._values]
        self._counts = [self._values[0].new_zeros(())] * len(self._values)
        self.updates = 0

    def minimize(self, loss: torch.Tensor, lr: float) -> float:
        """Takes one step down a loss, and returns the gradient's norm before clipping."""
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        # The fused step walks memory in order, so a gradient must be laid out as its parameter is.
        laid_out = [
            gradient if gradient.stride() == like.stride() else torch.empty_like(like).copy_(gradient)
            for gradient, like in zip(gradients, self._values, strict=True)
        ]
        return self._step(laid_out, [each.as_strided((each.numel(),), (1,)) for each in laid_out], lr)

    def gradient_of(self, parameter: torch.Tensor) -> torch.Tensor:
        """Where a caller that works gradients out itself puts this one's, before it calls `descend`."""
        place = next(index for index, own in enumerate(self._parameters) if own is parameter)
        return self._given[0][place]

    def descend(self, lr: float) -> float:
        return self._step(*self._given, lr)

    def save(self) -> State:
        tensors = self._means + self._squares + self._counts
        return {"tensors": [tensor.numpy(force=True) for tensor in tensors], "updates": self.updates}

    def load(self, state: State) -> None:
        for tensor, array in zip(self._means + self._squares + self._counts, state["tensors"], strict=True):
            tensor.copy_(torch.from_numpy(array))
        self.updates = state["updates"]

    @cached_property
    def _given(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        sizes = [value.numel() for value in self._values]
        flat = self._values[0].new_zeros(sum(sizes))
        return [part.view_as(like) for part, like in zip(flat.split(sizes), self._values, strict=True)], [
            flat
        ]

    def _step(self, gradients: list[torch.Tensor], flat: list[torch.Tensor], lr: float) -> float:
        """`flat` is the gradients' memory, as vectors."""
        squares = [vector.dot(vector) for vector in flat]
        norm = math.sqrt(squares[0] if len(squares) == 1 else torch.stack(squares).sum())
        if not math.isfinite(norm):
            raise Diverged(
                f"Learning diverged: the gradient's norm is {norm}. "
                "Try a lower agent.lr, or smaller rewards and observations."
            )
        if not self._groups:
            self._shrink(flat, norm)
        elif norm + 1e-6 > self._clip:  # Or else no group's norm is over it either.
            norms = torch.stack(torch._foreach_norm(gradients)).tolist()
            for places in self._groups.values():
                self._shrink([gradients[at] for at in places], math.hypot(*(norms[at] for at in places)))
        self.updates += 1
        self._counts[0].fill_(self.updates)
        state: Any = (self._values, gradients, self._means, self._squares, [], self._counts)
        torch._fused_adam_(*state, lr=lr, eps=self._eps, **FIXED)
        if self.updates % FLUSH_EVERY == 0:
            for moment in self._means + self._squares:
                torch.hardshrink(moment, TINY, out=moment)
        return norm

    def _shrink(self, gradients: list[torch.Tensor], norm: float) -> None:
        if norm + 1e-6 > self._clip:
            torch._foreach_mul_(gradients, self._clip / (norm + 1e-6))
