"""Every way in which clinfer fails."""


class Error(Exception):
    """The base of every failure."""

    def __reduce__(self) -> tuple[object, ...]:
        """Pickled without calling `__init__`, whose parameters a subclass may have changed."""
        return Exception.__new__, (type(self), *self.args), vars(self)


class ModelError(Error):
    """A model is missing, damaged or inconsistent."""


class UnsupportedError(ModelError):
    """A valid model needs something that none of the chosen back ends offers."""


class LimitError(ModelError):
    """A model asks for more than the stated limits, or than the host's memory, allow."""


class ModelFileError(ModelError):
    """A model's file changed, or became unreadable, after it was opened. Internal: callers catch `ModelError`."""


class InputError(Error):
    """An input has the wrong name, shape, type or contents."""


class OptionError(Error):
    """An option, or a combination of options, cannot be honoured."""


class DeviceError(Error):
    """No fitting OpenCL device exists, or it cannot do what was asked."""


class ClosedError(Error):
    """Something was used after it was closed."""


class TuningFileError(Error):
    """A tuning file cannot be read or written."""
