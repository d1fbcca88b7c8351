"""Steps torch's usual optimizers with tensors alone, where their own code would read the step count.

Each step is held to the optimizer's own, which a copy of it takes. Any other optimizer is traced as it is.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardshrink
from torch.optim import Optimizer
from torch.optim import optimizer as hooks
from torch.utils import _pytree

from harness.compiler import agreement
from harness.compiler.numbers import Followed, Number
from harness.compiler.recorder import Recorder

TINY = 1e-36  # A moment below this is zero, since CPUs are slow on the denormal numbers that would follow.

Group = dict[str, Any]
State = dict[str, Any]


def _gradient(parameter: Tensor, group: Group, *, decays: bool = True) -> Tensor:
    gradient = parameter.grad
    assert gradient is not None
    if group["maximize"]:
        gradient = -gradient
    return gradient + parameter * group["weight_decay"] if decays and group["weight_decay"] else gradient


def _moment(state: State, name: str, parameter: Tensor) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(parameter)
    return state[name]


def _count(parameter: Tensor, group: Group, state: State) -> Tensor:
    """Returns the count of a parameter's steps, which lies where torch would put it."""
    if "step" not in state:
        is_beside = group.get("fused") or group.get("capturable")
        state["step"] = torch.zeros((), device=parameter.device if is_beside else None)
    return state["step"]


def _count_step(parameter: Tensor, group: Group, state: State) -> Tensor:
    return _count(parameter, group, state).add_(1)


def _average(moment: Tensor, values: Tensor, kept: Any) -> Tensor:
    return moment.copy_(hardshrink(moment * kept + values * (1 - kept), TINY))


def adam_moments(mean: Tensor, square: Tensor, gradient: Tensor, betas: Any) -> tuple[Tensor, Tensor]:
    """Moves the means of the gradient and of its square in place, and returns them."""
    return _average(mean, gradient, betas[0]), _average(square, gradient * gradient, betas[1])


def adam_rates(step: Tensor, lr: Any, betas: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the size of this step, and a factor for the squares' roots."""
    first, second = _corrections(betas, step.double())
    return (first.reciprocal() * lr).to(dtype), second.rsqrt().to(dtype)


def adam_move(
    parameter: Tensor, mean: Tensor, square: Tensor, rates: tuple[Tensor, Tensor], eps: Any
) -> None:
    size, correction = rates
    parameter.sub_(mean * size / (square.sqrt() * correction + eps))


def _adam_moments(parameter: Tensor, group: Group, state: State, is_decoupled: bool) -> tuple[Tensor, Tensor]:
    """Decays the parameter or its gradient, and returns the new means of the gradient and of its square."""
    is_decoupled = is_decoupled or group.get("decoupled_weight_decay", False)
    gradient = _gradient(parameter, group, decays=not is_decoupled)
    if is_decoupled and group["weight_decay"]:
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
    moments = _moment(state, "exp_avg", parameter), _moment(state, "exp_avg_sq", parameter)
    return adam_moments(*moments, gradient, group["betas"])


def _corrections(betas: Any, step: Tensor) -> list[Tensor]:
    return [1 - torch.as_tensor(beta, dtype=torch.float64) ** step for beta in betas]


def _adam(parameter: Tensor, group: Group, state: State, *, is_decoupled: bool = False) -> None:
    rates = adam_rates(_count_step(parameter, group, state), group["lr"], group["betas"], parameter.dtype)
    mean, square = _adam_moments(parameter, group, state, is_decoupled)
    if group["amsgrad"]:
        square = _moment(state, "max_exp_avg_sq", parameter).clamp_min_(square)
    adam_move(parameter, mean, square, rates, group["eps"])


def adam_at_once(
    tensors: Sequence[Sequence[Tensor]], lr: Any, *, is_decoupled: bool, **settings: Any
) -> None:
    """Steps all parameters in one kernel of torch's, since on a GPU each kernel takes a while to start.

    `tensors` has its lists: parameters, gradients, means, squares, any largest squares, and counts.
    """
    kernel: Any = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
    kernel(*tensors, lr=torch.as_tensor(lr, dtype=torch.float32), **settings)


def _adam_on_gpu(optimizer: Optimizer, group: Group) -> None:
    trained = [each for each in group["params"] if each.grad is not None]
    for dtype in dict.fromkeys(each.dtype for each in trained):
        parameters = [each for each in trained if each.dtype == dtype]
        counts = [_count(each, group, optimizer.state[each]) for each in parameters]
        torch._foreach_add_(counts, 1)
        moments: dict[str, list[Tensor]] = {"exp_avg": [], "exp_avg_sq": [], "max_exp_avg_sq": []}
        for name in moments if group["amsgrad"] else list(moments)[:2]:
            moments[name] = [_moment(optimizer.state[each], name, each) for each in parameters]
        adam_at_once(
            [parameters, [each.grad for each in parameters], *moments.values(), counts],
            group["lr"],
            is_decoupled=type(optimizer) is torch.optim.AdamW or group.get("decoupled_weight_decay", False),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in ("weight_decay", "eps", "amsgrad", "maximize")},
        )


def _radam(parameter: Tensor, group: Group, state: State) -> None:
    step = _count_step(parameter, group, state).double()
    first, second = _corrections(group["betas"], step)
    mean, square = _adam_moments(parameter, group, state, is_decoupled=False)
    # These are the lengths of the average of squares: in the limit, and now.
    limit = 2 / (1 - torch.as_tensor(group["betas"][1], dtype=torch.float64)) - 1
    length = limit - 2 * step * (1 - second) / second
    rectifier = ((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length) * second).sqrt()
    factor = torch.where(length > 5, rectifier.to(parameter.dtype) / (square.sqrt() + group["eps"]), 1)
    parameter.sub_(mean * (first.reciprocal() * group["lr"]).to(parameter.dtype) * factor)


def _nadam(parameter: Tensor, group: Group, state: State) -> None:
    step = _count_step(parameter, group, state).double()
    if "mu_product" not in state:
        state["mu_product"] = torch.ones_like(state["step"])
    is_decoupled = group["decoupled_weight_decay"]
    gradient = _gradient(parameter, group, decays=not is_decoupled)
    mean, square = _adam_moments(parameter, group, state, is_decoupled)
    now, later = [
        (1 - 0.96 ** (each * group["momentum_decay"]) / 2) * group["betas"][0] for each in (step, step + 1)
    ]
    product = state["mu_product"].mul_(now).double()
    change = gradient * ((1 - now) / (1 - product)).to(parameter.dtype)
    change = change + mean * (later / (1 - product * later)).to(parameter.dtype)
    adam_move(
        parameter,
        change,
        square,
        adam_rates(step, group["lr"], (0.0, group["betas"][1]), parameter.dtype),
        group["eps"],
    )


def _adamax(parameter: Tensor, group: Group, state: State) -> None:
    gradient = _gradient(parameter, group)
    size, _ = adam_rates(_count_step(parameter, group, state), group["lr"], group["betas"], parameter.dtype)
    mean = _average(_moment(state, "exp_avg", parameter), gradient, group["betas"][0])
    largest = _moment(state, "exp_inf", parameter)
    largest.copy_(torch.maximum(largest * group["betas"][1], gradient.abs() + group["eps"]))
    parameter.sub_(mean * size / largest)


def _adagrad(parameter: Tensor, group: Group, state: State) -> None:
    gradient = _gradient(parameter, group)
    slowing = (_count_step(parameter, group, state).double() - 1) * group["lr_decay"] + 1
    if "sum" not in state:
        state["sum"] = torch.zeros_like(parameter) + group["initial_accumulator_value"]
    squares = state["sum"].add_(gradient * gradient)
    size = (slowing.reciprocal() * group["lr"]).to(parameter.dtype)
    parameter.sub_(gradient * size / (squares.sqrt() + group["eps"]))


def _adadelta(parameter: Tensor, group: Group, state: State) -> None:
    gradient = _gradient(parameter, group)
    _count_step(parameter, group, state)
    square = _average(_moment(state, "square_avg", parameter), gradient * gradient, group["rho"])
    changes = _moment(state, "acc_delta", parameter)
    change = (changes + group["eps"]).sqrt() / (square + group["eps"]).sqrt() * gradient
    _average(changes, change * change, group["rho"])
    parameter.sub_(change * group["lr"])


def _rmsprop(parameter: Tensor, group: Group, state: State) -> None:
    gradient = _gradient(parameter, group)
    _count_step(parameter, group, state)
    square = _average(_moment(state, "square_avg", parameter), gradient * gradient, group["alpha"])
    if group["centered"]:
        mean = _average(_moment(state, "grad_avg", parameter), gradient, group["alpha"])
        square = square - mean * mean
    change = gradient / (square.sqrt() + group["eps"])
    if group["momentum"] > 0:
        velocity = _moment(state, "momentum_buffer", parameter)
        change = velocity.copy_(hardshrink(velocity * group["momentum"] + change, TINY))
    parameter.sub_(change * group["lr"])


def _sgd(parameter: Tensor, group: Group, state: State) -> None:
    change = _gradient(parameter, group)
    if group["momentum"]:
        velocity = state.get("momentum_buffer")
        if velocity is None:
            velocity = change.clone()
            state["momentum_buffer"] = velocity
        else:
            velocity.copy_(hardshrink(velocity * group["momentum"] + change * (1 - group["dampening"]), TINY))
        change = change + velocity * group["momentum"] if group["nesterov"] else velocity
    parameter.sub_(change * group["lr"])


STEPS: dict[type, Callable[[Tensor, Group, State], None]] = {
    torch.optim.Adam: _adam,
    torch.optim.AdamW: lambda *arguments: _adam(*arguments, is_decoupled=True),
    torch.optim.Adadelta: _adadelta,
    torch.optim.Adagrad: _adagrad,
    torch.optim.Adamax: _adamax,
    torch.optim.NAdam: _nadam,
    torch.optim.RAdam: _radam,
    torch.optim.RMSprop: _rmsprop,
    torch.optim.SGD: _sgd,
}


class Steps:
    """Takes the place of each `optimizer.step()` in a trace. `stepped` has the optimizers."""

    def __init__(self, recorder: Recorder) -> None:
        self.stepped: list[Optimizer] = []
        self._recorder = recorder
        self._groups: dict[Optimizer, list[Group]] = {}

    @contextmanager
    def replacing(self) -> Iterator[None]:
        others = dict(hooks._global_optimizer_post_hooks)  # `announce` calls these after each run.
        hooks._global_optimizer_post_hooks.clear()
        before = hooks.register_optimizer_step_pre_hook(self._before)
        after = hooks.register_optimizer_step_post_hook(self._after)
        try:
            yield
        finally:
            before.remove()
            after.remove()
            hooks._global_optimizer_post_hooks.update(others)
            for optimizer, groups in self._groups.items():
                optimizer.param_groups = groups

    def _before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._recorder.is_paused:
            return
        self.stepped.append(optimizer)
        name = type(optimizer).__name__
        if type(optimizer) not in STEPS:
            return
        if any([*args[1:], *kwargs.values()]):
            raise self._recorder.refuse(f"{name}.step with a closure", "Call the closure before the step.")
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        if has_hooks or any(each["differentiable"] for each in optimizer.param_groups):
            raise self._recorder.refuse(
                f"{name} with a hook, or with differentiable=True,", "Step it outside."
            )
        with self._recorder.paused():
            twin = _twin(optimizer)
            before = [each.clone() for each in _parameters(twin)]
            twin.step()
        with torch.no_grad():
            for group in optimizer.param_groups:
                self._step(optimizer, group)
        with self._recorder.paused():
            for ours, theirs, start in zip(_parameters(optimizer), _parameters(twin), before, strict=True):
                difference = agreement.difference_of_steps(
                    *(each.numpy(force=True) for each in (ours, theirs, start))
                )
                if difference:
                    raise self._recorder.refuse(
                        f"{name}.step, for which the kernels give {difference},", agreement.BUG
                    )
        # The optimizer's own step follows, and finds nothing to do.
        self._groups[optimizer] = optimizer.param_groups
        optimizer.param_groups = []

    def _step(self, optimizer: Optimizer, group: Group) -> None:
        if self._recorder.is_for_gpu and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
            _adam_on_gpu(optimizer, group)
            return
        has_state = type(optimizer) is not torch.optim.SGD or group["momentum"]
        for parameter in group["params"]:
            if parameter.grad is not None:
                STEPS[type(optimizer)](parameter, group, optimizer.state[parameter] if has_state else {})

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._groups:
            optimizer.param_groups = self._groups.pop(optimizer)


def announce(optimizers: list[Optimizer]) -> None:
    """Calls the hooks that follow any optimizer's step, by which a job learns of an update."""
    for hook in hooks._global_optimizer_post_hooks.values():
        for optimizer in optimizers:
            hook(optimizer, (optimizer,), {})


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _twin(optimizer: Optimizer) -> Optimizer:
    """Returns an optimizer with copies of this one's parameters, gradients and state."""

    def copied(value: Any) -> Any:
        if issubclass(type(value), Number):
            return value.value if type(value) is Followed else value.held.item()
        return value.detach().clone() if isinstance(value, Tensor) else value

    twin = copy.copy(optimizer)
    twin.param_groups = _pytree.tree_map(copied, optimizer.param_groups)
    twin.state = defaultdict(dict)
    for parameter, own in zip(_parameters(optimizer), _parameters(twin), strict=True):
        own.grad = copied(parameter.grad)
        twin.state[own] = _pytree.tree_map(copied, optimizer.state.get(parameter, {}))
    return twin
