"""Recurrent layers are loops, compiled once for all the lengths of a size class."""

import numpy as np
import pytest
from control_flow.sessions import EACH_EXECUTOR, agree, assert_compiled, opened
from onnx_format.onnx_models import Fixed, floats, one_node
from tflite_format.oracle import Case, assert_same, litert, state, weights
from tflite_format.writer import ModelWriter, options

from clinfer import InputError

WIDTH, HIDDEN = 5, 7


def recurrent(operator, direction="forward", lengths=False, initial=False, **attrs):
    ways, gates = 1 + (direction == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[operator] * HIDDEN
    stored = [Fixed(floats(ways, *shape) / 3) for shape in ((gates, WIDTH), (gates, HIDDEN), (2 * gates,))]
    rest = [np.zeros(1, np.int32) if lengths else None, floats(ways, 1, HIDDEN) if initial else None]
    outputs = 3 if operator == "LSTM" else 2
    model, _ = one_node(
        operator, [floats(1, 1, WIDTH), *stored, *rest], 21, outputs, hidden_size=HIDDEN, direction=direction, **attrs
    )
    free = {"x0": {0: "sequence", 1: "batch"}, "x4": {0: "batch"}, "x5": {1: "batch"}}
    for info in model.graph.input:
        for axis, name in free[info.name].items():
            info.type.tensor_type.shape.dim[axis].dim_param = name

    def feeds(steps, batch):
        given = {"x0": floats(steps, batch, WIDTH), "x5": floats(ways, batch, HIDDEN)}
        given["x4"] = np.int32([steps, 0, 1, steps - 1])[:batch]
        return {info.name: given[info.name] for info in model.graph.input}

    return model, feeds


@EACH_EXECUTOR
@pytest.mark.parametrize(
    ("operator", "settings"),
    [
        ("LSTM", {"direction": "bidirectional", "lengths": True, "initial": True}),
        pytest.param("GRU", {"direction": "reverse", "linear_before_reset": 1}, marks=pytest.mark.slow),
        pytest.param("GRU", {"initial": True}, marks=pytest.mark.slow),
        pytest.param("RNN", {"direction": "bidirectional"}, marks=pytest.mark.slow),
    ],
)
def test_one_executable_serves_every_length_and_batch(operator, settings, executor, context_on):
    model, feeds = recurrent(operator, **settings)
    with opened(model, executor, context_on) as session:
        agree(session, model, [feeds(*shape) for shape in ((5, 3), (2, 2), (1, 4), (16, 2), (11, 4), (7, 2))])
        assert_compiled(session, 1, loops=1 + (settings.get("direction") == "bidirectional"))


@pytest.mark.slow
@EACH_EXECUTOR
def test_a_single_row_may_be_very_long(executor, context_on):
    model, feeds = recurrent("LSTM")
    with opened(model, executor, context_on) as session:
        agree(session, model, [feeds(steps, 1) for steps in (400, 385, 1021)])
        assert_compiled(session, 1, loops=1)
        agree(session, model, [feeds(1, 1), feeds(20_001 if executor == "chain" else 2, 1)])


@EACH_EXECUTOR
def test_a_sequence_length_out_of_range_is_an_input_error(executor, context_on):
    model, feeds = recurrent("LSTM", "bidirectional", lengths=True, initial=True)
    with opened(model, executor, context_on) as session:
        for length in (6, -1, -6, 2**31 - 1):
            with pytest.raises(InputError, match="out of range"):
                session.run(feeds(5, 3) | {"x4": np.int32([5, length, 0])})
        agree(session, model, [feeds(5, 3)])


@EACH_EXECUTOR
def test_a_tflite_layer_on_a_stored_sequence(executor, context_on):
    operands = [
        weights(2, 3, WIDTH),
        weights(HIDDEN, WIDTH),
        weights(HIDDEN, HIDDEN),
        weights(HIDDEN),
        state(2, HIDDEN),
    ]
    model, feeds = Case("UNIDIRECTIONAL_SEQUENCE_RNN", operands, options("SequenceRNN")).build()
    with opened(model, executor, context_on) as session:
        assert_same(list(session.run(feeds).values()), litert(model, feeds))


@pytest.mark.slow
@EACH_EXECUTOR
def test_a_tflite_lstm_of_any_length(executor, context_on):
    model = ModelWriter()
    graph = model.main

    def per_gate(*shape):
        return [graph.constant(floats(*shape, seed=gate) / 3) for gate in range(4)]

    stored = [*per_gate(HIDDEN, WIDTH), *per_gate(HIDDEN, HIDDEN), None, None, None, *per_gate(HIDDEN), None, None]
    states = [graph.tensor(np.float32, (2, HIDDEN), isVariable=True) for _ in range(2)]
    settings = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4)
    x = graph.input("x", (2, -1, WIDTH))
    graph.output(graph.apply("UNIDIRECTIONAL_SEQUENCE_LSTM", [x, *stored, *states], settings))
    with opened(model.bytes(), executor, context_on) as session:
        for steps in (9, 2, 3, 48, 17):
            feeds = {"x": floats(2, steps, WIDTH)}
            assert_same(list(session.run(feeds).values()), litert(model.bytes(), feeds))
        assert_compiled(session, 1, loops=1)
