"""Run ONNX and TFLite models on any OpenCL device."""

from clinfer.errors import (
    ClosedError,
    DeviceError,
    Error,
    InputError,
    ModelError,
    OptionError,
    TuningFileError,
    UnsupportedError,
)
from clinfer.formats.model import TensorInfo
from clinfer.graph import Quantization
from clinfer.runtime.profile import KernelTime, Profile, Span
from clinfer.session import Session

__all__ = [
    "ClosedError",
    "DeviceError",
    "Error",
    "InputError",
    "KernelTime",
    "ModelError",
    "OptionError",
    "Profile",
    "Quantization",
    "Session",
    "Span",
    "TensorInfo",
    "TuningFileError",
    "UnsupportedError",
]
