"""The end of a CPU's register tile: its sums go through the fused arithmetic, and are stored."""

from collections.abc import Callable

from clinfer.kernels.index import Index, Position, variable
from clinfer.kernels.loops import sweep, unrolled
from clinfer.kernels.product import Product
from clinfer.kernels.register_tile import Tile
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import is_fixed
from clinfer.kernels.values import Memory, vector_type
from clinfer.kernels.writer import KernelWriter

DEEPEST_HELD = 192
"""After a longer sum, a trip through memory costs too little to repay the time of compiling each row apart."""
_CHEAP = {"conv", "matmul", "add", "sub", "mul", "max", "min", "where", "less", "greater", "reshape", "transpose"}


class TileEnd:
    """Where a tile's sums lie, which the code knows as `tile`, and the loop over its rows.

    They are `held` in registers to the end if that needs few constants beside them. Otherwise they pass through local
    memory.
    """

    def __init__(self, kernel: KernelWriter, product: Product, tile: Tile, may_hold: bool) -> None:
        self._kernel, self._product, self._tile = kernel, product, tile
        is_short = is_fixed(product.columns, product.depth) and product.depth <= DEEPEST_HELD
        is_cheap = product.scalar == "float" and {x.op for x in kernel.computation.steps if x.member} <= _CHEAP
        self.held = may_hold and is_short and is_cheap and kernel.target.lanes >= 8

    def declaration(self, place: str, room: int) -> str:
        """Unless the sums are held, they are at a `place` in a local array `sums`, with `room` for so many."""
        scalar, (lanes, rows, vectors) = self._product.scalar, self._tile
        if not self.held:
            self._kernel.share(scalar, "sums", room)
            return f"__local {scalar}* const tile = {place};"
        return f"""
            {vector_type(scalar, lanes)} held[{rows * vectors}];
            __private {scalar}* const tile = (__private {scalar}*)held;"""

    def rows(self, name: str, first: str, start: str, end: str, place: Callable[[Index], Position]) -> str:
        """Finishes the rows from `start` to `end` of a tile that begins at `first`, each under a `name`.

        `place` gives the position of one of its `filled` columns.
        """
        (product, tile), space = (self._product, self._tile), "__private" if self.held else "__local"

        def finish(scope: Scope, at: Index) -> None:
            row = variable("slot" if self.held else f"({name} - {first})", tile.rows)
            scope.finish(place(at), scope.load(Memory("tile", product.scalar, space), row * tile.width + at))

        # Unrolled, the many constants that rescale integers stay in registers from row to row.
        unroll = self.held or product.scalar == "int"
        row = sweep(self._kernel.scope(), product.columns, tile.lanes, finish, ("filled", tile.width), unroll)
        if not self.held:
            return f"#pragma nounroll\nfor (int {name} = {start}; {name} < {end}; {name}++) {{\n{row}\n}}"
        whole, rest = divmod(product.columns, tile.width)
        cases = (
            f"""{{
                const int filled = {filled};
                {unrolled("slot", tile.rows)} {{
                    const int {name} = {first} + slot;
                    if ({name} >= {start} && {name} < {end}) {{
                        {row}
                    }}
                }}
            }}"""
            for filled in [tile.width] * (whole > 0) + [rest] * (rest > 0)
        )
        return (f"if (filled == {tile.width}) " if whole and rest else "") + " else ".join(cases)
