"""A session whose inputs take any shape, and which tells its outputs' shapes before it runs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from clinfer.compiler.compiler import Compiler
from clinfer.compiler.tracing import EntryPoint
from clinfer.errors import InputError, ModelError
from clinfer.formats.model import NotComputedYet, Values
from clinfer.graph import Array, Builder, Graph, Shape
from clinfer.runtime.executor import Executor
from clinfer.runtime.recording import Recorder
from clinfer.runtime.runner import Runner
from clinfer.session import Session


class ResizableSession(Session):
    """LiteRT lets a program resize even the extents that the file declares as fixed."""

    def __init__(self, model: bytes, **options: Any) -> None:
        super().__init__(model, **options)
        self._model = replace(self._model, inputs=tuple(replace(info, shape=None) for info in self._model.inputs))

    def output_shapes(self, inputs: Mapping[str, Array]) -> dict[str, Shape]:
        """Those that follow from the inputs' shapes. Nothing is compiled: programs often resize before they run."""
        compiler = Compiler(self._open_engine().options, None)
        following: object = self._entry
        shapes: dict[str, Shape] = {name: array.shape for name, array in inputs.items()}
        guessed = False  # Once a host step has been given zeros, a failure may be their fault.

        def zeros_in_place_of(entry: EntryPoint, values: Values) -> Executor:
            nonlocal following, guessed
            if entry is not following:
                raise NotComputedYet
            shapes.update((name, value.shape) for name, value in values.items() if hasattr(value, "shape"))
            compilation, b = compiler.compile(entry, values), Builder()
            executable, results = compilation.executable, compilation.stage.graph.outputs
            if executable.signature.reads:
                raise NotComputedYet
            shapes.update((name, tensor.shape) for name, tensor in results.items())
            following, guessed = executable.rest, guessed or executable.host_step is not None
            zeros = {name: b.full(tensor.shape, 0, tensor.dtype) for name, tensor in results.items()}
            return Executor(compilation.on_host(Graph({}, zeros)))

        try:
            values = dict(inputs)
            Runner(None).run(zeros_in_place_of, self._entry, values, Recorder())
            shapes.update((name, value.shape) for name, value in values.items())
        except NotComputedYet:
            pass
        except (InputError, ModelError):
            if not guessed:
                raise
        return {info.name: shapes[info.name] for info in self.outputs if info.name in shapes}
