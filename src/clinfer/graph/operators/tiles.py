"""The operator that takes each tile of a picture through two small matrices, as Winograd's method does."""

import numpy as np

from clinfer.graph.operators.base import Kind, Operator, Signature, require
from clinfer.graph.tensor import Array, Tensor

Matrix = tuple[tuple[int, ...], ...]
Pair = tuple[int, int]


def _infer(x: Tensor, *, matrices: tuple[Matrix, Matrix], stride: int, before: Pair, size: Pair) -> Signature:
    require(x.rank == 4, "it takes [batch, height, width, channels]")
    return (x.shape[0], *size, x.shape[3]), x.dtype


def _transform_tiles(x: Array, *, matrices: tuple[Matrix, Matrix], stride: int, before: Pair, size: Pair) -> Array:
    for axis, rows, padding, extent in zip((1, 2), matrices, before, size, strict=True):
        matrix, lines = np.array(rows).astype(x.dtype), np.moveaxis(x, axis, -1)
        places = np.arange(-(-extent // len(matrix)))[:, None] * stride + np.arange(matrix.shape[1]) - padding
        tiles = np.where((places >= 0) & (places < x.shape[axis]), lines.take(places, -1, mode="clip"), 0)
        x = np.moveaxis((tiles @ matrix.T).reshape(*lines.shape[:-1], -1)[..., :extent], -1, axis)
    return x


OPERATORS: dict[str, Operator] = {
    # Tiles begin `stride` apart, and `before` the picture, where all is zero. The matrices are for down and across.
    # The results lie side by side, and are cut to `size`.
    "transform_tiles": Operator(Kind.CONTRACTION, _infer, _transform_tiles),
}
