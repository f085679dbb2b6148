"""A session whose inputs take any shape, and which tells its outputs' shapes before it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from clinfer.errors import InputError, ModelError
from clinfer.formats.model import NotComputedYet, Part, Values
from clinfer.graph import Array, DType, Shape
from clinfer.session import Session


def _needs_data(*arguments: object, **keywords: object) -> NoReturn:
    raise NotComputedYet


@dataclass(frozen=True)
class _Blank:
    """An array of which only the shape and the type may be read."""

    shape: Shape
    dtype: DType

    __array__ = _needs_data


class ResizableSession(Session):
    """LiteRT lets a program resize even the extents that the file declares as fixed."""

    def __init__(self, model: bytes, **options: Any) -> None:
        super().__init__(model, **options)
        self._model = replace(self._model, inputs=tuple(replace(info, shape=None) for info in self._model.inputs))

    def output_shapes(self, inputs: Mapping[str, Array]) -> dict[str, Shape]:
        """Those that follow from the inputs' shapes. Nothing is compiled: programs often resize before they run."""
        values = _blanks(inputs)
        part: Part | None = self._model.start
        guessed = False  # Once a host step has been given zeros, a failure may be their fault.
        try:
            while part is not None:
                stage = part.trace(values)
                values |= _blanks(stage.graph.outputs)
                if stage.read:
                    break
                if stage.host_step is not None:
                    guessed = True
                    zeros = {name: np.zeros(value.shape, value.dtype) for name, value in values.items()}
                    stage.host_step(zeros, _needs_data)
                    values = _blanks(zeros)
                part = stage.rest
        except NotComputedYet:
            pass
        except (InputError, ModelError):
            if not guessed:
                raise
        return {info.name: values[info.name].shape for info in self.outputs if info.name in values}


def _blanks(values: Mapping[str, Any]) -> Values:
    return {name: _Blank(value.shape, value.dtype) for name, value in values.items()}
