"""TFLite's operators in the graph's vocabulary, by name."""

from clinfer.formats.tflite.converters import elementwise, indexing, linear, movement, pooling, reduction, resize
from clinfer.formats.tflite.node import Converter

CONVERTERS: dict[str, Converter] = {
    name: converter
    for family in (elementwise, indexing, linear, movement, pooling, reduction, resize)
    for name, converter in family.CONVERTERS.items()
}
