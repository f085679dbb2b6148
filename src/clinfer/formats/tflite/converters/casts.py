"""Changes of type and of quantization. CAST is in `spectral`, as it takes complex numbers."""

import math

import numpy as np

from clinfer.formats.tflite.activation import finish_steps
from clinfer.formats.tflite.node import Converter, OperatorView
from clinfer.formats.tflite.quantization import rescale
from clinfer.graph import Tensor
from clinfer.graph.operators.base import require


def _quantize(node: OperatorView) -> Tensor:
    if not node.is_quantized():
        require(node.output.quantization, "its output has no quantization")
        return node.stored(node[0])
    return finish_steps(node, rescale(node.b, node.steps(0), node.affine(0)[0] / node.affine(None)[0]))


def _dequantize(node: OperatorView) -> Tensor:
    return node.b.cast(node.real(0), node.output.dtype)


def _fake_quant(node: OperatorView) -> Tensor:
    b, lowest, highest = node.b, int(node.option("NarrowRange")), 2 ** min(node.option("NumBits"), 32) - 1
    low, high = np.float32(node.option("Min")), np.float32(node.option("Max"))
    require(low < high and lowest < highest, "its range is empty")
    scale = (high - low) / np.float32(highest - lowest)
    zero_point = math.floor(np.clip(lowest - low / scale, lowest, highest) + 0.5)
    start, end = (float(np.float32(each - zero_point) * scale) for each in (lowest, highest))
    steps = b.apply("round_away", b.div(b.sub(b.clip(node[0], start, end), start), float(scale)))
    return b.add(b.mul(steps, float(scale)), start)


def _bitcast(node: OperatorView) -> Tensor:
    """Between types of different size, the last axis holds the pieces, lowest first."""
    b, x, dtype = node.b, node[0], node.output.dtype
    narrow, wide = sorted((x.dtype.itemsize, dtype.itemsize))
    if narrow == wide:
        return b.node("bitcast", [x], dtype=dtype)
    shifts = b.constant(np.arange(0, 8 * wide, 8 * narrow), f"u{wide}")
    bits = b.cast(b.node("bitcast", [x], dtype=np.dtype(f"u{x.dtype.itemsize}")), shifts.dtype)
    if dtype.itemsize == wide:
        require(x.shape[-1:] == shifts.shape, "its last axis must have {} pieces", shifts.size)
        bits = b.reduce(b.apply("shift_left", bits, shifts), "sum", [-1], keep=False)
    else:
        bits = b.cast(b.apply("shift_right", b.reshape(bits, (*x.shape, 1)), shifts), f"u{narrow}")
    return b.node("bitcast", [bits], dtype=dtype)


CONVERTERS: dict[str, Converter] = {
    "BITCAST": _bitcast,
    "QUANTIZE": _quantize,
    "DEQUANTIZE": _dequantize,
    "FAKE_QUANT": _fake_quant,
    # Sparse weights are dense once they are read.
    "DENSIFY": lambda node: node[0],
}
