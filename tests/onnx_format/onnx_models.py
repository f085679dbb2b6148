"""Builds small models, and compares the importer's reading of them with ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx_format.stage_driver import run_model

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


class Fixed:
    """An input that is stored in the model."""

    def __init__(self, values, dtype=None):
        self.array = np.asarray(values, dtype)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng([len(shape), *shape]).integers(low, high, shape).astype(dtype)


def parsed(text, opset=21):
    """A model from ONNX's text syntax."""
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{text}')


def one_node(operator, inputs, opset=21, outputs=1, attributes=None, **attrs):
    """The model and its feeds. An input is an array, a Fixed or None. `attributes` may have any names."""
    domain, _, op_type = operator.rpartition(".")
    names = ["" if each is None else f"x{at}" for at, each in enumerate(inputs)]
    named = list(zip(names, inputs, strict=True))
    feeds = {name: np.asarray(each) for name, each in named if name and not isinstance(each, Fixed)}
    results = [f"y{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, "node", domain=domain, **attrs, **attributes or {})],
        "graph",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(each.array, name) for name, each in named if isinstance(each, Fixed)],
    )
    versions = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1), helper.make_opsetid(ML, 3)]
    return helper.make_model(graph, opset_imports=versions, ir_version=10), feeds


def oracle(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(ours, theirs, tolerance=2e-5, label=""):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
    if theirs.dtype == object:
        np.testing.assert_array_equal(ours, theirs, label)
    else:
        limits = {"rtol": min(tolerance, 1e-2), "atol": tolerance}
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), **limits, err_msg=label)


def compare(model, feeds, tolerance=2e-5):
    """Returns the stages that ran."""
    stages = []
    for got, wanted in zip(run_model(model.SerializeToString(), feeds, stages), oracle(model, feeds), strict=True):
        for ours, theirs in zip(got, wanted, strict=True) if isinstance(wanted, list) else [(got, wanted)]:
            assert_close(ours, theirs, tolerance)
    return stages


def check(operator, *inputs, tolerance=2e-5, **options):
    """One node agrees with ONNX Runtime, and needs no host."""
    assert not any(stage.host_layer for stage in compare(*one_node(operator, inputs, **options), tolerance))
