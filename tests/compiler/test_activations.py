"""Products that do their activations themselves, beside the same programs without that."""

import pytest
import torch
from torch import nn

from harness.compiler import activations, passes
from harness.job import compiled
from harness.kernels.program import Activation


def gradients(activation):
    def function(x, first, second):
        first = first.clone().requires_grad_()
        return torch.autograd.grad((activation(x @ first) @ second).square().sum(), first)[0]

    return function


def sums_are_returned(x, first, second):
    sums = x @ first
    return torch.cat([sums.relu(), sums])


def sums_change_first(x, first, second):
    sums = x @ first
    sums[0] -= 1
    return sums.relu()


def outputs_come_later(x, first, second):
    sums = x @ first
    return torch.ops.aten.tanh_backward(sums, (x @ second).sin())


def outputs_change(x, first, second):
    outputs = x.sin()
    sums = x @ first
    outputs -= 0.5
    return torch.ops.aten.threshold_backward(sums, outputs, 0)


CASES = {
    "relu": (gradients(torch.relu), [Activation.RELU, Activation.RELU_BACKWARD]),
    "in place": (gradients(nn.ReLU(inplace=True)), [Activation.RELU, Activation.RELU_BACKWARD]),
    "tanh": (gradients(torch.tanh), [Activation.TANH, Activation.TANH_BACKWARD]),
    "another threshold": (lambda x, a, b: torch.ops.aten.threshold_backward(x @ a, x, 0.5), []),
    "turned outputs": (lambda x, a, b: torch.ops.aten.threshold_backward(x @ a, x.T, 0), []),
    "a part": (lambda x, a, b: (x @ a)[:5].relu(), []),
    "sums are returned": (sums_are_returned, []),
    "sums change first": (sums_change_first, []),
    "outputs come later": (outputs_come_later, []),
    "outputs change": (outputs_change, []),
}


@pytest.mark.parametrize("name", CASES)
def test_an_activation_is_fused_only_where_that_changes_no_bit(name, monkeypatch):
    function, expected = CASES[name]
    fused = []

    def noting(steps, results):
        steps = activations.fuse_activations(steps, results)
        products = [step for step in steps if getattr(step, "kind", None) == "product"]
        fused.extend(number for step in products for number in step.numbers)
        return steps

    torch.manual_seed(0)
    arguments = [torch.randn(20, 20) / 3 for _ in range(3)]
    monkeypatch.setattr(passes, "fuse_activations", noting)
    found = compiled(function)(*arguments)
    assert fused == expected
    monkeypatch.setattr(passes, "fuse_activations", lambda steps, results: steps)
    assert torch.equal(found, compiled(function)(*arguments))
    torch.testing.assert_close(found, function(*arguments))
