"""Between real numbers and the integers that a quantized input or output stores."""

import numpy as np

from clinfer.graph import Array, DType, Quantization


def quantized(values: Array, dtype: DType, quantization: Quantization | None) -> Array:
    if quantization:
        scales, zero_points = _along_axis(quantization, values.ndim)
        values = values / scales + zero_points
    limits = np.iinfo(dtype)
    return np.asarray(np.rint(values).clip(limits.min, limits.max), dtype)


def real(stored: Array, quantization: Quantization | None) -> Array:
    if not quantization:
        return stored.astype(np.float64)
    scales, zero_points = _along_axis(quantization, stored.ndim)
    return np.asarray((stored - zero_points) * scales)


def _along_axis(quantization: Quantization, rank: int) -> tuple[Array, Array]:
    shape = [-1 if axis == quantization.axis else 1 for axis in range(rank)]
    return np.reshape(quantization.scales, shape), np.reshape(quantization.zero_points, shape).astype(np.float64)
