"""Unchanged libraries give the same results on clinfer as on ONNX Runtime."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


def python(*arguments):
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=1200, check=False)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "words"),
    [("magika", ["python", "json", "csv"]), ("fastembed", []), ("rapidocr", ["Kernels are", "tuned in 2 steps"])],
)
def test_library(library, words):
    program = Path(__file__).with_name("library_programs.py")
    ours, theirs = (json.loads(python(program, library, *extra)) for extra in (["clinfer"], []))
    assert (ours["native"], theirs["native"]) == (False, True)
    assert ours["words"] == theirs["words"] == words
    np.testing.assert_allclose(ours["numbers"], theirs["numbers"], atol=1e-4)


def test_install_gives_its_options_only_to_the_stand_in():
    program = """if True:
        import importlib.util, onnx.parser
        import clinfer.compat.onnxruntime as direct
        direct.install(backends="reference")
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        assert importlib.util.find_spec("onnxruntime")
        assert InvalidArgument is direct.capi.onnxruntime_pybind11_state.InvalidArgument
        text = '<ir_version: 9, opset_import: ["": 18]> g (float x) => (float y) { y = Neg(x) }'
        model = onnx.parser.parse_model(text).SerializeToString()
        print([ort.InferenceSession(model).clinfer_session.device is None for ort in (onnxruntime, direct)])
    """
    assert python("-c", program).strip() == "[True, False]"
