"""Norms inside the products after them: the rewritten graph anywhere, and the kernels' results on each device."""

import numpy as np
import pytest
from core.harness import Configuration, GraphBuilder, assert_close, compiler_for, computations
from floors import H100

from clinfer.compiler import partition
from clinfer.compiler.backends import parse_backends
from clinfer.compiler.options import Options
from clinfer.graph import compose, evaluate
from clinfer.kernels.row_sums import row_sums_in


def layer_norm(b, x):
    depth = x.shape[-1]
    return b.add(b.mul(compose.standardize(b, x, [-1], 1e-12), b.add(b.weights(depth), 0.5)), b.weights(depth))


def spelt_out(b, x):
    centred = b.sub(x, compose.mean(b, x, [-1]))
    return b.div(centred, b.apply("sqrt", b.add(compose.mean(b, b.mul(centred, centred), [-1]), 1e-5)))


def rms_norm(b, x):
    factor = b.apply("rsqrt", b.add(compose.mean(b, b.mul(x, x), [-1]), 1e-6))
    return b.mul(b.mul(factor, x), b.weights(x.shape[-1]))


def rows(b, *shape):
    """Off centre and of many sizes. One is constant, and one is zero."""
    x = (b.random.standard_normal(shape) + b.random.uniform(-2, 2, (*shape[:-1], 1))).reshape(-1, shape[-1])
    x *= 2.0 ** b.random.integers(-6, 9, (len(x), 1))
    x[1:3] = [[3], [0]]
    return b.cast(b.feed(x.reshape(shape), "f2"), "f4")


def stored(b, x):
    """As the result of an earlier kernel."""
    return b.matmul(x, b.constant(np.eye(x.shape[-1]), "f4"))


def block(norm, *shape, columns=72):
    def case(b):
        x = norm(b, stored(b, rows(b, *shape)))
        return b.add(b.matmul(x, b.weights(shape[-1], columns)), b.weights(columns))

    return case


def flattened(b):
    x = b.reshape(layer_norm(b, stored(b, rows(b, 3, 11, 64))), (33, 64))
    return compose.gelu(b, b.matmul(x, b.weights(64, 40)), False)


def gated(b):
    x = rms_norm(b, stored(b, rows(b, 70, 96)))
    return b.mul(b.apply("sigmoid", b.matmul(x, b.weights(96, 48))), b.matmul(x, b.weights(96, 48)))


def after_depthwise(b):
    x = b.conv(b.floats(1, 9, 9, 16), b.weights(3, 3, 1, 16), (1, 1), (1, 1), [(1, 1)] * 2, 16)
    return b.matmul(layer_norm(b, x), b.weights(16, 32))


FOLDED = {
    "layer_norm": block(layer_norm, 3, 67, 200),
    "long_rows": block(layer_norm, 131, 1024, columns=520),
    "short_rows": block(spelt_out, 9000, 24),
    "rms_norm": block(rms_norm, 2, 40, 128),
    "flattened": flattened,
    "gated": gated,
    "after_depthwise": after_depthwise,
}


def built(case):
    b = GraphBuilder(half=True)
    return b.graph(case(b)), b.feeds


@pytest.mark.parametrize("name", FOLDED)
def test_no_kernel_is_left_for_the_norm(name):
    graph, feeds = built(FOLDED[name])
    cut = compiler_for(H100, half=True).partition(graph)
    kernels = [each.computation for each in cut.each_kernel()]
    assert "reduce" not in [each.main.op for each in kernels] and row_sums_in(kernels[-1])
    assert_close(evaluate(cut.graph, feeds)["y0"], evaluate(graph, feeds)["y0"], 2e-3)


@pytest.mark.parametrize(
    "case",
    [
        block(layer_norm, 40_000, 256, columns=512),
        lambda b: b.matmul(layer_norm(b, b.feed(np.ones((4, 64)), "f4")), b.weights(64, 64)),
        lambda b: b.matmul(compose.standardize(b, stored(b, b.floats(64, 64)), [0], 1e-5), b.weights(64, 64)),
        lambda b: b.matmul(layer_norm(b, b.apply("exp", stored(b, b.floats(9, 64)))), b.weights(64, 64)),
        lambda b: b.matmul(layer_norm(b, stored(b, b.floats(9, 64))), b.floats(64, 64)),
    ],
    ids=["long_product", "single_precision", "along_columns", "large_values", "no_weights"],
)
def test_other_norms_keep_their_kernel(case):
    assert "reduce" in [each.main.op for each in computations(built(case)[0], H100, half=True)]


def test_a_norm_that_is_kept_in_fp32_keeps_its_kernel():
    graph, _ = built(FOLDED["layer_norm"])
    names = frozenset(layer.name for node in graph.nodes if node.op == "sub" for layer in node.layers)
    cut = partition.partition(graph, Options(parse_backends(["fused"]), True, keep_fp32=names), H100)
    assert "reduce" in [each.computation.main.op for each in cut.each_kernel()]


@pytest.mark.parametrize("fixture", [("cpu", Configuration("desktop", "fused", "fp16"))], indirect=True)
def test_any_template_can_make_the_sums(fixture, monkeypatch):
    monkeypatch.setattr(partition, "has_rings", lambda target: True)
    *_, last = fixture.check(FOLDED["layer_norm"]).partition.each_kernel()
    assert len(row_sums_in(last.computation)) == 2
