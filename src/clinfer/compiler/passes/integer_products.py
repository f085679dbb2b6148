"""Multiplies integers where a model multiplies dequantized bytes by dequantized weights, as ONNX's QDQ form does.

What only moves or picks such values does so on the bytes, so a quantization that would restore them is dropped.
"""

import math
from collections.abc import Mapping

import numpy as np

from clinfer.compiler.passes.quantization import (
    Grid,
    Quantized,
    dequantize,
    dequantized_from,
    number_in,
    quantize,
    quantized_from,
)
from clinfer.compiler.passes.rewrite import layers_of, rewrite, scalar_of, sole_consumers, split_constant
from clinfer.graph import Builder, DType, Graph, Tensor
from clinfer.graph.dequantized import Dequantized, as_dequantized
from clinfer.graph.operators.movement import VIEWS

LARGEST_PRODUCT = 255 * 255
"""Of two bytes that are counted from their zero points."""
_INT32 = 2**31
_DEEPEST_JOIN = 8


def use_integer_products(graph: Graph, byte: str) -> Graph:
    """Activations are quantized to `byte`, whichever type the model names."""
    has_bytes = any(node.dtype in (np.int8, np.uint8) for node in graph.nodes)
    return rewrite(graph, _Rule(graph, np.dtype(byte)).replace) if has_bytes else graph


class _Rule:
    """The walk, which knows the bytes behind each float of the old graph."""

    def __init__(self, graph: Graph, byte: DType) -> None:
        self.byte, self.sole = byte, sole_consumers(graph)
        self.behind: dict[Tensor, Quantized] = {}
        self.retyped: dict[Tensor, Tensor] = {}
        """For old bytes, the same steps in the other type."""
        self.products: dict[Tensor, tuple[Tensor, Tensor]] = {}
        """For an old product, its integer sums and their scales."""

    def replace(self, b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if found := quantized_from(node):
            x, grid = found
            if grid.dtype != self.byte:
                lifted = Grid(self.byte, grid.scale, grid.zero + np.iinfo(self.byte).min - np.iinfo(grid.dtype).min)
                self.retyped[node] = self._quantized(b, x, lifted, new)
            return self._quantized(b, x, grid, new)
        if old := dequantized_from(node):
            stored = self.retyped.get(old.stored, new[old.stored])
            zero = old.zero + np.iinfo(stored.dtype).min - np.iinfo(old.stored.dtype).min
            self.behind[node] = Quantized(stored, old.scale, zero)
            return dequantize(b, self.behind[node]) if old.stored in self.retyped else None
        if node.inputs[0] in self.behind:
            if node.op in ("conv", "matmul"):
                return self._product(b, node)
            if moved := self._moved(b, node, new):
                self.behind[node] = moved
        return self._with_bias(b, node) if node.op == "add" else None

    def _quantized(self, b: Builder, x: Tensor, grid: Grid, new: Mapping[Tensor, Tensor], depth: int = 0) -> Tensor:
        if known := self.behind.get(x):
            is_same = (known.stored.dtype, known.scale, known.zero) == grid
            return known.stored if is_same else quantize(b, dequantize(b, known), grid)
        if x.op == "concat" and x in self.sole and depth < _DEEPEST_JOIN:
            # Each part is then rounded by the kernel that makes it.
            parts = [self._quantized(b, each, grid, new, depth + 1) for each in x.inputs]
            b.layers = layers_of(x, self.sole[x])
            return b.concat(parts, x.attrs["axis"])
        return quantize(b, new[x], grid)

    def _moved(self, b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Quantized | None:
        """The node on the bytes, if it makes no new values. Zero is the zero point."""
        x, others = self.behind[node.inputs[0]], node.inputs[1:]
        if node.op == "reshape":
            return x._replace(stored=b.reshape(x.stored, node.shape))
        if node.op == "transpose":
            return x._replace(stored=b.transpose(x.stored, node.attrs["order"]))
        if node.op in (*VIEWS, "gather") or (node.op in ("pool", "reduce") and node.attrs["combiner"] == "max"):
            operands = [new[each] for each in others]
        elif number_in(node, "max") == 0 or (node.op == "pad" and scalar_of(others[0]) == 0):
            operands = [b.constant(np.full(others[0].shape, x.zero, x.stored.dtype))]
        elif node.op == "concat":
            alike = [each for each in map(self.behind.get, others) if each and each[1:] == x[1:]]
            operands = [each.stored for each in alike if each.stored.dtype == x.stored.dtype]
        else:
            return None
        if len(operands) < len(others):
            return None
        return x._replace(stored=b.node(node.op, [x.stored, *operands], **node.attrs))

    def _product(self, b: Builder, node: Tensor) -> Tensor | None:
        left, right = node.inputs
        x, weights = self.behind[left], as_dequantized(right.constant)
        if not weights or weights.steps.dtype.itemsize > 2 or weights.axis not in (None, right.rank - 1):
            return None
        if not cannot_overflow(node):
            return None
        factors = b.cast(b.constant(weights.steps), np.int32)
        steps = b.cast(x.stored, np.int32)
        total = b.node(node.op, [b.sub(steps, x.zero) if x.zero else steps, factors], **node.attrs)
        self.products[node] = total, b.mul(x.scale, _scales(b, weights))
        return _rescaled(b, *self.products[node])

    def _with_bias(self, b: Builder, node: Tensor) -> Tensor | None:
        """A bias that has the sums' own scales joins them, unless that could overflow."""
        parts = split_constant(node)
        if not parts or parts[0] not in self.products or not isinstance(bias := parts[1].constant, Dequantized):
            return None
        total, scales = self.products[parts[0]]
        if bias.axis not in (None, node.rank - 1):
            return None
        own, theirs = (each.constant.array() for each in (_scales(b, bias), scales) if each.constant)
        largest = np.abs(bias.steps.array(), dtype=np.int64).max() + _depth(parts[0]) * LARGEST_PRODUCT
        if largest >= _INT32 or not np.allclose(own, theirs, rtol=2.0**-22, atol=0):
            return None
        return _rescaled(b, b.add(total, b.cast(b.constant(bias.steps), np.int32)), scales)


def cannot_overflow(product: Tensor) -> bool:
    """Whether its sums fit in 32 bits, if its operands are bytes."""
    return _depth(product) * LARGEST_PRODUCT < _INT32


def _depth(product: Tensor) -> int:
    weights = product.inputs[1]
    return math.prod(weights.shape[:-1]) if product.op == "conv" else weights.shape[-2]


def _scales(b: Builder, constant: Dequantized) -> Tensor:
    return b.reshape(b.constant(constant.scales), (-1,))


def _rescaled(b: Builder, total: Tensor, scales: Tensor) -> Tensor:
    return b.mul(b.cast(total, np.float32), scales)
