"""The sums of the left operand's rows and of their squares, which a product by `wgmma` makes from its own tiles.

Tensor cores make them: the squares are the diagonal of the rows times themselves.
"""

from clinfer.kernels.computation import Computation
from clinfer.kernels.hopper import PART, swizzled
from clinfer.kernels.loops import unrolled
from clinfer.kernels.rings import Tile
from clinfer.kernels.values import Value

REGISTERS = 16
"""For each block of rows."""


def row_sums_in(computation: Computation) -> dict[int, bool]:
    """The steps that are such sums, each with whether it is of squares."""
    if computation.main.op != "matmul":
        return {}
    left, steps = computation.main.inputs[0], computation.steps
    return {at: step.inputs[0] != left for at, step in enumerate(steps) if step.op == "reduce" and not step.member}


class RowSums:
    """Their statements, for a warp with 16 rows in each of some blocks. The first of those in block `i` is `row`."""

    def __init__(self, computation: Computation, tile: Tile, blocks: int, row: str) -> None:
        self._steps, self._tile, self._blocks, self._row = row_sums_in(computation), tile, blocks, row

    @property
    def registers(self) -> int:
        return REGISTERS * self._blocks * bool(self._steps)

    def opening(self) -> str:
        return f"float4 moments[{self._blocks}][3] = {{0}};" * bool(self._steps)

    def adding(self, stage: str) -> str:
        tile = self._tile
        offset = swizzled(f"({self._row} + item % 16) * {tile.row_bytes} + part * {PART} + (item & 16)", tile.row_bytes)
        plain = "moments[i][2] = mma_m16n8k16(rows, (uint2)(0x3c003c00u), moments[i][2]);"
        return f"""
            {unrolled("slab", tile.slabs)} {{
                {unrolled("part", tile.row_bytes // PART)} {{
                    {unrolled("i", self._blocks)} {{
                        __local uchar* const start = {stage} + slab * {tile.slab_bytes} + {offset};
                        const uint4 rows = ldmatrix_x4((__local const half*)start);
                        moments[i][0] = mma_m16n8k16(rows, rows.xz, moments[i][0]);
                        moments[i][1] = mma_m16n8k16(rows, rows.yw, moments[i][1]);
                        {plain * (not all(self._steps.values()))}
                    }}
                }}
            }}""" * bool(self._steps)

    def closing(self) -> str:
        """One thread of each four has a row's place on the diagonal."""
        return f"""
            float2 squares[{self._blocks}];
            {unrolled("i", self._blocks)} {{
                const float4 both = (float4)(moments[i][0].xy, moments[i][1].zw);
                squares[i] = quad != line / 2 ? (float2)(0.0f) : line % 2 ? both.yw : both.xz;
                squares[i] += shfl_bfly(squares[i], 1);
                squares[i] += shfl_bfly(squares[i], 2);
            }}""" * bool(self._steps)

    def values(self, block: int, lower: int) -> dict[int, Value]:
        """Of the steps, at one of a thread's rows."""
        texts = f"moments[{block}][2].s{2 * lower}", f"squares[{block}].s{lower}"
        return {step: Value(texts[of_squares], "float") for step, of_squares in self._steps.items()}
