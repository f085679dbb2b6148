"""The model that the released tuning file was made for, with one layer for each kind of kernel."""

import numpy as np
from core.onnx_builder import OnnxBuilder

CONFIGURATIONS = (("cpu", "fp32"), ("desktop", "fp32"), ("mobile", "fp16"))
"""Families and precisions."""


def model_and_feeds():
    m = OnnxBuilder()
    x = m.node("Relu", m.node("Conv", m.floats(1, 16, 12, 12), m.normal(32, 16, 1, 1) / 4))
    x = m.node("Conv", x, m.normal(32, 1, 3, 3) / 3, group=32, pads=[1] * 4)
    x = m.node("Reshape", m.node("Transpose", x, perm=[0, 2, 3, 1]), np.array([144, 32]))
    x = m.node("Softmax", m.node("MatMul", x, m.normal(32, 48) / 6))
    return m.model(x, m.node("Tanh", m.floats(64, 64))), m.feeds
