"""A TFLite file as plain values, and the limits that it must keep to."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clinfer.graph import Constant, DType, Layer, Quantization, Shape
from clinfer.graph.operators.base import require

MAX_RANK = 16
MAX_ELEMENTS = 2**32
MAX_EXTENT = 2**28
MAX_STATED_EXTENT = 2**24
"""For extents that an operand states, since converters build tables of that length."""
MAX_OPERATORS = 200_000
MAX_NESTING = 32


def checked_shape(shape: Sequence[int], longest: int = MAX_EXTENT) -> Shape:
    require(len(shape) <= MAX_RANK, "rank {} is above the limit of {}", len(shape), MAX_RANK)
    require(min(shape, default=0) >= 0, "shape {} has a negative extent", shape)
    fits = max(shape, default=0) <= longest and math.prod(filter(None, shape)) <= MAX_ELEMENTS
    require(fits, "shape {} is above the limit of {} elements, or {} on an axis", shape, MAX_ELEMENTS, longest)
    return tuple(shape)


@dataclass(eq=False)
class Slot:
    """A tensor as the file declares it. Only an input's or a constant's shape is believed; -1 is a free extent."""

    name: str
    shape: Shape
    signature: Shape
    dtype: DType
    quantization: Quantization | None = None
    constant: Constant | None = None
    is_state: bool = False
    """A recurrent layer's. It is a constant here, as every run starts from rest."""
    is_complex: bool = False
    unsupported: str | None = None
    """Why no layer can use it."""


@dataclass(frozen=True, eq=False)
class Operator:
    layer: Layer
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot, ...]
    options: Mapping[str, Any]
    """Under the schema's names, or a custom operator's own."""
    subgraphs: tuple[Subgraph, ...] = ()


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Operators are in order: each slot is written once, before it is read."""

    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    operators: tuple[Operator, ...]


@dataclass(frozen=True, eq=False)
class Entry:
    """A subgraph with names for its inputs and outputs."""

    subgraph: Subgraph
    inputs: Mapping[str, Slot]
    outputs: Mapping[str, Slot]
