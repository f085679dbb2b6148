"""What the onnx package knows of an operator that has no converter. Slow to import, so imported when one is met."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from clinfer.formats.onnx.nodes import Node
from clinfer.formats.onnx.wire import Message
from clinfer.graph import DType

InputType = tuple[DType, int] | None
"""A tensor's element type and rank."""


def schema_of(node: Node) -> onnx.defs.OpSchema | None:
    if not 0 < node.version < 2**31 or not onnx.defs.has(node.op_type, node.version, node.domain):
        return None
    return onnx.defs.get_schema(node.op_type, node.version, node.domain)


def has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _proto(node: Node) -> onnx.NodeProto:
    inputs = [name and f"input{position}" for position, name in enumerate(node.inputs)]
    outputs = [name and f"output{position}" for position, name in enumerate(node.outputs)]
    proto = onnx.helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
    for name, stored in node.stored_attrs.items():
        attribute = proto.attribute.add()
        attribute.ParseFromString(bytes(stored.data))
        attribute.name = name
    return proto


def _type_proto(given: InputType) -> onnx.TypeProto:
    if given is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(given[0]), [None] * given[1])


def body_of(node: Node, types: Sequence[InputType]) -> tuple[Message, dict[str, Message]] | None:
    """The function that defines the node, and its attributes' default values."""
    schema: Any = schema_of(node)
    if schema is None or not has_body(schema):
        return None
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((each for each in versions if each <= node.version), default=min(versions))
    if schema.has_function:
        function = schema.get_function_with_opset_version(version)
    else:
        serialized = [_type_proto(each).SerializeToString() for each in types]
        call = _proto(node).SerializeToString()
        function = schema.get_context_dependent_function_with_opset_version(version, call, serialized)
    defaults = {
        name: Message(memoryview(attribute.default_value.SerializeToString()))
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    return (Message(memoryview(function)), defaults) if function else None


def evaluator(node: Node) -> Callable[..., list[Any]]:
    """The node as a function of its inputs, by onnx.reference. Raises NotImplementedError if that lacks it."""
    from onnx.reference import ReferenceEvaluator

    proto = _proto(node)
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names if name] for names in (proto.input, proto.output)
    )
    versions = {"": onnx.defs.onnx_opset_version(), node.domain: node.version}
    runner = ReferenceEvaluator(onnx.helper.make_graph([proto], "node", inputs, outputs), opsets=versions)

    def evaluate(*arguments: Any) -> list[Any]:
        feeds = {name: argument for name, argument in zip(proto.input, arguments, strict=True) if name}
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = iter(runner.run(None, feeds))
        return [_tidied(next(results)) if name else None for name in proto.output]

    return evaluate


def _tidied(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return np.asarray(value, object if value.dtype.kind == "U" else None)
