"""An output in brief: its range and its largest values."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from clinfer.cli import spelling
from clinfer.cli.labels import Labels
from clinfer.cli.quantizing import real
from clinfer.graph import Array, Quantization


@dataclass(frozen=True)
class TopValue:
    """One of an output's largest values, with its place and label."""

    index: tuple[int, ...]
    value: float | str
    """The real number, where the output is quantized. Text for what has no order."""
    stored: int | None = None
    label: str | None = None

    @property
    def text(self) -> str:
        return f"{self.value:.6g}" if isinstance(self.value, float) else str(self.value)


@dataclass(frozen=True)
class Summary:
    """What `clinfer run` tells of one output."""

    dtype: str
    shape: tuple[int, ...]
    top: list[TopValue]
    statistics: dict[str, float] = field(default_factory=dict)
    """Of the finite values."""
    nan: int = 0
    infinite: int = 0

    def lines(self) -> Iterator[str]:
        if 0 in self.shape:
            yield "empty"
        if self.statistics:
            yield ", ".join(f"{name} {value:.6g}" for name, value in self.statistics.items())
        yield from self._not_finite()
        width = max((len(spelling.shape(entry.index)) for entry in self.top), default=0)
        digits = max((len(entry.text) for entry in self.top), default=0)
        for entry in self.top:
            place = f"{spelling.shape(entry.index):{width}}" if self.shape else ""
            stored = "" if entry.stored is None else f"(stored as {entry.stored})"
            yield "  ".join(filter(None, (place, f"{entry.text:{digits}}", entry.label, stored))).rstrip()

    def one_line(self) -> str:
        entries = (f"{entry.label or spelling.shape(entry.index)} {entry.text}" for entry in self.top)
        return "; ".join((*self._not_finite(), *entries)) or f"{self.dtype}{spelling.shape(self.shape)}"

    def _not_finite(self) -> list[str]:
        return [f"{self.nan:,} NaN, {self.infinite:,} infinite"] if self.nan or self.infinite else []


def summarise(array: Array, quantization: Quantization | None, top: int, labels: Labels | None) -> Summary:
    def index_of(position: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(position, array.shape)))

    if array.dtype.kind in "OSUc":
        first = [TopValue(index_of(position), str(array.flat[position])) for position in range(min(top, array.size))]
        return Summary(str(array.dtype), array.shape, first)
    values = real(array, quantization).ravel()
    axis = labels.axis_in(array.shape) if labels else None
    entries = []
    for position in _largest(values, top):
        index = index_of(position)
        label = labels.names[index[axis]] if labels and axis is not None else None
        whole = array[index].item() if array.dtype.kind in "iub" else None
        value = float(values[position]) if quantization or whole is None else whole
        entries.append(TopValue(index, value, whole if quantization else None, label))
    finite = values[np.isfinite(values)]
    statistics = {name: float(getattr(finite, name)()) for name in ("min", "max", "mean", "std") if finite.size > 1}
    nan = int(np.isnan(values).sum())
    return Summary(str(array.dtype), array.shape, entries, statistics, nan, values.size - finite.size - nan)


def _largest(values: Array, count: int) -> list[int]:
    """Ties go to the first, and NaN comes last. Sorting all of a large output would take longer than the model."""
    if not count:
        return []
    bound = np.partition(-values, count - 1)[count - 1] if count < values.size else np.nan
    candidates = np.flatnonzero(~(-values > bound))
    return [int(each) for each in candidates[np.argsort(-values[candidates], kind="stable")[:count]]]
