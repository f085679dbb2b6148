"""Fills a CPU's vectors where a convolution has few filters, as one that ends in a mask or a picture does.

Several neighbouring pixels become the filters of one, under a wider window. Zeros in the weights keep them apart.
"""

from collections.abc import Mapping

from clinfer.compiler.passes.rewrite import rewrite
from clinfer.graph import Builder, Graph, Tensor
from clinfer.graph.dims import typical

FEWEST_GROUPS = 8
"""Of pixels in a line. A register tile takes about so many."""


def group_pixels(graph: Graph, lanes: int) -> Graph:
    def replace(b: Builder, node: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor | None:
        if node.op != "conv" or node.dtype != "float32" or node.inputs[1].constant is None:
            return None
        x, weights = (new[each] for each in node.inputs)
        (*lines, width, filters), (*strides, stride) = node.shape, node.attrs["strides"]
        if (node.attrs["groups"], stride, node.attrs["dilations"][-1]) != (1, 1, 1) or weights.shape[-3] < 3:
            return None
        most = min(lanes // max(filters, 1), typical(width) // FEWEST_GROUPS)
        if most < 2:
            return None
        pixels = 1 << most.bit_length() - 1
        groups, untouched = (width + pixels - 1) // pixels, [(0, 0)] * (weights.rank - 3)
        shifted = [b.pad(weights, [*untouched, (at, pixels - 1 - at), (0, 0), (0, 0)]) for at in range(pixels)]
        *pads, (before, after) = node.attrs["pads"]
        pads.append((before, after + pixels - 1))
        wide = b.conv(x, b.concat(shifted, weights.rank - 1), (*strides, pixels), node.attrs["dilations"], pads)
        y = b.reshape(wide, (*lines, groups * pixels, filters))
        return b.slice(y, [*[slice(None)] * len(lines), slice(width)])

    return rewrite(graph, replace)
