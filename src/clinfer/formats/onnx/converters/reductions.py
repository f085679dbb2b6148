"""Reductions, running sums and the softmax family."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, StageBuilder
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Tensor, compose
from clinfer.graph.builder import normal_axis
from clinfer.graph.dims import same

Reduction = Callable[[StageBuilder, Tensor, Sequence[int]], Tensor]


def _in_floats(reduction: Reduction) -> Reduction:
    return lambda b, x, axes: b.cast(reduction(b, b.wide(x), axes), x.dtype)


def _sum_of_squares(b: StageBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.reduce(b.mul(x, x), "sum", axes)


def _log_sum_exp(b: StageBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = b.reduce(x, "max", axes)
    peak = b.where(b.apply("less", b.apply("abs", peak), np.inf), peak, 0)
    return b.add(b.apply("log", b.reduce(b.apply("exp", b.sub(x, peak)), "sum", axes)), peak)


REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": lambda b, x, axes: b.reduce(x, "sum", axes),
    "ReduceProd": lambda b, x, axes: b.reduce(x, "prod", axes),
    "ReduceMax": lambda b, x, axes: b.reduce(x, "max", axes),
    "ReduceMin": lambda b, x, axes: b.reduce(x, "min", axes),
    "ReduceMean": compose.mean,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda b, x, axes: b.reduce(b.apply("abs", x), "sum", axes),
    "ReduceL2": _in_floats(lambda b, x, axes: b.apply("sqrt", _sum_of_squares(b, x, axes))),
    "ReduceLogSum": _in_floats(lambda b, x, axes: b.apply("log", b.reduce(x, "sum", axes))),
    "ReduceLogSumExp": _in_floats(_log_sum_exp),
}


def _dropped(b: StageBuilder, node: Node, kept: Tensor, axes: Sequence[int]) -> Tensor:
    if node.get("keepdims", 1):
        return kept
    return b.reshape(kept, [extent for axis, extent in enumerate(kept.shape) if axis not in axes])


def _reduce(b: StageBuilder, node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    listed = b.listed(node, "axes", axes) or (() if node.get("noop_with_empty_axes") else range(x.rank))
    chosen = [normal_axis(axis, x.rank) for axis in listed] if x.rank else []  # PyTorch lets a scalar have an axis.
    return _dropped(b, node, REDUCTIONS[node.op_type](b, x, chosen), chosen)


def _arg_extreme(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    if not x.rank:
        return b.constant(0, np.int64)
    axis, combiner = normal_axis(node.get("axis", 0), x.rank), "max" if node.op_type == "ArgMax" else "min"
    places = compose.arg_extreme(b, x, combiner, axis, node.get("select_last_index", 0))
    return _dropped(b, node, b.cast(places, np.int64), [axis])


def _running(b: StageBuilder, node: Node, x: Tensor, axis: Tensor) -> Tensor:
    combiner = "sum" if node.op_type == "CumSum" else "prod"
    return compose.running(b, x, combiner, b.value(axis).item(), node.get("exclusive", 0), node.get("reverse", 0))


def _log_softmax(b: StageBuilder, x: Tensor, axis: int) -> Tensor:
    """The peak's own 1 stays out of the sum, or a probability close to 1 would lose all its digits."""
    shifted = b.sub(b.wide(x), b.reduce(b.wide(x), "max", [axis]))
    is_peak = b.apply("equal", shifted, 0)
    others = b.reduce(b.where(is_peak, 0, b.apply("exp", shifted)), "sum", [axis])
    ties = b.sub(b.reduce(b.cast(is_peak, shifted.dtype), "sum", [axis]), 1)
    return b.cast(b.sub(shifted, b.apply("log1p", b.add(others, ties))), x.dtype)


def _hardmax(b: StageBuilder, x: Tensor, axis: int) -> Tensor:
    return b.cast(
        b.apply("equal", compose.arg_extreme(b, x, "max", axis), b.arange(x.shape[axis], axis, x.rank)), x.dtype
    )


def _along_axis(function: Callable[[StageBuilder, Tensor, int], Tensor]) -> Converter:
    def convert(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
        axis = normal_axis(node.get("axis", -1 if node.version >= 13 else 1), x.rank)
        if node.version >= 13 or same(math.prod(x.shape[axis + 1 :]), 1):
            return function(b, x, axis)
        # Until opset 13 the axis and all those after it counted as one.
        return b.reshape(function(b, b.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), axis), x.shape)

    return convert


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    "ArgMax": _arg_extreme,
    "ArgMin": _arg_extreme,
    "CumSum": _running,
    "CumProd": _running,
    "Softmax": _along_axis(StageBuilder.softmax),
    "LogSoftmax": _along_axis(_log_softmax),
    "Hardmax": _along_axis(_hardmax),
}
