from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from clinfer.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in a folder of its own. An exception that escapes it fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([str(each) for each in arguments])
        result = Result(ended.value.code or 0, *capsys.readouterr())
        assert result.status == status, result
        return result

    return run


@pytest.fixture
def write_model(tmp_path):
    """`inputs` and `outputs` give a type and a shape for each name."""

    def write(nodes, inputs, outputs, weights=None):
        def declare(tensors):
            return [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
                for name, (dtype, shape) in tensors.items()
            ]

        constants = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
        graph = helper.make_graph(nodes, "test", declare(inputs), declare(outputs), constants)
        path = tmp_path / "a model.onnx"
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
        return path

    return write


@pytest.fixture
def identity(write_model):
    def write(shape, dtype=np.float32):
        return write_model([helper.make_node("Identity", ["x"], ["y"])], {"x": (dtype, shape)}, {"y": (dtype, shape)})

    return write


@pytest.fixture
def classifier(write_model):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"], name="dense"),
        helper.make_node("Relu", ["product"], ["features"], name="rectify"),
        helper.make_node("Softmax", ["features"], ["scores"], name="normalise"),
    ]
    weights = {"w": np.random.default_rng(0).standard_normal((24, 16), np.float32)}
    return write_model(nodes, {"x": (np.float32, ["batch", 24])}, {"scores": (np.float32, ["batch", 16])}, weights)


@pytest.fixture
def with_host_layer(write_model):
    nodes = [
        helper.make_node("Relu", ["x"], ["positive"], name="rectify"),
        helper.make_node("Det", ["positive"], ["volume"], name="determinant"),
        helper.make_node("Neg", ["volume"], ["y"], name="negate"),
    ]
    return write_model(nodes, {"x": (np.float32, [2, 3, 3])}, {"y": (np.float32, [2])})
