"""What a converter is given, and how it declines."""

from collections.abc import Callable

import numpy as np

from clinfer.formats import tracing_builder
from clinfer.formats.onnx.nodes import Node
from clinfer.formats.onnx.tensors import element_type, is_plain
from clinfer.graph import DType, Tensor

Converter = Callable[..., Tensor | list[Tensor] | tuple[Tensor | None, ...]]
"""Takes a StageBuilder, the node and its inputs (None where left out). Several outputs are a tuple, and an ONNX
sequence is a list."""


class HostOnly(Exception):
    """This node, with these inputs, has no form in the vocabulary. The message says why."""


class StageBuilder(tracing_builder.TracingBuilder):
    """The builder that ONNX converters are given."""

    def listed(self, node: Node, name: str, x: Tensor | None) -> list[int] | None:
        """Integers that were an attribute in early operator sets, and are an input in later ones."""
        if x is not None:
            return self.ints(x)
        return list(node[name]) if name in node.attrs else None

    def wide(self, x: Tensor) -> Tensor:
        """At least single precision."""
        return x if x.dtype == np.float64 else self.cast(x, np.float32)


def device_type(kind: int | DType) -> DType:
    """From a type or its code in the file, if a device can hold it."""
    dtype = kind if isinstance(kind, np.dtype) else element_type(kind)
    if not is_plain(dtype):
        raise HostOnly(f"a device cannot hold {dtype}")
    return dtype
