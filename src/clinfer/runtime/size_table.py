"""A table of numbers that follow from the shape and the arena, and cost a new shape one array operation."""

import struct
from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from clinfer.graph import Array
from clinfer.graph.dims import Dim


class SizeTable:
    """The table from which kernels read sizes and places.

    Each cell is a size, plus the place of one of the executable's buffers if it has one.
    """

    def __init__(self, places: Mapping[int, int]) -> None:
        """`places` tells where each formula stands among an executor's numbers."""
        self._places = places
        self._fixed: list[int] = []
        self._sources: dict[int, int] = {}
        self.buffers: dict[int, int] = {}
        """The cells that hold a place, each with its buffer."""

    def __len__(self) -> int:
        return len(self._fixed)

    @property
    def follows_shape(self) -> bool:
        return bool(self._sources)

    def add(self, size: int, buffer: int | None = None) -> None:
        if buffer is not None:
            self.buffers[len(self)] = buffer
        if type(size) is Dim:
            self._sources[len(self)] = self._places[size]
        self._fixed.append(0 if type(size) is Dim else size)

    def put(self, cell: int, number: int) -> None:
        self._fixed[cell] = number

    def place(self, starts: Mapping[int, int], dtype: DTypeLike = np.int64, units: Mapping[int, int] = {}) -> None:
        """Takes the start of each buffer, whenever the arena has moved. Some cells may count in `units`."""
        base, divisors = np.array(self._fixed, np.int64), np.ones(len(self), np.int64)
        base[list(self.buffers)] += np.array([starts[each] for each in self.buffers.values()], np.int64)
        divisors[list(units)] = list(units.values())
        # Layers repeat, so many cells are alike. The pool has each formula once, and then the fixed cells.
        cells = {cell: (at, int(base[cell]), int(divisors[cell])) for cell, at in self._sources.items()}
        self._formulas = {formula: at for at, formula in enumerate(dict.fromkeys(cells.values()))}
        count = len(self._formulas)
        self._pool: Array = np.concatenate([np.zeros(count, np.int64), base // divisors]).astype(dtype)
        self._picks = np.arange(count, count + len(self))
        self._picks[list(cells)] = [self._formulas[each] for each in cells.values()]
        self._packing = struct.Struct(f"={count}{'Q' if self._pool.itemsize == 8 else 'I'}")
        self._bytes, self._mask = self._pool.data, 256**self._pool.itemsize - 1

    def filled(self, numbers: tuple[int, ...]) -> Array:
        mask = self._mask
        self._packing.pack_into(
            self._bytes, 0, *[(numbers[at] + base) // unit & mask for at, base, unit in self._formulas]
        )
        return self._pool.take(self._picks)
