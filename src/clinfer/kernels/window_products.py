"""A small pointwise convolution in the kernel of the window before it, on a GPU.

A work-group leaves the window's results for some pixels in local memory, and then multiplies them by all the weights.
"""

from dataclasses import dataclass

from clinfer.kernels.computation import Computation
from clinfer.kernels.index import ZERO, Index, flatten, variable, vector
from clinfer.kernels.loops import unrolled, zeroed
from clinfer.kernels.movement import with_axis
from clinfer.kernels.sizes import blocks, product, widest
from clinfer.kernels.values import Memory, Value, lanes_of, vector_type
from clinfer.kernels.window_reductions import place_in_tile
from clinfer.kernels.writer import BARRIER, KernelCode, KernelWriter

MOST_ROWS = 4
"""The pixels for which a work-item uses each weight that it loads."""

_SEEN, _PARTS = Memory("seen", "float", "__local"), Memory("parts", "float", "__local")


def pointwise(computation: Computation) -> int | None:
    """The step, if the kernel has one."""
    products = (at for at, step in enumerate(computation.steps) if step.op in ("conv", "matmul"))
    return next((at for at in products if at != computation.anchor), None)


@dataclass(frozen=True)
class MultiplyingWindow:
    """The writer of such a kernel, whose work-groups each take `run` tiles.

    In the product, a work-item has some rows, one vector of columns, and one of several slices of the sum.
    """

    computation: Computation
    number: int
    lanes: int
    pixels: int
    run: int
    group: int

    @property
    def _height(self) -> int:
        return self.run * self.pixels

    @property
    def _depth(self) -> int:
        return self.computation.main.shape[-1]

    @property
    def _stride(self) -> int:
        """Padded, so that rows start in different banks."""
        return self._depth + self.lanes

    @property
    def _columns(self) -> int:
        return self.computation.steps[self.number].shape[-1]

    @property
    def _across(self) -> int:
        return self._columns // widest(self._columns, 4)

    @property
    def _down(self) -> int:
        return blocks(self._height, MOST_ROWS)

    @property
    def _slices(self) -> int:
        return max(min(self.group // (self._down * self._across), self._depth // self.lanes // 2), 1)

    @property
    def local_bytes(self) -> int:
        """At most."""
        return 4 * self._height * (self._stride + self._slices * self._columns) + 256

    def write(self, kernel: KernelWriter, sums: str) -> KernelCode:
        """Given `line`, `tile` and `channel`, the statements `sums` fill `totals`."""
        *outer, width, _ = self.computation.main.shape
        tiles = blocks(width, self.pixels)
        count = product(outer) * tiles
        kernel.share("float", _SEEN.name, self._height * self._stride)
        kernel.share("float", _PARTS.name, self._slices * self._height * self._columns)
        # Tiles past the end repeat the last one.
        locate = f"""
            const int wanted = group * {self.run} + which, works = wanted < {count};
            const int own = works ? wanted : {count - 1}, tile = own % {tiles}, line = own / {tiles};"""
        body = f"""
            const int item = get_local_id(0), group = get_group_id(0);
            {self._windows(kernel, f"{locate}{sums}")}
            {BARRIER}
            {self._multiply(kernel)}
            {BARRIER}
            {self._finish(kernel, locate)}"""
        return kernel.finish(body, blocks(count, self.run), self.group)

    def _tasks(self, count: int) -> str:
        return f"for (int task = item; task < {count}; task += {self.group})"

    def _follows(self, number: int) -> bool:
        """Whether a step depends on the product."""
        later = {self.number}
        for at, step in enumerate(self.computation.steps):
            later |= {at} if later.intersection(step.inputs) else set()
        return number in later

    def _windows(self, kernel: KernelWriter, sums: str) -> str:
        computation, vectors, pixel = self.computation, self._depth // self.lanes, variable("pixel", self.pixels)
        scope, width = kernel.scope(self.lanes), computation.main.shape[-2]
        position = place_in_tile(computation, self.lanes, self.pixels, pixel)
        safe = with_axis(position, len(position) - 2, scope.clamped(position[-2], width))
        scope.settle(safe, {self.number: (*safe[:-1], ZERO)})
        scope.define(computation.anchor, scope.named(Value("totals[pixel]", "float", self.lanes)))
        row = variable("which", self.run) * self.pixels + pixel
        scope.store(
            _SEEN, row * self._stride + position[-1], scope.read(computation.steps[self.number].inputs[0], safe)
        )
        stores = scope.inner()
        stores.write_outputs(lambda each: not self._follows(each))
        return f"""
            {self._tasks(self.run * vectors)} {{
                const int channel = task % {vectors}, which = task / {vectors};
                {sums}
                {unrolled("pixel", self.pixels)} {{
                    {scope}
                    if (works && {position[-2]} < {width}) {{
                        {stores}
                    }}
                }}
            }}"""

    def _multiply(self, kernel: KernelWriter) -> str:
        across, slices, down, lanes = self._across, self._slices, self._down, self._columns // self._across
        vectors, rows, step = self._depth // self.lanes, blocks(self._height, down), self.computation.steps[self.number]
        weights, column, turns = step.inputs[1], vector("column", across, lanes), blocks(vectors, slices)
        leading = (ZERO,) * (len(step.shape) - 2)

        # Terms past the end are loaded from a safe place, so that all the loads go out together.
        term = kernel.scope(lanes)
        tests, k = term.checked(variable("turn", turns) * slices + variable("slice", slices), vectors)
        factors = [term.read(weights, (*leading, k * self.lanes + at, column)) for at in range(self.lanes)]
        row, each = variable("i", rows) * down + variable("y", down), term.inner(self.lanes)
        first = each.clamped(row, self._height) * self._stride + k * self.lanes
        seen = each.fetch(_SEEN, first, self.lanes, aligned=True)
        additions = "\n".join(f"sums[i] += {x} * {factor};" for x, factor in zip(lanes_of(seen), factors, strict=True))

        deposit = kernel.scope(lanes)
        deposit.store(_PARTS, self._part(variable("slice", slices), row, column), Value("sums[i]", "float", lanes))
        return f"""
            {self._tasks(across * slices * down)} {{
                const int column = task % {across}, slice = task / {across} % {slices}, y = task / {across * slices};
                {zeroed(kernel.target, vector_type("float", lanes), "sums", rows)}
                #pragma unroll 4
                for (int turn = 0; turn < {turns}; turn++) {{
                    {term}
                    {unrolled("i", rows)} {{
                        {each}
                        if ({" & ".join(tests) or 1}) {{
                            {additions}
                        }}
                    }}
                }}
                {unrolled("i", rows)} {{
                    if ({row} < {self._height}) {{
                        {deposit}
                    }}
                }}
            }}"""

    def _part(self, which: Index, row: Index, column: Index) -> Index:
        return flatten((which, row, column), (self._slices, self._height, self._columns))

    def _finish(self, kernel: KernelWriter, locate: str) -> str:
        across, lanes = self._across, self._columns // self._across
        column, total = vector("column", across, lanes), Value("total", "float", lanes)
        part = kernel.scope(lanes)
        added = part.load(_PARTS, self._part(variable("slice", self._slices), variable("row", self._height), column))
        place = place_in_tile(self.computation, self.lanes, self.pixels, variable("pixel", self.pixels))[:-1]
        scope = kernel.scope(lanes)
        scope.settle((*place, ZERO), {self.number: (*place, column)})
        scope.define(self.number, total)
        scope.write_outputs(self._follows)
        return f"""
            {self._tasks(self._height * across)} {{
                const int column = task % {across}, row = task / {across};
                const int which = row / {self.pixels}, pixel = row % {self.pixels};
                {locate}
                {total.type} total = 0;
                {unrolled("slice", self._slices)} {{
                    {part}
                    total += {added};
                }}
                if (works && {place[-1]} < {self.computation.main.shape[-2]}) {{
                    {scope}
                }}
            }}"""
