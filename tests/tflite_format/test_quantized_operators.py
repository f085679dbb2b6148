"""Integer and hybrid operators against LiteRT's reference kernels: equal to the bit, unless a case says otherwise."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation
from ai_edge_litert.schema_py_generated import Padding, TensorType
from tflite_format.oracle import Case, data, given, state, weights
from tflite_format.writer import Type, options

SAME, VALID = Padding.SAME, Padding.VALID
RELU6 = {"fusedActivationFunction": Activation.RELU6}


def steps(dtype, scale, centre=0):
    """`centre` is how far the zero point is from the middle of the type's range."""
    return Type(dtype, scale, centre + (128 if dtype == np.uint8 else 0))


def per_channel(count, axis):
    return Type(np.int8, np.linspace(0.002, 0.011, count), 0, axis)


def filters(*shape, kind):
    return weights(*shape, kind=kind, low=1 if kind.dtype == np.uint8 else -127, high=np.iinfo(kind.dtype).max)


def biases(count, x, kind):
    return weights(count, kind=Type(np.int32, x.scale * np.asarray(kind.scale)), low=-9000, high=9000)


def window(table, padding, down, across, **more):
    return options(table, padding=padding, strideH=down, strideW=across, **more)


def layers(dtype, weight_type):
    x, y = steps(dtype, 0.023, -19), steps(dtype, 0.061, -40)
    first, last = weight_type(6, 0), weight_type(6, 3)
    return [
        Case(
            "CONV_2D",
            [data(2, 19, 18, 3, kind=x), filters(6, 3, 2, 3, kind=first), biases(6, x, first)],
            window("Conv2D", SAME, 2, 1, dilationWFactor=2, **RELU6),
            y,
        ),
        Case(
            "DEPTHWISE_CONV_2D",
            [data(2, 19, 18, 3, kind=x), filters(1, 3, 3, 6, kind=last), biases(6, x, last)],
            window("DepthwiseConv2D", SAME, 1, 2, depthMultiplier=2),
            y,
        ),
        Case(
            "TRANSPOSE_CONV",
            [[1, 18, 16, 6], filters(6, 3, 3, 4, kind=first), data(1, 9, 8, 4, kind=x), biases(6, x, first)],
            window("TransposeConv", SAME, 2, 2),
            y,
        ),
        Case(
            "FULLY_CONNECTED",
            [data(700, 13, kind=x), filters(6, 13, kind=first), biases(6, x, first)],
            options("FullyConnected"),
            y,
        ),
    ]


def either_sign(dtype):
    x, other, y = steps(dtype, 0.047, 11), steps(dtype, 0.019, -30), steps(dtype, 0.059, -7)
    every = given(np.arange(256).astype(dtype), x)
    pair = [data(40, 1, 9, kind=x), data(7, 9, kind=other)]
    picture = data(2, 9, 8, 5, kind=x)
    probability = steps(dtype, 1 / 256, -128)
    return [
        Case("ADD", pair, options("Add", **RELU6), y),
        Case("SUB", pair, options("Sub"), y),
        Case("MUL", pair, options("Mul"), y),
        Case("PRELU", [picture, weights(1, 1, 5, kind=other)], out=y),
        Case("MAXIMUM", [data(9, 4, kind=x), data(4, kind=x)]),
        Case("GREATER", pair, out=np.bool_),
        *(Case(name, [every], out=other) for name in ("RELU", "RELU6", "RELU_N1_TO_1", "HARD_SWISH")),
        Case("HARD_SWISH", [given(np.arange(256).astype(dtype), steps(dtype, 0.004))], out=steps(dtype, 0.003)),
        Case("LEAKY_RELU", [every], options("LeakyRelu", alpha=0.2), y),
        Case("LOGISTIC", [every], out=probability),
        Case("TANH", [every], out=steps(dtype, 1 / 128)),
        Case("SOFTMAX", [data(3000, 7, kind=x)], options("Softmax", beta=0.8), probability),
        Case("SOFTMAX", [data(30, 300, kind=steps(dtype, 0.003))], options("Softmax", beta=1.0), probability),
        Case("SOFTMAX", [data(30, 9, kind=steps(dtype, 0.7))], options("Softmax", beta=1.0), probability),
        # Not at the zero point, where LiteRT's quotient is the lowest value.
        Case(
            "DIV", [data(50, 3, kind=x, low=20, high=127), given([3, 70, 120], other)], options("Div"), y, tolerance=1
        ),
        Case("LOG_SOFTMAX", [data(50, 7, kind=x)], out=steps(dtype, 1 / 16, 127), tolerance=1),
        Case("L2_NORMALIZATION", [data(50, 7, kind=x)], options("L2Norm"), steps(dtype, 1 / 128), tolerance=1),
        Case("AVERAGE_POOL_2D", [picture], window("Pool2D", SAME, 2, 1, filterHeight=3, filterWidth=2)),
        Case("MAX_POOL_2D", [picture], window("Pool2D", SAME, 2, 1, filterHeight=3, filterWidth=2, **RELU6)),
        Case("MEAN", [data(9, 5, 7, 30, kind=x), [1, 2]], options("Reducer", keepDims=True), other),
        Case("MEAN", [data(900, 6, kind=x), [1]], options("Reducer")),
        Case("SUM", [data(900, 3, kind=x), [1]], options("Reducer"), y),
        Case("REDUCE_MAX", [picture, [1]], options("Reducer")),
        Case("ARG_MAX", [picture, 3], options("ArgMax", outputType=TensorType.INT32), np.int32),
        Case("PAD", [picture, [[0, 0], [1, 2], [2, 0], [0, 1]]]),
        Case("RESIZE_NEAREST_NEIGHBOR", [picture, [13, 5]], options("ResizeNearestNeighbor", halfPixelCenters=True)),
        *(
            Case("RESIZE_BILINEAR", [picture, [22, 5]], options("ResizeBilinear", **mode), None, int(dtype == np.uint8))
            for mode in ({"halfPixelCenters": True}, {"alignCorners": True})
        ),
        Case("QUANTIZE", [data(999, low=-9, high=9)], out=x),
        Case("QUANTIZE", [every], out=steps(np.int8, 0.031, 5)),
        Case("QUANTIZE", [every], out=steps(np.uint8, 0.047, 11)),
        Case("DEQUANTIZE", [every], out=np.float32),
    ]


def signed_only():
    x, other, y = steps(np.int8, 0.047, 11), steps(np.int8, 0.019, -30), steps(np.int8, 0.21, -7)
    every, above_zero = given(np.arange(256).astype(np.int8), x), given(np.arange(12, 128), x)
    return [
        Case("BATCH_MATMUL", [data(3, 40, 9, kind=x), data(30, 9, kind=other)], options("BatchMatMul", adjY=True), y),
        Case("SQUARED_DIFFERENCE", [data(90, 9, kind=x), data(9, kind=other)], out=y),
        *(Case(name, [every], out=other) for name in ("ABS", "ELU", "EXP")),
        Case("GELU", [every], options("Gelu"), other),
        *(Case(name, [above_zero], out=other, tolerance=1) for name in ("SQRT", "RSQRT")),
        Case("REDUCE_PROD", [data(20, 3, kind=x), [1]], options("Reducer"), Type(np.int8, 0.5), tolerance=1),
        Case("QUANTIZE", [data(3, 5, 4)], out=per_channel(5, 1), shape=(3, 5, 4)),
        Case("DEQUANTIZE", [data(3, 5, 4, kind=per_channel(5, 1))], out=np.float32),
        # Scales that are powers of two make many exact halves.
        *(
            Case(name, [data(*shape, kind=Type(np.int8, 0.5)), given(kernel, Type(np.int8, 0.5)), bias], table, y)
            for y, bias in [(Type(np.int8, 1.0), given([0], Type(np.int32, 0.25)))]
            for name, shape, kernel, table in [
                ("FULLY_CONNECTED", (300, 1), [[1]], options("FullyConnected")),
                ("CONV_2D", (1, 300, 1, 1), [[[[1]]]], window("Conv2D", VALID, 1, 1)),
            ]
        ),
    ]


def sixteen_bits():
    x, y, kernel = Type(np.int16, 1e-4), Type(np.int16, 9e-4), per_channel(4, 0)
    bias = weights(4, kind=Type(np.int64, 1e-4 * kernel.scale), low=-90000, high=90000)
    operands = [data(1, 6, 5, 3, kind=x), filters(4, 2, 2, 3, kind=kernel), bias]
    return [
        Case("CONV_2D", operands, window("Conv2D", SAME, 1, 1), y, tolerance=1),
        Case("ADD", [data(50, kind=x), data(50, kind=y)], options("Add", potScaleInt16=False), y),
        Case("MUL", [data(50, kind=x), data(50, kind=x)], options("Mul"), y),
        Case("QUANTIZE", [data(50, kind=x)], out=steps(np.int8, 0.03, 4)),
    ]


def hybrid():
    whole, picture = Type(np.int8, 0.007), data(2, 7, 6, 3, low=-1, high=3)
    gates = [*[filters(4, 5, kind=whole)] * 4, *[filters(4, 4, kind=whole)] * 4, *[None] * 3, *[weights(4)] * 4]
    return [
        *(
            Case(
                "CONV_2D", [picture, filters(4, 3, 3, 3, kind=kind), weights(4)], window("Conv2D", SAME, 1, 2, **RELU6)
            )
            for kind in (whole, per_channel(4, 0))
        ),
        Case(
            "TRANSPOSE_CONV",
            [[2, 14, 12, 4], filters(4, 3, 3, 3, kind=per_channel(4, 0)), picture, weights(4)],
            options("TransposeConv", padding=SAME, strideH=2, strideW=2),
            out=np.float32,
        ),
        Case(
            "DEPTHWISE_CONV_2D",
            [picture, filters(1, 3, 3, 3, kind=per_channel(3, 3)), weights(3)],
            window("DepthwiseConv2D", SAME, 1, 1, depthMultiplier=1),
        ),
        *(
            Case(
                "FULLY_CONNECTED",
                [data(3, 20, low=-1, high=3), filters(5, 20, kind=kind), weights(5)],
                options("FullyConnected", asymmetricQuantizeInputs=asymmetric),
            )
            for kind, asymmetric in ((whole, False), (whole, True), (per_channel(5, 0), True))
        ),
        Case(
            "FULLY_CONNECTED",
            [given(np.zeros((1, 4)), np.float32), filters(5, 4, kind=whole), weights(5)],
            options("FullyConnected", asymmetricQuantizeInputs=True),
        ),
        Case(
            "FULLY_CONNECTED",
            [data(3, 20), weights(5, 20, kind=Type(np.uint8, 0.007), low=129, high=255), weights(5)],
            options("FullyConnected"),
        ),
        Case("BATCH_MATMUL", [data(2, 3, 20), filters(20, 5, kind=whole)], options("BatchMatMul")),
        *(
            Case("EMBEDDING_LOOKUP", [given([3, 0, 3]), filters(5, 4, kind=kind)], out=np.float32)
            for kind in (whole, per_channel(5, 0))
        ),
        Case(
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            [data(2, 3, 5), *gates, None, None, state(2, 4), state(2, 4)],
            options("UnidirectionalSequenceLSTM", fusedActivationFunction=Activation.TANH),
            tolerance=0.02,
        ),
    ]


CASES = [
    *layers(np.int8, per_channel),
    *layers(np.int8, lambda count, axis: Type(np.int8, 0.006)),
    *layers(np.uint8, lambda count, axis: Type(np.uint8, 0.006, 117)),
    *either_sign(np.int8),
    *either_sign(np.uint8),
    *signed_only(),
    *sixteen_bits(),
    *hybrid(),
    Case(
        "CONCATENATION",
        [data(9, 3, kind=steps(np.uint8, 0.02, 9)), data(9, 20, kind=steps(np.uint8, 0.033))],
        options("Concatenation", axis=1),
        tolerance=1,
    ),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_litert(case, run):
    case.check(run)
