"""Where programs import ONNX Runtime's exceptions from."""

from clinfer.compat.onnxruntime.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
