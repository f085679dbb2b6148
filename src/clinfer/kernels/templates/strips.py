"""A convolution with overlapping windows on a CPU. A strip of the picture is copied once, with its padding, and the
register tile reads each window where it lies."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.index import Index, unflatten, variable
from clinfer.kernels.loops import even_shares, share, sweep
from clinfer.kernels.product import Product
from clinfer.kernels.register_tile import RegisterTiled, Tile, Walk, register_tile, tiles_for
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import is_fixed, typical, widest
from clinfer.kernels.values import Memory
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

NARROWEST = 5
DEEPEST = 1200
"""Beyond this a panel of weights leaves the cache, and copying every window costs little beside the products."""
STRIP_BYTES = 64 << 10


class _Picture:
    """The extents of a convolution, with the channels and filters of one group. Pairs are (down, across)."""

    def __init__(self, computation: Computation) -> None:
        step, (source, weights) = computation.main, computation.operands
        self.images, self.groups = step.shape[0], int(step.attr("groups"))
        self.height, self.width = source.shape[1:3]
        self.lines, self.pixels = step.shape[1:3]
        self.channels, self.filters = (each.shape[-1] // self.groups for each in (source, step))
        self.window = weights.shape[0], weights.shape[1]
        self.strides: tuple[int, int] = step.attr("strides")
        self.dilations: tuple[int, int] = step.attr("dilations")
        self.top, self.left = (before for before, _ in step.attr("pads"))
        self.depth = self.window[0] * self.window[1] * self.channels
        self.padded_width = max(self.reach(1, self.pixels), self.left + self.width)
        self.pitch = self.padded_width * self.channels
        self.planar = source.op == "transpose" and source.attr("order")[-2] == 3
        """Whether the source has its channels first. The strip then does too, line by line."""

    def reach(self, axis: int, places: int) -> int:
        return (places - 1) * self.strides[axis] + (self.window[axis] - 1) * self.dilations[axis] + 1


def suits_strips(computation: Computation, target: Target) -> bool:
    step = computation.main
    if step.op != "conv" or len(step.shape) != 4:
        return False
    extents = (*step.shape[1:], *computation.operands[0].shape[1:], *(n for pair in step.attr("pads") for n in pair))
    product = Product(computation)
    if not product.packable or not is_fixed(*extents):
        return False
    picture = _Picture(computation)
    overlap = any(size > stride for size, stride in zip(picture.window, picture.strides, strict=True))
    fits = picture.reach(0, 1) * picture.pitch * product.element_bytes + 8192 <= min(
        target.local_memory, 4 * STRIP_BYTES
    )
    return overlap and fits and picture.pixels >= NARROWEST and 0 < picture.depth <= DEEPEST


@dataclass(frozen=True)
class Strips(RegisterTiled):
    """The register tile is `rows` pixels of one line × `vectors` of `lanes`. A work-item takes `lines` whole lines of
    the result, by `panels` tiles across."""

    name = "strips"
    lines: int
    panels: int

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        return cls(*_ranked(computation, target)[0])

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        picture = _Picture(computation)
        return {"lines": even_shares(picture.lines), "panels": even_shares(-(-picture.filters // self.width))}

    def alternatives(self, computation: Computation, target: Target) -> Iterator[Self]:
        yield from (type(self)(*fields) for fields in _ranked(computation, target))
        yield from super().alternatives(computation, target)

    def fits(self, computation: Computation, target: Target) -> bool:
        if not suits_strips(computation, target) or self.lanes not in (1, 2, 4, 8, 16):
            return False
        picture = _Picture(computation)
        elements = picture.reach(0, self.lines) * picture.pitch + self.rows * self.width
        small = elements * Product(computation).element_bytes + 1024 <= target.local_memory
        return (
            small and self.panels <= picture.filters and self.rows <= picture.pixels and self.rows * self.vectors <= 32
        )

    def write(self, kernel: KernelWriter) -> KernelCode:
        picture, product, tile = _Picture(kernel.computation), Product(kernel.computation), self.tile
        together = product.together(self.lanes, kernel.target)
        picture.planar &= together == 1
        strip = Memory("strip", product.left_type(together), "__local")
        walk = _walk(picture, strip)
        product.pack(kernel, tile.width, together=together, run=walk.loops[-1][0])
        weights = kernel.input(product.step.inputs[1])
        multiply = register_tile(kernel, product.scalar, tile, walk, weights, taken=together)
        kernel.share(strip.stored, strip.name, picture.reach(0, self.lines) * picture.pitch + together - 1)
        kernel.share(product.scalar, "sums", tile.rows * tile.width)

        span = tile.width * self.panels
        bands, column_blocks = -(-picture.lines // self.lines), -(-picture.filters // span)
        image, first_line = variable("image", picture.images), variable("band", bands) * self.lines
        group = variable("group", picture.groups)
        panel = variable("column_block", column_blocks) * self.panels + variable("panel", self.panels)
        start = product.packed_offset(kernel, group, panel, Index(), Index())
        pixel = variable("pixel", picture.pixels)
        overrun = -walk.loops[-1][0] % together

        def finish(scope: Scope, at: Index) -> None:
            row = variable("(pixel - first)", tile.rows)
            total = scope.load(Memory("sums", product.scalar, "__local"), row * tile.width + at)
            column = group * picture.filters + panel * tile.width + at
            scope.finish((image, first_line + variable("line", self.lines), pixel, column), total)

        body = f"""
            const int item = get_group_id(0), column_block = item % {column_blocks};
            const int group = item / {column_blocks} % {picture.groups}, part = item / {column_blocks * picture.groups};
            const int band = part % {bands}, image = part / {bands};
            const int lines = {share(picture.lines, self.lines, "band")};
            const int columns = {share(picture.filters, span, "column_block")};
            const int copied = (lines - 1) * {picture.strides[0]} + {picture.reach(0, 1)};
            {f"for (int k = 0; k < {overrun}; k++) strip[copied * {picture.pitch} + k] = 0;" * bool(overrun)}
            #pragma nounroll
            for (int line = 0; line < copied; line++) {{
                const int y = {first_line * picture.strides[0] - picture.top} + line;
                {self._copy_line(kernel, picture, strip, image, group)}
            }}
            #pragma nounroll
            for (int panel = 0; panel * {tile.width} < columns; panel++) {{
                const int filled = {share("columns", tile.width, "panel", picture.filters)};
                #pragma nounroll
                for (int line = 0; line < lines; line++) {{
                    #pragma nounroll
                    for (int x = 0; x < {picture.pixels}; x += {tile.rows}) {{
                        // The last tile of a line overlaps the one before it.
                        const int first = x < {picture.pixels - tile.rows} ? x : {picture.pixels - tile.rows};
                        const int corner = line * {picture.strides[0] * picture.pitch} + first * {walk.stride};
                        {multiply}(strip + corner, {weights.pointer(str(start))}, sums, 0, 1, 0);
                        #pragma nounroll
                        for (int pixel = x; pixel < first + {tile.rows}; pixel++) {{
                            {sweep(kernel.scope(), picture.filters, self.lanes, finish, ("filled", tile.width))}
                        }}
                    }}
                }}
            }}"""
        return kernel.finish(body, picture.images * bands * picture.groups * column_blocks)

    def _copy_line(self, kernel: KernelWriter, picture: _Picture, strip: Memory, image: Index, group: Index) -> str:
        """Line `y` of the source, or padding, into `line` of the strip."""
        planes, unit = (picture.channels, 1) if picture.planar else (1, picture.channels)
        y, plane = variable("y", picture.height), variable("plane", planes)
        start = variable("line", picture.reach(0, self.lines)) * picture.pitch + plane * picture.padded_width
        first, end, length = (
            each * unit for each in (picture.left, picture.left + picture.width, picture.padded_width)
        )

        # Only where a line is whole in memory can a vector run on from one pixel into the next.
        whole = picture.planar or picture.groups == 1
        lanes = kernel.target.lanes if whole else widest(picture.channels, kernel.target.lanes)

        def copy(scope: Scope, at: Index) -> None:
            x, channel = (at, plane) if picture.planar else unflatten(at, (picture.width, picture.channels))
            place = (image, y, x, group * picture.channels + channel)
            scope.store(strip, start + first + at, scope.read(kernel.computation.main.inputs[0], place))

        def zeros(first: int, end: int) -> str:
            def clear(scope: Scope, at: Index) -> None:
                scope.store(strip, start + first + at, Product(kernel.computation).zero)

            return sweep(kernel.scope(), end - first, self.lanes, clear) if end > first else ""

        return f"""
            for (int plane = 0; plane < {planes}; plane++) {{
                if (y < 0 || y >= {picture.height}) {{
                    {zeros(0, length)}
                    continue;
                }}
                {zeros(0, first)}
                {sweep(kernel.scope(), end - first, lanes, copy)}
                {zeros(end, length)}
            }}"""


def _walk(picture: _Picture, strip: Memory) -> Walk:
    (tall, wide), (gap_down, gap), channels = picture.window, picture.dilations, picture.channels
    down = (tall, gap_down * picture.pitch)
    if picture.planar:
        return Walk(strip, picture.strides[1], loops=(down, (wide, gap), (channels, picture.padded_width)))
    along = ((wide * channels, 1),) if gap == 1 else ((wide, gap * channels), (channels, 1))
    return Walk(strip, picture.strides[1] * channels, loops=(down, *along))


@functools.lru_cache(maxsize=256)
def _ranked(computation: Computation, target: Target) -> list[tuple[int, ...]]:
    """The fields of the best blocking for each of the best register tiles, by a rough count of cycles."""
    picture, element_bytes = _Picture(computation), Product(computation).element_bytes

    def line_cycles(tile: Tile) -> float:
        return -(-picture.pixels // tile.rows) * (picture.depth * tile.step_cycles(target) + 30)

    def cycles(each: Strips) -> float:
        items = typical(picture.images) * picture.groups * -(-picture.lines // each.lines)
        items *= -(-picture.filters // (each.panels * each.width))
        copied = picture.reach(0, each.lines) * picture.pitch
        item = each.lines * each.panels * line_cycles(each.tile) + 300
        item += (4 * copied + 3 * picture.depth * each.panels * each.width) / target.lanes
        item *= 1 + 0.1 * (copied * element_bytes > STRIP_BYTES)
        return item * (-(-items // target.compute_units) + 0.2 * (target.compute_units > 1))

    best = []
    tiles = tiles_for(picture.pixels, target)
    for tile in sorted(tiles, key=lambda tile: line_cycles(tile) * -(-picture.filters // tile.width))[:4]:
        across = even_shares(-(-picture.filters // tile.width))
        blockings = [Strips(*tile, lines, panels) for lines in even_shares(picture.lines) for panels in across]
        best.append(next(each for each in sorted(blockings, key=cycles) if each.fits(computation, target)))
    return [tuple(vars(each).values()) for each in sorted(best, key=cycles)]
