"""Matrix products and convolutions as one thing: result[batch, row, column] = Σ left[row, k] · right[k, column]."""

import functools

from clinfer.graph import Shape
from clinfer.graph.packed import BFLOAT16, is_matrix
from clinfer.kernels.computation import Computation, Step
from clinfer.kernels.dot_products import Dot
from clinfer.kernels.index import Index, Position, flatten, unflatten
from clinfer.kernels.packing import Panels
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import Size, is_fixed, product, typical, widest
from clinfer.kernels.templates.window import read_under_window
from clinfer.kernels.values import BYTES, COMPUTED_AS, STORED_AS, Value, literal
from clinfer.kernels.writer import KernelWriter
from clinfer.targets.target import Target


def is_packed_matrix(step: Step) -> bool:
    return step.op == "packed" and is_matrix(step.shape, step.attr("format"), step.attr("transposed"))


class Product:
    """A contraction as batches of matrix products.

    A convolution's rows are its pixels, its depth is taps × channels, and its batch is its groups.

    `run` is how many consecutive k lie side by side in the left operand.
    """

    def __init__(self, computation: Computation) -> None:
        self.step = step = computation.main
        left, right = computation.operands
        self.scalar = COMPUTED_AS[step.dtype]
        self.element_bytes = BYTES[self.scalar]
        self.zero = literal(0, self.scalar)
        self.padding = literal(dict(step.attrs).get("fill", 0), self.scalar)
        """What a window sees beyond the edges."""
        self.batch: Size
        self.window: Shape = ()
        if step.op == "conv":
            self.window, self.run = right.shape[:-2], right.shape[-2]
            self._split = len(step.shape) - 1
            self.batch, self.depth = step.attr("groups"), product(right.shape[:-1])
            self.rows, self.columns = product(step.shape[:-1]), step.shape[-1] // self.batch
        else:
            # Trailing batch axes that share the right operand are just more rows.
            self._split = max((axis + 1 for axis, n in enumerate(right.shape[:-2]) if n != 1), default=0)
            self.batch, self.rows = product(step.shape[: self._split]), product(step.shape[self._split : -1])
            self.columns, self.depth, self.run = step.shape[-1], left.shape[-1], left.shape[-1]
        self._left, self._right, self.computation = left, right, computation
        self.run_lanes = widest(self.run, 16)
        only_here = sum(each.inputs.count(step.inputs[1]) for each in computation.steps) == 1
        fixed = is_fixed(*right.shape)
        self.packable = right.op == "weights" and only_here and fixed
        form = right.attr("format") if step.op == "matmul" and is_packed_matrix(right) else None
        self.dense = form is not None and not form.bits
        """Whether the weights lie in the target's panels already."""
        self.per_word: int = form.per_word if form and form.bits else 1
        """How many consecutive k of the weights one load gives."""
        self.in_panels = self.packable or self.dense
        self.weights_stored_as = right.attr("stored") if self.packable else None

    @property
    def left_bytes(self) -> int:
        """Of an element of the left operand in memory."""
        steps, number = self.computation.steps, self.step.inputs[0]
        while steps[number].inputs:
            number = max(steps[number].inputs, key=lambda source: typical(steps[source].size))
        return BYTES[STORED_AS[dict(steps[number].attrs).get("stored", self.step.dtype)]]

    def typical_sizes(self) -> tuple[int, int, int, int]:
        return typical(self.batch), typical(self.rows), typical(self.columns), typical(self.depth)

    def result(self, batch: Index, row: Index, column: Index) -> Position:
        shape = self.step.shape
        if self.step.op == "conv":
            return (*unflatten(row, shape[:-1]), batch * self.columns + column)
        return (*unflatten(batch, shape[: self._split]), *unflatten(row, shape[self._split : -1]), column)

    def left(self, scope: Scope, batch: Index, row: Index, k: Index) -> Value:
        """Lanes lie along k, and must not cross the end of a run."""
        *place, _ = self.result(batch, row, k)
        if self.step.op == "matmul":
            return scope.read_broadcast(self.step.inputs[0], (*place, k))
        *tap, channel = unflatten(k, (*self.window, self.run))
        return read_under_window(scope, self.step, place[0], place[1:], tap, batch * self.run + channel, self.padding)

    def dot(self, lanes: int, target: Target) -> Dot:
        """How a CPU takes several k in one instruction, or else one.

        Its weights are stored in bytes only if its instruction for those is exact on them.
        """
        stored, is_native = self.weights_stored_as, 4 <= lanes <= target.lanes
        fits = functools.partial(self.computation.fits, self.step.inputs[0])
        if stored == BFLOAT16 and self.scalar == "float":
            return Dot(target.bfloat_dot * is_native, 2, "ushort")
        if self.scalar == "int" and is_native:
            if target.byte_dots and stored == "int8" and fits("int8"):
                in_squares = "smmla" in target.byte_dots and typical(self.rows) > 1 and typical(self.depth) >= 16
                return Dot("smmla", 8, "char") if in_squares else Dot("sdot", 4, "char")
            if target.pair_product and stored == "int8" and fits("uint8"):
                return Dot("vpdpbusd" if target.byte_product else "vpmaddubsw", 4, "uchar")
            if (target.pair_product or target.multiplies_by_lane) and stored == "int16" and fits("int16"):
                return Dot(target.pair_product, 2, "short") if target.pair_product else Dot("smlal", 1, "short")
        return self.one_at_a_time

    @property
    def one_at_a_time(self) -> Dot:
        return Dot("", 1, self.scalar)

    def left_in_memory(self) -> int | None:
        """The step, if any, whose memory is the left operand as it stands: one row after another."""
        return self._rows_behind(("reshape",))

    def left_source(self) -> int | None:
        """`left_in_memory`, but before any scaling, shifting or clipping that is fused into the left operand."""
        return self._rows_behind(("reshape", "cast", "add", "sub", "mul", "max", "min"))

    def _rows_behind(self, ops: tuple[str, ...]) -> int | None:
        steps, number = self.computation.steps, self.step.inputs[0]
        while steps[number].op in ops:
            number = max(steps[number].inputs, key=lambda source: typical(steps[source].size))
        plain = steps[number].op == "input"
        if self.step.op == "conv":
            plain &= self.batch == 1 and self.run == self.depth and self._left.shape[:-1] == self.step.shape[:-1]
            return number if plain and {*self.step.attr("strides")} == {1} else None
        return number if plain and self._left.shape[:-1] == self.step.shape[:-1] else None

    @property
    def has_long_runs(self) -> bool:
        """Whether the taps along the window's last axis are neighbours, and so make one run away from the edges."""
        return (
            self.step.op == "conv" and self.batch == 1 and self.step.attr("dilations")[-1] == 1 and self.window[-1] != 1
        )

    @property
    def long_run(self) -> Size:
        return self.window[-1] * self.run

    def _corner(self, row: Index) -> tuple[Index, list[Index]]:
        image, *place = unflatten(row, self.step.shape[:-1])
        axes = zip(place, self.step.attr("strides"), self.step.attr("pads"), strict=True)
        return image, [at * stride - before for at, stride, (before, _) in axes]

    def is_inside(self, row: Index) -> str:
        """The condition that a row's window touches no padding."""
        axes = zip(self._corner(row)[1], self.window, self.step.attr("dilations"), self._left.shape[1:-1], strict=True)
        return " && ".join(f"{at} >= 0 && {at + (size - 1) * gap} < {extent}" for at, size, gap, extent in axes)

    def left_inside(self, scope: Scope, batch: Index, row: Index, k: Index) -> Value:
        """`left`, where `is_inside` holds. Lanes may cover a long run."""
        (image, corner), extents = self._corner(row), self._left.shape[1:-1]
        *tap, along = unflatten(k, (*self.window[:-1], self.long_run))
        step, channel = along.divide(self.run)
        axes = zip(corner, (*tap, step), self.step.attr("dilations"), extents, strict=True)
        place = [scope.coordinate(str(at), extent) + offset * gap for at, offset, gap, extent in axes]
        return scope.read(self.step.inputs[0], (image, *place, channel))

    def right(self, scope: Scope, batch: Index, k: Index, column: Index) -> Value:
        if self.step.op == "conv":
            return scope.read(
                self.step.inputs[1], (*unflatten(k, self._right.shape[:-1]), batch * self.columns + column)
            )
        return scope.read_broadcast(self.step.inputs[1], (*self.result(batch, Index(), column)[:-2], k, column))

    def panels(self, width: int, **layout: int) -> Panels:
        grouped = self.step.op == "conv"
        batch = self.batch if grouped else product(self._right.shape[:-2])
        return Panels(batch, self.depth, self.columns, grouped, width, **layout)

    def pack(self, kernel: KernelWriter, width: int, **layout: int) -> None:
        """Asks for the weights in panels."""
        if not self.dense:
            kernel.packings[self.step.inputs[1]] = self.panels(width, **layout)

    def packed_offset(self, kernel: KernelWriter, batch: Index, panel: Index, k: Index, column: Index) -> Index:
        if self.dense:
            return flatten((panel, k, column), kernel.layouts[self.step.inputs[1]].shape)
        if self.step.op == "matmul":
            extents = self._right.shape[: self._split]
            place = unflatten(batch, self.step.shape[: self._split])
            batch = flatten([Index() if n == 1 else at for at, n in zip(place, extents, strict=True)], extents)
        return flatten((batch, panel, k, column), kernel.packings[self.step.inputs[1]].shape)

    def packed(self, scope: Scope, batch: Index, panel: Index, k: Index, column: Index) -> Value:
        offset = self.packed_offset(scope.writer, batch, panel, k, column)
        return scope.named(scope.load(scope.writer.input(self.step.inputs[1]), offset).converted(self.scalar))
