"""An operator's options as a dictionary."""

import struct
from typing import Any

import tflite
from flatbuffers import flexbuffers

from clinfer.formats.tflite.fields import vector
from clinfer.graph.operators.base import require

_BUILTIN = {code: name for name, code in vars(tflite.BuiltinOptions).items() if name.endswith("Options")}
_BUILTIN_2 = {code: name for name, code in vars(tflite.BuiltinOptions2).items() if name.endswith("Options")}
_NOT_FIELDS = ("Init", "Length", "IsNone", "AsNumpy")

# MediaPipe stores a C struct of 32-bit integers, in which "same" padding is 1 and "valid" is 2.
_POOL_STRUCT = ("Padding", "StrideW", "StrideH", "FilterWidth", "FilterHeight", "FusedActivationFunction")
_STRUCTS = {
    "Convolution2DTransposeBias": ("Padding", "StrideW", "StrideH"),
    "MaxPoolingWithArgmax2D": _POOL_STRUCT,
    "MaxUnpooling2D": _POOL_STRUCT,
}
_FLEXIBLE = ("TFLite_Detection_PostProcess", "AveragePool3D", "MaxPool3D")


def read_options(operator: Any, name: str) -> dict[str, Any]:
    if name in _STRUCTS:
        fields = _STRUCTS[name]
        require(len(_custom(operator)) >= 4 * len(fields), "the options of {} are cut short", name)
        options = dict(zip(fields, struct.unpack_from(f"<{len(fields)}i", _custom(operator)), strict=True))
        return options | {"Padding": options["Padding"] - 1}
    if name in _FLEXIBLE:
        return _flexible(_custom(operator))
    if operator.BuiltinOptionsType():
        return _fields(_BUILTIN.get(operator.BuiltinOptionsType()), operator.BuiltinOptions())
    return _fields(_BUILTIN_2.get(operator.BuiltinOptions2Type()), operator.BuiltinOptions2())


def _custom(operator: Any) -> bytes:
    return bytes(vector(operator, "CustomOptions"))


def _flexible(raw: bytes) -> dict[str, Any]:
    """Not read recursively, since a damaged FlexBuffer can hold itself."""

    def plain(value: Any) -> Any:
        if value.IsTypedVector or (value.IsVector and not value.IsMap):
            items = value.AsTypedVector if value.IsTypedVector else value.AsVector
            return tuple(items[index].AsInt for index in range(min(len(items), len(raw))))
        return value.AsString if value.IsString else value.AsFloat if value.IsFloat else value.AsInt

    entries = flexbuffers.GetRoot(raw).AsMap
    return {entries.Keys[index].AsKey: plain(entries.Values[index]) for index in range(min(len(entries), len(raw)))}


def _fields(table_name: str | None, union: Any) -> dict[str, Any]:
    if table_name is None or union is None:
        return {}
    table = getattr(tflite, table_name)()
    table.Init(union.Bytes, union.Pos)
    members = vars(type(table))
    names = [name for name in members if name[0].isupper() and callable(members[name])]
    return {
        name: vector(table, name) if f"{name}Length" in members else getattr(table, name)()
        for name in names
        if not name.endswith(_NOT_FIELDS)
    }
