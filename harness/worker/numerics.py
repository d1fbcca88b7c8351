"""A number that tells two machines apart wherever they round differently. Virtual CPUs share their names."""

import math
import sys
from typing import Any

import numpy as np
import xxhash

SIZES = ((1, 67, 256), (32, 256, 256), (256, 67, 3))  # of products: as in acting, a layer and a head


def fingerprint(*, convolves: bool, only_draws: bool = False) -> str:
    """Returns a digest of what the C library, NumPy and torch make of fixed inputs. It moves no stream.

    `only_draws` is for a run in which torch only draws random numbers.
    """
    values = _values(4099)
    results = [np.array([[math.sin(each), math.exp(each), math.cos(each)] for each in values[:256].tolist()])]
    for array in (values, values.astype(np.float64)):
        results += [
            np.exp(array),
            np.sin(array),
            np.tanh(array),
            np.log1p(abs(array)),
            array.sum(keepdims=True),
            array[:4096].reshape(64, 64) @ array[:64],
        ]
    torch = sys.modules.get("torch")
    if torch:
        tensors = _torch_draws(torch) if only_draws else _torch_arithmetic(torch, convolves)
        results += [tensor.detach().numpy() for tensor in tensors]
    return xxhash.xxh3_64_hexdigest(b"".join(result.tobytes() for result in results))


def _torch_draws(torch: Any) -> list[Any]:
    generator = torch.Generator().manual_seed(0)
    return [
        torch.empty(4099).uniform_(-0.3, 0.3, generator=generator),
        torch.randn(7, generator=generator),
        torch.randn(4099, generator=generator),
    ]


def _torch_arithmetic(torch: Any, convolves: bool) -> list[Any]:
    def tensor(*shape: int) -> Any:
        return torch.from_numpy(_values(math.prod(shape)).reshape(shape))

    values = tensor(4099)
    found = [values.tanh(), values.exp(), values.abs().sqrt(), values.log_softmax(0), values.sum()]
    for rows, inner, columns in SIZES:
        product = tensor(rows, inner) @ tensor(columns, inner).T
        found.append(product)
        found.append(product.T @ tensor(rows, inner))
    if convolves:  # Only then, since its library takes memory.
        found.append(torch.nn.functional.conv2d(tensor(4, 12, 32, 32), tensor(16, 12, 4, 4), stride=2))
    return found


def _values(count: int) -> np.ndarray:
    """Returns scattered numbers from -2 to 2, by steps that round on no machine."""
    integers = np.arange(count, dtype=np.int64) * 2654435761 % 2**24
    return ((integers - 2**23) / 2**22).astype(np.float32)
