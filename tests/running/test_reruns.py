"""For a run that is like the last, a session takes a shorter way, which must notice all that the long one does."""

import numpy as np
import pytest
from core.onnx_builder import OnnxBuilder
from onnx import parser

from clinfer import ClosedError, InputError, Session
from clinfer.opencl import Context

DOUBLED = parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20]>
    doubled (float[n, 4] x, float[1, 4] total) => (float[n, 4] twice, float[1, 4] next, float[n, 4] less) {
        axes = Constant<value_ints = [0]>()
        twice = Add(x, x)
        sums = ReduceSum(x, axes)
        next = Add(total, sums)
        less = Sub(x, total)
    }""").SerializeToString()


def warmed(session, feeds):
    for _ in range(3):
        session.run(feeds)
    return session


@pytest.mark.parametrize("rows", [3, 20_000])
def test_every_run_has_results_of_its_own_whatever_its_arrays(context, rows):
    x, total = np.arange(8.0 * rows, dtype="f4").reshape(-1, 4) % 9, np.ones((1, 4), "f4")
    unaligned = np.frombuffer(b"0" + x[:rows].tobytes(), "f4", offset=1).reshape(-1, 4)
    others = [x[rows:], x[::2], x[:rows].astype("f8"), x[:rows].astype(">f4"), unaligned, x[:rows].tolist(), x[:2], x]
    with Session(DOUBLED, context) as session:
        runs = []
        for other in others:
            assert warmed(session, {"x": x[:rows], "total": total})._rerun
            runs += [(each, session.run({"total": total, "x": each})) for each in (other, x[:rows], x[rows:])]
    for given, outputs in runs:
        assert list(outputs) == ["twice", "next", "less"]
        np.testing.assert_array_equal(outputs["twice"], 2 * np.asarray(given))
        np.testing.assert_array_equal(outputs["less"], np.asarray(given) - 1)


def test_bad_inputs_are_still_refused(context):
    m = OnnxBuilder()
    model = m.model(m.node("Gather", m.normal(5, 4), m.feed(np.array([1, 4]))))
    ((name, good),) = m.feeds.items()
    with Session(model, context) as session:
        for bad in ({}, {"other": good}, {name: good, "other": good}, [good], {name: good + 1}, {name: good / 3}):
            with pytest.raises(InputError):
                warmed(session, m.feeds).run(bad)
    with pytest.raises(ClosedError):
        session.run(m.feeds)


def test_other_shapes_take_the_short_way_through_every_size_class(context, monkeypatch):
    random, total = np.random.default_rng(0), np.ones((1, 4), "f4")
    with Session(DOUBLED, context, dims={"n": (1, 90)}) as session:
        for rows in (1, 5, 40, 80):
            session.run({"x": np.ones((rows, 4), "f4"), "total": total})
        monkeypatch.setattr(session, "_run", None)
        for rows in random.integers(1, 91, 60):
            x = random.standard_normal((rows, 4), np.float32)
            np.testing.assert_array_equal(session.run({"x": x, "total": total})["less"], x - 1)
        for shape, complaint in (
            ((91, 4), "from 1 to 90"),
            ((0, 4), "from 1 to 90"),
            ((5, 3), "must be"),
            ((4,), "must"),
        ):
            with pytest.raises(InputError, match=complaint):
                session.run({"x": np.ones(shape, "f4"), "total": total})


def test_an_input_that_nothing_reads_is_still_checked(context):
    head = '<ir_version: 10, opset_import: ["": 20]> unread (float[n] x, float[2] other) => (float[n] y)'
    with Session(parser.parse_model(head + " { y = Neg(x) }").SerializeToString(), context) as session:
        warmed(session, {"x": np.ones(3, "f4"), "other": np.ones(2, "f4")})
        with pytest.raises(InputError, match="'other' must be"):
            session.run({"x": np.ones(3, "f4"), "other": np.ones(5, "f4")})


def test_the_state_moves_on_and_can_be_replaced(context):
    feeds = {"x": np.ones((2, 4), "f4")}
    with Session(DOUBLED, context, state={"total": "next"}) as session:
        assert [session.run(feeds)["less"][0, 0] for _ in range(6)] == [1, -1, -3, -5, -7, -9]
        assert list(session.run(feeds)) == ["twice", "less"]
        with pytest.raises(InputError):
            session.run({"total": np.ones((1, 4), "f4")})
        session.set_state({"total": np.full((1, 4), 100, "f4")})
        assert [session.run(feeds)["less"][0, 0] for _ in range(2)] == [-99, -101]
        session.reset_state()
        assert [session.run(feeds)["less"][0, 0] for _ in range(4)] == [1, -1, -3, -5]


def test_memory_that_has_moved_or_gone_is_noticed(context):
    feeds = {"x": np.ones((2, 4), "f4"), "total": np.ones((1, 4), "f4")}
    with Context(context.device) as own, Session(DOUBLED, own, dims={"n": (1, 9999)}) as session:
        warmed(session, feeds).prepare()
        np.testing.assert_array_equal(session.run(feeds)["next"], 3)
        warmed(session, feeds)
        own.close()
        with pytest.raises(ClosedError):
            session.run(feeds)
