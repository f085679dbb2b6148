"""The shortened way from integer sums to bytes gives the bytes of the long one, but for ties."""

import numpy as np
import pytest
from core.harness import GraphBuilder, compiler_for
from floors import H100

from clinfer.compiler.passes.byte_tails import shorten_byte_tails
from clinfer.compiler.passes.zero_points import move_zero_points
from clinfer.diagnosis.cases import quantized
from clinfer.graph import evaluate


def to_bytes(b, x, zero, low=-128):
    return b.node("quantize", [x], dtype=np.dtype("i1"), zero=zero, low=low, high=127)


def biased(b, columns=40):
    sums = b.add(quantized((300, 64), (64, columns))(b), b.constant(b.random.integers(-9000, 9000, columns), "i4"))
    scales = b.constant(b.random.uniform(5e-4, 1e-3, columns), "f4")
    return to_bytes(b, b.add(b.mul(b.cast(sums, "f4"), scales), b.mul(b.weights(columns), 9)), 7)


def residual(b):
    def dequantized(x, zero, scale):
        return b.mul(b.sub(b.cast(x, "f4"), zero), scale)

    other = dequantized(b.integers(-128, 128, 300, 40, dtype="i1"), -3, 0.6113)
    return to_bytes(b, b.sub(other, dequantized(biased(b), 7, 0.7391)), -20, low=-20)


@pytest.mark.parametrize(("case", "additions"), [(biased, 1), (residual, 3)])
def test_each_term_takes_one_addition(case, additions):
    b = GraphBuilder()
    graph = b.graph(case(b))
    short = shorten_byte_tails(move_zero_points(graph, H100.left_bytes))
    assert sum(node.op in ("add", "sub") for node in short.nodes) == additions
    got, wanted = (evaluate(each, b.feeds)["y0"].astype(int) for each in (short, graph))
    assert len(np.unique(wanted)) > 100 and np.abs(got - wanted).max() <= 1 and np.mean(got != wanted) < 1e-3


def test_values_that_follow_from_no_sum_keep_their_ties():
    b = GraphBuilder()
    graph = b.graph(to_bytes(b, b.mul(b.cast(b.integers(-128, 128, 9, dtype="i1"), "f4"), 0.5), 3))
    assert shorten_byte_tails(graph) is graph


def test_many_offsets_stay_in_single_precision():
    b = GraphBuilder(half=True)
    (kernel,) = compiler_for(H100, half=True).partition(b.graph(biased(b, 2104))).each_kernel()
    assert "float16" not in {dtype.name for dtype in kernel.stored_as.values()}
