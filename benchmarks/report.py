"""What a benchmark prints: Markdown on standard output, and its advance and failures on standard error."""

from __future__ import annotations

import os
import platform
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

from clinfer.opencl import Device

__all__ = ["Failures", "Ratio", "Row", "note", "note_row", "print_setting", "print_table", "ratio"]


class Ratio(float):
    """A cell that counts towards its column's geometric mean."""


Row = Mapping[str, str | int | float | None]


def ratio(numerator: float | None, denominator: float | None) -> Ratio | None:
    return Ratio(numerator / denominator) if numerator and denominator else None


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def note_row(row: Row) -> None:
    """So that a run that is cut short still leaves its figures."""
    note(", ".join(f"{name}: {_cell(value)}" for name, value in row.items() if value is not None))


class Failures(list[str]):
    """Lets a benchmark go on past a failure, and still end by failing."""

    @contextmanager
    def recorded(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.append(f"{subject}: {type(error).__name__}: {' '.join(str(error).split())[:400]}")
            note(f"{subject} failed:\n{traceback.format_exc(limit=-3)}")

    def rows(self, models: Iterable[str], measure: Callable[[str], Row]) -> list[Row]:
        """A model that fails has an empty row."""
        rows: list[Row] = []
        for name in models:
            rows.append({"model": name})
            with self.recorded(name):
                rows[-1] = measure(name)
                note_row(rows[-1])
        return rows

    def exit(self) -> None:
        if self:
            print("Failed:\n", *(f"- {failure}" for failure in self), sep="\n")
        sys.exit(1 if self else 0)


def print_setting(device: Device, packages: Iterable[str], **settings: object) -> None:
    """Names the hardware, the driver, and the versions of the packages."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("clinfer", *packages) if _installed(name))
    print(f"- device: {device}, {device.compute_units} compute units")
    print(f"- host: {_processor()}, {os.cpu_count()} logical cores, {platform.system()}")
    print(f"- software: Python {platform.python_version()}, {versions}")
    for name, value in settings.items():
        if value is not None:
            print(f"- {name.replace('_', ' ')}: {value}")
    print(flush=True)


def print_table(title: str, rows: Sequence[Row]) -> None:
    """Leaves out empty columns. A mean that lacks some of the rows says so."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if any(row.get(name) is not None for row in rows)]
    if not columns:
        return
    lines = [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]
    means = [_mean([row.get(name) for row in rows]) for name in columns[1:]]
    if len(rows) > 1 and any(means):
        lines.append(["geometric mean", *means])
    widths = [max(3, *(len(line[column]) for line in lines)) for column in range(len(columns))]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    print(f"{title}\n")
    for first, *rest in lines:
        cells = [first.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))]
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def _cell(value: str | int | float | None) -> str:
    if isinstance(value, Ratio):
        return f"{value:.2f}×"
    if isinstance(value, float):
        return f"{value:.3g}" if value < 100 else f"{value:.0f}"
    return "–" if value is None else str(value)


def _mean(column: Sequence[object]) -> str:
    ratios = [value for value in column if isinstance(value, Ratio)]
    if not ratios:
        return ""
    return f"**{geometric_mean(ratios):.2f}×**" + (f" (of {len(ratios)})" if len(ratios) < len(column) else "")


def _installed(package: str) -> bool:
    return any(metadata.distributions(name=package))


def _processor() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
