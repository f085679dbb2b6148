"""Early operator sets and attribute combinations that the standard's own tests leave out."""

import numpy as np
import pytest
from onnx_format.onnx_models import Fixed, check, compare, floats, integers, one_node
from onnx_format.stage_driver import run_model

X = floats(2, 3, 4, 5)
CHANNELS = [Fixed(floats(3, seed=seed) ** 2 + 0.1) for seed in range(4)]

CASES = [
    ("Slice", [X], {"starts": [1, -3], "ends": [2**62, -1], "axes": [0, 3], "opset": 9}),
    ("Slice", [X, Fixed([-1, -9]), Fixed([-(2**63), -9]), Fixed([3, 1]), Fixed([-2, -1])], {}),
    ("Slice", [X, Fixed([3]), Fixed([1]), Fixed([2])], {}),
    *(("Slice", [X, Fixed([-2]), Fixed([2**bits - 1]), Fixed([3]), Fixed([-1])], {}) for bits in (31, 63)),
    ("Pad", [X], {"pads": [0, 0, 1, 2, 0, 1, 0, -1], "value": 1.5, "opset": 7}),
    ("Pad", [X], {"pads": [0, 0, 1, 2, 0, 0, 3, 1], "mode": "reflect", "opset": 10}),
    ("Pad", [X, Fixed([1, -1, 2, 2]), None, Fixed([-1, 2])], {"mode": "edge"}),
    ("Clip", [X], {"min": -0.5, "max": 0.2, "opset": 7}),
    ("Clip", [X], {"max": 0.2, "opset": 10}),
    ("Squeeze", [floats(1, 3, 1)], {"axes": [-1], "opset": 11}),
    ("Squeeze", [floats(1, 3, 1)], {}),
    ("Unsqueeze", [X], {"axes": [5, 0], "opset": 11}),
    ("Split", [X], {"axis": 3, "split": [1, 4], "outputs": 2, "opset": 11}),
    ("Split", [X], {"axis": -2, "outputs": 2, "opset": 11}),
    ("SplitToSequence", [X, Fixed(1)], {"axis": 2, "keepdims": 0}),
    ("Reshape", [floats(0, 4, 6), Fixed([-1, 12])], {}),
    ("Reshape", [X, Fixed([0, -1, 0])], {}),
    ("Reshape", [floats(0, 4, 6), np.array([0, -1, 2])], {"allowzero": 1}),
    ("Expand", [floats(3, 1), Fixed([2, 1, 0])], {}),
    ("Tile", [X, Fixed([2, 1, 0, 3])], {}),
    ("Concat", [X, floats(2, 0, 4, 5), X], {"axis": 1}),
    ("TopK", [X], {"k": 2, "axis": 1, "outputs": 2, "opset": 9}),
    ("TopK", [integers(0, 3, 4, 9), Fixed([5])], {"largest": 0, "outputs": 2}),
    *((name, [X], {"axis": 1, "opset": 11}) for name in ("Softmax", "LogSoftmax", "Hardmax")),
    ("Softmax", [X], {"opset": 7}),
    ("LogSoftmax", [integers(0, 2, 4, 5, dtype="f")], {}),
    *(
        (f"Reduce{name}", [np.abs(X)], {"axes": [0, -1], "keepdims": 0, "opset": 11})
        for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
    ),
    *((f"Reduce{name}", [integers(-9, 9, 3, 4, dtype="i"), Fixed([1])], {}) for name in ("Mean", "L2", "Prod")),
    ("ArgMax", [integers(0, 3, 4, 9, dtype="i")], {"axis": -1, "select_last_index": 1}),
    ("BatchNormalization", [X, *CHANNELS], {"epsilon": 0.1, "opset": 7}),
    ("BatchNormalization", [floats(5, 3), *CHANNELS], {"opset": 9}),
    ("BatchNormalization", [X, *[Fixed(floats(3, 4, 5) ** 2)] * 4], {"spatial": 0, "opset": 7, "tolerance": 1e-3}),
    ("BatchNormalization", [X, *CHANNELS], {"outputs": 5, "opset": 9}),
    ("MeanVarianceNormalization", [X], {"across_channels": 1, "opset": 8}),
    ("MeanVarianceNormalization", [X], {"normalize_variance": 0, "opset": 8}),
    *((name, [X], {"alpha": 2.0, "beta": 0.3, "opset": 8}) for name in ("Affine", "ScaledTanh", "ParametricSoftplus")),
    ("Scale", [X], {"scale": 0.3, "opset": 8}),
    ("ImageScaler", [X], {"scale": 0.3, "bias": [1.0, 2.0, 3.0], "opset": 8}),
    ("Crop", [X], {"border": [2, 1, 0, 1], "opset": 8}),
    ("Crop", [X], {"border": [2, 1, 0, 0], "scale": [3, 2], "opset": 8}),
    ("DynamicSlice", [X, Fixed([1]), Fixed([-1]), Fixed([3])], {"opset": 9}),
    ("InstanceNormalization", [floats(2, 3, 7), *CHANNELS[:2]], {"opset": 7}),
    ("GroupNormalization", [floats(2, 6, 7), floats(6), floats(6, seed=1)], {"num_groups": 3}),
    ("SimplifiedLayerNormalization", [X, floats(5)], {"epsilon": 1e-3}),
    ("LRN", [floats(2, 7, 3, 3)], {"size": 5, "alpha": 0.3, "beta": 0.6, "bias": 2.0}),
    ("Dropout", [X], {"ratio": 0.3, "opset": 7}),
    ("PRelu", [X, floats(3, 1, 1)], {"opset": 7}),
    ("Gemm", [floats(4, 3), floats(5, 4), floats(3, 1)], {"transA": 1, "transB": 1, "alpha": 0.5, "opset": 7}),
    ("MatMul", [floats(4), floats(2, 4, 3)], {}),
    ("MatMul", [floats(2, 1, 3, 4), floats(5, 4, 2)], {}),
    ("MatMul", [floats(3, 0), floats(0, 2)], {}),
    *(("Pow", [np.abs(X), Fixed(power, "f")], {}) for power in (0, 0.5, -0.5, 1, 2, 3, 2.5, -1)),
    ("Pow", [floats(3), Fixed([[2]], "f")], {}),
    ("Div", [integers(-20, 20, 30), Fixed(-3)], {}),
    ("Gather", [X, Fixed(-1)], {"axis": 2}),
    ("GatherND", [X, integers(-3, 3, 2, 6, 2)], {"batch_dims": 1}),
    ("Scatter", [floats(3, 4), Fixed([[1], [3]]), floats(2, 1)], {"axis": 1, "opset": 9}),
    ("OneHot", [integers(-6, 6, 3, 4), Fixed(5), Fixed([2, 7], "f")], {"axis": 1, "opset": 11}),
    ("Range", [Fixed(0.1, "f"), Fixed(1.3, "f"), Fixed(0.25, "f")], {}),
    *(("Range", [Fixed(0.1, "f"), Fixed(end, "f"), Fixed(0.2, "f")], {}) for end in (1.3, 1.7, 2.5, 2.9)),
    ("Range", [Fixed(5), Fixed(5), Fixed(2)], {}),
    ("CumSum", [X, Fixed(-2)], {"exclusive": 1, "reverse": 1}),
    ("DFT", [floats(2, 6, 3, 2), Fixed(9)], {"opset": 17}),
    ("DFT", [floats(2, 3, 7, 1)], {"onesided": 1}),
    ("STFT", [floats(2, 50, 1), Fixed(7), floats(12)], {}),
    ("AffineGrid", [floats(2, 2, 3), Fixed([2, 1, 3, 4])], {}),
]


@pytest.mark.parametrize(("operator", "inputs", "options"), CASES, ids=[case[0] for case in CASES])
def test_operator(operator, inputs, options):
    check(operator, *inputs, **options)


@pytest.mark.parametrize(("operator", "expected"), [("ReduceMax", np.float32(3)), ("ArgMin", np.int64(0))])
def test_a_scalar_may_be_reduced_along_an_axis_as_in_pytorch(operator, expected):
    axis = {"axes": [-1]} if operator == "ReduceMax" else {"axis": -1}
    model, feeds = one_node(operator, [np.float32(3)], opset=13, **axis)
    np.testing.assert_array_equal(run_model(model.SerializeToString(), feeds)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("bqc,bchw->bqhw", [(2, 3, 4), (2, 4, 5, 6)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("i,j->ji", [(3,), (4,)]),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        ("iij,jk->k", [(3, 3, 4), (4, 2)]),
        ("ij,ij->", [(3, 4), (3, 4)]),
        ("ij,ij,ij->i", [(3, 4), (1, 4), (3, 4)]),
        ("cb a", [(2, 3, 4)]),
    ],
)
def test_einsum(equation, shapes):
    check("Einsum", *(floats(*shape, seed=at) for at, shape in enumerate(shapes)), equation=equation)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, np.int32([5, 2, 4]), np.int32([0, 3, 0])], ids=["full", "ragged", "empty"])
@pytest.mark.parametrize(
    ("operator", "options"),
    [
        ("RNN", {}),
        ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", {"clip": 0.8}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"clip": 0.8}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {"activations": ["HardSigmoid", "Softsign", "Tanh"], "activation_alpha": [0.3], "activation_beta": [0.4]},
        ),
    ],
    ids=str,
)
def test_recurrent(operator, options, lengths, direction):
    ways, gates = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[operator]
    weights = [Fixed(floats(ways, *shape) / 2) for shape in [(gates * 4, 6), (gates * 4, 4), (gates * 8,)]]
    state = [floats(ways, 3, 4), floats(ways, 3, 4, seed=1), floats(ways, 12)][: 3 if operator == "LSTM" else 1]
    options = {name: value * ways if isinstance(value, list) else value for name, value in options.items()}
    options |= {"hidden_size": 4, "direction": direction, "outputs": 2 + (operator == "LSTM")}
    check(operator, floats(5, 3, 6), *weights, lengths, *state, **options)


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred):
    boxes, scores = np.abs(floats(2, 200, 4)), floats(2, 3, 200)
    inputs = [boxes, scores, Fixed([30]), Fixed([0.3], "f"), Fixed([0.1], "f")]
    compare(*one_node("NonMaxSuppression", inputs, center_point_box=centred))


@pytest.mark.parametrize("options", [{"sorted": 0}, {"sorted": 0, "axis": 0}, {"axis": -1}], ids=str)
def test_unique(options):
    compare(*one_node("Unique", [integers(0, 2, 9, 3)], outputs=4, **options))


def test_real_bins_have_no_imaginary_part():
    model, feeds = one_node("STFT", [floats(1, 60, 1), Fixed(5), floats(20)])
    (spectrum,) = run_model(model.SerializeToString(), feeds)
    frames = np.lib.stride_tricks.sliding_window_view(feeds["x0"].ravel().astype(float), 20)[::5]
    np.testing.assert_allclose(spectrum[0] @ [1, 1j], np.fft.rfft(frames * feeds["x2"]), atol=1e-5)
    assert not spectrum[0, :, [0, 10], 1].any()
