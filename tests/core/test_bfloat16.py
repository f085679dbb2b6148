"""`precision="bf16"`: a CPU's products round their factors, and nothing else changes."""

import dataclasses

import numpy as np
import onnx
import pytest
from core.harness import assert_close
from core.onnx_builder import OnnxBuilder, oracle
from ml_dtypes import bfloat16

from clinfer import OptionError, Session
from clinfer.session import internals
from clinfer.targets import cpu


def rounded(x):
    return x.astype(bfloat16).astype(np.float32)


def products(prepare, rows=37):
    """The last three are too narrow, odd or depthwise to be rounded."""
    m = OnnxBuilder()

    def layer(op, shape, weights, prepare=prepare, **attrs):
        return m.node(op, m.feed(prepare(m.normal(*shape))), prepare(m.normal(*weights)), **attrs)

    outputs = [
        layer("MatMul", (2, rows, 70), (70, 45)),
        layer("MatMul", (1, 3100), (3100, 20)),
        layer("Conv", (1, 34, 13, 14), (40, 34, 3, 3), pads=[1] * 4),
        layer("Conv", (2, 20, 3, 4), (6, 10, 2, 2), group=2, dilations=[1, 2]),
        layer("Conv", (1, 3, 9, 9), (8, 3, 3, 3), np.copy),
        layer("MatMul", (5, 33), (33, 16), np.copy),
        layer("Conv", (1, 16, 9, 9), (16, 1, 3, 3), np.copy, group=16),
    ]
    return m.model(*outputs), m.feeds


@pytest.mark.parametrize("has_instruction", [True, False])
def test_factors_are_rounded_to_the_nearest_and_summed_in_fp32(context_on, monkeypatch, has_instruction):
    if not has_instruction:
        adapt = cpu.adapt
        monkeypatch.setattr(cpu, "adapt", lambda *given: dataclasses.replace(adapt(*given), bfloat_dot=""))
    (model, feeds), (exact, exact_feeds) = products(np.copy), products(rounded)
    with Session(model, context_on("cpu"), "bf16", ["fused"]) as session:
        got = session.run(feeds)
        instruction = internals(session)[1].target.bfloat_dot
        assert sum("bfloat16_" in x.source and instruction in x.source for x in session.profile(feeds).kernels) == 4
    for name, wanted in oracle(exact)(exact_feeds).items():
        assert_close(got[name], wanted, 2e-5, name)


def test_special_values_survive(context_on):
    m = OnnxBuilder()
    x = np.zeros((4, 8), np.float32)
    x[:, 0] = np.inf, -3e38, np.uint32(0x7FFFFFFF).view(np.float32), np.uint32(0xFF800001).view(np.float32)
    model = m.model(y := m.node("MatMul", m.feed(x), np.ones((8, 16), np.float32)))
    with Session(model, context_on("cpu"), "bf16") as session:
        np.testing.assert_array_equal(session.run(m.feeds)[y][:, 3], [np.inf, rounded(x[1, 0]), np.nan, np.nan])


def test_named_layers_stay_and_a_file_keeps_the_precision(context_on, tmp_path):
    m = OnnxBuilder()
    x = m.floats(5, 16)
    model = m.model(*(names := [m.node("MatMul", x, m.normal(16, 24)) for _ in "ab"]))
    kept = onnx.load_from_string(model).graph.node[0].name
    wanted = oracle(model)(m.feeds)
    with Session(model, context_on("cpu"), "bf16", keep_fp32=[kept]) as session:
        session.save(tmp_path / "model.clinfer")
    with Session(tmp_path / "model.clinfer", context_on("cpu"), "bf16") as session:
        errors = [np.abs(session.run(m.feeds)[name] - wanted[name]).max() for name in names]
    assert errors[0] < 1e-5 < 1e-3 < errors[1] < 0.1


def test_other_families_refuse_it(context_on):
    with pytest.raises(OptionError, match=r"bf16.*'desktop'"):
        Session(products(np.copy)[0], context_on("cpu"), "bf16", family="desktop")
