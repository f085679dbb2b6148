"""What a file holds besides operators: signatures, free extents, and the ways in which weights are stored."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from onnx_format.stage_driver import traced
from tflite_format.oracle import SHARED, assert_same, litert, needs_shared
from tflite_format.writer import ModelWriter, Type, options

from clinfer.errors import OptionError
from clinfer.formats import load_model
from clinfer.formats.tflite.support import operator_support
from clinfer.graph import Quantization

X = np.random.default_rng(0).standard_normal((3, 8)).astype(np.float32)


def two_signatures():
    model = ModelWriter()
    for key, operator, graph in (("negate", "NEG", model.main), ("square", "SQUARE", model.subgraph())):
        x = graph.input(f"{key}_x:0", X.shape)
        y = graph.apply(operator, [x], shape=X.shape)
        graph.output(y)
        graph.signature(key, {"x": x}, {"x" if key == "negate" else "squared": y})
    return model.bytes()


@pytest.mark.parametrize(
    ("signature", "name", "expected"), [(None, "x", -X), ("negate", "x", -X), ("square", "squared", X * X)]
)
def test_a_signature_gives_the_graph_and_the_names(run, signature, name, expected):
    model = load_model(two_signatures(), signature)
    assert [info.name for info in (*model.inputs, *model.outputs)] == ["x", name]
    assert_same(run(two_signatures(), {"x": X}, signature=signature), [expected])


def test_an_unknown_signature_is_refused_with_the_known_ones():
    with pytest.raises(OptionError, match="'cube'; it has 'negate', 'square'"):
        load_model(two_signatures(), "cube")


def test_free_extents_and_quantization_are_described():
    model, kind = ModelWriter(), Type(np.int8, 0.5, -3)
    model.main.output(model.main.apply("RELU", [model.main.input("x", (-1, 4, -1), kind)], kind=kind))
    loaded = load_model(model.bytes())
    assert loaded.inputs[0].shape == ("x_dim0", 4, "x_dim2")
    assert loaded.inputs[0].quantization == loaded.outputs[0].quantization == Quantization((0.5,), (-3,))


def with_weights(make_weights):
    model = ModelWriter()
    graph = model.main
    operands = [graph.input("x", X.shape), make_weights(graph), None]
    graph.output(graph.apply("FULLY_CONNECTED", operands, options("FullyConnected")))
    return model


def compressed(rows, vector):
    """A level that lists, for each row, the columns that are kept."""
    kind, table = getattr(schema.SparseIndexVector, vector), getattr(schema, f"{vector}T")
    segments, indices = np.cumsum([0, *rows.sum(1)]).tolist(), rows.nonzero()[1].tolist()
    return schema.DimensionMetadataT(schema.DimensionType.SPARSE_CSR, 0, kind, table(segments), kind, table(indices))


@pytest.mark.parametrize(
    ("block", "vector"), [(None, "Int32Vector"), ((1, 4), "Uint8Vector"), ((2, 2), "Uint16Vector")]
)
def test_sparse_half_weights(run, block, vector):
    rng, (down, across) = np.random.default_rng(1), block or (1, 1)
    kept = rng.random((6 // down, 8 // across)) < 0.5
    blocks = (rng.standard_normal((*kept.shape, down, across)) * kept[..., None, None]).astype(np.float16)
    dense = [schema.DimensionMetadataT(denseSize=size) for size in (len(kept), *(block or ()))]
    levels = [dense[0], compressed(kept, vector), *dense[1:]]
    sparsity = schema.SparsityParametersT(list(range(len(levels))), [0, 1] if block else [], levels)

    def make_weights(graph):
        stored = graph.constant(blocks[kept], shape=(6, 8), sparsity=sparsity)
        return graph.apply("DEQUANTIZE", [graph.apply("DENSIFY", [stored], kind=np.float16)])

    model = with_weights(make_weights).bytes()
    expected = [X @ blocks.transpose(0, 2, 1, 3).reshape(6, 8).T.astype(np.float32)]
    assert_same(litert(model, {"x": X}), expected)
    assert_same(run(model, {"x": X}), expected)


def test_weights_of_four_bits(run):
    packed, kind = np.random.default_rng(2).integers(0, 256, 24, np.uint8), Type(scale=0.1, stored_as="INT4")
    model = with_weights(lambda graph: graph.apply("DEQUANTIZE", [graph.constant(packed, kind, (6, 8))])).bytes()
    assert_same(run(model, {"x": X}), litert(model, {"x": X}))


@pytest.mark.parametrize("asymmetric", [False, True])
def test_weights_quantized_in_blocks(run, asymmetric):
    rng, model = np.random.default_rng(3), ModelWriter()
    graph, feeds = model.main, {"x": rng.standard_normal((3, 64)).astype(np.float32)}
    scales = graph.constant(rng.uniform(0.1, 1, (8, 2)).astype(np.float16))
    parameters = schema.QuantizationParametersT(
        detailsType=schema.QuantizationDetails.BlockwiseQuantization,
        details=schema.BlockwiseQuantizationT(scales=scales, zeroPoints=-1, blockSize=32),
    )
    packed = graph.constant(
        rng.integers(0, 256, 256, np.uint8), Type(stored_as="INT4"), (8, 64), quantization=parameters
    )
    operands = [graph.input("x", (3, 64)), packed, graph.constant(rng.standard_normal(8).astype(np.float32))]
    settings = options("FullyConnected", asymmetricQuantizeInputs=asymmetric)
    graph.output(graph.apply("FULLY_CONNECTED", operands, settings, shape=(3, 8)))
    expected = litert(model.bytes(), feeds, resolver=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    assert_same(run(model.bytes(), feeds), expected, tolerance=1e-5)


def test_bfloat16_weights(run):
    matrix = np.arange(-24, 24, dtype=np.float32).reshape(6, 8) / 4
    halves = (matrix.view(np.uint32) >> 16).astype(np.uint16)
    model = with_weights(lambda graph: graph.apply("CAST", [graph.constant(halves, Type(stored_as="BFLOAT16"))]))
    assert_same(run(model.bytes(), {"x": X}), [X @ matrix.T])


def test_weights_after_the_flatbuffer(run):
    matrix, start = np.arange(48, dtype=np.float32).reshape(6, 8), 4096
    model = with_weights(lambda graph: graph.constant(matrix))
    model.table.buffers[1] = schema.BufferT(offset=start, size=matrix.nbytes)
    assert_same(run(struct.pack(f"{start}s", model.bytes()) + matrix.tobytes(), {"x": X}), [X @ matrix.T])


def test_weights_are_the_same_constants_for_every_shape():
    halves = np.ones((600, 8), np.float16)
    model = load_model(with_weights(lambda graph: graph.apply("DEQUANTIZE", [graph.constant(halves)])).bytes())
    graphs = [traced(model.start, {"x": X[:rows]}).graph for rows in (1, 3)]
    first, second = ([node.constant.key for node in graph.nodes if node.constant] for graph in graphs)
    assert first == second != []


@needs_shared
def test_every_operator_of_the_gpu_delegate_runs_on_the_device():
    rows = (SHARED / "TFLITE_OPERATORS.md").read_text().splitlines()[4:]
    names = {name.strip() for row in rows for name in row.split("|")[2].split(",")} - {"3D pools"}
    support = operator_support()
    assert {name for name in names if support[name] != "device"} == {"TFLite_Detection_PostProcess"}
