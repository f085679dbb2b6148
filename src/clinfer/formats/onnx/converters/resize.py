"""Resize and Upsample, one axis at a time. The tables of places and weights are constants where the shape is fixed."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, StageBuilder
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Tensor, compose
from clinfer.graph.builder import normal_axis
from clinfer.graph.dims import exact_quotient, is_symbolic
from clinfer.graph.limits import MAX_TABLE, within
from clinfer.graph.operators.base import require

_MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"}
_TIE = 1e-6
"""How close to a half counts as one, as in ONNX Runtime."""
_ROUNDS_UP_ABOVE = {"round_prefer_floor": 0.5 + _TIE, "round_prefer_ceil": 0.5 - _TIE, "floor": 1.0, "ceil": 0.0}
_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_TRANSFORMS = (*_CENTRED, "tf_half_pixel_for_nn", "align_corners", "asymmetric", "tf_crop_and_resize")
_CHECKED_EXTENTS = 2**16


@dataclass(frozen=True)
class _ResizedAxis:
    """One axis of a Resize. Its scale is None if that is new / old, and changes with the shape."""

    index: int
    old: int
    new: int
    scale: float | None
    start: float
    end: float


def _scale(b: StageBuilder, axis: _ResizedAxis) -> Tensor:
    if axis.scale is None:
        return b.div(b.scalar(axis.new, np.float32), b.scalar(axis.old, np.float32))
    return b.constant(axis.scale, np.float32)


def _sources(b: StageBuilder, transform: str, axis: _ResizedAxis) -> Tensor:
    """Where each output element lies in the input. In single precision, so that ties fall as in other runtimes."""
    steps, scale = b.cast(b.arange(axis.new), np.float32), _scale(b, axis)
    old_last, new_last = (b.scalar(extent - 1, np.float32) for extent in (axis.old, axis.new))
    is_alone, gaps = b.apply("equal", new_last, 0), b.apply("max", new_last, 1)
    if transform == "tf_crop_and_resize":
        first = b.mul(old_last, b.where(is_alone, b.constant((axis.start + axis.end) / 2, np.float32), axis.start))
        return b.add(first, b.div(b.mul(b.mul(steps, axis.end - axis.start), old_last), gaps))
    if transform == "align_corners":
        return b.div(b.mul(steps, old_last), gaps)
    if transform == "asymmetric":
        return b.div(steps, scale)
    if transform == "half_pixel_symmetric":
        return b.add(b.div(b.sub(steps, b.mul(new_last, 0.5)), scale), b.mul(old_last, 0.5))
    centres = b.div(b.add(steps, 0.5), scale)
    if transform == "tf_half_pixel_for_nn":
        return b.where(b.apply("equal", scale, 1), steps, centres)
    return b.where(is_alone, 0, b.sub(centres, 0.5)) if transform == "pytorch_half_pixel" else b.sub(centres, 0.5)


def _inside(b: StageBuilder, places: Tensor, axis: _ResizedAxis) -> Tensor:
    return b.clip(b.cast(b.clip(places, -1, 2**30), np.int32), 0, b.scalar(axis.old - 1, np.int32))


def _nearest(b: StageBuilder, node: Node, x: Tensor, transform: str, axis: _ResizedAxis) -> Tensor:
    usual = "round_prefer_floor" if node.version >= 11 else "ceil" if (axis.scale or 1) < 1 else "floor"
    rounding = node.choice("nearest_mode", usual, tuple(_ROUNDS_UP_ABOVE))
    if transform in _CENTRED:
        repeats = rounding.startswith("round")
    else:
        repeats = rounding == "floor" and transform in ("asymmetric", "tf_half_pixel_for_nn")
    if repeats and axis.scale is not None and axis.scale.is_integer() and axis.new == axis.old * int(axis.scale):
        return compose.repeat(b, x, int(axis.scale), axis.index)
    sources = _sources(b, transform, axis)
    below = b.apply("floor", sources)
    goes_up = b.apply("less", _ROUNDS_UP_ABOVE[rounding], b.sub(sources, below))
    return b.gather(x, _inside(b, b.add(below, b.cast(goes_up, np.float32)), axis), axis.index)


def _reach(node: Node, radius: int, axis: _ResizedAxis) -> int:
    """The taps on each side of a place. For a changing scale it is a power of two, which many shapes share."""
    if not node.get("antialias"):
        return radius
    if axis.scale is not None:
        return math.ceil(radius * max(1 / axis.scale, 1))
    reach = 2 * radius
    while reach * axis.new < radius * axis.old:
        reach *= 2
    return reach


def _interpolated(b: StageBuilder, node: Node, x: Tensor, mode: str, transform: str, axis: _ResizedAxis) -> Tensor:
    reach = _reach(node, 2 if mode == "cubic" else 1, axis)
    within(2 * reach * axis.new, MAX_TABLE, "the taps of its filter")
    sources = b.along(_sources(b, transform, axis), 0, 2)
    dtype = np.promote_types(x.dtype, np.float32) if sources.constant is None else np.dtype(np.float64)
    sources = b.cast(sources, dtype)
    places = b.add(b.apply("floor", sources), b.cast(b.sub(b.arange(2 * reach, 1, 2), reach - 1), dtype))
    distance = b.apply("abs", b.sub(places, sources))
    if node.get("antialias"):
        distance = b.mul(distance, b.apply("min", b.cast(_scale(b, axis), dtype), 1))
    if mode == "cubic":
        a = node.get("cubic_coeff_a", -0.75)
        near = b.add(b.mul(b.sub(b.mul(distance, a + 2), a + 3), b.mul(distance, distance)), 1)
        far = b.mul(b.sub(b.mul(b.add(b.mul(b.sub(distance, 5), distance), 8), distance), 4), a)
        weights = b.where(b.apply("less_equal", distance, 1), near, b.where(b.apply("less", distance, 2), far, 0))
    else:
        weights = b.apply("max", b.sub(1, distance), 0)
    indices = _inside(b, places, axis)
    if node.get("exclude_outside"):
        weights = b.where(b.apply("equal", b.cast(indices, dtype), places), weights, 0)
    if node.get("exclude_outside") or node.get("antialias"):  # Otherwise they add up to 1 already.
        totals = b.reduce(weights, "sum", [1])
        weights = b.div(weights, b.where(b.apply("equal", totals, 0), 1, totals))
    return b.resample(x, indices, weights, axis.index)


def _resized(b: StageBuilder, node: Node, x: Tensor, axes: list[_ResizedAxis]) -> Tensor:
    mode = node.choice("mode", "nearest", _MODES)
    usual = "asymmetric" if node.version < 11 else "half_pixel"
    transform = node.choice("coordinate_transformation_mode", usual, _TRANSFORMS)
    y = x if mode == "nearest" or x.dtype.kind == "f" else b.wide(x)
    outside = []
    for axis in axes:
        require(
            axis.new >= 0 and (axis.old or not axis.new), "it cannot resize an axis of {} to {}", axis.old, axis.new
        )
        within(axis.new, MAX_TABLE, "its new extent")
        if axis.scale == 1 and (transform != "tf_crop_and_resize" or (axis.start, axis.end) == (0, 1)):
            continue
        if not axis.new:
            y = b.slice_axis(y, axis.index, 0, 0)
        elif mode == "nearest":
            y = _nearest(b, node, y, transform, axis)
        else:
            y = _interpolated(b, node, y, mode, transform, axis)
        if transform == "tf_crop_and_resize":
            sources, last = _sources(b, transform, axis), b.scalar(axis.old - 1, np.float32)
            beyond = b.apply("or", b.apply("less", sources, 0), b.apply("less", last, sources))
            outside.append(b.along(beyond, axis.index, x.rank))
    for mask in outside:
        y = b.where(mask, node.get("extrapolation_value", 0.0), y)
    if y.dtype != x.dtype:
        y = b.clip(b.apply("round", y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return b.cast(y, x.dtype)


@functools.lru_cache(maxsize=64)
def _as_fraction(scale: float) -> tuple[Fraction, int]:
    """A simple fraction, and the extent up to which it rounds down as a product in single precision does."""
    fraction = Fraction(scale).limit_denominator(1024)
    if fraction == scale or fraction.numerator > 2**24:
        return fraction, 2**24 // fraction.numerator
    extents = np.arange(_CHECKED_EXTENTS + 1)
    exact = extents * fraction.numerator // fraction.denominator
    wrong = np.flatnonzero(np.floor(extents.astype(np.float32) * np.float32(scale)) != exact)
    return fraction, int(wrong[0]) - 1 if wrong.size else _CHECKED_EXTENTS


def _scaled_extent(old: int, scale: float) -> int:
    if scale == 1:
        return old
    if is_symbolic(old):
        fraction, most = _as_fraction(scale)
        if old <= most:
            return old * fraction.numerator // fraction.denominator
    product = np.float32(int(old)) * np.float32(scale)
    require(np.isfinite(product), "its scale {} is too large", scale)
    return int(product)


def _scale_between(old: int, new: int, is_batch: bool) -> float | None:
    if not old or (is_batch and old == new):
        return 1.0
    if is_symbolic((old, new)):
        up, down = exact_quotient(new, old), exact_quotient(old, new) if new else None
        if up is not None and not is_symbolic(up):
            return float(up)
        return None if down is None or is_symbolic(down) else float(np.float32(1 / down))
    return float(np.float32(new / old))


def _resize(
    b: StageBuilder,
    node: Node,
    x: Tensor,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
) -> Tensor:
    if node.version < 11:
        region, scales = None, region or b.constant(node["scales"], np.float32)
    chosen = [normal_axis(axis, x.rank) for axis in node.get("axes") or range(x.rank)]
    old = [x.shape[axis] for axis in chosen]
    factors: Sequence[float | None]
    if sizes is not None and sizes.size:
        require(sizes.size == len(chosen), "it has {} sizes for {} axes", sizes.size, len(chosen))
        new = b.ints(sizes)
        choose = node.choice(
            "keep_aspect_ratio_policy", "stretch", {"stretch": None, "not_larger": min, "not_smaller": max}
        )
        if choose is None:
            factors = list(map(_scale_between, old, new, (axis == 0 and x.rank > 2 for axis in chosen)))
        else:
            factor = np.float32(choose(after / before if before else 1 for before, after in zip(old, new, strict=True)))
            factors, new = [float(factor)] * len(old), [math.floor(factor * int(extent) + 0.5) for extent in old]
    else:
        require(scales is not None and scales.size == len(chosen), "it needs a scale or a size for each axis")
        given = b.value(scales or x).astype(np.float32).ravel()
        require((np.isfinite(given) & (given > 0)).all(), "its scales {} are not all positive and finite", given)
        factors, new = given.tolist(), list(map(_scaled_extent, old, given.tolist()))
    bounds = [[0.0] * len(chosen), [1.0] * len(chosen)]
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize" and region is not None and region.size:
        bounds = b.value(region).reshape(2, -1).tolist()
    columns = zip(chosen, old, new, factors, *bounds, strict=True)
    return _resized(b, node, x, [_ResizedAxis(*column) for column in columns])


CONVERTERS: dict[str, Converter] = {"Resize": _resize, "Upsample": _resize}
