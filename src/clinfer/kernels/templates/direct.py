"""A contraction on a mobile GPU, whose local memory is no faster than its global memory: registers and caches only."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.index import Index, variable, vector
from clinfer.kernels.product import Product
from clinfer.kernels.schedule import Schedule, power_of_two_within, powers_of_two
from clinfer.kernels.target import Target
from clinfer.kernels.values import Value, vector_type
from clinfer.kernels.varying import blocks, widest
from clinfer.kernels.writer import KernelCode, KernelWriter


@dataclass(frozen=True)
class Direct(Schedule):
    """A work-item takes `rows` × `vectors` of four columns. A work-group is `down` × `across` work-items."""

    name = "direct"
    rows: int
    vectors: int
    down: int
    across: int

    @property
    def items(self) -> int:
        return self.down * self.across

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        batch, rows, columns, _ = Product(computation).typical_sizes()
        plenty = batch * rows * columns // (1024 * target.compute_units)
        height, vectors = (4, 2) if plenty >= 32 else (4, 1) if plenty >= 8 else (2, 1) if plenty >= 2 else (1, 1)
        items = min(64, target.max_group_size)
        down = power_of_two_within(rows // height, 1, max(items // 4, 1))
        return cls(min(height, rows), vectors if columns > 4 else 1, down, items // down)

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        return {
            "rows": (1, 2, 4, 8),
            "vectors": (1, 2, 4),
            "down": powers_of_two(1, 128),
            "across": powers_of_two(1, 64),
        }

    def fits(self, computation: Computation, target: Target) -> bool:
        return self.rows * self.vectors <= 16 and self.down * self.across <= target.max_group_size

    def write(self, kernel: KernelWriter) -> KernelCode:
        product = Product(kernel.computation)
        lanes = 4 if product.packable else widest(product.columns, 4)
        width, deep = lanes * self.vectors, widest(product.run, 4)
        tiles, panels, steps = blocks(product.rows, self.rows), blocks(product.columns, width), product.depth // deep
        batch, panel = variable("batch", product.batch), variable("panel", panels)
        row = variable("tile", tiles) * self.rows + variable("i", self.rows)

        left = kernel.scope(deep)
        value = product.left(left, batch, left.clamped(row, product.rows), vector("step", steps, deep))
        left.lines.append(f"left[i] = {value.spread(deep)};")
        right, column = kernel.scope(lanes), vector("j", self.vectors, lanes)
        if product.packable:
            product.pack(kernel, width)
        terms = []
        for part in range(deep):
            k = variable("step", steps) * deep + Index(part)
            if product.packable:
                weight = product.packed(right, batch, panel, k, column)
            else:
                weight = product.right(right, batch, k, right.clamped(panel * width + column, product.columns))
            terms.append(f"total[i][j] += left[i]{f'.s{part}' * (deep > 1)} * {weight};")

        kept = widest(product.columns, lanes)
        result, at = kernel.scope(kept), panel * width + vector("j", width // kept, kept)
        total = Value(f"(({vector_type(product.scalar, kept)}*)total[i])[j]", product.scalar, kept)
        result.finish(product.result(batch, row, at), total)
        row_groups, column_groups = blocks(tiles, self.down), blocks(panels, self.across)
        body = f"""
            const int item = get_local_id(0), group = get_group_id(0), batch = group / {row_groups * column_groups};
            const int panel = group % {column_groups} * {self.across} + item % {self.across};
            const int tile = group / {column_groups} % {row_groups} * {self.down} + item / {self.across};
            if (tile >= {tiles} || panel >= {panels}) return;
            {vector_type(product.scalar, lanes)} total[{self.rows}][{self.vectors}] = {{0}};
            for (int step = 0; step < {steps}; step++) {{
                {vector_type(product.scalar, deep)} left[{self.rows}];
                #pragma unroll
                for (int i = 0; i < {self.rows}; i++) {{
                    {left}
                }}
                #pragma unroll
                for (int j = 0; j < {self.vectors}; j++) {{
                    {right}
                    #pragma unroll
                    for (int i = 0; i < {self.rows}; i++) {{
                        {chr(10).join(terms)}
                    }}
                }}
            }}
            #pragma unroll
            for (int i = 0; i < {self.rows}; i++) {{
                #pragma unroll
                for (int j = 0; j < {width // kept}; j++) {{
                    if ({row} < {product.rows} && {at.with_lane(Index())} < {product.columns}) {{
                        {result}
                    }}
                }}
            }}"""
        return kernel.finish(body, (product.batch * row_groups * column_groups,), (self.down * self.across,))
