"""Runs a function of tensors, written in plain torch, as one program. See docs/compiled.md.

`calls` finds the program for a call. `places` lists the Python state on which that depends, and `watch`
checks it, with `words` as a shortcut. Where no program holds, `tracing` runs the function under `recorder`,
which gets each operation from torch's dispatcher, and builds one of `programs`.

For the CPU, that is `kernel_recorder`. `decompositions` and its kin write large operations with small ones,
and `lowering` turns those into `steps`. `passes` fuses them, and `assembly` gives them memory. `stored` keeps
the result for later processes, by `fingerprints` and `encoding`, in the run's `store`.

For a GPU, `gpu_recorder` keeps torch's own operations as `gpu_steps`, and `gpu_programs` captures them.

`history` tells an owner that can do without the compiler when it should.

Importing this does not import torch.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def compiled(function: Callable[..., T]) -> Callable[..., T]:
    """Makes a function or a method run as one program, with its backward passes and optimizer steps.

    It takes tensors, arrays and numbers, also in tuples, lists and dicts. Arrays arrive as tensors.
    """
    from harness.compiler.calls import Calls

    calls = Calls()

    # A checkpoint finds what the function reaches through this closure, so it must be a plain function.
    @functools.wraps(function, updated=())
    def call(*arguments: Any, **keywords: Any) -> T:
        return calls.call(function, arguments, keywords)

    return call
