"""Writes the C file: the comment that documents it, and the one function that is the policy."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from harness.envs.spec import MASK
from harness.rl.c_export import graph
from harness.rl.c_export.arrays import Array, Block, c_type, literal, row_major
from harness.rl.c_export.function import FAILURES, INDENT, NO_CHOICE, NOT_A_NUMBER, Function
from harness.rl.portable import STATE, Portable
from harness.storage.c_exports import FIRST_LINE

NAME = "policy_act"
MOST_NAME_LENGTH = 56  # C99 tells names apart by their first 63 characters.
NUMBERS_PER_LINE = 6

USAGE = """
This is C99. It needs only the standard math library, and allocates nothing.
To give the function another name, compile with -DPOLICY_ACT=name. It is the file's only name.
Its scratch space is static. To call it from several threads at once, compile as C11
with -DPOLICY_SCRATCH="static _Thread_local".
"""
PREAMBLE = f"""
#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "The policy relies on infinities and NaNs. Compile it without -ffast-math or -Ofast."
#endif

#ifndef POLICY_ACT
#define POLICY_ACT {NAME}
#endif
#ifndef POLICY_SCRATCH
#define POLICY_SCRATCH static
#endif
"""


@dataclass(frozen=True)
class Signature:
    """The function's arrays, by the names that the other formats give them. Each has a batch axis of 1."""

    inputs: dict[str, Array]
    outputs: dict[str, Array]

    def declaration(self, name: str) -> str:
        parameters = [f"const {_parameter(array)}" for array in self.inputs.values()]
        parameters += map(_parameter, self.outputs.values())
        return f"int {name}({', '.join(parameters)})"


class _WithStatus(torch.nn.Module):
    """Gives a policy's outputs, and last a status. That is 0 unless the action cannot be trusted."""

    def __init__(self, policy: Portable) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *given: Tensor) -> list[Tensor]:
        parts, memory = self.policy.observe(given)
        outputs = self.policy.respond(parts, memory, given)
        checked = [*parts.values(), *outputs[: len(self.policy.action_names)]]
        has_nan = torch.stack([each.isnan().any() for each in checked if each.is_floating_point()]).any()
        status = has_nan * NOT_A_NUMBER
        if MASK in self.policy.input_names:
            mask = given[self.policy.input_names.index(MASK)]
            for flags in mask.split(list(self.policy.spec.actions.choices), dim=1):
                status = status.where(flags.any(), NO_CHOICE)
        return [*outputs, status]


def write_policy(policy: Portable, path: Path, notes: Mapping[str, str]) -> Signature:
    inputs = dict(zip(policy.input_names, (each[:1] for each in policy.examples()), strict=True))
    remarks = []
    if policy.frame_stack > 1:
        remarks.append(f"An observation holds the last {policy.frame_stack} frames, oldest first.")
        remarks.append("An episode's first frame stands in for those before it.")
    if MASK in inputs:
        remarks.append(f"{MASK} is true for each choice that is allowed.")
    if STATE in inputs:
        remarks.append("Begin each episode with a state of zeros, and feed each next_state back.")
        remarks.append("The two may be the same array.")
    return write(_WithStatus(policy), inputs, policy.output_names, path, remarks, notes)


def write(
    module: torch.nn.Module,
    examples: Mapping[str, Tensor],
    output_names: Sequence[str],
    path: Path,
    remarks: Sequence[str],
    notes: Mapping[str, str],
) -> Signature:
    """Writes a module whose last output is the status to return. `notes` may be anybody's text."""
    identifiers = _identifiers([*examples, *output_names])
    inputs = {name: _argument(identifiers[name], example) for name, example in examples.items()}
    function = Function()
    *results, status = graph.translate(function, module, list(inputs.values()))
    variable = function.assign("status", torch.int64, function.read(status, [], [], torch.int64))
    function.fail_if(variable, f"(int){variable}")

    # An output may be given the same memory as an input, so none is written until all are known.
    given = {each.block for each in inputs.values()}
    results = [function.clone(each) if getattr(each, "block", None) in given else each for each in results]
    outputs = {}
    for name, result in zip(output_names, results, strict=True):
        outputs[name] = function.copy(_argument(identifiers[name], result), result)

    signature = Signature(inputs, outputs)
    with path.open("w", encoding="ascii", newline="\n") as file:
        file.write(_comment(signature, function, remarks, notes))
        file.write(PREAMBLE)
        file.writelines(f"{line}\n" for line in _definition(signature, function))
    return signature


def _identifiers(names: Sequence[str]) -> dict[str, str]:
    """Returns a different C name for each. Ours come first, since they have no key of the user's in them."""
    found: dict[str, str] = {}
    for name in sorted(names, key=lambda name: "." in name):
        stem = "_".join(re.findall("[A-Za-z0-9]+", name))[:MOST_NAME_LENGTH]
        identifier = stem
        count = 1
        while identifier in found.values():
            count += 1
            identifier = f"{stem}_{count}"
        found[name] = identifier
    return found


def _argument(identifier: str, like: Tensor | Array) -> Array:
    shape = tuple(like.shape)
    return Array(Block(identifier, 0, math.prod(shape)), like.dtype, shape, row_major(shape))


def _parameter(array: Array) -> str:
    return f"{c_type(array.dtype)} {array.block.array}[{array.block.size}]"


def _quoted(text: object) -> str:
    """Returns JSON in ASCII that cannot end a comment, begin one, or hold a trigraph."""
    return json.dumps(text).replace("*", r"\u002a").replace("?", r"\u003f")


def _comment(
    signature: Signature, function: Function, remarks: Sequence[str], notes: Mapping[str, str]
) -> str:
    lines = ["", f"{INDENT}{signature.declaration(NAME)};", ""]
    for verb, arrays in (("takes", signature.inputs), ("gets", signature.outputs)):
        for name, array in arrays.items():
            lines.append(f"{array.block.array} {verb} {_quoted(name)}, of shape {list(array.shape[1:])}.")
    lines += ["Each array is flat, and its last axis varies fastest.", *remarks, ""]
    lines.append("It returns 0 once it has written its outputs. Otherwise it writes none, and returns:")
    lines += [f"{INDENT}{status} if {cause}." for status, cause in FAILURES.items()]
    lines += [*USAGE.splitlines(), ""]
    constant_bytes = sum(len(each) * _entry_bytes(c_type(each.dtype)) for each in function.constants.values())
    scratch_bytes = sum(size * _entry_bytes(kind) for kind, size in function.scratch.values())
    lines += [f"It has {constant_bytes:,} bytes of constants, and {scratch_bytes:,} of scratch space.", ""]
    for name, text in notes.items():
        lines.append(f"{name}: {_quoted(json.loads(text) if name == 'statistics' else text)}")
    return "\n".join([FIRST_LINE, *(f" * {line}".rstrip() for line in lines), " */\n"])


def _entry_bytes(kind: str) -> int:
    return getattr(torch, kind.removesuffix("_t")).itemsize


def _definition(signature: Signature, function: Function) -> Iterator[str]:
    """Yields the function's lines. All its data is inside it, so two policies share no name but its own."""
    declaration = signature.declaration("POLICY_ACT")
    yield from ["", f"{declaration};", "", declaration, "{"]
    for name, (kind, size) in function.scratch.items():
        yield f"{INDENT}POLICY_SCRATCH {kind} {name}[{size}];"
    for name, kind in sorted(function.variables.items()):
        yield f"{INDENT}{kind} {name};"
    for name, numbers in function.constants.items():
        yield f"{INDENT}static const {c_type(numbers.dtype)} {name}[{len(numbers)}] = {{"
        flat = numbers.numpy()
        dtype = numbers.dtype
        for start in range(0, len(flat), NUMBERS_PER_LINE):
            row = flat[start : start + NUMBERS_PER_LINE].tolist()
            yield f"{INDENT * 2}{', '.join(literal(number, dtype) for number in row)},"
        yield f"{INDENT}}};"
    yield ""
    inputs = [array.block.array for array in signature.inputs.values()]
    for name in (*inputs, *function.scratch, *function.constants):  # A policy need not read each of them.
        yield f"{INDENT}(void){name};"
    yield ""
    yield from function.lines
    yield from [f"{INDENT}return 0;", "}", "", "#undef POLICY_ACT"]
