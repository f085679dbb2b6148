"""Streams the tiles of a contraction's operands through local memory, some steps ahead of the arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass

from clinfer.graph.operators.movement import VIEWS
from clinfer.kernels.computation import Step
from clinfer.kernels.copies import locate
from clinfer.kernels.index import LANE, ZERO, Index, variable, vector
from clinfer.kernels.layouts import BlockLayout
from clinfer.kernels.loops import unrolled
from clinfer.kernels.product import Product
from clinfer.kernels.schedule import powers_of_two
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, widest
from clinfer.kernels.unpacking import Unpacker
from clinfer.kernels.values import BYTES, Memory, Value, vector_type
from clinfer.kernels.words import Word
from clinfer.kernels.writer import KernelWriter


@dataclass(frozen=True)
class Tiling:
    """The tiles of a contraction in local memory.

    A work-group of `items` computes `height` × `width` results, `step` of the sum at a time.
    """

    height: int
    width: int
    step: int
    items: int
    stages: int
    slices: int
    stored: str
    """The type of the tiles' elements."""
    word: Word | None = None
    """If given, the tiles hold bits, and in the right one so many k of a column lie together."""
    left_run: int = 0
    """If not zero, the left tile is cut into strips of so many k, each without padding."""
    is_scattered: bool = False
    """Whether a work-item's results are not neighbours."""

    def left_offset(self, row: Index, k: Index) -> Index:
        if not self.left_run:
            return row * self.left_stride + k
        strip, along = k.divide(self.left_run)
        return (strip * self.height + row) * self.left_run + along

    def right_offset(self, k: Index, column: Index) -> Index:
        together = self.word.together if self.word else 1
        line, along = k.divide(together)
        return (line * self.right_stride + column) * together + along

    @property
    def left_stride(self) -> int:
        """Padded by 16 bytes, so that rows start in different banks."""
        return self.step + max(16 // BYTES[self.stored], 4) * (not self.left_run)

    @property
    def right_stride(self) -> int:
        return self.width + 8 * (self.stored == "half")

    @property
    def sums_stride(self) -> int:
        return self.width + 8 * (self.stored == "half") + 4 * self.is_scattered

    @property
    def stage(self) -> int:
        return self.height * self.left_stride + self.step * self.right_stride

    @property
    def gathers_sums(self) -> bool:
        """Whether the results pass through local memory too, to be summed over slices or put in order."""
        return self.slices > 1 or self.stored == "half" or self.is_scattered

    @property
    def nbytes(self) -> int:
        sums = self.slices * self.height * self.sums_stride * max(BYTES[self.stored], 4)
        return max(self.stages * self.stage * BYTES[self.stored], self.gathers_sums * sums)


def _is_matrix(right: Step, product: Product) -> bool:
    """Whether the right operand is packed weights, with their own depth and columns."""
    if right.op != "packed" or right.attr("transposed") or product.scalar != "float":
        return False
    return product.batch == 1 and (product.depth, product.columns) == right.attr("format")[:2]


class Staging:
    """The writer of the loop that streams tiles.

    Kernels get the variables `item`, `batch`, `row_group` and `panel`, and in the loop `left` and `right`.
    """

    def __init__(self, kernel: KernelWriter, tiling: Tiling) -> None:
        self.kernel, self.tiling, self.product = kernel, tiling, Product(kernel.computation)
        product = self.product
        self._row_groups, self._panels = blocks(product.rows, tiling.height), blocks(product.columns, tiling.width)
        self._steps = blocks(product.depth, tiling.step)
        right = kernel.computation.operands[1]
        self._layout = kernel.layouts[product.step.inputs[1]] if _is_matrix(right, product) else None
        self._batch, self._panel = variable("batch", product.batch), variable("panel", self._panels)
        self._first_row = variable("row_group", self._row_groups) * tiling.height
        self._first_k = variable("step", self._steps) * tiling.step
        self._held: list[str] = []
        self._fetches: list[str] = []
        self._stashes: list[str] = []
        self.groups = product.batch * self._row_groups * self._panels

    def head(self) -> str:
        self.kernel.share("uint", "shared", -(-self.tiling.nbytes // 16), lanes=4)
        return f"""
            const int item = get_local_id(0), group = get_group_id(0);
            const int batch = group / {self._row_groups * self._panels};
            const int panel = group % {self._panels}, row_group = group / {self._panels} % {self._row_groups};"""

    def loop(self, multiply: str) -> str:
        tiling, product, (left, right) = self.tiling, self.product, self.product.step.inputs
        most = max(16 // BYTES[tiling.stored], 4)
        together = tiling.word.together if tiling.word and product.packable else 1
        if product.packable:
            product.pack(self.kernel, tiling.width, depth_multiple=tiling.step, together=together, run=together)
        self._copy("left", left, tiling.height, tiling.step, tiling.left_offset, widest(product.run, most), self._left)
        layout = self._layout
        if isinstance(layout, BlockLayout) and tiling.step % layout.format.per_word == 0:
            self._unpack(Unpacker(layout))
        elif together > 1:
            self._copy_words()
        else:
            lanes = most if product.packable or layout else widest(product.columns, most)
            self._copy("right", right, tiling.step, tiling.width, tiling.right_offset, lanes, self._right)

        ahead, asynchronous = tiling.stages - 1, len(self._held) < 2
        held, fetches, stashes = map("\n".join, (self._held, self._fetches, self._stashes))
        return f"""
            {held}
            {"#pragma unroll 1" * bool(self.kernel.target.core.tile_registers)}
            for (int step = 0; step < {self._steps + ahead}; step++) {{
                {f'__asm__ volatile("cp.async.wait_group {ahead - 1};" ::: "memory");' * asynchronous}
                barrier(CLK_LOCAL_MEM_FENCE);
                {self._tiles("next_", "step")}
                if (step < {self._steps}) {{
                    {fetches}
                }}
                {'__asm__ volatile("cp.async.commit_group;" ::: "memory");' * asynchronous}
                if (step >= {ahead}) {{
                    {self._tiles("", "(step + 1)")}
                    {multiply}
                }}
                if (step < {self._steps}) {{
                    {stashes}
                }}
            }}"""

    def _tiles(self, prefix: str, step: str) -> str:
        tiling, pointer = self.tiling, f"__local {self.tiling.stored}*"
        return f"""
            {pointer} const {prefix}left = ({pointer})shared + {step} % {tiling.stages} * {tiling.stage};
            {pointer} const {prefix}right = {prefix}left + {tiling.height * tiling.left_stride};"""

    def _left(self, scope: Scope, row: Index, k: Index) -> Value:
        product = self.product
        tests, safe_k = scope.checked(self._first_k + k, product.depth)
        value = product.left(scope, self._batch, scope.clamped(self._first_row + row, product.rows), safe_k)
        return scope.either(tests, value, product.zero)

    def _right(self, scope: Scope, k: Index, column: Index) -> Value:
        product = self.product
        if product.packable:
            return product.packed(scope, self._batch, self._panel, self._first_k + k, column)
        tests, safe_k = scope.checked(self._first_k + k, product.depth)
        column += self._panel * self.tiling.width
        if layout := self._layout:
            memory = self.kernel.input(product.step.inputs[1])
            padded = scope.clamped(column, layout.shape[0] * layout.width)
            return scope.either(tests, layout.read(scope, memory, safe_k, padded), product.zero)
        safe_column = scope.clamped(column, product.columns)
        return scope.either(tests, product.right(scope, self._batch, safe_k, safe_column), product.zero)

    def _copy(
        self,
        name: str,
        operand: int,
        rows: int,
        columns: int,
        place: Callable[[Index, Index], Index],
        lanes: int,
        read: Callable[[Scope, Index, Index], Value],
    ) -> None:
        """Deals a tile's vectors to the work-items. NVIDIA copies plain memory without passing through registers."""
        items, vectors = self.tiling.items, rows * columns // lanes
        turns, loop = self._dealt(vectors)
        row, column = (variable("turn", turns) * items * lanes + vector("item", items, lanes)).divide(columns)
        tile, offset = Memory(f"next_{name}", self.tiling.stored, "__local"), place(row, column)
        source = self._is_view(operand) and locate(self.kernel, lanes, tile.stored, lambda x: read(x, row, column))
        if source:
            target, nbytes = tile.pointer(str(offset.with_lane(ZERO))), lanes * BYTES[tile.stored]
            copy = f"cp_async{nbytes}({target}, {source.pointer}, {source.present});"
            self._fetches.append(f"{loop} {{\n{source.statements}\n{copy}\n}}")
            return
        fetch, stash = self.kernel.scope(lanes), self.kernel.scope(lanes)
        value = read(fetch, row, column).spread(lanes)
        value = self._stored(value)
        held = value._replace(text=f"held_{name}[turn]")
        stash.store(tile, offset, held)
        self._held.append(f"{held.type} held_{name}[{turns}];")
        self._fetches.append(f"{loop} {{\n{fetch}\n{held} = {value};\n}}")
        self._stashes.append(f"{loop} {{\n{stash}\n}}")

    def _dealt(self, count: int) -> tuple[int, str]:
        """The turns in which the work-items take so many things, and the head of the loop over them."""
        items = self.tiling.items
        turns = -(-count // items)
        return turns, unrolled("turn", turns) + f" if (turn * {items} + item < {count})" * (count % items != 0)

    def _stored(self, value: Value) -> Value:
        return self.tiling.word.bits(value) if self.tiling.word else value

    def _copy_words(self) -> None:
        """A step of a panel is the right tile as it stands."""
        tiling, product = self.tiling, self.product
        turns, loop = self._dealt(tiling.step * tiling.width * BYTES[tiling.stored] // 16)
        start = product.packed_offset(self.kernel, self._batch, self._panel, self._first_k, ZERO)
        source, at = self.kernel.input(product.step.inputs[1]).pointer(str(start)), f"turn * {tiling.items} + item"
        self._held.append(f"uint4 held_right[{turns}];")
        self._fetches.append(f"{loop} held_right[turn] = ((__global const uint4*)({source}))[{at}];")
        self._stashes.append(f"{loop} ((__local uint4*)next_right)[{at}] = held_right[turn];")

    def _unpack(self, unpacker: Unpacker) -> None:
        """Deals the right tile's words to the work-items. They share the codes of a word if there are too few."""
        tiling, deep, across = self.tiling, unpacker.deep, self.tiling.width // unpacker.lanes
        slots = next(n for n in powers_of_two(1, deep)[::-1] if n == 1 or tiling.step // n * across >= tiling.items)
        count = tiling.step // slots * across
        turns, loop = self._dealt(count)
        part, place = (variable("turn", turns) * tiling.items + variable("item", tiling.items)).divide(across)
        line, skipped = part.divide(deep // slots)

        fetch, stash = self.kernel.scope(), self.kernel.scope(unpacker.lanes)
        memory = self.kernel.input(self.product.step.inputs[1])
        fetched = unpacker.fetch(fetch, memory, self._first_k // deep + line, self._panel * across + place)
        held = [each._replace(text=f"held_right{at}[turn]") for at, each in enumerate(fetched)]
        self._held.append("\n".join(f"{each.type} held_right{at}[{turns}];" for at, each in enumerate(held)))
        fetch.lines += [f"{target} = {value};" for target, value in zip(held, fetched, strict=True)]
        held[0] = stash.named(held[0]._replace(text=f"{held[0]} >> (uint)({skipped * (slots * unpacker.format.bits)})"))
        for slot in range(slots):
            offset = tiling.right_offset(part * slots + slot, place * 4 + variable(LANE, 4))
            weights = self._stored(unpacker.weights(stash, held, slot))
            stash.store(Memory("next_right", tiling.stored, "__local"), offset, weights)
        self._fetches.append(f"{loop} {{\n{fetch}\n}}")
        self._stashes.append(f"{loop} {{\n{stash}\n}}")

    def _is_view(self, number: int) -> bool:
        step = self.kernel.computation.steps[number]
        if step.op == "packed":
            return not step.attr("format").bits
        return self._is_view(step.inputs[0]) if step.op in VIEWS else step.op in ("input", "weights")

    def store(self, row: Index, column: Index, total: Value) -> str:
        """The fused tail for one vector of the tile."""
        product = self.product
        row, column = self._first_row + row, self._panel * self.tiling.width + column
        return f"""
            if ({row} < {product.rows} && {column.with_lane(ZERO)} < {product.columns}) {{
                {self.kernel.scope(total.lanes).finish(product.result(self._batch, row, column), total)}
            }}"""

    def store_gathered(self, deposit: str) -> str:
        """`deposit` puts a work-item's results into `sums`, as [slice][row][column]."""
        tiling, scalar = self.tiling, self.product.scalar
        area = tiling.height * tiling.width
        lanes = widest(self.product.columns, 4 if area >= 2 * tiling.items else 1)
        turns = -(-area // lanes // tiling.items)
        row, column = (variable("turn", turns) * tiling.items * lanes + vector("item", tiling.items, lanes)).divide(
            tiling.width
        )
        offset = (variable("each", tiling.slices) * tiling.height + row) * tiling.sums_stride + column.with_lane(ZERO)
        part = Memory("sums", scalar, "__local").load(str(offset), lanes, aligned=True)
        return f"""
            __local {scalar}* const sums = (__local {scalar}*)shared;
            barrier(CLK_LOCAL_MEM_FENCE);
            {deposit}
            barrier(CLK_LOCAL_MEM_FENCE);
            #pragma unroll 4
            for (int turn = 0; turn < {turns}; turn++) {{
                {f"if ({row} >= {tiling.height}) break;" * (area // lanes % tiling.items != 0)}
                {vector_type(scalar, lanes)} sum = 0;
                {unrolled("each", tiling.slices)} sum += {part};
                {self.store(row, column, Value("sum", scalar, lanes))}
            }}"""
