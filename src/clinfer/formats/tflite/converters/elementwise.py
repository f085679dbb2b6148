"""Activations, arithmetic, logic and changes of type."""

import functools
import math
from collections.abc import Callable

import numpy as np

from clinfer.formats.tflite.activation import clamp, finish, finish_steps
from clinfer.formats.tflite.node import Converter, Node
from clinfer.formats.tflite.quantization import centred, dequantize, fixed_point, multiply_fixed, rescale
from clinfer.graph import Builder, Tensor, compose
from clinfer.graph.operators.base import require

Function = Callable[[Node, Tensor], Tensor]


def _tabled(node: Node, function: Callable[[Tensor], Tensor]) -> Tensor:
    """A function of 8 bits as a table, which the builder folds from the function itself."""
    # Negative indices count from the end, just where their bit patterns are.
    every_value = node.b.constant(np.arange(256, dtype=np.uint8).view(node[0].dtype))
    return node.b.gather(function(every_value), node[0], 0)


def _has_8_bits(node: Node) -> bool:
    return node.is_quantized() and node[0].dtype.itemsize == 1


def _unary(function: Function) -> Callable[[Node], Tensor]:
    def convert(node: Node) -> Tensor:
        if not _has_8_bits(node):
            return node.stored(function(node, node.real(0)))
        return _tabled(node, lambda x: node.stored(function(node, dequantize(node.b, x, node.quantization(0)))))

    return convert


def _function(op: str) -> Converter:
    return _unary(lambda node, x: node.b.apply(op, x))


def _steps(node: Node, index: int) -> Tensor:
    return centred(node.b, node[index], node.quantization(index))


def _ratio(*factors: float, over: float) -> float:
    """In single precision, as LiteRT works it out."""
    return float(np.prod(np.array(factors, np.float32)) / np.float32(over))


def _relu(low: float, high: float) -> Converter:
    def convert(node: Node) -> Tensor:
        if not node.is_quantized():
            return clamp(node.b, node[0], low, high)
        factor = _ratio(node.affine(0)[0], over=node.affine(None)[0])
        return finish_steps(node, rescale(node.b, _steps(node, 0), factor), (low, high))

    return convert


def _abs(node: Node) -> Tensor:
    if not node.is_quantized():
        return node.b.apply("abs", node[0])
    factor = _ratio(node.affine(0)[0], over=node.affine(None)[0])
    return finish_steps(node, rescale(node.b, node.b.apply("abs", _steps(node, 0)), factor))


def _hard_swish(node: Node) -> Tensor:
    b = node.b
    if not _has_8_bits(node):
        return node.stored(b.mul(node.real(0), compose.hard_sigmoid(b, node.real(0))))
    fine_scale = node.affine(0)[0] / 128

    def short(factor: float) -> tuple[int, int]:
        """LiteRT works in 16 bits here, which shows in the result."""
        multiplier, exponent = map(int, fixed_point(factor))
        return min((multiplier + 2**15) >> 16, 2**15 - 1) << 16, exponent

    def doubled(x: Tensor, times: int) -> Tensor:
        return b.clip(b.mul(x, 1 << min(times, 15)), -(2**15), 2**15 - 1) if times > 0 else x

    def function(stored: Tensor) -> Tensor:
        x = b.mul(centred(b, stored, node.quantization(0)), 128)
        multiplier, exponent = short(_ratio(fine_scale, over=3 / 2**15))
        third = doubled(multiply_fixed(b, doubled(x, exponent - 1), multiplier, min(exponent, 0)), min(exponent, 1))
        gate = b.apply("shift_right", b.add(third, 2**15), 1)
        multiplier, exponent = short(_ratio(fine_scale, over=node.affine(None)[0]))
        require(exponent <= 0, "its output's scale is too fine")
        gated = b.div(b.mul(gate, multiply_fixed(b, x, multiplier, 0)), 2**15)
        return finish_steps(node, b.apply("shift_right_rounded", gated, -exponent))

    return _tabled(node, function)


def _leaky_relu(node: Node) -> Tensor:
    b, slope = node.b, node.option("Alpha")
    if not node.is_quantized():
        return compose.leaky_relu(b, node[0], slope)
    x, scale, result_scale = _steps(node, 0), node.affine(0)[0], node.affine(None)[0]
    below, above = (rescale(b, x, _ratio(scale, each, over=result_scale)) for each in (slope, 1))
    return finish_steps(node, b.where(b.apply("less", x, 0), below, above))


def _prelu(node: Node) -> Tensor:
    b = node.b
    if not node.is_quantized():
        return compose.leaky_relu(b, node[0], node.real(1))
    x, scale, result_scale = _steps(node, 0), node.affine(0)[0], node.affine(None)[0]
    below = rescale(b, b.mul(x, _steps(node, 1)), _ratio(scale, node.affine(1)[0], over=result_scale))
    return finish_steps(node, b.where(b.apply("less", x, 0), below, rescale(b, x, _ratio(scale, over=result_scale))))


def _binary(op: str) -> Callable[[Node], Tensor]:
    return lambda node: finish(node, node.b.apply(op, node.real(0), node.real(1)))


def _on_one_scale(node: Node, spare_bits: int) -> tuple[Tensor, Tensor, float]:
    """Both operands as steps of one finer scale, and that scale."""
    b, common = node.b, 2 * max(node.affine(0)[0], node.affine(1)[0])
    x, y = (rescale(b, b.mul(_steps(node, i), 1 << spare_bits), node.affine(i)[0] / common) for i in (0, 1))
    return x, y, common / (1 << spare_bits)


def _additive(op: str) -> Converter:
    def convert(node: Node) -> Tensor:
        if not node.is_quantized() or node[0].dtype.itemsize > 2:
            return _binary(op)(node)
        x, y, scale = _on_one_scale(node, 20 if node[0].dtype.itemsize == 1 else 15)
        return finish_steps(node, rescale(node.b, node.b.apply(op, x, y), scale / node.affine(None)[0]))

    return convert


def _mul(node: Node) -> Tensor:
    if node[0].dtype.kind == "b":
        return node.b.apply("and", node[0], node[1])
    if not node.is_quantized() or node[0].dtype.itemsize > 2:
        return _binary("mul")(node)
    factor = _ratio(node.affine(0)[0], node.affine(1)[0], over=node.affine(None)[0])
    return finish_steps(node, rescale(node.b, node.b.mul(_steps(node, 0), _steps(node, 1)), factor))


def _squared_difference(node: Node) -> Tensor:
    b = node.b
    if not _has_8_bits(node):
        return node.stored(_square(b, b.sub(node.real(0), node.real(1))))
    x, y, scale = _on_one_scale(node, 7)
    return finish_steps(node, rescale(b, _square(b, b.sub(x, y)), scale * scale / node.affine(None)[0]))


def _square(b: Builder, x: Tensor) -> Tensor:
    return b.mul(x, x)


def _on_stored(op: str) -> Converter:
    return lambda node: node.b.apply(op, node[0], node[1])


def _comparison(op: str, first: int, second: int) -> Converter:
    return lambda node: node.b.apply(op, node.real(first), node.real(second))


def _select(node: Node) -> Tensor:
    """The older form: a vector of conditions picks along the first axis."""
    condition = node[0]
    if condition.rank == 1:
        condition = node.b.reshape(condition, condition.shape + (1,) * (node[1].rank - 1))
    return node.b.where(condition, node[1], node[2])


def _quantize(node: Node) -> Tensor:
    if not node.is_quantized():
        require(node.output.quantization, "its output has no quantization")
        return node.stored(node[0])
    return finish_steps(node, rescale(node.b, _steps(node, 0), node.affine(0)[0] / node.affine(None)[0]))


def _dequantize(node: Node) -> Tensor:
    return node.b.cast(node.real(0), node.output.dtype)


def _fake_quant(node: Node) -> Tensor:
    b, lowest, highest = node.b, int(node.option("NarrowRange")), 2 ** min(node.option("NumBits"), 32) - 1
    low, high = np.float32(node.option("Min")), np.float32(node.option("Max"))
    require(low < high and lowest < highest, "its range is empty")
    scale = (high - low) / np.float32(highest - lowest)
    zero_point = math.floor(np.clip(lowest - low / scale, lowest, highest) + 0.5)
    start, end = (float(np.float32(each - zero_point) * scale) for each in (lowest, highest))
    steps = b.apply("round_away", b.div(b.sub(b.clip(node[0], start, end), start), float(scale)))
    return b.add(b.mul(steps, float(scale)), start)


def _bitcast(node: Node) -> Tensor:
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


def _right_shift(node: Node) -> Tensor:
    return node.b.apply("shift_right", node[0], node.b.clip(node[1], 0, 8 * node[0].dtype.itemsize - 1))


def _bucketize(node: Node) -> Tensor:
    b, x = node.b, node.b.cast(node[0], np.promote_types(node[0].dtype, np.float32))
    passed = b.apply("less_equal", b.constant(node.option("Boundaries") or (), x.dtype), b.reshape(x, (*x.shape, 1)))
    return b.reduce(b.cast(passed, np.int32), "sum", [-1], keep=False)


_SAME_NAMES = ("neg", "sign", "floor", "ceil", "round", "exp", "log", "sin", "cos", "sqrt", "rsqrt", "tanh")

CONVERTERS: dict[str, Converter] = {
    **{op.upper(): _function(op) for op in _SAME_NAMES},
    "ABS": _abs,
    "LOGISTIC": _function("sigmoid"),
    "SQUARE": _unary(lambda node, x: _square(node.b, x)),
    "ELU": _unary(lambda node, x: compose.elu(node.b, x)),
    "GELU": _unary(lambda node, x: compose.gelu(node.b, x, node.option("Approximate"))),
    "HARD_SWISH": _hard_swish,
    "RELU": _relu(0, math.inf),
    "RELU6": _relu(0, 6),
    "RELU_0_TO_1": _relu(0, 1),
    "RELU_N1_TO_1": _relu(-1, 1),
    "LEAKY_RELU": _leaky_relu,
    "PRELU": _prelu,
    "ADD": _additive("add"),
    "SUB": _additive("sub"),
    "MUL": _mul,
    "DIV": _binary("div"),
    "FLOOR_DIV": _binary("floor_div"),
    "FLOOR_MOD": _binary("mod"),
    "POW": _binary("pow"),
    "ATAN2": _binary("atan2"),
    "ADD_N": lambda node: node.stored(functools.reduce(node.b.add, map(node.real, range(node.count)))),
    "SQUARED_DIFFERENCE": _squared_difference,
    "MAXIMUM": _on_stored("max"),
    "MINIMUM": _on_stored("min"),
    "EQUAL": _comparison("equal", 0, 1),
    "NOT_EQUAL": lambda node: node.b.apply("not", node.b.apply("equal", node.real(0), node.real(1))),
    "LESS": _comparison("less", 0, 1),
    "LESS_EQUAL": _comparison("less_equal", 0, 1),
    "GREATER": _comparison("less", 1, 0),
    "GREATER_EQUAL": _comparison("less_equal", 1, 0),
    "LOGICAL_AND": _on_stored("and"),
    "LOGICAL_OR": _on_stored("or"),
    "LOGICAL_NOT": lambda node: node.b.apply("not", node[0]),
    "BITWISE_XOR": _on_stored("xor"),
    "RIGHT_SHIFT": _right_shift,
    "SELECT": _select,
    "SELECT_V2": lambda node: node.b.where(node[0], node[1], node[2]),
    "BUCKETIZE": _bucketize,
    "CAST": lambda node: node.b.cast(node[0], node.output.dtype),
    "BITCAST": _bitcast,
    "QUANTIZE": _quantize,
    "DEQUANTIZE": _dequantize,
    "FAKE_QUANT": _fake_quant,
    # Sparse weights are dense once they are read.
    "DENSIFY": lambda node: node[0],
}
