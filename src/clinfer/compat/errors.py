"""Failures that are clinfer's, and also of the kind that the other runtime's programs catch."""

import functools

from clinfer import errors
from clinfer.errors import Error


def failure(ours: type[Error], theirs: type[Exception], message: str) -> Error:
    return _both(ours, theirs)(message)  # type: ignore[arg-type]  # mypy doubts that exception classes hash.


def translated(error: Error, theirs: type[Exception]) -> Error:
    public = next(kind for kind in type(error).__mro__ if kind in vars(errors).values())
    return failure(public, theirs, str(error))


@functools.cache
def _both(ours: type[Error], theirs: type[Exception]) -> type[Error]:
    def reduce(self: Error) -> tuple[object, ...]:
        return failure, (ours, theirs, str(self))  # The class has no name to be found by in another process.

    bases = (theirs,) if issubclass(theirs, ours) else (ours, theirs)
    return type(ours.__name__, bases, {"__module__": ours.__module__, "__reduce__": reduce})
