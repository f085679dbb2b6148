"""Whole models with no layer on the host, against the runtime of their own format."""

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from architectures import ARCHITECTURES
from checks import require_close
from core.onnx_builder import oracle
from models import MODELS
from quantized import QUANTIZED

from clinfer import Session

TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}
FROM_SHARED = ("resnet8", "vww", "kws", "anomaly")


def expected(model, feeds):
    if model.format == "onnx":
        return oracle(str(model.path()))(feeds)
    # The reference kernels define int8 results, but lack MediaPipe's custom operator.
    kernels = OpResolverType.BUILTIN_REF if model.name.startswith(FROM_SHARED) else OpResolverType.AUTO
    interpreter = Interpreter(str(model.path()), num_threads=1, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    for each in interpreter.get_input_details():
        interpreter.set_tensor(each["index"], feeds[each["name"]])
    interpreter.invoke()
    return {each["name"]: interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()}


def output_step(model, name):
    graph = onnx.load(model.path()).graph
    (scale,) = (node.input[1] for node in graph.node if node.output[0] == name)
    return next(onnx.numpy_helper.to_array(each) for each in graph.initializer if each.name == scale)


def check(context, model, precision, batch=1):
    feeds = model.feeds(batch)
    with Session(model.path(), context, precision, ["fused"]) as session:
        got = session.run(feeds)
    wanted = expected(model, feeds)
    assert list(got) == list(wanted)
    for name, array in wanted.items():
        assert (got[name].shape, got[name].dtype) == (array.shape, array.dtype), name
        difference = got[name].astype(float) - array
        if array.dtype.itemsize == 1:
            assert np.abs(difference).max() <= 1, name
        elif model.name.endswith("-qdq"):
            # Float sums in another order round the other way now and then, as between ONNX Runtime's own levels.
            steps = np.abs(difference / output_step(model, name)).round()
            assert steps.max() <= 1 and steps.mean() <= 0.2, name
        else:
            assert np.linalg.norm(difference) <= TOLERANCES[precision] * np.linalg.norm(array.astype(float)), name


def marks_of(name):
    return [] if name == "minilm" else [pytest.mark.shared if name.startswith(FROM_SHARED) else pytest.mark.slow]


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=marks_of(name))
        for name in MODELS
        for precision in TOLERANCES
        if precision == "fp32" or not name.endswith("int8")
    ],
)
def test_benchmark_set(context, name, precision):
    check(context, MODELS[name], precision)


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(context, name):
    check(context, ARCHITECTURES[name], "fp32", batch=1 if name == "ssdlite" else 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTIZED)
def test_full_size_qdq_model(context, name):
    model = QUANTIZED[name]
    feeds = model.feeds(2)
    with Session(model.path(), context, backends=["fused"]) as session:
        require_close(list(session.run(feeds).values()), list(expected(model, feeds).values()), "qdq")
