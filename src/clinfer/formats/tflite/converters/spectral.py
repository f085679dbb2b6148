"""Fourier transforms, as audio models use them. A complex tensor has a last axis of 2: real, then imaginary."""

from dataclasses import replace

from clinfer.errors import UnsupportedError
from clinfer.formats.tflite.converters import movement
from clinfer.formats.tflite.node import Converter, OperatorView
from clinfer.formats.tflite.structure import Slot
from clinfer.graph import Builder, Tensor, compose, fourier
from clinfer.graph.operators.base import require

MAX_LENGTH = 8192


def _part(b: Builder, x: Tensor, part: int) -> Tensor:
    return b.gather(x, b.constant(part), -1)


def _rfft_2d(node: OperatorView) -> Tensor:
    b, (height, width) = node.b, node.shape(1)
    if max(height, width) > MAX_LENGTH:
        raise UnsupportedError(f"transforms longer than {MAX_LENGTH} are not supported")
    require(height, "its height is zero")
    rows = fourier.transform(b, compose.insert_axis(b, node[0], -1), width, onesided=True)
    if height == 1:
        return b.slice_axis(rows, -3, 0, 1)
    return b.move_axis(fourier.transform(b, b.move_axis(rows, -3, -2), height), -2, -3)


def _complex_abs(node: OperatorView) -> Tensor:
    b = node.b
    real, imaginary = (_part(b, node[0], part) for part in (0, 1))
    return b.apply("sqrt", b.add(b.mul(real, real), b.mul(imaginary, imaginary)))


def _cast(node: OperatorView) -> Tensor:
    """A complex number becomes its real part, and a real one gets no imaginary part."""
    b, from_complex = node.b, node.slot(0).is_complex
    if not node.output.is_complex:
        return b.cast(_part(b, node[0], 0) if from_complex else node[0], node.output.dtype)
    if from_complex:
        return node[0]
    real = b.cast(node[0], node.output.dtype)
    return compose.stack(b, [real, b.full(real.shape, 0, real.dtype)], -1)


def _part_by_part(converter: Converter) -> Converter:
    """Lets an operator that only moves elements take complex ones."""

    def on_part(node: OperatorView, part: int) -> Tensor:
        def tensor_of(slot: Slot) -> Tensor:
            return _part(node.b, node.tensor_of(slot), part) if slot.is_complex else node.tensor_of(slot)

        result = converter(replace(node, tensor_of=tensor_of))
        assert isinstance(result, Tensor)
        return result

    def convert(node: OperatorView) -> Tensor:
        if not node.output.is_complex:
            return on_part(node, 0)
        return compose.stack(node.b, [on_part(node, 0), on_part(node, 1)], -1)

    return convert


_MOVERS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "STRIDED_SLICE", "SHAPE")

CONVERTERS: dict[str, Converter] = {
    "RFFT2D": _rfft_2d,
    "CAST": _cast,
    "REAL": lambda node: _part(node.b, node[0], 0),
    "IMAG": lambda node: _part(node.b, node[0], 1),
    "COMPLEX_ABS": _complex_abs,
    **{name: _part_by_part(movement.CONVERTERS[name]) for name in _MOVERS},
}
"""The only operators that take complex tensors."""
