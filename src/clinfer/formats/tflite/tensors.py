"""The file's tensors: their types, quantization and stored numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from clinfer.errors import ModelError
from clinfer.formats.tflite.structure import Slot, checked_shape
from clinfer.graph import Array, Builder, Constant, DType, Quantization, Shape, Tensor
from clinfer.graph.constant import SMALL
from clinfer.graph.operators.base import require

_TYPE_NAMES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}
_TYPE_NAMES |= {19: "int2", 20: "uint4"}  # newer than the schema's package
_PLAIN_TYPES = {"bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))}
_PLAIN_TYPES |= {"float16", "float32", "float64"}
_PACKED_TYPES = {"int4": ("int8", 4), "uint4": ("uint8", 4), "int2": ("int8", 2), "bfloat16": ("float32", 16)}
"""Types that NumPy lacks, which only constants may have: what each is widened to, and its size in bits."""
_BLOCKWISE = 2


def vector(table: Any, field: str) -> tuple[Any, ...]:
    """A vector of numbers, empty if it is absent."""
    found = getattr(table, f"{field}AsNumpy")()
    return tuple(found.tolist()) if isinstance(found, np.ndarray) else ()


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def read_slot(table: Any, name: str, stored: memoryview) -> Slot:
    shape = checked_shape(vector(table, "Shape"))
    signature = vector(table, "ShapeSignature")
    type_name = _TYPE_NAMES.get(table.Type(), f"number {table.Type()}")
    slot = Slot(name, shape, signature if len(signature) == len(shape) else shape, np.dtype(np.float32))
    if type_name in _PLAIN_TYPES:
        slot.dtype = np.dtype(type_name)
        bits = 8 * slot.dtype.itemsize
    elif type_name in _PACKED_TYPES and stored:
        widened, bits = _PACKED_TYPES[type_name]
        slot.dtype = np.dtype(widened)
    elif type_name == "complex64" and not (stored or table.IsVariable() or 0 in shape):
        slot.is_complex = True
        return slot
    else:
        slot.unsupported = f"tensors of type {type_name} are not supported"
        return slot

    parameters = table.Quantization()
    if parameters is not None and parameters.DetailsType():
        slot.unsupported = "this kind of quantization is not supported"
    elif parameters is not None and slot.dtype.kind in "iu":
        slot.quantization = _quantization(parameters, shape)

    if stored:
        slot.constant = _constant(stored, bits, slot, table.Sparsity())
    elif table.IsVariable():
        slot.is_state = True
        rest = np.array(slot.quantization.zero_points[0] if slot.quantization else 0).astype(slot.dtype)
        slot.constant = Constant(shape, slot.dtype, lambda: np.broadcast_to(rest, shape))
    return slot


def without_blocks(slot: Slot, table: Any, slot_at: Callable[[int], Slot]) -> Slot:
    """Weights with a scale for each block of their last axis become floats."""
    parameters = table.Quantization()
    if parameters is None or parameters.DetailsType() != _BLOCKWISE or slot.constant is None:
        return slot
    details = parameters.Details()  # newer than the schema's package, so read by its fields' offsets
    scales_at, zero_points_at, size = (details.GetSlot(offset, 0, Int32Flags) for offset in (4, 6, 8))
    if details.Offset(10):  # blocks over several axes
        return slot
    require(size > 0 and slot.shape[-1] % size == 0, "blocks of {} do not fit shape {}", size, slot.shape)
    b, count = Builder(), math.prod(slot.shape) // size

    def per_block(index: int) -> Tensor:
        constant = slot_at(index).constant
        if constant is None:
            raise ModelError("its blocks' scales and zero points must be constant")
        return b.cast(b.reshape(b.constant(constant), (count, 1)), np.float32)

    steps = b.cast(b.reshape(b.constant(slot.constant), (count, size)), np.float32)
    steps = b.sub(steps, per_block(zero_points_at)) if zero_points_at >= 0 else steps
    real = b.reshape(b.mul(steps, per_block(scales_at)), slot.shape)
    return replace(slot, dtype=real.dtype, constant=real.constant, unsupported=None)


def as_signed(slot: Slot) -> Slot:
    """Early converters declared a hybrid layer's int8 weights as uint8."""
    if slot.dtype != np.uint8 or not (slot.constant and slot.quantization) or any(slot.quantization.zero_points):
        return slot
    signed = np.dtype(np.int8)
    return replace(
        slot, dtype=signed, constant=Constant(slot.shape, signed, lambda x: x.view(signed), (slot.constant,))
    )


def _quantization(table: Any, shape: Shape) -> Quantization | None:
    scales, zero_points = vector(table, "Scale"), vector(table, "ZeroPoint")
    if not scales or scales == (0,):
        return None
    require(all(0 <= scale < math.inf for scale in scales), "its quantization scales are not all positive")
    zero_points = zero_points if len(zero_points) > 1 else (zero_points or (0,)) * len(scales)
    require(len(zero_points) == len(scales), "it has {} scales and {} zero points", len(scales), len(zero_points))
    require(max(map(abs, zero_points)) < 2**31, "its zero points are out of range")
    # Old converters gave a bias the axis of its filter.
    axis = table.QuantizedDimension() if len(scales) > 1 and len(shape) > 1 else 0
    fits = len(scales) == 1 or (0 <= axis < len(shape) and shape[axis] == len(scales))
    require(fits, "its {} scales do not fit axis {} of shape {}", len(scales), axis, shape)
    return Quantization(scales, zero_points, axis)


def _constant(stored: memoryview, bits: int, slot: Slot, sparsity: Any) -> Constant:
    shape, dtype = slot.shape, slot.dtype
    places = None if sparsity is None else _sparse_places(sparsity, shape, 8 * len(stored) // bits)
    count = math.prod(shape) if places is None else len(places)
    require(8 * len(stored) >= count * bits, "its {} bytes are too few for shape {}", len(stored), shape)

    def numbers() -> Array:
        values = _decoded(stored, dtype, bits, count)
        if places is None:
            return values.reshape(shape)
        dense = np.zeros(shape, dtype)
        dense.flat[places] = values
        return dense

    return Constant.of(numbers().copy()) if math.prod(shape) <= SMALL else Constant(shape, dtype, numbers)


def _decoded(stored: memoryview, dtype: DType, bits: int, count: int) -> Array:
    if dtype.kind == "b":
        return np.frombuffer(stored, np.uint8, count).astype(dtype)
    if bits == 8 * dtype.itemsize:
        return np.frombuffer(stored, dtype, count)
    if dtype.kind == "f":  # bfloat16 is the upper half of a float32
        return (np.frombuffer(stored, np.uint16, count).astype(np.uint32) << 16).view(dtype)
    # The first element is in a byte's lowest bits. Moving it to the top and back extends its sign.
    lifted = np.frombuffer(stored, np.uint8)[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return lifted.view(dtype).ravel()[:count] >> (8 - bits)


def _sparse_places(sparsity: Any, shape: Shape, stored_count: int) -> Array:
    """Where each stored value goes in the flattened tensor. Each level of the traversal is dense or compressed."""
    order, blocked_axes = vector(sparsity, "TraversalOrder"), vector(sparsity, "BlockMap")
    fits = sorted(order) == list(range(len(shape) + len(blocked_axes))) and len(order) == sparsity.DimMetadataLength()
    require(fits and len(set(blocked_axes)) == len(blocked_axes), "its sparse layout does not fit shape {}", shape)
    levels = [sparsity.DimMetadata(level) for level in range(len(order))]
    extents, steps = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for inner, axis in enumerate(blocked_axes, len(shape)):
        block = levels[order.index(inner)].DenseSize()
        require(0 <= axis < len(shape) and block > 0 and shape[axis] % block == 0, "its blocks do not fit {}", shape)
        extents.append(block)
        steps.append(steps[axis])
        extents[axis] //= block
        steps[axis] *= block

    places = np.zeros(1, np.int64)
    for depth, (axis, level) in enumerate(zip(order, levels, strict=True)):
        if level.Format() == tflite.DimensionType.DENSE:
            require(len(places) * extents[axis] <= _room(levels[depth:], stored_count), "its sparse data is cut short")
            places = (places[:, None] + np.arange(extents[axis]) * steps[axis]).ravel()
            continue
        segments, indices = _segments(level), _index_vector(level.ArrayIndicesType(), level.ArrayIndices())
        fits = len(segments) == len(places) + 1 and segments[0] == 0 and segments[-1] == len(indices)
        require(fits and (np.diff(segments) >= 0).all(), "its sparse segments are inconsistent")
        require(((indices >= 0) & (indices < extents[axis])).all(), "its sparse indices are out of range")
        places = np.repeat(places, np.diff(segments)) + indices * steps[axis]
    return places


def _room(levels: Sequence[Any], stored_count: int) -> int:
    """The most entries that the file has data for, at the first of these levels."""
    compressed = (level for level in levels if level.Format() != tflite.DimensionType.DENSE)
    return next((len(_segments(level)) for level in compressed), stored_count)


def _segments(level: Any) -> Array:
    return _index_vector(level.ArraySegmentsType(), level.ArraySegments())


def _index_vector(kind: int, union: Any) -> Array:
    table = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}[kind]()
    table.Init(union.Bytes, union.Pos)
    return np.array(vector(table, "Values"), np.int64)
