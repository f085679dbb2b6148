"""Winograd's transforms on a CPU: a tile goes through both matrices while it is in the first cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.index import LANE, unflatten, variable, vector
from clinfer.kernels.loops import items_wanted
from clinfer.kernels.schedule import Schedule, powers_of_two
from clinfer.kernels.sizes import Size, blocks, divides, product, typical
from clinfer.kernels.templates.map import MOST_OVERHANG
from clinfer.kernels.values import COMPUTED_AS, Value, literal
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target


def _tiles(computation: Computation) -> tuple[Size, Size, Size]:
    """The images, and each one's tiles down and across."""
    (images, height, width, _), (down, across) = computation.main.shape, computation.main.attr("matrices")
    return images, blocks(height, len(down)), blocks(width, len(across))


def _weighted(factors: Sequence[int], terms: Sequence[Value]) -> Value:
    """Terms whose factors are of one size are summed first. That rounds less, and rows share such sums."""
    parts = []
    for size in sorted({*map(abs, factors)} - {0}):
        alike = sorted((factor < 0, x.text) for factor, x in zip(factors, terms, strict=True) if abs(factor) == size)
        is_negative = alike[0][0]
        total = alike[0][1] + "".join(f" {'+' if sign == is_negative else '-'} {x}" for sign, x in alike[1:])
        factor = -size if is_negative else size
        parts.append(f"({total})" if factor == 1 else f"({total}) * {literal(factor, terms[0].scalar)}")
    return terms[0]._replace(text=" + ".join(parts))


@dataclass(frozen=True)
class TileTransform(Schedule):
    """The schedule of `transform_tiles`. A work-item takes `run` tiles, `lanes` channels at a time."""

    name = "tile-transform"
    lanes: int
    run: int

    @property
    def items(self) -> int:
        return 1

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        count = product(_tiles(computation))
        return cls(target.lanes, max(typical(count) // items_wanted(count, target.compute_units, 4), 1))

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        return {"run": powers_of_two(1, typical(product(_tiles(computation)))), "lanes": powers_of_two(4, 16)}

    def fits(self, computation: Computation, target: Target) -> bool:
        return self.lanes in (1, 2, 4, 8, 16) and self.run <= MOST_OVERHANG

    def write(self, kernel: KernelWriter) -> KernelCode:
        step, (source,), tiles = kernel.computation.main, kernel.computation.operands, _tiles(kernel.computation)
        (down, across), (top, left), stride = (step.attr(name) for name in ("matrices", "before", "stride"))
        (_, height, width, channels), count = step.shape, product(tiles)
        lanes = min(self.lanes, 1 << (channels.bit_length() - 1))
        zero, outer = literal(0, COMPUTED_AS[step.dtype]).spread(lanes), kernel.scope(lanes)
        image, y, x = unflatten(variable("tile", count), tiles)
        channel = vector("channel", channels // lanes, lanes)
        if not divides(lanes, channels):  # The last vector overlaps the one before it.
            start = f"channel < {channels // lanes} ? channel * {lanes} : {channels - lanes}"
            channel = outer.coordinate(start, channels - lanes + 1) + variable(LANE, lanes)

        column, seen = outer.inner(), []
        in_line, place = column.checked(x * stride + variable("column", len(across[0])) - left, source.shape[2])
        for tap in range(len(down[0])):
            in_picture, line = column.checked(y * stride + tap - top, source.shape[1])
            value = column.read(step.inputs[0], (image, line, place, channel)).spread(lanes)
            seen.append(column.either(in_line + in_picture, value, zero))
        column.lines += [f"halfway[{at}][column] = {_weighted(row, seen)};" for at, row in enumerate(down)]

        line = y * len(down) + variable("row", len(down))
        halfway, results = [zero._replace(text=f"halfway[row][{at}]") for at in range(len(across[0]))], []
        for at, row in enumerate(across):
            pixel = x * len(across) + at
            stores = outer.inner().finish((image, line, pixel, channel), _weighted(row, halfway))
            results.append(f"if ({1 if pixel.below(width) else f'{pixel} < {width}'}) {{\n{stores}\n}}")
        body = f"""
            const int first = get_global_id(0) * {self.run};
            for (int tile = first; tile < first + {self.run} && tile < {count}; tile++) {{
                #pragma nounroll
                for (int channel = 0; channel < {blocks(channels, lanes)}; channel++) {{
                    {outer}
                    {zero.type} halfway[{len(down)}][{len(across[0])}];
                    #pragma nounroll
                    for (int column = 0; column < {len(across[0])}; column++) {{
                        {column}
                    }}
                    #pragma nounroll
                    for (int row = 0; row < {len(down)} && {line} < {height}; row++) {{
                        {chr(10).join(results)}
                    }}
                }}
            }}"""
        return kernel.finish(body, blocks(count, self.run))
