"""Kinds of fault that other runtimes have shipped, in ONNX."""

import numpy as np
import pytest
from core.harness import assert_close
from core.onnx_builder import OnnxBuilder, oracle

from clinfer import Session


@pytest.fixture(params=["fused", "layered"])
def check(request, context):
    """Compares with ONNX Runtime, twice over in case a run spoils the next. Gives the outputs in order."""

    def run(m, *outputs):
        model = m.model(*outputs)
        with Session(model, context, backends=[request.param]) as session:
            for _ in range(2):
                got = session.run(m.feeds)
                for name, wanted in oracle(model)(m.feeds).items():
                    assert_close(got[name], wanted, 2e-5, name)
        return list(got.values())

    return run


def test_outputs_survive_fusion_and_reuse(check):
    m = OnnxBuilder()
    a = m.floats(5, 7)
    total = m.node("Add", a, m.floats(5, 7))
    later = rectified = m.node("Relu", total)
    for _ in range(3):
        later = m.node("MatMul", later, m.normal(7, 7))
    aliases = m.node("Identity", total), m.node("Reshape", total, [35]), m.node("Reshape", a, [7, 5])
    check(m, total, rectified, later, a, m.stored(m.normal(3)), *aliases)


def test_one_tensor_as_both_operands(check):
    m = OnnxBuilder()
    x = m.floats(2, 3, 5)
    check(m, m.node("Concat", x, x, axis=1), m.node("Mul", x, x))


def test_a_mask_reaches_every_head(check):
    m = OnnxBuilder()
    scores = m.node("MatMul", m.floats(1, 8, 11, 4), m.node("Transpose", m.floats(1, 8, 11, 4), perm=[0, 1, 3, 2]))
    mask = m.feed(np.where(np.tri(11), m.normal(1, 1, 11, 11), np.float32(-1e4)))
    weights = m.node("Softmax", m.node("Add", scores, mask))
    check(m, weights)
    check(m, m.node("MatMul", weights, m.floats(1, 8, 11, 4)))


def test_batched_product_with_a_transposed_operand(check):
    m = OnnxBuilder()
    product = m.node("MatMul", m.floats(1, 2, 3, 8), m.node("Transpose", m.floats(1, 2, 5, 8), perm=[0, 1, 3, 2]))
    assert check(m, product)[0].shape == (1, 2, 3, 5)


def test_nearest_resize_doubles_each_pixel(check):
    m = OnnxBuilder()
    x = m.floats(1, 2, 112, 112)
    (y,) = check(m, m.node("Resize", x, "", "", [1, 2, 224, 224], coordinate_transformation_mode="half_pixel"))
    np.testing.assert_array_equal(y, m.feeds[x].repeat(2, 2).repeat(2, 3))


@pytest.mark.parametrize(
    ("size", "attrs", "result"),
    [
        ((48, 32), {"auto_pad": "SAME_UPPER"}, (96, 64)),
        ((48, 32), {"auto_pad": "SAME_LOWER"}, (96, 64)),
        ((4, 4), {"output_shape": [10, 10]}, (10, 10)),
    ],
)
def test_transposed_convolution_pads_unevenly(check, size, attrs, result):
    m = OnnxBuilder()
    y = m.node("ConvTranspose", m.floats(1, 3, *size), m.normal(3, 2, 3, 3), m.normal(2), strides=[2, 2], **attrs)
    assert check(m, y)[0].shape == (1, 2, *result)


def test_slice_to_the_end(check):
    m = OnnxBuilder()
    x = m.floats(4, 9)
    (y,) = check(m, m.node("Slice", x, [1, 2], [2**63 - 1, -1]))
    np.testing.assert_array_equal(y, m.feeds[x][1:, 2:-1])


def test_a_batch_equals_single_runs(check):
    m = OnnxBuilder()
    x = m.feed(m.normal(4, 3, 6, 5), ("batch", 3, 6, 5))
    y = m.node("Softmax", m.node("Conv", x, m.normal(7, 3, 3, 3) / 5), axis=1)
    pictures, (together,) = m.feeds[x], check(m, y)
    for at in range(4):
        m.feeds[x] = pictures[at : at + 1]
        assert_close(check(m, y)[0], together[at : at + 1], 1e-5)
