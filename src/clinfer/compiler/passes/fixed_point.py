"""Makes TFLite's fixed-point scaling cheap, and changes no bit of its results."""

import itertools
from collections.abc import Mapping

import numpy as np

from clinfer.compiler.passes.quantization import BYTES
from clinfer.compiler.passes.rewrite import layers_of, rewrite, scalar_of, sole_consumers
from clinfer.graph import Array, Builder, Graph, Tensor
from clinfer.graph.operators import OPERATORS

_SCALING = {"mul": 1.0, "mul_high_rounded": 2.0**-31}
_LONGEST_SUM = 24
"""In operators."""


def shorten_sums(graph: Graph) -> Graph:
    """A sum of two scaled bytes, which is rounded six times, becomes (a·x + b·y + c) >> n where that is the same.

    All 65,536 pairs are tried.
    """

    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op != "min" or node.dtype != np.int32 or node.inputs[0].op != "max":
            return None
        (total, low), high = node.inputs[0].inputs, scalar_of(node.inputs[1])
        trial = _Trial()
        if high is None or (least := scalar_of(low)) is None or not (found := trial.of(total)) or len(trial.bytes) != 2:
            return None
        if not any(each.op == "mul_high_rounded" for each in trial.nodes):
            return None
        if not (line := _line_through(found[0].clip(least, high), trial.grids, found[1], least, high)):
            return None
        *factors, offset, shift = line
        b.layers = layers_of(*trial.nodes, node)
        x, y = (b.mul(b.cast(new[each], np.int32), factor) for each, factor in zip(trial.bytes, factors, strict=True))
        return b.clip(b.apply("shift_right", b.add(b.add(x, y), offset), shift), least, high)

    return rewrite(graph, replace) if any(node.op == "mul_high_rounded" for node in graph.nodes) else graph


class _Trial:
    """Evaluates a linear expression of at most two tensors of bytes at all their values."""

    def __init__(self) -> None:
        self.bytes: list[Tensor] = []
        self.grids: list[Array] = []
        self.nodes: list[Tensor] = []

    def of(self, node: Tensor) -> tuple[Array, Array] | None:
        """The values, and the slope along each of the bytes. None for any other expression."""
        if (number := scalar_of(node)) is not None:
            return np.full((1, 1), number, np.int32), np.zeros(2)
        self.nodes.append(node)
        if node.op == "cast" and node.inputs[0].dtype.name in BYTES and len(self.bytes) < 2:
            axis, limits = len(self.bytes), np.iinfo(node.inputs[0].dtype)
            self.bytes.append(node.inputs[0])
            self.grids.append(np.expand_dims(np.arange(limits.min, limits.max + 1, dtype=np.int32), 1 - axis))
            return self.grids[-1], np.eye(2)[axis]
        is_scaling = node.op in (*_SCALING, "shift_right_rounded") and scalar_of(node.inputs[1]) is not None
        if len(self.nodes) > _LONGEST_SUM or not (is_scaling or node.op in ("add", "sub")):
            return None
        if not (left := self.of(node.inputs[0])) or not (right := self.of(node.inputs[1])):
            return None
        values = np.asarray(OPERATORS[node.op].compute(left[0], right[0])).astype(np.int32)
        if not is_scaling:
            return values, left[1] + right[1] * (1 if node.op == "add" else -1)
        number = right[0].item()
        return values, left[1] * (_SCALING[node.op] * number if node.op in _SCALING else 2.0**-number)


def _line_through(wanted: Array, grids: list[Array], slopes: Array, low: float, high: float) -> list[int] | None:
    """a, b, c and n, with no overflow in 32 bits."""
    shift = min(int(np.log2(2**31 / (256 * np.abs(slopes).sum() + 256))), 30) if slopes.any() else 0
    wanted, (x, y) = wanted.astype(np.int64), (each.astype(np.int64) for each in grids)
    for nudges in itertools.product((0, 1, -1), repeat=2) if shift > 0 else ():
        a, b = map(int, np.rint(slopes * 2**shift) + nudges)
        line = a * x + b * y
        gaps = (wanted << shift) - line
        least, most = gaps[wanted > low].max(initial=-(2**31)), gaps[wanted < high].min(initial=2**31) + (1 << shift)
        if least < most and np.abs(line).max() < 2**31 and np.abs(line + least).max() < 2**31 > abs(least):
            return [a, b, int(least), shift]
    return None


def round_once(graph: Graph) -> Graph:
    """A rounded product and the rounded shift after it become a product's high word, an addition and a plain shift."""
    if not any(node.op == "shift_right_rounded" for node in graph.nodes):
        return graph
    sole = sole_consumers(graph)

    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op != "shift_right_rounded" or node.inputs[0].op != "mul_high_rounded":
            return None
        product, (x, multiplier), count = node.inputs[0], node.inputs[0].inputs, node.inputs[1].constant
        if count is None or multiplier.constant is None or count.shape != multiplier.shape:
            return None
        multipliers = multiplier.constant.array()
        counts = np.where(multipliers == 0, 2, count.array())
        if multipliers.min() < 0 or not 2 <= counts.min() <= counts.max() <= 31:
            return None
        b.layers = layers_of(product, node)
        high = b.apply("mul_high_up" if _loses_negatives(node, sole) else "mul_high_away", new[x], multiplier)
        return b.apply(
            "shift_right", b.add(high, b.constant(1 << counts - 2, np.int32)), b.constant(counts - 1, np.int32)
        )

    return rewrite(graph, replace)


def _loses_negatives(x: Tensor, sole: Mapping[Tensor, Tensor]) -> bool:
    """Whether a ReLU follows, perhaps after a zero point."""
    reader, zero = sole.get(x), 0.0
    if reader and reader.op == "add" and (number := scalar_of(reader.inputs[1])) is not None and abs(number) < 2**16:
        reader, zero = sole.get(reader), number
    return bool(reader and reader.op == "max" and (low := scalar_of(reader.inputs[1])) is not None and low >= zero)
