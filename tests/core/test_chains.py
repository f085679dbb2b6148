"""Kernels joined into one launch, and the limits of compiled kernels."""

import functools

import numpy as np
import pytest
from core.harness import Configuration, Fixture, GraphBuilder, assert_close
from core.onnx_builder import OnnxBuilder, oracle
from onnx import numpy_helper, parser

from clinfer.diagnosis.series import network
from clinfer.errors import InputError
from clinfer.executable.tables import STALLED
from clinfer.graph import evaluate
from clinfer.kernels.chains import PersistentKernel
from clinfer.opencl import Kernel, Queue
from clinfer.opencl.quirks.fixed_addresses import FIXED_ADDRESSES
from clinfer.runtime.recording import Recorder
from clinfer.session import Session, internals


@pytest.fixture
def fixture(context):
    fixture = Fixture(context, Configuration("nvidia" if context.device.compute_capability else None))
    if fixture.engine.compiler.chain is None:
        pytest.skip("this GPU has no chains")
    return fixture


@pytest.fixture
def launched(monkeypatch):
    names, run = [], Queue.run

    def watched(queue, launches, *arguments):
        names.extend(launch.kernel.name for launch in launches)
        run(queue, launches, *arguments)

    monkeypatch.setattr(Queue, "run", watched)
    return names


def test_a_chain_is_one_launch_and_repeats_exactly(fixture):
    builder = GraphBuilder()
    graph = builder.graph(network(builder))
    first, compilation = fixture.run(graph, builder.feeds)
    assert fixture.executor.launch_count == 1
    assert len(compilation.scheduled) >= 8
    assert_close(first["y0"], evaluate(graph, builder.feeds)["y0"], 1e-4)
    for _ in range(200):
        np.testing.assert_array_equal(fixture.executor.run(builder.feeds, (), Recorder())["y0"], first["y0"])


def test_a_chain_reports_an_index_out_of_range(fixture):
    builder = GraphBuilder()
    with pytest.raises(InputError, match="an axis of 50"):
        fixture.run(builder.graph(network(builder, [50] * 12)), builder.feeds)


@pytest.mark.gpu
def test_a_stalled_chain_gives_way_to_single_launches(context_on, launched, monkeypatch, caplog):
    context = context_on("gpu")
    if not context.device.compute_capability:
        pytest.skip("this GPU has no chains")
    # More work-groups than can be resident, as if another program held part of the GPU.
    monkeypatch.setattr(PersistentKernel, "groups", 5 * context.device.compute_units)
    fixture = Fixture(context, Configuration("nvidia"))
    launched.clear()  # Of the quirks' checks.
    fixture.check(network, 1e-4)
    assert launched[0] == "run_chain"
    assert len(launched) > 8
    assert "launching kernels singly" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [0, STALLED])
def test_a_fault_code_leaves_an_earlier_one(context, earlier):
    fixture, builder = Fixture(context, Configuration(None, "layered")), GraphBuilder()
    graph = builder.graph(network(builder, [50] * 12))
    resources, code = fixture.engine.resources, np.array([earlier], np.int32)
    context.queue.write(resources.fault, code)
    seen, end = [], resources.transfers.end

    def watched(queue):
        end(queue)
        queue.read(resources.fault, code)
        seen.append(int(code[0]))

    resources.transfers.end = watched
    with pytest.raises(InputError, match="an axis of 50"):
        fixture.run(graph, builder.feeds)
    # After a stall the run is repeated, and only then is the index to blame.
    assert seen[:-1] == [STALLED] * bool(earlier) and seen[-1] > 0


def test_schedules_shrink_to_a_compiled_kernels_limit(context_on, monkeypatch):
    builder = GraphBuilder()
    graph = builder.graph(builder.apply("tanh", builder.floats(1000)))
    monkeypatch.setattr(Kernel, "max_group_size", 32)
    got, compilation = Fixture(context_on("cpu"), Configuration("desktop")).run(graph, builder.feeds)
    assert_close(got["y0"], np.tanh(builder.feeds["x0"]), 1e-5)
    assert [each.code.group_size for each in compilation.scheduled.values()] == [32]


def test_one_chain_serves_a_size_class_and_repeats_exactly(context):
    m = OnnxBuilder()
    x = m.feed(m.normal(2, 9, 32), ("batch", "length", 32), "x")
    for _ in range(3):
        x = m.node("Softmax", m.node("MatMul", x, m.normal(32, 32)), axis=1)
    model, random = m.model(x), np.random.default_rng(0)
    shapes = [(2, 9), (1, 47), (5, 1), (1, 2), (3, 16), (7, 3)]
    feeds = [{"x": random.standard_normal((*shape, 32), np.float32)} for shape in shapes]
    with Session(model, context) as session:
        engine, first = internals(session)[1], [session.run(each)[x] for each in feeds]
        for got, each in zip(first, feeds, strict=True):
            assert_close(got, oracle(model)(each)[x], 1e-4)
        # The table changes under helpers that are still looking at the last run's.
        for at in random.integers(0, len(feeds), 3000):
            np.testing.assert_array_equal(session.run(feeds[at])[x], first[at])
        (executor,) = engine.runner.executors()
        assert executor.launch_count == (1 if engine.compiler.chain else 6)


@pytest.mark.gpu
def test_a_chain_goes_without_its_buffers_only_while_nothing_else_uses_the_device(context_on, monkeypatch):
    context = context_on("gpu")
    if not FIXED_ADDRESSES.is_on(context):
        pytest.skip("this GPU has no chains")
    random = np.random.default_rng(0)
    weights = [random.standard_normal((64, 64), np.float32) / 8 for _ in range(6)]
    layers = " ".join(f"m{at} = MatMul(t{at}, w{at}) t{at + 1} = Tanh(m{at})" for at in range(6))
    head = '<ir_version: 8, opset_import: ["" : 17]> model (float[2, 64] t0) => (float[2, 64] t6)'
    model = parser.parse_model(f"{head} {{ {layers} }}")
    model.graph.initializer.extend(numpy_helper.from_array(each, f"w{at}") for at, each in enumerate(weights))
    counts, run = [], Queue.run

    def watched(queue, launches, *arguments):
        counts.extend(len(launch.kernel._memory) for launch in launches)
        run(queue, launches, *arguments)

    with Session(model.SerializeToString(), "gpu") as session:
        monkeypatch.setattr(Queue, "run", watched)
        for turn in range(7):
            if turn == 4:
                context.upload(np.ones(1)).release()
            x = random.standard_normal((2, 64), np.float32)
            wanted = functools.reduce(lambda y, each: np.tanh(y @ each), weights, x)
            assert_close(session.run({"t0": x})["t6"], wanted, 1e-4)
    assert [counts[0] - each for each in counts[-4:]] == [6, 0, 6, 6]


@pytest.mark.gpu
def test_size_classes_that_take_turns_go_without_their_buffers(context_on, monkeypatch):
    if not FIXED_ADDRESSES.is_on(context_on("gpu")):
        pytest.skip("this GPU has no chains")
    m, counts, run = OnnxBuilder(), [], Queue.run
    x = m.feed(m.normal(2, 64), ("batch", 64), "x")
    for _ in range(6):
        x = m.node("Tanh", m.node("MatMul", x, m.normal(64, 64) / 8))
    model, random = m.model(x), np.random.default_rng(0)

    def watched(queue, launches, *arguments):
        counts.extend(len(launch.kernel._memory) for launch in launches)
        run(queue, launches, *arguments)

    with Session(model, "gpu") as session:
        monkeypatch.setattr(Queue, "run", watched)
        for batch in (64, 8, 1, *[1, 60, 7] * 3, 33, 1, 2, 64, 5):
            feeds = {"x": random.standard_normal((batch, 64), np.float32)}
            assert_close(session.run(feeds)[x], oracle(model)(feeds)[x], 1e-4)
    assert [counts[2] - each for each in counts[-5:]] == [6] * 5
