"""Every shape gives right results, by one executable for each size class."""

import gc
import random

import numpy as np
import pytest
from core.free_cases import ALL_FREE_CASES, MORE_FREE_CASES
from core.harness import TARGETS, assert_close, compiler_for, matrix
from core.onnx_builder import OnnxBuilder, oracle

from clinfer import Session
from clinfer.diagnosis.fixture import wandering
from clinfer.diagnosis.free_extents import FreeCase
from clinfer.diagnosis.series import FREE_CASES
from clinfer.kernels import Target
from clinfer.opencl import Buffer
from clinfer.session import internals


def convolutional():
    m = OnnxBuilder()
    x = m.feed(m.normal(1, 3, 8, 8), ("batch", 3, "height", "width"))
    x = m.node("Relu", m.node("Conv", x, m.normal(8, 3, 3, 3) / 5, m.normal(8), pads=[1] * 4, strides=[2, 2]))
    x = m.node("Add", x, m.node("Conv", x, m.normal(8, 1, 3, 3) / 3, pads=[1] * 4, group=8))
    model = m.model(m.node("GlobalAveragePool", x), x)
    sizes = [(1, 32, 32), (2, 40, 24), (1, 17, 51), (3, 64, 48), (1, 29, 30), (4, 21, 22)]
    sizes += [(1, 1, 1), (5, 16, 16), (2, 3, 99), (1, 150, 131), (1, 32, 33)]
    return model, [{"x0": m.normal(batch, 3, height, width)} for batch, height, width in sizes]


def attentive():
    m = OnnxBuilder()
    tokens, mask = (m.feed(np.ones((1, 1), kind), ("batch", "length")) for kind in ("i8", "f4"))
    positions = m.node("Slice", m.normal(300, 32), [0], m.node("Shape", tokens, start=1))
    x = m.node("Add", m.node("Gather", m.normal(50, 32), tokens), positions)
    x = m.node("LayerNormalization", x, m.normal(32))
    query, key, value = (
        m.node("Transpose", m.node("Reshape", m.node("MatMul", x, m.normal(32, 32) / 8), [0, 0, 2, 16]), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    bias = m.node("Mul", m.node("Sub", 1.0, m.node("Unsqueeze", mask, [1, 2])), -1e9)
    mixed = m.node("MatMul", m.node("Softmax", m.node("Add", m.node("MatMul", query, key), bias)), value)
    model = m.model(m.node("Reshape", m.node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, 32]))
    sizes = [(1, 16), (2, 24), (1, 7), (4, 33), (3, 12), (1, 64), (1, 2), (7, 5), (2, 300), (1, 129), (8, 16)]
    return model, [{"x0": m.random.integers(0, 50, size), "x1": np.tri(*size, size[1] // 2, "f4")} for size in sizes]


def recurrent():
    m = OnnxBuilder()
    x = m.feed(m.normal(1, 1, 6), ("length", "batch", 6))
    model = m.model(*m.node("LSTM", x, m.normal(1, 32, 6) / 3, m.normal(1, 32, 8) / 3, hidden_size=8, outputs=2))
    sizes = [(5, 1), (8, 2), (12, 3), (7, 1), (30, 4), (60, 2), (9, 5), (17, 1), (26, 2), (55, 3), (3, 7)]
    return model, [{"x0": m.normal(length, batch, 6)} for length, batch in sizes]


@pytest.mark.parametrize("make", [convolutional, attentive, pytest.param(recurrent, marks=pytest.mark.slow)])
def test_a_model_takes_one_executable_for_each_class(context, make):
    model, all_feeds = make()
    expect = oracle(model)
    with Session(model, context, backends=["fused"]) as session:
        for feeds in all_feeds + all_feeds[:2]:
            got, wanted = session.run(feeds), expect(feeds)
            for name in wanted:
                assert_close(got[name], wanted[name], 1e-4, f"{name} for {feeds['x0'].shape}")
        _, engine, _ = internals(session)
        assert engine.compiled <= 4
        pinned = {name for each in engine.runner.executors() for name in each.executable.signature.pins}
        # A recurrent layer is compiled apart for a batch of one.
        assert pinned <= ({"batch"} if make is recurrent else set())


def detector():
    """As YOLO: a coarse map is enlarged and joined to a fine one, and each cell's place comes from the map's shape."""
    m = OnnxBuilder()
    x = m.feed(m.normal(1, 3, 8, 8), ("batch", 3, "height", "width"))
    fine = m.node("Conv", x, m.normal(4, 3, 3, 3) / 5, pads=[1] * 4, strides=[4, 4])
    coarse = m.node("Conv", fine, m.normal(4, 4, 3, 3) / 6, pads=[1] * 4, strides=[2, 2])
    joined = m.node("Concat", m.node("Resize", coarse, "", np.array([1, 1, 2, 2], "f4")), fine, axis=1)
    cells = []
    for each in (m.node("Conv", joined, m.normal(4, 8, 1, 1) / 3), coarse):
        extents = (m.node("Cast", m.node("Gather", m.node("Shape", each), axis), to=1) for axis in (2, 3))
        down, across = (m.node("Range", 0.0, extent, 1.0) for extent in extents)
        lines = (m.node("Reshape", *pair) for pair in ((down, [1, -1, 1]), (across, [1, 1, -1])))
        grid = m.node("Concat", *(m.node("Expand", line, m.node("Shape", each, start=2)) for line in lines), axis=0)
        places, scores = m.node("Split", each, axis=1, num_outputs=2, outputs=2)
        found = m.node("Concat", m.node("Add", places, grid), m.node("Sigmoid", scores), axis=1)
        cells.append(m.node("Reshape", found, [0, 4, -1]))
    return m, m.model(m.node("Concat", *cells, axis=2))


def test_a_detector_takes_one_executable_for_each_class(context):
    (m, model), chance = detector(), random.Random(0)
    expect = oracle(model)
    with Session(model, context, backends=["fused"]) as session:
        _, engine, entry = internals(session)
        for turn in range(1000):
            shape = (chance.randint(1, 3), 3, 8 * chance.randint(1, 80), 8 * chance.randint(1, 80))
            engine.runner.select(engine.make, entry, {"x0": np.broadcast_to(np.float32(0), shape)})
            if turn < 20:
                feeds = {"x0": m.normal(*shape)}
                assert_close(*session.run(feeds).values(), *expect(feeds).values(), 1e-4, str(shape))
        assert engine.compiled == 3


def shapes_for(case, seed=0):
    """Small ones, and then each extent in turn on both sides of the larger tiles."""
    chance, shapes = random.Random(seed), [*case.shapes(6, seed=seed), (1,) * case.rank]
    for axis in range(case.rank):
        for edge in chance.sample((15, 16, 17, 31, 32, 63, 64, 65, 127, 128, 129, 257), 3):
            shapes.append(tuple(edge if each == axis else chance.randint(1, 5) for each in range(case.rank)))
    return shapes


@matrix(FREE_CASES)
def test_one_executable_suits_shapes_unlike_its_first(fixture, case):
    """What held by chance for the first shape, such as equal or even extents, must not be built in."""
    free = FreeCase(case, fixture.half)
    assert len(fixture.check_shapes(free, shapes_for(free))) == 1


@matrix(MORE_FREE_CASES, quick=0, slow=1)
def test_every_template_with_free_extents(fixture, case):
    free = FreeCase(case, fixture.half)
    assert len(fixture.check_shapes(free, shapes_for(free))) == 1


@matrix(FREE_CASES, quick=0, slow=1)
def test_other_schedules_with_free_extents(fixture, case):
    free = FreeCase(case, fixture.half)
    fixture.check_shapes(free, shapes_for(free, 1), choose=wandering(1))


@pytest.mark.parametrize("target", [*TARGETS, Target("nvidia", 132, 512, 200 << 10, 4)], ids=lambda each: each.family)
def test_only_the_size_classes_set_shapes_apart(target):
    """No template or pass has a guard that ordinary shapes fall on both sides of."""
    for number, (name, sized) in enumerate(ALL_FREE_CASES.items()):
        case, compiler = FreeCase(sized, number % 2, classes=True), compiler_for(target, number % 2)
        signatures = []
        for shape in case.shapes(200, (1, 2, 3, 4, 7, 8, 16, 19, 33)):
            values = {"extents": np.broadcast_to(False, shape)}
            if not any(each.covers({"extents": shape}, 1) for each in signatures):
                signatures.append(compiler.compile(case.entry, values).executable.signature)
                assert not signatures[-1].pins, name
        assert len(signatures) <= 4, name


def test_executables_and_memory_stay_bounded(context):
    def alive(kind):
        gc.collect()
        return [each for each in gc.get_objects() if type(each) is kind]

    def held():
        return sum(not buffer.released for buffer in alive(Buffer))

    m = OnnxBuilder()
    x = m.feed(m.normal(1, 4), ("length", 4))
    table = m.normal(1000, 4)
    model = m.model(m.node("Add", x, m.node("Slice", table, [0], m.node("Shape", x, end=1))))
    buffers = held()
    with Session(model, context) as session:
        counts = []
        for first in (2, 122):
            for length in range(first, first + 120):
                (y,) = session.run({"x0": np.ones((length, 4), "f4")}).values()
                np.testing.assert_array_equal(y, table[:length] + 1)
            counts.append(held())
        assert counts[1] <= counts[0]
        assert internals(session)[1].compiled <= 4
    assert held() <= buffers
