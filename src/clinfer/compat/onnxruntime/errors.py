"""ONNX Runtime's exceptions."""

from clinfer.compat.errors import translated
from clinfer.errors import DeviceError, Error, InputError, ModelError, OptionError, UnsupportedError


class Fail(Error, RuntimeError):
    """ONNX Runtime's error for a failure of no other kind."""


class InvalidArgument(Error, ValueError):
    """ONNX Runtime's error for a wrong input or option."""


class NoSuchFile(Error, RuntimeError):
    """ONNX Runtime's error for a model's file that cannot be read."""


class InvalidProtobuf(Error, RuntimeError):
    """ONNX Runtime's error for a file that is no ONNX model."""


class InvalidGraph(Error, RuntimeError):
    """ONNX Runtime's error for a model that is found inconsistent at loading."""


class NotImplemented(Error, RuntimeError):
    """ONNX Runtime's error for an operator or a feature that is not offered."""


class EPFail(Error, RuntimeError):
    """ONNX Runtime's error for a failure of the device."""


class RuntimeException(Error, RuntimeError):
    """ONNX Runtime's error for a layer that fails in a run."""


def as_theirs(error: Error, loading: bool = False) -> Error:
    kinds: dict[type[Error], type[Error]] = {
        InputError: InvalidArgument,
        OptionError: InvalidArgument,
        UnsupportedError: NotImplemented,
        ModelError: InvalidGraph if loading else RuntimeException,
        DeviceError: EPFail,
    }
    return translated(error, next((theirs for ours, theirs in kinds.items() if isinstance(error, ours)), Fail))
