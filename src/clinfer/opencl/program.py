"""Built programs, their kernels, and launches of them."""

from dataclasses import dataclass, field

import numpy as np
import pyopencl as cl

from clinfer.errors import InputError
from clinfer.opencl.driver import Handle, calls, translate
from clinfer.opencl.invokers import create_kernel
from clinfer.opencl.memory import Buffer, Image
from clinfer.opencl.resource import Resource

Argument = Buffer | Image | np.generic


class Program(Resource):
    """A built program, from `Context.program`."""

    def __init__(self, handle: Handle, source: str, device: Handle, owner: Resource) -> None:
        super().__init__(handle, owner)
        self.source = source
        self._device = device

    def kernel(self, name: str) -> "Kernel":
        """A new kernel with arguments of its own. Do not bind one kernel from two threads."""
        with calls:
            try:
                return Kernel(create_kernel(self.handle, name), name, self)
            except cl.Error as error:
                raise translate(error, f"kernel {name!r}") from None


class Kernel(Resource):
    """One function of a program, with the arguments last bound to it."""

    def __init__(self, handle: Handle, name: str, program: Program) -> None:
        super().__init__(handle, program)
        self.name = name
        self._device = program._device
        self._argument_count: int = handle.num_args
        self._memory: list[Resource] = []
        # What a queue launches: the handle, but only while every argument is set and alive. OpenCL itself does not
        # keep arguments alive, and would launch on freed memory.
        self._ready: Handle = None if self._argument_count else handle

    @property
    def max_group_size(self) -> int:
        """The most work-items in a group of this kernel, which can be fewer than the device allows."""
        with calls:
            return int(self.handle.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device))

    def bind(self, *arguments: Argument) -> "Kernel":
        """Set all arguments, for every later launch. Returns the kernel."""
        handle = self.handle
        if len(arguments) != self._argument_count:
            raise InputError(f"kernel {self.name!r} takes {self._argument_count} arguments, not {len(arguments)}")
        self._unbind()
        with calls:
            for index, argument in enumerate(arguments):
                value = self._value(index, argument)
                try:
                    handle.set_arg(index, value)
                except cl.Error as error:
                    raise translate(error, f"argument {index} of kernel {self.name!r}") from None
        self._ready = handle
        return self

    def release(self) -> None:
        self._unbind()
        super().release()

    def _value(self, index: int, argument: object) -> Handle:
        if isinstance(argument, np.generic):
            return argument
        if not isinstance(argument, Buffer | Image):
            raise InputError(
                f"argument {index} of kernel {self.name!r} is a {type(argument).__name__}: "
                "pass a Buffer, an Image, or a NumPy scalar such as np.int32(1)"
            )
        self._memory.append(argument)
        argument._dependents.add(self)
        return argument.handle

    def _unbind(self) -> None:
        self._ready = None
        for memory in self._memory:
            memory._dependents.discard(self)
        self._memory = []

    def _lose(self, needed: Resource) -> None:
        if needed is self._owner:
            self.release()
        else:
            self._unbind()


@dataclass(frozen=True, slots=True)
class Launch:
    """A bound kernel over `groups` work-groups of `group_size` items, in one to three dimensions."""

    kernel: Kernel
    groups: tuple[int, ...]
    group_size: tuple[int, ...]
    global_size: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        if not 1 <= len(self.groups) == len(self.group_size) <= 3 or min(*self.groups, *self.group_size) < 1:
            raise InputError(
                f"kernel {self.kernel.name!r} cannot be launched as {self.groups} groups of {self.group_size}: "
                "both need the same one to three positive numbers"
            )
        size = tuple(int(count * items) for count, items in zip(self.groups, self.group_size, strict=True))
        object.__setattr__(self, "global_size", size)
