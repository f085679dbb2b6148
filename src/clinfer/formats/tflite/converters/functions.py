"""Activations, and other functions of one number."""

import math
from collections.abc import Callable

import numpy as np

from clinfer.formats.tflite.activation import clamp, finish_steps
from clinfer.formats.tflite.node import Converter, OperatorView
from clinfer.formats.tflite.quantization import centred, dequantize, fixed_point, multiply_fixed, ratio, rescale
from clinfer.graph import Tensor, compose
from clinfer.graph.operators.base import require

Function = Callable[[OperatorView, Tensor], Tensor]


def _tabled(node: OperatorView, function: Callable[[Tensor], Tensor]) -> Tensor:
    """A function of 8 bits as a table, which the builder folds from the function itself."""
    # Negative indices count from the end, just where their bit patterns are.
    every_value = node.b.constant(np.arange(256, dtype=np.uint8).view(node[0].dtype))
    return node.b.gather(function(every_value), node[0], 0)


def _unary(function: Function) -> Callable[[OperatorView], Tensor]:
    def convert(node: OperatorView) -> Tensor:
        if not node.has_8_bits():
            return node.stored(function(node, node.real(0)))
        return _tabled(node, lambda x: node.stored(function(node, dequantize(node.b, x, node.quantization(0)))))

    return convert


def _function(op: str) -> Converter:
    return _unary(lambda node, x: node.b.apply(op, x))


def _relu(low: float, high: float) -> Converter:
    def convert(node: OperatorView) -> Tensor:
        if not node.is_quantized():
            return clamp(node.b, node[0], low, high)
        factor = ratio(node.affine(0)[0], over=node.affine(None)[0])
        return finish_steps(node, rescale(node.b, node.steps(0), factor), (low, high))

    return convert


def _abs(node: OperatorView) -> Tensor:
    if not node.is_quantized():
        return node.b.apply("abs", node[0])
    factor = ratio(node.affine(0)[0], over=node.affine(None)[0])
    return finish_steps(node, rescale(node.b, node.b.apply("abs", node.steps(0)), factor))


def _hard_swish(node: OperatorView) -> Tensor:
    b = node.b
    if not node.has_8_bits():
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
        multiplier, exponent = short(ratio(fine_scale, over=3 / 2**15))
        third = doubled(multiply_fixed(b, doubled(x, exponent - 1), multiplier, min(exponent, 0)), min(exponent, 1))
        gate = b.apply("shift_right", b.add(third, 2**15), 1)
        multiplier, exponent = short(ratio(fine_scale, over=node.affine(None)[0]))
        require(exponent <= 0, "its output's scale is too fine")
        gated = b.div(b.mul(gate, multiply_fixed(b, x, multiplier, 0)), 2**15)
        return finish_steps(node, b.apply("shift_right_rounded", gated, -exponent))

    return _tabled(node, function)


def _leaky_relu(node: OperatorView) -> Tensor:
    b, slope = node.b, node.option("Alpha")
    if not node.is_quantized():
        return compose.leaky_relu(b, node[0], slope)
    x, scale, result_scale = node.steps(0), node.affine(0)[0], node.affine(None)[0]
    below, above = (rescale(b, x, ratio(scale, each, over=result_scale)) for each in (slope, 1))
    return finish_steps(node, b.where(b.apply("less", x, 0), below, above))


def _prelu(node: OperatorView) -> Tensor:
    b = node.b
    if not node.is_quantized():
        return compose.leaky_relu(b, node[0], node.real(1))
    x, scale, result_scale = node.steps(0), node.affine(0)[0], node.affine(None)[0]
    below = rescale(b, b.mul(x, node.steps(1)), ratio(scale, node.affine(1)[0], over=result_scale))
    return finish_steps(node, b.where(b.apply("less", x, 0), below, rescale(b, x, ratio(scale, over=result_scale))))


_SAME_NAMES = ("neg", "sign", "floor", "ceil", "round", "exp", "log", "sin", "cos", "sqrt", "rsqrt", "tanh")

CONVERTERS: dict[str, Converter] = {
    **{op.upper(): _function(op) for op in _SAME_NAMES},
    "ABS": _abs,
    "LOGISTIC": _function("sigmoid"),
    "SQUARE": _unary(lambda node, x: node.b.mul(x, x)),
    "ELU": _unary(lambda node, x: compose.elu(node.b, x)),
    "GELU": _unary(lambda node, x: compose.gelu(node.b, x, node.option("Approximate"))),
    "HARD_SWISH": _hard_swish,
    "RELU": _relu(0, math.inf),
    "RELU6": _relu(0, 6),
    "RELU_0_TO_1": _relu(0, 1),
    "RELU_N1_TO_1": _relu(-1, 1),
    "LEAKY_RELU": _leaky_relu,
    "PRELU": _prelu,
}
