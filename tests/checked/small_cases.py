"""The product's cases, with smaller stand-ins for those that a simulator would take minutes over."""

from contextlib import nullcontext
from unittest import mock

from clinfer.compiler.passes import winograd
from clinfer.diagnosis import cases
from clinfer.diagnosis.cases import attention, coarse_product, conv, decoding, matmul, quantized
from clinfer.graph import compose


def thresholds_for(name):
    """Lowers those that a small case would not reach."""
    lowered = mock.patch.multiple(winograd, FEWEST_CHANNELS=1, SMALLEST_SIDE=1)
    return lowered if name == "conv_winograd" else nullcontext()


def _residual_block(b):
    x = b.floats(1, 5, 3, 6)
    y = compose.relu(b, b.conv(x, b.weights(3, 3, 6, 10), (1, 1), (1, 1), [(1, 1)] * 2))
    return b.add(x, b.conv(y, b.weights(1, 1, 10, 6), (1, 1), (1, 1), [(0, 0)] * 2))


def _feed_forward(b):
    hidden = compose.gelu(b, b.add(b.matmul(b.floats(2, 5, 12), b.weights(12, 20)), b.weights(20)), False)
    return b.matmul(hidden, b.weights(20, 12))


SMALL = cases.CASES | {
    "conv_3x3": conv((2, 2, 7, 4), (3, 3), 19),
    "conv_stem": conv((1, 7, 11, 3), (5, 5), 8, stride=2),
    "conv_pointwise": conv((1, 3, 3, 24), (1, 1), 70),
    "conv_deep": conv((1, 2, 3, 40), (3, 3), 6),
    "conv_winograd": conv((1, 5, 7, 6), (3, 3), 5, pads=[(1, 0), (2, 1)]),
    "conv_few_filters": conv((1, 2, 35, 2), (2, 3), 3),
    "conv_3d": conv((1, 3, 4, 5, 2), (2, 3, 3), 5, stride=2),
    "conv_grouped": conv((2, 4, 3, 9), (3, 2), 15, groups=3),
    "conv_dilated": conv((1, 6, 7, 4), (3, 3), 8, dilation=3, pads=[(3, 1), (0, 5)]),
    "conv_int32": quantized((1, 3, 6, 5), (3, 3, 5, 10)),
    "conv_fed_weights": conv((1, 3, 5, 6), (3, 3), 6, groups=2, fed=True),
    "residual_block": _residual_block,
    "feed_forward": _feed_forward,
    "matmul_odd": matmul((19, 21), (21, 23)),
    "matmul_large": matmul((70, 8), (8, 72)),
    "matmul_one_row": matmul((1, 530), (530, 18)),
    "matmul_batched": matmul((2, 9, 12), (2, 12, 13), fed=True),
    "attention_plain": attention((2,), 9, 9, 16),
    "attention_odd": attention((), 5, 37, 7, width=5),
    "attention_key_mask": attention((2,), 3, 70, 4, mask=(2, 1, 70)),
    "attention_square_mask": attention((1, 2), 7, 7, 8, mask=(1, 1, 7, 7)),
    "attention_wide": attention((), 3, 5, 128, width=96),
    "attention_one_query": decoding(1, 2, 133, 4, used=70),
    "attention_few_queries": attention((), 2, 131, 3, width=5, mask=(2, 131), guarded=True),
    "packed_coarse_rows": coarse_product((7, 136), 36),
    "softmax": lambda b: b.softmax(b.floats(3, 301), 1),
    "reversed": lambda b: b.slice_axis(b.floats(70, 64), 1, None, None, -1),
    "pad_of_vectors": lambda b: b.pad(b.floats(90, 32), [(1, -2), (8, 16)], b.floats()),
}

SWEPT = (
    "conv_3x3",
    "conv_winograd",
    "matmul_odd",
    "matmul_batched",
    "packed_coarse_rows",
    "packed_row",
    "max_pool",
    "attention_odd",
    "attention_one_query",
    "softmax",
    "sum_of_columns",
    "scatter_nd",
    "resize",
    "frame_letterbox",
)
"""For every value of every field of a schedule. Between them they must reach every template."""
