"""The feeding half of a contraction on Hopper: weights by bulk copies, and any view of the left operand."""

import abc
import math
from typing import NamedTuple

from clinfer.kernels.hopper import WARP_GROUP
from clinfer.kernels.index import ZERO, Index, unflatten, variable
from clinfer.kernels.product import Product
from clinfer.kernels.rings import Pipeline, Ring, Tile, feed
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import Size, blocks, widest
from clinfer.kernels.values import BYTES, Value
from clinfer.kernels.writer import KernelCode, KernelWriter


class Patch(NamedTuple):
    """The height and width of a tile of a convolution's results, and of the pixels under their windows."""

    results: tuple[int, ...]
    pixels: tuple[int, ...]


class FedProduct(abc.ABC):
    """The writer of one kernel. A tile is a `panel` of columns by a `row_group`, of one `batch`.

    A stage holds a `left` and a `right` tile. With a `patch`, the left one has a row for each pixel under the windows,
    and the right one a slab for each tap.
    """

    def __init__(
        self, kernel: KernelWriter, left: Tile, right: Tile, stages: int, jobs: tuple[int, int], patch: Patch | None
    ) -> None:
        """`jobs` counts the warp groups that feed, and those that multiply."""
        self.kernel, self.left, self.right, self.patch = kernel, left, right, patch
        self.product = product = Product(kernel.computation)
        self.slab = left.row_bytes // BYTES[left.stored]
        self.panels = blocks(product.columns, right.rows)
        if patch:
            images, *sides = product.step.shape[:-1]
            self.grid = (images, *map(blocks, sides, patch.results))
            self.steps = blocks(product.run, self.slab)
        else:
            self.grid = (blocks(product.rows, left.rows),)
            self.steps = blocks(product.depth, self.slab * left.slabs)
        self.row_groups = math.prod(self.grid)
        self.batch, self.panel = variable("batch", product.batch), variable("panel", self.panels)
        self.corner = unflatten(variable("row_group", self.row_groups), self.grid)
        self.ring = Ring("ring", stages, right.end, WARP_GROUP * jobs[0] + 1)
        self.pipeline = Pipeline([self.ring], *jobs, product.batch * self.row_groups * self.panels)
        self.known = {"batch", "panel", "row_group"}
        """The variables that a multiplier has before it starts on a tile's sums."""
        self.places: list[str] = []
        """The statements that give it more of them."""

    @abc.abstractmethod
    def multiplying(self) -> str:
        """What a multiplier does for each tile."""

    def write(self, **layout: int) -> KernelCode:
        self.product.pack(self.kernel, self.right.rows, depth_multiple=self.slab * self.right.slabs, **layout)
        ahead = f"""
            if (slot < {self._ahead} && group < {self.pipeline.tiles}) {{
                const int step = slot;
                {self._place("group")}
                {self._copy_weights("step")}
            }}"""
        return self.pipeline.write(self.kernel, ahead, self._feeding(), self._place("tile") + self.multiplying())

    def nearest(self, index: Index, extent: Size) -> tuple[list[str], Index]:
        """The condition that an index is inside the extent, and the nearest one that is."""
        if index.below(extent):
            return [], index
        self.known.add(name := self.kernel.fresh_name("at"))
        self.places.append(f"const int {name} = min((int)({index}), {extent - 1});")
        return [f"{index} < {extent}"], variable(name, extent)

    @property
    def _ahead(self) -> int:
        """The steps whose weights are asked for before the left operand exists."""
        return min(self.steps, self.ring.stages)

    def _place(self, tile: str) -> str:
        return f"""
            const int panel = {tile} % {self.panels}, batch = {tile} / {self.panels * self.row_groups};
            const int row_group = {tile} / {self.panels}{f" % {self.row_groups}" * (self.product.batch != 1)};"""

    def _copy_weights(self, slot: str = "") -> str:
        right, product = self.right, self.product
        k = variable("step", self.steps) * (self.slab * right.slabs)
        start = product.packed_offset(self.kernel, self.batch, self.panel, k, ZERO)
        source = self.kernel.input(product.step.inputs[1]).pointer(str(start))
        target = f"address + {self.ring.offset(slot)} + {right.start}"
        return f"bulk_copy({target}, {source}, {right.slabs * right.slab_bytes}, {self.ring.full(slot)});"

    def _feeding(self) -> str:
        product, ring = self.product, self.ring
        copies, only_copies = feed(
            self.kernel,
            self.left,
            WARP_GROUP * self.pipeline.feeders,
            product.step.inputs[0],
            widest(product.run, 16 // BYTES[self.left.stored]),
            self._read_patch if self.patch else self._read_rows,
            None if product.padding == product.zero else product.padding,
        )
        weights = f"if (item == 0 && taken >= {self._ahead}) {self._copy_weights()}"
        same_panel = product.batch == 1 and self.pipeline.groups(self.kernel) % self.panels == 0
        if same_panel and ring.stages % self.steps == 0:
            weights = f"""
                // Each stage still has its weights from the last round.
                if (item == 0 && taken >= {ring.stages}) mbarrier_arrive({ring.full()});
                else {weights}"""
        return f"""
            {self._place("tile")}
            #pragma unroll 1
            for (int step = 0; step < {self.steps}; step++, taken++) {{
                __local uchar* const stage = rings + {ring.offset()};
                if (taken >= {ring.stages}) {ring.await_empty()}
                {weights}
                {copies}
                {ring.filled(only_copies)}
                {ring.advance()}
            }}"""

    def _read_rows(self, scope: Scope, row: Index, along: Index) -> Value:
        product, left = self.product, self.left
        in_rows, row = scope.checked(self.corner[0] * left.rows + row, product.rows)
        in_depth, k = scope.checked(variable("step", self.steps) * (self.slab * left.slabs) + along, product.depth)
        return scope.either([*in_rows, *in_depth], product.left(scope, self.batch, row, k), product.zero)

    def _read_patch(self, scope: Scope, pixel: Index, along: Index) -> Value:
        assert self.patch
        product, step, (image, *corner) = self.product, self.product.step, self.corner
        conditions, channel = scope.checked(variable("step", self.steps) * self.slab + along, product.run)
        position, extents = [], self.kernel.computation.operands[0].shape[1:-1]
        axes = corner, self.patch.results, pixel.divide(self.patch.pixels[1]), step.attr("pads"), extents
        for tile, side, offset, (before, _), extent in zip(*axes, strict=True):
            tests, safe = scope.checked(tile * side + offset - before, extent)
            conditions += tests
            position.append(safe)
        value = scope.read(step.inputs[0], (image, *position, self.batch * product.run + channel))
        return scope.either(conditions, value, product.padding)
