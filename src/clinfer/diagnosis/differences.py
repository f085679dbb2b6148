"""How far one result is from another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.graph import Array


@dataclass(frozen=True)
class Difference:
    """How far an array is from the expected one.

    `error` is the largest difference over the largest expected value. For exact types, the share that differ.
    """

    error: float
    largest: float = 0.0
    note: str = ""


def difference(got: Array, wanted: Array) -> Difference:
    if got.shape != wanted.shape:
        return Difference(np.inf, note=f"shape {list(got.shape)}, not {list(wanted.shape)}")
    if not got.size:
        return Difference(0.0)
    if not _is_measured(got) or not _is_measured(wanted):
        count = int((got != wanted).sum())
        return Difference(count / got.size, note=f"{count:,} of {got.size:,} differ" if count else "")
    wide = np.result_type(got, wanted, np.float32)
    got, wanted = got.astype(wide, copy=False), wanted.astype(wide, copy=False)
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not finite.all():
        if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
            return Difference(np.inf, note=f"{_not_finite(got)}, against {_not_finite(wanted)}")
        got, wanted = got[finite], wanted[finite]
    with np.errstate(over="ignore"):
        largest, scale = float(np.abs(got - wanted).max(initial=0)), float(np.abs(wanted).max(initial=0))
    return Difference(largest / (scale or 1.0), largest)


def _is_measured(array: Array) -> bool:
    """Bytes are quantized values or pixels. Wider integers are indices and counts, for which near is not right."""
    return array.dtype.kind in "fc" or (array.dtype.kind in "iu" and array.dtype.itemsize == 1)


def _not_finite(array: Array) -> str:
    counts = {"NaN": np.isnan(array).sum(), "infinite": np.isinf(array).sum()}
    return " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "none"


def flattened(outputs: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Array]]:
    """Under the names that `clinfer run` saves them by. ONNX also has sequences, maps and optionals."""
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            yield from flattened(value if isinstance(value, dict) else dict(enumerate(value)), f"{prefix}{name}/")
        elif value is not None:
            yield f"{prefix}{name}", np.asarray(value)
