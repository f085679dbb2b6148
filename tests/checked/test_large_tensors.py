"""Tensors near and beyond what 32-bit indices reach. They are broadcasts, so none takes memory."""

import numpy as np
import pytest
from core.harness import TARGETS, assert_close, computations
from core.onnx_builder import OnnxBuilder

from clinfer import Session, UnsupportedError
from clinfer.compiler.support import MOST_ELEMENTS, refusal
from clinfer.graph import Builder, Graph
from clinfer.kernels import generate, template_for

ROWS = 46_000
LARGEST = MOST_ELEMENTS // ROWS
"""Columns."""


def expanded(columns):
    m = OnnxBuilder()
    return m, m.node("Expand", m.floats(ROWS, 1), [ROWS, columns])


def test_the_last_elements_of_the_largest_tensor_are_right(context):
    m, wide = expanded(LARGEST)
    flat = m.node("Reshape", m.node("Add", wide, m.floats(LARGEST)), [-1])
    places = np.array([0, 2**30 + 7, ROWS * LARGEST - LARGEST - 1, ROWS * LARGEST - 1])
    with Session(m.model(m.node("Gather", flat, m.feed(places))), context, backends=["fused"]) as session:
        (got,) = session.run(m.feeds).values()
    assert_close(got, m.feeds["x0"][places // LARGEST, 0] + m.feeds["x1"][places % LARGEST], 1e-6)


@pytest.mark.slow
def test_a_reduction_over_the_largest_tensor(context):
    m, wide = expanded(LARGEST)
    y = m.node("ReduceMax", m.node("Add", wide, m.floats(LARGEST)), [1])
    with Session(m.model(y), context, backends=["fused"]) as session:
        assert_close(session.run(m.feeds)[y], m.feeds["x0"] + m.feeds["x1"].max(), 1e-6)


@pytest.mark.parametrize("columns", [LARGEST + 1, 2**31 // ROWS + 1, 2**32 // ROWS + 1])
def test_a_larger_one_is_refused_by_the_device(context_on, columns):
    m, wide = expanded(columns)
    model = m.model(m.node("ReduceMax", wide, [1]))
    with (
        pytest.raises(UnsupportedError, match="32-bit"),
        Session(model, context_on("cpu"), backends=["fused"]) as session,
    ):
        session.run(m.feeds)


def test_a_larger_one_goes_to_the_host(context_on):
    m, wide = expanded(LARGEST + 1)
    y = m.node("Neg", m.node("Slice", wide, [-3, -2], [ROWS, LARGEST + 1]))
    with Session(m.model(y), context_on("cpu")) as session:
        assert_close(session.run(m.feeds)[y], -m.feeds["x0"][-3:].repeat(2, 1), 0)


def test_positions_that_would_wrap_are_refused_though_the_tensors_fit():
    b = Builder()
    x = b.input((1, 2**30, 1), "f4")
    assert "32-bit" in refusal(b.pool(x, "sum", [1], [2**20], [1], [(2**29, 2**29)]), doubles=True)
    assert "32-bit" in refusal(b.pad(b.input([2**30], "u1"), [(1, 1)], mode="reflect"), doubles=True)
    assert refusal(b.pad(b.input([2**30], "u1"), [(1, 1)]), doubles=True) is None


def kernels(node, inputs, target):
    return computations(Graph({f"x{at}": each for at, each in enumerate(inputs)}, {"y": node}), target)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.family)
def test_a_scatter_has_no_more_work_items_than_an_int_counts(target):
    b = Builder()
    inputs = [b.input((2, 2**26), "f4"), b.input((1, 2**26), "i4"), b.input((1, 2**26), "f4")]
    (scatter,) = kernels(b.scatter(*inputs, 0), inputs, target)
    default = template_for(scatter, target).default(scatter, target)
    for schedule in (default, *(each for each in default.alternatives(scatter, target) if each.fits(scatter, target))):
        code = generate(scatter, schedule, target)
        assert code.groups * code.group_size < 2**31


def test_a_stored_schedule_that_would_count_past_an_int_does_not_fit():
    b, target = Builder(), TARGETS[1]
    x = b.input((1000, 8), "f4")
    (negation,), (total,) = (kernels(y, [x], target) for y in (b.apply("neg", x), b.reduce(x, "sum", [1])))
    for computation, text in [
        (negation, "map lanes=1 run={} group=128"),
        (total, "reduction lanes=1 team=1 teams=128 run={}"),
    ]:
        parse = template_for(computation, target).parse
        assert parse(text.format(4)).fits(computation, target)
        assert not parse(text.format(2**25)).fits(computation, target)
