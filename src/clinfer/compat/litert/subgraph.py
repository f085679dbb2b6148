"""One subgraph's input and output tensors, and the session that runs it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from clinfer.compat.errors import failure, translated
from clinfer.compat.litert.details import Details, ModelFile
from clinfer.compat.litert.resizable import ResizableSession
from clinfer.errors import Error, InputError, UnsupportedError
from clinfer.graph import Array, Shape


class SubgraphView:
    """One subgraph's input and output tensors, and its session. Tensors go by their indices in the file."""

    def __init__(self, file: ModelFile, index: int, options: Callable[[], Mapping[str, Any]]) -> None:
        self._file, self._index, self._options = file, index, options
        self.inputs, self.outputs = file.edges(index)
        # Programs ask for details in their loops, and reading the file is slow.
        self._declared = functools.cache(functools.partial(file.details, index))
        self._shapes: dict[int, Shape] = {
            each: tuple(self._declared(each)["shape"].tolist()) for each in (*self.inputs, *self.outputs)
        }
        self._arrays: dict[int, Array] = {}
        self._allocated = False
        self._at_rest = True

    @functools.cached_property
    def session(self) -> ResizableSession:
        key = next((key for key, each in self._file.signatures.items() if each.subgraph == self._index), None)
        try:
            if key is None and (self._file.signatures or self._index):
                raise UnsupportedError(f"subgraph {self._index} has no signature: run one with get_signature_runner")
            session = ResizableSession(self._file.content, signature=key, **self._options())
        except Error as error:
            raise translated(error, RuntimeError) from None
        if key is None:
            self._fed = dict(zip((info.name for info in session.inputs), self.inputs, strict=True))
            self._fetched = dict(zip((info.name for info in session.outputs), self.outputs, strict=True))
        else:
            self._fed, self._fetched = self._file.signatures[key].inputs, self._file.signatures[key].outputs
        self._has_state = self._file.has_state(self._index)
        return session

    def details(self, index: int) -> Details:
        declared = self._declared(index)
        shape = np.array(self._shapes.get(index, declared["shape"]), np.int32)
        signature = declared["shape_signature"] if len(declared["shape_signature"]) else shape
        parameters = dict(declared["quantization_parameters"])
        return declared | {"shape": shape, "shape_signature": signature.copy(), "quantization_parameters": parameters}

    def resize(self, index: int, extents: Sequence[int], strict: bool = False) -> None:
        details, shape = self._input_details(index), tuple(map(int, extents))
        declared = details["shape_signature"].tolist()
        if min(shape, default=0) < 0:
            raise failure(InputError, ValueError, f"the input {details['name']!r} cannot have the shape {list(shape)}")
        fits = len(shape) == len(declared) and all(want in (-1, got) for want, got in zip(declared, shape, strict=True))
        if strict and not fits:
            message = f"a strict resize changes only free extents: {details['name']!r} is {declared}, not {list(shape)}"
            raise failure(InputError, RuntimeError, message)
        if shape != self._shapes[index]:
            self._shapes[index], self._allocated = shape, False
            self._arrays.pop(index, None)

    def allocate(self, predict_outputs: bool = True) -> None:
        session = self.session
        if self._allocated:
            return
        for index in self.inputs:
            self._zeros_unless_present(index)
        if predict_outputs:
            try:
                shapes = session.output_shapes(self._feeds())
            except Error as error:
                raise translated(error, RuntimeError) from None
            self._shapes |= {self._fetched[name]: shape for name, shape in shapes.items()}
        self._arrays = {index: self._arrays[index] for index in self.inputs}
        self._allocated = self._at_rest = True

    def array(self, index: int) -> Array:
        """The tensor's own memory."""
        name = self._declared(index)["name"]
        if index in self._shapes:
            if index not in self._arrays and not self._allocated:
                raise failure(InputError, ValueError, f"the tensor {name!r} has no memory yet: call allocate_tensors()")
            if index in self.inputs or index in self._fetched.values():
                return self._zeros_unless_present(index)
        constant = self._file.constant(self._index, index)
        if constant is None:
            message = f"the tensor {name!r} cannot be read: clinfer keeps only inputs, outputs and plain constants"
            raise failure(UnsupportedError, ValueError, message)
        return constant

    def write(self, index: int, value: Any) -> None:
        if index not in self.inputs:
            self._input_details(index)
        target, value = self.array(index), np.asarray(value)
        if (value.dtype, value.shape) != (target.dtype, target.shape):
            wanted, got = (f"{each.dtype}{list(each.shape)}" for each in (target, value))
            message = f"the input {self._declared(index)['name']!r} must be {wanted}, not {got}"
            raise failure(InputError, ValueError, message)
        target[...] = value

    def invoke(self) -> None:
        if not self._allocated:
            raise failure(InputError, RuntimeError, "call allocate_tensors() before invoke(), and after each resize")
        if self._has_state and not self._at_rest:
            message = "clinfer keeps no recurrent state from run to run: call reset_all_variables() before each run"
            raise failure(UnsupportedError, RuntimeError, message)
        try:
            outputs = self.session.run(self._feeds())
        except Error as error:
            raise translated(error, RuntimeError) from None
        self._at_rest = False
        for name, index in self._fetched.items():
            self._arrays[index], self._shapes[index] = outputs[name], outputs[name].shape

    def reset_state(self) -> None:
        self._at_rest = True

    def _feeds(self) -> dict[str, Array]:
        return {name: self._arrays[index] for name, index in self._fed.items()}

    def _zeros_unless_present(self, index: int) -> Array:
        if index not in self._arrays:
            self._arrays[index] = np.zeros(self._shapes[index], self._declared(index)["dtype"])
        return self._arrays[index]

    def _input_details(self, index: int) -> Details:
        details = self.details(index)
        if index not in self.inputs:
            message = f"the tensor {details['name']!r} is no input: the inputs' indices are {list(self.inputs)}"
            raise failure(InputError, ValueError, message)
        return details
