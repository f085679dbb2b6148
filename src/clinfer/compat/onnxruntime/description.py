"""A model's inputs, outputs and metadata, spelt as ONNX Runtime spells them."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from clinfer.compat.errors import failure, translated
from clinfer.compat.onnxruntime.errors import InvalidProtobuf, NoSuchFile
from clinfer.errors import ModelError
from clinfer.formats.files import in_memory, open_file

_LONGEST_SHAPE_OPERAND = 1024
_NO_VERSION = 2**63 - 1

Dimension = onnx.TensorShapeProto.Dimension


@dataclass(frozen=True)
class NodeArg:
    """An input or output as ONNX Runtime describes it. A free extent is its name, or None if it has none."""

    name: str
    type: str
    _shape: tuple[int | str | None, ...]

    @property
    def shape(self) -> list[int | str | None]:
        return list(self._shape)  # A new list, as programs write their batch size into it.

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def read_outline(source: str | bytes) -> onnx.ModelProto:
    """The model without the numbers of its weights."""
    label = source if isinstance(source, str) else "the model"
    model = onnx.ModelProto()
    try:
        model.ParseFromString(in_memory(open_file(Path(source), source)) if isinstance(source, str) else source)
    except ModelError as error:
        raise translated(error, NoSuchFile) from None
    except DecodeError:
        model.Clear()
    if not model.HasField("graph"):
        raise failure(ModelError, InvalidProtobuf, f"{label} is not in ONNX's format, or it is cut short or damaged")
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) > _LONGEST_SHAPE_OPERAND:
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
    return model


def metadata(model: onnx.ModelProto) -> ModelMetadata:
    version = model.model_version if model.HasField("model_version") else _NO_VERSION
    custom = {entry.key: entry.value for entry in model.metadata_props}
    graph = model.graph
    return ModelMetadata(
        model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, version, custom
    )


def fix_extents(model: onnx.ModelProto, by_name: Mapping[str, int], by_denotation: Mapping[str, int]) -> dict[str, int]:
    """Gives those that it fixed, under the names that `Session` has for them."""
    fixed = {}
    for info in model.graph.input:
        for axis, dimension in enumerate(_dimensions([info])):
            extent = by_name.get(dimension.dim_param, by_denotation.get(dimension.denotation.lower()))
            if extent is not None:
                fixed[dimension.dim_param or f"{info.name}:{axis}"] = extent
                dimension.dim_value = extent
    return fixed


def node_args(model: onnx.ModelProto) -> tuple[dict[str, NodeArg], list[NodeArg]]:
    """The inputs by name, and the outputs, whose declared shapes are completed by ONNX's shape inference."""
    known = set()
    for dimension in _dimensions([*model.graph.input, *model.graph.output, *model.graph.value_info]):
        known.add(dimension.dim_param)
        if dimension.dim_value < 0:
            dimension.ClearField("dim_value")
    inferred = model
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        inferred = onnx.shape_inference.infer_shapes(model)

    def described(info: onnx.ValueInfoProto) -> NodeArg:
        # Inference makes up a name for each extent that it cannot tell.
        extents = (
            each.dim_value if each.HasField("dim_value") else each.dim_param if each.dim_param in known else None
            for each in _dimensions([info])
        )
        return NodeArg(info.name, _type_name(info.type), tuple(None if each == "" else each for each in extents))

    return {info.name: described(info) for info in model.graph.input}, list(map(described, inferred.graph.output))


def tensor_type_name(code: int) -> str:
    return f"tensor({_element_name(code)})"


def _dimensions(infos: Iterable[onnx.ValueInfoProto]) -> list[Dimension]:
    kinds = (info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type for info in infos)
    return [dimension for kind in kinds for dimension in kind.tensor_type.shape.dim]


def _type_name(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_name(kind.map_type.key_type)},{_type_name(kind.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_{tensor_type_name(kind.sparse_tensor_type.elem_type)}"
        case _:
            return tensor_type_name(kind.tensor_type.elem_type)


def _element_name(code: int) -> str:
    return str(onnx.TensorProto.DataType.Name(code)).lower()
