"""A contraction on a CPU: a register tile of vectors, swept over a block that stays in cache."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.index import Index, variable, vector
from clinfer.kernels.product import Product
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.scope import Scope
from clinfer.kernels.target import Target
from clinfer.kernels.values import Memory, vector_type
from clinfer.kernels.varying import Size, blocks, divides, widest
from clinfer.kernels.writer import KernelCode, KernelWriter

DEEPEST = 1 << 20


@dataclass(frozen=True)
class Blocked(Schedule):
    """The register tile is `rows` × `vectors` of `lanes`. A work-item takes `tiles` of them down by `panels` across,
    and at most `depth` of the sum at a time."""

    name = "blocked"
    lanes: int
    rows: int
    vectors: int
    tiles: int
    panels: int
    depth: int

    @property
    def items(self) -> int:
        return 1

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        return _ranked(computation, target)[0]  # type: ignore[return-value]

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        _, rows, columns, depth = Product(computation).typical_sizes()
        return {
            "tiles": _even_shares(-(-rows // self.rows)),
            "panels": _even_shares(-(-columns // (self.lanes * self.vectors))),
            "depth": [each for each in (128, 256, 512, 1024, 2048) if each < depth] + [depth],
        }

    def alternatives(self, computation: Computation, target: Target):  # type: ignore[no-untyped-def]
        others = _ranked(computation, target)[:6]
        nearby = list(super().alternatives(computation, target))
        yield from (*others[:3], *nearby[:4], *others[3:], *nearby[4:])

    def fits(self, computation: Computation, target: Target) -> bool:
        return self._fits(Product(computation), target)

    def _fits(self, product: Product, target: Target) -> bool:
        width, chunk = self.lanes * self.vectors, self._chunk(product)
        elements = (
            self.rows * self.tiles * (_stride(chunk) + width * self.panels) + (not product.packable) * chunk * width
        )
        return (
            self.lanes in (1, 2, 4, 8, 16)
            and self.rows * self.vectors <= 32
            and elements * product.element_bytes + 256 <= target.local_memory
        )

    def _chunk(self, product: Product) -> int:
        """How much of the sum is copied at a time: whole runs where they are short enough, in even shares."""
        depth, run = product.depth, product.run
        if not isinstance(depth, int) or not isinstance(run, int):
            return self.depth + -self.depth % 16
        if depth <= self.depth:
            return depth
        unit = run if run <= self.depth else 16
        return (
            -(-depth // unit // -(-depth // max(self.depth // unit * unit, unit))) * unit
            if depth % unit == 0
            else max(self.depth // unit, 1) * unit
        )

    def write(self, kernel: KernelWriter) -> KernelCode:
        product = Product(kernel.computation)
        rows, columns, depth = product.rows, product.columns, product.depth
        width, chunk = self.lanes * self.vectors, self._chunk(product)
        height, span, stride = self.rows * self.tiles, width * self.panels, _stride(chunk)
        row_blocks, column_blocks, chunks = blocks(rows, height), blocks(columns, span), blocks(depth, chunk)
        scalar, vector_of = product.scalar, vector_type(product.scalar, self.lanes)
        batch = variable("batch", product.batch)
        panel = variable("column_block", column_blocks) * self.panels + variable("panel", self.panels)

        weights = kernel.scope(self.lanes)
        column = vector("j", self.vectors, self.lanes)
        if product.packable:
            product.pack(kernel, width)
            k = variable("chunk", chunks) * chunk + variable("k", chunk)
            weight, copy_right = product.packed(weights, batch, panel, k, column), ""
        else:
            weight = weights.load(Memory("right", scalar, "__local"), variable("k", chunk) * width + column)
            copy_right = self._copy_right(kernel, product, chunk, panel)

        body = f"""
            __local {scalar} left[{height * stride}] __attribute__((aligned(128)));
            __local {scalar} sums[{height * span}] __attribute__((aligned(128)));
            {"" if product.packable else f"__local {scalar} right[{chunk * width}] __attribute__((aligned(128)));"}
            const int item = get_group_id(0), batch = item / {row_blocks * column_blocks};
            const int row_block = item % {row_blocks}, column_block = item / {row_blocks} % {column_blocks};
            const int rows = {_share(rows, height, "row_block")};
            const int columns = {_share(columns, span, "column_block")};
            for (int chunk = 0; chunk < {chunks}; chunk++) {{
                const int depth = {_share(depth, chunk, "chunk")};
                for (int row = 0; row < (rows + {self.rows - 1}) / {self.rows} * {self.rows}; row++) {{
                    {self._copy_left(kernel, product, chunk)}
                }}
                for (int panel = 0; panel * {width} < columns; panel++) {{
                    {copy_right}
                    for (int row = 0; row < rows; row += {self.rows}) {{
                        __local {vector_of}* const tile = (__local {vector_of}*)(sums + row * {span} + panel * {width});
                        {vector_of} total[{self.rows}][{self.vectors}];
                        {self._each("total[i][j] = chunk == 0 ? (" + vector_of + ")(0) : tile[" + f"i * {span // self.lanes} + j];")}
                        for (int k = 0; k < depth; k++) {{
                            {self._each(f"{weights}" + chr(10) + f"total[i][j] += left[(row + i) * {stride} + k] * {weight};")}
                        }}
                        {self._each(f"tile[i * {span // self.lanes} + j] = total[i][j];")}
                    }}
                }}
            }}
            for (int row = 0; row < rows; row++) {{
                {self._finish(kernel, product)}
            }}"""
        return kernel.finish(body, (product.batch * row_blocks * column_blocks,))

    def _each(self, statement: str) -> str:
        return f"""
            #pragma unroll
            for (int i = 0; i < {self.rows}; i++) {{
                #pragma unroll
                for (int j = 0; j < {self.vectors}; j++) {{
                    {statement}
                }}
            }}"""

    def _row(self, product: Product) -> Index:
        height = self.rows * self.tiles
        return variable("row_block", blocks(product.rows, height)) * height + variable("row", height)

    def _copy_left(self, kernel: KernelWriter, product: Product, chunk: int) -> str:
        """The copy is where windows, padding, half precision and fused operators are dealt with, once a block."""
        outer, run, chunks = kernel.scope(), product.run, blocks(product.depth, chunk)
        row, batch = outer.clamped(self._row(product), product.rows), variable("batch", product.batch)
        start = variable("chunk", chunks) * chunk

        def copy(scope: Scope, k: Index) -> None:
            value = product.left(scope, batch, row, start + k)
            scope.store(Memory("left", product.scalar, "__local"), variable("row", DEEPEST) * _stride(chunk) + k, value)

        if isinstance(run, int) and chunk % run == 0:
            lanes = _copy_lanes(run, self.lanes)
            first = variable("run", chunk // run) * run
            loops = kernel.sweep(outer, "at", run, lanes, lambda scope, at: copy(scope, first + at))
            return f"{outer}\nfor (int run = 0; run < depth / {run}; run++) {{\n{loops}\n}}"
        lanes = self.lanes if run == product.depth else widest(run, self.lanes)
        return f"{outer}\n{_sweep(outer, 'depth', chunk, product.depth, lanes, copy)}"

    def _copy_right(self, kernel: KernelWriter, product: Product, chunk: int, panel: Index) -> str:
        width, outer = self.lanes * self.vectors, kernel.scope()
        right = Memory("right", product.scalar, "__local")
        k = variable("chunk", blocks(product.depth, chunk)) * chunk + variable("k", chunk)

        def copy(scope: Scope, at: Index) -> None:
            value = product.right(scope, variable("batch", product.batch), k, panel * width + at)
            scope.store(right, variable("k", chunk) * width + at, value)

        return f"""
            const int filled = columns - panel * {width} < {width} ? columns - panel * {width} : {width};
            for (int k = 0; k < depth; k++) {{
                for (int at = filled; at < {width}; at++) right[k * {width} + at] = 0;
                {_sweep(outer, "filled", width, product.columns, self.lanes, copy)}
            }}"""

    def _finish(self, kernel: KernelWriter, product: Product) -> str:
        span = self.lanes * self.vectors * self.panels
        first = variable("column_block", blocks(product.columns, span)) * span

        def finish(scope: Scope, at: Index) -> None:
            total = scope.load(Memory("sums", product.scalar, "__local"), variable("row", DEEPEST) * span + at)
            scope.finish(product.result(variable("batch", product.batch), self._row(product), first + at), total)

        return _sweep(
            kernel.scope(), "columns", span, product.columns, _copy_lanes(product.columns, self.lanes), finish
        )


def _stride(chunk: int) -> int:
    """Rows a power of two apart would fight over the same cache sets."""
    aligned = chunk + -chunk % 16
    return aligned + 16 * (aligned % 256 == 0)


def _share(extent: Size, block: int, which: str) -> str:
    if divides(block, extent) or (isinstance(extent, int) and extent < block):
        return str(block if divides(block, extent) else extent)
    return f"{extent} - {which} * {block} < {block} ? {extent} - {which} * {block} : {block}"


def _copy_lanes(extent: Size, lanes: int) -> int:
    """A narrower vector that divides the extent beats a wider one with a scalar tail."""
    if widest(extent, lanes) >= 4 or not isinstance(extent, int):
        return widest(extent, lanes) if widest(extent, lanes) >= 4 else lanes
    return min(lanes, 1 << (extent.bit_length() - 1))


def _sweep(outer, count, block, extent, lanes, body):  # type: ignore[no-untyped-def]
    """Loops over the `count` elements that one block has of an extent."""
    scope = outer.inner(lanes)
    body(scope, vector("at", max(block // lanes, 1), lanes))
    loops = f"for (int at = 0; at < {count} / {lanes}; at++) {{\n{scope}\n}}"
    if not divides(lanes, extent):
        scope = outer.inner(1)
        body(scope, variable("at", block))
        loops += f"\nfor (int at = {count} / {lanes} * {lanes}; at < {count}; at++) {{\n{scope}\n}}"
    return loops


def _even_shares(count: int) -> list[int]:
    return sorted(
        {-(-count // parts) for parts in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 2048, count)}
        | {min(count, 2), min(count, 4), min(count, 8)}
    )


@functools.lru_cache(maxsize=256)
def _ranked(computation: Computation, target: Target) -> list[Blocked]:
    """The best blocking for each register tile, by a rough count of cycles."""
    product = Product(computation)
    batch, rows, columns, depth = product.typical_sizes()
    registers = 32 if target.lanes != 8 else 16
    lanes = target.lanes if columns > target.lanes // 2 else max(min(target.lanes, 4), target.lanes // 2)
    ranked = []
    for vectors in (1, 2, 3, 4):
        tallest = min((registers - vectors - 1) // vectors, 14)
        for height in {min(rows, each) for each in range(max(tallest // 2, 1), tallest + 1)}:
            width = lanes * vectors
            tiles, panels = -(-rows // height), -(-columns // width)
            step = max(height * vectors, 8, 0.75 * (height + vectors)) + 0.25 * (height + 2 * vectors)
            ranked.append((tiles * panels * step, height, vectors))
    choices = []
    for _, height, vectors in sorted(ranked)[:6]:
        width = lanes * vectors
        tiles, panels = -(-rows // height), -(-columns // width)
        step = max(height * vectors, 8, 0.75 * (height + vectors)) + 0.25 * (height + 2 * vectors)
        best = None
        for limit in (1536, 256, 32):
            for down in _even_shares(tiles):
                for across in _even_shares(panels):
                    items = batch * -(-tiles // down) * -(-panels // across)
                    block, span, chunk = down * height, across * width, min(depth, limit)
                    cached = 4 * (block * (chunk + span) + chunk * width)
                    cycles = down * across * depth * step + block * depth / lanes * 4 + 500
                    cycles += depth * span / lanes * (3 if product.packable else 8) + block * span / lanes * 3
                    cycles *= 1 + 0.1 * max(math.log2(cached / 131072), 0) + 0.02 * (cached > 32768)
                    rounds = -(-items // target.compute_units)
                    cost = cycles * (rounds + 0.1 * (target.compute_units > 1))
                    if best is None or cost < best[0]:
                        schedule = Blocked(lanes, height, vectors, down, across, chunk)
                        if schedule._fits(product, target):
                            best = (cost, schedule)
            if best:
                choices.append(best)
                break
    return [schedule for _, schedule in sorted(choices, key=lambda choice: choice[0])]
