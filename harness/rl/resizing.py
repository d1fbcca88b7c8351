"""Resizes pictures of bytes in torch, to the values that Gymnasium's ResizeObservation gets from OpenCV."""

import math

import torch

FIXED_ONE = 2048  # OpenCV enlarges in fixed point, with 11 bits after it.
SLIVER = 1e-3  # of a pixel, which is too little to count

Taps = list[list[tuple[int, float]]]  # for each new pixel, the old ones that make it, with their weights


class Resize(torch.nn.Module):
    """Takes a batch of (height, width, channels) whole numbers as floats, and gives the same."""

    def __init__(self, before: tuple[int, ...], after: tuple[int, ...]) -> None:
        super().__init__()
        sides = list(zip(before[:2], after[:2], strict=True))
        self._enlarges = any(old < new for old, new in sides)
        self._block_pixels = 0  # that make each new one, if none is shared
        if self._enlarges:
            taps = [_neighbours(old, new) for old, new in sides]
        elif all(old % new == 0 for old, new in sides):
            self._block_pixels = math.prod(old // new for old, new in sides)
            taps = [_blocks(old, new) for old, new in sides]
        else:
            taps = [_overlaps(old, new) for old, new in sides]
        self._rows, self._columns = map(_as_tensors, taps)
        channels = math.prod(before[2:])
        self._rounds_up = all(old == 2 * new for old, new in sides) and channels in (1, 3, 4)

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        lines = sum(pictures.index_select(2, places) * weights[:, None] for places, weights in self._columns)
        assert isinstance(lines, torch.Tensor)
        if self._enlarges:
            lines = (lines / 16).floor()
        terms = [lines.index_select(1, places) * weights[:, None, None] for places, weights in self._rows]
        if self._enlarges:
            total = (terms[0] / 2**16).floor() + (terms[1] / 2**16).floor()
            return ((total + 2) / 4).floor()
        total = sum(terms[1:], terms[0])
        if self._block_pixels:
            total = total * (1 / self._block_pixels)
        return (total + 0.5).floor() if self._rounds_up else total.round()


def _blocks(old: int, new: int) -> Taps:
    size = old // new
    return [[(place * size + each, 1.0) for each in range(size)] for place in range(new)]


def _overlaps(old: int, new: int) -> Taps:
    """Weighs each old pixel by the share of the new one that it covers."""
    size = old / new
    taps = []
    for place in range(new):
        start = place * size
        end = min(start + size, old)
        covered = {each: min(each + 1, end) - max(each, start) for each in range(int(start), math.ceil(end))}
        taps.append([(each, length / (end - start)) for each, length in covered.items() if length > SLIVER])
    return taps


def _neighbours(old: int, new: int) -> Taps:
    """Blends a new pixel from two old ones, where it lies across the border between them."""
    zoom = new / old
    taps = []
    for place in range(new):
        first = math.floor(place * (1 / zoom))
        past = max(0.0, place + 1 - (first + 1) * zoom) % 1 if first < old - 1 else 0.0
        second = min(first + 1, old - 1)
        taps.append([(first, float(round((1 - past) * FIXED_ONE))), (second, float(round(past * FIXED_ONE)))])
    return taps


def _as_tensors(taps: Taps) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Gives the places and weights of all first taps, then of all second ones, and so on."""
    most = max(map(len, taps))
    padded = [each + [(0, 0.0)] * (most - len(each)) for each in taps]
    return [
        (torch.tensor([place for place, _ in column]), torch.tensor([weight for _, weight in column]))
        for column in zip(*padded, strict=True)
    ]
