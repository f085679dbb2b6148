"""Makes tensors: checks shapes, folds constants, and gives the same tensor for the same computation."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from clinfer.graph import packed, shape_arithmetic
from clinfer.graph.constant import SMALL, Constant
from clinfer.graph.dequantized import Dequantized
from clinfer.graph.dims import ACTIVE, dims_in, is_symbolic, same, whole
from clinfer.graph.limits import MAX_RANK, Budget, checked_shape, within
from clinfer.graph.operators import OPERATORS, Kind, compute
from clinfer.graph.operators.base import replaced, require
from clinfer.graph.operators.movement import checked_indices
from clinfer.graph.operators.reduction import identity
from clinfer.graph.tensor import Array, Layer, Shape, Tensor
from clinfer.graph.views import view_of

Operand = Tensor | float
"""A Python number takes the type of the tensor beside it."""

INDEXED = ("gather", "gather_elements", "scatter")
TABLE_COST = 8
"""An array that is computed while tracing stays in memory, so each element counts as this many folded ones."""


def normal_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, "axis {} is out of range for rank {}", axis, rank)
    return int(axis) % rank


def _ints(values: Iterable[int]) -> Shape:
    """One for each axis."""
    numbers = tuple(map(whole, values))
    within(len(numbers), MAX_RANK, "rank")
    return numbers


def _fixed(values: Iterable[int]) -> Shape:
    """`_ints` that kernels need as plain numbers."""
    return tuple(map(int, _ints(values)))


def kept_by(cut: slice, extent: int) -> tuple[int, int, int]:
    """The start, step and count of a Python slice."""
    step = 1 if cut.step is None else int(cut.step)
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def held(place: int | None, default: int) -> int:
        if place is None:
            return default
        place = whole(place) + (extent if place < 0 else 0)
        return low if place < low else high if place > high else place

    start, stop = held(cut.start, low if step > 0 else high), held(cut.stop, high if step > 0 else low)
    count = max(-((start - stop) // step), 0)
    return start, 1 if same(count, 1) or count == 0 else step, count


def _pairs(pads: Iterable[Sequence[int]]) -> tuple[tuple[int, int], ...]:
    return tuple((whole(before), whole(after)) for before, after in pads)


def _check_indices(indices: Array, extent: int) -> None:
    if indices.size and not (-extent <= int(indices.min()) and int(indices.max()) < extent):
        checked_indices(indices, int(extent))


def _fold_cost(op: str, inputs: Sequence[Tensor], attrs: dict[str, Any], size: int) -> int:
    """In elements of an elementwise operator. A library multiplies and adds some 64 in the time of one."""
    if op in ("matmul", "conv"):
        depth = inputs[0].shape[-1] if op == "matmul" else math.prod(inputs[1].shape[:-1])
        return size * (1 + depth // 64)
    if op == "pool":
        return size * int(math.prod(attrs["window"]))
    return size if OPERATORS[op].kind is Kind.MOVEMENT else max(size, inputs[0].size)


class Builder:
    """The maker of tensors. New tensors are credited to `layers`. Axes may be negative here."""

    def __init__(self) -> None:
        self._layers: tuple[Layer, ...] = ()
        self._made: dict[object, Tensor] = {}
        self._scopes: list[set[Tensor]] = []
        self._budget = Budget()

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @layers.setter
    def layers(self, layers: tuple[Layer, ...]) -> None:
        self._layers = layers
        if guards := ACTIVE.get():
            guards.layers = layers

    @contextmanager
    def scope(self) -> Iterator[set[Tensor]]:
        """Gives a set that holds, at the end, the tensors made meanwhile. They are not handed out again afterwards."""
        layers, count, made = self.layers, len(self._made), set[Tensor]()
        self._scopes.append(made)
        try:
            yield made
        finally:
            self.layers = layers
            made.update(self._made.popitem()[1] for _ in range(len(self._made) - count))
            self._scopes.pop()
            if self._scopes:
                self._scopes[-1].update(made)

    def input(self, shape: Iterable[int], dtype: DTypeLike) -> Tensor:
        return Tensor("input", (), {}, _ints(shape), np.dtype(dtype))

    def constant(self, value: Constant | ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """Weights should come as a `Constant` that outlives the builder: an array is known by hashing it.

        A number, or a list of them, may hold formulas of free dimensions.
        """
        if is_symbolic(value):
            flat = isinstance(value, list | tuple)
            return self.formulas(list(value) if flat else [value], (len(value),) if flat else (), dtype or np.int64)  # type: ignore[arg-type]
        constant = value if isinstance(value, Constant) else Constant.of(np.asarray(value, dtype))
        size = math.prod(constant.shape)
        if size > SMALL and constant is not value:
            self._budget.add_fold(TABLE_COST * size)
        elif size > SMALL and constant.key not in self._made:
            checked_shape(constant.shape)
            self._budget.add_weights(constant.backing)
            self._budget.add_fold(size)
        return self._tensor_of(constant)

    def formulas(self, elements: Sequence[Any], shape: Shape, dtype: DTypeLike) -> Tensor:
        """A small tensor of numbers, or of formulas of free dimensions. If empty, its shape may be free."""
        dtype = np.dtype(dtype)
        if is_symbolic(shape) and not elements:
            return Tensor("dims", (self.constant(0, dtype),), {"shape": shape, "values": ()}, shape, dtype, self.layers)
        if not is_symbolic(elements):
            return self.constant(np.array(elements, dtype).reshape(shape))
        if all(shape_arithmetic.holds_exactly(dtype, each) for each in dims_in(elements)):
            return self.node("dims", [self.constant(0, dtype)], shape=shape, values=tuple(elements))
        if dtype == np.int64:
            return self.formulas(list(map(int, elements)), shape, dtype)
        return self.cast(self.formulas(elements, shape, np.int64), dtype)

    def scalar(self, size: int, dtype: DTypeLike) -> Tensor:
        """A number or a formula for kernels to compute with. Unlike a `constant`, comparing it records no guard."""
        if not is_symbolic(size):
            return self.constant(size, dtype)
        opaque = self.node("bitcast", [self.constant(size, np.int32)], dtype=np.dtype(np.int32))
        return self.cast(opaque, dtype)

    def _tensor_of(self, constant: Constant) -> Tensor:
        if constant.key not in self._made:
            self._made[constant.key] = Tensor("constant", (), {}, constant.shape, constant.dtype, (), constant)
        return self._made[constant.key]

    def full(self, shape: Iterable[int], value: float, dtype: DTypeLike) -> Tensor:
        return self.broadcast(self.constant(value, dtype), shape)

    def arange(self, count: int, axis: int = 0, rank: int = 1) -> Tensor:
        """0, 1, 2 … as int32, along one axis."""
        require(0 <= count < 2**31, "an extent of {} is beyond 32-bit indexing", count)
        if is_symbolic(count):
            return self.along(self.node("iota", [self.constant(0, np.int32)], shape=(count,)), axis, rank)
        steps = Constant((count,), np.dtype(np.int32), lambda: np.arange(count, dtype=np.int32), (), ("steps", count))
        return self.along(self.constant(steps), axis, rank)

    def node(self, op: str, inputs: Sequence[Tensor], **attrs: Any) -> Tensor:
        """An operator exactly as the vocabulary defines it."""
        self._budget.add_operation(len(inputs))
        key = (op, *inputs, *attrs.values())
        if key not in self._made:
            self._made[key] = self._make(op, tuple(inputs), attrs)
        return self._made[key]

    def _make(self, op: str, inputs: tuple[Tensor, ...], attrs: dict[str, Any]) -> Tensor:
        shape, dtype = OPERATORS[op].infer(*inputs, **attrs)
        checked_shape(shape)
        if 0 in shape:
            return self.formulas((), shape, dtype)
        constants = tuple(source.constant for source in inputs if source.constant is not None)
        if len(constants) < len(inputs) or OPERATORS[op].kind is Kind.CONTROL or is_symbolic((*attrs.values(),)):
            if op in INDEXED and (indices := inputs[1].constant):  # Kernels check only those that come from data.
                _check_indices(indices.array(), inputs[0].shape[attrs["axis"]])
            if (elements := shape_arithmetic.fold(op, inputs, attrs, shape, dtype)) is not None:
                return self.formulas(elements, shape, dtype)
            return Tensor(op, inputs, attrs, shape, dtype, self.layers)
        if kept := packed.follow(op, inputs, attrs, shape, dtype):
            return self._tensor_of(kept)
        self._budget.add_fold(_fold_cost(op, inputs, attrs, math.prod(shape)))
        if isinstance(constants[0], Dequantized) and (moved := constants[0].follow(op, constants[1:], attrs, shape)):
            return self._tensor_of(moved)
        if max(math.prod(shape), *(source.size for source in inputs)) <= SMALL:
            return self.constant(compute(op, attrs, dtype, *(constant.array() for constant in constants)))
        if view := view_of(constants[0], op, attrs, shape):
            return self._tensor_of(view)
        recipe = functools.partial(compute, op, attrs, dtype)
        return self._tensor_of(Constant(shape, dtype, recipe, constants, (op, attrs)))

    def apply(self, op: str, *operands: Operand) -> Tensor:
        """An elementwise operator, with NumPy's broadcasting."""
        typed = operands[1:] if op == "where" else operands
        dtype = next(operand.dtype for operand in typed if isinstance(operand, Tensor))
        tensors = [each if isinstance(each, Tensor) else self.constant(each, dtype) for each in operands]
        rank = max(tensor.rank for tensor in tensors)
        return self.node(op, [self.with_rank(tensor, rank) for tensor in tensors])

    def add(self, a: Operand, b: Operand) -> Tensor:
        return self.apply("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Tensor:
        return self.apply("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Tensor:
        return self.apply("mul", a, b)

    def div(self, a: Operand, b: Operand) -> Tensor:
        return self.apply("div", a, b)

    def where(self, condition: Tensor, a: Operand, b: Operand) -> Tensor:
        return self.apply("where", condition, a, b)

    def clip(self, x: Tensor, low: Operand, high: Operand) -> Tensor:
        return self.apply("min", self.apply("max", x, low), high)

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        """As in C: floats are cut towards zero, and integers wrap."""
        return x if x.dtype == dtype else self.node("cast", [x], dtype=np.dtype(dtype))

    def reshape(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        """One extent may be -1."""
        shape = _ints(shape)
        if shape.count(-1) == 1 and 0 not in shape and x.size % math.prod(shape) == 0:
            shape = replaced(shape, shape.index(-1), x.size // -math.prod(shape))
        if x.op == "reshape":
            x = x.inputs[0]
        return x if same(shape, x.shape) else self.node("reshape", [x], shape=shape)

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        """Adds leading axes of extent 1."""
        return x if x.rank >= rank else self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def along(self, vector: Tensor, axis: int, rank: int) -> Tensor:
        """Shapes a vector, or a single number, to broadcast along one axis."""
        return self.reshape(vector, replaced((1,) * rank, normal_axis(axis, rank), vector.size) if rank else ())

    def transpose(self, x: Tensor, order: Iterable[int]) -> Tensor:
        order = tuple(normal_axis(axis, x.rank) for axis in order)
        if x.op == "transpose":
            x, order = x.inputs[0], tuple(x.attrs["order"][axis] for axis in order)
        return x if order == tuple(range(x.rank)) else self.node("transpose", [x], order=order)

    def move_axis(self, x: Tensor, source: int, target: int) -> Tensor:
        order = list(range(x.rank))
        order.insert(normal_axis(target, x.rank), order.pop(normal_axis(source, x.rank)))
        return self.transpose(x, order)

    def broadcast(self, x: Tensor, shape: Iterable[int]) -> Tensor:
        shape = _ints(shape)
        x = self.with_rank(x, len(shape))
        return x if same(shape, x.shape) else self.node("broadcast", [x], shape=shape)

    def slice(self, x: Tensor, cuts: Sequence[slice]) -> Tensor:
        """One Python slice for each of the leading axes, with Python's meaning."""
        require(len(cuts) <= x.rank and all(cut.step != 0 for cut in cuts), "the slice does not fit {}", x.shape)
        kept = [kept_by(cuts[axis], n) if axis < len(cuts) else (0, 1, n) for axis, n in enumerate(x.shape)]
        starts, steps, shape = (tuple(each[part] for each in kept) for part in range(3))
        if same((shape, starts), (x.shape, (0,) * x.rank)):
            return x
        return self.node("slice", [x], starts=starts, steps=steps, shape=shape)

    def slice_axis(self, x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        return self.slice(x, [slice(None)] * normal_axis(axis, x.rank) + [slice(start, stop, step)])

    def pad(self, x: Tensor, pads: Iterable[Sequence[int]], value: Operand = 0, mode: str = "constant") -> Tensor:
        """(before, after) for every axis; negative amounts crop. Modes are NumPy's."""
        pairs = _pairs(pads)
        require(len(pairs) == x.rank, "pads {} do not fit shape {}", pairs, x.shape)
        if any(n < -extent for pair, extent in zip(pairs, x.shape, strict=True) for n in pair):  # crops padding too
            x = self.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], value, mode)
            pairs = tuple((min(before, 0), min(after, 0)) for before, after in pairs)
        x = self.slice(x, [slice(max(0, -before), after if after < 0 else None) for before, after in pairs])
        pairs = tuple((max(before, 0), max(after, 0)) for before, after in pairs)
        if same(pairs, ((0, 0),) * x.rank):
            return x
        filler = self.reshape(value, ()) if isinstance(value, Tensor) else self.constant(value, x.dtype)
        padded = self.node("pad", [x, filler], pads=pairs, mode=mode)
        return padded if x.size else self.broadcast(filler, padded.shape)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        require(parts, "there is nothing to join")
        filled = [part for part in parts if part.size] or parts
        return filled[0] if len(filled) == 1 else self.node("concat", filled, axis=normal_axis(axis, filled[0].rank))

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        """NumPy's take. Negative indices count from the end, and one out of range is an error."""
        axis = normal_axis(axis, x.rank)
        if indices.constant is not None and indices.size == 1 and x.constant is None:
            place = int(indices.constant.array().flat[0])
            require(-x.shape[axis] <= place < x.shape[axis], "index {} is out of range for {}", place, x.shape)
            picked = self.slice_axis(x, axis, place, place + 1 or None)
            return self.reshape(picked, replaced(x.shape, axis, *indices.shape))
        return self.node("gather", [x, indices], axis=axis)

    def gather_elements(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        return self.node("gather_elements", [x, indices], axis=normal_axis(axis, x.rank))

    def resample(self, x: Tensor, indices: Tensor | ArrayLike, weights: Tensor | ArrayLike, axis: int) -> Tensor:
        """out[i] = Σ weights[i, t] · x[indices[i, t]] along the axis. The indices must be in range."""
        whole = isinstance(weights, Tensor) and weights.dtype.kind in "iu" and x.dtype.kind in "iu"
        typed = (indices, np.dtype(np.int32)), (weights, x.dtype if whole else np.promote_types(x.dtype, np.float32))
        tables = [self.cast(t, dtype) if isinstance(t, Tensor) else self.constant(t, dtype) for t, dtype in typed]
        return self.node("resample", [x, *tables], axis=normal_axis(axis, x.rank))

    def reduce(self, x: Tensor, combiner: str, axes: Iterable[int], keep: bool = True) -> Tensor:
        """The combiner is "sum", "prod", "max" or "min"."""
        axes = tuple(sorted({normal_axis(axis, x.rank) for axis in axes}))
        result = self.node("reduce", [x], combiner=combiner, axes=axes) if axes else x
        if not x.size:
            result = self.full(result.shape, identity(combiner, x.dtype), x.dtype)
        return result if keep else self.reshape(result, (n for axis, n in enumerate(x.shape) if axis not in axes))

    def softmax(self, x: Tensor, axis: int) -> Tensor:
        return self.node("softmax", [x], axis=normal_axis(axis, x.rank))

    def scan(self, x: Tensor, combiner: str, axis: int) -> Tensor:
        return self.node("scan", [x], combiner=combiner, axis=normal_axis(axis, x.rank))

    def argsort(self, x: Tensor, axis: int, count: int, descending: bool) -> Tensor:
        return self.node(
            "argsort", [x], axis=normal_axis(axis, x.rank), count=whole(count), descending=bool(descending)
        )

    def scatter(self, x: Tensor, indices: Tensor, updates: Tensor, axis: int, combiner: str = "last") -> Tensor:
        result = self.node("scatter", [x, indices, updates], combiner=combiner, axis=normal_axis(axis, x.rank))
        return result if updates.size else x

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """NumPy's matmul. Integer products are summed in the operands' own type, so widen them first."""
        require(a.rank and b.rank, "it cannot multiply scalars")
        if a.rank == 1:
            product = self.matmul(self.with_rank(a, 2), b)
            return self.reshape(product, replaced(product.shape, product.rank - min(b.rank, 2)))
        if b.rank == 1:
            product = self.matmul(a, self.reshape(b, (b.size, 1)))
            return self.reshape(product, product.shape[:-1])
        rank = max(a.rank, b.rank)
        product = self.node("matmul", [self.with_rank(a, rank), self.with_rank(b, rank)])
        return product if a.shape[-1] else self.full(product.shape, 0, a.dtype)

    def conv(
        self,
        x: Tensor,
        weights: Tensor,
        strides: Iterable[int],
        dilations: Iterable[int],
        pads: Iterable[Sequence[int]],
        groups: int = 1,
    ) -> Tensor:
        """x is [batch, *spatial, channels] and weights are [*window, channels / groups, filters]."""
        attrs = {
            "strides": _fixed(strides),
            "dilations": _fixed(dilations),
            "pads": _pairs(pads),
            "groups": int(groups),
        }
        _fixed(weights.shape)
        result = self.node("conv", [x, weights], **attrs)
        return result if x.size else self.full(result.shape, 0, x.dtype)

    def pool(
        self,
        x: Tensor,
        combiner: str,
        window: Iterable[int],
        strides: Iterable[int],
        dilations: Iterable[int],
        pads: Iterable[Sequence[int]],
    ) -> Tensor:
        """The "max" or "sum" over a window. x is [batch, *spatial, channels]."""
        attrs = {"window": _fixed(window), "strides": _fixed(strides), "dilations": _fixed(dilations)}
        result = self.node("pool", [x], combiner=combiner, **attrs, pads=_pairs(pads))
        return result if x.size else self.full(result.shape, identity(combiner, x.dtype), x.dtype)
