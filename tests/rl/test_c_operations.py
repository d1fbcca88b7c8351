"""The C that is written for torch's operations gives what torch gives."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from harness.errors import Refused
from harness.rl.c_export import compiled, function, source
from tests.c_programs import require_no_warning

with torch.random.fork_rng():
    torch.manual_seed(0)
    LAYERS = nn.ModuleDict(
        {
            "linear": nn.Linear(6, 5),
            "layer_norm": nn.LayerNorm(6),
            "rms_norm": nn.RMSNorm(6),
            "group_norm": nn.GroupNorm(2, 4),
            "batch_norm": nn.BatchNorm1d(4),
            "prelu": nn.PReLU(4),
            "embedding": nn.Embedding(6, 3),
            "conv1": nn.Conv1d(4, 6, 3, padding="same", dilation=2, groups=2),
            "conv2": nn.Conv2d(2, 3, (2, 3), stride=(1, 2), padding=(1, 2)),
            "conv3": nn.Conv3d(1, 2, 2, bias=False),
            "reflected": nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"),
            "transposed": nn.ConvTranspose2d(2, 4, 3, stride=2, padding=1, output_padding=1, groups=2),
            "lstm": nn.LSTM(6, 3, batch_first=True),
            "gru_cell": nn.GRUCell(6, 6),
            "transformer": nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
        }
    ).eval()
    LAYERS["batch_norm"].running_mean.normal_()


def picture(x):
    return x.reshape(1, 2, 3, 4)


def overwritten(x, n):
    x = x.clone()
    x[:, 1] = 3
    x[:, :, ::2] += 1
    x[x < -1] = -9
    x[0, torch.tensor([0, 3]), n[0, 0, :2] % 6] = n[0, 2, :2] * 0.5
    return x


# Each takes floats and integers, both of shape (1, 4, 6).
ARITHMETIC = {
    "library": lambda x, n: x.sin() + x.cos() + x.atan() + x.tanh() + x.erf() + x.expm1() + x.abs().log1p(),
    "powers": lambda x, n: x**2 + x**3 + x.abs() ** 0.3 + 2**x + x.abs().sqrt() + (x * x + 1).rsqrt(),
    "rounding": lambda x, n: torch.stack([(n / 2).round(), x.floor(), x.ceil(), x.trunc(), x.sign()]),
    "integer division": lambda x, n: torch.stack(
        [n // 3, n % -3, n.fmod(3), n.div(-2, rounding_mode="trunc")]
    ),
    "float division": lambda x, n: torch.stack([x // 0.3, x % -0.7, x.fmod(0.7), n / 4, 1 / x]),
    "mixed types": lambda x, n: (
        x.double() * 0.1 + n.to(torch.int8) - (x > 0).float() + torch.add(x, n, alpha=2)
    ),
    "bytes": lambda x, n: n.to(torch.uint8) * 7 + (x * 9).long().to(torch.uint8),
    "halves": lambda x, n: (x * 10.0 ** n.float()).half().double(),
    "logic": lambda x, n: ~((x > 0) & (n != 1)) ^ ((x <= n) | x.logical_and(n)),
    "limits": lambda x, n: x.clamp(-0.5, 0.7) + x.clamp(min=n) + x.minimum(-x) + n.clamp(max=2) + n.abs(),
    "nans": lambda x, n: torch.stack([x.log().maximum(x), x.log().relu(), x.log().nan_to_num(4.0)]),
    "choice": lambda x, n: torch.where(n > 0, x, -math.inf).masked_fill(x > 1, 2) + torch.ones_like(x),
    "activations": lambda x, n: (
        functional.gelu(x) + functional.elu(x) + functional.leaky_relu(x) + x.sigmoid()
    ),
    "more activations": lambda x, n: functional.mish(x) + functional.silu(x) + functional.softplus(x * 30),
    "numbers": lambda x, n: x * (x.max().item() / 2 + n.sum().item() % 3) + n**4,
    "branch": lambda x, n: torch.cond(x.sum() > 0, lambda y: y.sin() + 1, lambda y: y * 2 - 1, (x,)) + x,
}
MOVES = {
    "views": lambda x, n: x.transpose(1, 2)[:, 1::2, None, -3:].expand(2, 3, 2, 3).flatten(1),
    "pieces": lambda x, n: torch.cat([*x.chunk(3, 2)[::-1], x[..., :0], n.unbind(2)[1][..., None]], -1),
    "tiles": lambda x, n: x.repeat(2, 1, 2).flip(1, -1).roll(2, 2).repeat_interleave(2, 1),
    "padding": lambda x, n: functional.pad(x, (2, -1, -1, 1), value=0.5),
    "triangle": lambda x, n: x.tril() + x[0].diagonal().sum(),
    "gather": lambda x, n: x.gather(2, n[:, :3, :2] % 6),
    "index": lambda x, n: x[:, n[0, 0] % 4 - 4, n[0, :2] % 6],
    "index apart": lambda x, n: picture(x)[:, n[0, 0] % 2, :, n[0, 1] % 4],
    "index select": lambda x, n: x.index_select(-1, torch.tensor([5, 0, 0])),
    "select": lambda x, n: x[0, x[0, 0].argmax() % 4],
    "constant mask": lambda x, n: x[:, :, torch.tensor([True, False] * 3)].tanh().flatten(1),
    "one hot": lambda x, n: functional.one_hot(n % 5, 5),
    "scatter": lambda x, n: x.scatter(2, n[..., :1] % 6, 7.0).scatter_add(1, n % 4, x),
    "assignments": overwritten,
    "unchanged": lambda x, n: x,
    "constant": lambda x, n: torch.arange(3),
}
REDUCTIONS = {
    "sums": lambda x, n: x.sum(1) + x.mean() + x.prod(1) + x.mean((0, 1)) + (n > 0).sum(1),
    "spreads": lambda x, n: x.std(2) + x.var(2, correction=0) + x.norm(dim=2) + x.logsumexp(2),
    "extremes": lambda x, n: x.amax(1) + x.min(1).values + x.max() + n.amin(1),
    "first of ties": lambda x, n: n.argmax(2) + 10 * n.min(2).indices + 100 * n.argmin(),
    "nan is extreme": lambda x, n: x.log().argmax(2) + 10 * x.log().argmin(2),
    "truth": lambda x, n: (n > 4).any(1) ^ (n > -5).all(1),
    "running": lambda x, n: x.cumsum(1) + x.cumprod(2) + (n > 0).cumsum(2),
    "softmax": lambda x, n: x.softmax(1) + x.log_softmax(2),
    "sort": lambda x, n: n.sort(dim=1, descending=True, stable=True).indices + x.sort().values,
    "median": lambda x, n: x.median(2).values + x.kthvalue(2).indices + x.median(),
    "distances": lambda x, n: torch.cdist(x, x + 1),
    "distribution": lambda x, n: torch.distributions.Categorical(logits=x).mode,
    "top": lambda x, n: x.topk(2).indices + x.topk(2, largest=False).values,
}
NETWORKS = {
    **{name: lambda x, n, name=name: LAYERS[name](x) for name in LAYERS if name.endswith("norm")},
    **{name: lambda x, n, name=name: LAYERS[name](x) for name in ("linear", "prelu", "conv1", "transformer")},
    **{
        name: lambda x, n, name=name: LAYERS[name](picture(x))
        for name in ("conv2", "reflected", "transposed")
    },
    "conv3": lambda x, n: LAYERS["conv3"](picture(x)[None]),
    "embedding": lambda x, n: LAYERS["embedding"](n % 6),
    "lstm": lambda x, n: LAYERS["lstm"](x[:, :2])[0],
    "gru cell": lambda x, n: LAYERS["gru_cell"](x[:, 0], x[:, 1]),
    "products": lambda x, n: torch.einsum("bij,bkj->bik", x, x) @ x @ x[0, 0],
    "max pool": lambda x, n: functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average pool": lambda x, n: functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive pool": lambda x, n: functional.adaptive_avg_pool2d(x, (3, 4)),
    "adaptive max pool": lambda x, n: functional.adaptive_max_pool2d(x, (3, 4)),
    "global pool": lambda x, n: functional.adaptive_avg_pool2d(picture(x).permute(0, 3, 1, 2), 1),
    "enlarging": lambda x, n: functional.interpolate(picture(x), scale_factor=2, mode="bilinear"),
}


class Cases(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.layers = LAYERS
        self.cases = cases

    def forward(self, x, n):
        return [*(case(x, n) for case in self.cases.values()), torch.tensor(False)]


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    floats = torch.randn(1, 4, 6, generator=generator)
    integers = torch.randint(-7, 8, (1, 4, 6), generator=generator)
    return {"floats": floats, "integers": integers}


def in_c(cases, path):
    names = [f"action.{name}" for name in cases]
    return compiled.read(path, source.write(Cases(cases), drawn(0), names, path, [], {}))


def require_as_torch(cases, path):
    play = in_c(cases, path)
    require_no_warning(path)
    for seed in range(20):
        inputs = list(drawn(seed).values())
        outputs = play([each.numpy() for each in inputs])
        for (name, case), found in zip(cases.items(), outputs, strict=True):
            wanted = case(*inputs).detach().numpy()
            np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5, err_msg=name, strict=True)


@pytest.mark.parametrize(
    "cases", [ARITHMETIC, MOVES, REDUCTIONS, NETWORKS], ids=["arithmetic", "moves", "reductions", "networks"]
)
def test_c_gives_what_torch_gives(tmp_path, cases):
    require_as_torch(cases, tmp_path / "cases.c")


def test_constants_keep_every_bit(tmp_path):
    bits = np.random.default_rng(0).integers(0, 2**64, 2000, np.uint64)
    constants = [torch.tensor([0.0, -0.0]), torch.tensor([math.inf, -math.inf, 1e-45, 5e-324]).double()]
    constants.append(torch.tensor([-(2**63), 2**63 - 1]))
    for kind in (np.float32, np.float64):
        constants.append(torch.tensor(bits.view(kind)[~np.isnan(bits.view(kind))]))
    cases = {str(place): lambda x, n, each=each: each for place, each in enumerate(constants)}
    outputs = in_c(cases, tmp_path / "cases.c")([each.numpy() for each in drawn(0).values()])
    require_no_warning(tmp_path / "cases.c")
    assert [each.tobytes() for each in outputs] == [each.numpy().tobytes() for each in constants]


@pytest.mark.parametrize("case", [lambda x, n: x[0, n], lambda x, n: 100 // n], ids=["index", "divisor"])
def test_what_would_be_undefined_in_c_gives_no_action(tmp_path, case):
    play = in_c({"case": case}, tmp_path / "cases.c")
    floats = np.zeros((1, 4, 6), np.float32)
    integers = np.ones((1, 4, 6), np.int64)
    play([floats, integers])
    integers[0, 0, :2] = [0, 4]
    with pytest.raises(Refused, match="out of range"):
        play([floats, integers])


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (lambda x, n: x.digamma(), r"`digamma`, under test_c_operations.py line \d+"),
        (lambda x, n: x + torch.randn(6), "`randn` to draw at random"),
        (lambda x, n: x + torch.rand_like(x), "`rand.*` to draw at random"),
        (lambda x, n: x[x > 0].sum(), "`index` with a mask that depends on the observation"),
        (lambda x, n: x.view(torch.int32), "`view` to read bits as another type"),
        (lambda x, n: x.bfloat16().float(), "with torch.bfloat16"),
        (lambda x, n: functional.max_pool2d(x, 2, return_indices=True)[1], "the indices of a pooling"),
    ],
)
def test_an_operation_without_c_is_refused_by_name(tmp_path, case, words):
    with pytest.raises(Refused, match=f"{words}.*--format onnx"):
        in_c({"case": case}, tmp_path / "cases.c")
    assert not (tmp_path / "cases.c").exists()


@pytest.mark.parametrize(
    ("limit", "words"), [("MOST_WEIGHTS", "weights"), ("MOST_SCRATCH_ENTRIES", "scratch")]
)
def test_a_policy_past_a_limit_is_refused_before_anything_is_written(tmp_path, monkeypatch, limit, words):
    monkeypatch.setattr(function, limit, 19)
    with pytest.raises(Refused, match=f"too large for C.*{words}.*the limit is 19"):
        in_c({"linear": NETWORKS["linear"]}, tmp_path / "cases.c")
    assert not (tmp_path / "cases.c").exists()


def test_a_layer_that_is_used_again_takes_no_more_memory(tmp_path):
    def sizes(times):
        def repeated(x, n):
            for _ in range(times):
                x = LAYERS["conv1"](x)[:, :4].tanh()
            return x

        in_c({"case": repeated}, tmp_path / "cases.c")
        return [line for line in (tmp_path / "cases.c").read_text().splitlines() if "bytes of" in line]

    (few,) = sizes(3)
    (many,) = sizes(9)
    assert many == few
