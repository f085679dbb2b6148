"""A window that slides over each channel alone: depthwise convolution and pooling."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from clinfer.kernels import window_reductions
from clinfer.kernels.arithmetic import COMBINING
from clinfer.kernels.computation import Computation, Step
from clinfer.kernels.dot_products import Dot
from clinfer.kernels.hoisting import kept_loop
from clinfer.kernels.index import LANE, ZERO, Index, Position, flatten, unflatten, variable, vector
from clinfer.kernels.loops import items_wanted, unrolled
from clinfer.kernels.prefetch import is_far, per_line, prefetch
from clinfer.kernels.schedule import Schedule, power_of_two_within, powers_of_two
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, divides, is_fixed, product, typical, widest
from clinfer.kernels.templates.map import MOST_OVERHANG
from clinfer.kernels.templates.reduction import neutral
from clinfer.kernels.texels import can_sample
from clinfer.kernels.values import Value, literal
from clinfer.kernels.window_products import MultiplyingWindow, pointwise
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

UNROLLED_TAPS = 11


def under_window(
    scope: Scope, step: Step, place: Sequence[Index], tap: Sequence[Index]
) -> tuple[list[str], list[Index]]:
    """The conditions for a tap to be clear of the padding, and where it is. `place` may cover only the first axes."""
    conditions, position = [], []
    extents = scope.steps[step.inputs[0]].shape[1:-1]
    axes = zip(place, tap, extents, step.attr("strides"), step.attr("dilations"), step.attr("pads"), strict=False)
    for at, offset, extent, stride, dilation, (before, after) in axes:
        wanted = at * stride + offset * dilation - before
        tests, safe = ([], wanted) if before == after == 0 else scope.checked(wanted, extent)
        conditions += tests
        position.append(safe)
    return conditions, position


def read_under_window(
    scope: Scope, step: Step, image: Index, place: Sequence[Index], tap: Sequence[Index], channel: Index, padding: Value
) -> Value:
    """What one tap of a convolution's or pool's window sees when the window is at `place`."""
    conditions, position = under_window(scope, step, place, tap)
    return scope.either(conditions, scope.read(step.inputs[0], (image, *position, channel)), padding)


def _lanes(computation: Computation, target: Target, most: int) -> int:
    """On a CPU the lanes need not divide the channels: the last vector then overlaps the one before it."""
    channels = computation.main.shape[-1]
    if target.cpu and is_fixed(channels) and channels == computation.operands[0].shape[-1]:
        return min(most, 1 << (channels.bit_length() - 1))
    return widest(channels, most)


@dataclass(frozen=True)
class Window(Schedule):
    """The schedule of a depthwise convolution or a pool.

    A tile is `pixels` neighbours along the last spatial axis, which share their loads, by `lanes` channels.

    On a CPU a work-item takes `run` whole lines of tiles. Elsewhere it takes one tile. With `sampled`, the input comes
    through the texture cache. On a GPU, a reduction of each line may follow (`window_reductions.py`), or a pointwise
    convolution, for which a work-group takes `run` tiles (`window_products.py`).
    """

    name = "window"
    switches = ("sampled",)
    lanes: int
    pixels: int
    run: int
    group: int
    sampled: int = 0

    @property
    def items(self) -> int:
        return self.group

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        *outer, width, channels = map(typical, computation.main.shape)
        lanes = _lanes(computation, target, target.lanes)
        if not target.fast_local_memory:
            return cls._for_mobile(computation, target)
        if pointwise(computation) is not None:
            return cls._before_product(computation, target, lanes)
        if not target.cpu:
            tiles = math.prod(outer) * width * channels // lanes
            pixels = 4 if tiles > 8192 * target.compute_units else 2 if tiles > 1024 * target.compute_units else 1
            group = min(128, target.max_group_size)
            if window_reductions.reductions(computation):  # So that a team has a line in one turn.
                pixels = max(pixels, power_of_two_within(blocks(width, max(group // 4, 1)), 1, 4))
            return cls(lanes, min(pixels, width), 1, group)
        pixels = min((7, 4, 6, 5, 3, 2), key=lambda count: (width + -width % count) * (1 + 1 / count))
        run = math.prod(outer) // items_wanted(product(computation.main.shape[:-2]), target.compute_units, 4)
        return cls(lanes, min(pixels, width), max(run, 4096 // (width * channels), 1), 1)

    @classmethod
    def _before_product(cls, computation: Computation, target: Target, lanes: int) -> Self:
        """Each work-group reads all the weights, so there is one for each compute unit, with one tile for each item."""
        *outer, width, channels = map(typical, computation.main.shape)
        group = min(target.max_group_size, 512, target.local_memory // 128)
        runs = {each: blocks(math.prod(outer) * blocks(width, each), target.compute_units) for each in (1, 2, 4)}
        pixels = next((each for each in (1, 2) if runs[each] * channels // lanes <= group), 4)
        longest = min(runs[pixels], target.local_memory // (4 * pixels * channels), 256)
        shorter = (cls(lanes, pixels, run, group) for run in range(longest, 0, -1))
        return next((each for each in shorter if each.fits(computation, target)), cls(lanes, 1, 1, group))

    @classmethod
    def _for_mobile(cls, computation: Computation, target: Target) -> Self:
        """Loads bound it, so it takes 16 bytes at a time, and the widest tile that the registers and the work allow."""
        step, costs = computation.main, target.mobile
        plain = cls(_lanes(computation, target, 4), 1, 1, min(costs.group, target.max_group_size))
        if replace(plain, sampled=1).fits(computation, target):
            plain = replace(plain, sampled=1)
        elif computation.is_half(step.inputs[0]) and costs.registers >= 64:
            plain = replace(plain, lanes=_lanes(computation, target, 8))
        taps, stride = min(_window(computation)[-1], UNROLLED_TAPS), step.attr("strides")[-1]
        plenty = typical(step.size) // (plain.lanes * 2 * costs.resident * target.compute_units)

        def suits(pixels: int) -> bool:
            registers = plain.lanes * (pixels + ((pixels - 1) * stride + taps) / 2) + 5 * pixels + 4 * stride + 12
            return pixels <= min(plenty, typical(step.shape[-2])) and registers <= costs.registers

        return replace(plain, pixels=next(filter(suits, (4, 2)), 1))

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        lines = typical(product(computation.main.shape[:-2]))
        spread = {"run": powers_of_two(1, lines)} if target.cpu else {"group": powers_of_two(32, 512)}
        spread |= {} if pointwise(computation) is None else {"run": [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96]}
        lanes = powers_of_two(1, target.lanes if target.fast_local_memory else 8)
        return {"pixels": (1, 2, 4, 7, 8, 14), **spread, "lanes": lanes} | (
            {"sampled": (0, 1)} if target.buffer_images else {}
        )

    def fits(self, computation: Computation, target: Target) -> bool:
        if self.sampled and not (can_sample(computation, target) and _lanes(computation, target, self.lanes) == 4):
            return False
        lanes = _lanes(computation, target, self.lanes)
        if window_reductions.local_bytes(computation, lanes, self.group) > target.local_memory:
            return False
        if (multiplying := self._multiplying(computation, lanes)) and multiplying.local_bytes > target.local_memory:
            return False
        small = self.pixels <= 16 and self.run * self.group <= MOST_OVERHANG
        return small and self.lanes in (1, 2, 4, 8, 16) and self.group <= target.max_group_size

    def _multiplying(self, computation: Computation, lanes: int) -> MultiplyingWindow | None:
        if (number := pointwise(computation)) is None:
            return None
        return MultiplyingWindow(computation, number, lanes, self.pixels, self.run, self.group)

    def write(self, kernel: KernelWriter) -> KernelCode:
        *outer, width, channels = kernel.computation.main.shape
        lanes = _lanes(kernel.computation, kernel.target, self.lanes)
        lines, tiles, vectors = product(outer), blocks(width, self.pixels), blocks(channels, lanes)
        first = variable("tile", tiles) * self.pixels
        if self.sampled:
            kernel.sample()
        if multiplying := self._multiplying(kernel.computation, lanes):
            return multiplying.write(kernel, _sums(kernel, lanes, first, self.pixels)[0])
        if window_reductions.reductions(kernel.computation):
            sums, total, _ = _sums(kernel, lanes, first, self.pixels)
            return window_reductions.ReducingWindow(kernel, lanes, self.pixels, self.group, sums, total.scalar).write()
        if kernel.target.cpu:
            # With few pixels, threads keep to the channels that they had in the product before.
            pixels = lines * width
            deep = is_fixed(channels) and 7 * typical(pixels) < channels
            parts = min(kernel.target.compute_units, vectors) if deep and self.group == 1 else 1
            runs, share = blocks(lines, self.run * self.group), blocks(vectors, parts)
            item, part = (
                (f"get_global_id(0) % {runs}", f"get_global_id(0) / {runs}") if parts > 1 else ("get_global_id(0)", 0)
            )

            def over_channels(tile: str) -> str:
                return f"""
                    for (int channel = start; channel < start + {share} && channel < {vectors}; channel++) {{
                        {tile}
                    }}"""

            if is_fixed(width):
                tile = over_channels(_tile(kernel, lanes, first, self.pixels))
                line = f"for (int tile = 0; tile < {tiles}; tile++) {{\n{tile}\n}}"
            else:
                line = self._free_line(kernel, lanes, over_channels)
            body = f"""
                const int first = {item} * {self.run}, start = {part} * {share};
                for (int line = first; line < first + {self.run} && line < {lines}; line++) {{
                    {line}
                }}"""
            return kernel.finish(body, runs * parts, self.group)
        body = f"""
            const int item = get_global_id(0);
            const int channel = item % {vectors}, tile = item / {vectors} % {tiles}, line = item / {vectors * tiles};
            if (line >= {lines}) return;
            {_tile(kernel, lanes, first, self.pixels)}"""
        return kernel.finish(body, blocks(lines * tiles * vectors, self.group), self.group)

    def _free_line(self, kernel: KernelWriter, lanes: int, over_channels: Callable[[str], str]) -> str:
        """A line of free width: whole tiles where no window touches the padding, and single pixels elsewhere."""
        computation, pixels = kernel.computation, self.pixels
        step, width, extent = computation.main, computation.main.shape[-2], computation.operands[0].shape[-2]
        stride, before = step.attr("strides")[-1], step.attr("pads")[-1][0]
        reach = (_window(computation)[-1] - 1) * step.attr("dilations")[-1] + 1
        return f"""
            const int low = ({before} + {stride - 1}) / {stride};
            const int high = min(({extent} + {before} - {reach} + {stride}) / {stride}, {width});
            for (int next = 0; next < {width};) {{
                if (next >= low && next < high && high - low >= {pixels}) {{
                    // The last tile overlaps the one before it.
                    const int x = next < high - {pixels} ? next : high - {pixels};
                    {over_channels(_tile(kernel, lanes, variable("x", width), pixels, clear=True))}
                    next = x + {pixels};
                }} else {{
                    const int x = next++;
                    {over_channels(_tile(kernel, lanes, variable("x", width), 1))}
                }}
            }}"""


def _window(computation: Computation) -> Sequence[int]:
    step = computation.main
    return step.attr("window") if step.op == "pool" else computation.operands[1].shape[:-2]


def _prefetch_next(kernel: KernelWriter, lanes: int, corner: Position, pixels: int) -> str:
    """Each vector of channels asks for its share of the next tile: of the lines that are new to it, and of its result.

    A tile reads and writes many short runs at once, which the processor does not foresee.
    """
    computation = kernel.computation
    step, (image, *place, x) = computation.main, corner
    if len(place) > 1 or pixels == 1:
        return ""
    streams = [(kernel.output(number), step, corner, 1) for number, _ in computation.outputs[:1]]
    if (source := computation.operands[0]).op == "input":
        (*down, stride), (*above, before) = step.attr("strides"), (each for each, _ in step.attr("pads"))
        reach = (_window(computation)[0] - 1) * step.attr("dilations")[0]
        new = range(max(reach + 1 - down[0], 0), reach + 1) if place else (0,)
        for line in new:
            y = [at * down[0] + line - above[0] for at in place]
            streams.append((kernel.input(step.inputs[0]), source, (image, *y, x * stride + before), stride))
    lines = []
    for memory, tensor, position, stride in streams:
        share, start = pixels * stride * lanes, flatten((*position, ZERO), tensor.shape)
        if is_far(kernel, memory, tensor.size):
            lines += [
                prefetch(memory, f"{start} + channel * {share} + {at}", 1) for at in range(0, share, per_line(memory))
            ]
    return "\n".join(lines)


def _tile(kernel: KernelWriter, lanes: int, first: Index, pixels: int, clear: bool = False) -> str:
    """So many pixels from `first` on. If `clear`, they and their windows are known to lie inside the line."""
    sums, total, position = _sums(kernel, lanes, first, pixels, clear)
    width, target = kernel.computation.main.shape[-2], kernel.target
    # A desktop GPU's compiler moves the sums under a needless test, and keeps all their operands in registers.
    clear |= position[-2].below(width) and target.fast_local_memory and not target.cpu
    return f"""
        {sums}
        #pragma unroll
        for (int pixel = 0; pixel < {pixels}; pixel++) {{
            if ({1 if clear else f"{position[-2]} < {width}"}) {{
                {kernel.scope(lanes).finish(position, total)}
            }}
        }}"""


def _accumulate(scope: Scope, total: Value, seen: Value, weight: Value) -> str:
    """A CPU's product of halves takes the place of a slower one of whole words, where one factor's upper half is 0."""
    computation, instruction = scope.writer.computation, scope.writer.target.pair_product
    is_short = total.scalar == "int" and all(computation.fits(each, "int16") for each in computation.main.inputs)
    if not (instruction and is_short and 4 <= total.lanes <= scope.writer.target.lanes):
        return f"{total} += {seen} * {weight};"
    if computation.bounds(computation.main.inputs[0])[0] < 0:
        weight = scope.named(weight._replace(text=f"{weight} & 0xffff"))
    return Dot(instruction, 2, "short").add(total, seen, weight.spread(total.lanes))


def _sums(
    kernel: KernelWriter, lanes: int, first: Index, pixels: int, clear: bool = False
) -> tuple[str, Value, Position]:
    """The statements that fill `totals`, and the value and position of the one that `pixel` counts."""
    step, operands = kernel.computation.main, kernel.computation.operands
    *outer, width, channels = step.shape
    pooling = step.op == "pool"
    window = _window(kernel.computation)
    combiner = step.attr("combiner") if pooling else "sum"
    nothing, fill = neutral(combiner, step.dtype), dict(step.attrs).get("fill")
    padding = literal(fill, nothing.scalar) if fill else nothing
    image, *place = unflatten(variable("line", product(outer)), outer)
    outside = kernel.scope(lanes)
    channel = vector("channel", channels // lanes, lanes)
    if not divides(lanes, channels):
        start = f"channel < {channels // lanes} ? channel * {lanes} : {channels - lanes}"
        channel = outside.coordinate(start, channels - lanes + 1) + variable(LANE, lanes)
    source = channel // (channels // operands[0].shape[-1])

    columns = window[-1] if window[-1] <= UNROLLED_TAPS else 1
    passes = math.prod(window) // columns
    # A CPU skips a line of padding by a branch. A GPU loads all the same, so that the loads go out together.
    line = kernel.scope(lanes)
    in_picture = under_window(line, step, place, unflatten(variable("pass", passes) * columns, window))[0]
    taps = line.inner()
    taps.certain = frozenset(in_picture if kernel.target.cpu and not fill else ())
    # Pixels past the end are computed and dropped. Claiming some padding makes their loads checked.
    *pads, (before, after) = step.attr("pads")
    overhangs = not (first + (pixels - 1)).below(width)
    checked = step._replace(attrs=(*step.attrs, ("pads", (*pads, (before, after + overhangs)))))
    for column in range(columns):
        tap = unflatten(variable("pass", passes) * columns + column, window)
        for pixel in range(pixels):
            if clear:
                conditions, position = under_window(taps, step, place, tap)
                along = (first + pixel) * step.attr("strides")[-1] + tap[-1] * step.attr("dilations")[-1] - before
                seen = taps.either(conditions, taps.read(step.inputs[0], (image, *position, along, source)), padding)
            else:
                seen = read_under_window(taps, checked, image, (*place, first + pixel), tap, source, padding)
            total = Value(f"totals[{pixel}]", padding.scalar, lanes)
            if pooling:
                taps.lines.append(f"{total} = {taps.apply(COMBINING[combiner], total, seen)};")
            else:
                taps.lines.append(_accumulate(taps, total, seen, taps.read(step.inputs[1], (*tap, ZERO, channel))))

    total = Value("totals[pixel]", padding.scalar, lanes)
    at = first + variable("pixel", pixels)
    skip = f"if (!({' & '.join(sorted(taps.certain))})) continue;" * bool(taps.certain)
    loop = f"""
        #pragma {"unroll" if passes <= 7 and not kernel.target.cpu else "nounroll"}
        for (int pass = 0; pass < {passes}; pass++) {{
            {line}
            {skip}
            {taps}
        }}"""
    start = f" = {{{', '.join([nothing.spread(lanes).text] * pixels)}}};"
    if not kernel.target.addressable_registers:
        start = f";\n{unrolled('pixel', pixels)} totals[pixel] = {nothing};"
    if not kernel.target.fast_local_memory:
        loop = kept_loop("pass", passes, f"{line}\n{taps}")
    sums = f"""
        {outside}
        {_prefetch_next(kernel, lanes, (image, *place, first + pixels), pixels) if kernel.target.cpu else ""}
        {total.type} totals[{pixels}]{start}
        {loop}"""
    return sums, total, (image, *place, at, channel)
