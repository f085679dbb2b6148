"""`OrtValue` and `IOBinding`. Their memory is the host's, whatever device a program names."""

import ctypes
import math
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
from onnx import TensorProto, helper

from clinfer.compat.errors import failure
from clinfer.compat.onnxruntime import errors
from clinfer.compat.onnxruntime.description import tensor_type_name
from clinfer.errors import InputError
from clinfer.graph import Array, DType


class OrtValue:
    """ONNX Runtime's tensor. It is host memory, whatever device it names."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0) -> Self:
        """A value on "cpu" shares the array's memory, and any other is a copy."""
        return cls(np.array(numpy_obj, order="C", copy=None if device_type == "cpu" else True))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        return cls(np.zeros(shape, _dtype(element_type)))

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return int(helper.np_dtype_to_tensor_dtype(self._array.dtype))

    def data_type(self) -> str:
        return tensor_type_name(self.element_type())

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def has_value(self) -> bool:
        return self._array is not None

    def update_inplace(self, data: "Array | OrtValue") -> None:
        new, old = np.asarray(data), self._array
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            message = f"a value of {old.dtype}{list(old.shape)} cannot hold {new.dtype}{list(new.shape)}"
            raise failure(InputError, errors.Fail, message)
        old[...] = new


class IOBinding:
    """The inputs and outputs that are bound to a session for `run_with_iobinding`."""

    def __init__(self, session: Any) -> None:
        self._input_names = [each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())]
        self._output_names = [each.name for each in session.get_outputs()]
        self._inputs: dict[str, OrtValue] = {}
        self._targets: dict[str, OrtValue | None] = {}
        """None where a run makes the value."""
        self._made: dict[str, OrtValue] = {}
        """The values that runs have made. Later runs write into them, as long as they fit."""
        self._results: list[OrtValue] = []

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[_known(name, self._input_names, "input")] = ortvalue

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, _at_address(name, device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue | None) -> None:
        self._targets[_known(name, self._output_names, "output")] = ortvalue
        self._made.pop(name, None)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        target = None if buffer_ptr is None else _at_address(name, device_type, element_type, shape, buffer_ptr)
        self.bind_ortvalue_output(name, target)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._made.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """A run has ended when it returns, so there is nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def _run(self, session: Any, run_options: object) -> None:
        if not self._targets:
            raise failure(InputError, errors.Fail, "no output is bound")
        self._results = session.run_with_ort_values(list(self._targets), self._inputs, run_options)
        for place, (name, target) in enumerate(self._targets.items()):
            result = self._results[place]
            if target is None and name in self._made and _alike(self._made[name], result):
                target = self._made[name]
            if target is None:
                self._made[name] = result
            else:
                target.update_inplace(result)
                self._results[place] = target


def _alike(old: OrtValue, new: OrtValue) -> bool:
    return old.is_tensor() and new.is_tensor() and (old.shape(), old.numpy().dtype) == (new.shape(), new.numpy().dtype)


def _known(name: str, names: Collection[str], role: str) -> str:
    if name not in names:
        raise failure(InputError, errors.Fail, f"there is no {role} {name!r}; the model has {list(names)}")
    return name


def _dtype(element_type: Any) -> DType:
    if isinstance(element_type, int) and element_type in TensorProto.DataType.values():
        element_type = helper.tensor_dtype_to_np_dtype(element_type)
    dtype: DType = np.dtype(element_type)
    return dtype


def _at_address(name: str, device_type: str, element_type: Any, shape: Sequence[int] | None, address: int) -> OrtValue:
    if device_type != "cpu":
        message = f"OpenCL cannot reach {device_type!r} memory by its address: bind {name!r} on 'cpu' or as an OrtValue"
        raise failure(InputError, errors.NotImplemented, message)
    if element_type is None or shape is None or (not address and all(shape)):
        raise failure(InputError, errors.InvalidArgument, f"binding {name!r} needs an address, a type and a shape")
    dtype = _dtype(element_type)
    memory = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(shape))
