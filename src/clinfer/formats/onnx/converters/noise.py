"""Random operators on the device. Each element is a hash of its place and of numbers that are drawn for every run."""

import math
import zlib

import numpy as np

from clinfer.formats.onnx.converters.base import Converter, HostOnly, StageBuilder, device_type
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import DType, Shape, Tensor
from clinfer.graph.limits import MAX_TABLE, checked_shape, within
from clinfer.graph.operators.base import require

ENTROPY = "(entropy)"
"""The name of the two uint32 that a run draws."""


def _mixed(b: StageBuilder, x: Tensor) -> Tensor:
    """A bijection in which each bit depends on all others, with MurmurHash3's constants."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x = b.mul(b.apply("xor", x, b.apply("shift_right", x, shift)), factor)
    return b.apply("xor", x, b.apply("shift_right", x, 16))


def _fractions(b: StageBuilder, node: Node, shape: Shape, stream: int) -> Tensor:
    """Uniform in [0, 1), and independent for each node and stream."""
    if not b.is_given(ENTROPY):
        raise HostOnly("it draws random numbers")
    bits = b.cast(b.arange(math.prod(shape)), np.uint32)
    for part in range(2):
        own = zlib.crc32(f"{node.outputs} {stream} {part}".encode())
        key = _mixed(b, b.add(b.slice_axis(b.named_input(ENTROPY), 0, part, part + 1), own))
        bits = _mixed(b, b.add(bits, key))
    return b.reshape(b.mul(b.cast(b.apply("shift_right", bits, 8), np.float32), 2.0**-24), shape)


def _shape_and_type(node: Node, like: Tensor | None) -> tuple[Shape, DType]:
    dtype = device_type(node.get("dtype") or (1 if like is None else like.dtype))
    require(dtype.kind == "f", "it cannot draw {}", dtype)
    if like is not None:
        return like.shape, dtype
    within(math.prod(checked_shape(node["shape"])), MAX_TABLE, "the elements that it makes")
    return tuple(node["shape"]), dtype


def _uniform(b: StageBuilder, node: Node, like: Tensor | None = None) -> Tensor:
    (shape, dtype), low = _shape_and_type(node, like), node.get("low", 0.0)
    return b.cast(b.add(b.mul(_fractions(b, node, shape, 0), node.get("high", 1.0) - low), low), dtype)


def _normal(b: StageBuilder, node: Node, like: Tensor | None = None) -> Tensor:
    """By Box and Muller's transform."""
    shape, dtype = _shape_and_type(node, like)
    radius = b.apply("sqrt", b.apply("abs", b.mul(b.apply("log", b.sub(1, _fractions(b, node, shape, 0))), 2)))
    standard = b.mul(radius, b.apply("cos", b.mul(_fractions(b, node, shape, 1), 2 * math.pi)))
    return b.cast(b.add(b.mul(standard, node.get("scale", 1.0)), node.get("mean", 0.0)), dtype)


DRAWS: dict[str, Converter] = {
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
}
