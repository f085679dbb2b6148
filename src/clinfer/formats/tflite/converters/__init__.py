"""TFLite's operators in the graph's vocabulary, by name."""

from clinfer.formats.tflite.converters import (
    elementwise,
    indexing,
    linear,
    movement,
    pooling,
    recurrent,
    reduction,
    resize,
    spectral,
)
from clinfer.formats.tflite.node import Converter

__all__ = ["CONVERTERS", "TAKE_COMPLEX"]

CONVERTERS: dict[str, Converter] = {
    name: converter
    for family in (elementwise, indexing, linear, movement, pooling, recurrent, reduction, resize, spectral)
    for name, converter in family.CONVERTERS.items()
}
TAKE_COMPLEX = frozenset(spectral.CONVERTERS)
