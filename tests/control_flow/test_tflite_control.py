"""WHILE and IF as commands."""

import numpy as np
import pytest
from control_flow.sessions import EACH_EXECUTOR, assert_compiled, opened
from onnx_format.onnx_models import floats
from onnx_format.stage_driver import traced
from tflite_format.oracle import assert_same, litert
from tflite_format.writer import ModelWriter, options

from clinfer.formats import load_model

WIDTH = 6


def whole(graph, operator, *operands, settings=None):
    return graph.apply(operator, list(operands), settings, np.int32)


def with_row(body, rows, row, time, update):
    """The two forms that TensorFlow gives to a write to a tensor list."""

    def vector(first, rest):
        parts = whole(body, "RESHAPE", first, body.constant([1])), body.constant([rest] * 2)
        return whole(body, "CONCATENATION", *parts, settings=options("Concatenation"))

    row = body.apply("EXPAND_DIMS", [row, body.constant(0)])
    if update != "slices":
        place = time if update == "in place" else whole(body, "SUB", body.constant(3), time)
        return body.apply("DYNAMIC_UPDATE_SLICE", [rows, row, vector(place, 0)])
    before = body.apply("SLICE", [rows, body.constant([0] * 3), vector(time, -1)])
    following = whole(body, "ADD", time, body.constant(1))
    after = body.apply("SLICE", [rows, vector(following, 0), body.constant([-1] * 3)])
    return body.apply("CONCATENATION", [before, row, after], options("Concatenation"))


def keras_rnn(update):
    """The states are the time, its bound, the list of outputs, the cell's state, the sequence and the weights."""
    model = ModelWriter()
    condition, body, graph = model.subgraph(), model.subgraph(), model.main

    def states(each):
        numbers = [each.input(name, (), np.int32) for name in ("time", "bound")]
        shapes = {"rows": (-1, 2, WIDTH), "h": (2, WIDTH), "x": (-1, 2, WIDTH), "w": (WIDTH, WIDTH)}
        return [*numbers, *(each.input(*item) for item in shapes.items())]

    time, bound, *_ = states(condition)
    tests = [condition.apply("LESS", [time, each], kind=np.bool_) for each in (bound, condition.constant(1000))]
    condition.output(condition.apply("LOGICAL_AND", tests, kind=np.bool_))
    time, bound, rows, h, x, w = states(body)
    product = body.apply("FULLY_CONNECTED", [h, w, None], options("FullyConnected"))
    h = body.apply("TANH", [body.apply("ADD", [product, body.apply("GATHER", [x, time], options("Gather"))])])
    body.output(whole(body, "ADD", time, body.constant(1)), bound, with_row(body, rows, h, time, update), h, x, w)

    x = graph.input("x", (-1, 2, WIDTH))
    length = whole(graph, "GATHER", whole(graph, "SHAPE", x, settings=options("Shape", outType=2)), graph.constant(0))
    stored = [graph.constant(each) for each in (np.zeros((2, WIDTH), np.float32), floats(WIDTH, WIDTH) / 3)]
    results = [graph.tensor(np.int32 if at < 2 else np.float32) for at in range(6)]
    operands = [graph.constant(0), length, graph.apply("NEG", [x]), stored[0], x, stored[1]]
    graph.operator("WHILE", operands, results, options("While", condSubgraphIndex=1, bodySubgraphIndex=2))
    graph.output(results[0], results[2], results[3])
    return model.bytes()


def agree(session, model, runs):
    for feeds in runs:
        assert_same(list(session.run(feeds).values()), litert(model, feeds))


@EACH_EXECUTOR
@pytest.mark.parametrize(
    "update", ["slices", *(pytest.param(each, marks=pytest.mark.slow) for each in ("in place", "out of order"))]
)
def test_a_while_that_counts_to_a_shape(update, executor, context_on):
    model = keras_rnn(update)
    with opened(model, executor, context_on) as session:
        agree(session, model, [{"x": floats(steps, 2, WIDTH)} for steps in (12, 9, 31, 64)])
        assert_compiled(session, 1, loops=1)


@pytest.mark.parametrize(("update", "states"), [("slices", 1), ("in place", 1), ("out of order", 2)])
def test_a_count_is_known_and_a_list_filled_in_order_is_no_state(update, states):
    graph = traced(load_model(keras_rnn(update)).start, {"x": floats(7, 2, WIDTH)}).graph
    (loop,) = (node.attrs for node in graph.nodes if node.op == "loop")
    assert (loop["count"], loop["conditional"], loop["states"]) == (7, False, states)


@EACH_EXECUTOR
def test_a_while_on_data_with_a_branch_inside(executor, context_on):
    """Collatz's steps."""
    model = ModelWriter()
    condition, body, odd, even = (model.subgraph() for _ in range(4))
    n, _ = (condition.input(name, (), np.int32) for name in ("n", "steps"))
    condition.output(condition.apply("GREATER", [n, condition.constant(1)], kind=np.bool_))
    odd.output(whole(odd, "ADD", whole(odd, "MUL", odd.input("n", (), np.int32), odd.constant(3)), odd.constant(1)))
    even.output(whole(even, "FLOOR_DIV", even.input("n", (), np.int32), even.constant(2)))
    n, steps = (body.input(name, (), np.int32) for name in ("n", "steps"))
    is_odd = body.apply("EQUAL", [whole(body, "FLOOR_MOD", n, body.constant(2)), body.constant(1)], kind=np.bool_)
    following = whole(body, "IF", is_odd, n, settings=options("If", thenSubgraphIndex=3, elseSubgraphIndex=4))
    body.output(following, whole(body, "ADD", steps, body.constant(1)))
    graph = model.main
    operands, results = [graph.input("n", (), np.int32), graph.constant(0)], [graph.tensor(np.int32) for _ in range(2)]
    graph.operator("WHILE", operands, results, options("While", condSubgraphIndex=1, bodySubgraphIndex=2))
    graph.output(*results)
    with opened(model.bytes(), executor, context_on) as session:
        agree(session, model.bytes(), [{"n": np.array(each, np.int32)} for each in (6, 1, 2, 3, 27, 0)])
        assert_compiled(session, 1, loops=1, branches=1)
