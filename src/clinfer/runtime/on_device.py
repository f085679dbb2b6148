"""What the executors that have a device share: an arena, and the places of inputs and outputs in it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from clinfer.executable import Executable, Formulas, Linkage, Operand, Scratch
from clinfer.graph import DType, Shape
from clinfer.graph.dims import is_symbolic
from clinfer.runtime.arena import Arena
from clinfer.runtime.cache_binding import CacheBinding, CacheLayout
from clinfer.runtime.executor import Executor
from clinfer.runtime.resources import Resources


class Port(NamedTuple):
    """An input or output in the arena: which of its buffers holds it, where, and which of `shapes` it has."""

    name: str
    dtype: DType
    memory: int
    start: int
    shape: int


class DeviceExecutor(Executor):
    """An executor with an arena. A decoder has hundreds of inputs and outputs, so a new shape does little for each."""

    def __init__(self, executable: Executable, linkage: Linkage, resources: Resources) -> None:
        super().__init__(executable, linkage)
        self.arena = Arena(executable.buffers, resources, any(x.kernel.images for x in executable.dispatches()))
        given = {each.buffer for each in executable.inputs.values()}
        self._fed = {name: each for name, each in executable.inputs.items() if self._is_scratch(each)}
        self._computed = {
            name: each
            for name, each in executable.outputs.items()
            if isinstance(each, Operand) and self._is_scratch(each) and each.buffer not in given
        }
        self._distinct = {shape: at for at, shape in enumerate({x.shape: None for x in self._computed.values()})}
        self._needed, self._extents = self.picker(self.arena.formulas), [*map(self.picker, self._distinct)]
        self._shifts = is_symbolic([each.offset for each in self._computed.values()])
        self._context, self._state = resources.context, resources.state
        self._caches = CacheLayout(executable.buffers)
        self._bound: object = None
        self._placed: object = None
        self._shapes: list[Shape] = []
        self._inputs: list[Port] = []
        self._outputs: dict[str, Port] = {}

    def _is_scratch(self, operand: Operand | Formulas) -> bool:
        return isinstance(operand, Operand) and isinstance(self.executable.buffers[operand.buffer], Scratch)

    def bind(self, numbers: tuple[int, ...]) -> None:
        if numbers is self._bound and self.arena.memory is self._placed and not self.arena.is_lost:
            return
        self._bound, self._numbers = None, numbers
        self.arena.fit(self._needed(numbers), self.value)
        moved = self.arena.memory is not self._placed
        if moved:
            self._placed = None
            self._inputs = [self._port(name, each) for name, each in self._fed.items()]
            self._place()
        if moved or self._shifts:
            self._outputs = {name: self._port(name, each) for name, each in self._computed.items()}
        self._placed = self.arena.memory
        self._shapes = [tuple(extents(numbers)) for extents in self._extents]
        self._resize()
        self._bound = numbers

    def _attach(self, values: Mapping[str, Any], numbers: tuple[int, ...]) -> dict[str, Any]:
        """Gives each cache room for this run, before `bind`. The results are what the run will leave in them."""
        layout, state = self._caches, self._state
        if not layout.caches:
            return {}
        self._numbers = numbers
        shapes, binding = layout.shapes(self.value), state.binding
        if binding is None or not binding.goes_on(layout, shapes, values):
            state.binding = binding = None  # Its memory may be needed.
            state.binding = binding = CacheBinding(self._context, layout, shapes, values, state.values, state.spare)
        self.arena.attach(binding.buffers)
        state.is_damaged |= binding.overwrites_state
        return binding.results(shapes)

    def _port(self, name: str, operand: Operand) -> Port:
        memory, start = self.arena.locate(operand.buffer)
        return Port(name, operand.dtype, memory, start + self.offset(operand), self._distinct.get(operand.shape, 0))

    def _place(self) -> None:
        """The arena has moved."""

    def _resize(self) -> None:
        """The shape has changed, or the arena."""
