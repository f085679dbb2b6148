"""PoCL has no half arithmetic, so only another driver shows that the mobile family's really runs."""

import numpy as np
import pytest
from core.onnx_builder import OnnxBuilder, oracle

from clinfer import Session


@pytest.mark.half_driver
def test_the_mobile_family_multiplies_halves_from_an_image(context_on):
    m = OnnxBuilder()
    x = m.node("Relu", m.node("MatMul", m.floats(40, 64), m.normal(64, 96) / 8))
    model = m.model(m.node("Softmax", m.node("MatMul", x, m.normal(96, 48) / 10), name="y"))
    with Session(model, context_on("cpu"), "fp16", ["fused"], family="mobile") as session:
        got, kernels = session.run(m.feeds)["y"], session.profile(m.feeds).kernels
    assert [each for each in kernels if {"half=1", "image=1"} <= set(each.schedule.split())], kernels
    np.testing.assert_allclose(got, oracle(model)(m.feeds)["y"], rtol=1e-2)
