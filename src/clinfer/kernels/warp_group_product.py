"""The multiplying half of a contraction by `wgmma`."""

import itertools
import math
from typing import NamedTuple

from clinfer.kernels.early_loads import EarlyLoads
from clinfer.kernels.fed_product import FedProduct
from clinfer.kernels.hopper import BLOCK, PART, Wgmma, descriptor, pinned
from clinfer.kernels.index import LANE, ZERO, Index, Position, variable
from clinfer.kernels.loops import unrolled
from clinfer.kernels.row_sums import RowSums
from clinfer.kernels.sizes import widest
from clinfer.kernels.values import Value, vector_type
from clinfer.kernels.writer import KernelCode

SIDE = 8
"""Of a block of pixels."""
FREE_REGISTERS = 88
"""That a multiplier has for its sums and its early loads."""


class Blocks(NamedTuple):
    """A warp group sums `rows` blocks by `width` columns, and there are `down` × `across` of them."""

    rows: int
    width: int
    down: int
    across: int


class WarpGroupProduct(FedProduct):
    """The writer of a `WarpGroup` kernel."""

    def write_blocks(self, blocks: Blocks) -> KernelCode:
        self.blocks = blocks
        row = f"(below * {blocks.rows} + i) * {BLOCK} + warp * 16"
        self.row_sums = RowSums(self.kernel.computation, self.left, blocks.rows, row)
        self.lanes = widest(self.product.columns, math.gcd(blocks.width // 4, 8))
        run, taps = (self.product.run, self.right.slabs) if self.patch else (self.product.depth, 1)
        return self.write(together=self.slab, run=run, taps=taps, lanes=max(self.lanes, 2))

    def multiplying(self) -> str:
        blocks, ring, scalar, right = self.blocks, self.ring, self.product.scalar, self.right
        multiply, count, depth = Wgmma(blocks.width, self.left.stored), blocks.width // 2, right.row_bytes
        self.kernel.functions.append(multiply.source)
        pitch = self.patch.pixels[1] if self.patch else SIDE

        def row_of(number: Index) -> Index:
            y, x = self._block(number)
            return y * pitch + x if self.patch else y

        # Only the first of the descriptors' terms is a variable, or each descriptor would take a register.
        own_row, row = row_of(variable("below", blocks.down) * blocks.rows), f"{row_of(variable('i', blocks.rows))}"
        if self.patch:
            wide, (down, across) = self.product.window[1], self.product.step.attr("dilations")
            row += f" + slab / {wide} * {down * pitch} + slab % {wide} * {across}"
        else:
            row += f" + slab * {self.left.rows}"
        a = descriptor("left", f"({row}) * {depth} + part * {PART}", depth, pitch * depth)
        b = descriptor("right", f"slab * {right.slab_bytes} + part * {PART}", depth)
        held = self.row_sums.registers
        loads, stores = self._tails().write(FREE_REGISTERS - blocks.rows * count - held, later=held * 3 // 4)
        pins = f"{unrolled('i', blocks.rows)} {{\n{pinned('sums[i]', count, scalar)}\n}}"
        return f"""
            const uint below = (uint)own / {blocks.across}, beside = (uint)own % {blocks.across};
            const int warp = warp_number % 4, line = item % 32 / 4, quad = item % 4;
            {chr(10).join(self.places)}
            {loads}
            {scalar} sums[{blocks.rows}][{count}] = {{0}};
            {pins}
            {self.row_sums.opening()}
            uint last = 0;
            #pragma unroll 1
            for (int step = 0; step < {self.steps}; step++) {{
                const uint stage = (address + {ring.offset()}) / 16 & 0x3fff;
                uint left = stage + {own_row * (depth // 16)};
                uint right = stage + {right.start // 16} + beside * {blocks.width * depth // 16};
                __asm__ volatile("" : "+r"(left), "+r"(right));
                {ring.await_full()}
                proxy_fence();
                wgmma_fence();
                {unrolled("slab", right.slabs)} {{
                    {unrolled("part", depth // PART)} {{
                        {unrolled("i", blocks.rows)} {multiply.name}(sums[i], {a}, {b}, 1);
                    }}
                }}
                wgmma_commit();
                wgmma_wait_for_older();
                if (step) {ring.emptied("last")}
                {self.row_sums.adding(f"rings + {ring.offset()}")}
                last = ring_slot;
                {ring.advance()}
            }}
            {self.row_sums.closing()}
            wgmma_wait();
            {pins}
            {ring.emptied("last")}
            {stores}"""

    def _block(self, number: Index) -> tuple[Index, Index]:
        """Where in the tile a block starts: its row, or its pixel's line and place in that."""
        if not self.patch:
            return number * BLOCK, ZERO
        y, x = number.divide(self.patch.results[1] // SIDE)
        return y * SIDE, x * SIDE

    def _row(self, i: int, lower: int) -> tuple[list[str], Position]:
        """The conditions that one of a thread's rows exists, and its position."""
        y, x = self._block(variable("below", self.blocks.down) * self.blocks.rows + i)
        warp, line = variable("warp", 4), variable("line", 8)
        if not self.patch:
            in_rows, y = self.nearest(
                self.corner[0] * self.left.rows + y + warp * 16 + line + 8 * lower, self.product.rows
            )
            return in_rows, self.product.result(self.batch, y, ZERO)[:-1]
        (image, top, left), (tall, wide), shape = self.corner, self.patch.results, self.product.step.shape
        in_height, y = self.nearest(top * tall + y + warp * 2 + lower, shape[1])
        in_width, x = self.nearest(left * wide + x + line, shape[2])
        return in_height + in_width, (image, y, x)

    def _tails(self) -> EarlyLoads:
        """The fused tail of each of a thread's vectors."""
        blocks, product, lanes = self.blocks, self.product, self.lanes
        self.known |= {"below", "beside", "warp", "line", "quad"}
        rows = {pair: self._row(*pair) for pair in itertools.product(range(blocks.rows), (0, 1))}
        tails, run = EarlyLoads(self.kernel, self.known), max(lanes, 2)
        first = self.panel * self.right.rows + variable("beside", blocks.across) * blocks.width
        first += variable("quad", 4) * run
        for start in (at for at in range(blocks.width) if at % (4 * run) < run and at % lanes == 0):
            in_columns, vector = self.nearest((first + start) // lanes, product.columns // lanes)
            column = product.result(self.batch, ZERO, vector * lanes + variable(LANE, lanes))[-1]
            for (i, lower), (in_rows, place) in rows.items():
                # The packed columns are in such an order that a thread's pairs of sums are neighbours.
                at = [start // (4 * run) * 2 * run + n // 2 * 4 + 2 * lower + n % 2 for n in range(run)]
                sums = ", ".join(f"sums[{i}][{each}]" for each in at[start % run :][:lanes])
                total = Value(f"({vector_type(product.scalar, lanes)})({sums})", product.scalar, lanes)
                tails.add(in_rows + in_columns, (*place, column), total, self.row_sums.values(i, lower))
        return tails
