"""A contraction on a desktop GPU: tiles in local memory, the next one fetched while this one is multiplied."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.index import ZERO, Index, variable, vector
from clinfer.kernels.product import Product
from clinfer.kernels.schedule import Schedule, powers_of_two
from clinfer.kernels.target import Target
from clinfer.kernels.values import Memory, Value, vector_type
from clinfer.kernels.varying import blocks, widest
from clinfer.kernels.writer import KernelCode, KernelWriter


@dataclass(frozen=True)
class Tiled(Schedule):
    """A work-item sums `rows` × `vectors` of four columns, and a work-group is `down` × `across` × `slices` of them.

    Each slice takes its own `depth` of every step along the sum, which fills a large GPU when the result is small.
    """

    name = "tiled"
    rows: int
    vectors: int
    down: int
    across: int
    slices: int
    depth: int

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return 4 * self.vectors * self.across

    @property
    def step(self) -> int:
        return self.depth * self.slices

    @property
    def items(self) -> int:
        return self.down * self.across * self.slices

    @property
    def stage(self) -> int:
        """Elements of one left and one right tile. Left rows are padded so that they start in different banks."""
        return self.height * (self.step + 4) + self.step * self.width

    @property
    def local_elements(self) -> int:
        return max(2 * self.stage, (self.slices > 1) * self.slices * self.height * self.width)

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        product = Product(computation)
        return _ranked(product.typical_sizes(), product.element_bytes, target)[0]  # type: ignore[return-value]

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        sides = powers_of_two(1, 32)
        return {
            "slices": sides,
            "depth": (4, 8, 16, 32),
            "rows": (1, 2, 4, 8),
            "down": sides,
            "across": sides,
            "vectors": (1, 2),
        }

    def alternatives(self, computation: Computation, target: Target) -> Iterator[Self]:
        product = Product(computation)
        ranked = _ranked(product.typical_sizes(), product.element_bytes, target)
        nearby = list(super().alternatives(computation, target))
        yield from (*ranked[:5], *nearby[:6], *ranked[5:], *nearby[6:])  # type: ignore[misc]

    def fits(self, computation: Computation, target: Target) -> bool:
        return self._fits(Product(computation).element_bytes, target)

    def _fits(self, element_bytes: int, target: Target) -> bool:
        return (
            self.depth % 4 == 0
            and self.rows * self.vectors <= 16
            and self.items <= target.max_group_size
            and self.local_elements * element_bytes <= target.local_memory
        )

    def write(self, kernel: KernelWriter) -> KernelCode:
        product = Product(kernel.computation)
        scalar, four = product.scalar, vector_type(product.scalar, 4)
        row_groups, panels = blocks(product.rows, self.height), blocks(product.columns, self.width)
        steps, stride = blocks(product.depth, self.step), self.step + 4
        left_held, fetch_left, stash_left = self._left(kernel, product)
        right_held, fetch_right, stash_right = self._right(kernel, product)
        body = f"""
            __local {scalar} tiles[{self.local_elements}] __attribute__((aligned(32)));
            const int item = get_local_id(0), group = get_group_id(0), batch = group / {row_groups * panels};
            const int panel = group % {panels}, row_group = group / {panels} % {row_groups};
            const int x = item % {self.across}, y = item / {self.across} % {self.down};
            const int slice = item / {self.across * self.down};
            {four} total[{self.rows}][{self.vectors}] = {{0}};
            {left_held}
            {right_held}
            {{
                const int step = 0;
                {fetch_left}
                {fetch_right}
            }}
            for (int step = 1; step <= {steps}; step++) {{
                __local {scalar}* const left = tiles + step % 2 * {self.stage};
                __local {scalar}* const right = left + {self.height * stride};
                {stash_left}
                {stash_right}
                barrier(CLK_LOCAL_MEM_FENCE);
                if (step < {steps}) {{
                    {fetch_left}
                    {fetch_right}
                }}
                #pragma unroll
                for (int part = 0; part < {self.depth}; part += 4) {{
                    const int k = slice * {self.depth} + part;
                    {four} a[{self.rows}];
                    #pragma unroll
                    for (int i = 0; i < {self.rows}; i++) {{
                        a[i] = *(__local {four}*)(left + (i * {self.down} + y) * {stride} + k);
                    }}
                    {"".join(self._multiply(four, lane) for lane in range(4))}
                }}
            }}
            {self._finish_sliced(kernel, product) if self.slices > 1 else self._finish(kernel, product)}"""
        return kernel.finish(body, (product.batch * row_groups * panels,), (self.items,))

    def _multiply(self, four: str, lane: int) -> str:
        return f"""
            #pragma unroll
            for (int j = 0; j < {self.vectors}; j++) {{
                const {four} b = *(__local {four}*)(right + (k + {lane}) * {self.width} + (j * {self.across} + x) * 4);
                #pragma unroll
                for (int i = 0; i < {self.rows}; i++) total[i][j] += a[i].s{lane} * b;
            }}"""

    def _shared_out(self, vectors: int, lanes: int) -> tuple[int, Index, str]:
        """A tile's vectors dealt to the work-items: the turns, the elements of one turn, and the loop's head."""
        turns = -(-vectors // self.items)
        guard = f"if (turn * {self.items} + item < {vectors}) " * (vectors % self.items != 0)
        which = variable("turn", turns) * self.items + variable("item", self.items)
        return (
            turns,
            which * lanes + variable("lane", lanes),
            f"#pragma unroll\nfor (int turn = 0; turn < {turns}; turn++) {guard}",
        )

    def _staged(
        self, name: str, scalar: str, turns: int, loop: str, fetch, value: Value, offset: Index
    ) -> tuple[str, str, str]:  # type: ignore[no-untyped-def]
        held = Value(f"next_{name}[turn]", scalar, fetch.lanes)
        stash = fetch.writer.scope(fetch.lanes)
        stash.store(Memory(name, scalar, "__local"), offset, held)
        fetching = f"{loop}{{\n{fetch}\n{held} = {value.spread(fetch.lanes)};\n}}"
        return f"{held.type} next_{name}[{turns}];", fetching, f"{loop}{{\n{stash}\n}}"

    def _k(self, product: Product, within: Index) -> Index:
        return variable("step", blocks(product.depth, self.step)) * self.step + within

    def _row(self, product: Product, within: Index) -> Index:
        return variable("row_group", blocks(product.rows, self.height)) * self.height + within

    def _panel(self, product: Product) -> Index:
        return variable("panel", blocks(product.columns, self.width))

    def _left(self, kernel: KernelWriter, product: Product) -> tuple[str, str, str]:
        scope = kernel.scope(widest(product.run, 4))
        turns, element, loop = self._shared_out(self.height * self.step // scope.lanes, scope.lanes)
        row, k = element.divide(self.step)
        checked = scope.inside(self._k(product, k), product.depth)
        assert checked is not None
        safe_row = scope.clamped(self._row(product, row), product.rows)
        value = product.left(scope, variable("batch", product.batch), safe_row, checked[1])
        value = scope.either(checked[0], value, product.zero)
        return self._staged("left", product.scalar, turns, loop, scope, value, row * (self.step + 4) + k)

    def _right(self, kernel: KernelWriter, product: Product) -> tuple[str, str, str]:
        scope = kernel.scope(4 if product.packable else widest(product.columns, 4))
        turns, element, loop = self._shared_out(self.step * self.width // scope.lanes, scope.lanes)
        k, column = element.divide(self.width)
        batch, panel = variable("batch", product.batch), self._panel(product)
        if product.packable:
            product.pack(kernel, self.width, self.step)
            value = product.packed(scope, batch, panel, self._k(product, k), column)
        else:
            checked = scope.inside(self._k(product, k), product.depth)
            assert checked is not None
            value = product.right(scope, batch, checked[1], scope.clamped(panel * self.width + column, product.columns))
            value = scope.either(checked[0], value, product.zero)
        return self._staged("right", product.scalar, turns, loop, scope, value, element)

    def _store(self, kernel: KernelWriter, product: Product, row: Index, column: Index, total: Value) -> str:
        row, column = self._row(product, row), self._panel(product) * self.width + column
        position = product.result(variable("batch", product.batch), row, column)
        return f"""
            if ({row} < {product.rows} && {column.with_lane(ZERO)} < {product.columns}) {{
                {kernel.scope(total.lanes).finish(position, total)}
            }}"""

    def _finish(self, kernel: KernelWriter, product: Product) -> str:
        lanes = widest(product.columns, 4)
        row = variable("i", self.rows) * self.down + variable("y", self.down)
        column = (variable("j", self.vectors) * self.across + variable("x", self.across)) * 4
        total = Value(f"(({vector_type(product.scalar, lanes)}*)&total[i][j])[part]", product.scalar, lanes)
        return f"""
            #pragma unroll
            for (int i = 0; i < {self.rows}; i++) {{
                #pragma unroll
                for (int j = 0; j < {self.vectors}; j++) {{
                    #pragma unroll
                    for (int part = 0; part < {4 // lanes}; part++) {{
                        {self._store(kernel, product, row, column + vector("part", 4 // lanes, lanes), total)}
                    }}
                }}
            }}"""

    def _finish_sliced(self, kernel: KernelWriter, product: Product) -> str:
        area, four = self.height * self.width, vector_type(product.scalar, 4)
        lanes = widest(product.columns, 4 if area >= 4 * self.items else 1)
        total = Value("sum", product.scalar, lanes)
        row, column = vector("at", area // lanes, lanes).divide(self.width)
        return f"""
            barrier(CLK_LOCAL_MEM_FENCE);
            #pragma unroll
            for (int i = 0; i < {self.rows}; i++) {{
                #pragma unroll
                for (int j = 0; j < {self.vectors}; j++) {{
                    const int at = slice * {area} + (i * {self.down} + y) * {self.width} + (j * {self.across} + x) * 4;
                    *(__local {four}*)(tiles + at) = total[i][j];
                }}
            }}
            barrier(CLK_LOCAL_MEM_FENCE);
            for (int at = item; at < {area // lanes}; at += {self.items}) {{
                {total.type} sum = 0;
                #pragma unroll
                for (int each = 0; each < {self.slices}; each++) sum += ((__local {total.type}*)tiles)[each * {area // lanes} + at];
                {self._store(kernel, product, row, column, total)}
            }}"""


@functools.cache
def _space(element_bytes: int, target: Target) -> list[Tiled]:
    sides, least = powers_of_two(1, 32), min(64, target.max_group_size)
    everything = itertools.starmap(
        Tiled, itertools.product((1, 2, 4, 8), (1, 2), sides, sides[1:], sides, (4, 8, 16, 32))
    )
    return [each for each in everything if least <= each.items <= 512 and each._fits(element_bytes, target)]


@functools.lru_cache(maxsize=256)
def _ranked(sizes: tuple[int, int, int, int], element_bytes: int, target: Target) -> list[Tiled]:
    """By a rough count of cycles, one for each shape of tile."""
    batch, rows, columns, depth = sizes

    def cycles(each: Tiled) -> float:
        groups = batch * -(-rows // each.height) * -(-columns // each.width)
        turns = -(-groups // target.compute_units)
        fetched = (each.height + each.width) * each.step / each.items
        registers = 4 * each.rows * each.vectors + 4 * each.rows + fetched + 40
        resident = max(min(turns, 65536 // (registers * each.items), 50000 // each.local_elements), 1)
        warps = each.items / 32
        issue = each.depth * (4 * each.rows * each.vectors + each.rows / 4 + each.vectors) + 4 * fetched + 20
        shared = each.depth * (each.rows / 4 + each.vectors) * 2.5 + fetched
        busy = max(issue * warps / 4, shared * warps, fetched * each.items * 4 / 40)
        alone = max(1.6 * issue, 500) + 100
        step = max(busy * resident, alone) + 0.3 * min(busy * resident, alone)
        tail = 1500 + (each.slices > 1) * 300 + 30 * each.rows * each.vectors
        return (-(-depth // each.step) * step + tail) * -(-turns // resident) * (1 + (registers > 200))

    best: dict[tuple[int, int, int], Tiled] = {}
    for each in sorted(_space(element_bytes, target), key=cycles)[:200]:
        best.setdefault((each.height, each.width, each.rows * each.vectors), each)
    return list(best.values())[:16]
