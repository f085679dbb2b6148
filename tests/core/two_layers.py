"""The one small model that the tests of a session share, so that it is compiled once."""

import numpy as np
from core.harness import assert_close
from core.onnx_builder import OnnxBuilder

_m = OnnxBuilder()
_FIRST, _BIAS, _SECOND = _m.normal(16, 24), _m.normal(24), _m.normal(24, 16)
_product = _m.node("MatMul", _m.feed(_m.normal(3, 16), ("batch", 16), "x"), _FIRST, name="first")
_hidden = _m.node("Relu", _m.node("Add", _product, _BIAS, name="bias"), name="relu")

MODEL, FEEDS = _m.model(_m.node("MatMul", _hidden, _SECOND, name="second"), _hidden), _m.feeds


def assert_right(outputs, feeds=FEEDS):
    hidden = np.maximum(feeds["x"] @ _FIRST + _BIAS, 0)
    assert_close(outputs["relu"], hidden, 1e-5)
    assert_close(outputs["second"], hidden @ _SECOND, 1e-5)
