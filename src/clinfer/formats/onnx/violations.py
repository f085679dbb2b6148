"""Finds out why a node failed. Only then is its schema consulted, so a sound model never pays for that."""

import inspect
from collections.abc import Sequence
from typing import Any

from clinfer.errors import Error, ModelError
from clinfer.formats.blame import blamed
from clinfer.formats.onnx.converters import CONVERTERS
from clinfer.formats.onnx.nodes import Node
from clinfer.graph.operators.base import require


def explained(node: Node, error: Exception, operands: Sequence[Any] = ()) -> Error:
    """The error under the layer's name, or in its place the rule of the specification that the node breaks."""
    if not isinstance(error, Error | MemoryError):
        from clinfer.formats.onnx.standard import check_node

        try:
            check_node(node, [(x.dtype, len(x.shape)) if hasattr(x, "dtype") else None for x in operands])
            _check_against_converter(node)
        except ModelError as violation:
            error = violation
    return blamed(node.layer, error, operands)


def _check_against_converter(node: Node) -> None:
    """Operators outside the standard have no schema here, but their converters' parameters tell as much."""
    if node.operator not in CONVERTERS:
        return
    formals = list(inspect.signature(CONVERTERS[node.operator]).parameters.values())[2:]
    for position, formal in enumerate(formals):
        if formal.kind is formal.VAR_POSITIONAL:
            return
        given = any(node.inputs[position:][:1])
        require(given or formal.default is not formal.empty, "its input {} is missing", position)
    require(len(node.inputs) <= len(formals), "it has {} inputs, and takes at most {}", len(node.inputs), len(formals))
