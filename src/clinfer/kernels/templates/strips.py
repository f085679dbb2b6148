"""A convolution with overlapping windows on a CPU. A strip of the picture is copied once, with its padding, and the
register tile reads each window where it lies."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.index import Index, Position, unflatten, variable
from clinfer.kernels.loops import dealt, even_blocks, even_shares, share, sweep, sweep_between
from clinfer.kernels.product import Product
from clinfer.kernels.register_tile import RegisterTiled, Tile, Walk, register_tile, tiles_for
from clinfer.kernels.schedule import alternating, within_doubt
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, is_fixed, typical, widest
from clinfer.kernels.tile_ends import TileEnd
from clinfer.kernels.values import Memory, Value
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

NARROWEST = 5
DEEPEST = 1200
"""Beyond this a panel of weights leaves the cache, and copying every window costs little beside the products."""
STRIP_BYTES = 64 << 10
SHORTEST_STRETCH, LONGEST_STRETCH = 16, 256
STRETCH_LINES = 4
"""A line of free width is cut into stretches so short that the strip has room for this many lines of them."""


class _Picture:
    """The extents of a convolution, with the channels and filters of one group. Pairs are (down, across).

    A convolution along one axis is a picture of one line. Unless the width is `free`, a strip has whole lines.
    """

    def __init__(self, computation: Computation) -> None:
        step, (source, weights) = computation.main, computation.operands
        self.images, self.groups = step.shape[0], int(step.attr("groups"))
        self.axes = len(step.shape) - 2
        self.height, self.width = (1, *source.shape[1:-1])[-2:]
        self.lines, self.pixels = (1, *step.shape[1:-1])[-2:]
        self.channels, self.filters = (each.shape[-1] // self.groups for each in (source, step))
        self.window = (1, *weights.shape[:-2])[-2:]
        self.strides: tuple[int, ...] = (1, *step.attr("strides"))[-2:]
        self.dilations: tuple[int, ...] = (1, *step.attr("dilations"))[-2:]
        self.top, self.left = (0, *(before for before, _ in step.attr("pads")))[-2:]
        self.depth = self.window[0] * self.window[1] * self.channels
        self.free = not is_fixed(self.width, self.pixels, self.left)
        self.planar = source.op == "transpose" and source.attr("order")[-2] == self.axes + 1
        """Whether the source has its channels first. The strip then does too, line by line."""

    def reach(self, axis: int, places: int) -> int:
        return (places - 1) * self.strides[axis] + (self.window[axis] - 1) * self.dilations[axis] + 1

    def stretch(self, tile_rows: int) -> int:
        """The most pixels of a line that a work-item takes."""
        if not self.free:
            return self.pixels
        room = STRIP_BYTES // (4 * self.channels * self.reach(0, min(typical(self.lines), STRETCH_LINES)))
        pixels = min((room - self.reach(1, 1)) // self.strides[1], 2 * typical(self.pixels), LONGEST_STRETCH)
        return max(max(pixels, SHORTEST_STRETCH) // tile_rows, 1) * tile_rows

    def padded_width(self, tile_rows: int) -> int:
        """Of the strip."""
        reach = self.reach(1, self.stretch(tile_rows))
        return reach if self.free else max(reach, self.left + self.width)

    def pitch(self, tile_rows: int) -> int:
        return self.padded_width(tile_rows) * self.channels

    def position(self, image: Index, y: Index, x: Index, channel: Index) -> Position:
        return (image, *(y, x)[-self.axes :], channel)


def suits_strips(computation: Computation, target: Target) -> bool:
    step = computation.main
    if step.op != "conv" or len(step.shape) not in (3, 4):
        return False
    product, picture = Product(computation), _Picture(computation)
    if not product.packable or (picture.axes == 1 and not picture.free):
        return False
    overlap = any(size > stride for size, stride in zip(picture.window, picture.strides, strict=True))
    if not overlap or typical(picture.pixels) < NARROWEST or not 0 < picture.depth <= DEEPEST:
        return False
    least = picture.reach(0, 1) * max(picture.pitch(rows) for rows in range(1, 17)) * product.element_bytes
    return least + 8192 <= min(target.local_memory, 4 * STRIP_BYTES)


@dataclass(frozen=True)
class Strips(RegisterTiled):
    """The schedule of a convolution by strips.

    The register tile is `rows` pixels of one line × `vectors` of `lanes`. A work-item takes `lines` lines of the
    result, by `panels` tiles across. It takes them whole, or a stretch of them if their width is free.
    """

    name = "strips"
    lines: int
    panels: int

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        return cls(*next(iter(_ranked(computation, target))))

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        picture = _Picture(computation)
        return {"lines": even_shares(typical(picture.lines)), "panels": even_shares(-(-picture.filters // self.width))}

    def alternatives(self, computation: Computation, target: Target) -> Iterator[Self]:
        yield from (type(self)(*fields) for fields in _ranked(computation, target))
        yield from super().alternatives(computation, target)

    def contenders(self, computation: Computation, target: Target) -> Iterator[Self]:
        tiles = (type(self)(*fields) for fields in within_doubt(_ranked(computation, target))[1:])
        return alternating(super().alternatives(computation, target), tiles)

    def fits(self, computation: Computation, target: Target) -> bool:
        if not suits_strips(computation, target) or self.lanes not in (1, 2, 4, 8, 16):
            return False
        picture = _Picture(computation)
        elements = picture.reach(0, self.lines) * picture.pitch(self.rows) + self.rows * self.width
        small = elements * Product(computation).element_bytes + 1024 <= target.local_memory
        within = self.panels <= picture.filters and self.rows <= picture.stretch(self.rows)
        return small and within and self.rows * self.vectors <= 32

    def write(self, kernel: KernelWriter) -> KernelCode:
        picture, product, tile = _Picture(kernel.computation), Product(kernel.computation), self.tile
        together = (dot := product.dot(self.lanes, kernel.target)).taken
        picture.planar &= together == 1
        strip = dot.left_memory("strip")
        walk, pitch = _walk(picture, strip, self.rows), picture.pitch(self.rows)
        product.pack(kernel, tile.width, together=together, run=walk.loops[-1][0])
        weights = kernel.input(product.step.inputs[1])
        ending = TileEnd(kernel, product, tile, may_hold=True)
        multiply = register_tile(kernel, product.scalar, tile, walk, weights, dot, held=ending.held)
        kernel.share(strip.stored, strip.name, picture.reach(0, self.lines) * pitch + together - 1)

        span = tile.width * self.panels
        bands, column_blocks = blocks(picture.lines, self.lines), -(-picture.filters // span)
        others = bands * picture.groups * column_blocks
        stretches = even_blocks(picture.pixels, picture.stretch(self.rows), others, kernel.target.compute_units)
        stretches = stretches if picture.free else 1
        image, first_line = variable("image", picture.images), variable("band", bands) * self.lines
        group = variable("group", picture.groups)
        panel = variable("column_block", column_blocks) * self.panels + variable("panel", self.panels)
        start = product.packed_offset(kernel, group, panel, Index(), Index())
        pixel = variable("pixel", picture.pixels)
        # A lane that takes several k reads a little past the last line, or past each line of a stretch.
        overrun = -walk.loops[-1][0] % together
        past = f"line * {pitch} + needed * {picture.channels}" if picture.free else f"copied * {pitch}"
        clear = f"for (int k = 0; k < {overrun}; k++) strip[{past} + k] = 0;" * bool(overrun)

        def result(at: Index) -> Position:
            column = group * picture.filters + panel * tile.width + at
            return picture.position(image, first_line + variable("line", self.lines), pixel, column)

        after = f"first + {tile.rows}"
        if picture.free:
            # Stretches are of about one length. The last tile hangs over the end of the line, into padding.
            begin, end = dealt(picture.pixels, tile.rows, stretches, "stretch")
            place = f"""
                const int stretch = part % {stretches}, band = part / {stretches} % {bands};
                const int image = part / {stretches * bands};
                const int begin = {begin}, end = {end};
                if (begin == end) return;
                {_stretch_bounds(picture)}"""
            begin, end, first, offset = "begin", "end", "x", "(first - begin)"
            after = f"({after} < {picture.pixels} ? {after} : {picture.pixels})"
        else:
            # The last tile of a line overlaps the one before it.
            place, last = f"const int band = part % {bands}, image = part / {bands};", picture.pixels - tile.rows
            begin, end, offset = "0", str(picture.pixels), "first"
            first = f"x < {last} ? x : {last}" if picture.pixels % tile.rows else "x"

        body = f"""
            const int item = get_group_id(0), column_block = item % {column_blocks};
            const int group = item / {column_blocks} % {picture.groups}, part = item / {column_blocks * picture.groups};
            {place}
            const int lines = {share(picture.lines, self.lines, "band")};
            const int columns = {share(picture.filters, span, "column_block")};
            const int copied = (lines - 1) * {picture.strides[0]} + {picture.reach(0, 1)};
            {clear * (not picture.free)}
            #pragma nounroll
            for (int line = 0; line < copied; line++) {{
                const int y = {first_line * picture.strides[0] - picture.top} + line;
                {clear * picture.free}
                {self._copy_line(kernel, picture, strip, image, group)}
            }}
            #pragma nounroll
            for (int panel = 0; panel * {tile.width} < columns; panel++) {{
                const int filled = {share("columns", tile.width, "panel", picture.filters)};
                #pragma nounroll
                for (int line = 0; line < lines; line++) {{
                    #pragma nounroll
                    for (int x = {begin}; x < {end}; x += {tile.rows}) {{
                        const int first = {first};
                        const int corner = line * {picture.strides[0] * pitch} + {offset} * {walk.stride};
                        {ending.declaration("sums", tile.rows * tile.width)}
                        {multiply}(strip + corner, {weights.pointer(str(start))}, tile, 0, 1, 0);
                        {ending.rows("pixel", "first", "x", after, result)}
                    }}
                }}
            }}"""
        return kernel.finish(body, picture.images * stretches * others)

    def _copy_line(self, kernel: KernelWriter, picture: _Picture, strip: Memory, image: Index, group: Index) -> str:
        """Line `y` of the source, or padding, into `line` of the strip."""
        planes, unit = (picture.channels, 1) if picture.planar else (1, picture.channels)
        y, plane = variable("y", picture.height), variable("plane", planes)
        padded = picture.padded_width(self.rows)
        start = variable("line", picture.reach(0, self.lines)) * picture.pitch(self.rows) + plane * padded
        # Only where a line is whole in memory can a vector run on from one pixel into the next.
        whole = picture.planar or picture.groups == 1
        lanes = kernel.target.lanes if whole else widest(picture.channels, kernel.target.lanes)
        padding = Product(kernel.computation).padding

        def read(scope: Scope, at: Index) -> Value:
            x, channel = (at, plane) if picture.planar else unflatten(at, (picture.width, picture.channels))
            place = picture.position(image, y, x, group * picture.channels + channel)
            return scope.read(kernel.computation.main.inputs[0], place)

        def pad(first: int | str, end: int | str) -> str:
            def clear(skipped: int) -> Callable[[Scope, Index], None]:
                return lambda scope, at: scope.store(strip, start + skipped + at, padding)

            if isinstance(first, str) or isinstance(end, str):
                return sweep_between(kernel.scope(), str(first), str(end), padded * unit, unit, self.lanes, clear(0))
            return sweep(kernel.scope(), (end - first) * unit, self.lanes, clear(first * unit)) if end > first else ""

        shift = (variable("(-origin)", padded) if picture.free else Index(picture.left)) * unit

        def copy(scope: Scope, at: Index) -> None:
            scope.store(strip, start + shift + at, read(scope, at))

        if picture.free:
            copying = sweep_between(
                kernel.scope(), "origin + low", "origin + high", picture.width * unit, unit, lanes, copy
            )
        else:
            copying = sweep(kernel.scope(), picture.width * unit, lanes, copy)
        bounds: Sequence[int | str] = ("0", "low", "high", "needed")
        first, low, high, end = bounds if picture.free else (0, picture.left, picture.left + picture.width, padded)
        return f"""
            for (int plane = 0; plane < {planes}; plane++) {{
                if (y < 0 || y >= {picture.height}) {{
                    {pad(first, end)}
                    continue;
                }}
                {pad(first, low)}
                {copying}
                {pad(high, end)}
            }}"""


def _stretch_bounds(picture: _Picture) -> str:
    """Declares where in the source the strip starts, and which of its `needed` pixels are not padding."""
    return f"""
        const int origin = begin * {picture.strides[1]} - ({picture.left});
        const int needed = (end - begin - 1) * {picture.strides[1]} + {picture.reach(1, 1)};
        const int low = clamp(-origin, 0, needed), high = clamp({picture.width} - origin, low, needed);"""


def _walk(picture: _Picture, strip: Memory, tile_rows: int) -> Walk:
    (tall, wide), (gap_down, gap), channels = picture.window, picture.dilations, picture.channels
    down = (tall, gap_down * picture.pitch(tile_rows))
    if picture.planar:
        return Walk(strip, picture.strides[1], loops=(down, (wide, gap), (channels, picture.padded_width(tile_rows))))
    along = ((wide * channels, 1),) if gap == 1 else ((wide, gap * channels), (channels, 1))
    return Walk(strip, picture.strides[1] * channels, loops=(down, *along))


@functools.lru_cache(maxsize=256)
def _ranked(computation: Computation, target: Target) -> dict[tuple[int, ...], float]:
    """The fields of the best blocking for each of the best register tiles, with a rough count of cycles, rising."""
    picture, element_bytes = _Picture(computation), Product(computation).element_bytes
    lines, pixels = typical(picture.lines), typical(picture.pixels)

    def line_cycles(tile: Tile) -> float:
        tiles = pixels / tile.rows + 0.5 if picture.free else -(-pixels // tile.rows)
        return tiles * (picture.depth * tile.step_cycles(target) + 30)

    def cycles(each: Strips) -> float:
        stretches = -(-pixels // picture.stretch(each.rows))
        items = typical(picture.images) * picture.groups * -(-lines // each.lines) * stretches
        items *= -(-picture.filters // (each.panels * each.width))
        copied = picture.reach(0, each.lines) * picture.pitch(each.rows)
        item = each.lines * each.panels * line_cycles(each.tile) / stretches + 300
        item += (4 * copied + 3 * picture.depth * each.panels * each.width) / target.lanes
        item *= 1 + 0.1 * (copied * element_bytes > STRIP_BYTES)
        return item * (-(-items // target.compute_units) + (0.2 if fixed else 0.7) * (target.compute_units > 1))

    # With free extents, the work-items seldom come out even among the threads.
    fixed, best = is_fixed(picture.images, picture.lines, picture.pixels), []
    tiles = tiles_for(pixels, target, Product(computation).dot(target.lanes, target))
    for tile in sorted(tiles, key=lambda tile: line_cycles(tile) * -(-picture.filters // tile.width))[:4]:
        across = even_shares(-(-picture.filters // tile.width))
        blockings = [Strips(*tile, down, panels) for down in even_shares(lines) for panels in across]
        best.append(next(each for each in sorted(blockings, key=cycles) if each.fits(computation, target)))
    return {tuple(vars(each).values()): cycles(each) for each in sorted(best, key=cycles)}
