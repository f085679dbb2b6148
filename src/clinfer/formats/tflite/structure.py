"""A TFLite file as plain values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from clinfer.graph import Constant, DType, Layer, Quantization, Shape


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
    in_blocks: bool = False
    """Weights that were stored with a scale for each block, and are floats here."""
    unsupported: str | None = None
    """Why no layer can use it."""


@dataclass(frozen=True, eq=False)
class FileOperator:
    """An operator as the file declares it."""

    layer: Layer
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot, ...]
    options: Mapping[str, Any]
    """Under the schema's names, or a custom operator's own."""
    subgraphs: tuple[Subgraph, ...] = ()
    intermediates: tuple[Slot, ...] = ()
    """Tensors inside an integer LSTM, of which only the quantization counts."""


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A subgraph as the file declares it. Operators are in order: each slot is written once, before it is read."""

    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    operators: tuple[FileOperator, ...]


@dataclass(frozen=True, eq=False)
class Entry:
    """A subgraph with names for its inputs and outputs."""

    subgraph: Subgraph
    inputs: Mapping[str, Slot]
    outputs: Mapping[str, Slot]
