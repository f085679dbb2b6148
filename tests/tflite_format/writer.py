"""Writes small TFLite models."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


@dataclass(frozen=True)
class Type:
    """An element type and its quantization. `stored_as` names one of TFLite's types that NumPy lacks."""

    dtype: type = np.float32
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    stored_as: str | None = None


FLOAT = Type()


def options(table, **fields):
    """An options table under the schema's name, such as options("Conv2D", strideW=2)."""
    return getattr(schema, f"{table}OptionsT")(**fields)


class GraphWriter:
    """One subgraph. Tensors are their indices."""

    def __init__(self, model, index):
        self.model, self.index = model, index
        self.table = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])

    def tensor(self, kind=FLOAT, shape=(), name=None, **fields):
        kind = kind if isinstance(kind, Type) else Type(kind)
        code = getattr(schema.TensorType, kind.stored_as or np.dtype(kind.dtype).name.upper())
        if kind.scale is not None:
            scales, zero_points = np.broadcast_arrays(np.atleast_1d(kind.scale), kind.zero_point)
            fields["quantization"] = schema.QuantizationParametersT(
                scale=scales.tolist(), zeroPoint=zero_points.tolist(), quantizedDimension=kind.axis
            )
        name = name or f"t{len(self.table.tensors)}"
        self.table.tensors.append(schema.TensorT(shape=list(shape), type=code, name=name, **fields))
        return len(self.table.tensors) - 1

    def input(self, name, shape, kind=FLOAT):
        """An extent of -1 is free."""
        index = self.tensor(kind, [abs(extent) for extent in shape], name, shapeSignature=list(shape))
        self.table.inputs.append(index)
        return index

    def constant(self, array, kind=None, shape=None, **fields):
        """Python's numbers become 32 bits. `shape` is for data that is packed or sparse."""
        if not isinstance(array, np.ndarray | np.generic):
            array = np.asarray(array)
            array = array.astype({"i": np.int32, "f": np.float32, "b": np.bool_}[array.dtype.kind])
        buffers = self.model.table.buffers
        buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        return self.tensor(kind or array.dtype.type, shape or array.shape, buffer=len(buffers) - 1, **fields)

    def operator(self, name, inputs, outputs, settings=None, intermediates=None):
        """`settings` is an options table, or a custom operator's bytes. None among the inputs leaves one out."""
        operator = schema.OperatorT(opcodeIndex=self.model.code(name), outputs=list(outputs))
        operator.inputs = [-1 if index is None else index for index in inputs]
        operator.intermediates = intermediates
        table = type(settings).__name__.removesuffix("T")
        if isinstance(settings, bytes):
            operator.customOptions = list(settings)
        elif hasattr(schema.BuiltinOptions, table):
            operator.builtinOptionsType, operator.builtinOptions = getattr(schema.BuiltinOptions, table), settings
        elif settings is not None:
            operator.builtinOptions2Type, operator.builtinOptions2 = getattr(schema.BuiltinOptions2, table), settings
        self.table.operators.append(operator)

    def apply(self, operator, inputs, settings=None, kind=FLOAT, name=None, shape=()):
        """An operator with one result, which is returned."""
        result = self.tensor(kind, shape, name)
        self.operator(operator, inputs, [result], settings)
        return result

    def output(self, *tensors):
        self.table.outputs += tensors

    def signature(self, key, inputs, outputs):
        inputs, outputs = (
            [schema.TensorMapT(name=name, tensorIndex=index) for name, index in side.items()]
            for side in (inputs, outputs)
        )
        signature = schema.SignatureDefT(inputs=inputs, outputs=outputs, signatureKey=key, subgraphIndex=self.index)
        self.model.table.signatureDefs.append(signature)


class ModelWriter:
    def __init__(self):
        self.table = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], signatureDefs=[])
        self.table.buffers = [schema.BufferT()]
        self._codes = {}
        self.main = self.subgraph()

    def subgraph(self):
        graph = GraphWriter(self, len(self.table.subgraphs))
        self.table.subgraphs.append(graph.table)
        return graph

    def code(self, name):
        if name not in self._codes:
            self._codes[name] = len(self._codes)
            builtin = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
            code = schema.OperatorCodeT(builtinCode=builtin, deprecatedBuiltinCode=min(builtin, 127))
            code.version = 2 if name == "BROADCAST_TO" else 1  # which has no version 1
            code.customCode = name if builtin == schema.BuiltinOperator.CUSTOM else None
            self.table.operatorCodes.append(code)
        return self._codes[name]

    def bytes(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.table.Pack(builder), b"TFL3")
        return bytes(builder.Output())
