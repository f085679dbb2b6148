"""ONNX Runtime's exceptions."""

from clinfer.compat.errors import translated
from clinfer.errors import DeviceError, Error, InputError, ModelError, OptionError, UnsupportedError


class Fail(Error, RuntimeError):
    pass


class InvalidArgument(Error, ValueError):
    pass


class NoSuchFile(Error, RuntimeError):
    pass


class InvalidProtobuf(Error, RuntimeError):
    pass


class InvalidGraph(Error, RuntimeError):
    pass


class NotImplemented(Error, RuntimeError):
    pass


class EPFail(Error, RuntimeError):
    pass


class RuntimeException(Error, RuntimeError):
    pass


def as_theirs(error: Error, loading: bool = False) -> Error:
    kinds: dict[type[Error], type[Error]] = {
        InputError: InvalidArgument,
        OptionError: InvalidArgument,
        UnsupportedError: NotImplemented,
        ModelError: InvalidGraph if loading else RuntimeException,
        DeviceError: EPFail,
    }
    return translated(error, next((theirs for ours, theirs in kinds.items() if isinstance(error, ours)), Fail))
