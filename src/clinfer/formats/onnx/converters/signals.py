"""Fourier transforms of short signals, as matrix products. Complex numbers are pairs along the last axis."""

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, HostOnly, StageBuilder
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Array, Constant, DType, Tensor
from clinfer.graph.builder import normal_axis
from clinfer.graph.operators.base import require

MAX_LENGTH = 4096
"""Beyond this the matrix is too large, and the host's fast transform is the better way."""


def _basis(b: StageBuilder, given: int, parts: int, length: int, inverse: bool, onesided: bool, dtype: DType) -> Tensor:
    """The transform of each unit signal: [given × parts, results, parts of a result]."""
    if length > MAX_LENGTH:
        raise HostOnly(f"its transform is longer than {MAX_LENGTH}")
    require(length > 0 and parts in (1, 2), "it cannot transform {} numbers of {} parts", length, parts)
    real = inverse and onesided
    count = length // 2 + 1 if onesided and not inverse else length

    def compute() -> Array:
        units = (np.eye(given)[:, None] * np.array([1, 1j])[:parts, None]).reshape(given * parts, given)
        if real:
            return np.fft.irfft(units, length)[..., None].astype(dtype)
        waves = (np.fft.ifft if inverse else np.fft.fft)(units, length)[:, :count]
        return np.stack([waves.real, waves.imag], -1).astype(dtype)

    recipe = ("fourier", given, parts, length, inverse, onesided, dtype)
    return b.constant(Constant((given * parts, count, 1 if real else 2), dtype, compute, (), recipe))


def _transform(b: StageBuilder, x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one."""
    x = b.slice_axis(x, -2, 0, length)
    *leading, given, parts = x.shape
    basis = _basis(b, given, parts, length, inverse, onesided, x.dtype)
    y = b.matmul(b.reshape(x, (*leading, given * parts)), b.reshape(basis, (given * parts, -1)))
    return b.reshape(y, (*leading, *basis.shape[1:]))


def _dft(b: StageBuilder, node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    along = normal_axis(node.get("axis", 1 if node.version < 20 else -2) if axis is None else b.ints(axis)[0], x.rank)
    inverse, onesided = bool(node.get("inverse")), bool(node.get("onesided"))
    natural = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    y = _transform(b, b.move_axis(x, along, -2), natural if length is None else b.ints(length)[0], inverse, onesided)
    return b.move_axis(y, -2, along)


def _stft(
    b: StageBuilder, node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    """A strided convolution with the windowed waves."""
    x = b.reshape(x, (*x.shape, 1)) if x.rank == 2 else x
    size = b.ints(length)[0] if length is not None else x.shape[1] if window is None else window.size
    basis = _basis(b, size, x.shape[2], size, False, bool(node.get("onesided", 1)), x.dtype)
    kernel = b.reshape(basis, (size, x.shape[2], -1))
    if window is not None:
        kernel = b.mul(kernel, b.along(window, 0, 3))
    y = b.conv(x, kernel, b.ints(step), [1], [(0, 0)])
    return b.reshape(y, (*y.shape[:2], *basis.shape[1:]))


CONVERTERS: dict[str, Converter] = {"DFT": _dft, "STFT": _stft}
