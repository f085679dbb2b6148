"""The short way through a run that is like the last two. The long way takes more time than a small model does."""

from __future__ import annotations

from typing import Any

import numpy as np

from clinfer.engine.entries import Entry
from clinfer.formats.model import Values
from clinfer.runtime.executor import Executor, Numbers
from clinfer.runtime.state import State

_CONTIGUOUS_AND_ALIGNED = 0x101
"""Among an array's flags."""


class Rerun:
    """One executor at one shape. Arrays of the same shapes and types need no other check, and no selection."""

    def __init__(
        self, entry: Entry, is_default: bool, executor: Executor, numbers: Numbers, given: Values, state: State
    ) -> None:
        self.executor, self.numbers, self._state = executor, numbers, state
        self._signatures = [entry.model.signature, *[None] * is_default]
        self._variables = {each.input.name: each.output for each in entry.model.variables}
        self._forms = [(name, array.shape, array.dtype) for name, array in given.items()]
        self._count = len(given) - len(self._variables)
        self._outputs = [info.name for info in entry.model.outputs]
        self._is_in_order = self._outputs == list(executor.executable.outputs) and not self._variables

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
        for name, shape, dtype in self._forms:
            array = values.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return None
            if ~array.flags.num & _CONTIGUOUS_AND_ALIGNED:
                return None
        results = self.executor.run_again(values, self.numbers)
        if self._is_in_order:
            return results
        if self._variables:
            state.replace({name: results[output] for name, output in self._variables.items()})
        return {name: results[name] for name in self._outputs}
