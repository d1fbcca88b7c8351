"""Writes a module's graph as the statements of a C function.

Whatever does not depend on the inputs is worked out now, by torch, and becomes a constant.
"""

import operator
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_map_only

import harness
from harness.errors import Refused
from harness.rl.c_export import elementwise, layers, moving, reductions, tracing
from harness.rl.c_export.arrays import Array, NoC, without_data
from harness.rl.c_export.function import OUT_OF_RANGE, Function, Value

# Each takes the function, a tensor that is like the result, and then the operation's own arguments.
OPERATIONS: dict[str, Any] = {
    **elementwise.OPERATIONS,
    **moving.OPERATIONS,
    **reductions.OPERATIONS,
    **layers.OPERATIONS,
}
NUMBER_TYPES = {torch.SymBool: torch.bool, torch.SymInt: torch.int64, torch.SymFloat: torch.float64}
ASSERTION = "_assert_async"
FRAME = re.compile(r'File "(.*)", line (\d+)')
LIBRARIES = (Path(torch.__file__).parent, Path(harness.__file__).parent)


def translate(function: Function, module: torch.nn.Module, inputs: Sequence[Array]) -> list[Value]:
    """Writes what the module does with these inputs, and returns its outputs."""
    examples = [torch.zeros(each.shape, dtype=each.dtype) for each in inputs]
    with torch.no_grad():
        program = tracing.trace(module, examples, {*OPERATIONS, "as_strided"})
        stored: dict[Any, Any] = {**program.state_dict, **program.constants}
        given = iter(inputs)
        arguments = []
        for each in program.graph_signature.input_specs:
            arguments.append(next(given) if each.kind == InputKind.USER_INPUT else stored.get(each.target))
        arguments = tree_map_only(Tensor, Tensor.detach, arguments)
        outputs = _Writer(function).run(program.graph_module, arguments)
    kinds = [each.kind for each in program.graph_signature.output_specs]
    return [output for output, kind in zip(outputs, kinds, strict=True) if kind == OutputKind.USER_OUTPUT]


class _Writer:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._values: dict[Any, Value] = {}  # by node, for those that this graph or an outer one still needs

    def run(self, module: fx.GraphModule, arguments: Sequence[Value]) -> list[Value]:
        """Writes a graph, and returns its outputs. They hold until the next array is made."""
        last_users = _last_users(module.graph)
        self._values.update(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        *nodes, output = (node for node in module.graph.nodes if node in last_users)
        for node in nodes:
            if node.op == "get_attr":
                self._values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                try:
                    self._values[node] = self._call(node)
                except NoC as lack:
                    raise Refused(_refusal(node, str(lack))) from None
            for used in node.all_input_nodes:
                if last_users[used] is node:
                    del self._values[used]
            self._function.free_all_but(_arrays(list(self._values.values())))
        return tree_leaves(fx.map_arg(output.args, self._values.__getitem__))

    def _call(self, node: fx.Node) -> Value:
        operation: Any = node.target
        name = tracing.name_of(operation)
        arguments: Any = fx.map_arg(node.args, self._values.__getitem__)
        options: Any = fx.map_arg(node.kwargs, self._values.__getitem__)
        if tracing.is_random(operation):
            raise NoC("to draw at random")
        if name == "with_effects":
            raise NoC(f"for {arguments[1]}")
        if not _arrays([arguments, options]):
            return operation(*arguments, **options)
        if operation is operator.getitem:
            return _chosen_result(*arguments)
        if name == "sym_size":
            return arguments[0].shape[arguments[1]]
        if name == ASSERTION:
            self._function.fail_if(f"!{arguments[0].view([]).at([])}", OUT_OF_RANGE)
            return None
        if name == "index":
            arguments = (arguments[0], moving.without_masks(arguments[1]))
        return self._write(node, name, arguments, options)

    def _write(self, node: fx.Node, name: str, arguments: Any, options: Any) -> Value:
        function = self._function
        if name not in (*OPERATIONS, "cond", "as_strided"):
            raise NoC
        like = _like_result(node, arguments, options)
        if all(each.numel() == 0 for each in tree_leaves(like)):
            return tree_map_only(Tensor, lambda each: torch.zeros(each.shape, dtype=each.dtype), like)

        first_line = len(function.lines)
        result: Value
        if name == "cond":
            result = self._branch(like, *arguments)
        elif name == "as_strided":
            result = moving.restrided(function, like, arguments[0], node.all_input_nodes[0].meta["val"])
        else:
            result = OPERATIONS[name](function, like, *arguments, **options)
        result = tree_map_only(Array, self._rounded, result)
        function.label(first_line, name)
        return result

    def _branch(
        self, like: Any, condition: Value, if_true: Any, if_false: Any, operands: Sequence[Value]
    ) -> list[Array]:
        """Writes `torch.cond`."""
        function = self._function
        results = [function.new(each.shape, each.dtype) for each in like]
        shape = getattr(condition, "shape", ())
        test = function.read(condition, shape, ["0"] * len(shape), torch.bool)
        for head, branch in ((f"if ({test})", if_true), ("else", if_false)):
            self._values[branch] = results  # The branch must not take their memory.
            with function.braces(head):
                for result, output in zip(results, self.run(branch, operands), strict=True):
                    function.copy(result, output)
            del self._values[branch]
        return results

    def _rounded(self, array: Array) -> Array:
        return elementwise.round_to_half(self._function, array) if array.dtype == torch.float16 else array


def _last_users(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """Returns each node that an output or an assertion on values needs, with the last one that reads it."""
    found: dict[fx.Node, fx.Node] = {}
    for node in reversed(graph.nodes):
        if node.op == "output" or (node.op == "call_function" and tracing.name_of(node.target) == ASSERTION):
            found[node] = node
        if node in found:
            for used in node.all_input_nodes:
                found.setdefault(used, node)
    return found


def _like_result(node: Any, arguments: Any, options: Any) -> Any:
    """Returns a tensor with the shape and the type of each result. A Python number is one with no axes."""
    traced = node.meta["val"]
    if type(traced) in NUMBER_TYPES:
        return torch.empty((), dtype=NUMBER_TYPES[type(traced)])
    if all(isinstance(size, int) for each in tree_leaves(traced) for size in each.shape):
        return traced
    # The tracer does not know how many entries a mask chooses, even where that mask is a constant.
    try:
        return node.target(*without_data(arguments), **without_data(options))
    except (RuntimeError, TypeError):
        raise NoC("with a size that depends on the observation") from None


def _arrays(values: Any) -> list[Array]:
    return [each for each in tree_leaves(values) if isinstance(each, Array)]


def _chosen_result(results: Sequence[Value], place: int) -> Value:
    if results[place] is None:
        raise NoC("for the indices of a pooling")
    return results[place]


def _refusal(node: fx.Node, use: str) -> str:
    """Names the operation, and the line of the user's own module that it comes from, if torch noted one."""
    if node.target is operator.getitem:
        node = node.all_input_nodes[0]
    what = f"`{tracing.name_of(node.target)}` {use}".strip()
    for file, line in reversed(FRAME.findall(node.meta.get("stack_trace") or "")):
        if not any(map(Path(file).is_relative_to, LIBRARIES)):
            what += f", under {Path(file).name} line {line}"
            break
    return (
        f"The policy cannot be written in C. It uses torch's {what}. Write that another way, or use "
        "--format onnx."
    )
