"""`Session.stream`."""

import gc
import itertools
import threading
import weakref

import numpy as np
import pytest
from core.harness import assert_close
from core.onnx_builder import OnnxBuilder, oracle
from running import lookup_model

import clinfer
from clinfer import Session
from clinfer.opencl import Buffer, DeviceArray, Event, PinnedMemory, Queue

WIDTH = 1024
_m = OnnxBuilder()
_x, _ids = _m.feed(_m.normal(1, WIDTH), ("rows", WIDTH), "x"), _m.feed([0], name="ids")
MODEL = _m.model(_m.node("Add", _x, _m.node("Gather", _m.normal(5, WIDTH), _ids), name="y"), _x)
ROWS = [40, 40, 40, 2, 40, 2, 2, 600, 600, 40, 600, 600, 0, 0, 40]
"""The largest are moved in pieces."""


@pytest.fixture
def context(open_session):
    return open_session.keywords["device"]


def item(number, rows=40):
    return {"x": np.random.default_rng(number).standard_normal((rows, WIDTH), "f4"), "ids": np.array([number % 5])}


def assert_answers(outputs, feeds, expected=oracle(MODEL)):  # noqa: B008
    assert list(outputs) == ["y", "x"]
    for name, wanted in expected(feeds).items():
        np.testing.assert_array_equal(outputs[name], wanted, strict=True)


def held(context):
    """Threads, and the context's memory and queues."""
    alive = [each for each in context._root._dependents if not each.released]
    memory = [each for each in alive if isinstance(each, Buffer | PinnedMemory | Queue)]
    return set(map(weakref.ref, [*threading.enumerate(), *memory]))


def test_results_keep_their_order_while_shapes_change_and_the_producer_reuses_its_arrays(open_session):
    def producer():
        x, ids = np.empty((max(ROWS), WIDTH), "f4"), np.empty(1, "i8")
        for number, rows in enumerate(ROWS):
            x[:rows], ids[:] = item(number, rows).values()
            yield {"x": x[:rows], "ids": ids}
            x[:], ids[:] = np.nan, 99

    with open_session(MODEL) as session:
        assert list(session.stream([])) == []
        results = list(session.stream(producer()))
    for (number, rows), outputs in zip(enumerate(ROWS), results, strict=True):
        assert_answers(outputs, item(number, rows))


def test_a_producer_may_reuse_a_device_array(open_session, context):
    def producer():
        x = DeviceArray(context.buffer(40 * WIDTH * 4), (40, WIDTH), "f4")
        for number in range(5):
            context.queue.write(x.buffer, item(number)["x"])
            yield item(number) | {"x": x}

    with open_session(MODEL) as session:
        for number, outputs in enumerate(session.stream(producer())):
            assert_answers(outputs, item(number))


def test_it_is_lazy_and_reads_at_most_one_item_ahead(open_session, context):
    taken = []
    with open_session(MODEL) as session:
        stream = session.stream(taken.append(number) or item(number) for number in itertools.count())
        assert not taken
        for number, outputs in zip(range(6), stream, strict=False):
            assert len(taken) == number + (1 if context.device.shares_host_memory else 2)
            assert_answers(outputs, item(number))
            assert_answers(session.run(item(9)), item(9))


def test_an_item_is_uploaded_and_queued_before_the_last_one_is_waited_for(discrete, monkeypatch):
    def note(kind, name):
        original = getattr(kind, name)

        def noted(self, *arguments, **options):
            place = "" if kind is Event else " 1" if self is discrete.queue else " 2"
            calls.append(name + place)
            return original(self, *arguments, **options)

        monkeypatch.setattr(kind, name, noted)

    calls, items = [], [lookup_model.item(number) for number in range(3)]
    with Session(lookup_model.MODEL, discrete, chain_kernels=False) as session:
        session.run(items[0])
        for kind, name in [(Queue, "write"), (Queue, "read"), (Queue, "run"), (Event, "wait")]:
            note(kind, name)
        monkeypatch.setattr(discrete.queue, "wait", lambda: calls.append("drain"))
        list(session.stream(items))
        monkeypatch.undo()
    start, end = ["write 2", "run 1"], ["wait", "read 2"]
    assert [call for call, _ in itertools.groupby(calls)] == start * 2 + end + start + end * 2


@pytest.mark.parametrize("place", [0, 1, 4, 5])
@pytest.mark.parametrize("fault", ["shape", "index", "producer"])
def test_an_error_comes_at_its_place(open_session, place, fault):
    def producer():
        for number in range(6):
            if number == place and fault == "producer":
                raise OSError("unreadable")
            wrong = {"x": np.zeros(3, "f4")} if fault == "shape" else {"ids": np.array([5])}
            yield item(number) | (wrong if number == place else {})

    with open_session(MODEL) as session:
        stream = session.stream(producer())
        for number in range(place):
            assert_answers(next(stream), item(number))
        with pytest.raises(OSError if fault == "producer" else clinfer.InputError):
            next(stream)
        assert list(stream) == []
        assert_answers(session.run(item(7)), item(7))


@pytest.mark.parametrize("ending", ["dropped", "closed", "in a cycle", "session closed"])
def test_nothing_is_left_behind(open_session, context, ending):
    before = held(context)
    with open_session(MODEL) as session:
        for _ in range(3):
            session.run(item(0))
        of_the_session = held(context)
        stream = session.stream(item(number) for number in itertools.count())
        for _ in range(4):
            next(stream)
        if ending == "session closed":
            session.close()
            assert held(context) <= before
            with pytest.raises(clinfer.ClosedError):
                next(stream)
        elif ending == "closed":
            stream.close()
        elif ending == "dropped":
            del stream
        else:
            cycle = [stream]
            cycle.append(cycle)
            del stream, cycle
            gc.collect()
        assert held(context) <= of_the_session


def test_streams_can_feed_each_other_and_cross_host_layers(open_session):
    m = OnnxBuilder()
    x = m.feed(m.normal(8192, 2, 2), name="x")
    model = m.model(m.node("Add", m.node("Unsqueeze", m.node("Det", m.node("Neg", x)), [1, 2]), x, name="y"))
    items, expected = [{"x": m.normal(8192, 2, 2)} for _ in range(5)], oracle(model)
    with open_session(model) as session:
        twice = session.stream({"x": outputs["y"]} for outputs in session.stream(items))
        for feeds, outputs in zip(items, twice, strict=True):
            assert_close(outputs["y"], expected({"x": expected(feeds)["y"]})["y"], 1e-4)


def test_on_the_host_and_with_wrong_arguments():
    with Session(MODEL, backends=["reference"]) as session:
        assert_answers(*session.stream([item(1)]), item(1))
        for wrong in (item(1), 5):
            with pytest.raises(clinfer.InputError, match="iterable of dicts"):
                session.stream(wrong)
    with pytest.raises(clinfer.ClosedError):
        session.stream([])


def test_a_long_stream_may_change_its_way_and_keeps_its_order(open_session):
    with open_session(MODEL) as session:
        results = list(session.stream(item(number % 7, 1 + number % 5) for number in range(70)))
    for number, outputs in zip(range(70), results, strict=True):
        assert_answers(outputs, item(number % 7, 1 + number % 5))
