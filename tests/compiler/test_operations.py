"""Each kind of operation gives what torch gives, forwards and backwards, also on later values."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions, nn
from torch.nn import functional

from harness.job import compiled


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5, equal_nan=True)


def with_gradients(function):
    def both(*inputs):
        leaves = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]
        found = function(*leaves)
        if not found.requires_grad:
            return found
        weights = torch.arange(found.numel()).view(found.shape).cos()
        wanted = [each for each in leaves if each.requires_grad]
        return found.detach(), torch.autograd.grad((found * weights).sum(), wanted, allow_unused=True)

    return both


def holds(function, make_inputs):
    fast = compiled(function)
    for seed in range(2):
        torch.manual_seed(seed)
        inputs = make_inputs()
        assert_close(fast(*inputs), function(*inputs))


def written(x, y):
    z = x * 2
    z[1:, ::2] += y[:-1, ::2]
    z[0] = 3
    z.T[1].mul_(2)
    return z.relu_()


def masked(x, y):
    z = x.clone()
    z[y > 0] = 0.5
    return z


def standardized_where(x, mask):
    x[mask] -= x[mask].mean()
    x[mask] = x[mask] / x[mask].std()
    return x


def beta(x, y):
    return distributions.Beta(x.exp(), y.exp())


def joint(x, y, **spread):
    normal = distributions.MultivariateNormal(x, **spread)
    return normal.log_prob(y) + normal.entropy()


def put(x, y, i):
    z = x.clone()
    z[torch.arange(5), i] = y[:, 0]
    return z


ACTIVATIONS = (
    "relu relu6 elu selu celu gelu silu mish softplus leaky_relu hardtanh hardswish softsign logsigmoid"
)
OPERATIONS = {
    **{name: lambda x, y, i, name=name: getattr(functional, name)(x * 3) for name in ACTIVATIONS.split()},
    "gelu by tanh": lambda x, y, i: functional.gelu(x, approximate="tanh"),
    "activations with settings": lambda x, y, i: (
        functional.softplus(9 * x, 2, 5) + functional.elu(y * 1, 0.5, inplace=True) + (3 * x).erf()
    ),
    "numbers for NaNs": lambda x, y, i: (
        x.where(y > 0, (y.detach() * 2).round() / 0).nan_to_num(1, 2, 3) + y.where(x > 0, math.nan).nansum(0)
    ),
    "mean Huber loss": lambda x, y, i: functional.huber_loss(x, y, delta=0.7),
    "arithmetic": lambda x, y, i: (1 - x) * y / (2 + y.abs()) + 3 / (1 + x * x) - torch.add(x, y, alpha=0.3),
    "exponentials": lambda x, y, i: (
        x.exp() + y.expm1() + x.abs().log() + y.abs().log1p() + x.sigmoid() * y.tanh()
    ),
    "trigonometry": lambda x, y, i: (9 * x).sin() + y.cos() + (x.tanh() * 0.9).atanh() + x.erf() + y.sinh(),
    "powers": lambda x, y, i: (
        x**2 + x**3 + y.abs() ** 0.5 + y.abs() ** 1.7 + 2**x + (y.abs() + 1) ** x + x**4
    ),
    "rounding": lambda x, y, i: (
        (3 * x).floor() + (3 * y).ceil() * (3 * x).round() + y.sign() + x % 0.7 + x.detach() // 0.3
    ),
    "clamps": lambda x, y, i: x.clamp(-0.5, 0.3) + x.clamp(min=y) + torch.minimum(x, y) * torch.max(x, y),
    "choices": lambda x, y, i: torch.where((x > y) & ~(y <= 0) | (x == 1), x, 2.0) + x.masked_fill(y < 0, 1),
    "lerp": lambda x, y, i: x.lerp(y, 0.2) + x.lerp(y, y.sigmoid()) + x.addcmul(x, y, value=2),
    "doubles": lambda x, y, i: ((x.double().exp() + 1).log().tanh() * y).sum(0).float(),
    "integers": lambda x, y, i: (i * 3 - 7) // 2 + i % 3 + (x[:, 0] * 5).long() + i**2 + (i / 2).int(),
    "bytes": lambda x, y, i: ((i * 40).byte() * 3 + 7).float() / 255 + (i > 2) + i.short() * 20000,
    "numbers beyond a byte": lambda x, y, i: ((i * 40).byte() < 300) + (i * 20).char() // 300,
    "sums": lambda x, y, i: x.sum(0) + x.mean(1, True) + y.sum() + y.T.sum(1) + (x > 0).sum() + x.cumsum(1),
    "sums of blocks": lambda x, y, i: (x[:, None] * y[:, :, None]).sum((0, 2)),
    "products along": lambda x, y, i: x.detach().prod(0),
    "spread": lambda x, y, i: x.var(0) + y.std() + x.var(1, keepdim=True, unbiased=False),
    "norms": lambda x, y, i: x.norm() + y.norm(1, dim=0) + functional.normalize(x) + x.norm(math.inf),
    "extremes": lambda x, y, i: x.max() + x.min(0).values + y.max(1, True).values + x.amax(0) + y.amin(),
    "where extremes are": lambda x, y, i: x.argmax(1) + y.argmin(1) + x.T.argmax() + y.max(1).indices,
    "any and all": lambda x, y, i: (x > 1).any(1) ^ (y > -1).all(1) ^ x.isfinite().all() ^ y.isnan().any(),
    "softmax": lambda x, y, i: x.softmax(0) + y.log_softmax(1) + x.logsumexp(1, True),
    "masked softmax": lambda x, y, i: x.masked_fill(torch.arange(6) == i[:, None], -math.inf).softmax(1),
    "sorting": lambda x, y, i: x.sort(1).values + x.sort(0, descending=True).values + y.topk(1).values,
    "products": lambda x, y, i: x @ y.T @ x + x @ y[0] @ y + x[0] @ y[1],
    "batched products": lambda x, y, i: torch.baddbmm(y[0, :2], x.view(5, 2, 3), y.view(5, 3, 2)),
    "einsum": lambda x, y, i: torch.einsum("ab,cb->ca", x, y),
    "joining": lambda x, y, i: (
        torch.cat([x, y[:, :2]], 1).split(3, 1)[2] + torch.stack([x, y], 2).unbind(1)[1]
    ),
    "shapes": lambda x, y, i: x.flip(1).roll(1, 0) + y[:1, :3].repeat(5, 2) + x.tril() + x.T.reshape(5, 6),
    "repeats": lambda x, y, i: x.repeat_interleave(2, 0) * torch.linspace(-1, 1, 6),
    "padding": lambda x, y, i: functional.pad(x, (1, -2, 0, 1), value=2),
    "gather": lambda x, y, i: x.gather(1, i[:, None]) + y.index_select(1, i) + functional.embedding(i, y.T),
    "index": lambda x, y, i: x[range(5), i] + y[:, i - 6][0] + x.view(5, 2, 3)[i % 5, :, i % 3].T,
    "rows": lambda x, y, i: (
        x[i % 5 - 2] + y.T[:, 1:][i.view(1, 5), None].sum() + x.T[i].sum(0)[:, None] * y[i // 3]
    ),
    "scatter": lambda x, y, i: x.scatter_add(1, i[:, None], y[:, :1]) + x.scatter(1, i[:, None], 2.0),
    "index add": lambda x, y, i: x.index_add(1, i, y[:, :5]) + x.index_fill(1, i, 2),
    "one hot": lambda x, y, i: functional.one_hot(i, 6) * x,
    "writes": lambda x, y, i: written(x, y) + masked(x, y) + put(x, y, i),
    "regression": lambda x, y, i: functional.mse_loss(x, y) + functional.l1_loss(x, y),
    "robust losses": lambda x, y, i: functional.smooth_l1_loss(x, y) + functional.huber_loss(x, y, "none"),
    "classification": lambda x, y, i: (
        functional.cross_entropy(x, i) + functional.cross_entropy(x, y.softmax(1))
    ),
    "binary losses": lambda x, y, i: functional.binary_cross_entropy_with_logits(x, y.sigmoid()),
    "binary loss": lambda x, y, i: functional.binary_cross_entropy(x.sigmoid(), (y > 0).float()),
    "divergence": lambda x, y, i: functional.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"),
    "similarity": lambda x, y, i: functional.cosine_similarity(x, y),
    "normal": lambda x, y, i: (
        distributions.Normal(x, y.exp()).log_prob(x * y) + distributions.Normal(x, 2).entropy()
    ),
    "categorical": lambda x, y, i: (
        distributions.Categorical(logits=x).log_prob(i) + distributions.Categorical(y.softmax(1)).entropy()
    ),
    "bernoulli": lambda x, y, i: distributions.Bernoulli(logits=x).log_prob((y > 0).float()),
    "kl": lambda x, y, i: distributions.kl_divergence(
        distributions.Normal(x, y.exp()), distributions.Normal(y, 1)
    ),
    "categorical kl": lambda x, y, i: distributions.kl_divergence(
        distributions.Categorical(logits=x), distributions.Categorical(logits=y)
    ),
    "squashed normal": lambda x, y, i: distributions.TransformedDistribution(
        distributions.Independent(distributions.Normal(x, 1), 1), distributions.TanhTransform()
    ).log_prob(y.tanh() * 0.9),
    "gamma functions": lambda x, y, i: (x * 3).lgamma() + (y * 3).digamma() + (y * 3).exp().lgamma(),
    "beta": lambda x, y, i: beta(x, y).log_prob((x * y).sigmoid()) + beta(x, y).entropy(),
    "beta kl": lambda x, y, i: distributions.kl_divergence(beta(x, y), beta(y, x)),
    "diagonal normal": lambda x, y, i: joint(x, y, covariance_matrix=y.exp().diag_embed()),
    "full normal": lambda x, y, i: joint(x, y, covariance_matrix=y.T @ y / 5 + torch.eye(6)),
    "triangular normal": lambda x, y, i: joint(x, y, scale_tril=(y.T @ x / 9).tril(-1) + y[0].exp().diag()),
    "masked means": lambda x, y, i: x[y > 0].mean() + x[i > 1].std() + torch.sum(x[y < 0].exp() * y[0, 0]),
    "masked NaNs": lambda x, y, i: (1 - x[x > 0].log() / y[x > 0].abs().clamp(min=0.1)).sum(),
    "masked losses": lambda x, y, i: functional.mse_loss(x[i > 1], y[i > 1]) + x[y > 9].sum(),
    "masked writes": lambda x, y, i: standardized_where(x.clone(), y > 0),
    "no entries": lambda x, y, i: torch.cat([x[:0] * 2, y]) + x[:0].sum(),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_what_torch_gives(any_device, name):
    holds(
        with_gradients(OPERATIONS[name]),
        lambda: (torch.randn(5, 6), torch.randn(5, 6), torch.randint(6, (5,))),
    )


LAYERS = {
    "averaging batch norm": (lambda: nn.BatchNorm1d(3, momentum=None), (6, 3)),
    "linear": (lambda: nn.Linear(5, 3), (4, 2, 5)),
    "layer norm": (lambda: nn.LayerNorm(20), (4, 3, 20)),
    "rms norm": (lambda: nn.RMSNorm(5), (4, 5)),
    "batch norm": (lambda: nn.BatchNorm1d(5), (9, 5)),
    "batch norm in eval mode": (lambda: nn.BatchNorm1d(5).eval(), (9, 5)),
    "batch norm of pictures": (lambda: nn.BatchNorm2d(3, affine=False), (2, 3, 4, 5)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (2, 4, 3, 3)),
    "convolution": (lambda: nn.Conv2d(3, 4, (4, 3), 2), (2, 3, 11, 9)),
    "padded convolution": (lambda: nn.Conv2d(4, 6, 3, (1, 3), 2, dilation=2, groups=2), (2, 4, 6, 7)),
    "convolution of a line": (lambda: nn.Conv1d(2, 3, 3, padding="same", bias=False), (2, 2, 7)),
    "transposed convolution": (lambda: nn.ConvTranspose2d(3, 2, 3, 2, 1, 1), (2, 3, 4, 3)),
    "max pooling": (lambda: nn.MaxPool2d(3, 2, 1), (2, 3, 7, 6)),
    "average pooling": (lambda: nn.Sequential(nn.AvgPool2d(2, 1, 1), nn.AdaptiveAvgPool2d(1)), (2, 3, 5, 4)),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0), (3, 2, 4)),
    "lstm": (lambda: nn.LSTM(3, 4), (3, 2, 3)),
    "gru": (lambda: nn.GRU(3, 4, batch_first=True), (2, 3, 3)),
    "lstm cell": (lambda: nn.LSTMCell(3, 4), (2, 3)),
    "gru cell": (lambda: nn.GRUCell(3, 4), (2, 3)),
}


@pytest.mark.parametrize("width", [2, 3, 7, 8])
def test_short_rows_are_right_across_blocks_and_tasks(width):
    def function(x):
        return torch.cat([x - x.amax(1, True), x.sum(1, True), x.T.contiguous().T], dim=1)

    x = torch.randint(99, (9001, width)).float()
    assert torch.equal(compiled(function)(x), function(x))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_outputs_gradients_and_statistics_that_torch_gives(any_device, name):
    def output(layer, x):
        x = x.clone().requires_grad_()
        found = layer(x)
        found = found[0] if isinstance(found, tuple) else found
        (found * torch.arange(found.numel()).view(found.shape).cos()).sum().backward()
        return found.detach(), x.grad

    make, shape = LAYERS[name]
    torch.manual_seed(0)
    ours = make()
    theirs = copy.deepcopy(ours)
    fast = compiled(output)
    for _ in range(3):
        x = torch.randn(shape)
        assert_close(fast(ours, x), output(theirs, x))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close([each.grad for each in ours.parameters()], [each.grad for each in theirs.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sqrt", "round", "floor"]
)
def test_a_function_is_right_to_a_few_bits_over_its_whole_range(name, dtype):
    limits = torch.finfo(dtype)
    sizes = np.geomspace(limits.tiny, limits.max / 2, 4000)
    x = torch.tensor(
        [*sizes, *-sizes, *np.linspace(-110, 110, 4001), math.inf, -math.inf, math.nan], dtype=dtype
    )
    found = compiled(lambda x: getattr(x, name)())(x)
    expected = getattr(x.double(), name)().to(dtype)
    torch.testing.assert_close(found, expected, rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True)


def test_large_strided_arrays_are_right_across_blocks_and_tasks():
    def function(x, y):
        z = x.permute(2, 0, 1)[:, 1:] * y[:, None, None] + x[1:, :, 0]
        return z, z.sum(1), z.sum((0, 2)), z.sum(), z.amax(2)

    holds(function, lambda: (torch.rand(37, 41, 53), torch.rand(53)))


# Each takes two matrices of one square shape, and gives a third.
PIECES = [
    lambda a, b: a + b,
    lambda a, b: a * b.tanh(),
    lambda a, b: a.T,
    lambda a, b: a.clone(),
    lambda a, b: a[:1].expand_as(a),
    lambda a, b: a - b.mean(0),
    lambda a, b: a * b.sum(1, True).sigmoid(),
    lambda a, b: a @ b / len(a),
    lambda a, b: a.softmax(0) + b[0, 0],
    lambda a, b: torch.cat([a[1:], b[:1]]),
    lambda a, b: a.reshape(-1).flip(0).view_as(a),
    lambda a, b: functional.silu(a) - torch.ones_like(b),
    lambda a, b: a[torch.arange(len(a)) // 2],
]
# Each changes its first matrix in place.
WRITES = [
    lambda a, b: a.add_(b.clone()),
    lambda a, b: a.copy_(a.T * 0.5),
    lambda a, b: a[0].copy_(b[:, -1].clone()),
    lambda a, b: a[:, ::2].mul_(0.5),
    lambda a, b: a.lerp_(b.clone(), 0.25),
    lambda a, b: a.zero_(),
]
LINES = st.tuples(st.integers(0, len(PIECES) + len(WRITES) - 1), st.integers(0, 99), st.integers(0, 99))


@settings(max_examples=30)
@given(st.lists(LINES, min_size=3, max_size=14), st.sampled_from([1, 2, 5, 17, 30]))
def test_a_random_program_with_views_writes_and_gradients_gives_what_torch_gives(any_device, lines, size):
    def program(weight, x, state):
        learned = [weight, x.clone()]
        plain = [state, x]
        for piece, first, second in lines:
            a, b = plain[first % len(plain)], plain[second % len(plain)]
            if piece >= len(PIECES):
                if 0 not in a.stride():
                    WRITES[piece - len(PIECES)](a, b)
                continue
            plain.append(PIECES[piece](a, b))
            learned.append(PIECES[piece](learned[-1 - first % 2], learned[second % len(learned)]))
        weight.grad = None
        (learned[-1] + weight * plain[-1].clone()).tanh().mean().backward()
        with torch.no_grad():
            weight -= weight.grad
        return plain[-1].clone(), plain[len(plain) // 2].clone()

    torch.manual_seed(0)
    ours = nn.Parameter(torch.randn(size, size)), nn.Parameter(torch.randn(size, size), requires_grad=False)
    theirs = copy.deepcopy(ours)
    fast = compiled(program)
    for _ in range(3):
        x = torch.randn(size, size)
        copied = x.clone()
        assert_close(fast(ours[0], x, ours[1]), program(theirs[0], copied, theirs[1]))
        assert_close(x, copied)
    assert_close(ours, theirs)
