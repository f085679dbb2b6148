"""Models that take indices from their input "i", with values that are out of range for it."""

from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper
from tflite_format.writer import ModelWriter, options

EXTENT = 5
"""Of every axis that is indexed."""

_RANDOM = np.random.default_rng(0)


class IndexCase(NamedTuple):
    """`refused` is False where the specification gives every value a meaning."""

    model: bytes
    feeds: dict
    wild: list
    refused: bool = True

    def spoilt(self):
        """The feeds, with the first or the last index wild."""
        for value in self.wild:
            for place in (0, -1):
                indices = self.feeds["i"].copy()
                indices.flat[place] = value
                yield value, self.feeds | {"i": indices}


def _floats(*shape):
    return _RANDOM.standard_normal(shape, np.float32)


def _wild(dtype, lowest=-EXTENT, highest=EXTENT - 1):
    """Just outside, at the ends of the type, and those that would be in range if cut to 32 bits or taken as signed."""
    limits = np.iinfo(dtype)
    values = [lowest - 1, highest + 1, limits.min, limits.max, 2**31, -(2**31), 2**32 + 1, 1 - 2**32, 2**30, 2**62]
    return [
        each for each in dict.fromkeys(values) if limits.min <= each <= limits.max and not lowest <= each <= highest
    ]


def _onnx(operator, feeds, wild=None, refused=True, stored=(), **attrs):
    """The feeds are the node's inputs in order. Those named in `stored` are weights instead."""
    weights = [numpy_helper.from_array(feeds[name], name) for name in stored]
    fed = {name: array for name, array in feeds.items() if name not in stored}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in fed.items()
    ]
    node = helper.make_node(operator, list(feeds), ["y"], "indexing", **attrs)
    graph = helper.make_graph([node], "case", inputs, [helper.make_empty_tensor_value_info("y")], weights)
    opsets = [helper.make_opsetid("", 24 if operator == "TensorScatter" else 20)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    return IndexCase(model, fed, wild or _wild(feeds["i"].dtype), refused)


def _tflite(operator, feeds, settings=None, wild=None, refused=True, stored=()):
    model = ModelWriter()
    graph = model.main
    inputs = [
        graph.constant(array) if name in stored else graph.input(name, array.shape, array.dtype.type)
        for name, array in feeds.items()
    ]
    graph.output(graph.apply(operator, inputs, settings, name="y"))
    fed = {name: array for name, array in feeds.items() if name not in stored}
    return IndexCase(model.bytes(), fed, wild or _wild(feeds["i"].dtype, lowest=0), refused)


_TABLE, _CUBE, _IMAGE = _floats(EXTENT, 8), _floats(EXTENT, EXTENT, 3), _floats(EXTENT, 2, 4, 3)
_ROWS, _PAIRS = np.array([4, 0, 2]), np.array([[4, 0], [1, 4], [2, 2]])
_ELEMENTS = (_ROWS[:, None] + np.arange(8)) % EXTENT
_LENGTHS = np.array([5, 1, 3, 2, 5, 4, 1, 2])
_ROWS32, _SHAPE = _ROWS.astype("i4"), np.array(_CUBE.shape, "i4")
_COORDINATES = [7.5, -1e9, 2.0**31, 3e38, np.inf, -np.inf, np.nan]

ONNX_CASES = {
    "embedding": _onnx("Gather", {"table": _TABLE, "i": _ROWS}, stored=["table"]),
    **{f"Gather_{kind}": _onnx("Gather", {"x": _TABLE, "i": _ROWS.astype(kind)}) for kind in ("i4", "i1", "u4", "u8")},
    "Gather_of_columns": _onnx("Gather", {"x": _floats(3, EXTENT), "i": np.tile(_ROWS, 7)}, axis=1),
    "GatherElements": _onnx("GatherElements", {"x": _TABLE, "i": _ELEMENTS}),
    "GatherND": _onnx("GatherND", {"x": _CUBE, "i": _PAIRS}),
    "GatherND_batched": _onnx("GatherND", {"x": _CUBE, "i": np.arange(EXTENT)[:, None]}, batch_dims=1),
    "ScatterElements": _onnx("ScatterElements", {"x": _TABLE, "i": _ELEMENTS, "u": _floats(3, 8)}),
    "ScatterElements_add": _onnx("ScatterElements", {"x": _TABLE, "i": _ELEMENTS, "u": _floats(3, 8)}, reduction="add"),
    "ScatterND": _onnx("ScatterND", {"x": _CUBE, "i": _PAIRS, "u": _floats(3, 3)}),
    "TensorScatter": _onnx(
        "TensorScatter", {"x": _floats(3, EXTENT, 2), "u": _floats(3, 1, 2), "i": _ROWS}, _wild("i8", lowest=0)
    ),
    "ReverseSequence": _onnx("ReverseSequence", {"x": _TABLE, "i": _LENGTHS}, _wild("i8", 0, EXTENT)),
    "RoiAlign": _onnx(
        "RoiAlign", {"x": _IMAGE, "boxes": abs(_floats(3, 4)), "i": _ROWS}, _wild("i8", lowest=0), sampling_ratio=1
    ),
    "MaxUnpool": _onnx(
        "MaxUnpool", {"x": _floats(1, 1, 3), "i": _ROWS[None, None]}, _wild("i8", lowest=0), kernel_shape=[3]
    ),
    "OneHot": _onnx(
        "OneHot", {"i": _ROWS, "n": np.array(EXTENT), "values": _floats(2)}, refused=False, stored=["n", "values"]
    ),
    **{
        f"GridSample_{mode}_{padding}": _onnx(
            "GridSample",
            {"x": _IMAGE[:2], "i": _floats(2, 2, 3, 2)},
            _COORDINATES,
            refused=False,
            mode=mode,
            padding_mode=padding,
        )
        for mode, padding in [("linear", "zeros"), ("nearest", "border"), ("linear", "reflection")]
    },
}

TFLITE_CASES = {
    "GATHER": _tflite("GATHER", {"x": _TABLE, "i": _ROWS}, options("Gather")),
    "GATHER_batched": _tflite(
        "GATHER", {"x": _CUBE, "i": np.arange(EXTENT, dtype="i4")[:, None]}, options("Gather", axis=1, batchDims=1)
    ),
    "GATHER_ND": _tflite("GATHER_ND", {"x": _CUBE, "i": _PAIRS}),
    "EMBEDDING_LOOKUP": _tflite("EMBEDDING_LOOKUP", {"i": _ROWS32, "table": _TABLE}, stored=["table"]),
    "SCATTER_ND": _tflite("SCATTER_ND", {"i": _PAIRS.astype("i4"), "u": _floats(3, 3), "n": _SHAPE}, stored=["n"]),
    "SPARSE_TO_DENSE": _tflite(
        "SPARSE_TO_DENSE",
        {"i": _PAIRS, "n": _SHAPE[:2], "u": _floats(3), "rest": _floats()},
        options("SparseToDense"),
        stored=["n"],
    ),
    "UNSORTED_SEGMENT_SUM": _tflite(
        "UNSORTED_SEGMENT_SUM", {"x": _floats(3, 2), "i": _ROWS32, "n": _SHAPE[:1]}, wild=[5, 2**31 - 1], stored=["n"]
    ),
    "SLICE": _tflite("SLICE", {"x": _CUBE[:, :, 0], "i": np.array([4, 0]), "n": np.array([1, 1])}, stored=["n"]),
    "REVERSE_SEQUENCE": _tflite(
        "REVERSE_SEQUENCE", {"x": _TABLE, "i": _LENGTHS}, options("ReverseSequence", batchDim=1), _wild("i8", 0, EXTENT)
    ),
    "ONE_HOT": _tflite(
        "ONE_HOT",
        {"i": _ROWS32, "n": _SHAPE[0], "on": _floats(), "off": _floats()},
        options("OneHot", axis=-1),
        refused=False,
        stored=["n"],
    ),
    "DYNAMIC_UPDATE_SLICE": _tflite(
        "DYNAMIC_UPDATE_SLICE", {"x": _TABLE, "u": _floats(2, 3), "i": np.array([1, 2], "i4")}, refused=False
    ),
}

INDEX_CASES = ONNX_CASES | TFLITE_CASES
