"""Each converter with free dimensions: one executable, no pin, and LiteRT's results at every shape."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import Padding, TensorType
from onnx_format.free_dimensions import SIZES, run_all
from tflite_format.oracle import Case, assert_same, data, given, litert, weights
from tflite_format.writer import ModelWriter, Type, options

INT8, COARSE = Type(np.int8, 0.05, 3), Type(np.int8, 0.02, -7)


def ints(*shape, low=0, high=4):
    return data(*shape, kind=np.int32, low=low, high=high)


def window(table, padding=Padding.SAME, **more):
    return options(table, padding=padding, strideH=2, strideW=3, **more)


def on_picture(operator, *others, settings=None, kind=np.float32, **more):
    return lambda n, h, w: Case(operator, [data(n, h, w, 4, kind=kind), *others], settings, **more)


def resize(name, table, kind=np.float32, **settings):
    return lambda n, h, w: Case(name, [data(n, h, w, 2, kind=kind), given([w, 2 * h - 1])], options(table, **settings))


POOL = window("Pool2D", filterHeight=3, filterWidth=2)
BUILT = [
    on_picture("AVERAGE_POOL_2D", settings=POOL, kind=INT8),
    on_picture("MEAN", [1, 2], settings=options("Reducer"), kind=INT8, out=COARSE),
    on_picture("DEPTHWISE_CONV_2D", weights(1, 3, 3, 4), weights(4), settings=window("DepthwiseConv2D")),
    resize("RESIZE_BILINEAR", "ResizeBilinear", halfPixelCenters=True),
    resize("RESIZE_BILINEAR", "ResizeBilinear", INT8, halfPixelCenters=True),
    resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", alignCorners=True),
]
"""These also run on the device."""
CASES = [
    *BUILT,
    on_picture("CONV_2D", weights(5, 3, 1, 4), weights(5), settings=window("Conv2D")),
    *(on_picture(name, settings=POOL) for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")),
    lambda n, h, w: Case(
        "TRANSPOSE_CONV",
        [given([n, 2 * h, 3 * w, 2]), weights(2, 3, 3, 4), data(n, h, w, 4), weights(2)],
        window("TransposeConv"),
        np.float32,
    ),
    on_picture("FULLY_CONNECTED", weights(5, 4), weights(5), settings=options("FullyConnected")),
    lambda n, h, w: Case("BATCH_MATMUL", [data(n, h, 4), data(n, w, 4)], options("BatchMatMul", adjY=True)),
    resize("RESIZE_BILINEAR", "ResizeBilinear", alignCorners=True),
    resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", halfPixelCenters=True),
    on_picture("RESIZE_BILINEAR", [12, 5], settings=options("ResizeBilinear")),
    *(on_picture(name, [1, 2], settings=options("Reducer")) for name in ("MEAN", "SUM", "REDUCE_MAX")),
    on_picture("MEAN", [2], settings=options("Reducer"), kind=Type(np.int8, 0.9, 0), out=Type(np.int8, 0.05, 0)),
    on_picture("ARG_MAX", 2, settings=options("ArgMax", outputType=TensorType.INT32), out=np.int32),
    on_picture("CUMSUM", 1, settings=options("Cumsum", exclusive=True)),
    on_picture("L2_NORMALIZATION", settings=options("L2Norm")),
    lambda n, h, w: Case("SOFTMAX", [data(n, h, w)], options("Softmax", beta=1)),
    lambda n, h, w: Case("SOFTMAX", [data(n, w, kind=INT8)], options("Softmax", beta=1), Type(np.int8, 1 / 256, -128)),
    lambda n, h, w: Case("TOPK_V2", [data(n, w), given(w // 2)], out=[np.float32, np.int32]),
    on_picture("RESHAPE", [-1, 2]),
    on_picture("TRANSPOSE", [0, 3, 1, 2]),
    on_picture("REVERSE_V2", [2]),
    on_picture("TILE", [1, 2, 3, 1]),
    on_picture("PAD", [[0, 0], [1, 2], [0, 3], [0, 0]]),
    on_picture("MIRROR_PAD", [[0, 0], [1, 2], [0, 3], [0, 0]], settings=options("MirrorPad")),
    on_picture("SLICE", [0, 1, 2, 0], [-1, -1, 3, 2]),
    on_picture("STRIDED_SLICE", [0, 1, -1], [0, -1, 0], [1, 2, -3], settings=options("StridedSlice", endMask=5)),
    on_picture("DEPTH_TO_SPACE", settings=options("DepthToSpace", blockSize=2)),
    lambda n, h, w: Case("SPACE_TO_DEPTH", [data(n, 2 * h, 2 * w, 3)], options("SpaceToDepth", blockSize=2)),
    lambda n, h, w: Case("SPLIT", [1, data(n, 2 * w)], options("Split", numSplits=2), [np.float32] * 2),
    lambda n, h, w: Case("SPLIT_V", [data(n, w), [3, -1], 1], options("SplitV", numSplits=2), [np.float32] * 2),
    lambda n, h, w: Case("CONCATENATION", [data(2, h), data(2, w)], options("Concatenation", axis=1)),
    lambda n, h, w: Case("RANGE", [given(n), given(h + w), 3]),
    lambda n, h, w: Case("FILL", [given([n, h, w]), 1.5], out=np.float32),
    lambda n, h, w: Case("ONE_HOT", [ints(n, h), given(w), 1.0, 0.0], options("OneHot", axis=-1), np.float32),
    lambda n, h, w: Case("GATHER", [data(n, w, 3), ints(n, h)], options("Gather", axis=1, batchDims=1)),
    lambda n, h, w: Case("GATHER_ND", [data(h, w, 3), ints(n, 2)]),
    lambda n, h, w: Case("SCATTER_ND", [ints(n, 2), data(n), given([h, w])], out=np.float32),
    lambda n, h, w: Case("UNSORTED_SEGMENT_SUM", [data(h, 3), ints(h), given(w)]),
    lambda n, h, w: Case("DYNAMIC_UPDATE_SLICE", [data(5, w), data(n, 3), ints(2, high=30)]),
    lambda n, h, w: Case("MATRIX_DIAG", [data(n, w)]),
    lambda n, h, w: Case("REVERSE_SEQUENCE", [data(n, w), ints(n)], options("ReverseSequence", seqDim=1)),
]


def checked(model, all_feeds, context, built=False):
    outputs, count, pins = run_all(model, all_feeds, context, built)
    for got, feeds in zip(outputs, all_feeds, strict=True):
        assert_same(got, litert(model, feeds))
    return count, pins


def checked_case(make, context, built=False):
    all_feeds = [make(*sizes).build()[1] for sizes in SIZES]
    shapes = {name: np.array([feeds[name].shape for feeds in all_feeds]) for name in all_feeds[0]}
    declared = {name: np.where(np.ptp(each, 0), -1, each[0]).tolist() for name, each in shapes.items()}
    return checked(make(*SIZES[0]).build(declared)[0], all_feeds, context, built)


@pytest.mark.parametrize(
    ("make", "built"),
    [
        *(pytest.param(each, False, id=str(each(*SIZES[0]))) for each in CASES),
        *(pytest.param(each, True, id=f"{each(*SIZES[0])}-built", marks=pytest.mark.slow) for each in BUILT),
    ],
)
def test_one_executable_serves_every_shape(make, built, context_on):
    assert checked_case(make, context_on("cpu"), built) == (1, set())


def test_a_segment_sum_compiles_for_its_segments_since_their_largest_is_an_extent(context_on):
    def make(n, h, w):
        return Case("SEGMENT_SUM", [data(h, 3), given(np.arange(h) // 2)])

    assert checked_case(make, context_on("cpu"))[0] == len(SIZES)


def test_shapes_as_tensorflow_computes_them(context_on):
    """A dilated convolution's way into the batch and back, then twice the size, with all extents from SHAPE."""
    model = ModelWriter()
    graph = model.main

    def whole(operator, *operands, settings=None):
        inputs = [each if isinstance(each, int) else graph.constant(each) for each in operands]
        return graph.apply(operator, inputs, settings, np.int32)

    x = graph.input("x", [-1, -1, -1, 3])
    shape, two = whole("SHAPE", x, settings=options("Shape", outType=TensorType.INT32)), np.int32(2)
    extents = whole("STRIDED_SLICE", shape, [1], [3], [1], settings=options("StridedSlice"))
    extra = whole("FLOOR_MOD", whole("SUB", two, whole("FLOOR_MOD", extents, two)), two)
    pairs = whole("PACK", [0, 0], extra, settings=options("Pack", valuesCount=2, axis=1))
    y = graph.apply("SPACE_TO_BATCH_ND", [x, graph.constant([2, 2]), pairs])
    y = graph.apply("BATCH_TO_SPACE_ND", [graph.apply("ABS", [y]), graph.constant([2, 2]), pairs])
    y = graph.apply("RESIZE_NEAREST_NEIGHBOR", [y, whole("MUL", extents, two)], options("ResizeNearestNeighbor"))
    batch = whole("STRIDED_SLICE", shape, [0], [1], [1], settings=options("StridedSlice", shrinkAxisMask=1))
    flat = whole("PACK", batch, np.int32(-1), settings=options("Pack", valuesCount=2))
    graph.output(graph.apply("RESHAPE", [y, flat]))
    all_feeds = [{"x": data(*sizes, 3).array(np.random.default_rng(0))} for sizes in SIZES]
    assert checked(model.bytes(), all_feeds, context_on("cpu")) == (1, set())
