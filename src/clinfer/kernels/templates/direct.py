"""A contraction on a mobile GPU, whose local memory is no faster than its global memory: registers and caches only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.index import ZERO, Index, variable, vector
from clinfer.kernels.loops import unrolled
from clinfer.kernels.product import Product
from clinfer.kernels.schedule import Schedule, power_of_two_within, powers_of_two
from clinfer.kernels.sizes import blocks, widest
from clinfer.kernels.values import Value, literal, vector_type
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

IMAGE_WIDTH = 1024
LEAST_PRODUCT = 2.0**-18
"""Sums smaller than this for each of their products may have lost over a hundredth to underflow in half precision."""


@dataclass(frozen=True)
class Direct(Schedule):
    """The schedule of a contraction on a mobile GPU.

    A work-item takes `rows` × `vectors` of four columns. A work-group is `down` × `across` work-items.

    With `image`, weights come through the texture cache. With `half`, each four products are made and added in half
    precision before they join the single-precision sum. A work-item whose sums show that half's range was too small
    makes them again in single precision.
    """

    name = "direct"
    switches = ("image", "half")
    rows: int
    vectors: int
    down: int
    across: int
    image: int
    half: int

    @property
    def items(self) -> int:
        return self.down * self.across

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        batch, rows, columns, _ = Product(computation).typical_sizes()
        plenty = batch * rows * columns // (1024 * target.compute_units)
        height, vectors = (4, 2) if plenty >= 32 else (4, 1) if plenty >= 8 else (2, 1) if plenty >= 2 else (1, 1)
        height, vectors = min(height, max(target.max_tile // vectors, 1)), min(vectors, target.max_tile)
        items = min(64, target.max_group_size)
        down = power_of_two_within(rows // height, 1, max(items // 4, 1))
        schedule = cls(min(height, rows), vectors if columns > 4 else 1, down, items // down, 0, 0)
        if replace(schedule, image=1).fits(computation, target):
            schedule = replace(schedule, image=1)
        return replace(schedule, half=1) if replace(schedule, half=1).fits(computation, target) else schedule

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        tile = {"image": (0, 1), "rows": (1, 2, 4, 8), "vectors": (1, 2, 4)}
        return {**tile, "down": powers_of_two(1, 128), "across": powers_of_two(1, 64), "half": (0, 1)}

    def fits(self, computation: Computation, target: Target) -> bool:
        product = Product(computation)
        if self.image and not (product.scalar == "float" and product.weights_stored_as in target.image_types):
            return False
        if (
            self.image
            and max(product.panels(4 * self.vectors, image_width=IMAGE_WIDTH).image_height, IMAGE_WIDTH)
            > target.image_side
        ):
            return False
        if self.half and not (target.half_arithmetic and all(map(computation.is_half, computation.main.inputs))):
            return False
        return self.rows * self.vectors <= target.max_tile and self.items <= target.max_group_size

    def write(self, kernel: KernelWriter) -> KernelCode:
        product = Product(kernel.computation)
        lanes = 4 if product.packable else widest(product.columns, 4)
        width = lanes * self.vectors
        tiles, panels = blocks(product.rows, self.rows), blocks(product.columns, width)
        batch, panel = variable("batch", product.batch), variable("panel", panels)
        row = variable("tile", tiles) * self.rows + variable("i", self.rows)
        each_row, each_vector = unrolled("i", self.rows), unrolled("j", self.vectors)
        if product.packable:
            product.pack(kernel, width, image_width=IMAGE_WIDTH * self.image)

        def sums(operand: str, deep: int) -> str:
            """The loop that adds to `total`, `deep` products at a time."""
            left, steps = kernel.scope(deep), product.depth // deep
            sample = product.left(left, batch, left.clamped(row, product.rows), vector("step", steps, deep))
            right, column, terms = kernel.scope(lanes), vector("j", self.vectors, lanes), []
            for part in range(deep):
                k = variable("step", steps) * deep + Index(part)
                if product.packable:
                    weight = product.packed(right, batch, panel, k, column)
                else:
                    weight = product.right(right, batch, k, right.clamped(panel * width + column, product.columns))
                weight = right.named(weight.spread(lanes).converted(operand))
                terms.append(f"left[i]{f'.s{part}' * (deep > 1)} * {weight}")
            added = Value(" + ".join(terms), operand, lanes).converted(product.scalar)
            return f"""
                for (int step = 0; step < {steps}; step++) {{
                    {vector_type(operand, deep)} left[{self.rows}];
                    {each_row} {{
                        {left}
                        left[i] = {sample.spread(deep).converted(operand)};
                    }}
                    {each_vector} {{
                        {right}
                        {each_row} total[i][j] = total[i][j] + {added};
                    }}
                }}"""

        summing = sums("half" if self.half else product.scalar, widest(product.run, 4))
        if self.half:
            # An overflow stays in the sums as infinity or NaN. The second loop is plain, to need no more registers.
            size = " + ".join(f"magnitudes{f'.s{lane}' * (lanes > 1)}" for lane in range(lanes))
            least = LEAST_PRODUCT * self.rows * width
            summing += f"""
                {vector_type("float", lanes)} magnitudes = 0.0f;
                {each_row} {{
                    {each_vector} magnitudes += fabs(total[i][j]);
                }}
                const float size = {size};
                if (!(size < INFINITY && size >= {literal(least, "float")} * {product.depth})) {{
                    {each_row} {{
                        {each_vector} total[i][j] = 0.0f;
                    }}
                    {sums(product.scalar, 1)}
                }}"""

        kept = widest(product.columns, lanes)
        at = panel * width + vector("j", width // kept, kept)
        total = Value(f"(({vector_type(product.scalar, kept)}*)total[i])[j]", product.scalar, kept)
        row_groups, column_groups = blocks(tiles, self.down), blocks(panels, self.across)
        body = f"""
            const int item = get_local_id(0), group = get_group_id(0), batch = group / {row_groups * column_groups};
            const int panel = group % {column_groups} * {self.across} + item % {self.across};
            const int tile = group / {column_groups} % {row_groups} * {self.down} + item / {self.across};
            if (tile >= {tiles} || panel >= {panels}) return;
            {vector_type(product.scalar, lanes)} total[{self.rows}][{self.vectors}] = {{0}};
            {summing}
            {each_row} {{
                {unrolled("j", width // kept)} {{
                    if ({row} < {product.rows} && {at.with_lane(ZERO)} < {product.columns}) {{
                        {kernel.scope(kept).finish(product.result(batch, row, at), total)}
                    }}
                }}
            }}"""
        return kernel.finish(body, product.batch * row_groups * column_groups, self.items)
