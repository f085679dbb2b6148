"""Softmax. On 8 bits it follows LiteRT's fixed-point steps, so that later layers see the same numbers.

Qm is an int32 with m bits before the binary point. The product of a Qm and a Qn is a Q(m + n).
"""

import functools
import math

import numpy as np

from clinfer.formats.tflite.node import Converter, OperatorView
from clinfer.formats.tflite.quantization import fixed_point, multiply_fixed, offset, saturated
from clinfer.graph import Builder, Tensor, compose
from clinfer.graph.builder import Operand

_SUM_BITS = 12


def _q(value: float, whole_bits: int = 0) -> int:
    return min(round(value * 2 ** (31 - whole_bits)), 2**31 - 1)


def _times(b: Builder, x: Tensor, y: Operand) -> Tensor:
    return b.apply("mul_high_rounded", x, y)


def _halved(b: Builder, x: Tensor, count: Operand) -> Tensor:
    return b.apply("shift_right_rounded", x, count)


def _exp(b: Builder, x: Tensor) -> Tensor:
    """Q0 from a Q5 of at most 0: a series around −⅛ for the last quarter, and a factor for each higher bit."""
    quarter = _q(1 / 4, 5)
    last_quarter = b.sub(b.apply("and", x, quarter - 1), quarter)
    t = b.add(b.mul(last_quarter, 2**5), _q(1 / 8))
    square = _times(b, t, t)
    higher = b.add(_halved(b, _times(b, square, square), 2), _times(b, square, t))
    series = b.add(t, _halved(b, b.add(_times(b, higher, _q(1 / 3)), square), 1))
    result = b.add(_times(b, series, _q(math.exp(-1 / 8))), _q(math.exp(-1 / 8)))
    for bit in (1 / 4, 1 / 2, 1, 2, 4, 8, 16):
        clear = b.apply("equal", b.apply("and", b.sub(last_quarter, x), _q(bit, 5)), 0)
        result = b.where(clear, result, _times(b, result, _q(math.exp(-bit))))
    return b.where(b.apply("equal", x, 0), _q(1), result)


def _powers(b: Builder, step: float) -> Tensor:
    """exp(−step × i) for each distance i from a row's maximum, as Q0."""
    multiplier, exponent = map(int, fixed_point(min(step * 2**26, 2**30 - 1)))
    distances = np.arange(256)
    counted = distances <= _q(31, 5) / 2**exponent
    scaled = multiply_fixed(b, b.constant(-distances * counted, np.int32), multiplier, exponent)
    return b.where(b.constant(counted), _exp(b, scaled), 0)


def _half_reciprocal(b: Builder, x: Tensor) -> Tensor:
    """1 / 2x for a Q0 between ½ and 1, by Newton's method in Q2."""
    guess = b.add(_times(b, x, _q(-32 / 17, 2)), _q(48 / 17, 2))
    for _ in range(3):
        guess = b.add(guess, b.mul(_times(b, guess, b.sub(_q(1, 2), _times(b, x, guess))), 4))
    return b.where(b.apply("less", guess, 2**30), b.mul(guess, 2), _q(1))


def _fixed_point_softmax(node: OperatorView) -> Tensor:
    b, x = node.b, node.b.cast(node[0], np.int32)
    table = _powers(b, node.option("Beta") * node.affine(0)[0])
    powers = b.gather(table, b.sub(b.reduce(x, "max", [-1]), x), 0)
    total = b.reduce(_halved(b, powers, _SUM_BITS), "sum", [-1])
    passed = (b.apply("less_equal", _q(2**bit, _SUM_BITS), total) for bit in range(1, _SUM_BITS))
    log_total = functools.reduce(b.add, (b.cast(each, np.int32) for each in passed))
    reciprocal = _half_reciprocal(b, b.apply("shift_left", total, b.sub(_SUM_BITS - 1, log_total)))
    shift = b.add(log_total, 31 - 8)
    steps = _halved(b, _times(b, powers, reciprocal), b.apply("min", shift, 31))
    steps = b.where(b.apply("less", 31, shift), 0, steps)
    return saturated(b, offset(b, steps, node.affine(None)[1]), node.output.dtype)


def _softmax(node: OperatorView) -> Tensor:
    b, beta = node.b, node.option("Beta")
    eight_bits = node.has_8_bits() and node.output.dtype.itemsize == 1
    if eight_bits and node.affine(None)[0] == 1 / 256 and beta > 0 and node[0].shape[-1] < 2**_SUM_BITS:
        return _fixed_point_softmax(node)
    return node.stored(b.softmax(node.real(0) if beta == 1 else b.mul(node.real(0), beta), -1))


CONVERTERS: dict[str, Converter] = {
    "SOFTMAX": _softmax,
    "LOG_SOFTMAX": lambda node: node.stored(compose.log_softmax(node.b, node.real(0), -1)),
}
