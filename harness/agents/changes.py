"""Keeps the optimizers and the kernels up with what a callback or a subclass does to the networks."""

from collections.abc import Iterable
from typing import Any

import torch

from harness.agents.adam import Adam
from harness.errors import Refused


class Changes:
    """Watches a module. Optimizers and kernels work on the memory that each parameter first had, its home.

    The kernels also run the layers as they first were. `compiled_key` is the setting that turns them off.
    """

    def __init__(self, module: torch.nn.Module, optimizers: Iterable[Adam], compiled_key: str) -> None:
        homes: dict[torch.Tensor, torch.Tensor] = {each: each.detach() for each in module.parameters()}
        for optimizer in optimizers:
            homes.update(zip(optimizer.parameters, optimizer.values, strict=True))
        self._parameters = list(homes)
        self._homes = list(homes.values())
        self._addresses = [home.data_ptr() for home in self._homes]
        self._requires_grad = [each.requires_grad for each in homes]
        self._compiled_key = compiled_key
        self._tables: list[dict[Any, Any]] = []
        for part in module.modules():
            self._tables += [part._parameters, part._modules, part._forward_hooks, part._forward_pre_hooks]
        self._layers = self._present_layers()

    def move_back(self) -> None:
        """Takes each parameter that got new memory, as by `vector_to_parameters`, home with its values."""
        if list(map(torch.Tensor.data_ptr, self._parameters)) == self._addresses:
            return
        for parameter, home in zip(self._parameters, self._homes, strict=True):
            if parameter.shape != home.shape or parameter.dtype != home.dtype:
                raise Refused(
                    f"A parameter of {tuple(home.shape)} {home.dtype} has become {tuple(parameter.shape)} "
                    f"{parameter.dtype}. A callback or a subclass may change only its values."
                )
            parameter.data = home.copy_(parameter.detach().clone())

    def has_frozen_or_thawed(self) -> bool:
        """Says whether any parameter was frozen or thawed since the last call."""
        before = self._requires_grad
        self._requires_grad = [each.requires_grad for each in self._parameters]
        return self._requires_grad != before

    def require_same_layers(self) -> None:
        if self._present_layers() != self._layers:
            raise Refused(
                "A layer was replaced or given a hook after the agent was made, and compiled updates cannot "
                f"follow that. Set {self._compiled_key}=false."
            )

    def _present_layers(self) -> list[int]:
        return [id(each) for table in self._tables if table for each in table.values()]
