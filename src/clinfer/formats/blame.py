"""Puts a failure under the name of the layer that caused it."""

from collections.abc import Iterable

from clinfer.errors import Error, LimitError, ModelError
from clinfer.graph import Layer


def blamed(layer: Layer, error: Exception, operands: Iterable[object]) -> Error:
    """Converters take a valid file for granted, so Python's own complaints mean an invalid one."""
    if isinstance(error, Error):
        return type(error)(f"{layer}: {error}")
    if isinstance(error, MemoryError):
        return LimitError(f"{layer}: the host has no memory for it")
    given = ", ".join(map(_spelt, operands))
    return ModelError(f"{layer}: its inputs ({given:.400}) and attributes do not fit together: {error!s:.400}")


def _spelt(operand: object) -> str:
    if hasattr(operand, "dtype") and hasattr(operand, "shape"):
        return f"{operand.dtype}{list(operand.shape)}"
    return "none" if operand is None else "a sequence" if isinstance(operand, list) else "no tensor"
