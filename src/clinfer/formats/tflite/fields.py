"""Fields of the generated schema's tables, as plain values."""

from typing import Any

import numpy as np


def vector(table: Any, field: str) -> tuple[Any, ...]:
    """A vector of numbers, empty if it is absent."""
    found = getattr(table, f"{field}AsNumpy")()
    return tuple(found.tolist()) if isinstance(found, np.ndarray) else ()


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
