"""A pass that has a product do the activation that follows it, or that activation's backward pass."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence

from harness.compiler.steps import Buffer, Call, Elementwise, Node, Step, View, views_of
from harness.kernels.program import Activation

# As `_written_out` gives them: x is the product's result, and y is what the forward pass gave.
EXPRESSIONS = {
    "relu(x)": Activation.RELU,
    "hyperbolic_tangent(x)": Activation.TANH,
    "threshold(x, y, 0.0)": Activation.RELU_BACKWARD,
    "mul(x, sub(1.0, mul(y, y)))": Activation.TANH_BACKWARD,
}
MOST_NODES = 7  # of those


def fuse_activations(steps: Sequence[Step], results: Collection[Buffer]) -> list[Step]:
    """Returns steps that leave the same in `results` and in the user's state."""
    uses: dict[Buffer, list[int]] = defaultdict(list)
    for place, step in enumerate(steps):
        for buffer in {view.buffer for view in views_of(step)}:
            uses[buffer].append(place)

    def between(buffer: Buffer, after: int, until: int) -> list[int]:
        places = uses[buffer]
        return places[bisect_right(places, after) : bisect_right(places, until)]

    fused: list[Step | None] = list(steps)
    for place, product in enumerate(steps):
        if not (isinstance(product, Call) and product.kind == "product" and product.out.is_whole):
            continue
        sums = product.out.buffer
        later = between(sums, place, len(steps))
        follower = fused[later[0]] if later else None
        if not (isinstance(follower, Elementwise) and follower.out):
            continue
        activation, outputs = _activation(follower, sums)
        if not activation:
            continue
        out = follower.out.buffer
        if out is not sums:
            are_sums_needed = len(later) > 1 or sums in results or sums.is_state
            # The result is now written earlier, so nothing may see that.
            if are_sums_needed or out.is_state or between(out, place - 1, later[0] - 1):
                continue
        if any(
            _writes(steps[at], each.buffer)
            for each in outputs
            for at in between(each.buffer, place, later[0])
        ):
            continue
        result = View(out, 0, product.out.axes)
        fused[place] = Call("product", result, (*product.reads, *outputs), (activation.value,))
        fused[later[0]] = None
    return [step for step in fused if step]


def _activation(step: Elementwise, sums: Buffer) -> tuple[Activation, tuple[View, ...]]:
    """Returns which activation of `sums` a step is, if any, and the outputs that a backward one reads."""
    outputs = tuple({view for view in step.reads if view.buffer is not sums})
    are_alike = all(view.is_whole and view.buffer.dtype == sums.dtype for view in views_of(step))
    is_short = len(step.nodes) <= MOST_NODES and len(outputs) <= 1
    # A product does not follow its outputs when the user's state moves.
    if not (are_alike and is_short and step.count == sums.count) or any(v.buffer.is_state for v in outputs):
        return Activation.NONE, ()
    return EXPRESSIONS.get(_written_out(step.expression, sums), Activation.NONE), outputs


def _written_out(node: Node, sums: Buffer) -> str:
    if node.name == "constant":
        return repr(node.value)
    if node.name == "load" and node.view:
        return "x" if node.view.buffer is sums else "y"
    return f"{node.name}({', '.join(_written_out(each, sums) for each in node.operands)})"


def _writes(step: Step, buffer: Buffer) -> bool:
    return step.out is not None and step.out.buffer is buffer
