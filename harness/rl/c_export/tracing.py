"""Traces a module, and has torch break its operations down into those that have C."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.export import ExportedProgram

# Beginnings of names. Torch's tracer has a way of its own for these.
LEFT_TO_TRACER = ("_assert", "sym_", "native_batch_norm")


def trace(module: torch.nn.Module, examples: Sequence[Tensor], with_c: Container[str]) -> ExportedProgram:
    """Returns a graph that changes no tensor in place, for inputs of exactly these shapes."""
    table: dict[Any, Callable[..., Any]] = dict(torch.export.default_decompositions().materialize())
    for operation, decomposition in decomposition_table.items():
        if _may_be_decomposed(operation) and name_of(operation) not in with_c:
            table.setdefault(operation, decomposition)
    table[torch.ops.aten._cdist_forward.default] = _distances
    table[torch.ops.aten._native_batch_norm_legit_no_training.default] = _batch_norm
    return torch.export.export(module, tuple(examples)).run_decompositions(table)


def name_of(operation: Any) -> str:
    """Returns the name that all overloads of an operation share."""
    return operation.__name__.partition(".")[0]


def is_random(operation: Any) -> bool:
    is_marked = torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ())
    return is_marked or name_of(operation) in ("normal", "uniform")


def _may_be_decomposed(operation: Any) -> bool:
    if not isinstance(operation, torch._ops.OpOverload) or operation.namespace != "aten":
        return False
    if operation._schema.is_mutable or is_random(operation) or operation.__name__.startswith(LEFT_TO_TRACER):
        return False
    # One that takes no tensor gives a constant, which needs no C.
    return any("Tensor" in str(each.type) for each in operation._schema.arguments)


def _batch_norm(*arguments: Any) -> Any:
    """Skips a step of torch's own decomposition, whose result the tracer takes for a change in place."""
    *tensors, momentum, epsilon = arguments
    decomposition = decomposition_table[torch.ops.aten._native_batch_norm_legit.default]
    return decomposition(*tensors, False, momentum, epsilon)


def _distances(first: Tensor, second: Tensor, power: float, _: int | None) -> Tensor:
    return torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), power, dim=-1)
