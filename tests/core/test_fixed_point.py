"""The passes that shorten TFLite's fixed-point scaling change no bit."""

import numpy as np
import pytest
from core.harness import GraphBuilder

from clinfer.compiler.passes.fixed_point import round_once, shorten_sums
from clinfer.formats.tflite.quantization import multiply_fixed, rescale
from clinfer.graph import evaluate


def changed_operators(b, result, change):
    graph = b.graph(result)
    changed = change(graph)
    np.testing.assert_array_equal(evaluate(changed, b.feeds)["y0"], evaluate(graph, b.feeds)["y0"])
    return {node.op for node in changed.nodes}


def added(seed, scales=None, spare_bits=20):
    """As TFLite's ADD and SUB are converted, on every pair of bytes."""
    b = GraphBuilder(seed=seed)
    dtype = np.dtype(["int8", "uint8"][seed % 2])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    *scales, result = scales or b.random.uniform(0.02, 0.1, 3)
    zeros, common = b.random.integers(low, high, 3).tolist(), 2 * max(scales)
    x, y = (
        rescale(b, b.mul(b.sub(b.cast(b.feed(steps, dtype), np.int32), zero), 1 << spare_bits), scale / common)
        for steps, zero, scale in zip(np.mgrid[low : high + 1, low : high + 1], zeros, scales, strict=False)
    )
    total = b.add(rescale(b, b.apply("sub" if seed % 3 else "add", x, y), common / 2**spare_bits / result), zeros[2])
    return b, b.cast(b.clip(total, zeros[2] if seed % 4 == 0 else low, high), dtype)


@pytest.mark.parametrize("scales", [None, (1.0, 1.0, 2.0)], ids=["any", "with ties"])
def test_sums_become_two_multiplications(scales):
    assert not any("mul_high_rounded" in changed_operators(*added(seed, scales), shorten_sums) for seed in range(12))


def test_a_sum_that_is_rounded_too_coarsely_to_be_a_line_keeps_the_long_form():
    assert "mul_high_rounded" in changed_operators(*added(1, spare_bits=3), shorten_sums)


@pytest.mark.parametrize(("lowest", "operator"), [(7, "mul_high_up"), (6, "mul_high_away")])
def test_two_roundings_become_one(lowest, operator):
    b = GraphBuilder()
    counts = np.tile(np.arange(2, 32), 4)
    multipliers = np.repeat([0, 2**30, 2**31 - 1, 1518500250], 30)
    ties = np.arange(-6, 7)[:, None] * (1 << counts) + np.arange(-2, 3)[:, None, None]
    values = [*ties.reshape(-1, 120).clip(-(2**31), 2**31 - 1), *b.random.integers(-(2**31), 2**31, (99, 120))]
    scaled = b.add(multiply_fixed(b, b.feed(values, "i4"), multipliers, -counts), 7)
    operators = changed_operators(b, b.apply("max", scaled, lowest), round_once)
    assert operator in operators and "shift_right_rounded" not in operators


def test_a_shift_by_one_keeps_both():
    b = GraphBuilder()
    scaled = multiply_fixed(b, b.integers(-999, 999, 50, 2), [2**30 + 9, 2**30], [-1, -5])
    assert "shift_right_rounded" in changed_operators(b, scaled, round_once)
