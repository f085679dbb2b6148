"""Tensors, the nodes that yield them, and graphs."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from clinfer.graph.constant import Constant

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]
"""While a model is compiled, an extent may be a `Dim`."""


@dataclass(frozen=True)
class Quantization:
    """How stored integers stand for real numbers: real = scale × (stored − zero point), for the whole tensor or for
    each index along `axis`.
    """

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Layer:
    """A node of the model's file, under the file's own names."""

    name: str
    operator: str

    def __str__(self) -> str:
        return f"{self.operator} {self.name!r}"


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """A value together with the node that yields it: an input, a constant, or one operator applied to tensors."""

    op: str
    inputs: tuple[Tensor, ...]
    attrs: Mapping[str, Any]
    shape: Shape
    dtype: DType
    layers: tuple[Layer, ...] = ()
    constant: Constant | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


@dataclass(eq=False)
class Graph:
    """Named inputs and outputs. `nodes` holds all that the outputs need, producers first."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    nodes: list[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.nodes = ancestry(self.outputs.values())

    @classmethod
    def pruned(cls, inputs: Mapping[str, Tensor], outputs: dict[str, Tensor]) -> Graph:
        """Without the inputs that no output needs."""
        graph = cls({}, outputs)
        used = set(graph.nodes)
        graph.inputs.update((name, tensor) for name, tensor in inputs.items() if tensor in used)
        return graph

    def consumers(self) -> dict[Tensor, list[Tensor]]:
        found: dict[Tensor, list[Tensor]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                found[source].append(node)
        return found


def ancestry(tensors: Iterable[Tensor], inside: Container[Tensor] | None = None) -> list[Tensor]:
    """The tensors and all that they depend on, producers first. With `inside`, what is not in it ends the search.

    Not recursive, as models are deep.
    """

    def sources(node: Tensor) -> Iterator[Tensor]:
        return iter(node.inputs if inside is None or node in inside else ())

    done: dict[Tensor, None] = {}
    for root in tensors:
        stack = [(root, sources(root))]
        while stack:
            node, remaining = stack[-1]
            for source in remaining:
                if source not in done:
                    stack.append((source, sources(source)))
                    break
            else:
                done[node] = None
                stack.pop()
    return list(done)
