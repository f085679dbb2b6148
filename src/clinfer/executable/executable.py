"""The value that stands between the compiler and the runtime."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from clinfer.executable.commands import Command, Dispatch, Operand, each_command
from clinfer.executable.signature import Signature
from clinfer.executable.storage import Storage
from clinfer.graph import DType, Layer, Shape


class Formulas(NamedTuple):
    """An output that follows from the dimensions alone, such as a shape."""

    elements: tuple[Any, ...]
    shape: Shape
    dtype: DType


class HostStep(NamedTuple):
    """Work that no graph can hold. It adds to the named values, and is given a function that runs other stages."""

    run: Callable[[dict[str, Any], Callable[[Any, dict[str, Any]], object]], None]
    layers: tuple[Layer, ...]


@dataclass(frozen=True, eq=False)
class Executable:
    """One stage of a model, compiled for one device and for all the shapes that pass its signature's guards."""

    signature: Signature
    buffers: tuple[Storage, ...]
    inputs: Mapping[str, Operand]
    outputs: Mapping[str, Operand | Formulas]
    commands: tuple[Command, ...]
    host_step: HostStep | None = None
    rest: Hashable | None = None
    """The entry point of the stage that follows."""

    def dispatches(self) -> Iterator[Dispatch]:
        """In the order of their numbers."""
        return (each for each in each_command(self.commands) if isinstance(each, Dispatch))
