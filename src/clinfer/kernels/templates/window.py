"""A window that slides over each channel alone: depthwise convolution and pooling."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from clinfer.kernels.arithmetic import COMBINING
from clinfer.kernels.computation import Computation, Step
from clinfer.kernels.index import LANE, ZERO, Index, unflatten, variable, vector
from clinfer.kernels.loops import items_wanted
from clinfer.kernels.schedule import Schedule, powers_of_two
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, divides, is_fixed, product, typical, widest
from clinfer.kernels.templates.map import MOST_OVERHANG
from clinfer.kernels.templates.reduction import neutral
from clinfer.kernels.values import Value
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

UNROLLED_TAPS = 11


def _under_window(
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
    conditions, position = _under_window(scope, step, place, tap)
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

    On a CPU a work-item takes `run` whole lines of tiles. Elsewhere it takes one tile.
    """

    name = "window"
    lanes: int
    pixels: int
    run: int
    group: int

    @property
    def items(self) -> int:
        return self.group

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        *outer, width, channels = map(typical, computation.main.shape)
        lanes = _lanes(computation, target, target.lanes)
        if not target.cpu:
            tiles = math.prod(outer) * width * channels // lanes
            pixels = 4 if tiles > 8192 * target.compute_units else 2 if tiles > 1024 * target.compute_units else 1
            return cls(lanes, min(pixels, width), 1, min(128, target.max_group_size))
        pixels = min((7, 4, 6, 5, 3, 2), key=lambda count: (width + -width % count) * (1 + 1 / count))
        run = math.prod(outer) // items_wanted(product(computation.main.shape[:-2]), target.compute_units, 4)
        return cls(lanes, min(pixels, width), max(run, 4096 // (width * channels), 1), 1)

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        lines = typical(product(computation.main.shape[:-2]))
        spread = {"run": powers_of_two(1, lines)} if target.cpu else {"group": powers_of_two(32, 512)}
        return {"pixels": (1, 2, 4, 7, 8, 14), **spread, "lanes": powers_of_two(1, target.lanes)}

    def fits(self, computation: Computation, target: Target) -> bool:
        small = self.pixels <= 16 and self.run * self.group <= MOST_OVERHANG
        return small and self.lanes in (1, 2, 4, 8, 16) and self.group <= target.max_group_size

    def write(self, kernel: KernelWriter) -> KernelCode:
        *outer, width, channels = kernel.computation.main.shape
        lanes = _lanes(kernel.computation, kernel.target, self.lanes)
        lines, tiles, vectors = product(outer), blocks(width, self.pixels), blocks(channels, lanes)
        tile = self._tile(kernel, lanes)
        if kernel.target.cpu:
            # With few pixels, threads keep to the channels that they had in the product before.
            pixels = lines * width
            deep = is_fixed(channels) and 7 * typical(pixels) < channels
            parts = min(kernel.target.compute_units, vectors) if deep and self.group == 1 else 1
            runs, share = blocks(lines, self.run * self.group), blocks(vectors, parts)
            item, part = (
                (f"get_global_id(0) % {runs}", f"get_global_id(0) / {runs}") if parts > 1 else ("get_global_id(0)", 0)
            )
            body = f"""
                const int first = {item} * {self.run}, start = {part} * {share};
                for (int line = first; line < first + {self.run} && line < {lines}; line++) {{
                    for (int tile = 0; tile < {tiles}; tile++) {{
                        for (int channel = start; channel < start + {share} && channel < {vectors}; channel++) {{
                            {tile}
                        }}
                    }}
                }}"""
            return kernel.finish(body, runs * parts, self.group)
        body = f"""
            const int item = get_global_id(0);
            const int channel = item % {vectors}, tile = item / {vectors} % {tiles}, line = item / {vectors * tiles};
            if (line >= {lines}) return;
            {tile}"""
        return kernel.finish(body, blocks(lines * tiles * vectors, self.group), self.group)

    def _tile(self, kernel: KernelWriter, lanes: int) -> str:
        step, operands = kernel.computation.main, kernel.computation.operands
        *outer, width, channels = step.shape
        pooling = step.op == "pool"
        window = step.attr("window") if pooling else operands[1].shape[:-2]
        combiner = step.attr("combiner") if pooling else "sum"
        padding = neutral(combiner, step.dtype)
        image, *place = unflatten(variable("line", product(outer)), outer)
        first = variable("tile", blocks(width, self.pixels)) * self.pixels
        outside = kernel.scope(lanes)
        channel = vector("channel", channels // lanes, lanes)
        if not divides(lanes, channels):
            start = f"channel < {channels // lanes} ? channel * {lanes} : {channels - lanes}"
            channel = outside.coordinate(start, channels - lanes + 1) + variable(LANE, lanes)
        source = channel // (channels // operands[0].shape[-1])

        unrolled = window[-1] if window[-1] <= UNROLLED_TAPS else 1
        passes = math.prod(window) // unrolled
        # A CPU skips a line of padding by a branch. A GPU loads all the same, so that the loads go out together.
        line = kernel.scope(lanes)
        clear = _under_window(line, step, place, unflatten(variable("pass", passes) * unrolled, window))[0]
        taps = line.inner()
        taps.certain = frozenset(clear if kernel.target.cpu else ())
        # Pixels past the end are computed and dropped. Claiming some padding makes their loads checked.
        *pads, (before, after) = step.attr("pads")
        overhangs = not (first + (self.pixels - 1)).below(width)
        checked = step._replace(attrs=(*step.attrs, ("pads", (*pads, (before, after + overhangs)))))
        for column in range(unrolled):
            tap = unflatten(variable("pass", passes) * unrolled + column, window)
            for pixel in range(self.pixels):
                seen = read_under_window(taps, checked, image, (*place, first + pixel), tap, source, padding)
                total = Value(f"totals[{pixel}]", padding.scalar, lanes)
                if pooling:
                    taps.lines.append(f"{total} = {taps.apply(COMBINING[combiner], total, seen)};")
                else:
                    taps.lines.append(f"{total} += {seen} * {taps.read(step.inputs[1], (*tap, ZERO, channel))};")

        total = Value("totals[pixel]", padding.scalar, lanes)
        at = first + variable("pixel", self.pixels)
        return f"""
            {outside}
            {total.type} totals[{self.pixels}] = {{{", ".join([padding.spread(lanes).text] * self.pixels)}}};
            #pragma {"unroll" if passes <= 7 and not kernel.target.cpu else "nounroll"}
            for (int pass = 0; pass < {passes}; pass++) {{
                {line}
                {f"if (!({' & '.join(sorted(taps.certain))})) continue;" * bool(taps.certain)}
                {taps}
            }}
            #pragma unroll
            for (int pixel = 0; pixel < {self.pixels}; pixel++) {{
                if ({at} < {width}) {{
                    {kernel.scope(lanes).finish((image, *place, at, channel), total)}
                }}
            }}"""
