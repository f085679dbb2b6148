"""A batch that would overflow the cache is taken item by item, but only if its items never meet."""

import numpy as np
import pytest
from core.harness import Configuration, Fixture, GraphBuilder, assert_close

from clinfer.compiler.passes import split_batch
from clinfer.executable import Repeat
from clinfer.graph import evaluate
from clinfer.opencl import DeviceArray
from clinfer.runtime.recording import Recorder

APART = {
    "softmax": lambda b, x: b.softmax(x, 3),
    "pooled": lambda b, x: b.matmul(b.reshape(b.reduce(x, "sum", [1, 2]), (4, 16)), b.weights(16, 5)),
    "moved": lambda b, x: b.concat([b.slice_axis(b.transpose(x, (0, 2, 1, 3)), 3, 2, 9), x], 3),
    "padded": lambda b, x: b.add(b.pad(x, [(0, 0), (1, 0), (0, 0), (0, 0)]), b.weights(1, 5, 1, 16)),
}
MIXED = {
    "softmax": lambda b, x: b.softmax(x, 0),
    "mean": lambda b, x: b.sub(x, b.reduce(x, "sum", [0])),
    "swapped": lambda b, x: b.transpose(x, (1, 0, 2, 3)),
    "reversed": lambda b, x: b.slice_axis(x, 0, None, None, -1),
    "biased": lambda b, x: b.add(x, b.weights(4, 1, 1, 16)),
    "gathered": lambda b, x: b.gather(x, b.constant([3, 1, 2, 0]), 0),
    "paired": lambda b, x: b.matmul(b.reshape(x, (4, 256)), b.transpose(b.reshape(x, (4, 256)), (1, 0))),
    "from the left": lambda b, x: b.matmul(b.weights(4, 4), b.reshape(x, (4, 256))),
    "joined": lambda b, x: b.concat([x, b.weights(4, 4, 4, 1)], 3),
}


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setattr(split_batch, "CACHED_BYTES", 0)


def drawn(tails):
    b = GraphBuilder()
    x = b.conv(b.floats(4, 4, 4, 3), b.weights(1, 1, 3, 16), (1, 1), (1, 1), [(0, 0)] * 2)
    return b.graph([tail(b, x) for tail in tails]), b.feeds


@pytest.mark.parametrize("name", MIXED)
def test_items_that_meet_stay_together(name):
    graph, _ = drawn([MIXED[name]])
    assert split_batch.split_batch(graph) is graph


def test_items_that_stay_apart_give_the_same_results(context_on):
    context, (graph, feeds) = context_on("cpu"), drawn(APART.values())
    fixture = Fixture(context, Configuration("cpu"))
    got, compilation = fixture.run(graph, feeds)
    assert [each.count for each in compilation.executable.commands if isinstance(each, Repeat)] == [4]
    given = {"x0": DeviceArray(context.upload(feeds["x0"]), (4, 4, 4, 3), "f4")}
    on_device = fixture.executor.run(given, (), Recorder(), context.buffer)
    for name, wanted in evaluate(graph, feeds).items():
        assert_close(got[name], wanted, 2e-5)
        fetched = np.empty_like(got[name])
        context.queue.read(on_device[name].buffer, fetched)
        np.testing.assert_array_equal(fetched, got[name])
