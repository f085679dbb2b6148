"""A group of nodes as the plain data that kernels are generated from, and what it costs."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from clinfer.compiler.fusion import Group, is_stack, stored
from clinfer.compiler.routes import Route
from clinfer.graph import Constant, DType, Tensor
from clinfer.graph.dims import typical
from clinfer.graph.flops import flops
from clinfer.graph.packed import BFLOAT16, packed, stored_bytes
from clinfer.kernels import Computation, Step

_NAMES: dict[DType, str] = {}


@dataclass(frozen=True)
class Fused:
    """A group as one kernel sees it. `inputs` and `outputs` are in the order of the kernel's arguments."""

    group: Group
    computation: Computation
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    stored_as: Mapping[Tensor, DType]
    """Each of its inputs and outputs."""

    @property
    def flops(self) -> int:
        return sum(map(flops, self.group.members))

    @property
    def traffic(self) -> int:
        """The bytes that it reads and writes, each counted once. A gather reads only the rows that it picks."""
        picked = {
            node.inputs[0]: node.size for node in (*self.group.members, *self.group.inlined) if node.op == "gather"
        }
        if (put := self.group.anchor).op == "put":
            picked |= dict.fromkeys((put, stored(put.inputs[0])), put.inputs[2].size)
        homes, routes = self.group.homes.values(), self.group.routes
        for home in homes:
            picked[home.target] = sum(each.source.size for each in homes if each.target is home.target)
        touched = [(x, picked.get(x, x.size)) for x in (*self.inputs, *self.group.outputs)]
        touched += [(each.target, each.source.size * each.copies) for each in routes]
        return sum(self._bytes(x, min(x.size, elements, key=typical)) for x, elements in touched)

    def _bytes(self, tensor: Tensor, elements: int) -> int:
        if (weights := packed(tensor)) and weights.matrix.format.bits:
            return elements * stored_bytes(tensor) // tensor.size
        return elements * self.stored_as[tensor].itemsize


def describe(group: Group, storage: Callable[[Tensor], DType], large: Container[Tensor] = ()) -> Fused:
    """`large` holds the tensors that must not be rounded to half precision on their way into a product."""
    numbers: dict[Tensor, int] = {}
    steps: list[Step] = []
    inputs: list[Tensor] = []

    def number_of(tensor: Tensor) -> int:
        if tensor in numbers:
            return numbers[tensor]
        dtype = _name(tensor.dtype)
        if tensor in group.members or tensor in group.inlined:
            sources = tuple(map(own_argument if is_stack(tensor) else number_of, tensor.inputs))
            attrs = tuple(pair for pair in tensor.attrs.items() if pair[0] not in ("shape", "dtype"))
            attrs += (("large", True),) * (tensor in large and tensor in group.inlined)
            step = Step(tensor.op, sources, attrs, tensor.shape, dtype, tensor in group.members)
        elif tensor in group.homes:
            step = read_back(group.homes[tensor])
        elif tensor.constant is not None and _is_literal(tensor.constant):
            value = tensor.constant.array().item()
            # The one NaN object, so that equal computations compare equal.
            step = Step("literal", (), (("value", value + 0 if value == value else math.nan),), tensor.shape, dtype)
        elif weights := packed(tensor):
            form, width = weights.matrix.format, _name(storage(tensor))
            form = form._replace(floats=width) if width in ("float16", BFLOAT16) else form
            attrs = ("stored", width), ("format", form), ("transposed", weights.transposed), ("coarse", weights.coarse)
            step = Step("packed", (), attrs, tensor.shape, dtype)
            inputs.append(tensor)
        else:
            op = "input" if tensor.constant is None else "weights"
            step = Step(op, (), (("stored", _name(storage(tensor))),), tensor.shape, dtype)
            inputs.append(tensor)
        numbers[tensor] = len(steps)
        steps.append(step)
        return numbers[tensor]

    def own_argument(part: Tensor) -> int:
        """Even for a repeated part, so that repeats do not change the program."""
        if part.constant is not None:
            return number_of(part)
        inputs.append(stored(part))
        steps.append(Step("input", (), (("stored", _name(storage(inputs[-1]))),), part.shape, _name(part.dtype)))
        return len(steps) - 1

    def read_back(home: Route) -> Step:
        """The source as a view of the target."""
        number = number_of(home.target)
        for shape, move in reversed(home.stages):
            cut = ("starts", move.numbers), ("steps", (1,) * len(shape))
            op, attrs = ("slice", cut) if move.op == "insert" else ("reshape", ())
            steps.append(Step(op, (number,), attrs, shape, steps[number].dtype))
            number = len(steps) - 1
        return steps.pop()

    def output_of(route: Route) -> tuple[int, str]:
        number = number_of(route.source)
        if route.moves:
            steps.append(steps[number]._replace(op="copy", inputs=(number,), attrs=(("moves", route.moves),)))
            number = len(steps) - 1
        return number, _name(storage(route.target))

    anchor, outputs = number_of(group.anchor), tuple(map(output_of, group.stores))
    written = tuple(each.target for each in group.stores)
    stored_as = {each: storage(each) for each in (*inputs, *written)}
    return Fused(group, Computation(tuple(steps), anchor, outputs), tuple(inputs), written, stored_as)


def _is_literal(constant: Constant) -> bool:
    """Not -0.0: it equals 0.0, so computations that differ in it would share a kernel."""
    return math.prod(constant.shape) == 1 and repr(constant.array().item()) != "-0.0"


def _name(dtype: DType) -> str:
    """NumPy works a type's name out anew each time, slowly."""
    if dtype not in _NAMES:
        _NAMES[dtype] = dtype.name
    return _NAMES[dtype]
