"""The 8-bit LSTM equals LiteRT's to the bit."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import ActivationFunctionType as Activation
from tflite_format.oracle import assert_same, data, litert
from tflite_format.writer import ModelWriter, Type, options

from clinfer import ModelError, Session


def lstm(
    shape=(2, 3, 5),
    width=8,
    cell=2**-11,
    input_gate=True,
    peepholes=False,
    norms=False,
    projection=0,
    zero=-4,
    **fields,
):
    """The file, and inputs for it."""
    model, rng = ModelWriter(), np.random.default_rng(0)
    graph, x, state = model.main, Type(np.int8, 0.02, 5), Type(np.int8, 0.0071, zero)

    def constant(dtype, scale, reach, *shape):
        return graph.constant(rng.integers(-reach, reach, shape).astype(dtype), Type(dtype, scale * rng.uniform(1, 2)))

    def gates(*arguments, present=True):
        return [constant(*arguments) if present and (gate or input_gate) else None for gate in range(4)]

    outputs = projection or width
    operands = [graph.input("x", shape, x), *gates(np.int8, 0.006, 127, width, shape[-1])]
    operands += gates(np.int8, 0.004, 127, width, outputs)
    operands += gates(np.int16, 2e-5, 32767, width, present=peepholes)[:3]
    operands += gates(np.int32, 1e-4, 10**7 if norms else 10**4, width)
    operands += [constant(np.int8, 0.005, 127, outputs, width) if projection else None]
    operands += [constant(np.int32, 1e-4, 2000, outputs) if projection else None]
    batch = shape[1 if fields.get("timeMajor") else 0]
    operands += [graph.tensor(state, (batch, outputs), isVariable=True)]
    operands += [graph.tensor(Type(np.int16, cell), (batch, width), isVariable=True)]
    operands += gates(np.int16, 3e-5, 32767, width, present=norms)
    hidden = Type(np.int8, 0.006) if projection else state
    inner = [*(Type(np.int16, scale) for scale in (3e-4, 0.7, 1e-4, 0.02)), hidden]
    name, table = (
        ("LSTM", "LSTM") if len(shape) == 2 else ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM")
    )
    settings = options(table, fusedActivationFunction=Activation.TANH, **fields)
    graph.output(graph.tensor(state))
    graph.operator(name, operands, graph.table.outputs, settings, [graph.tensor(kind, (0,)) for kind in inner])
    return model.bytes(), {"x": data(*shape, kind=x).array(rng)}


VARIANTS = {
    "plain": {"cellClip": 10.0},
    "one step": {"shape": (2, 5)},
    "time first": {"timeMajor": True, "cellClip": 0.6},
    "no input gate": {"input_gate": False, "peepholes": True},
    "projection": {"projection": 6, "projClip": 0.5},
    "norms": {"norms": True, "peepholes": True, "projection": 8, "shape": (2, 2, 5)},
    "norms of an odd width": {"norms": True, "width": 7, "shape": (2, 2, 5)},
}


@pytest.mark.parametrize("variant", ["plain", "norms"])
def test_on_each_back_end(run, variant):
    model, feeds = lstm(**VARIANTS[variant])
    assert_same(run(model, feeds), litert(model, feeds))


@pytest.mark.parametrize("power", [-15, -12, -9])
@pytest.mark.parametrize("variant", VARIANTS)
def test_many_sequences(variant, power):
    model, feeds = lstm(
        **VARIANTS[variant] | {"shape": (600, 5) if variant == "one step" else (60, 8, 5)}, cell=2.0**power
    )
    assert_same(list(Session(model, backends=["reference"]).run(feeds).values()), litert(model, feeds))


def test_a_cell_whose_scale_is_no_power_of_two_is_refused():
    model, feeds = lstm(cell=0.0007)
    with pytest.raises(ModelError, match="not a power of two"):
        Session(model, backends=["reference"]).run(feeds)
