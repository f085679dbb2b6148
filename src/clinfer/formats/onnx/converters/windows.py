"""The window that a convolution or a pool slides over its input, from the node's attributes."""

from collections.abc import Sequence
from typing import NamedTuple

from clinfer.formats.onnx.nodes import Node
from clinfer.graph.operators.base import require
from clinfer.graph.windows import Pads, same_pads

_AUTO_PADS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


class WindowAttributes(NamedTuple):
    """A convolution's or pool's window, with a number or pair for each spatial axis."""

    size: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Pads

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations, strict=True)]

    def positions(self, extents: Sequence[int]) -> list[int]:
        axes = zip(extents, self.pads, self.spans, self.strides, strict=True)
        return [(extent + sum(pair) - span) // stride + 1 for extent, pair, span, stride in axes]


def window_of(node: Node, extents: Sequence[int], size: Sequence[int]) -> WindowAttributes:
    rank = len(extents)
    strides, dilations = node.get("strides") or [1] * rank, node.get("dilations") or [1] * rank
    flat = node.get("pads") or [0] * 2 * rank
    fits = rank > 0 and len(size) == len(strides) == len(dilations) == rank and len(flat) == 2 * rank
    require(fits, "its window {}, strides, dilations or pads do not fit an image of {}", size, extents)
    require(min(*size, *strides, *dilations) > 0, "its window, strides and dilations must be positive")
    auto = node.choice("auto_pad", "NOTSET", _AUTO_PADS)
    pads: Pads = [(0, 0)] * rank if auto == "VALID" else list(zip(flat[:rank], flat[rank:], strict=True))
    if auto.startswith("SAME"):
        pads = [(a, z) if auto == "SAME_UPPER" else (z, a) for a, z in same_pads(extents, size, strides, dilations)]
    return WindowAttributes(size, strides, dilations, pads)
