"""ONNX operators in the graph's vocabulary, a family a file. Names outside the standard domain are qualified."""

from clinfer.formats.onnx.converters import (
    elementwise,
    indexing,
    norms,
    products,
    reductions,
    sequences,
    shapes,
    windows,
)
from clinfer.formats.onnx.converters.base import Converter

__all__ = ["CONVERTERS", "NEWEST_OPSET", "TAKES_ANY_CONSTANT", "TAKES_SEQUENCE"]

NEWEST_OPSET = 29
"""The converters know every change up to here. An operator redefined later is left to the onnx package."""

CONVERTERS: dict[str, Converter] = {
    **elementwise.CONVERTERS,
    **indexing.CONVERTERS,
    **norms.CONVERTERS,
    **products.CONVERTERS,
    **reductions.CONVERTERS,
    **sequences.CONVERTERS,
    **shapes.CONVERTERS,
    **windows.CONVERTERS,
}

TAKES_SEQUENCE = frozenset([*sequences.CONVERTERS, "Identity"])
TAKES_ANY_CONSTANT = frozenset(
    [
        *("Cast", "CastLike", "DequantizeLinear", "Identity", "Reshape", "Shape", "Size", "Transpose"),
        *("com.microsoft.DequantizeLinear", "com.microsoft.GatherBlockQuantized"),
    ]
)
"""These also take constants of types that no device holds, such as int4 weights."""
