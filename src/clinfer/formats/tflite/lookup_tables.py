"""The sigmoid and tanh of every int16, rounded step by step as in LiteRT's integer LSTM.

Qm is an int16 with m bits before the binary point. The product of a Qm and a Qn is a Q(m + n).
"""

import functools
import math

import numpy as np

from clinfer.graph import Array

_ONE = 2**15 - 1


def _q(value: float, whole_bits: int = 0) -> int:
    return round(math.ldexp(value, 15 - whole_bits))


def _times(x: Array, y: Array | int) -> Array:
    return np.asarray(x * y + 2**14, np.int32) >> 15


def _halved(x: Array, count: int) -> Array:
    return np.asarray(x + (1 << (count - 1)) - (x < 0), np.int32) >> count


def _every_int16() -> Array:
    """In the order of their bit patterns, so that a negative index finds its own entry."""
    return np.arange(2**16).astype(np.int16).astype(np.int32)


def _exp(x: Array, whole_bits: int) -> Array:
    """Q0 from a number of at most 0: a series around −⅛ for the last quarter, and a factor for each higher bit."""
    quarter = _q(1 / 4, whole_bits)
    last_quarter = (x & (quarter - 1)) - quarter
    t = (last_quarter << whole_bits) + _q(1 / 8)
    square = _times(t, t)
    higher = _halved(_times(square, square), 2) + _times(square, t)
    series = t + _halved(_times(higher, _q(1 / 3)) + square, 1)
    result = np.minimum(_times(series, _q(math.exp(-1 / 8))) + _q(math.exp(-1 / 8)), _ONE)
    for bit in (2.0**power for power in range(-2, whole_bits)):
        result = np.where((last_quarter - x) & _q(bit, whole_bits), _times(result, _q(math.exp(-bit))), result)
    return np.where(x == 0, _ONE, result)


def _two_over_one_plus(x: Array) -> Array:
    """Q2 from a Q0, by Newton's method."""
    half = (x + _ONE + 1) >> 1
    guess = _times(half, _q(-32 / 17, 2)) + _q(48 / 17, 2)
    for _ in range(3):
        guess = guess + 4 * _times(guess, _q(1, 2) - _times(half, guess))
    return np.asarray(guess)


@functools.cache
def sigmoid_table() -> Array:
    """Q0 from Q3."""
    x = _every_int16()
    upper = np.minimum(2 * _two_over_one_plus(_exp(-abs(x), 3)), _ONE)
    return np.asarray(np.select([x > 0, x < 0], [upper, _ONE - upper], _q(1 / 2)), np.int16)


@functools.cache
def tanh_table(whole_bits: int) -> Array:
    """Q0 from a Q of `whole_bits`."""
    x = _every_int16()
    size = np.minimum(4 * (_two_over_one_plus(_exp(-abs(x), whole_bits + 1)) - _q(1, 2)), _ONE)
    return np.asarray(np.sign(x) * size, np.int16)
