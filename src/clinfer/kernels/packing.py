"""Weights, rearranged at load into the order in which a schedule reads them."""

import math
from typing import NamedTuple

import numpy as np

from clinfer.graph import Array
from clinfer.graph.packed import BFLOAT16


class Panels(NamedTuple):
    """A matrix for each batch as panels of `width` columns: [batch, panels, padded depth, width], padded with zeros.

    `grouped` weights come as [depth, batch, columns], as a convolution's do, and others as [batch, depth, columns].
    """

    batch: int
    depth: int
    columns: int
    grouped: bool
    width: int
    depth_multiple: int = 1
    image_width: int = 0
    """If not zero, the result is an image of four channels with rows of this many pixels."""
    together: int = 1
    """So many of a column's k lie side by side."""
    run: int = 1
    """Each run of so many k is padded to a multiple of `together`."""
    texel: int = 4
    """The elements in a pixel of the image. More than four lie in its channels as words."""
    lanes: int = 0
    """If not zero, the layout is `wgmma`'s: swizzled, with the columns in such an order that each of its threads ends
    with so many neighbours."""
    taps: int = 1
    """There, the first `together` of each of so many runs come first, then the second of each, and so on."""

    @property
    def panels(self) -> int:
        return -(-self.columns // self.width)

    @property
    def padded_depth(self) -> int:
        depth = self.depth + self.depth // self.run * (-self.run % self.together)
        return depth + -depth % self.depth_multiple

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.panels, self.padded_depth, self.width

    def pack(self, weights: Array, dtype: str) -> Array:
        if dtype == BFLOAT16 and weights.dtype == np.float32:
            weights = _in_bfloat16(weights)
        if self.grouped:
            matrices = weights.reshape(self.depth, self.batch, self.columns).transpose(1, 0, 2)
        else:
            matrices = weights.reshape(self.batch, self.depth, self.columns)
        if missing := -self.run % self.together:
            runs = matrices.reshape(self.batch, -1, self.run, self.columns)
            matrices = np.pad(runs, ((0, 0), (0, 0), (0, missing), (0, 0))).reshape(self.batch, -1, self.columns)
        packed, depth = np.zeros(self.shape, dtype), matrices.shape[1]
        whole, rest = divmod(self.columns, self.width)
        panels = matrices[:, :, : whole * self.width].reshape(self.batch, depth, whole, self.width)
        packed[:, :whole, :depth] = panels.transpose(0, 2, 1, 3)
        packed[:, whole:, :depth, :rest] = matrices[:, None, :, whole * self.width :]
        if self.lanes:
            return self._for_warp_groups(packed)
        if self.together > 1:
            return packed.reshape(-1, self.together, self.width).swapaxes(1, 2).reshape(self.shape)
        return packed

    def _for_warp_groups(self, packed: Array) -> Array:
        by_tap = packed.reshape(self.batch * self.panels, self.taps, -1, self.together, self.width)
        columns = np.arange(self.width).reshape(-1, 4, self.lanes // 2, 2).swapaxes(1, 2).ravel()
        slabs = np.take(by_tap.transpose(0, 2, 1, 4, 3), columns, axis=3)
        each = 16 // packed.itemsize
        pieces = np.arange(self.width * self.together // each)
        swizzled = pieces ^ pieces >> 3 & self.together // each - 1
        return np.take(slabs.reshape(-1, len(pieces), each), swizzled, axis=1).reshape(self.shape)

    @property
    def image_height(self) -> int:
        return -(-math.prod(self.shape) // (self.texel * self.image_width))


def _in_bfloat16(x: Array) -> Array:
    """The bits of the nearest, with ties to even."""
    bits = np.where(np.isnan(x), np.float32(np.nan), x).view(np.uint32)
    return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(BFLOAT16)
