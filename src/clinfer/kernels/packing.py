"""Weights, rearranged at load into the order in which a schedule reads them."""

import math
from typing import NamedTuple

import numpy as np

from clinfer.graph import Array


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

    @property
    def panels(self) -> int:
        return -(-self.columns // self.width)

    @property
    def padded_depth(self) -> int:
        return self.depth + -self.depth % self.depth_multiple

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.panels, self.padded_depth, self.width

    def pack(self, weights: Array, dtype: str) -> Array:
        if self.grouped:
            matrices = weights.reshape(self.depth, self.batch, self.columns).transpose(1, 0, 2)
        else:
            matrices = weights.reshape(self.batch, self.depth, self.columns)
        packed = np.zeros(self.shape, dtype)
        whole, rest = divmod(self.columns, self.width)
        panels = matrices[:, :, : whole * self.width].reshape(self.batch, self.depth, whole, self.width)
        packed[:, :whole, : self.depth] = panels.transpose(0, 2, 1, 3)
        packed[:, whole:, : self.depth, :rest] = matrices[:, None, :, whole * self.width :]
        return packed

    @property
    def image_height(self) -> int:
        return -(-math.prod(self.shape) // (4 * self.image_width))
