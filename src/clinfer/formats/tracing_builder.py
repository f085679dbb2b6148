"""The builder that traces one stage of a model, and reads the numbers that its shapes depend on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from clinfer.formats.model import NotComputedYet, Placeholder
from clinfer.graph import Array, Builder, Tensor
from clinfer.graph.dims import whole
from clinfer.graph.limits import MAX_PARAMETER, within


class TracingBuilder(Builder):
    """A `Builder` whose inputs are named values. Asking for numbers that it has yet to compute ends the stage."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__()
        self.inputs: dict[str, Tensor] = {}
        self._values = values
        self._placeholders: dict[Tensor, Placeholder] = {}

    def is_given(self, name: str) -> bool:
        return name in self._values

    def named_input(self, name: str) -> Tensor:
        given: Placeholder = self._values[name]
        if given.holds_dims:
            return self.formulas(given.numbers(), given.shape, given.dtype)
        if name not in self.inputs:
            self.inputs[name] = self.input(given.shape, given.dtype)
            self._placeholders[self.inputs[name]] = given
        return self.inputs[name]

    def contents(self, x: Tensor) -> Array:
        """The numbers in one of a node's own inputs. It pins what they depend on, so prefer `ints`."""
        if x.constant is not None:
            return x.constant.array()
        if x.op == "dims":
            return np.array(
                [each if type(each) is float else int(each) for each in x.attrs["values"]], x.dtype
            ).reshape(x.shape)
        return self._placeholder(x).contents()

    def value(self, x: Tensor) -> Array:
        """`contents`, of a tensor that stands for a parameter."""
        within(x.size, MAX_PARAMETER, "the elements of a parameter")
        return self.contents(x)

    def ints(self, x: Tensor) -> list[int]:
        """A parameter's elements, which may be formulas of free dimensions."""
        if x.constant is not None:
            return list(map(int, self.value(x).ravel().tolist()))
        within(x.size, MAX_PARAMETER, "the elements of a parameter")
        return list(map(whole, x.attrs["values"] if x.op == "dims" else self._placeholder(x).numbers()))

    def number(self, x: Tensor) -> Any:
        """A parameter's one element. A whole number may be a formula."""
        if x.constant is not None:
            return self.value(x).item()
        (number,) = x.attrs["values"] if x.op == "dims" else self._placeholder(x).numbers()
        return number

    def _placeholder(self, x: Tensor) -> Placeholder:
        if x not in self._placeholders:
            raise NotComputedYet
        return self._placeholders[x]
