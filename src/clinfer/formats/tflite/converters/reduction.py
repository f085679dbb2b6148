"""Reductions and norms."""

import math

import numpy as np

from clinfer.formats.tflite.activation import finish, finish_steps
from clinfer.formats.tflite.node import Converter, OperatorView
from clinfer.formats.tflite.quantization import fixed_point, multiply_fixed
from clinfer.graph import Tensor, compose
from clinfer.graph.builder import normal_axis
from clinfer.graph.dims import is_symbolic
from clinfer.graph.operators.base import require


def _axes(node: OperatorView) -> set[int]:
    return {normal_axis(axis, node[0].rank) for axis in node.ints(1)} if node[0].rank else set()


def _product(node: OperatorView) -> Tensor:
    return node.stored(node.b.reduce(node.real(0), "prod", _axes(node), node.option("KeepDims")))


def _extreme(combiner: str) -> Converter:
    return lambda node: node.b.reduce(node[0], combiner, _axes(node), node.option("KeepDims"))


def _quantized_sum(node: OperatorView, divisor: int) -> Tensor:
    """The division is folded into the multiplier, cut off as LiteRT cuts it."""
    b = node.b
    total = b.reduce(node.steps(0), "sum", _axes(node), node.option("KeepDims"))
    multiplier, exponent = map(int, fixed_point(node.affine(0)[0] / node.affine(None)[0]))
    if not is_symbolic(divisor):
        shift = min(divisor.bit_length() - 1, 31 + exponent)
        return finish_steps(node, multiply_fixed(b, total, (multiplier << shift) // divisor, exponent - shift))
    count = b.scalar(divisor, np.int64)
    passed = b.apply("less_equal", b.constant(2 ** np.arange(1, min(32 + exponent, 32)), np.int64), count)
    bits = b.reduce(b.cast(passed, np.int32), "sum", [0], keep=False)
    factor = b.cast(b.div(b.apply("shift_left", multiplier, b.cast(bits, np.int64)), count), np.int32)
    total = b.mul(total, b.apply("shift_left", 1, b.apply("max", b.sub(exponent, bits), 0)))
    product = b.apply("mul_high_rounded", total, factor)
    return finish_steps(node, b.apply("shift_right_rounded", product, b.apply("max", b.sub(bits, exponent), 0)))


def _sum(node: OperatorView) -> Tensor:
    if node.is_quantized():
        return _quantized_sum(node, 1)
    return node.b.reduce(node[0], "sum", _axes(node), node.option("KeepDims"))


def _mean(node: OperatorView) -> Tensor:
    b, x = node.b, node[0]
    if node.is_quantized():
        return _quantized_sum(node, max(math.prod(x.shape[axis] for axis in _axes(node)), 1))
    wide = x if x.dtype.kind == "f" else b.cast(x, np.int64)
    return b.cast(compose.mean(b, wide, _axes(node), node.option("KeepDims")), x.dtype)


def _arg_extreme(combiner: str) -> Converter:
    def convert(node: OperatorView) -> Tensor:
        b, axis = node.b, normal_axis(node.integer(1), node[0].rank)
        places = compose.arg_extreme(b, node[0], combiner, axis)
        return b.cast(b.reshape(places, places.shape[:axis] + places.shape[axis + 1 :]), node.output.dtype)

    return convert


def _cumsum(node: OperatorView) -> Tensor:
    options = node.option("Exclusive"), node.option("Reverse")
    return node.stored(compose.running(node.b, node.real(0), "sum", node.integer(1), *options))


def _l2_normalization(node: OperatorView) -> Tensor:
    b, x = node.b, node.real(0)
    length = b.apply("sqrt", b.reduce(b.mul(x, x), "sum", [-1]))
    return finish(node, b.div(x, b.apply("max", length, 1e-6)))


def _local_response_normalization(node: OperatorView) -> Tensor:
    b, x = node.b, node[0]
    require(x.rank and node.option("Radius") >= 0, "its radius is negative, or its input a scalar")
    radius = min(node.option("Radius"), x.shape[-1])
    squares = b.reshape(b.mul(x, x), (math.prod(x.shape[:-1]), x.shape[-1], 1))
    nearby = b.reshape(b.pool(squares, "sum", [2 * radius + 1], [1], [1], [(radius, radius)]), x.shape)
    return b.mul(
        x, b.apply("pow", b.add(b.mul(nearby, node.option("Alpha")), node.option("Bias")), -node.option("Beta"))
    )


CONVERTERS: dict[str, Converter] = {
    "SUM": _sum,
    "MEAN": _mean,
    "REDUCE_PROD": _product,
    "REDUCE_MAX": _extreme("max"),
    "REDUCE_MIN": _extreme("min"),
    "REDUCE_ANY": _extreme("max"),
    "REDUCE_ALL": _extreme("min"),
    "ARG_MAX": _arg_extreme("max"),
    "ARG_MIN": _arg_extreme("min"),
    "CUMSUM": _cumsum,
    "L2_NORMALIZATION": _l2_normalization,
    "LOCAL_RESPONSE_NORMALIZATION": _local_response_normalization,
}
