"""Turns a partition and its kernels into an executable's buffers and commands."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from clinfer.compiler.describe import Fused
from clinfer.compiler.fusion import Group, stored
from clinfer.compiler.partition import Partition
from clinfer.compiler.passes.caches import CacheUse
from clinfer.compiler.scheduling import Scheduled
from clinfer.errors import DeviceError, UnsupportedError
from clinfer.executable import (
    Branch,
    Cache,
    Command,
    Dispatch,
    Evaluate,
    Formulas,
    HostArray,
    KernelSource,
    Operand,
    Repeat,
    Scratch,
    Storage,
    Weights,
    Work,
)
from clinfer.executable.commands import ALL_ROUNDS
from clinfer.executable.host_graphs import without_constants
from clinfer.graph import Array, Constant, DType, Graph, Tensor
from clinfer.graph.naming import digest
from clinfer.graph.operators.control import row_length
from clinfer.graph.packed import Matrix, packed
from clinfer.kernels.layouts import Layout
from clinfer.kernels.packing import Panels


class WeightsTooLarge(DeviceError):
    """Weights of `nbytes` no longer fit in a buffer once they are padded for their schedule."""

    def __init__(self, shape: tuple[int, ...], nbytes: int) -> None:
        super().__init__(f"weights of shape {shape} are too large for one of the device's buffers once packed")
        self.nbytes = nbytes


class Assembly:
    """The buffers and commands of one executable, as they are put together."""

    def __init__(self, max_allocation: int = 1 << 62) -> None:
        self.buffers: list[Storage] = []
        self.places: dict[Tensor, Operand] = {}
        self.scheduled: dict[Dispatch, Scheduled] = {}
        self._max_allocation = max_allocation
        self._weights: dict[str, int] = {}
        self._recipes: dict[str, Callable[[], Iterable[Array]]] = {}
        self._born: dict[Tensor, int] = {}
        self._clock = 0

    @property
    def weights(self) -> Callable[[Weights], Iterable[Array]]:
        """Reads and packs them. It keeps nothing else of the assembly alive."""
        recipes = self._recipes
        return lambda weights: recipes[weights.key]()

    def inputs(self, graph: Graph) -> dict[str, Operand]:
        places = {name: self.places[tensor] for name, tensor in graph.inputs.items() if tensor in self.places}
        return {name: each for name, each in places.items() if not isinstance(self.buffers[each.buffer], Cache)}

    def outputs(self, tensors: Mapping[str, Tensor]) -> dict[str, Operand | Formulas]:
        """Called last, as they must outlive every command."""
        self._clock += 1
        return {
            name: Formulas(x.attrs["values"], x.shape, x.dtype) if x.op == "dims" else self._on_host(x)
            for name, x in tensors.items()
        }

    def evaluated(self, graph: Graph) -> list[Command]:
        """The whole graph as one command for the host."""
        graph = Graph(
            graph.inputs, {name: x for name, x in graph.outputs.items() if x.op != "dims" and stored(x).inputs}
        )
        operands = tuple(map(self._on_host, graph.inputs.values()))
        results = tuple(map(self._on_host, graph.outputs.values()))
        layers = tuple(dict.fromkeys(layer for node in graph.nodes for layer in node.layers))
        return [Evaluate(without_constants(graph, self._for_host), operands, results, layers)] if results else []

    def commands(self, partition: Partition, scheduled: Mapping[Group, Scheduled]) -> list[Command]:
        for cache in partition.caches:
            self._place_cache(cache, partition)
        for group in partition.groups:
            if group.anchor.op == "loop":
                self._place_states(group.anchor)
        commands: list[Command] = []
        for group in partition.groups:
            self._clock += 1
            if group.is_kernel:
                commands.append(self.dispatch(partition.kernels[group], scheduled[group]))
            elif group.refusal:
                commands.append(self._evaluate(group.anchor, group.refusal))
            else:
                control = self._repeat if group.anchor.op == "loop" else self._branch
                commands.append(control(group, partition.bodies[group], scheduled))
        return commands

    def in_a_row(self, kernels: Iterable[tuple[Fused, Scheduled]]) -> list[Dispatch]:
        """With no control flow and no steps on the host."""
        dispatches = []
        for each in kernels:
            self._clock += 1
            dispatches.append(self.dispatch(*each))
        return dispatches

    def _new(self, storage: Storage) -> int:
        self.buffers.append(storage)
        return len(self.buffers) - 1

    def _touch(self, *operands: Operand) -> None:
        for operand in operands:
            storage = self.buffers[operand.buffer]
            if isinstance(storage, Scratch):
                first = storage.first if storage.first >= 0 else self._clock
                self.buffers[operand.buffer] = storage._replace(first=first, last=self._clock)

    def _scratch(self, tensor: Tensor, nbytes: int) -> Scratch:
        owner = f"the result of {tensor.layers[0]}" if tensor.layers else "a tensor"
        return Scratch(nbytes, 0 if tensor.op == "input" else -1, 0, owner, tensor.shape)

    def _on_host(self, tensor: Tensor) -> Operand:
        """For the host to read or write, wherever it lies."""
        source = stored(tensor)
        if source.constant is not None:
            return Operand(self._for_host(source.constant), tensor.shape, source.dtype)
        if source not in self.places:
            self.places[source] = Operand(self._new(HostArray()), source.shape, source.dtype)
            self._born[source] = 0 if source.op == "input" else self._clock
        self._touch(self.places[source])
        return self.places[source]._replace(shape=tensor.shape)

    def _on_device(self, tensor: Tensor, dtype: DType | None = None) -> Operand:
        source, dtype = stored(tensor), dtype or tensor.dtype
        scratch = self._scratch(source, source.size * dtype.itemsize)
        if source not in self.places:
            self.places[source] = Operand(self._new(scratch), source.shape, dtype)
        elif isinstance(self.buffers[number := self.places[source].buffer], HostArray):
            self.buffers[number] = scratch._replace(first=self._born[source])
        self._touch(self.places[source])
        return self.places[source]._replace(shape=tensor.shape)

    def _constant(self, constant: Constant, packing: Panels | None, dtype: DType) -> Operand:
        key, size = digest(constant.key, packing, dtype), math.prod(packing.shape if packing else constant.shape)
        if packing and size >= 2**31:
            raise UnsupportedError(f"weights of shape {constant.shape} are too large for 32-bit indices once packed")
        if packing and size * dtype.itemsize > self._max_allocation:
            raise WeightsTooLarge(constant.shape, math.prod(constant.shape) * constant.dtype.itemsize)
        channel = dtype if not packing or packing.texel == 4 else np.dtype(np.uint32)
        image = (packing.image_width, packing.image_height, channel) if packing and packing.image_width else None
        weights, recipe = (
            Weights(key, size * dtype.itemsize, image),
            functools.partial(_packed, constant, packing, dtype),
        )
        return Operand(self._stored(weights, recipe), constant.shape, dtype)

    def _matrix(self, matrix: Matrix, layout: Layout) -> Operand:
        key, dtype = digest(matrix.key, layout), np.dtype(layout.dtype)
        nbytes = math.prod(layout.shape) * dtype.itemsize
        if nbytes > min(self._max_allocation, (2**31 - 1) * (1 if layout.format.bits else dtype.itemsize)):
            raise WeightsTooLarge((layout.format.depth, layout.format.columns), matrix.format.nbytes)
        return Operand(self._stored(Weights(key, nbytes), lambda: [layout.pack(matrix)]), layout.shape, dtype)

    def _for_host(self, constant: Constant) -> int:
        """No kernel shares its buffer, and it comes in one piece."""
        weights = Weights(digest(constant.key), math.prod(constant.shape) * constant.dtype.itemsize)
        return self._stored(weights, lambda: [np.asarray(constant.array(), constant.dtype)])

    def _stored(self, weights: Weights, recipe: Callable[[], Iterable[Array]]) -> int:
        if weights.key not in self._weights:
            self._weights[weights.key], self._recipes[weights.key] = self._new(weights), recipe
        return self._weights[weights.key]

    def dispatch(self, fused: Fused, scheduled: Scheduled) -> Dispatch:
        group, code, layers = fused.group, scheduled.code, fused.group.layers
        operands = [
            self._matrix(weights.matrix, code.layouts[number])
            if (weights := packed(x))
            else self._constant(x.constant, code.packings.get(number), fused.stored_as[x])
            if x.constant
            else self._on_device(x, fused.stored_as[x])
            for x, number in zip(fused.inputs, fused.computation.buffers, strict=True)
        ]
        operands += [self._on_device(x, fused.stored_as[x]) for x in fused.outputs]
        for number in (operands[at].buffer for at in code.images):
            if isinstance(storage := self.buffers[number], Cache):
                self.buffers[number] = storage._replace(imaged=True)
        indexed = tuple(
            (", ".join(map(str, node.layers)), (node if node.op == "put" else node.inputs[0]).shape[node.attrs["axis"]])
            for node in (*group.members, *group.inlined)
            if node.op in ("gather", "gather_elements", "scatter", "put") and node.inputs[1].constant is None
        )
        operator = "Attention" if group.anchor.op == "attention" else layers[0].operator if layers else group.anchor.op
        about = (str(scheduled.schedule), scheduled.tuned, fused.flops, fused.traffic)
        work = Work(operator, layers, group.stores[-1].source.shape, *about, indexed)
        kernel = KernelSource(code.name, code.source, code.group_size, code.checks_indices, code.images)
        dispatch = Dispatch(kernel, tuple(operands), code.sizes, code.groups, len(self.scheduled) + 1, work)
        self.scheduled[dispatch] = scheduled
        return dispatch

    def _evaluate(self, node: Tensor, reason: str) -> Evaluate:
        computed = [each for each in dict.fromkeys(node.inputs) if each.constant is None]
        given = {each: Tensor("input", (), {}, each.shape, each.dtype) for each in computed}
        alone = Tensor(
            node.op, tuple(given.get(x, x) for x in node.inputs), node.attrs, node.shape, node.dtype, node.layers
        )
        graph = Graph({str(at): each for at, each in enumerate(given.values())}, {"result": alone})
        operands, results = tuple(map(self._on_host, computed)), (self._on_host(node),)
        return Evaluate(without_constants(graph, self._for_host), operands, results, node.layers, reason)

    def _place_cache(self, cache: CacheUse, partition: Partition) -> None:
        past, present = partition.graph.inputs.get(cache.input), partition.graph.outputs.get(cache.output)
        ends = [each for each in (past, present) if each is not None]
        (length, *others), dtype, axis = ends[-1].shape, partition.storage(ends[-1]), cache.axis
        # A scatter may see the cache in another shape.
        grows = past is None or ends[-1].size != past.size
        shape = (*others[:axis], length, *others[axis:]) if grows or axis else ends[0].shape
        name = None if past is None else cache.input
        number = self._new(Cache(name, cache.output, shape, ends[0].dtype, axis, dtype, grows, cache.overwrites))
        self.places |= {each: Operand(number, each.shape, dtype) for each in ends}

    def _place_states(self, node: Tensor) -> None:
        """Each state has two places, which the rounds read and write in turn. Its first value goes to the first."""
        for first in node.inputs[: node.attrs["states"]]:
            self.places[first] = Operand(
                self._new(self._scratch(first, 2 * _row_bytes(first))), first.shape, first.dtype
            )

    def _repeat(self, group: Group, bodies: Sequence[Partition], scheduled: Mapping[Group, Scheduled]) -> Repeat:
        (body,), node = bodies, group.anchor
        count, states, scanned = (node.attrs[name] for name in ("count", "states", "scanned"))
        inputs, outputs = list(body.graph.inputs.values()), list(body.graph.outputs.values())
        given = [self._on_device(each) for each in node.inputs[: len(inputs)]]
        results = {each.attrs["index"]: each for each in group.members if each is not node}

        def walking(rows: Operand, row: Tensor) -> Operand:
            stride, last = _row_bytes(row), (count - 1) * node.attrs["backwards"]
            offset, stride = rows.offset + last * stride, -stride if node.attrs["backwards"] else stride
            return Operand(rows.buffer, row.shape, row.dtype, offset, stride, ALL_ROUNDS)

        for at, (tensor, operand) in enumerate(zip(inputs, given, strict=True)):
            self.places[tensor] = walking(operand, tensor) if states <= at < states + scanned else operand
        for at, (tensor, operand) in enumerate(zip(outputs[:states], given, strict=False)):
            stride = _row_bytes(tensor)
            self.places[inputs[at]] = operand._replace(stride=stride, mask=1)
            self.places[tensor] = operand._replace(offset=stride, stride=-stride, mask=1)
            if at in results:
                self.places[results[at]] = operand._replace(
                    offset=0 if node.attrs["conditional"] else count % 2 * stride
                )
        for at, tensor in enumerate(outputs[states:], states):
            if at in results:  # Otherwise nobody reads it, and one row will do.
                given.append(self._on_device(results[at]))
                self.places[tensor] = walking(given[-1], tensor)
        commands = tuple(self.commands(body, scheduled))
        self._touch(*given)
        if not node.attrs["conditional"]:
            return Repeat(commands, count, node.layers)
        carried = tuple(self.places[each] for each in inputs[:states])
        return Repeat(commands, count, node.layers, carried[0], carried)

    def _branch(self, group: Group, bodies: Sequence[Partition], scheduled: Mapping[Group, Scheduled]) -> Branch:
        condition, *given = map(self._on_device, group.anchor.inputs)
        results = {each.attrs["index"]: self._on_device(each) for each in group.members if each is not group.anchor}
        sides = []
        for body in bodies:
            self.places |= zip(body.graph.inputs.values(), given, strict=True)
            self.places |= {x: results[at] for at, x in enumerate(body.graph.outputs.values()) if at in results}
            sides.append(tuple(self.commands(body, scheduled)))
        self._touch(*given, *results.values())
        return Branch(condition, *sides)


def _row_bytes(tensor: Tensor) -> int:
    return row_length(tensor.size) * tensor.dtype.itemsize


def _packed(constant: Constant, packing: Panels | None, dtype: DType) -> Iterable[Array]:
    if packing:
        return [packing.pack(constant.array(), dtype.name)]
    return (np.asarray(each, dtype) for each in constant.pieces())
