"""The last step of a layer: its fused activation, and for integers the way back to the output's type."""

import math

import numpy as np
from tflite import ActivationFunctionType as Activation

from clinfer.errors import UnsupportedError
from clinfer.formats.tflite.node import OperatorView
from clinfer.formats.tflite.quantization import offset
from clinfer.graph import Builder, Tensor

_BOUNDS = {
    Activation.NONE: (-math.inf, math.inf),
    Activation.RELU: (0, math.inf),
    Activation.RELU_N1_TO_1: (-1, 1),
    Activation.RELU6: (0, 6),
}


def activate(b: Builder, x: Tensor, activation: int) -> Tensor:
    if activation == Activation.TANH:
        return b.apply("tanh", x)
    return clamp(b, x, *_bounds(activation))


def clamp(b: Builder, x: Tensor, low: float, high: float) -> Tensor:
    x = b.apply("max", x, low) if low > -math.inf else x
    return b.apply("min", x, high) if high < math.inf else x


def finish(node: OperatorView, x: Tensor) -> Tensor:
    """From real numbers."""
    return node.stored(activate(node.b, x, node.option("FusedActivationFunction")))


def finish_steps(node: OperatorView, steps: Tensor, bounds: tuple[float, float] | None = None) -> Tensor:
    """From int32 steps of the output's scale, counted from its zero point."""
    scale, zero_point = node.affine(None)
    limits = np.iinfo(node.output.dtype)
    ends = np.array(bounds or _bounds(node.option("FusedActivationFunction")), np.float32) / np.float32(scale)
    low, high = (np.trunc(ends + np.copysign(0.5, ends, dtype=float)) + zero_point).clip(limits.min, limits.max)
    return node.b.cast(node.b.clip(offset(node.b, steps, zero_point), int(low), int(high)), node.output.dtype)


def _bounds(activation: int) -> tuple[float, float]:
    if activation not in _BOUNDS:
        raise UnsupportedError(f"fused activation number {activation} is not supported here")
    return _BOUNDS[activation]
