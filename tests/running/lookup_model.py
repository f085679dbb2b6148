"""A model with a free extent, sums whose order shows in the last bits, and an index that can be out of range."""

import numpy as np
from core.harness import assert_close
from core.onnx_builder import OnnxBuilder, oracle

_m = OnnxBuilder()
_x, _ids = _m.feed(_m.normal(1, 200), ("rows", 200), "x"), _m.feed([0], name="ids")
_hidden = _m.node("Add", _m.node("MatMul", _x, _m.normal(200, 40) / 16), _m.node("Gather", _m.normal(5, 40), _ids))
MODEL = _m.model(_m.node("Softmax", _hidden, name="y"))
_expected = oracle(MODEL)


def item(number, rows=6):
    return {"x": np.random.default_rng(number).standard_normal((rows, 200), "f4"), "ids": np.array([number % 5])}


def assert_answers(session, feeds):
    assert_close(session.run(feeds)["y"], _expected(feeds)["y"], 1e-5)
