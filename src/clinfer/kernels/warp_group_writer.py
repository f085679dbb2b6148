"""Writes the kernel of a `WarpGroup` schedule."""

import itertools
import math
from typing import NamedTuple

from clinfer.kernels.computation import Computation
from clinfer.kernels.early_loads import EarlyLoads
from clinfer.kernels.hopper import BLOCK, PART, WARP_GROUP, Wgmma, descriptor, pinned
from clinfer.kernels.index import LANE, ZERO, Index, Position, unflatten, variable
from clinfer.kernels.loops import unrolled
from clinfer.kernels.product import Product
from clinfer.kernels.rings import MULTIPLIER_REGISTERS, Pipeline, Ring, Tile, feed
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import Size, blocks, widest
from clinfer.kernels.values import BYTES, STORED_AS, Value, vector_type
from clinfer.kernels.writer import KernelCode, KernelWriter

SIDE = 8
"""Of a block of pixels."""
OTHER_REGISTERS = 40
"""That a multiplier needs beside its sums and its early loads."""


def left_type(computation: Computation) -> str | None:
    """Of the left tile's elements. None for integers that no byte holds."""
    step = computation.main
    if step.dtype != "int32":
        return "half"
    low, high = computation.bounds(step.inputs[0])
    fill = dict(step.attrs).get("fill", 0)
    ranges = {"int8": (-128, 127), "uint8": (0, 255)}
    return next((STORED_AS[x] for x, (a, b) in ranges.items() if a <= min(low, fill) and max(high, fill) <= b), None)


class Window(NamedTuple):
    """A convolution's window over a picture."""

    size: tuple[int, ...]
    dilations: tuple[int, ...]


class WarpGroupTiling(NamedTuple):
    """A schedule's fields, and the tiles that follow from them. There is a `window` if the left tile is a patch."""

    rows: int
    width: int
    down: int
    across: int
    feeders: int
    depth: int
    slabs: int
    stages: int
    window: Window | None
    is_light: bool

    @property
    def height(self) -> int:
        return BLOCK * self.rows * self.down

    @property
    def pixels(self) -> tuple[int, int]:
        """The height and width of the results of a patch."""
        wide = 2 if self.rows * self.down == 4 else 1
        return SIDE * self.rows * self.down // wide, SIDE * wide

    @property
    def patch(self) -> list[int]:
        assert self.window
        return [n + (size - 1) * gap for n, size, gap in zip(self.pixels, *self.window, strict=True)]

    @property
    def left(self) -> Tile:
        return Tile(0, self.slabs, math.prod(self.patch) if self.window else self.height, self.depth)

    @property
    def right(self) -> Tile:
        slabs = math.prod(self.window.size) if self.window else self.slabs
        return Tile(self.left.end, slabs, self.width * self.across, self.depth)


def write_product(kernel: KernelWriter, tiling: WarpGroupTiling) -> KernelCode:
    return _Writer(kernel, tiling).write()


class _Writer:
    """The writer of one kernel. A tile is a `panel` of columns by a `row_group`, of one `batch`."""

    def __init__(self, kernel: KernelWriter, tiling: WarpGroupTiling) -> None:
        self.kernel, self.tiling = kernel, tiling
        self.product = product = Product(kernel.computation)
        self.stored = left_type(kernel.computation) or ""
        self.slab = tiling.depth // BYTES[self.stored]
        self.panels = blocks(product.columns, tiling.right.rows)
        if tiling.window:
            images, *sides = product.step.shape[:-1]
            self.grid = (images, *map(blocks, sides, tiling.pixels))
            self.steps = blocks(product.run, self.slab)
        else:
            self.grid = (blocks(product.rows, tiling.height),)
            self.steps = blocks(product.depth, self.slab * tiling.slabs)
        self.row_groups = math.prod(self.grid)
        self.batch, self.panel = variable("batch", product.batch), variable("panel", self.panels)
        self.corner = unflatten(variable("row_group", self.row_groups), self.grid)
        self.lanes = widest(product.columns, math.gcd(tiling.width // 4, 8))
        self.ring = Ring("ring", tiling.stages, tiling.right.end, WARP_GROUP * tiling.feeders + 1)
        tiles, multipliers = product.batch * self.row_groups * self.panels, tiling.down * tiling.across
        self.pipeline = Pipeline([self.ring], tiling.feeders, multipliers, tiles, not tiling.is_light)

    def write(self) -> KernelCode:
        tiling, product = self.tiling, self.product
        run, taps = (product.run, tiling.right.slabs) if tiling.window else (product.depth, 1)
        layout = {"depth_multiple": self.slab * tiling.right.slabs, "together": self.slab, "run": run, "taps": taps}
        product.pack(self.kernel, tiling.right.rows, lanes=max(self.lanes, 2), **layout)
        ahead = f"""
            if (slot < {self._ahead} && group < {self.pipeline.tiles}) {{
                const int step = slot;
                {self._place("group")}
                {self._copy_weights("step")}
            }}"""
        return self.pipeline.write(self.kernel, ahead, self._feeding(), self._multiplying())

    @property
    def _ahead(self) -> int:
        """The steps whose weights are asked for before the left operand exists."""
        return min(self.steps, self.tiling.stages)

    def _place(self, tile: str) -> str:
        return f"""
            const int panel = {tile} % {self.panels}, batch = {tile} / {self.panels * self.row_groups};
            const int row_group = {tile} / {self.panels}{f" % {self.row_groups}" * (self.product.batch != 1)};"""

    def _copy_weights(self, slot: str = "") -> str:
        right, product = self.tiling.right, self.product
        k = variable("step", self.steps) * (self.slab * right.slabs)
        start = product.packed_offset(self.kernel, self.batch, self.panel, k, ZERO)
        source = self.kernel.input(product.step.inputs[1]).pointer(str(start))
        target = f"address + {self.ring.offset(slot)} + {right.start}"
        return f"bulk_copy({target}, {source}, {right.slabs * right.slab_bytes}, {self.ring.full(slot)});"

    def _feeding(self) -> str:
        tiling, product, ring = self.tiling, self.product, self.ring
        lanes, fill = widest(product.run, 16 // BYTES[self.stored]), product.padding
        copies, only_copies = feed(
            self.kernel,
            tiling.left._replace(stored=self.stored),
            WARP_GROUP * tiling.feeders,
            product.step.inputs[0],
            lanes,
            self._read_patch if tiling.window else self._read_rows,
            None if fill == product.zero else fill,
        )
        weights = f"if (item == 0 && taken >= {self._ahead}) {self._copy_weights()}"
        same_panel = product.batch == 1 and self.pipeline.groups(self.kernel) % self.panels == 0
        if same_panel and tiling.stages % self.steps == 0:
            weights = f"""
                // Each stage still has its weights from the last round.
                if (item == 0 && taken >= {tiling.stages}) mbarrier_arrive({ring.full()});
                else {weights}"""
        return f"""
            {self._place("tile")}
            #pragma unroll 1
            for (int step = 0; step < {self.steps}; step++, taken++) {{
                __local uchar* const stage = rings + {ring.offset()};
                if (taken >= {tiling.stages}) {ring.await_empty()}
                {copies}
                {ring.filled(only_copies)}
                {weights}
                {ring.advance()}
            }}"""

    def _read_rows(self, scope: Scope, row: Index, along: Index) -> Value:
        product, tiling = self.product, self.tiling
        in_rows, row = scope.checked(self.corner[0] * tiling.height + row, product.rows)
        in_depth, k = scope.checked(variable("step", self.steps) * (self.slab * tiling.slabs) + along, product.depth)
        return scope.either([*in_rows, *in_depth], product.left(scope, self.batch, row, k), product.zero)

    def _read_patch(self, scope: Scope, pixel: Index, along: Index) -> Value:
        product, step, (image, *corner) = self.product, self.product.step, self.corner
        conditions, channel = scope.checked(variable("step", self.steps) * self.slab + along, product.run)
        position, extents = [], self.kernel.computation.operands[0].shape[1:-1]
        axes = corner, self.tiling.pixels, pixel.divide(self.tiling.patch[1]), step.attr("pads"), extents
        for tile, side, offset, (before, _), extent in zip(*axes, strict=True):
            tests, safe = scope.checked(tile * side + offset - before, extent)
            conditions += tests
            position.append(safe)
        value = scope.read(step.inputs[0], (image, *position, self.batch * product.run + channel))
        return scope.either(conditions, value, product.padding)

    def _multiplying(self) -> str:
        tiling, ring, scalar = self.tiling, self.ring, self.product.scalar
        left, right, count = tiling.left, tiling.right, tiling.width // 2
        multiply = Wgmma(tiling.width, self.stored)
        self.kernel.functions.append(multiply.source)
        y, x = self._block(variable("i", tiling.rows))
        if tiling.window:
            (_, wide), (down, across), pitch = *tiling.window, tiling.patch[1]
            row = f"({y} + slab / {wide} * {down}) * {pitch} + {x} + slab % {wide} * {across}"
        else:
            row, pitch = f"slab * {left.rows} + {y}", SIDE
        column = f"slab * {right.rows} + beside * {tiling.width}"
        a = descriptor("stage", f"({row}) * {tiling.depth} + part * {PART}", tiling.depth, pitch * tiling.depth)
        b = descriptor("stage", f"{right.start} + ({column}) * {tiling.depth} + part * {PART}", tiling.depth)
        places, tails = self._tails()
        registers = 128 if tiling.is_light else MULTIPLIER_REGISTERS
        loads, stores = tails.write(registers - OTHER_REGISTERS - tiling.rows * count)
        pins = f"{unrolled('i', tiling.rows)} {{\n{pinned('sums[i]', count, scalar)}\n}}"
        return f"""
            {self._place("tile")}
            const uint below = (uint)own / {tiling.across}, beside = (uint)own % {tiling.across};
            const int warp = item / 32 % 4, line = item % 32 / 4, quad = item % 4;
            {places}
            {loads}
            {scalar} sums[{tiling.rows}][{count}] = {{0}};
            {pins}
            int last = 0;
            #pragma unroll 1
            for (int step = 0; step < {self.steps}; step++) {{
                const uint stage = (address + {ring.offset()}) / 16 & 0x3fff;
                {ring.await_full()}
                wgmma_fence();
                {unrolled("slab", right.slabs)} {{
                    {unrolled("part", tiling.depth // PART)} {{
                        {unrolled("i", tiling.rows)} {multiply.name}(sums[i], {a}, {b}, 1);
                    }}
                }}
                wgmma_commit();
                wgmma_wait_for_older();
                if (step) {ring.emptied("last")}
                last = ring_slot;
                {ring.advance()}
            }}
            wgmma_wait();
            {pins}
            {ring.emptied("last")}
            {stores}"""

    def _block(self, i: Index) -> tuple[Index, Index]:
        """Where in the tile one of a warp group's blocks starts: its row, or its pixel's line and place in that."""
        tiling, below = self.tiling, variable("below", self.tiling.down)
        if not tiling.window:
            return (below * tiling.rows + i) * BLOCK, ZERO
        y, x = (below * tiling.rows + i).divide(tiling.pixels[1] // SIDE)
        return y * SIDE, x * SIDE

    def _tails(self) -> tuple[str, EarlyLoads]:
        """The statements that say where a thread's results lie, and the fused tail of each vector of them."""
        tiling, product, lanes = self.tiling, self.product, self.lanes
        known = {"batch", "panel", "row_group", "below", "beside", "warp", "line", "quad"}
        warp, line, lines = variable("warp", 4), variable("line", 8), []

        def held(index: Index, extent: Size, unit: int = 1) -> tuple[list[str], Index]:
            """The condition that it is inside the extent, and the nearest index that is."""
            if index.below(extent):
                return [], index * unit
            known.add(name := self.kernel.fresh_name("at"))
            lines.append(f"const int {name} = min((int)({index}), {extent - 1});")
            return [f"{index} < {extent}"], variable(name, extent) * unit

        rows: dict[tuple[int, int], tuple[list[str], Position]] = {}
        for i, lower in itertools.product(range(tiling.rows), (0, 1)):
            y, x = self._block(Index(i))
            if tiling.window:
                (image, top, left), (tall, wide) = self.corner, tiling.pixels
                in_height, y = held(top * tall + y + warp * 2 + lower, product.step.shape[1])
                in_width, x = held(left * wide + x + line, product.step.shape[2])
                rows[i, lower] = in_height + in_width, (image, y, x)
            else:
                in_rows, y = held(self.corner[0] * tiling.height + y + warp * 16 + line + 8 * lower, product.rows)
                rows[i, lower] = in_rows, product.result(self.batch, y, ZERO)[:-1]

        tails, run = EarlyLoads(self.kernel, known), max(lanes, 2)
        first = self.panel * tiling.right.rows + variable("beside", tiling.across) * tiling.width
        for start in (at for at in range(tiling.width) if at % (4 * run) < run and at % lanes == 0):
            in_columns, column = held(
                (first + variable("quad", 4) * run + start) // lanes, product.columns // lanes, lanes
            )
            column = product.result(self.batch, ZERO, column + variable(LANE, lanes))[-1]
            for (i, lower), (in_rows, place) in rows.items():
                # The packed columns are in such an order that a thread's pairs of sums are neighbours.
                at = [start // (4 * run) * 2 * run + n // 2 * 4 + 2 * lower + n % 2 for n in range(run)]
                sums = ", ".join(f"sums[{i}][{each}]" for each in at[start % run :][:lanes])
                total = Value(f"({vector_type(product.scalar, lanes)})({sums})", product.scalar, lanes)
                tails.add(" && ".join(in_rows + in_columns) or "1", (*place, column), total)
        return "\n".join(lines), tails
