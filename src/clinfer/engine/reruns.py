"""The short way through a run that is like the last. The long way takes more time than a small model does."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np

from clinfer.engine.dims import check_bounds
from clinfer.engine.entries import Entry
from clinfer.engine.feeds import blamed
from clinfer.errors import ModelError
from clinfer.formats.model import Values
from clinfer.graph import Shape
from clinfer.runtime.executor import Executor, Numbers
from clinfer.runtime.state import State

_CONTIGUOUS_AND_ALIGNED = 0x101
"""Among an array's flags."""


class Rerun:
    """The last run's executor and shapes. Arrays of the same shapes and types need no other check, and no selection.

    Without variables, arrays of other shapes need only pass the guards of an executor that has come this way before.
    """

    def __init__(
        self, entry: Entry, is_default: bool, executor: Executor, numbers: Numbers, given: Values, state: State
    ) -> None:
        self._entry, self._executor, self._numbers, self._state = entry, executor, numbers, state
        self._signatures = [entry.model.signature, *[None] * is_default]
        self._variables = {each.input.name: each.output for each in entry.model.variables}
        self._types = [(name, array.dtype) for name, array in given.items()]
        self._shapes = [array.shape for array in given.values()]
        self._count = len(given) - len(self._variables)
        self._outputs = [info.name for info in entry.model.outputs]
        self._is_in_order = self._outputs == list(executor.executable.outputs) and not self._variables
        guards_all = executor.executable.signature.shapes.keys() >= given.keys()
        self._executors = {executor: self._is_in_order} if guards_all and not self._variables else {}
        """Those for other shapes, each with whether its results are the outputs as they stand."""

    def take_over(self, earlier: Rerun, kept: Container[Executor]) -> None:
        """The executors of an earlier one, as far as they are still `kept`."""
        if earlier._entry is self._entry and earlier._types == self._types:
            self._executors |= {each: is_in_order for each, is_in_order in earlier._executors.items() if each in kept}

    @staticmethod
    def suits(entry: Entry, executor: Executor, given: Values, values: Values) -> bool:
        """Whether that run was one stage on plain arrays, which made all its results and kept its variables' shapes."""
        model, linkage = entry.model, executor.linkage
        if linkage.rest or linkage.host_step or executor.reads or model.entropy:
            return False
        results = [*(info.name for info in model.outputs), *(each.output for each in model.variables)]
        if not executor.executable.outputs.keys() >= {*results}:
            return False
        arrays = [*given.values(), *map(values.get, results)]
        if any(type(each) is not np.ndarray or each.dtype.hasobject for each in arrays):
            return False
        return all(values[each.output].shape == given[each.input.name].shape for each in model.variables)

    def __call__(self, inputs: Any, signature: object) -> Values | None:
        """The outputs, or None if the run must take the long way."""
        if type(inputs) is not dict or len(inputs) != self._count or signature not in self._signatures:
            return None
        values, state = inputs, self._state
        if self._variables:
            if state.is_damaged or state.values.keys() != self._variables.keys():
                return None
            values = inputs | state.values
        shapes = []
        for name, dtype in self._types:
            array = values.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype or ~array.flags.num & _CONTIGUOUS_AND_ALIGNED:
                return None
            shapes.append(array.shape)
        if shapes != self._shapes and not self._select(values, shapes):
            return None
        try:
            results = self._executor.run_again(values, self._numbers)
        except ModelError as error:
            raise blamed(error, self._entry.model, values, self._entry.variables.shapes()) from None
        if self._is_in_order:
            return results
        if self._variables:
            state.replace({name: results[output] for name, output in self._variables.items()})
        return {name: results[name] for name in self._outputs}

    def _select(self, values: Values, shapes: list[Shape]) -> bool:
        for executor, is_in_order in self._executors.items():
            if (numbers := executor.match(values)) is not None:
                check_bounds(self._entry.bounds, values)
                self._shapes = []  # Should Ctrl-C come between.
                self._executor, self._numbers, self._is_in_order, self._shapes = executor, numbers, is_in_order, shapes
                return True
        return False
