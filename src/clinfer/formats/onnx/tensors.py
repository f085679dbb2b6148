"""Element types, declared inputs and outputs, and stored tensors."""

import math
import mmap
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from clinfer.errors import ModelError
from clinfer.formats.model import TensorInfo
from clinfer.formats.onnx.wire import Message
from clinfer.graph import Array, Constant, DType, Shape
from clinfer.graph.constant import SMALL
from clinfer.graph.operators.base import require

MAX_RANK = 32
MAX_ELEMENTS = 2**34
OBJECT = np.dtype(object)
_NUMPY_TYPES = {
    **{1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 8: "O"},
    **{9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8", 14: "c8", 15: "c16"},
}
_DIMS, _TYPE, _FLOATS, _INT32S, _STRINGS, _INT64S, NAME, _RAW, _DOUBLES, _UINT64S = 1, 2, 4, 5, 6, 7, 8, 9, 10, 11
_EXTERNAL, _LOCATION = 13, 14


def element_type(code: int) -> DType:
    if code in _NUMPY_TYPES:
        return np.dtype(_NUMPY_TYPES[code])
    from onnx import helper

    require(code in helper.get_all_tensor_dtypes(), "there is no element type {}", code)
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def is_plain(dtype: DType) -> bool:
    """Whether the graph's operators take it. bfloat16, float8 and int4 are add-ons to NumPy, numbered from 256."""
    return dtype.kind in "fiub" and dtype.num < 256


def declared(info: Message) -> TensorInfo:
    """Anything but a tensor has the type `object` and no shape."""
    name, kind = info.text(1), info.message(2)
    tensor = kind.message(1)
    if not tensor.integer(1):
        return TensorInfo(name, None, OBJECT)
    extents = tuple(
        extent.integer(1) if 1 in extent and extent.integer(1) >= 0 else extent.text(2) or f"{name}:{axis}"
        for axis, extent in enumerate(tensor.message(2).messages(1))
    )
    require(len(extents) <= MAX_RANK, "{!r} has rank {}, and the limit is {}", name, len(extents), MAX_RANK)
    return TensorInfo(name, extents if 2 in tensor else None, element_type(tensor.integer(1)))


def external_location(tensor: Message) -> str | None:
    return tensor.pairs(_EXTERNAL).get("location", "") if tensor.integer(_LOCATION) == 1 else None


def stored(shape: Shape, dtype: DType, read: Callable[[], Array]) -> Constant:
    """Small numbers are known by their contents, so that equal computations are shared."""
    if math.prod(shape) <= SMALL and dtype != OBJECT:
        return Constant.of(read().copy())
    return Constant(shape, dtype, read)


def _checked_shape(name: str, extents: list[int]) -> Shape:
    require(len(extents) <= MAX_RANK, "tensor {!r} has rank {}, and the limit is {}", name, len(extents), MAX_RANK)
    sane = min(extents, default=0) >= 0 and math.prod(filter(None, extents)) <= MAX_ELEMENTS
    require(sane, "tensor {!r} declares the shape {}, and the limit is {} elements", name, extents, MAX_ELEMENTS)
    return tuple(extents)


class TensorReader:
    """Makes constants that view the model's file, or the files beside it."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._files: dict[str, memoryview] = {}

    def dense(self, tensor: Message) -> Constant:
        name, code = tensor.text(NAME), tensor.integer(_TYPE)
        shape, dtype = _checked_shape(name, tensor.integers(_DIMS)), element_type(code)
        raw = tensor.chunk(_RAW) if _RAW in tensor else None
        if external_location(tensor) is not None:
            raw = self._external(tensor)
        if code not in _NUMPY_TYPES:
            return _narrow(tensor, shape, dtype, raw)
        if dtype == OBJECT:
            flat = np.array(tensor.texts(_STRINGS), OBJECT)
        elif raw is None and dtype.char not in "fdFD":
            numbers = tensor.integers(_INT32S) + tensor.integers(_INT64S) + tensor.integers(_UINT64S)
            flat = np.array(numbers, np.int64).astype(f"u{dtype.itemsize}").view(dtype)
        else:
            data = tensor.joined(_FLOATS if dtype.char in "fF" else _DOUBLES) if raw is None else raw
            flat = np.frombuffer(data, dtype.newbyteorder("<"), len(data) // dtype.itemsize)
        require(flat.size == math.prod(shape), "tensor {!r} of shape {} holds {} elements", name, shape, flat.size)
        return stored(shape, dtype, lambda: flat.astype(dtype, copy=False).view(dtype).reshape(shape))

    def sparse(self, tensor: Message) -> Constant:
        name = tensor.message(1).text(NAME)
        values, places = self.dense(tensor.message(1)).array(), self.dense(tensor.message(2)).array()
        shape = _checked_shape(name, tensor.integers(3))
        flat = np.ravel_multi_index(tuple(places.T), shape) if places.ndim == 2 else places
        fits = flat.shape == values.shape and flat.dtype.kind == "i" and ((flat >= 0) & (flat < math.prod(shape))).all()
        require(fits, "the indices of sparse tensor {!r} do not fit it", name)

        def filled() -> Array:
            array = np.zeros(shape, values.dtype)
            array.flat[flat] = values
            return array

        return stored(shape, values.dtype, filled)

    def _external(self, tensor: Message) -> memoryview:
        entries = tensor.pairs(_EXTERNAL)
        location = entries.get("location", "")
        if location not in self._files:
            self._files[location] = self._map(location)
        file = self._files[location]
        start = int(entries.get("offset", 0))
        end = start + int(entries["length"]) if "length" in entries else len(file)
        require(0 <= start <= end <= len(file), "{!r} is too short to hold tensor {!r}", location, tensor.text(NAME))
        return file[start:end]

    def _map(self, location: str) -> memoryview:
        if self._folder is None:
            raise ModelError(f"its weights are in the file {location!r}, so it must be opened by its path")
        path, folder = Path(os.path.realpath(self._folder / location)), self._folder.resolve()
        # Hugging Face's cache links each file of REPOSITORY/snapshots/... into REPOSITORY/blobs.
        blobs = [parent.parent / "blobs" for parent in folder.parents if parent.name == "snapshots"]
        named_inside = Path(os.path.normpath(folder / location)).is_relative_to(folder)
        inside = named_inside and (path.is_relative_to(folder) or path.parent in blobs)
        require(inside, "its external data {!r} lies outside the model's folder", location)
        try:
            require(path.is_file(), "its external data file {!r} is missing", location)
            with path.open("rb") as file:
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b"")
        except OSError as error:
            raise ModelError(f"cannot read its external data {location!r}: {error.strerror}") from error


def _narrow(tensor: Message, shape: Shape, dtype: DType, raw: memoryview | None) -> Constant:
    """bfloat16, float8 and the types packed several to a byte, which the onnx package unpacks."""
    import onnx

    def unpacked() -> Array:
        try:
            if raw is None:
                return onnx.numpy_helper.to_array(onnx.TensorProto.FromString(bytes(tensor.data)))
            proto = onnx.TensorProto(dims=shape, data_type=tensor.integer(_TYPE), raw_data=bytes(raw))
            return onnx.numpy_helper.to_array(proto)
        except Exception as error:
            raise ModelError(f"tensor {tensor.text(NAME)!r} is damaged: {error}") from error

    held = len(tensor.data if raw is None else raw)
    require(4 * held >= math.prod(shape), "tensor {!r} is too short for its shape {}", tensor.text(NAME), shape)
    return stored(shape, dtype, unpacked)
