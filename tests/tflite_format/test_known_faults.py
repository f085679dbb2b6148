"""Kinds of fault that other runtimes have shipped, fused and not."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import Padding
from tflite_format.oracle import Case, assert_same, data, litert, weights
from tflite_format.writer import ModelWriter, options


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def test_every_output_survives_fusion_and_reuse(run_each_way):
    model = ModelWriter()
    graph, fixed = model.main, normal(3, 5, seed=2)
    a, b = graph.input("a", (3, 5)), graph.input("b", (3, 5))
    total = graph.apply("ADD", [a, b])
    positive = graph.apply("RELU", [total])
    later = graph.apply("SOFTMAX", [graph.apply("NEG", [positive])], options("Softmax", beta=1.0))
    graph.output(total, positive, a, graph.constant(fixed), total, later)
    feeds = {"a": normal(3, 5), "b": normal(3, 5, seed=1)}
    expected = feeds["a"] + feeds["b"]
    powers = np.exp(-expected.clip(0))
    outputs = [expected, expected.clip(0), feeds["a"], fixed, expected, powers / powers.sum(1, keepdims=True)]
    assert_same(run_each_way(model.bytes(), feeds), outputs)


def test_one_tensor_as_both_operands(run_each_way):
    model, x = ModelWriter(), normal(3, 5)
    graph = model.main
    source = graph.input("x", x.shape)
    graph.output(graph.apply("CONCATENATION", [source, source], options("Concatenation", axis=1)))
    graph.output(graph.apply("MUL", [source, source]))
    assert_same(run_each_way(model.bytes(), {"x": x}), [np.hstack([x, x]), x * x])


def test_one_mask_reaches_every_row_of_every_head(run_each_way):
    model, length = ModelWriter(), 11
    graph = model.main
    mask = np.triu(np.full((1, 1, length, length), -1e9, np.float32), 1)
    feeds = {"q": normal(1, 8, length, 4), "k": normal(1, 8, length, 4, seed=1), "mask": mask}
    q, k, added = (graph.input(name, array.shape) for name, array in feeds.items())
    scores = graph.apply("BATCH_MATMUL", [q, k], options("BatchMatMul", adjY=True))
    graph.output(graph.apply("SOFTMAX", [graph.apply("ADD", [scores, added])], options("Softmax", beta=1.0)))
    assert_same(run_each_way(model.bytes(), feeds), litert(model.bytes(), feeds))


def test_batch_matmul_with_the_second_operand_transposed(run_each_way):
    model, feeds = Case("BATCH_MATMUL", [data(1, 2, 3, 8), data(1, 2, 5, 8)], options("BatchMatMul", adjY=True)).build()
    assert_same(run_each_way(model, feeds), [np.einsum("abik,abjk->abij", *feeds.values())])


def test_nearest_resize_with_half_pixel_centres_doubles_each_pixel(run_each_way):
    settings = options("ResizeNearestNeighbor", halfPixelCenters=True)
    model, feeds = Case("RESIZE_NEAREST_NEIGHBOR", [data(1, 112, 112, 2), [224, 224]], settings).build()
    np.testing.assert_array_equal(run_each_way(model, feeds)[0], feeds["x0"].repeat(2, 1).repeat(2, 2))


@pytest.mark.parametrize(
    ("padding", "before", "after"), [(Padding.SAME, (48, 32), (96, 64)), (Padding.VALID, (4, 4), (10, 10))]
)
def test_transposed_convolution_honours_shape_and_uneven_padding(run_each_way, padding, before, after):
    operands = [[1, *after, 2], weights(2, 3, 3, 3), data(1, *before, 3)]
    model, feeds = Case(
        "TRANSPOSE_CONV", operands, options("TransposeConv", padding=padding, strideH=2, strideW=2)
    ).build()
    outputs = run_each_way(model, feeds)
    assert outputs[0].shape == (1, *after, 2)
    assert_same(outputs, litert(model, feeds))


def test_a_slice_of_size_minus_one_goes_to_the_end(run_each_way):
    model, feeds = Case("SLICE", [data(4, 5, 6), [1, 0, 2], [-1, 3, -1]]).build()
    np.testing.assert_array_equal(run_each_way(model, feeds)[0], feeds["x0"][1:, :3, 2:])


def test_a_batch_equals_single_runs(run_each_way):
    model, x = ModelWriter(), normal(4, 6, 5, 3)
    graph = model.main
    operands = [graph.input("x", (-1, 6, 5, 3)), graph.constant(normal(7, 3, 3, 3)), graph.constant(normal(7))]
    features = graph.apply("CONV_2D", operands, options("Conv2D", strideH=1, strideW=1))
    graph.output(graph.apply("SOFTMAX", [features], options("Softmax", beta=1.0)))
    (together,) = run_each_way(model.bytes(), {"x": x})
    assert_same([together], [np.concatenate([run_each_way(model.bytes(), {"x": each[None]})[0] for each in x])])
    assert_same([together], litert(model.bytes(), {"x": x}))


def test_a_sum_beyond_the_range_of_half_still_gives_the_mean(run_each_way):
    model, tens = ModelWriter(), np.full((1, 112, 112, 32), 10, np.float32)
    graph = model.main
    total = graph.apply("SUM", [graph.input("x", tens.shape), graph.constant([1, 2])], options("Reducer"))
    graph.output(graph.apply("MUL", [total, graph.constant(1 / 112**2)]))
    (mean,) = run_each_way(model.bytes(), {"x": tens}, half=True)
    np.testing.assert_allclose(mean, np.full((1, 32), 10), rtol=2e-3)
