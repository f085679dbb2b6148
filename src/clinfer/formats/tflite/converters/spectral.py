"""Fourier transforms, as audio models use them. A complex tensor has a last axis of 2: real, then imaginary."""

import functools
from dataclasses import replace

import numpy as np

from clinfer.formats.tflite.converters import movement
from clinfer.formats.tflite.node import Converter, Node
from clinfer.formats.tflite.structure import Slot
from clinfer.graph import Array, Builder, Constant, Tensor
from clinfer.graph.operators.base import require

MAX_LENGTH = 8192


def _part(b: Builder, x: Tensor, part: int) -> Tensor:
    return b.gather(x, b.constant(part), -1)


def _complex(b: Builder, *parts: Tensor) -> Tensor:
    return b.concat([b.reshape(part, (*part.shape, 1)) for part in parts], -1)


def _waves(samples: int, frequencies: int, length: int) -> Array:
    turns = np.outer(np.arange(samples), np.arange(frequencies)) % length / length
    return np.asarray(np.exp(-2j * np.pi * turns), np.complex64).view(np.float32)


def _transformed(b: Builder, x: Tensor, length: int, frequencies: int) -> Tensor:
    """The complex spectrum of the last axis, which is cut or filled with zeros to `length`."""
    x = b.slice_axis(x, -1, 0, length)
    sizes = (x.shape[-1], frequencies, length)
    shape, dtype = (x.shape[-1], 2 * frequencies), np.dtype(np.float32)
    waves = Constant(shape, dtype, functools.partial(_waves, *sizes), recipe=("waves", sizes))
    return b.reshape(b.matmul(x, b.constant(waves)), (*x.shape[:-1], frequencies, 2))


def _rfft_2d(node: Node) -> Tensor:
    b, (height, width) = node.b, node.shape(1)
    require(min(height, width) > 0 and max(height, width) <= MAX_LENGTH, "its lengths must be 1 to {}", MAX_LENGTH)
    rows = _transformed(b, node[0], width, width // 2 + 1)
    if height == 1:
        return b.slice_axis(rows, -3, 0, 1)
    of_real, of_imaginary = (_transformed(b, b.move_axis(_part(b, rows, p), -2, -1), height, height) for p in (0, 1))
    real = b.sub(_part(b, of_real, 0), _part(b, of_imaginary, 1))
    imaginary = b.add(_part(b, of_real, 1), _part(b, of_imaginary, 0))
    return b.move_axis(_complex(b, real, imaginary), -2, -3)


def _complex_abs(node: Node) -> Tensor:
    b = node.b
    real, imaginary = (_part(b, node[0], part) for part in (0, 1))
    return b.apply("sqrt", b.add(b.mul(real, real), b.mul(imaginary, imaginary)))


def _part_by_part(converter: Converter) -> Converter:
    """Lets an operator that only moves elements take complex ones."""

    def on_part(node: Node, part: int) -> Tensor:
        def tensor_of(slot: Slot) -> Tensor:
            return _part(node.b, node.tensor_of(slot), part) if slot.is_complex else node.tensor_of(slot)

        result = converter(replace(node, tensor_of=tensor_of))
        assert isinstance(result, Tensor)
        return result

    def convert(node: Node) -> Tensor:
        return _complex(node.b, on_part(node, 0), on_part(node, 1)) if node.output.is_complex else on_part(node, 0)

    return convert


_MOVERS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "STRIDED_SLICE", "SHAPE")

CONVERTERS: dict[str, Converter] = {
    "RFFT2D": _rfft_2d,
    "REAL": lambda node: _part(node.b, node[0], 0),
    "IMAG": lambda node: _part(node.b, node[0], 1),
    "COMPLEX_ABS": _complex_abs,
    **{name: _part_by_part(movement.CONVERTERS[name]) for name in _MOVERS},
}
"""The only operators that take complex tensors."""
