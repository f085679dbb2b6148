"""Operators that make shapes and simple tensors, or rearrange elements in a fixed way."""

import math

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, StageBuilder, device_type
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Constant, Tensor, compose
from clinfer.graph.builder import normal_axis
from clinfer.graph.dims import is_symbolic
from clinfer.graph.limits import MAX_RANK, within
from clinfer.graph.operators.base import require
from clinfer.graph.operators.elementwise import broadcast_shape

_NO_END = (2**31 - 1, 2**63 - 1)
"""ONNX Runtime slices up to these as far as it can, backwards too."""


def _extents(b: StageBuilder, shape: Tensor) -> list[int]:
    within(shape.size, MAX_RANK, "rank")
    return b.ints(shape)


def _reshape(b: StageBuilder, node: Node, x: Tensor, shape: Tensor | None = None) -> Tensor:
    extents = list(node["shape"]) if shape is None else _extents(b, shape)
    if 0 in extents and not node.get("allowzero"):
        extents = [extent or x.shape[axis] for axis, extent in enumerate(extents)]
    elif 0 in extents and -1 in extents and not x.size:  # As in ONNX Runtime, the axes that are not empty decide.
        extents[extents.index(-1)] = math.prod(filter(None, x.shape)) // -math.prod(filter(None, extents))
    return b.reshape(x, extents)


def _flatten(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    axis = node.get("axis", 1)
    require(abs(axis) <= x.rank, "axis {} is out of range for rank {}", axis, x.rank)
    return b.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(b: StageBuilder, node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    listed = b.listed(node, "axes", axes) or [axis for axis, extent in enumerate(x.shape) if extent == 1]
    dropped = {normal_axis(axis, x.rank) for axis in listed}
    require(all(x.shape[axis] == 1 for axis in dropped), "axes {} of shape {} are not all 1", listed, x.shape)
    return b.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


def _unsqueeze(b: StageBuilder, node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    listed = node["axes"] if axes is None else b.ints(axes)
    shape, rank = list(x.shape), x.rank + len(listed)
    within(rank, MAX_RANK, "rank")
    for axis in sorted(normal_axis(axis, rank) for axis in listed):
        shape.insert(axis, 1)
    return b.reshape(x, shape)


def _expand(b: StageBuilder, node: Node, x: Tensor, shape: Tensor) -> Tensor:
    extents = tuple(_extents(b, shape))
    x = b.with_rank(x, len(extents))
    return b.broadcast(x, broadcast_shape(x.shape, (1,) * (x.rank - len(extents)) + extents))


def _slice(
    b: StageBuilder,
    node: Node,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = node["starts"] if starts is None else b.ints(starts)
    lasts = node["ends"] if ends is None else b.ints(ends)
    listed = b.listed(node, "axes", axes) or range(len(firsts))
    strides = b.listed(node, "steps", steps) or [1] * len(firsts)
    cuts = [slice(None)] * x.rank
    for axis, start, end, step in zip(listed, firsts, lasts, strides, strict=True):
        # Unlike Python, ONNX moves a start before the first element onto it when going backwards.
        first = max(start, -x.shape[normal_axis(axis, x.rank)])
        cuts[axis] = slice(first, None if end in _NO_END else end, step)
    return b.slice(x, cuts)


def _split(b: StageBuilder, node: Node, x: Tensor, split: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = normal_axis(node.get("axis", 0), x.rank)
    return tuple(compose.pieces(b, x, axis, b.listed(node, "split", split) or _even(x.shape[axis], len(node.outputs))))


def _even(extent: int, count: int) -> list[int]:
    """The last pieces are the short ones."""
    size = -(-extent // count)
    if extent >= size * (count - 1):
        return [*[size] * (count - 1), extent - size * (count - 1)]
    return [min(size, max(extent - at * size, 0)) for at in range(count)]


def _pad(
    b: StageBuilder,
    node: Node,
    x: Tensor,
    pads: Tensor | None = None,
    value: Tensor | None = None,
    axes: Tensor | None = None,
) -> Tensor:
    amounts = node["pads"] if pads is None else b.ints(pads)
    listed = range(x.rank) if axes is None else b.ints(axes)
    require(len(amounts) == 2 * len(listed), "pads {} do not fit shape {}", amounts, x.shape)
    pairs = [(0, 0)] * x.rank
    for position, axis in enumerate(listed):
        pairs[normal_axis(axis, x.rank)] = amounts[position], amounts[len(listed) + position]
    mode = node.choice("mode", "constant", ("constant", "reflect", "edge", "wrap", "symmetric"))
    return b.pad(x, pairs, value if value is not None and value.size else node.get("value", 0), mode)


def _center_crop_pad(b: StageBuilder, node: Node, x: Tensor, shape: Tensor) -> Tensor:
    pairs = [(0, 0)] * x.rank
    for axis, extent in zip(node.get("axes", range(x.rank)), _extents(b, shape), strict=True):
        change = extent - x.shape[axis]
        before = change // 2 if change >= 0 else -(-change // 2)
        pairs[axis] = before, change - before
    return b.pad(x, pairs)


def _depth_to_space(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    size, (batch, channels, height, width) = node["blocksize"], x.shape
    depth = channels // size**2
    if node.choice("mode", "DCR", ("DCR", "CRD")) == "DCR":
        blocks = b.transpose(b.reshape(x, (batch, size, size, depth, height, width)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = b.transpose(b.reshape(x, (batch, depth, size, size, height, width)), (0, 1, 4, 2, 5, 3))
    return b.reshape(blocks, (batch, depth, height * size, width * size))


def _space_to_depth(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    size, (batch, channels, height, width) = node["blocksize"], x.shape
    order = node.choice("mode", "DCR", {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = b.transpose(b.reshape(x, (batch, channels, height // size, size, width // size, size)), order)
    return b.reshape(blocks, (batch, channels * size**2, height // size, width // size))


def _constant_of_shape(b: StageBuilder, node: Node, shape: Tensor) -> Tensor:
    value = b.constant(node["value"]) if "value" in node.attrs else b.constant(0, np.float32)
    return b.broadcast(b.reshape(value, ()), _extents(b, shape))


def _range(b: StageBuilder, node: Node, *bounds: Tensor) -> Tensor:
    dtype = bounds[0].dtype
    start, limit, delta = (b.number(bound) for bound in bounds)
    if is_symbolic((start, limit, delta)) and compose.are_whole(start, limit, delta):
        return compose.counting(b, start, limit, delta, dtype)
    start, limit, delta = (b.value(bound).item() for bound in bounds)
    is_finite = all(map(math.isfinite, (start, limit, delta)))
    require(delta and is_finite, "it cannot count from {} to {} by {}", start, limit, delta)
    count = max(math.ceil((limit - start) / delta) if dtype.kind == "f" else -((start - limit) // delta), 0)
    recipe = ("range", start, delta, count, dtype)
    return b.constant(Constant((count,), dtype, lambda: (start + np.arange(count) * delta).astype(dtype), (), recipe))


def _diagonals(b: StageBuilder, x: Tensor) -> Tensor:
    """Column minus row, over the last two axes."""
    return b.cast(b.sub(b.arange(x.shape[-1], 1, 2), b.arange(x.shape[-2], 0, 2)), np.int64)


def _eye_like(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    dtype = device_type(node["dtype"]) if "dtype" in node.attrs else x.dtype
    return b.cast(b.apply("equal", _diagonals(b, x), node.get("k", 0)), dtype)


def _triangle(b: StageBuilder, node: Node, x: Tensor, offset: Tensor | None = None) -> Tensor:
    bound, diagonals = 0 if offset is None else b.reshape(offset, ()), _diagonals(b, x)
    kept = b.apply("less_equal", bound, diagonals) if node.get("upper", 1) else b.apply("less_equal", diagonals, bound)
    return b.where(kept, x, 0)


CONVERTERS: dict[str, Converter] = {
    "Identity": lambda b, node, x: x,
    "Shape": lambda b, node, x: b.constant(x.shape[node.get("start") : node.get("end")], np.int64),
    "Size": lambda b, node, x: b.constant(x.size, np.int64),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda b, node, x: b.transpose(x, node.get("perm") or reversed(range(x.rank))),
    "Expand": _expand,
    "Tile": lambda b, node, x, repeats: compose.tile(b, x, _extents(b, repeats)),
    "Concat": lambda b, node, *parts: b.concat(parts, node["axis"]),
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "CenterCropPad": _center_crop_pad,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "EyeLike": _eye_like,
    "Trilu": _triangle,
}
