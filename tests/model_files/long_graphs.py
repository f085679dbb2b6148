"""Graphs of any number of nodes, in either format, with their results in NumPy.

A shape is a function of a writer, the input and the count of nodes. It gives the outputs.
"""

import functools

import numpy as np
from core.onnx_builder import OnnxBuilder
from tflite_format.writer import ModelWriter, options

X = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32)


class _Onnx:
    def __init__(self):
        self.builder = OnnxBuilder()
        node = self.builder.node
        self.input = self.builder.feed(X, name="x")
        self.add, self.mul, self.tanh = (functools.partial(node, name) for name in ("Add", "Mul", "Tanh"))
        self.dense = lambda x, weights: node("MatMul", x, weights)
        self.transpose = lambda x: node("Transpose", x)
        self.flip = lambda x: node("Slice", x, [-1], [-99], [0], [-1])
        self.reshape = lambda x, shape: node("Reshape", x, shape)
        self.join = lambda parts: node("Concat", *parts, axis=0)
        self.constant = self.builder.stored
        self.unique = lambda x: node("Unique", x, sorted=0)

    def finish(self, outputs):
        return self.builder.model(*outputs)


class _TFLite:
    def __init__(self):
        self.model = ModelWriter()
        graph = self.graph = self.model.main
        self.input, self.constant = graph.input("x", X.shape), graph.constant

        def node(operator, *operands, settings=None):
            inputs = [each if type(each) is int else graph.constant(each) for each in operands]
            return graph.apply(operator, inputs, settings)

        self.add, self.mul, self.tanh = (functools.partial(node, name) for name in ("ADD", "MUL", "TANH"))
        self.dense = lambda x, weights: node("FULLY_CONNECTED", x, weights.T, settings=options("FullyConnected"))
        self.transpose = lambda x: node("TRANSPOSE", x, [1, 0])
        self.flip = lambda x: node("REVERSE_V2", x, [0])
        self.reshape = lambda x, shape: node("RESHAPE", x, shape)
        self.join = lambda parts: node("CONCATENATION", *parts, settings=options("Concatenation"))

    def unique(self, x):
        results = [self.graph.tensor(), self.graph.tensor(np.int32)]
        self.graph.operator("UNIQUE", [x], results)
        return results[0]

    def finish(self, outputs):
        self.graph.output(*outputs)
        return self.model.bytes()


class _NumPy:
    input = X.astype(np.float64)
    add, mul, tanh, dense, transpose, flip, reshape, join, constant = map(
        staticmethod,
        (np.add, np.multiply, np.tanh, np.matmul, np.transpose, np.flipud, np.reshape, np.concatenate, np.array),
    )

    def unique(self, x):
        return x[np.sort(np.unique(x, return_index=True)[1])]


def _step(count):
    """Numbers that differ, so that no two nodes are the same."""
    return np.float32(count % 997 / 9970 + count * 1e-6)


def elementwise_chain(w, x, count):
    for at in range(count // 2):
        x = w.tanh(w.add(x, _step(at)))
    return [x]


def movement_chain(w, x, count):
    for _ in range(count // 4):
        x = w.reshape(w.flip(w.reshape(w.transpose(x), [4, 16])), [8, 8])
    return [x]


def constant_chain(w, x, count):
    """Too large to be computed while tracing."""
    weights = w.constant(np.resize(X, (64, 8, 8)))
    return [w.add(x, elementwise_chain(w, weights, count)[0])]


def residual_blocks(w, x, count):
    rng = np.random.default_rng(1)
    for _ in range(count // 5):
        first, second = rng.standard_normal((2, 8, 8), np.float32) / 10
        x = w.tanh(w.add(x, w.dense(w.tanh(w.dense(x, first)), second)))
    return [x]


def fan_out(w, x, count):
    """Every branch reads the input, and one node reads every branch."""
    return [w.join([w.tanh(w.add(x, _step(at))) for at in range(count // 2)])]


def many_outputs(w, x, count):
    rng = np.random.default_rng(2)
    return [w.tanh(w.dense(x, rng.standard_normal((8, 8), np.float32))) for _ in range(count // 2)]


def many_stages(w, x, count):
    """The host has to act at every fourth node."""
    x = w.reshape(x, [64])
    for _ in range(count // 4):
        x = w.unique(w.flip(w.mul(w.mul(x, np.float32(2)), np.float32(-0.5))))
    return [x]


SHAPES = (elementwise_chain, movement_chain, constant_chain, residual_blocks, fan_out, many_outputs, many_stages)
WRITERS = {"onnx": _Onnx, "tflite": _TFLite}


def built(format, shape, count):
    """The file, whose input is "x"."""
    writer = WRITERS[format]()
    return writer.finish(shape(writer, writer.input, count))


def expected(shape, count):
    return shape(_NumPy(), _NumPy.input, count)
