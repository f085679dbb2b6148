"""Rings of stages in local memory, which some warp groups fill while others multiply. For Hopper."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from clinfer.kernels.copies import locate
from clinfer.kernels.hopper import ALIGNMENT, WARP_GROUP, swizzled
from clinfer.kernels.index import ZERO, Index, variable, vector
from clinfer.kernels.loops import unrolled
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import Size, is_fixed
from clinfer.kernels.values import BYTES, Memory, Value
from clinfer.kernels.writer import BARRIER, COPIES_UNDER_WAY, WARP, KernelCode, KernelWriter
from clinfer.retargeting import MARK, UNFINISHED
from clinfer.targets.target import Target

MOST_STAGES = 16
OWN_BYTES = ALIGNMENT + 512
"""Of local memory, beside the stages: room to align them, and the barriers."""
CHAIN_BYTES = 10 << 10
"""Of local memory, which a chain keeps for itself."""
MOST_UNROLLED, MOST_HELD = 12, 4
"""A feeder's copies whose addresses it keeps in registers, and its vectors that pass through them at a time."""


def has_rings(target: Target) -> bool:
    return target.warp_groups and target.max_group_size >= 4 * WARP_GROUP and target.local_memory >= 128 << 10


def room_for_rings(target: Target) -> int:
    """In bytes of local memory."""
    return target.local_memory - OWN_BYTES - CHAIN_BYTES


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


class Ring(NamedTuple):
    """Stages of `nbytes` each, from `start` on. Each has a barrier that says it is full, and one that it is empty.

    Each warp group has its own `{name}_slot` and `{name}_phase`, and takes the stages in turn.
    """

    name: str
    stages: int
    nbytes: int
    arrivals: int
    """That fill a stage."""
    start: int = 0
    first_barrier: int = 0

    def after(self, other: "Ring") -> "Ring":
        return self._replace(start=other.end, first_barrier=other.first_barrier + 2 * other.stages)

    @property
    def end(self) -> int:
        return self.start + self.stages * self.nbytes

    def offset(self, slot: str = "") -> str:
        return f"{self.start} + {slot or f'{self.name}_slot'} * {self.nbytes}"

    def full(self, slot: str = "") -> str:
        return f"barriers + {8 * self.first_barrier} + {slot or f'{self.name}_slot'} * 16"

    def await_empty(self) -> str:
        return f"mbarrier_wait({self.full()} + 8, {self.name}_phase ^ 1);"

    def await_full(self) -> str:
        return f"mbarrier_wait({self.full()}, {self.name}_phase);"

    def filled(self, only_copies: bool) -> str:
        if only_copies:
            return f"arrive_when_copied({self.full()});"
        return f"hold_until_copied({self.full()});\nmbarrier_arrive({self.full()});"

    def emptied(self, slot: str = "") -> str:
        return f"if (item % 32 == 0) mbarrier_arrive({self.full(slot)} + 8);"

    def advance(self) -> str:
        return f"if (++{self.name}_slot == {self.stages}) {self.name}_slot = 0, {self.name}_phase ^= 1;"


class Tile(NamedTuple):
    """An operand in a stage, `start` bytes in: slabs of `rows` rows of `row_bytes`, swizzled or padded."""

    start: int
    slabs: int
    rows: int
    row_bytes: int
    stored: str = "half"
    is_padded: bool = False

    @property
    def pitch(self) -> int:
        """Of a padded tile, whose slabs lie side by side."""
        return self.slabs * self.row_bytes + 16

    @property
    def slab_bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def end(self) -> int:
        return self.start + aligned(self.slabs * self.slab_bytes + 16 * self.rows * self.is_padded)


def feed(
    kernel: KernelWriter,
    tile: Tile,
    items: int,
    operand: int,
    lanes: int,
    read: Callable[[Scope, Index, Index], Value],
    fill: Value | None = None,
) -> tuple[str, bool]:
    """The statements by which so many work-items fill a tile of `stage`, and whether they are only asynchronous copies.

    `read` takes a row and a place along the slabs. `fill` is what it gives outside its operand, if that is not zero.
    """
    element = BYTES[tile.stored]
    run = tile.row_bytes // element
    each_slab = tile.rows * run // lanes

    def dealt(count: int) -> tuple[int, Index, Index]:
        """The turns in which the work-items take so many vectors, and the row and the place in it of each."""
        turns = -(-count // items)
        return turns, *(variable("turn", turns) * items * lanes + vector("item", items, lanes)).divide(run)

    def place_of(slab: Index, row: Index, along: Index) -> Memory:
        within = along.with_lane(ZERO) * element
        if tile.is_padded:
            offset = f"{row * tile.pitch + slab * tile.row_bytes + within}"
        else:
            offset = f"{slab * tile.slab_bytes} + {swizzled(row * tile.row_bytes + within, tile.row_bytes)}"
        return Memory(f"((__local {tile.stored}*)(stage + {tile.start} + {offset}))", tile.stored, "__local")

    # A work-item has the same rows in each slab, so what follows from those is worked out once for a tile.
    slab, (turns, row, along) = variable("slab", tile.slabs), dealt(each_slab)
    is_view = kernel.computation.memory_behind(operand) is not None
    if source := is_view and locate(kernel, lanes, tile.stored, lambda scope: read(scope, row, slab * run + along)):
        target = place_of(slab, row, along)
        copy = f"cp_async{lanes * element}({target.name}, {source.pointer}, {source.present});"
        if fill:
            copy = f"if ({source.present}) {copy}\nelse {target.store('0', fill.spread(lanes), True)}"
        statements = f"""
            #pragma unroll {tile.slabs if tile.slabs * turns <= MOST_UNROLLED else 1}
            for (int slab = 0; slab < {tile.slabs}; slab++) {{
                #pragma unroll {turns if turns <= MOST_UNROLLED else 4}
                for (int turn = 0; turn < {turns}; turn++) {{
                    {f"if (turn * {items} + item >= {each_slab}) continue;" * (each_slab % items != 0)}
                    {source.statements}
                    {copy}
                }}
            }}"""
        return statements, not fill

    count = tile.slabs * each_slab
    turns, line, along = dealt(count)
    slab, row = line.divide(tile.rows) if tile.slabs > 1 else (ZERO, line)
    # Some loads come before any store, so that they are under way together.
    scope, together = kernel.scope(lanes), min(turns, MOST_HELD)
    loaded = read(scope, row, slab * run + along).spread(lanes)
    each = f"{unrolled('at', together)} {{\nconst int turn = first + at;\nif (turn * {items} + item < {count}) {{"
    statements = f"""
        #pragma unroll 1
        for (int first = 0; first < {turns}; first += {together}) {{
            {loaded.type} held[{together}] = {{0}};
            {each}
                    {scope}
                    held[at] = {loaded};
                }}
            }}
            {each}
                    {place_of(slab, row, along).store("0", loaded._replace(text="held[at]"), True)}
                }}
            }}
        }}"""
    return statements, False


class Pipeline(NamedTuple):
    """A kernel of warp groups with two jobs. Its work-groups stay resident, and take `tile` after tile.

    The multipliers count as `own` from 0. Addresses in local memory follow `rings`, and `address` is that as a number.
    """

    rings: Sequence[Ring]
    feeders: int
    multipliers: int
    tiles: Size

    def groups(self, kernel: KernelWriter) -> int:
        return min(self.tiles, kernel.target.compute_units) if is_fixed(self.tiles) else kernel.target.compute_units

    def write(self, kernel: KernelWriter, ahead: str, feeding: str, multiplying: str) -> KernelCode:
        """`ahead` is done first for each `slot` of the last ring, by one work-item, and needs no other kernel's
        results. The other two are done for each tile."""
        end, groups, warps = self.rings[-1].end, self.groups(kernel), 4 * (self.feeders + self.multipliers)
        kernel.share("uint", "shared", (end + OWN_BYTES) // 16, lanes=4)
        places = ", ".join(f"{each.name}_slot = 0, {each.name}_phase = 0" for each in self.rings)
        loop = f"#pragma unroll 1\nfor (uint tile = group; tile < {self.tiles}; tile += {groups}) {{"
        loop = "{\nconst uint tile = group;" if self.tiles == groups else loop

        def each_slot(ring: Ring, statements: str) -> str:
            """A warp's threads would take turns at these instructions, so each slot has a warp."""
            head = f"#pragma unroll 1\nfor (uint slot = warp_number; slot < {ring.stages}; slot += {warps})"
            return f"{head} if (item % 32 == 0) {{\n{statements}\n}}\n"

        opening = closing = ""
        for ring in self.rings:
            full, first = ring.full("slot"), f"proxy_fence();\n{ahead}" * (ring is self.rings[-1] and bool(ahead))
            counts = f"mbarrier_init({full}, {ring.arrivals});\nmbarrier_init({full} + 8, {4 * self.multipliers});"
            opening += each_slot(ring, f"{counts}\n{first}")
            closing += each_slot(ring, f"mbarrier_inval({full});\nmbarrier_inval({full} + 8);")
        body = f"""
            {f'__asm__ volatile("{UNFINISHED}");' * any(MARK in each for each in kernel.functions)}
            const int item = get_local_id(0);
            const uint group = get_group_id(0), warp_number = warp_uniform(item / 32);
            const int own = warp_number / 4 - {self.feeders};
            const uint address = warp_uniform((uint)(size_t)shared + {ALIGNMENT - 1} & -{ALIGNMENT});
            const uint barriers = address + {end};
            __local uchar* const rings = (__local uchar*)(size_t)address;
            uint {places}, taken = 0;
            {opening}
            {BARRIER}
            {COPIES_UNDER_WAY}
            if (own < 0) {{
                {loop}
                    {feeding}
                }}
                __asm__ volatile("cp.async.wait_all;" ::: "memory");
            }} else {{
                {loop}
                    {multiplying}
                }}
            }}
            // The next link of a chain uses this memory for something else.
            {BARRIER}
            {closing}"""
        return kernel.finish(body, groups, WARP * warps)
