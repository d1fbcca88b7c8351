"""Keeps the optimizers and the kernels up with what a callback or a subclass does to the networks."""

from collections.abc import Iterable

import torch

from harness.agents.adam import Adam
from harness.errors import Refused


class Changes:
    """Both work on each parameter's memory, and the kernels also on the layers as they once were."""

    def __init__(self, module: torch.nn.Module, optimizers: Iterable[Adam]) -> None:
        homes: dict[torch.Tensor, torch.Tensor] = {each: each.detach() for each in module.parameters()}
        for optimizer in optimizers:
            homes.update(zip(optimizer.parameters, optimizer.values, strict=True))
        self._parameters, self._homes = list(homes), list(homes.values())
        self._addresses = [home.data_ptr() for home in self._homes]
        self._flags = [each.requires_grad for each in homes]
        self._tables = [
            table
            for part in module.modules()
            for table in (part._parameters, part._modules, part._forward_hooks, part._forward_pre_hooks)
        ]
        self._layers = self._present_layers()

    def move_back(self) -> None:
        """A parameter that got new memory, as by `vector_to_parameters`, takes its values to the old."""
        if list(map(torch.Tensor.data_ptr, self._parameters)) == self._addresses:
            return
        for parameter, home in zip(self._parameters, self._homes, strict=True):
            if (parameter.shape, parameter.dtype) != (home.shape, home.dtype):
                raise Refused(
                    f"A parameter of {tuple(home.shape)} {home.dtype} has become {tuple(parameter.shape)} "
                    f"{parameter.dtype}. A callback or a subclass may change only its values."
                )
            parameter.data = home.copy_(parameter.detach().clone())

    def has_frozen_others(self) -> bool:
        """Than at the last call."""
        before, self._flags = self._flags, [each.requires_grad for each in self._parameters]
        return self._flags != before

    def require_same_layers(self, setting: str) -> None:
        if self._present_layers() != self._layers:
            raise Refused(
                "A layer was replaced or given a hook after the agent was made, and compiled updates cannot "
                f"follow that. Set {setting}=false."
            )

    def _present_layers(self) -> list[int]:
        return [id(each) for table in self._tables if table for each in table.values()]
