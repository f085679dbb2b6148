"""Each operator on floats, integers and booleans, against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation
from ai_edge_litert.schema_py_generated import Padding, TensorType
from tflite_format.oracle import Case, data, given, state, weights
from tflite_format.writer import options

SAME, VALID = Padding.SAME, Padding.VALID


def ints(*shape, low=-20, high=20, kind=np.int32):
    return data(*shape, kind=kind, low=low, high=high)


def flags(*shape):
    return data(*shape, kind=np.bool_)


def positive(*shape):
    return data(*shape, low=0.1, high=4)


def window(table, padding, down, across, activation=Activation.NONE, **more):
    return options(table, padding=padding, strideH=down, strideW=across, fusedActivationFunction=activation, **more)


def strided(x, begin, end, strides, **masks):
    return Case("STRIDED_SLICE", [x, begin, end, strides], options("StridedSlice", **masks))


def lstm_weights(depth, width, output=None, input_gate=True, peepholes=False):
    def gates(*shape):
        return [weights(*shape, low=-1, high=1) if gate or input_gate else None for gate in range(4)]

    projection = [weights(output, width), weights(output)] if output else [None, None]
    looks = gates(width)[:3] if peepholes else [None] * 3
    return [*gates(width, depth), *gates(width, output or width), *looks, *gates(width), *projection]


def rnn_weights(batch, depth, width):
    return [weights(width, depth), weights(width, width, low=-0.5, high=0.5), weights(width), state(batch, width)]


TANH = {"fusedActivationFunction": Activation.TANH}

ELEMENTWISE = [
    *(
        Case(name, [data(3, 37, low=-7, high=7)])
        for name in ("ABS", "NEG", "SIGN", "FLOOR", "CEIL", "EXP", "SIN", "COS", "TANH", "LOGISTIC", "SQUARE", "ELU")
    ),
    Case("HARD_SWISH", [data(3, 37, low=-7, high=7)]),
    *(Case(name, [data(3, 37, low=-7, high=7)]) for name in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1")),
    *(Case(name, [positive(2, 19)]) for name in ("LOG", "SQRT", "RSQRT")),
    Case("ROUND", [given([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.4, -2.6], np.float32)]),
    *(Case("GELU", [data(5, 9)], options("Gelu", approximate=each)) for each in (False, True)),
    Case("LEAKY_RELU", [data(4, 5)], options("LeakyRelu", alpha=1.7)),
    Case("PRELU", [data(2, 3, 4, 5), weights(1, 1, 5)]),
    Case("ADD", [data(2, 1, 5), data(3, 1)], options("Add", fusedActivationFunction=Activation.RELU_N1_TO_1)),
    Case("ADD", [ints(2, 5), ints(5)], options("Add", fusedActivationFunction=Activation.RELU6)),
    Case("SUB", [data(), data(2, 1, 3, 2, 3)], options("Sub", fusedActivationFunction=Activation.RELU)),
    Case("MUL", [ints(4, 1, kind=np.int64), ints(3, kind=np.int64)]),
    Case("DIV", [data(3, 4), positive(4)], options("Div", fusedActivationFunction=Activation.RELU6)),
    *(Case(name, [ints(9, 4), given([3, -3, 7, -1])]) for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD")),
    *(Case(name, [data(9, 2), given([0.3, -0.7], np.float32)]) for name in ("FLOOR_DIV", "FLOOR_MOD")),
    Case("POW", [positive(3, 4), data(4)]),
    Case("POW", [ints(5, 4, low=-5, high=5), given([0, 1, 2, 5])]),
    *(Case(name, [data(3, 1, 4), data(5, 1)]) for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")),
    Case("ATAN2", [data(3, 7), data(3, 7)]),
    Case("ADD_N", [data(2, 3), data(2, 3), data(2, 3)]),
    *(
        Case(name, [ints(6, 5, low=0, high=2), ints(5, low=0, high=2)], out=np.bool_)
        for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    ),
    *(Case(name, [flags(4, 5), flags(5)]) for name in ("LOGICAL_AND", "LOGICAL_OR")),
    Case("LOGICAL_NOT", [flags(9)]),
    Case("BITWISE_XOR", [ints(4, 3), ints(3)]),
    Case("RIGHT_SHIFT", [ints(4, 5, low=-999, high=999), given([0, 3, 31, 40, -2])]),
    Case("SELECT", [flags(3), data(3, 3), data(3, 3)], out=np.float32),
    Case("SELECT_V2", [flags(3), data(3, 3), data(2, 1, 1)], out=np.float32),
    Case("BUCKETIZE", [ints(4, 5)], options("Bucketize", boundaries=[-7.0, 0.0, 3.5]), out=np.int32),
    Case("CAST", [data(17, low=-9, high=9)], out=np.int32),
    Case("CAST", [ints(17, low=-1, high=1)], out=np.bool_),
    Case("CAST", [ints(17, kind=np.int64)], out=np.float32),
    Case("BITCAST", [data(2, 3)], out=np.int32),
    Case("BITCAST", [ints(2, 3, low=-(2**30), high=2**30)], out=np.int8),
    Case("BITCAST", [data(3, 2, kind=np.int16)], out=np.uint32),
    Case("FAKE_QUANT", [data(50)], options("FakeQuant", min=-0.9, max=1.3, numBits=5)),
    Case("DEQUANTIZE", [data(3, 5, kind=np.float16)], out=np.float32),
]

LAYERS = [
    Case("CONV_2D", [data(2, 8, 7, 3), weights(5, 3, 2, 3), weights(5)], window("Conv2D", SAME, 2, 3, Activation.RELU)),
    Case(
        "CONV_2D",
        [data(1, 9, 10, 6), data(4, 2, 3, 3), data(4)],
        window("Conv2D", VALID, 1, 2, dilationHFactor=3, dilationWFactor=2),
    ),
    Case(
        "DEPTHWISE_CONV_2D",
        [data(2, 6, 9, 3), weights(1, 4, 3, 6), weights(6)],
        window("DepthwiseConv2D", SAME, 1, 2, Activation.RELU6, depthMultiplier=2, dilationHFactor=2),
    ),
    Case(
        "CONV_3D",
        [data(1, 4, 5, 6, 2), weights(2, 3, 2, 2, 3), weights(3)],
        window("Conv3D", SAME, 1, 3, strideD=2, dilationHFactor=2),
    ),
    Case(
        "CONV_3D_TRANSPOSE",
        [[1, 4, 3, 8, 3], weights(2, 3, 3, 3, 2), data(1, 2, 3, 4, 2), weights(3)],
        window("Conv3D", SAME, 1, 2, strideD=2),
    ),
    Case(
        "TRANSPOSE_CONV",
        [[2, 9, 8, 4], weights(4, 4, 2, 3), data(2, 5, 3, 3), weights(4)],
        window("TransposeConv", SAME, 2, 3, Activation.RELU),
    ),
    Case("FULLY_CONNECTED", [data(2, 3, 4), weights(5, 6), None], options("FullyConnected")),
    Case(
        "FULLY_CONNECTED",
        [data(2, 3, 7), weights(5, 7), weights(5)],
        options("FullyConnected", keepNumDims=True, fusedActivationFunction=Activation.RELU),
    ),
    Case("BATCH_MATMUL", [data(2, 1, 4, 3), data(3, 4, 5)], options("BatchMatMul", adjX=True)),
    *(
        Case(name, [data(2, 7, 8, 3)], window("Pool2D", padding, 2, 3, activation, filterHeight=3, filterWidth=4))
        for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
        for padding, activation in ((SAME, Activation.NONE), (VALID, Activation.RELU_N1_TO_1))
    ),
    Case("L2_NORMALIZATION", [given([[0, 0, 0], [1, -2, 3]], np.float32)], options("L2Norm")),
    Case(
        "LOCAL_RESPONSE_NORMALIZATION",
        [data(1, 2, 3, 9)],
        options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.75),
        optimized=True,  # The reference kernel leaves out the window's last element.
    ),
    Case("SOFTMAX", [data(2, 3, 11)], options("Softmax", beta=2.5)),
    Case("LOG_SOFTMAX", [data(3, 11, low=-60, high=60)]),
    *(
        Case(f"RESIZE_{name}", [data(2, 5, 6, 2), size], options(table, alignCorners=align, halfPixelCenters=half))
        for name, table in (("BILINEAR", "ResizeBilinear"), ("NEAREST_NEIGHBOR", "ResizeNearestNeighbor"))
        for size, align, half in (([13, 4], 0, 0), ([9, 1], 1, 0), ([3, 15], 0, 1))
    ),
]

RECURRENT = [
    Case("LSTM", [data(2, 3), *lstm_weights(3, 4), state(2, 4), state(2, 4)], options("LSTM", **TANH)),
    Case(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [data(2, 3, 5), *lstm_weights(5, 4, 3, peepholes=True), state(2, 3), state(2, 4)],
        options("UnidirectionalSequenceLSTM", cellClip=0.7, projClip=1.5, **TANH),
    ),
    Case(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [
            data(3, 2, 5),
            *lstm_weights(5, 4, input_gate=False, peepholes=True),
            *(state(2, 4), state(2, 4), None, weights(4), weights(4), weights(4)),
        ],
        options("UnidirectionalSequenceLSTM", timeMajor=True, **TANH),
    ),
    Case(
        "BIDIRECTIONAL_SEQUENCE_LSTM",
        [data(3, 2, 5), *lstm_weights(5, 4), *lstm_weights(5, 4), *[state(2, 4)] * 4, *[None] * 9],
        options("BidirectionalSequenceLSTM", mergeOutputs=True, **TANH),
    ),
    Case("RNN", [data(2, 3), *rnn_weights(2, 3, 4)], options("RNN", fusedActivationFunction=Activation.RELU)),
    Case("UNIDIRECTIONAL_SEQUENCE_RNN", [data(2, 3, 5), *rnn_weights(2, 5, 4)], options("SequenceRNN", **TANH)),
    Case(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        [data(3, 2, 5), *rnn_weights(2, 5, 4), *rnn_weights(2, 5, 3), None, None, None],
        options("BidirectionalSequenceRNN", timeMajor=True, **TANH),
        out=[np.float32] * 2,
    ),
]

REDUCTIONS = [
    *(
        Case(name, [data(2, 3, 4, 5), axes], options("Reducer", keepDims=keep))
        for name, axes, keep in [
            ("MEAN", [1, 2], True),
            ("MEAN", [0, -1, 3], False),
            ("SUM", [0, 1, 2, 3], False),
            ("SUM", np.zeros(0, np.int32), False),
            ("REDUCE_MAX", 2, False),
            ("REDUCE_MIN", [-4, 2], True),
            ("REDUCE_PROD", [1], False),
        ]
    ),
    Case("MEAN", [ints(4, 7), [1]], options("Reducer")),
    *(Case(name, [flags(9, 2), [1]], options("Reducer")) for name in ("REDUCE_ANY", "REDUCE_ALL")),
    Case("ARG_MAX", [ints(3, 9, 2, low=0, high=3), [-2]], options("ArgMax", outputType=TensorType.INT64), np.int64),
    Case("ARG_MIN", [data(3, 9), 1], options("ArgMin", outputType=TensorType.INT32), np.int32),
    Case("CUMSUM", [data(3, 5, 2), 1], options("Cumsum", exclusive=True, reverse=True)),
    Case("CUMSUM", [ints(3, 5), -1], options("Cumsum")),
    Case("TOPK_V2", [ints(3, 12, low=0, high=5), 4], out=[np.int32, np.int32]),
]

MOVEMENT = [
    Case("RESHAPE", [data(2, 3, 4), [4, -1]]),
    Case("RESHAPE", [data(2, 3, 4)], options("Reshape", newShape=[-1, 2, 2])),
    Case("RESHAPE", [data(1, 1), np.zeros(0, np.int32)]),
    Case("RESHAPE", [data(2, 6), given([3, 4])]),
    Case("SQUEEZE", [data(1, 3, 1, 1)], options("Squeeze", squeezeDims=[0, -1])),
    Case("SQUEEZE", [data(1, 3, 1, 2)], options("Squeeze")),
    Case("EXPAND_DIMS", [data(2, 3), -1]),
    Case("TRANSPOSE", [data(2, 3, 4, 1, 5), [4, 0, -2, 2, 1]]),
    Case("CONCATENATION", [data(2, 1, 3), data(2, 0, 3), weights(2, 4, 3)], options("Concatenation", axis=-2)),
    Case("PACK", [data(2, 3), data(2, 3)], options("Pack", valuesCount=2, axis=-1)),
    Case("UNPACK", [data(2, 3, 4)], options("Unpack", num=3, axis=-2), [np.float32] * 3),
    Case("SPLIT", [-1, data(2, 6)], options("Split", numSplits=3), [np.float32] * 3),
    Case("SPLIT_V", [data(7, 2), [2, -1, 1], 0], options("SplitV", numSplits=3), [np.float32] * 3),
    Case("SLICE", [data(4, 5, 6), given([1, 0, 3]), [2, 5, 2]]),
    Case("SLICE", [data(4, 5), given([1, 2]), [-1, 2]]),
    strided(data(5, 6, 7), [4, -9, 1], [0, 99, -1], [-2, 2, 3]),
    strided(data(5, 6, 7), [1, 2, -1], [3, 0, 0], [-1, -1, 1], beginMask=1, endMask=2, shrinkAxisMask=4),
    strided(data(3, 4, 5, 6), [1, 0, 0, 2], [2, 0, 0, 5], [1, 1, 1, 2], ellipsisMask=2, newAxisMask=4),
    strided(data(5, 6), [2], [3], [1], shrinkAxisMask=1),
    strided(data(5, 6), [1, 2], [2, 3], [1, 1], offset=True),
    strided(data(5, 6), [3, 0], [1, 6], [1, 1]),
    Case("REVERSE_V2", [data(2, 3, 4), [1, 2]]),
    Case("TILE", [data(2, 1, 3), [2, 3, 1]]),
    Case("BROADCAST_TO", [data(3, 1), [2, 3, 4]]),
    Case("BROADCAST_ARGS", [given([3, 1]), [2, 1, 4]]),
    Case("PAD", [data(2, 3, 4), [[0, 1], [2, 0], [1, 3]]]),
    Case("PADV2", [data(2, 3), np.array([[1, 1], [0, 2]], np.int64), data(1)]),
    *(Case("MIRROR_PAD", [data(3, 4), [[2, 1], [0, 3]]], options("MirrorPad", mode=mode)) for mode in (0, 1)),
    Case(
        "STABLEHLO_PAD",
        [data(3, 4), data()],
        options("StablehloPad", edgePaddingLow=[1, -1], edgePaddingHigh=[0, 2], interiorPadding=[2, 1]),
    ),
    Case("DILATE", [data(3, 4), [2, 3], 0.5]),
    Case("SPACE_TO_DEPTH", [data(2, 4, 6, 3)], options("SpaceToDepth", blockSize=2)),
    Case("DEPTH_TO_SPACE", [data(2, 2, 3, 18)], options("DepthToSpace", blockSize=3)),
    Case("SPACE_TO_BATCH_ND", [data(2, 5, 4, 3), [2, 3], [[1, 0], [0, 2]]]),
    Case("SPACE_TO_BATCH_ND", [data(2, 5, 3), [3], [[0, 1]]]),
    Case("BATCH_TO_SPACE_ND", [data(12, 3, 2, 3), [2, 3], [[1, 0], [0, 2]]]),
    Case("SHAPE", [data(2, 3, 4)], options("Shape", outType=TensorType.INT64), np.int64),
    Case("RANK", [data(2, 3, 4)], out=np.int32),
    Case("FILL", [[2, 3], data()]),
    Case("ZEROS_LIKE", [ints(2, 3)]),
    Case("RANGE", [given(7), -4, -3]),
    Case("RANGE", [given(0.5, np.float32), 2.1, 0.25]),
]

INDEXING = [
    Case("GATHER", [data(3, 5, 2), ints(2, 4, low=0, high=4)], options("Gather", axis=-2)),
    Case("GATHER", [data(2, 3, 5, 2), ints(2, 4, low=0, high=4)], options("Gather", axis=2, batchDims=1)),
    Case("GATHER", [data(2, 5), ints(2, 3, low=0, high=4, kind=np.int64)], options("Gather", axis=1, batchDims=-1)),
    Case("GATHER_ND", [data(3, 4, 5), ints(2, 3, 2, low=0, high=2)]),
    Case("EMBEDDING_LOOKUP", [ints(6, low=0, high=8), weights(9, 2, 3)], out=np.float32),
    Case("SCATTER_ND", [ints(7, 2, low=0, high=2), data(7, 4), [3, 3, 4]], out=np.float32),
    Case("SPARSE_TO_DENSE", [given([[0, 1], [2, 3]]), [3, 4], data(2), 0.5], options("SparseToDense"), np.float32),
    Case("SEGMENT_SUM", [data(5, 2), given([0, 0, 1, 2, 2])]),
    *(
        Case(f"UNSORTED_SEGMENT_{name}", [data(6, 2), given([2, 0, -1, 2, 3, 0]), 4])
        for name in ("SUM", "PROD", "MAX", "MIN")
    ),
    Case("ONE_HOT", [ints(3, 4, low=-1, high=5), 5, 2.0, -1.0], options("OneHot", axis=1), np.float32),
    Case("ONE_HOT", [ints(3, low=0, high=3), 4, 1, 0], options("OneHot", axis=-1)),
    Case("DYNAMIC_UPDATE_SLICE", [data(3, 6, 4), data(1, 2, 4), given([1, 3, 0])]),
    Case("DYNAMIC_UPDATE_SLICE", [data(4, 6), data(2, 3), given([-1, 9])]),
    Case("REVERSE_SEQUENCE", [data(5, 2, 3), given([0, 5, 3])], options("ReverseSequence", seqDim=0, batchDim=2)),
    Case("MATRIX_DIAG", [data(2, 3)]),
    Case("MATRIX_SET_DIAG", [data(2, 3, 5), data(2, 3)]),
    Case("WHERE", [flags(3, 4, 2)], out=np.int64),
    Case("UNIQUE", [ints(20, low=0, high=6)], options("Unique"), [np.int32] * 2),
    Case("NON_MAX_SUPPRESSION_V4", [data(40, 4), data(40), 30, 0.2, 0.1], out=[np.int32] * 2),
    *(
        Case(
            "NON_MAX_SUPPRESSION_V5", [data(40, 4), data(40), 9, 0.5, 0.1, sigma], out=[np.int32, np.float32, np.int32]
        )
        for sigma in (0.0, 0.3)
    ),
]

CASES = [*ELEMENTWISE, *LAYERS, *RECURRENT, *REDUCTIONS, *MOVEMENT, *INDEXING]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_litert(case, run):
    case.check(run)
