"""Interpolating a picture at places that are computed from data, as a weighted sum of gathers."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from clinfer.graph.builder import Builder
from clinfer.graph.tensor import Tensor

Tap = tuple[Tensor, Tensor]
"""Indices along one axis, all in range, and their weights."""

_CUBIC_A = -0.75


def _cubic_weights(b: Builder, fraction: Tensor) -> list[Tensor]:
    def near(t: Tensor) -> Tensor:
        return b.add(b.mul(b.sub(b.mul(t, _CUBIC_A + 2), _CUBIC_A + 3), b.mul(t, t)), 1)

    def far(t: Tensor) -> Tensor:
        return b.mul(b.sub(b.mul(b.add(b.mul(b.sub(t, 5), t), 8), t), 4), _CUBIC_A)

    return [far(b.add(fraction, 1)), near(fraction), near(b.sub(1, fraction)), far(b.sub(2, fraction))]


def taps_around(
    b: Builder, places: Tensor, extent: int, mode: str = "linear", padding: str = "zeros", corners: bool = False
) -> list[Tap]:
    """The mode is "nearest", "linear" or "cubic", and the padding "zeros", "border" or "reflection"."""
    base = b.apply("round" if mode == "nearest" else "floor", places)
    fraction = b.sub(places, base)
    if mode == "nearest":
        weights = {0: b.full(places.shape, 1, places.dtype)}
    elif mode == "linear":
        weights = {0: b.sub(1, fraction), 1: fraction}
    else:
        weights = dict(enumerate(_cubic_weights(b, fraction), -1))
    first = b.cast(b.clip(base, -(2**30), 2**30), np.int32)
    taps = []
    for offset, weight in weights.items():
        index = b.add(first, offset) if offset else first
        if padding == "reflection":
            period = b.apply("max", b.scalar(2 * (extent - corners), np.int32), 1)
            index = b.apply("mod", index, period)
            index = b.apply("min", index, b.sub(b.sub(period, int(not corners)), index))
        inside = b.clip(index, 0, b.scalar(extent - 1, np.int32))
        taps.append((inside, b.where(b.apply("equal", index, inside), weight, 0) if padding == "zeros" else weight))
    return taps


def weighted_corners(b: Builder, images: Tensor, image: Tensor, taps: Sequence[Sequence[Tap]]) -> Iterator[Tensor]:
    """Each corner's weighted pixels, as [*places, channels]. `images` is channels-last, and `image` says which one."""
    pixels = b.reshape(images, (math.prod(images.shape[:-1]), images.shape[-1]))
    for corner in itertools.product(*taps):
        row = image
        for (index, _), extent in zip(corner, images.shape[1:-1], strict=True):
            row = b.add(b.mul(row, b.scalar(extent, row.dtype)), index)
        weight = functools.reduce(b.mul, (weight for _, weight in corner))
        yield b.mul(b.gather(pixels, row, 0), b.cast(b.reshape(weight, (*weight.shape, 1)), pixels.dtype))
