"""Traces a stage of a model, with free dimensions for the extents and the numbers from data that may change."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from clinfer.compiler.entry_points import EntryPoint, Expected, Pattern
from clinfer.compiler.size_classes import (
    OTHER_TYPICAL,
    TYPICAL_FRAME,
    CacheState,
    SizeClass,
    is_batch,
    size_class,
    typical_extents,
)
from clinfer.executable import Signature
from clinfer.executable.signature import LARGEST_DIM
from clinfer.formats.model import Part, Placeholder, Stage, names_cache
from clinfer.graph import Array, Shape, Tensor
from clinfer.graph.dims import Dim, substituted, symbol, symbols_in
from clinfer.graph.guards import Guards
from clinfer.graph.shape_arithmetic import MOST_ELEMENTS

MOST_TRACES = 6
"""Each builds in the equalities that the one before found. Two or three are usual."""


class Tracer:
    """One stage at one set of values. Unless `symbolic`, every extent is fixed at its present value."""

    def __init__(
        self,
        entry: EntryPoint,
        values: Mapping[str, Any],
        ranges: Mapping[str, tuple[int, int]],
        symbolic: bool,
        wide: bool = False,
    ) -> None:
        self.guards = Guards()
        self.entry, self._ranges, self.symbolic = entry, ranges, symbolic
        self._wide = wide
        self._values = {name: values[name] for name in entry.needs if name in values}
        self._names: dict[Dim, str] = {}
        self._named: dict[str, Dim] = {}
        self._batches: set[Dim] = set()
        self._shapes: dict[str, Shape] = {}
        self._numbers: dict[str, tuple[Any, ...]] = {}
        self._contents: dict[str, bytes] = {}
        self._placeholders: dict[str, Placeholder] = {}
        frames = (name for name, pattern in entry.patterns.items() if pattern.is_frame)
        self._frames = {(name, axis): extent for name in frames for axis, extent in TYPICAL_FRAME.items()}
        self._leading: dict[tuple[str, int], int] = dict(self._frames)

    @property
    def has_dims(self) -> bool:
        return bool(self._names)

    def trace(self) -> Stage | None:
        """None if the equalities among the dimensions find no end. The guards must be active."""
        self._read_shapes()
        for _ in range(MOST_TRACES):
            self._placeholders = {name: self._placeholder(name) for name in self._shapes}
            stage = self.entry.part.trace(self._values | self._placeholders)
            if not self.guards.solve():
                self.guards.settled = True
                return stage
        return None

    def signature(self) -> Signature:
        self.guards.solve()
        pins = {self._names[dim]: self.guards.pins[dim.text] for dim in self._names if dim.text in self.guards.pins}
        return Signature(self._shapes, self._numbers, self._contents, self.guards.recorded(), self._names, pins)

    def forget_values(self) -> None:
        """The caller's arrays must not live as long as the executable."""
        self._values = {}

    def _expected(self, name: str) -> Expected:
        shape = self._values[name].shape
        pattern = self.entry.patterns.get(name, Pattern(()))
        if pattern.shape is None or not self.symbolic:
            return tuple(shape)
        return pattern.shape if len(pattern.shape) == len(shape) else (None,) * len(shape)

    def _read_shapes(self) -> None:
        arrays = [name for name, value in self._values.items() if hasattr(value, "dtype")]
        leader = self._choose_class(arrays) if self.entry.is_first else None
        for name in arrays:
            pairs = enumerate(zip(self._expected(name), self._values[name].shape, strict=True))
            self._shapes[name] = tuple(self._size(name, axis, wanted, extent) for axis, (wanted, extent) in pairs)
        if leader is not None:
            self._class_of(*self._split(leader, self._shapes[leader]))

    def _class_of(self, batch: list[int], others: list[int]) -> SizeClass:
        return size_class(batch, others, self.entry.typical_length, self._cache_state(), self._wide)

    def _cache_state(self) -> CacheState:
        """An extent of 0 is never free, so the signature holds all that this depends on."""
        shapes = [each.shape for name, each in self._values.items() if names_cache(name) and hasattr(each, "dtype")]
        filled = [0 not in shape for shape in shapes if len(shape) > 1]
        return None if not filled else "filled" if any(filled) else "empty"

    def _split(self, name: str, shape: Shape) -> tuple[list[int], list[int]]:
        """The free extents that count the batch, and the others."""
        free = self._free_axes(name)
        return [shape[axis] for axis in free if free[axis]], [shape[axis] for axis in free if not free[axis]]

    def _free_axes(self, name: str) -> dict[int, bool]:
        """Each with whether it counts the batch."""
        shape = self._values[name].shape
        pairs = enumerate(zip(self._expected(name), shape, strict=True))
        free = ((axis, wanted) for axis, (wanted, n) in pairs if n and wanted != n and (name, axis) not in self._frames)
        return {axis: is_batch(str(wanted), axis, len(shape)) for axis, wanted in free}

    def _choose_class(self, arrays: Iterable[str]) -> str | None:
        """Notes the typical extents of the first input that has free ones, and gives its name."""
        leader = next((name for name in arrays if self._free_axes(name)), None)
        if leader is not None:
            batch, others = self._split(leader, self._values[leader].shape)
            chosen = self._class_of(batch, others)
            of_batch, of_others = typical_extents(chosen, len(batch), len(others))
            for axis, counts_batch in self._free_axes(leader).items():
                self._leading[leader, axis] = 0 if chosen.most == 1 else of_batch if counts_batch else of_others
        return leader

    def _size(self, name: str, at: int, wanted: Any, given: Any, is_extent: bool = True) -> Any:
        """A number that is fixed, or the free dimension that stands for it."""
        known = self._named.get(wanted, wanted) if isinstance(wanted, str) else wanted
        if isinstance(known, Dim) and self.guards.values[known.text] == given:
            return known
        if not isinstance(known, Dim) and known == given:
            return given
        if not 1 <= given <= LARGEST_DIM or given % 1:
            return given
        label = wanted if isinstance(wanted, str) else f"{name}:{at}" if is_extent else f"{name}[{at}]"
        rank = len(self._values[name].shape)
        counts_batch = is_extent and (is_batch(label, at, rank) if self.entry.is_first else "batch" in label)
        typical = self._leading.get((name, at), 1 if counts_batch else OTHER_TYPICAL) if is_extent else OTHER_TYPICAL
        if not typical:  # The class of one: nothing is left to vary.
            self._named.setdefault(label, given)
            return given
        low, high = self._ranges.get(label, (1, LARGEST_DIM))
        dim = symbol(len(self._names), min(max(typical, low), high) or 1)
        self._names[dim], self.guards.values[dim.text] = label, int(given)
        self._named.setdefault(label, dim)
        self._batches.update([dim] * counts_batch)
        if isinstance(known, int | Dim):
            self.guards.is_zero(dim - known)
        return dim

    def _current(self, sizes: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(substituted(n, self.guards.replacements) if isinstance(n, Dim) else n for n in sizes)

    def _placeholder(self, name: str) -> Placeholder:
        holds_dims = self.symbolic and self.entry.patterns.get(name, Pattern(())).elements is not None
        shape = self._current(self._shapes[name])
        numbers, contents = functools.partial(self._read_numbers, name), functools.partial(self._read_contents, name)
        return Placeholder(shape, self._values[name].dtype, numbers, contents, holds_dims)

    def _read_numbers(self, name: str) -> list[Any]:
        array = np.asarray(self._values[name])
        if not self.symbolic or array.size > MOST_ELEMENTS or array.dtype.kind not in "iuf" or np.isnan(array).any():
            return list(self._read_contents(name).ravel().tolist())
        self._pin_shape(name)
        if name not in self._numbers:
            wanted = self.entry.patterns.get(name, Pattern(())).elements or ()
            pairs = enumerate(zip(wanted + (None,) * array.size, array.ravel().tolist(), strict=False))
            self._numbers[name] = tuple(self._size(name, at, *pair, is_extent=False) for at, pair in pairs)
        return list(self._current(self._numbers[name]))

    def _read_contents(self, name: str) -> Array:
        self._pin_shape(name)
        array = np.array(self._values[name])
        self._contents[name] = array.tobytes()
        return array

    def _pin_shape(self, name: str) -> None:
        for extent in self._current(self._shapes[name]):
            int(extent)

    def patterns_after(self, stage: Stage, part: Part, arguments: Mapping[str, Tensor]) -> dict[str, Pattern]:
        """Of the values that a part needs, once the stage has run."""
        labels: dict[Any, str] = {}

        def expected(sizes: Iterable[Any]) -> Expected:
            return tuple(label(each) if isinstance(each, Dim | str) else each for each in sizes)

        def label(size: Dim | str) -> str:
            counts_batch = size in self._batches if isinstance(size, Dim) else "batch" in size
            return labels.setdefault(size, f"{'batch' if counts_batch else 'size'}_{len(labels)}")

        patterns, tensors = {}, {**stage.graph.outputs, **arguments}
        for name in part.needs:
            if name in stage.expected and name not in arguments:
                patterns[name] = Pattern(expected(stage.expected[name]))
            elif name in tensors:
                tensor = tensors[name]
                holds_dims = tensor.op == "dims" and tensor.attrs["values"] and name not in arguments
                patterns[name] = Pattern(
                    expected(tensor.shape), expected(tensor.attrs["values"]) if holds_dims else None
                )
            elif name in self._placeholders:
                elements = self.entry.patterns.get(name, Pattern(())).elements
                patterns[name] = Pattern(expected(self._placeholders[name].shape), elements and expected(elements))
            elif stage.fallback and not any(symbols_in(n) for each in self._placeholders.values() for n in each.shape):
                patterns[name] = Pattern(None)
        return patterns
