"""Arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable

import numpy as np

from clinfer.formats.tflite.activation import finish, finish_steps
from clinfer.formats.tflite.node import Converter, OperatorView
from clinfer.formats.tflite.quantization import ratio, rescale
from clinfer.graph import Tensor


def _binary(op: str) -> Callable[[OperatorView], Tensor]:
    return lambda node: finish(node, node.b.apply(op, node.real(0), node.real(1)))


def _on_one_scale(node: OperatorView, spare_bits: int) -> tuple[Tensor, Tensor, float]:
    """Both operands as steps of one finer scale, and that scale."""
    b, common = node.b, 2 * max(node.affine(0)[0], node.affine(1)[0])
    x, y = (rescale(b, b.mul(node.steps(i), 1 << spare_bits), node.affine(i)[0] / common) for i in (0, 1))
    return x, y, common / (1 << spare_bits)


def _additive(op: str) -> Converter:
    def convert(node: OperatorView) -> Tensor:
        if not node.is_quantized() or node[0].dtype.itemsize > 2:
            return _binary(op)(node)
        x, y, scale = _on_one_scale(node, 20 if node[0].dtype.itemsize == 1 else 15)
        return finish_steps(node, rescale(node.b, node.b.apply(op, x, y), scale / node.affine(None)[0]))

    return convert


def _mul(node: OperatorView) -> Tensor:
    if node[0].dtype.kind == "b":
        return node.b.apply("and", node[0], node[1])
    if not node.is_quantized() or node[0].dtype.itemsize > 2:
        return _binary("mul")(node)
    factor = ratio(node.affine(0)[0], node.affine(1)[0], over=node.affine(None)[0])
    return finish_steps(node, rescale(node.b, node.b.mul(node.steps(0), node.steps(1)), factor))


def _squared_difference(node: OperatorView) -> Tensor:
    b = node.b
    if not node.has_8_bits():
        gap = b.sub(node.real(0), node.real(1))
        return node.stored(b.mul(gap, gap))
    x, y, scale = _on_one_scale(node, 7)
    gap = b.sub(x, y)
    return finish_steps(node, rescale(b, b.mul(gap, gap), scale * scale / node.affine(None)[0]))


def _on_stored(op: str) -> Converter:
    return lambda node: node.b.apply(op, node[0], node[1])


def _comparison(op: str, first: int, second: int) -> Converter:
    return lambda node: node.b.apply(op, node.real(first), node.real(second))


def _select(node: OperatorView) -> Tensor:
    """The older form: a vector of conditions picks along the first axis."""
    condition = node[0]
    if condition.rank == 1:
        condition = node.b.reshape(condition, condition.shape + (1,) * (node[1].rank - 1))
    return node.b.where(condition, node[1], node[2])


def _right_shift(node: OperatorView) -> Tensor:
    return node.b.apply("shift_right", node[0], node.b.clip(node[1], 0, 8 * node[0].dtype.itemsize - 1))


def _bucketize(node: OperatorView) -> Tensor:
    b, x = node.b, node.b.cast(node[0], np.promote_types(node[0].dtype, np.float32))
    passed = b.apply("less_equal", b.constant(node.option("Boundaries") or (), x.dtype), b.reshape(x, (*x.shape, 1)))
    return b.reduce(b.cast(passed, np.int32), "sum", [-1], keep=False)


CONVERTERS: dict[str, Converter] = {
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
    "STABLEHLO_ADD": _on_stored("add"),
    "STABLEHLO_MULTIPLY": _on_stored("mul"),
    "STABLEHLO_MAXIMUM": _on_stored("max"),
    "STABLEHLO_MINIMUM": _on_stored("min"),
    "STABLEHLO_AND": _on_stored("and"),
    "LOGICAL_NOT": lambda node: node.b.apply("not", node[0]),
    "BITWISE_XOR": _on_stored("xor"),
    "RIGHT_SHIFT": _right_shift,
    "SELECT": _select,
    "SELECT_V2": lambda node: node.b.where(node[0], node[1], node[2]),
    "BUCKETIZE": _bucketize,
}
