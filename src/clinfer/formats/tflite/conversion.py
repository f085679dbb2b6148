"""Converts one operator, and folds those that depend on constants alone."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from clinfer.errors import InputError, ModelError
from clinfer.formats.blame import blamed
from clinfer.formats.model import NotComputedYet
from clinfer.formats.tflite.converters import CONVERTERS
from clinfer.formats.tflite.node import OperatorView
from clinfer.formats.tflite.structure import Slot, Subgraph
from clinfer.formats.tracing_builder import TracingBuilder
from clinfer.graph import Layer, Tensor
from clinfer.graph.operators.base import require


@contextmanager
def blaming(layer: Layer, operands: Iterable[object]) -> Iterator[None]:
    """`operands` is only gone through if there is a failure."""
    try:
        with np.errstate(all="ignore"):
            yield
    except NotComputedYet:
        raise
    except Exception as error:
        raise blamed(layer, error, operands) from error


def convert(node: OperatorView) -> dict[Slot, Tensor]:
    layer, slots = node.operator.layer, node.operator.outputs
    node.b.layers = (layer,)
    with blaming(layer, (slot and node.tensor_of(slot) for slot in node.operator.inputs)):
        result = CONVERTERS[layer.operator](node)
        tensors = [result] if isinstance(result, Tensor) else result
        require(len(tensors) == len(slots), "it yields {} results, not {}", len(tensors), len(slots))
        for slot, tensor in zip(slots, tensors, strict=True):
            require(tensor.dtype == slot.dtype, "it yields {}, but the file says {}", tensor.dtype, slot.dtype)
    return dict(zip(slots, tensors, strict=True))


def folded(subgraph: Subgraph) -> Subgraph:
    """Once for all shapes and stages, so that dequantized weights stay constants, and stay lazy."""
    b = TracingBuilder({})

    def tensor_of(slot: Slot) -> Tensor:
        assert slot.constant is not None
        return b.constant(slot.constant)

    kept = []
    for operator in subgraph.operators:
        if operator.layer.operator in CONVERTERS and all(slot.constant for slot in filter(None, operator.inputs)):
            try:
                results = convert(OperatorView(b, operator, tensor_of))
            except InputError as error:
                raise ModelError(str(error)) from error
            if all(tensor.constant for tensor in results.values()):  # A recurrent layer's loop does not fold.
                for slot, tensor in results.items():
                    slot.constant = tensor.constant
                continue
        kept.append(operator)
    return replace(subgraph, operators=tuple(kept))
