"""A session whose inputs take any shape, and which tells its outputs' shapes before it runs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from clinfer.errors import InputError, ModelError
from clinfer.formats.model import NotComputedYet, Part, Placeholder
from clinfer.graph import Array, Shape
from clinfer.session import Session


class ResizableSession(Session):
    """A session that takes any shape, since LiteRT lets a program resize even the extents that the file fixes."""

    def __init__(self, model: bytes, **options: Any) -> None:
        super().__init__(model, **options)
        self._model = replace(self._model, inputs=tuple(replace(info, shape=None) for info in self._model.inputs))

    def output_shapes(self, inputs: Mapping[str, Array]) -> dict[str, Shape]:
        """Those that follow from the inputs' shapes. Nothing is compiled: programs often resize before they run."""
        values = _without_data(inputs)
        part: Part | None = self._model.start
        guessed = False  # Once a host step has been given zeros, a failure may be their fault.
        try:
            while part is not None:
                stage = part.trace(values)
                values |= _without_data(stage.graph.outputs)
                if stage.host_step is None:  # It is the last, or the next one reads data.
                    break
                guessed = True
                zeros = {name: np.zeros(value.shape, value.dtype) for name, value in values.items()}
                stage.host_step(zeros, _needs_data)
                values, part = _without_data(zeros), stage.rest
        except NotComputedYet:
            pass
        except (InputError, ModelError):
            if not guessed:
                raise
        return {info.name: values[info.name].shape for info in self.outputs if info.name in values}


def _needs_data(*arguments: object) -> NoReturn:
    raise NotComputedYet


def _without_data(values: Mapping[str, Any]) -> dict[str, Placeholder]:
    return {name: Placeholder(each.shape, each.dtype, _needs_data, _needs_data) for name, each in values.items()}
