"""Fourier transforms of short signals, as matrix products. Complex numbers are pairs along the last axis."""

import numpy as np

from clinfer.graph.builder import Builder
from clinfer.graph.constant import Constant
from clinfer.graph.operators.base import require
from clinfer.graph.tensor import Array, DType, Tensor


def basis(b: Builder, given: int, parts: int, length: int, inverse: bool, onesided: bool, dtype: DType) -> Tensor:
    """The transform of each unit signal: [given × parts, results, parts of a result]."""
    require(length > 0 and parts in (1, 2), "it cannot transform {} numbers of {} parts", length, parts)
    given, parts, length = int(given), int(parts), int(length)  # The matrix is made for one length.
    real = inverse and onesided
    count = length // 2 + 1 if onesided and not inverse else length

    def compute() -> Array:
        units = (np.eye(given)[:, None] * np.array([1, 1j])[:parts, None]).reshape(given * parts, given)
        if real:
            return np.fft.irfft(units, length)[..., None].astype(dtype)
        waves = (np.fft.ifft if inverse else np.fft.fft)(units, length)[:, :count]
        pairs = np.stack([waves.real, waves.imag], -1)
        # The FFT's rounding must not give a real bin an imaginary part, whose sign would turn its phase by 2π.
        return np.where(abs(pairs) < 1e-12, 0, pairs).astype(dtype)

    recipe = ("fourier", given, parts, length, inverse, onesided, dtype)
    return b.constant(Constant((given * parts, count, 1 if real else 2), dtype, compute, (), recipe))


def transform(b: Builder, x: Tensor, length: int, inverse: bool = False, onesided: bool = False) -> Tensor:
    """Along the last axis but one, which is cut or filled with zeros to `length`."""
    x = b.slice_axis(x, -2, 0, length)
    *leading, given, parts = x.shape
    waves = basis(b, given, parts, length, inverse, onesided, x.dtype)
    y = b.matmul(b.reshape(x, (*leading, given * parts)), b.reshape(waves, (given * parts, -1)))
    return b.reshape(y, (*leading, *waves.shape[1:]))
