"""The standard quantized operators: products summed in int32, and rescaled in float as ONNX Runtime does."""

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, StageBuilder, device_type
from clinfer.formats.onnx.converters.convolutions import convolve
from clinfer.formats.onnx.nodes import Node
from clinfer.formats.packed_weights import are_constant, fills_words, from_integers
from clinfer.graph import DType, Tensor
from clinfer.graph.builder import normal_axis
from clinfer.graph.constant import SMALL
from clinfer.graph.dequantized import Dequantized
from clinfer.graph.limits import MAX_PARAMETER
from clinfer.graph.operators.base import replaced

_PACKED_BITS = {"int8": 8, "uint8": 8, "int4": 4, "uint4": 4, "int2": 2, "uint2": 2}


def _scalar_if_single(b: StageBuilder, parameter: Tensor) -> Tensor:
    """Or it would add its axes to the result."""
    return b.reshape(parameter, ()) if parameter.size == 1 else parameter


def spread(b: StageBuilder, parameter: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """Shapes a scale or zero point that is for the whole tensor, for each index along an axis, or for each block."""
    if parameter.size == 1:
        return b.reshape(parameter, ())
    if not block:
        return b.along(parameter, axis, x.rank)
    axis = normal_axis(axis, x.rank)
    shape, count = parameter.shape, parameter.shape[axis]
    repeated = b.broadcast(b.reshape(parameter, replaced(shape, axis, count, 1)), replaced(shape, axis, count, block))
    return b.slice_axis(b.reshape(repeated, replaced(shape, axis, count * block)), axis, 0, x.shape[axis])


def centred(b: StageBuilder, x: Tensor, zero: Tensor | None, dtype: type = np.int32) -> Tensor:
    wide = b.cast(x, dtype)
    if zero is None:
        return wide
    zero = b.cast(zero, dtype)
    if zero.constant is not None and zero.size <= SMALL and not b.value(zero).any():
        return wide
    return b.sub(wide, _scalar_if_single(b, zero))


def dequantize(b: StageBuilder, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    scale = b.wide(scale)
    return b.mul(b.cast(centred(b, x, zero, np.float32), scale.dtype), _scalar_if_single(b, scale))


def saturate(b: StageBuilder, steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Rounds a number of steps, moves it by the zero point and stores it."""
    rounded = b.apply("round", steps)
    if zero is not None:
        rounded = b.add(rounded, b.cast(_scalar_if_single(b, zero), steps.dtype))
    # The largest int32 is no float32, and would be rounded up out of range.
    return b.cast(b.clip(rounded, np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**31 - 128)), dtype)


def quantize(b: StageBuilder, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return saturate(b, b.div(b.wide(x), b.wide(_scalar_if_single(b, scale))), zero, dtype)


def _parameters(
    b: StageBuilder, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int
) -> tuple[Tensor, Tensor | None]:
    return spread(b, b.wide(scale), x, axis, block), zero and spread(b, b.wide(zero), x, axis, block)


def quantize_linear(b: StageBuilder, node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = device_type(node.get("output_dtype") or 2) if zero is None else zero.dtype
    return quantize(b, x, *_parameters(b, x, scale, zero, node.get("axis", 1), node.get("block_size", 0)), dtype)


def dequantize_linear(b: StageBuilder, node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = device_type(node.get("output_dtype") or scale.dtype)
    return dequantized(b, x, scale, zero, node.get("axis", 1), node.get("block_size", 0), dtype)


def dequantized(
    b: StageBuilder, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block: int, dtype: DType
) -> Tensor:
    """A constant matrix stays packed, and another constant keeps its integers."""
    scales, zeros = _parameters(b, x, scale, zero, axis, block)
    real = b.cast(dequantize(b, x, scales, zeros), dtype)
    if x.rank != 2 or x.size <= SMALL or x.dtype.name not in _PACKED_BITS or not are_constant(x, scale, zero):
        return real if block else _keeping_steps(b, real, x, scales, zeros)
    # Blocks lie along the axis that a product sums over, and a scale for each index along the other one.
    columns = 1 if scale.size == 1 else normal_axis(axis, 2) ^ bool(block)
    depth, bits = x.shape[1 - columns], _PACKED_BITS[x.dtype.name]
    block = block if block and scale.size > 1 else depth
    if real.shape != x.shape or not fills_words(bits, block, depth):
        return real

    def by_column(each: Tensor) -> Tensor:
        return b.move_axis(each, columns, 0) if each.rank == 2 else b.reshape(each, (-1, 1))

    if zero is not None and zero.size <= MAX_PARAMETER and not b.value(zero).astype(np.int16).any():
        zero = None
    signed, zeros = x.dtype.name.startswith("int"), zero and by_column(b.cast(zero, np.int16))
    weights = from_integers(b, by_column(x), bits, signed, block, by_column(scale), zeros, dtype)
    return b.move_axis(weights, 0, columns)


def _keeping_steps(b: StageBuilder, real: Tensor, x: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Weights of up to 8 bits, and biases of 32."""
    is_weights = x.rank > 1 and x.dtype.name in _PACKED_BITS
    if real.constant is None or real.dtype != np.float32 or real.shape != x.shape or not x.size:
        return real
    if zeros is not None and zeros.size <= MAX_PARAMETER and not b.value(zeros).any():
        zeros = None
    if not is_weights and (x.dtype != np.int32 or zeros is not None):
        return real
    steps = x if zeros is None and x.dtype.kind in "iu" else centred(b, x, zeros, np.int16)
    assert steps.constant and scales.constant
    axis = next((axis for axis, extent in enumerate(scales.shape) if extent != 1), None)
    return b.constant(Dequantized(steps.constant, scales.constant, axis))


def quantize_dynamically(b: StageBuilder, node: Node, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = (b.apply(end, b.reduce(x, end, range(x.rank), keep=False), 0) for end in ("min", "max"))
    scale = b.where(b.apply("equal", low, high), 1, b.div(b.sub(high, low), 255))
    zero = saturate(b, b.div(b.apply("neg", low), scale), None, np.dtype(np.uint8))
    return quantize(b, x, scale, zero, zero.dtype), scale, zero


def _for_rows(b: StageBuilder, parameter: Tensor) -> Tensor:
    if parameter.size == 1:
        return b.reshape(parameter, ())
    return b.along(parameter, 0, 2) if parameter.rank == 1 else parameter


def integer_matmul(
    b: StageBuilder, node: Node, x: Tensor, y: Tensor, x_zero: Tensor | None = None, y_zero: Tensor | None = None
) -> Tensor:
    return b.matmul(centred(b, x, x_zero and _for_rows(b, x_zero)), centred(b, y, y_zero))


def _integer_conv(
    b: StageBuilder,
    node: Node,
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    kernel = centred(b, weights, weights_zero and spread(b, weights_zero, weights, 0))
    return convolve(b, node, centred(b, x, x_zero), kernel, bias)


def _linear_matmul(b: StageBuilder, node: Node, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    both = b.mul(_for_rows(b, b.wide(x_scale)), b.wide(y_scale))
    factor = b.div(both, _for_rows(b, b.wide(scale)))
    total = b.wide(integer_matmul(b, node, x, y, x_zero, y_zero))
    return saturate(b, b.mul(total, _scalar_if_single(b, factor)), zero, zero.dtype)


def _linear_conv(b: StageBuilder, node: Node, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, weights, weights_scale, weights_zero, scale, zero, *bias = inputs
    total = _integer_conv(b, node, x, weights, x_zero, weights_zero, *bias)
    factor = spread(b, b.div(b.mul(x_scale, weights_scale), scale), total, 1)
    return saturate(b, b.mul(b.wide(total), factor), zero, zero.dtype)


CONVERTERS: dict[str, Converter] = {
    "QuantizeLinear": quantize_linear,
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": quantize_dynamically,
    "MatMulInteger": integer_matmul,
    "ConvInteger": _integer_conv,
    "QLinearMatMul": _linear_matmul,
    "QLinearConv": _linear_conv,
}
