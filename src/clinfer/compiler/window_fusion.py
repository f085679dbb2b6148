"""Which reductions and products a depthwise convolution or a pool makes in its own kernel on a GPU."""

from clinfer.compiler.tails import is_pointwise
from clinfer.graph import Tensor
from clinfer.graph.dims import typical
from clinfer.graph.operators import OPERATORS, Kind
from clinfer.targets.target import Target

LONGEST_SUMMED_LINE = 256
"""In pixels, which one work-group shares. 0 leaves the sums of lines to other kernels."""
MOST_POINTWISE_WORK = 1 << 17
"""Multiplications for each compute unit, of a pointwise convolution. 0 leaves those to other kernels."""
MOST_POINTWISE_WEIGHTS = 1 << 16
"""Each work-group reads them all."""
_LONGEST_ACTIVATION = 12


def shares_sums(target: Target) -> bool:
    """Whether work-items gain by making a sum together, in local memory."""
    return target.fast_local_memory and not target.cpu


def is_window(node: Tensor) -> bool:
    return node.op == "pool" or (node.op == "conv" and node.attrs["groups"] > 1 and node.inputs[1].shape[-2] == 1)


def sums_lines_of_window(x: Tensor) -> bool:
    """Whether it is the result of a window, or of the arithmetic after one, that can sum its lines."""
    for _ in range(_LONGEST_ACTIVATION):
        if not x.inputs or OPERATORS[x.op].kind is not Kind.ELEMENTWISE:
            break
        x = max(x.inputs, key=lambda each: typical(each.size))
    return is_window(x) and typical(x.shape[-2]) <= LONGEST_SUMMED_LINE


def joins_window(node: Tensor, window: Tensor, target: Target) -> bool:
    """The node's first operand has its elements at hand where the window's are."""
    if not shares_sums(target):
        return False
    return _takes_reduction(window, node) if node.op == "reduce" else _takes_product(window, node, target)


def _takes_product(window: Tensor, node: Tensor, target: Target) -> bool:
    if not is_pointwise(node) or not {window.dtype.name, node.dtype.name} <= {"float16", "float32"}:
        return False
    depth, columns = node.inputs[1].shape[-2:]
    if depth * columns > MOST_POINTWISE_WEIGHTS or 16 * (depth + columns) > target.local_memory:
        return False
    return typical(node.size) * depth <= MOST_POINTWISE_WORK * target.compute_units


def _takes_reduction(window: Tensor, reduction: Tensor) -> bool:
    """Of each line. A norm over the channels is slower inside the window's kernel than in its own."""
    along_lines, width = reduction.attrs["axes"] == (window.rank - 2,), window.shape[-2]
    return reduction.dtype == "float32" and along_lines and width != 1 and typical(width) <= LONGEST_SUMMED_LINE
