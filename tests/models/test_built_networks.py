"""A small residual network in TFLite's float, int8 and hybrid forms, against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation
from ai_edge_litert.schema_py_generated import Padding
from tflite_format.oracle import assert_same, litert
from tflite_format.writer import FLOAT, ModelWriter, Type, options

from clinfer import Session

SIDE, BATCH = 16, 3
RELU = {"fusedActivationFunction": Activation.RELU}


class Network:
    """Seeded layers whose activations stay near 1, so that one scale suits each int8 tensor."""

    def __init__(self, form):
        self.form, self.random, self.model = form, np.random.default_rng(0), ModelWriter()
        self.graph, self.types = self.model.main, {}

    def activations(self, positive=False):
        scale = self.random.uniform(0.04, 0.05)
        signed = Type(np.int8, scale / 2, -128) if positive else Type(np.int8, scale, int(self.random.integers(-9, 9)))
        return signed if self.form == "int8" else FLOAT

    def apply(self, operator, inputs, settings, kind):
        result = self.graph.apply(operator, inputs, settings, kind)
        self.types[result] = kind
        return result

    def layer(self, operator, x, shape, settings, axis=0):
        weights = self.random.standard_normal(shape) * np.sqrt(shape[axis] / np.prod(shape))
        bias = self.random.standard_normal(shape[axis]) / 4
        stored = [(weights.astype(np.float32), FLOAT), (bias.astype(np.float32), FLOAT)]
        if self.form != "float":
            others = None if operator == "FULLY_CONNECTED" else tuple(set(range(4)) - {axis})
            scales = np.abs(weights).max(others, keepdims=True) / 127
            stored[0] = (np.rint(weights / scales).astype(np.int8), Type(np.int8, scales.ravel(), 0, axis))
        if self.form == "int8":
            scales = scales.ravel() * self.types[x].scale
            stored[1] = (np.rint(bias / scales).astype(np.int32), Type(np.int32, scales))
        kind = self.activations(settings.fusedActivationFunction == Activation.RELU)
        return self.apply(operator, [x, *(self.graph.constant(*each) for each in stored)], settings, kind)

    def conv(self, x, shape, stride=1, **more):
        window = options("Conv2D", padding=Padding.SAME, strideH=stride, strideW=stride, **more)
        return self.layer("CONV_2D", x, shape, window)

    def build(self):
        """The file and inputs for it. Its outputs are the last feature map, the logits and the probabilities."""
        kind = self.activations()
        x = self.graph.input("picture", (-1, SIDE, SIDE, 3), kind)
        self.types[x] = kind
        x = self.conv(x, (16, 3, 3, 3), **RELU)
        x = self.apply("ADD", [x, self.conv(x, (16, 3, 3, 16))], options("Add", **RELU), self.activations(True))
        window = options("DepthwiseConv2D", padding=Padding.SAME, strideH=2, strideW=2, depthMultiplier=1, **RELU)
        x = self.layer("DEPTHWISE_CONV_2D", x, (1, 3, 3, 16), window, axis=3)
        features = self.conv(x, (40, 1, 1, 16), **RELU)
        pool = options("Pool2D", padding=Padding.VALID, strideH=4, strideW=4, filterHeight=4, filterWidth=4)
        x = self.apply("AVERAGE_POOL_2D", [features], pool, self.types[features])
        logits = self.layer("FULLY_CONNECTED", x, (10, 160), options("FullyConnected"))
        probability = Type(np.int8, 1 / 256, -128) if self.form == "int8" else FLOAT
        self.graph.output(features, logits, self.apply("SOFTMAX", [logits], options("Softmax", beta=1.0), probability))

        picture = self.random.standard_normal((BATCH, SIDE, SIDE, 3))
        if self.form == "int8":
            picture = np.rint(picture / kind.scale + kind.zero_point).clip(-128, 127)
        return self.model.bytes(), {"picture": picture.astype(kind.dtype)}


@pytest.mark.parametrize(
    ("form", "precision", "tolerance"),
    [
        ("float", "fp32", 1e-4),
        ("float", "fp16", 1e-2),
        ("int8", "fp32", 0),
        ("hybrid", "fp32", 1e-2),  # A last bit can move a value into the next step, when it is quantized on the fly.
    ],
)
def test_matches_litert(context, form, precision, tolerance):
    model, feeds = Network(form).build()
    wanted = litert(model, feeds)
    assert all(len(np.unique(each)) > 10 for each in wanted), "the network must not saturate"
    with Session(model, context, precision, ["fused"]) as session:
        assert_same(list(session.run(feeds).values()), wanted, tolerance)
