"""Each converter with free dimensions: one executable, no pin, and ONNX Runtime's results at every shape."""

import numpy as np
import pytest
from onnx_format.free_dimensions import SIZES, run_all
from onnx_format.onnx_models import Fixed, assert_close, floats, integers, one_node, oracle

MS = "com.microsoft."
POOL = {"kernel_shape": [3, 2], "strides": [2, 2]}
SAME = {"auto_pad": "SAME_UPPER"}
HEADS = {"q_num_heads": 4, "kv_num_heads": 2, "opset": 23}


def stored(*shape):
    return Fixed(floats(*shape))


def picture(*others):
    return lambda n, h, w: [floats(n, 4, h, w), *others]


def resized(*scales):
    return picture(None, Fixed([1, 1, *scales], "f"))


def to_sizes(n, h, w):
    return [floats(n, 4, h, w), None, None, np.array([w, 2 * h - 1])]


def flags(*shape):
    return integers(0, 2, *shape).astype(bool) | (np.arange(shape[-1]) == 0)


def cache(n, past):
    return [floats(n, 2, past, 8, seed=seed) for seed in (1, 2)]


def grouped_query(n, h, w):
    projections = [floats(1, h, 32), floats(1, h, 16), floats(1, h, 16, seed=1)]
    return [*projections, *cache(1, w), np.array([h + w - 1], "i"), np.array(h + w, "i")]


def boxes(n, h, w):
    starts = np.abs(floats(w, 2)) * 3
    return [
        floats(n, 4, h, w),
        np.concatenate([starts, starts + np.abs(floats(w, 2, seed=1)) * 5], 1),
        integers(0, n, w),
    ]


def case(operator, inputs, built=False, **attrs):
    """Those marked as `built` also run on the device."""
    return operator, inputs, attrs, built


CASES = [
    case("Conv", picture(stored(6, 4, 3, 3)), strides=[2, 2], built=True, **SAME),
    case("Conv", picture(stored(4, 1, 2, 1)), strides=[3, 2], group=4, auto_pad="SAME_LOWER", built=True),
    case("Conv", lambda n, h, w: [floats(n, 4, w), stored(4, 4, 5)], dilations=[3], pads=[6, 6]),
    case("ConvTranspose", picture(stored(4, 2, 3, 4)), strides=[2, 2], pads=[1, 1, 1, 1], output_padding=[1, 0]),
    case("ConvTranspose", picture(stored(4, 2, 3, 3)), strides=[2, 2], built=True, **SAME),
    case("MaxPool", picture(), ceil_mode=1, built=True, **POOL),
    case("MaxPool", picture(), outputs=2, pads=[1, 0, 1, 1], ceil_mode=1, **POOL),
    case("AveragePool", picture(), pads=[1, 1, 1, 1], ceil_mode=1, built=True, **POOL),
    case("AveragePool", picture(), pads=[1, 0, 1, 1], ceil_mode=1, count_include_pad=1, **POOL),
    case("AveragePool", picture(), built=True, **POOL, **SAME),
    case("LpPool", picture(), **POOL),
    *(case(name, picture()) for name in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")),
    case("Col2Im", lambda n, h, w: [floats(n, 8, (h - 1) * (w - 1)), np.array([h, w]), Fixed([2, 2])]),
    case("Resize", resized(2, 3), built=True),
    case("Resize", resized(2, 2), coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    case("Resize", resized(0.6, 1.7), nearest_mode="ceil"),
    case("Resize", resized(2, 0.5), mode="linear", built=True),
    case("Resize", resized(0.5, 0.4), mode="cubic", antialias=1, built=True),
    case(
        "Resize", picture(None, None, Fixed([12, 1])), axes=[2, 3], coordinate_transformation_mode="pytorch_half_pixel"
    ),
    case("Resize", to_sizes, axes=[2, 3], built=True),
    case("Resize", to_sizes, axes=[2, 3], mode="linear", coordinate_transformation_mode="align_corners", built=True),
    case("Resize", to_sizes, axes=[2, 3], mode="cubic", exclude_outside=1),
    case("Resize", picture(None, None, Fixed([13, 12])), axes=[2, 3], mode="linear", antialias=1),
    case("Upsample", picture(Fixed([1, 1, 2, 1.5], "f")), opset=9),
    case("GridSample", lambda n, h, w: [floats(n, 4, h, w), floats(n, w, 3, 2)], align_corners=1, built=True),
    case("GridSample", lambda n, h, w: [floats(n, 4, h, w), floats(n, w, 3, 2)], padding_mode="reflection"),
    case("RoiAlign", boxes, sampling_ratio=2, output_height=2),
    case("DeformConv", lambda n, h, w: [floats(n, 4, h, w), stored(2, 4, 2, 2), floats(n, 8, h - 1, w - 1)], opset=22),
    case("AffineGrid", lambda n, h, w: [floats(n, 2, 3), np.array([n, 4, h, w])], align_corners=1),
    case("BatchNormalization", picture(stored(4), stored(4), stored(4), Fixed([1, 2, 3, 4], "f"))),
    case("InstanceNormalization", picture(stored(4), stored(4))),
    case("GroupNormalization", picture(stored(4), stored(4)), num_groups=2),
    case("LayerNormalization", lambda n, h, w: [floats(n, h, w), floats(w), floats(w, seed=1)], built=True),
    case("RMSNormalization", lambda n, h, w: [floats(n, h, 8), stored(8)], opset=23),
    case("LRN", picture(), size=3),
    *(case(name, picture()) for name in ("LpNormalization", "MeanVarianceNormalization", "Flatten", "Shape", "Size")),
    *(case(name, picture()) for name in ("Softmax", "LogSoftmax", "Hardmax", "Trilu", "Transpose", "Gelu")),
    case("Softmax", picture(), axis=2, opset=11),
    *(case(f"Reduce{name}", picture(Fixed([0, 3]))) for name in ("Mean", "Max", "L2", "LogSumExp")),
    case("ArgMax", picture(), axis=3, select_last_index=1),
    case("CumSum", picture(Fixed(3)), exclusive=1, reverse=1, built=True),
    case("TopK", picture(Fixed([3])), outputs=2),
    case("TopK", lambda n, h, w: [floats(n, h, w), np.array([w // 2])], outputs=2, built=True),
    case("OneHot", lambda n, h, w: [integers(-w, w, n, h), np.array(w), Fixed([0, 1], "f")]),
    *(case("Pad", picture(Fixed([0, 0, 1, 2, 0, 0, -1, 3])), mode=mode) for mode in ("constant", "reflect", "edge")),
    case("Pad", lambda n, h, w: [floats(n, h, w), np.array([h - 5, w]), None, Fixed([1])], mode="edge", built=True),
    case("CenterCropPad", picture(Fixed([5, 30])), axes=[2, 3]),
    case("Slice", picture(Fixed([1, -2]), Fixed([-1, -(2**63) + 1]), Fixed([2, 3]), Fixed([2, -3])), built=True),
    case("Slice", lambda n, h, w: [floats(n, h, w), np.array([h // 2]), np.array([h]), Fixed([1])]),
    case("Split", picture(), axis=3, num_outputs=2, outputs=2),
    case("Split", lambda n, h, w: [floats(n, h + w), np.array([h, w])], axis=1, outputs=2),
    case("Concat", lambda n, h, w: [floats(n, h), floats(n, w)], axis=1),
    case("Reshape", picture(Fixed([0, 2, -1]))),
    case("Expand", lambda n, h, w: [floats(h, 1), np.array([n + 1, h, w])]),
    case("Tile", lambda n, h, w: [floats(h, w), np.array([n, 2])], built=True),
    case("DepthToSpace", picture(), blocksize=2),
    case("SpaceToDepth", lambda n, h, w: [floats(n, 3, 2 * h, 2 * w)], blocksize=2),
    case("ConstantOfShape", lambda n, h, w: [np.array([n, h, w])]),
    case("Range", lambda n, h, w: [np.array(n), np.array(h + w), Fixed(3)]),
    case("EyeLike", lambda n, h, w: [floats(h, w)], k=1),
    case("Gather", lambda n, h, w: [floats(h, w), integers(-h, h, n, 3)]),
    case("GatherElements", lambda n, h, w: [floats(h, w), integers(0, h, n, w)]),
    case("GatherND", lambda n, h, w: [floats(n, 5, w), integers(0, 5, n, h, 2)], batch_dims=1, built=True),
    case("ScatterND", lambda n, h, w: [floats(h, w), integers(0, h, n, 1), floats(n, w)], reduction="add"),
    case("ScatterElements", lambda n, h, w: [floats(h, w), integers(0, h, n, w), floats(n, w)], reduction="max"),
    case("ReverseSequence", lambda n, h, w: [floats(h, n, w), integers(1, h + 1, n)]),
    case("MatMul", lambda n, h, w: [floats(n, h, w), floats(w, h)]),
    case("Gemm", lambda n, h, w: [floats(8, h), stored(5, 8), stored(5)], transA=1, transB=1),
    case("Einsum", lambda n, h, w: [floats(n, h, 2, 8), floats(n, w, 2, 8)], equation="bqhd,bkhd->bhqk"),
    case("Einsum", lambda n, h, w: [floats(n, h, w), floats(n, w, 3)], equation="...ij,...jk"),
    case("DFT", lambda n, h, w: [floats(n, h, 8, 1)]),
    case("STFT", lambda n, h, w: [floats(n, h * w, 1), Fixed(4), stored(16)]),
    case("DynamicQuantizeLinear", picture(), outputs=3),
    case("MatMulInteger", lambda n, h, w: [integers(0, 99, n, h, 8, dtype="u1"), Fixed(integers(0, 99, 8, 4), "u1")]),
    case("Attention", lambda n, h, w: [floats(n, h, 32), floats(n, w, 16), floats(n, w, 16), flags(h, w)], **HEADS),
    case(
        "Attention",
        lambda n, h, w: [floats(n, h, 32), floats(n, h, 16), floats(n, h, 16), floats(h, h + w), *cache(n, w)],
        is_causal=1,
        outputs=3,
        built=True,
        **HEADS,
    ),
    case(
        "RotaryEmbedding",
        lambda n, h, w: [floats(n, 2, h, 8), stored(30, 4), stored(30, 4), integers(0, 30, n, h)],
        opset=23,
    ),
    case(
        MS + "Attention",
        lambda n, h, w: [
            floats(n, h, 16),
            stored(16, 48),
            stored(48),
            flags(n, h + w).astype("i"),
            np.stack(cache(n, w)),
        ],
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    case(
        MS + "MultiHeadAttention",
        lambda n, h, w: [*(floats(n, h, 16, seed=seed) for seed in range(3)), None, None, None, *cache(n, w)],
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    case(
        MS + "MultiHeadAttention",
        lambda n, h, w: [floats(n, h, 16), floats(n, w, 16), floats(n, w, 16), None, integers(1, w, n, dtype="i")],
        num_heads=2,
    ),
    case(MS + "GroupQueryAttention", grouped_query, num_heads=4, kv_num_heads=2, outputs=3, built=True),
    case(
        MS + "GroupQueryAttention",
        grouped_query,
        num_heads=4,
        kv_num_heads=2,
        local_window_size=9,
        outputs=3,
    ),
    case(
        MS + "RotaryEmbedding", lambda n, h, w: [floats(n, h, 16), integers(0, 30, n, h), stored(30, 4), stored(30, 4)]
    ),
    case(MS + "SkipLayerNormalization", lambda n, h, w: [floats(n, h, 8), floats(n, h, 8, seed=1), stored(8)]),
    case(
        MS + "EmbedLayerNormalization",
        lambda n, h, w: [
            integers(0, 9, n, h, dtype="i"),
            None,
            stored(9, 8),
            stored(30, 8),
            None,
            stored(8),
            stored(8),
        ],
        outputs=2,
    ),
]

MUST_PIN = {
    "its matrix is made for one length": case("DFT", lambda n, h, w: [floats(n, w // 3, 1)]),
    "a diagonal is a slice, whose step is a plain number": case(
        "Einsum", lambda n, h, w: [floats(n, w, w)], equation="bii->bi"
    ),
    "the count of its results is the extent": case("SplitToSequence", lambda n, h, w: [floats(n, w)], axis=1),
    "a convolution's window is fixed": case("Conv", lambda n, h, w: [floats(n, 1, 30), floats(2, 1, w)]),
    "its new extents are rounded from a ratio of floats": case(
        "Resize", picture(None, None, Fixed([8, 8])), axes=[2, 3], keep_aspect_ratio_policy="not_larger"
    ),
}


def checked(operator, inputs, attrs, context, built):
    """The count of executables, and the pins. An extent is declared free if it changes, and named by its values."""
    models, all_feeds = zip(*(one_node(operator, inputs(*sizes), **attrs) for sizes in SIZES), strict=True)
    model = models[0]
    for info in model.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            extents = [feeds[info.name].shape[axis] for feeds in all_feeds]
            if len(set(extents)) > 1:
                dim.dim_param = "_".join(map(str, extents))
    outputs, count, pins = run_all(model.SerializeToString(), all_feeds, context, built)
    for got, feeds in zip(outputs, all_feeds, strict=True):
        for ours, theirs in zip(got, oracle(model, feeds), strict=True):
            assert_close(np.asarray(ours), np.asarray(theirs), 1e-4 if "Attention" in operator else 2e-5)
    return count, pins


@pytest.mark.parametrize(
    ("operator", "inputs", "attrs", "built"),
    [
        *(pytest.param(*each[:-1], False, id=each[0]) for each in CASES),
        *(pytest.param(*each, id=f"{each[0]}-built", marks=pytest.mark.slow) for each in CASES if each[-1]),
    ],
)
def test_one_executable_serves_every_shape(operator, inputs, attrs, built, context_on):
    assert checked(operator, inputs, attrs, context_on("cpu"), built) == (1, set())


def test_the_samples_of_the_largest_box_are_a_dimension_of_a_second_stage(context_on):
    assert checked("RoiAlign", boxes, {"output_height": 2}, context_on("cpu"), built=False) == (2, set())


@pytest.mark.parametrize("reason", MUST_PIN)
def test_what_must_pin_is_still_right(reason, context_on):
    count, pins = checked(*MUST_PIN[reason][:3], context_on("cpu"), built=False)
    assert count > 1
    assert pins
