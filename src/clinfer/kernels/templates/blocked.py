"""A contraction on a CPU: a register tile of vectors, swept over a block that stays in cache."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.index import Index, Position, variable
from clinfer.kernels.loops import dealt, even_blocks, even_shares, share, sweep
from clinfer.kernels.prefetch import is_far, per_line, prefetch, prefetch_epilogue
from clinfer.kernels.product import Product
from clinfer.kernels.register_tile import RegisterTiled, Tile, Walk, register_tile, tiles_for
from clinfer.kernels.schedule import alternating, within_doubt
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, divides, is_fixed, typical, widest
from clinfer.kernels.tile_ends import TileEnd
from clinfer.kernels.values import BYTES, Memory
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

PREFETCHED_ELEMENTS = 1 << 13
CACHED_WEIGHT_BYTES = 256 << 10
"""Weights up to this size stay in cache while the rows stream past, which reads and writes memory in order."""
FEW_WEIGHT_BYTES = 16 << 10
"""The same, for rows that are too few to hide the first tile's wait for all the weights."""
SHALLOWEST_PREFETCHING = 32
"""A shorter sum ends before anything prefetched could arrive."""
LONGEST_BURST = 32
"""Cache lines to prefetch at once. A core can wait for only so many."""
CACHE_WAY, ROWS_IN_A_SET = 4096, 4
"""Addresses so many bytes apart share a set of the first cache, which has room for so many rows beside the weights."""
FEW_ROWS, SOME_ROWS, MANY_ROWS = 64, 256, 2048
"""Where a free count of rows is typically few, every shorter tile is worth compiling. If many, only that of one row."""


@dataclass(frozen=True)
class Blocked(RegisterTiled):
    """The schedule of a contraction on a CPU.

    The register tile is `rows` × `vectors` of `lanes`. A work-item takes `tiles` of them down by `panels` across, and
    at most `depth` of the sum at a time.

    A free count of rows is dealt out evenly when the kernel runs, at most `tiles` to a work-item, and shorter tiles
    make it come out exactly.
    """

    name = "blocked"
    tiles: int
    panels: int
    depth: int

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        return cls(*next(iter(_ranked(computation, target))))

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        _, rows, columns, depth = Product(computation).typical_sizes()
        return {
            "tiles": even_shares(-(-rows // self.rows)),
            "panels": even_shares(-(-columns // self.width)),
            "depth": [each for each in (128, 256, 512, 1024, 2048) if each < depth] + [depth],
        }

    def alternatives(self, computation: Computation, target: Target) -> Iterator[Self]:
        others = [type(self)(*fields) for fields in _ranked(computation, target)]
        nearby = list(super().alternatives(computation, target))
        yield from (*others[:3], *nearby[:4], *others[3:], *nearby[4:])

    def contenders(self, computation: Computation, target: Target) -> Iterator[Self]:
        """The estimate knows register tiles well, and caches poorly."""
        tiles = (type(self)(*fields) for fields in within_doubt(_ranked(computation, target))[1:])
        return alternating(super().alternatives(computation, target), tiles)

    def fits(self, computation: Computation, target: Target) -> bool:
        return self.fits_product(Product(computation), target)

    def fits_product(self, product: Product, target: Target) -> bool:
        if product.dense and (self.width != target.panel_width or self.vectors < 2):
            return False
        chunk = self.chunk(product)
        elements = self.rows * self.tiles * (_stride(chunk) + self.width * self.panels)
        elements += 0 if product.in_panels else chunk * self.width
        small = elements * product.element_bytes + 512 <= target.local_memory
        return small and self.lanes in (1, 2, 4, 8, 16) and self.rows * self.vectors <= 32

    def chunk(self, product: Product) -> int:
        """How much of the sum is copied at a time: whole runs where they are short enough, in even shares."""
        depth, run = product.depth, product.run
        if not is_fixed(depth, run):
            return self.depth + -self.depth % 16
        if depth <= self.depth:
            return depth
        unit = run if run <= self.depth else 16
        units = -(-depth // unit)
        chunks = -(-units // max(self.depth // unit, 1))
        return -(-units // chunks) * unit

    def write(self, kernel: KernelWriter) -> KernelCode:
        return _BlockedKernel(self, kernel).write()


class _Left(NamedTuple):
    """How the tile at `top` gets its left operand: the code that prepares a block, the tile's first row, its start."""

    walk: Walk
    copy: str
    first: str
    start: str


class _BlockedKernel:
    """The writer of one `Blocked` kernel."""

    def __init__(self, schedule: Blocked, kernel: KernelWriter) -> None:
        self.schedule, self.kernel = schedule, kernel
        self.product = product = Product(kernel.computation)
        self.chunk = schedule.chunk(product)
        self.height, self.span = schedule.rows * schedule.tiles, schedule.width * schedule.panels
        self.row_blocks, self.column_blocks = blocks(product.rows, self.height), blocks(product.columns, self.span)
        self.chunks = blocks(product.depth, self.chunk)
        self.batch = variable("batch", product.batch)
        self.free = not is_fixed(product.rows)
        if self.free:
            across = product.batch * self.column_blocks
            self.row_blocks = even_blocks(product.rows, self.height, across, kernel.target.compute_units)
            self.row = variable("(first_row + row)", product.rows)
        else:
            self.row = variable("row_block", self.row_blocks) * self.height + variable("row", self.height)
        self.first_k = variable("chunk", self.chunks) * self.chunk
        self.panel = variable("column_block", self.column_blocks) * schedule.panels + variable("panel", schedule.panels)
        dot = product.dot(schedule.lanes, kernel.target)
        self.dot = dot if self.chunks == 1 or self.chunk % dot.taken == 0 else product.one_at_a_time
        self.together, self.left = self.dot.taken, self.dot.left_memory("left")
        self.right = Memory("right", product.scalar, "__local")

    def write(self) -> KernelCode:
        kernel, product, schedule, chunk = self.kernel, self.product, self.schedule, self.chunk
        tall, width = schedule.rows, schedule.width
        if product.in_panels:
            product.pack(kernel, width, together=self.together, run=max(product.depth, 1))
            weights = kernel.input(product.step.inputs[1])
            start = product.packed_offset(kernel, self.batch, self.panel, self.first_k, Index())
        else:
            kernel.share(product.scalar, "right", chunk * width)
            weights, start = self.right, Index()
        whole = self.chunks == 1
        room = CACHED_WEIGHT_BYTES if typical(product.rows) > SOME_ROWS else FEW_WEIGHT_BYTES
        streams = whole and product.in_panels and chunk * self.span * product.element_bytes <= room

        # Large weights come from main memory, so each tile fetches its share of the next panel while it multiplies.
        prefetched, ahead = 0, "0"
        if (
            kernel.target.clang
            and product.in_panels
            and not streams
            and product.rows != 1  # which reads its weights once and in order, as the processor foresees
            and math.prod(product.panels(width).shape) >= PREFETCHED_ELEMENTS
        ):
            prefetched = -(-width // schedule.tiles)
            ahead = f"{product.depth * width} + top / {tall} * depth * {prefetched}"
            if self.free:
                prefetched = max(prefetched, min(width, per_line(weights)))
                ahead = f"{product.depth * width} + turn * depth * pace, pace"
        walk, copy, first, operand = self._left_in_place() or self._left_copied()
        walk = walk._replace(unit=math.gcd(chunk, product.depth) if is_fixed(product.depth) else 1)
        heights, paced = self._heights(), self.free and prefetched > 0
        depth = chunk if is_fixed(product.depth) and divides(chunk, product.depth) else 0
        last = f"top + {'high' if self.free else tall}"
        last = last if self.free or divides(tall, product.rows) else f"({last} < rows ? {last} : rows)"

        def any_of(heights: Sequence[int], end: TileEnd) -> str:
            calls = []
            for high in heights:
                shape = schedule.tile._replace(rows=high)
                multiply = register_tile(
                    kernel,
                    product.scalar,
                    shape,
                    walk,
                    weights,
                    self.dot,
                    prefetched,
                    paced,
                    depth,
                    not whole,
                    end.held,
                )
                call = f"{multiply}({operand}, {weights.pointer(str(start))}, tile, depth, chunk == 0, {ahead});"
                calls.append(call if high == heights[-1] else f"if (high == {high}) {call}")
            place = "sums" if whole else f"sums + (panel * {self.height} + top) * {width}"
            return f"""
                {end.declaration(place, tall * width if whole else self.height * self.span)}
                {(chr(10) + "else ").join(calls)}
                if (chunk == {self.chunks - 1}) {{
                    {end.rows("row", first, "top", last, self._result)}
                }}"""

        usual, rare = (TileEnd(kernel, product, schedule.tile, may_hold) for may_hold in (whole, False))
        if usual.held and len(heights) > 1:
            tile = f"if (high == {tall}) {{{any_of(heights[:1], usual)}\n}} else {{{any_of(heights[1:], rare)}\n}}"
        else:
            tile = any_of(heights, usual)
        down = f"#pragma nounroll\nfor (int top = 0; top < rows; top += {tall}) {{"
        if self.free:
            # Several tiles that are a row short are faster than one that is very short.
            most = tall - 1 if tall - 1 in heights else tall
            short = f"rest < {most} ? {'rest' if len(heights) == tall else 1} : {most}"
            down = f"""
                #pragma nounroll
                for (int top = 0, turn = 0, high; top < rows; top += high, turn++) {{
                    const int rest = rows - top;
                    high = rest % {tall} ? ({short}) : {tall};"""
        across = f"""
            #pragma nounroll
            for (int panel = 0; panel * {width} < columns; panel++) {{
                const int filled = {share("columns", width, "panel", product.columns)};"""
        loops = (down, across) if streams else (across, "" if product.in_panels else self._copy_right(), down)
        body = f"""
            const int item = get_group_id(0), batch = item / {self.row_blocks * self.column_blocks};
            {self._numbering()}
            {self._rows()}
            {f"const int pace = min(({width * tall} + rows - 1) / rows, {prefetched});" * paced}
            const int columns = {share(product.columns, self.span, "column_block")};
            for (int chunk = 0; chunk < {self.chunks}; chunk++) {{
                const int depth = {share(product.depth, chunk, "chunk")};
                {copy}
                {chr(10).join(loops)}
                        {self._prefetch_left(streams)}
                        {self._prefetch_epilogue()}
                        {tile}
                    }}
                }}
            }}"""
        return kernel.finish(body, product.batch * self.row_blocks * self.column_blocks)

    def _prefetch_left(self, streams: bool) -> str:
        """Each tile's share of the rows that follow: the next tile's if they stream past, or else the next block's."""
        product, tall, number = self.product, self.schedule.rows, self.product.left_source()
        if number is None or not is_fixed(product.depth) or product.depth < SHALLOWEST_PREFETCHING:
            return ""
        source, panels = self.kernel.input(number), self.schedule.panels * self.chunks
        if not is_far(self.kernel, source, product.batch * product.rows * product.depth):
            return ""
        lines = min(blocks(tall * product.depth, panels * per_line(source)), LONGEST_BURST)
        in_place = streams and self._left_in_place()
        row = f"{self.batch * product.rows} + {self._first_row()} + top + {tall if in_place else 'rows'}"
        line = f"(chunk * {self.schedule.panels} + panel) * {lines} + line"
        ahead = prefetch(source, f"(long)({row}) * {product.depth} + ({line}) * {per_line(source)}", 2)
        return f"for (int line = 0; line < {lines}; line++) {ahead}"

    def _prefetch_epilogue(self) -> str:
        row = prefetch_epilogue(self.kernel, self._result, self.schedule.width)
        if not row or typical(self.product.depth) < SHALLOWEST_PREFETCHING:
            return ""
        return f"""
            for (int row = top; chunk == {self.chunks - 1} && row < top + {self.schedule.rows}; row++) {{
                {row}
            }}"""

    def _first_row(self) -> str:
        return "first_row" if self.free else str(self.row - variable("row", self.height))

    def _heights(self) -> list[int]:
        """Of the tiles, falling."""
        tall, rows = self.schedule.rows, self.product.rows
        if not self.free or divides(tall, rows):
            return [tall]
        if typical(rows) <= FEW_ROWS:
            return list(range(tall, 0, -1))
        return sorted({tall, max(tall - (typical(rows) <= MANY_ROWS), 1), 1}, reverse=True)

    def _rows(self) -> str:
        """Declares how many rows the work-item has."""
        tall, rows = self.schedule.rows, self.product.rows
        if not self.free:
            return f"const int rows = {share(rows, self.height, 'row_block')};"
        first, end = dealt(rows, tall, self.row_blocks, "row_block")
        return f"""
            const int first_row = {first}, end_row = {end};
            const int rows = (end_row < {rows} ? end_row : {rows}) - first_row;
            if (rows <= 0) return;"""

    def _numbering(self) -> str:
        """Neighbouring work-items go to one thread. It keeps to its rows from layer to layer, since activations are
        slow to pass between cores, unless the weights are the more to read."""
        _, rows, columns, depth = self.product.typical_sizes()
        by_rows = rows * (depth + columns) > depth * columns
        axes = [("row_block", self.row_blocks), ("column_block", self.column_blocks)]
        (inner, count), (outer, times) = reversed(axes) if by_rows else axes
        return f"const int {inner} = item % {count}, {outer} = item / {count} % {times};"

    def _left_in_place(self) -> _Left | None:
        """None if it needs a copy. Rows that are a high power of two apart would fight over the same cache sets."""
        product, number, tall = self.product, self.product.left_in_memory(), self.schedule.rows
        if number is None or not is_fixed(product.depth) or (not self.free and product.rows < tall):
            return None
        source = self.kernel.input(number)
        aliases = tall * math.gcd(product.depth * BYTES[source.stored], CACHE_WAY) > ROWS_IN_A_SET * CACHE_WAY
        if source.stored != self.left.stored or aliases or product.depth % self.together:
            return None
        # The last tile overlaps the one before it, so as not to read past the end.
        exact = self.free or divides(tall, product.rows)
        first = "top" if exact else f"(top + {tall} > rows ? rows - {tall} : top)"
        row = f"{self.batch * product.rows} + {self._first_row()} + {first}"
        return _Left(
            Walk(source, product.depth), "", first, source.pointer(f"({row}) * {product.depth} + {self.first_k}")
        )

    def _left_copied(self) -> _Left:
        tall, stride = self.schedule.rows, _stride(self.chunk)
        self.kernel.share(self.left.stored, "left", self.height * stride)
        copy = f"""
            #pragma nounroll
            for (int row = 0; row < {"rows" if self.free else f"(rows + {tall - 1}) / {tall} * {tall}"}; row++) {{
                {self._copy_left()}
                {f"for (int k = depth; k % {self.together}; k++) left[row * {stride} + k] = 0;" * (self.together > 1)}
            }}"""
        return _Left(Walk(self.left, stride), copy, "top", f"left + top * {stride}")

    def _copy_left(self) -> str:
        """The copy is where windows, padding, half precision and fused operators are dealt with, once a block."""
        product, outer, lanes, run = self.product, self.kernel.scope(), self.schedule.lanes, self.product.run
        line = variable("row", self.height)
        row = outer.clamped(self.row, product.rows)

        def copy(scope: Scope, k: Index, inside: bool = False) -> None:
            read = product.left_inside if inside else product.left
            scope.store(self.left, line * _stride(self.chunk) + k, read(scope, self.batch, row, self.first_k + k))

        def by_runs(length: int, inside: bool) -> str:
            first = variable("run", self.chunk // length) * length
            loops = sweep(outer, length, lanes, lambda scope, at: copy(scope, first + at, inside))
            pragma = "unroll" if inside and self.chunk <= 256 else "nounroll"
            return f"#pragma {pragma}\nfor (int run = 0; run < depth / {length}; run++) {{\n{loops}\n}}"

        if not is_fixed(run) or self.chunk % run:
            lanes = lanes if run == product.depth else widest(run, lanes)
            return f"{outer}\n{sweep(outer, product.depth, lanes, copy, ('depth', self.chunk))}"
        if run >= 8 or self.chunks != 1 or not product.has_long_runs:
            return f"{outer}\n{by_runs(run, False)}"
        return f"""
            {outer}
            if ({product.is_inside(row)}) {{
                {by_runs(product.long_run, True)}
            }} else {{
                {by_runs(run, False)}
            }}"""

    def _copy_right(self) -> str:
        """Packed weights go a word at a time, so that its codes share their loads and shift by constants."""
        width, product = self.schedule.width, self.product
        step = math.gcd(product.per_word, self.chunk, product.depth) if product.per_word > 1 else 1
        first = variable("word", self.chunk // step) * step

        def copy(scope: Scope, at: Index) -> None:
            for k in (first + slot for slot in range(step)):
                value = product.right(scope, self.batch, self.first_k + k, self.panel * width + at)
                scope.store(self.right, k * width + at, value)

        return f"""
            for (int k = 0; filled < {width} && k < depth; k++) {{
                for (int at = filled; at < {width}; at++) right[k * {width} + at] = 0;
            }}
            for (int word = 0; word < depth / {step}; word++) {{
                {sweep(self.kernel.scope(), product.columns, self.schedule.lanes, copy, ("filled", width))}
            }}"""

    def _result(self, at: Index) -> Position:
        """Of a column of the present panel, in the present row."""
        return self.product.result(self.batch, self.row, self.panel * self.schedule.width + at)


def _stride(chunk: int) -> int:
    """Rows a power of two apart would fight over the same cache sets."""
    aligned = chunk + -chunk % 16
    return aligned + 16 * (aligned % 256 == 0)


@functools.lru_cache(maxsize=256)
def _ranked(computation: Computation, target: Target) -> dict[tuple[int, ...], float]:
    """The fields of the best blocking for each of the best register tiles, with a rough count of cycles, rising."""
    product = Product(computation)
    batch, rows, columns, depth = product.typical_sizes()
    free = not is_fixed(product.rows)

    def arithmetic(tile: Tile) -> float:
        return (
            (rows / tile.rows if free else -(-rows // tile.rows)) * -(-columns // tile.width) * tile.step_cycles(target)
        )

    def cycles(each: Blocked) -> float:
        height, span = each.tiles * each.rows, each.panels * each.width
        items = batch * -(-rows // height) * -(-columns // span)
        item = each.tiles * each.panels * depth * each.tile.step_cycles(target) + 300
        item += (height * depth * 4 + depth * span * (3 if product.in_panels else 8) + height * span * 3) / target.lanes
        cached = 4 * each.depth * (height + each.width) + 4 * height * span * (each.depth < depth)
        item *= 1 + 0.1 * max(math.log2(cached / 131072), 0) + 0.02 * (cached > 32768)
        return item * (-(-items // target.compute_units) + 0.1 * (target.compute_units > 1))

    best = []
    tiles = tiles_for(rows, target, product.dot(target.lanes, target))
    tiles = [each for each in tiles if not product.dense or each.width == target.panel_width]
    for tile in sorted(tiles, key=arithmetic)[:6]:
        shares = [
            (down, across)
            for down in even_shares(-(-rows // tile.rows))
            for across in even_shares(-(-columns // tile.width))
        ]
        for limit in (1536, 256, 32):
            blockings = sorted((Blocked(*tile, *each, min(depth, limit)) for each in shares), key=cycles)
            if fitting := next((each for each in blockings if each.fits_product(product, target)), None):
                best.append(fitting)
                break

    def with_room(each: Blocked) -> Blocked:
        """A few rows more than is typical should not mean reading the weights twice."""
        taller = replace(each, tiles=2 * each.tiles)
        return (
            taller
            if free and rows <= each.tiles * each.rows < SOME_ROWS and taller.fits_product(product, target)
            else each
        )

    return {tuple(vars(with_room(each)).values()): cycles(each) for each in sorted(best, key=cycles)}
