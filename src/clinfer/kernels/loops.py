"""Loops that several templates need."""

import itertools
import math
from collections.abc import Callable

from clinfer.kernels.index import LANE, Index, variable, vector
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import Size, blocks, divides, is_fixed
from clinfer.targets.target import Target


def unrolled(name: str, count: int) -> str:
    """The head of a loop that the compiler must unroll, so that the arrays it indexes can be registers."""
    return f"#pragma unroll\nfor (int {name} = 0; {name} < {count}; {name}++)"


def zeroed(target: Target, kind: str, name: str, *shape: int) -> str:
    """Declares a private array of zeros."""
    declaration = f"{kind} {name}{''.join(f'[{extent}]' for extent in shape)}"
    if target.addressable_registers:
        return f"{declaration} = {{0}};"
    places = itertools.product(*map(range, shape))
    return f"{declaration};\n" + " ".join(f"{name}{''.join(f'[{at}]' for at in place)} = 0;" for place in places)


def share(extent: Size | str, block: int, which: str, whole: Size | None = None) -> str:
    """How many elements of an extent a block has. An extent given as text is a run of blocks out of `whole`."""
    known = whole if isinstance(extent, str) else extent
    if known is not None and divides(block, known):
        return str(block)
    if known is not None and is_fixed(known) and known < block:
        return str(known)
    return f"{extent} - {which} * {block} < {block} ? {extent} - {which} * {block} : {block}"


def even_shares(count: int) -> list[int]:
    """Sizes of block that divide a count with little left over, and a few small ones."""
    parts = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512, 2048)
    return sorted({-(-count // each) for each in parts} | {min(count, few) for few in (1, 2, 4, 8)})


def even_blocks(extent: Size, most: int, others: Size, threads: int) -> Size:
    """Into how many blocks to deal a free extent, so that threads finish together. Each makes `others` work-items."""
    unit = threads // math.gcd(threads, others) if is_fixed(others) and others < 4 * threads else 1
    return blocks(extent, most * unit) * unit


def dealt(extent: Size, tile: int, count: Size, which: str) -> tuple[str, str]:
    """Where a block begins and ends, if `count` of them share an extent's tiles evenly. It may have none."""
    begin, end = (
        f"(int)(({block} * {blocks(extent, tile)} + {count - 1}) / {count}) * {tile}"
        for block in (f"(long){which}", f"({which} + 1L)")
    )
    return begin, end


def items_wanted(count: Size, threads: int, each: int) -> int:
    """How many work-items a typical count should make. A free one makes more, since it may turn out smaller."""
    return threads * each * (1 if is_fixed(count) else 4)


def sweep(
    outer: Scope,
    extent: Size,
    lanes: int,
    body: Callable[[Scope, Index], object],
    block: tuple[str, int] | None = None,
    unroll: bool = False,
) -> str:
    """Takes one work-item over an extent in vectors, and over what is left in narrower ones.

    With `block`, over one block of the extent: the variable that holds its length, and its greatest length, which
    the lanes must divide. `unroll` holds only if all blocks are whole.
    """
    count, most = block or (str(extent), extent)
    parts = []
    if not is_fixed(extent) or extent >= lanes:
        scope = outer.inner(lanes)
        body(scope, vector("at", most // lanes, lanes))
        pragma = "#pragma unroll\n" * (unroll and divides(most, extent))
        parts.append(f"{pragma}for (int at = 0; at < {count} / {lanes}; at++) {{\n{scope}\n}}")
    if divides(lanes, extent):
        return parts[0]
    if not is_fixed(extent):
        scope = outer.inner(1)
        body(scope, variable("at", most))
        return f"{parts[0]}\nfor (int at = {count} / {lanes} * {lanes}; at < {count}; at++) {{\n{scope}\n}}"
    start = variable(f"({count} / {lanes})", -(-most // lanes)) * lanes if block else Index(extent - extent % lanes)
    for width in (width for width in (8, 4, 2, 1) if extent % lanes & width):
        scope = outer.inner(width)
        body(scope, start + variable(LANE, width))
        parts.append(f"if ({count} % {lanes}) {{\n{scope}\n}}" if block else f"{{\n{scope}\n}}")
        start += width
    return "\n".join(parts)


def sweep_between(
    outer: Scope, first: str, end: str, extent: Size, unit: int, lanes: int, body: Callable[[Scope, Index], object]
) -> str:
    """`sweep` over a part of an extent that is known only when the kernel runs. Its ends count in `unit` elements."""
    aligned = math.gcd(unit, lanes)
    loops = [f"int at = ({first}) * {unit // aligned};"]
    for width in sorted({lanes, aligned}, reverse=True):
        scope, step = outer.inner(width), width // aligned
        body(scope, variable("at", extent // aligned - step + 1) * aligned + variable(LANE, width))
        loops.append(f"for (; at <= ({end}) * {unit // aligned} - {step}; at += {step}) {{\n{scope}\n}}")
    return "\n".join(["{", *loops, "}"])
