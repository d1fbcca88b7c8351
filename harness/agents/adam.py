"""Adam with gradient clipping, as one fused step over plain tensors.

Making a `torch.optim.Adam` imports torch's compiler, which costs every start seconds and about 90 MB.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

import torch

from harness.compiler.primitives import is_tracing, is_tracing_for_gpu
from harness.errors import Diverged
from harness.util.trees import State

# The moments of a dead unit shrink into denormal numbers, which CPUs are slow on. They are zeroed first.
TINY = 1e-30
FLUSH_EVERY = 100
NORM_EPSILON = 1e-6  # as in torch's own clipping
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
        clip: float | None,
        eps: float = 1e-8,
        groups: Mapping[torch.Tensor, str] | None = None,
    ) -> None:
        """`groups` names each parameter's group, if each group is to be clipped by its own norm."""
        # These are tuples, since the compiler would have to check each entry of a list at each call.
        self.parameters = tuple(parameter for parameter in parameters if parameter.requires_grad)
        places: dict[str, list[int]] = {}
        if groups:
            for place, parameter in enumerate(self.parameters):
                places.setdefault(groups[parameter], []).append(place)
        self.groups = tuple(map(tuple, places.values()))
        self.values = tuple(parameter.detach() for parameter in self.parameters)
        self.clip = clip or math.inf
        self.eps = eps
        self.means = tuple(map(torch.zeros_like, self.values))
        self.squares = tuple(map(torch.zeros_like, self.values))
        # The fused step wants a count for each parameter, and all are the same tensor.
        self._counts = (self.values[0].new_zeros(()),) * len(self.values)
        self.updates = 0
        self._traced = torch.zeros(2)  # the traced steps that `catch_up` has yet to count, and the last norm

    def minimize(self, loss: torch.Tensor, lr: float) -> float:
        """Takes one step down a loss, for all that is not frozen. Returns the gradient's unclipped norm."""
        trained = [each for each in self.parameters if each.requires_grad]
        found = iter(torch.autograd.grad(loss, trained, materialize_grads=True) if trained else ())
        gradients = []
        for parameter, value in zip(self.parameters, self.values, strict=True):
            gradient = next(found) if parameter.requires_grad else torch.zeros_like(value)
            # The fused step walks memory in order, so a gradient must be laid out as its parameter is.
            if gradient.stride() != value.stride():
                gradient = torch.empty_like(value).copy_(gradient)
            gradients.append(gradient)
        if is_tracing() and type(self) is Adam:  # A subclass may clip or step in a way of its own.
            take_step = self._gpu_step if is_tracing_for_gpu() else self._traced_step
            norm_tensor = take_step(gradients, lr)
            self._traced[0].add_(1)
            return self._traced[1].copy_(norm_tensor).item()
        norm = self._clip(gradients)
        self._step(gradients, lr)
        return norm

    def catch_up(self) -> None:
        """Counts the steps that a compiled function has taken, and raises Diverged if they have."""
        steps, norm = self._traced.tolist()
        if steps:
            self._traced.zero_()
            self.updates += int(steps)
            require_finite(norm)

    def count_update(self, lr: float) -> tuple[float, float]:
        """Counts a step that a kernel takes. Returns its size, and a factor for the squares' roots."""
        self.updates += 1
        step_size = lr / (1 - FIXED["beta1"] ** self.updates)
        correction = 1 / math.sqrt(1 - FIXED["beta2"] ** self.updates)
        return step_size, correction

    def save(self) -> State:
        self._counts[0].fill_(self.updates)
        tensors = self.means + self.squares + self._counts
        return {"tensors": [tensor.numpy(force=True) for tensor in tensors], "updates": self.updates}

    def load(self, state: State) -> None:
        for tensor, array in zip(self.means + self.squares + self._counts, state["tensors"], strict=True):
            tensor.copy_(torch.from_numpy(array))
        self.updates = state["updates"]

    def _traced_step(self, gradients: list[torch.Tensor], lr: float) -> torch.Tensor:
        """Clips and steps with no branch on a value. Returns the gradient's norm."""
        from harness.compiler import optimizers  # Most runs trace nothing, and need not import it.

        vectors = [each.as_strided((each.numel(),), (1,)) for each in gradients]
        groups = self.groups or (tuple(range(len(gradients))),)
        squares = [sum(vectors[place].dot(vectors[place]) for place in places) for places in groups]
        betas = FIXED["beta1"], FIXED["beta2"]
        rates = optimizers.adam_rates(self._counts[0].add_(1), lr, betas, torch.float32)
        for places, square in zip(groups, squares, strict=True):
            factor = (self.clip / (torch.as_tensor(square).sqrt() + NORM_EPSILON)).clamp(max=1)
            for place in places:
                if self.parameters[place].requires_grad:
                    gradient = gradients[place] * factor if self.clip < math.inf else gradients[place]
                    mean, square = optimizers.adam_moments(
                        self.means[place], self.squares[place], gradient, betas
                    )
                    optimizers.adam_move(self.values[place], mean, square, rates, self.eps)
        return torch.as_tensor(sum(squares)).sqrt()

    def _gpu_step(self, gradients: list[torch.Tensor], lr: float) -> torch.Tensor:
        """Does the same with a few kernels that each take all parameters."""
        from harness.compiler import optimizers

        norms = torch._foreach_norm(gradients)
        group_norms = []
        for places in self.groups or (tuple(range(len(gradients))),):
            group_norms.append(torch.stack([norms[place] for place in places]).norm())
            if self.clip < math.inf:
                factor = (self.clip / (group_norms[-1] + NORM_EPSILON)).clamp(max=1)
                clipped = torch._foreach_mul([gradients[place] for place in places], factor)
                for place, gradient in zip(places, clipped, strict=True):
                    gradients[place] = gradient
        self._counts[0].add_(1)
        of_trained = self._of_trained(gradients)
        if of_trained[0]:
            optimizers.adam_at_once(of_trained, lr, is_decoupled=False, eps=self.eps, **FIXED)
        return torch.stack(group_norms).norm() if len(group_norms) > 1 else group_norms[0]

    def _of_trained(self, gradients: list[torch.Tensor]) -> list[Any]:
        """Returns the lists of torch's fused step, without what is frozen. The empty one is for AMSGrad."""
        is_trained = [each.requires_grad for each in self.parameters]
        lists: Any = self.values, gradients, self.means, self.squares, [], self._counts
        return [list(compress(each, is_trained)) for each in lists]

    def _clip(self, gradients: list[torch.Tensor]) -> float:
        """Clips the gradients in place, and returns the norm that they had."""
        vectors = [each.as_strided((each.numel(),), (1,)) for each in gradients]
        squares = [vector.dot(vector) for vector in vectors]
        norm = math.sqrt(squares[0] if len(squares) == 1 else torch.stack(squares).sum())
        require_finite(norm)
        if not self.groups:
            self._shrink(vectors, norm)
        elif norm + NORM_EPSILON > self.clip:  # Or else no group's norm is over it either.
            norms = torch.stack(torch._foreach_norm(gradients)).tolist()
            for places in self.groups:
                group_norm = math.hypot(*(norms[place] for place in places))
                self._shrink([gradients[place] for place in places], group_norm)
        return norm

    def _shrink(self, gradients: list[torch.Tensor], norm: float) -> None:
        if norm + NORM_EPSILON > self.clip:
            torch._foreach_mul_(gradients, self.clip / (norm + NORM_EPSILON))

    def _step(self, gradients: list[torch.Tensor], lr: float) -> None:
        self.updates += 1
        self._counts[0].fill_(self.updates)
        of_trained = self._of_trained(gradients)
        if of_trained[0]:
            torch._fused_adam_(*of_trained, lr=lr, eps=self.eps, **FIXED)
        if self.updates % FLUSH_EVERY == 0:
            for moment in self.means + self.squares:
                torch.hardshrink(moment, TINY, out=moment)


def require_finite(norm: float) -> None:
    if not math.isfinite(norm):
        raise Diverged(
            f"Learning diverged: the gradient's norm is {norm}. "
            "Try a lower agent.lr, or smaller rewards and observations."
        )
