"""Checks what a caller feeds a model against what the model declares."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.errors import Error, InputError, ModelError, UnsupportedError
from clinfer.formats.model import Model, TensorInfo, Values
from clinfer.opencl import DeviceArray


def checked_feeds(model: Model, feeds: Mapping[str, Any]) -> Values:
    if not isinstance(feeds, Mapping):
        raise InputError(f"inputs are a dict of name to array, not {type(feeds).__name__}; {_expected(model)}")
    values = {}
    for info in (*model.inputs, *model.optional_inputs):
        if info.name in feeds:
            values[info.name] = _checked(info, feeds[info.name])
    missing = [info.name for info in model.inputs if info.name not in values]
    if missing or len(values) < len(feeds):
        problems = [f"there is no input {name!r}" for name in feeds if name not in values]
        problems += [f"the input {name!r} is missing" for name in missing]
        raise InputError(f"{', '.join(problems)}; {_expected(model)}")
    return values


def blamed(error: ModelError, model: Model, feeds: Mapping[str, Any]) -> Error:
    """Where the caller chose the shapes, a layer that cannot take them is most likely the caller's to mend."""
    free = [info for info in model.inputs if any(isinstance(extent, str) for extent in info.shape or ())]
    if not free or isinstance(error, UnsupportedError):
        return error
    shapes = ", ".join(f"{info.name!r} {list(np.shape(feeds[info.name]))}" for info in free)
    return InputError(f"the model cannot run with the shapes {shapes}: {error}")


def _expected(model: Model) -> str:
    return "the model takes " + (
        ", ".join(f"{info.name!r} {_spelt(info.dtype, info.shape)}" for info in model.inputs) or "nothing"
    )


def _spelt(dtype: object, shape: tuple[int | str, ...] | None) -> str:
    return f"{dtype}[{'any shape' if shape is None else ', '.join(map(str, shape))}]"


def _checked(info: TensorInfo, given: Any) -> Any:
    if info.dtype.hasobject and not isinstance(given, np.ndarray):
        return given  # A sequence or an optional.
    value = given if isinstance(given, DeviceArray) else _as_array(info, given)
    declared = value.shape if info.shape is None else info.shape
    fits = value.shape == declared or (
        len(value.shape) == len(declared)
        and all(isinstance(want, str) or want == got for want, got in zip(declared, value.shape, strict=True))
    )
    if not fits or (value.dtype != info.dtype and not info.dtype.hasobject):
        wanted, got = _spelt(info.dtype, info.shape), _spelt(value.dtype, value.shape)
        raise InputError(f"the input {info.name!r} must be {wanted}, not {got}")
    return value


def _as_array(info: TensorInfo, given: Any) -> Any:
    """Converts only where nothing that the caller meant is lost: lists, doubles, and whole numbers that fit."""
    try:
        array = np.asarray(given)
    except (ValueError, TypeError) as error:
        raise InputError(f"the input {info.name!r} is no array: {error}") from error
    if array.dtype == info.dtype:
        return array
    kind, wanted = array.dtype.kind, info.dtype.kind
    if wanted == "f" and (kind == "f" or (kind in "iu" and not hasattr(given, "dtype"))):
        return array.astype(info.dtype)
    if wanted in "iu" and (kind in "iu" or not array.size) and np.array_equal(array.astype(info.dtype), array):
        return array.astype(info.dtype)
    return array
