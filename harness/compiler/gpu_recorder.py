"""Records the operations of a function that works on a GPU, and runs each of them there.

That holds for those on the CPU's tensors too, such as an optimizer's count of steps, since a CUDA graph can
do nothing on the CPU. Each such tensor has a twin on the GPU, and is given the twin's values.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.compiler import cuda, decompositions, gpu_rules, gpu_steps
from harness.compiler.gpu_steps import Check, Constant, GpuStep, HostBuffer, Operation, whole, with_leaves
from harness.compiler.recorder import Recorder, tensors_in
from harness.compiler.steps import Buffer, Unsupported, View, dense

aten = torch.ops.aten
CPU = torch.device("cpu")
LEAST_DRAWS = {torch.float32: 2**-25, torch.float64: 2**-54}  # A draw of 0 would have no logarithm.


class GpuRecorder(Recorder):
    is_for_gpu = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._twins: dict[Buffer, Tensor] = {}
        self._overwritten: list[tuple[Tensor, Tensor]] = []  # the memory of each state, and a copy
        self._draws_on = device
        self._has_cudnn = torch.backends.cudnn.enabled

    def undo(self) -> None:
        super().undo()
        for memory, copy in self._overwritten:
            memory.copy_(copy)

    @contextmanager
    def torch_settings(self) -> Iterator[None]:
        """Also keeps the backward pass in this thread.

        cuDNN's recurrent layer finds its weights by their addresses, and has a random stream of its own.
        """
        with (
            super().torch_settings(),
            cuda.repeatable(),
            cuda.with_cudnn(False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield

    def add_copy(self, out: View, source: View) -> None:
        reads = [out.buffer, source.buffer]
        self.steps.append(Operation(aten.copy_.default, (out, source), {}, reads, [out.buffer], [None]))

    def finished_steps(self, renames: Mapping[Buffer, Buffer], kept: Collection[Buffer]) -> list[GpuStep]:
        self._twins.clear()
        steps = list(self.steps)
        if renames:
            outs = list(renames.values())
            lists = [[dense(each, [each.count]) for each in buffers] for buffers in (outs, renames)]
            steps.append(Operation(aten._foreach_copy_.default, lists, {}, [*outs, *renames], outs, []))
        return gpu_steps.without_unused(steps, kept)

    def buffers_in(self, steps: Iterable[GpuStep]) -> set[Buffer]:
        return {buffer for step in steps for buffer in gpu_steps.buffers_of(step)}

    def require(self, holds: Tensor, error: type[Exception], message: str) -> None:
        fault = self._add_fault(error, message)
        self.steps.append(Check(self.view(holds), fault))
        with self.paused():
            if not holds.all():
                raise error(self.faults[fault][1])

    def uniform(self, shape: Any, dtype: torch.dtype, generator: torch.Generator | None) -> Tensor:
        """Draws from a generator of the program's own, which each run seeds with a key from the given one."""
        generator = self._known_generator(generator)
        drawn = torch.empty(shape, dtype=dtype, device=self._draws_on)
        with self.paused():
            if generator not in self.keys:
                self.keys[generator] = torch.Generator(self.device).manual_seed(gpu_steps.draw_key(generator))
            bounds = LEAST_DRAWS[dtype], 1.0
            self._record(aten.uniform_.default, (drawn, *bounds), {"generator": self.keys[generator]})
        return drawn

    def lowered(self, name: str, in_torch: Callable[[], Tensor], *arguments: Any) -> Tensor:
        return in_torch()

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self._draws_on = self._device_of_results(args, kwargs)
        return super()._draw(func, args, kwargs)

    def _note_adopted(self, tensor: Tensor, buffer: Buffer) -> None:
        """Does nothing, since a twin is made when it is first needed."""

    def _constant(self, tensor: Tensor) -> Tensor:
        buffer = self._new_buffer(tensor)
        self.steps.append(Constant(buffer, whole(tensor).to(self.device, copy=True)))
        return tensor

    def _operate(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unsupported
        with self:
            if any(each.is_out for each in func._schema.arguments):
                return decompositions.without_mutation(func, args, kwargs)
            if name == "copy_" and not isinstance(args[1], Tensor):
                return args[0].fill_(args[1])
            rule = gpu_rules.RULES.get(name.removesuffix("_"))
            found = rule(self, *args, **kwargs) if rule else NotImplemented
            if found is not NotImplemented:
                return args[0].copy_(found) if name.endswith("_") else found
        return self._record(func, args, kwargs)

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operation on the GPU, and returns its results where the function expects them."""
        results_on = self._device_of_results(args, kwargs)
        kwargs = self._for_the_gpu(func, kwargs)
        viewed_args, viewed_kwargs = with_leaves((args, kwargs), Tensor, self.view)
        given = tensors_in([*args, *kwargs.values()])
        written = _written_by(func, args, kwargs)
        for tensor in written:
            self._note_write(tensor)

        twins = {id(each): self._on_gpu(each) for each in given}
        gpu_args, gpu_kwargs = with_leaves((args, kwargs), Tensor, lambda each: twins[id(each)])
        with cuda.with_cudnn(self._has_cudnn), cuda.refusing_waits():
            found = func(*gpu_args, **gpu_kwargs)
        for tensor in filter(self._is_on_host, written):
            tensor.copy_(twins[id(tensor)])

        originals = {id(twins[id(each)]): each for each in given}
        makes: list[Buffer | None] = []

        def handed_over(result: Tensor) -> Tensor:
            if id(result) in originals or self.storage(result):
                makes.append(None)
                return originals.get(id(result), result)
            if results_on.type == self.device.type:
                makes.append(self._new_buffer(result))
                return result
            own = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=results_on)
            buffer = self._new_buffer(own)
            self._twins[buffer] = whole(result)
            makes.append(buffer)
            return own.copy_(result)

        returned = with_leaves(found, Tensor, handed_over)
        reads = [self.view(each).buffer for each in given]
        writes = [self.view(each).buffer for each in written]
        self.steps.append(Operation(func, viewed_args, viewed_kwargs, reads, writes, makes))
        return returned

    def _device_of_results(self, args: Any, kwargs: dict[str, Any]) -> torch.device:
        if kwargs.get("device"):
            return kwargs["device"]
        is_on_host = all(map(self._is_on_host, tensors_in([*args, *kwargs.values()])))
        return CPU if is_on_host else self.device

    def _for_the_gpu(self, func: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Returns the keywords with which an operation that takes a device makes its result on the GPU."""
        if not any(each.name == "device" for each in func._schema.arguments):
            return kwargs
        asked = kwargs.get("device") or CPU
        if asked not in (CPU, self.device, torch.device(self.device.type)):
            raise Unsupported(f"on {asked}")
        return {key: each for key, each in kwargs.items() if key != "pin_memory"} | {"device": self.device}

    def _note_write(self, tensor: Tensor) -> None:
        storage = self.storage(tensor)
        assert storage
        if storage.buffer.is_state and not storage.is_written:
            self._overwritten.append((whole(tensor).data, whole(tensor).clone()))
        storage.is_written = True

    def _on_gpu(self, tensor: Tensor) -> Tensor:
        if not self._is_on_host(tensor):
            return tensor
        view = self.view(tensor)
        if view.buffer not in self._twins:
            self._twins[view.buffer] = whole(tensor).to(self.device)
        return gpu_steps.seen_as(self._twins[view.buffer], view)

    def _new_buffer(self, tensor: Tensor, kind: type[Buffer] = Buffer) -> Buffer:
        return super()._new_buffer(tensor, HostBuffer if self._is_on_host(tensor) else kind)

    def _is_on_host(self, tensor: Tensor) -> bool:
        return tensor.device != self.device


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the arguments that an operation changes in place."""
    parameters = func._schema.arguments
    given = dict(zip([each.name for each in parameters], args, strict=False)) | kwargs
    names = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
    if func.overloadpacket.__name__ in decompositions.WRITE_THEIR_ARGUMENTS and given["training"]:
        names = ["running_mean", "running_var"]
    if func.overloadpacket.__name__.startswith("_fused_adam"):
        names.remove("grads")  # It writes them only to undo a loss's scaling.
    return tensors_in([given.get(name) for name in names])
