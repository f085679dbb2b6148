"""Custom operators. LiteRT has kernels for only some, so the others are compared with plain loops."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers
from tflite_format.oracle import Case, assert_same, data, given, weights

SAME, VALID = 1, 2


def pool_struct(padding, strides, window):
    return struct.pack("<10i", padding, *strides[::-1], *window[::-1], 0, 0, 0, 0, 0)


@pytest.mark.parametrize(("padding", "size", "extents"), [(SAME, 2, (8, 12)), (SAME, 3, (8, 12)), (VALID, 3, (9, 13))])
def test_transposed_convolution_with_bias(run, padding, size, extents):
    operands, settings = [data(1, 4, 6, 3), weights(2, size, size, 3), weights(2)], struct.pack("<3i", padding, 2, 2)
    Case("Convolution2DTransposeBias", operands, settings, shape=(1, *extents, 2), optimized=True).check(run)


@pytest.mark.parametrize("padding", [SAME, VALID])
@pytest.mark.parametrize(
    ("window", "strides"), [((2, 2), (2, 2)), ((3, 4), (2, 2)), ((5, 2), (3, 1)), ((1, 2), (2, 3))]
)
def test_transposed_convolution_crops_as_mediapipe_does(run, padding, window, strides):
    operands = [data(2, 5, 7, 3), data(2, *window, 3), data(2)]
    model, feeds = Case("Convolution2DTransposeBias", operands, struct.pack("<3i", padding, *strides[::-1])).build()
    x, kernel, bias = feeds.values()
    last = np.array(x.shape[1:3]) - 1
    whole = np.zeros((2, *(last * strides + window), 2)) + bias
    for row, column in np.ndindex(x.shape[1:3]):
        top, left = row * strides[0], column * strides[1]
        whole[:, top : top + window[0], left : left + window[1]] += np.einsum(
            "bc,oyxc->byxo", x[:, row, column], kernel
        )
    cropped = np.maximum(window - last % strides - 1, 0) * (padding == SAME)
    (top, left), (height, width) = cropped // 2, whole.shape[1:3] - cropped
    if (padding, window) == (SAME, (2, 2)):
        assert height == 9
    assert_same(run(model, feeds), [whole[:, top : top + height, left : left + width].astype(np.float32)])


def test_pooling_remembers_the_first_maximum(run):
    x = np.random.default_rng(0).integers(-4, 0, (2, 5, 7, 3)).astype(np.float32)
    settings = pool_struct(SAME, (2, 3), (3, 4))
    model, feeds = Case("MaxPoolingWithArgmax2D", [given(x, np.float32)], settings, [np.float32] * 2).build()
    padded = np.pad(x, [(0, 0), (1, 1), (1, 2), (0, 0)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 4), (1, 2))[:, ::2, ::3].reshape(2, 3, 3, 3, 12)
    assert_same(run(model, feeds), [windows.max(-1), (windows.argmax(-1) + 0.1).astype(np.float32)])


def test_unpooling_puts_each_value_at_its_place(run):
    operands = [data(2, 3, 4, 2), data(2, 3, 4, 2, low=0, high=5.9)]
    model, feeds = Case("MaxUnpooling2D", operands, pool_struct(SAME, (2, 3), (2, 3))).build()
    x, places = feeds.values()
    expected = np.zeros((2, 6, 12, 2), np.float32)
    for (batch, row, column, channel), value in np.ndenumerate(x):
        down, across = divmod(int(places[batch, row, column, channel]), 3)
        expected[batch, 2 * row + down, 3 * column + across, channel] = value
    assert_same(run(model, feeds), [expected])


def test_resampler_is_bilinear_with_zeros_outside(run):
    model, feeds = Case("Resampler", [data(2, 4, 5, 3), data(2, 6, 7, 2, low=-2, high=6)]).build()
    picture, points = feeds.values()
    across, down = ((1 - abs(points[..., axis, None] - np.arange(n))).clip(0) for axis, n in ((0, 5), (1, 4)))
    assert_same(run(model, feeds), [np.einsum("bijy,bijx,byxc->bijc", down, across, picture).astype(np.float32)])


@pytest.mark.parametrize(("name", "combine"), [("MaxPool3D", np.nanmax), ("AveragePool3D", np.nanmean)])
def test_3d_pools(run, name, combine):
    settings = {"data_format": "NDHWC", "padding": "SAME", "ksize": [1, 2, 3, 2, 1], "strides": [1, 2, 1, 3, 1]}
    model, feeds = Case(name, [data(2, 5, 4, 6, 3)], bytes(flexbuffers.Dumps(settings))).build()
    padded = np.pad(feeds["x0"], [(0, 0), (0, 1), (1, 1), (0, 0), (0, 0)], constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3, 2), (1, 2, 3))[:, ::2, :, ::3]
    assert_same(run(model, feeds), [combine(windows, (-3, -2, -1))])


@pytest.mark.parametrize("regular", [False, True])
def test_detection_post_process(run, regular):
    settings = {"max_detections": 8, "max_classes_per_detection": 1, "detections_per_class": 3, "num_classes": 4}
    settings |= {"nms_score_threshold": 0.4, "nms_iou_threshold": 0.3, "use_regular_nms": regular}
    settings |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    operands = [data(1, 60, 4), data(1, 60, 5, low=0, high=1), weights(60, 4, low=0.2, high=0.8)]
    Case("TFLite_Detection_PostProcess", operands, bytes(flexbuffers.Dumps(settings)), [np.float32] * 4).check(run)
