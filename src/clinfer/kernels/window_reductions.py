"""Reductions of a window's result in the window's own kernel, on a GPU: along each line, or across the channels."""

from dataclasses import dataclass

from clinfer.kernels.arithmetic import COMBINING
from clinfer.kernels.computation import Computation
from clinfer.kernels.index import ZERO, Index, Position, unflatten, variable, vector
from clinfer.kernels.loops import unrolled
from clinfer.kernels.movement import with_axis
from clinfer.kernels.schedule import power_of_two_within
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, is_fixed, product, typical
from clinfer.kernels.templates.reduction import across_lanes, neutral
from clinfer.kernels.values import Value
from clinfer.kernels.writer import BARRIER, KernelCode, KernelWriter

SHARES = 8
"""A pixel's channels are combined in so many shares first."""


def reductions(computation: Computation) -> list[int]:
    return [number for number, step in enumerate(computation.steps) if step.op == "reduce"]


def reduces_channels(computation: Computation) -> bool:
    last = len(computation.main.shape) - 1
    return any(last in computation.steps[number].attr("axes") for number in reductions(computation))


def local_bytes(computation: Computation, lanes: int, pixels: int, group: int) -> int:
    """At most."""
    floats = 2 * pixels * group if reduces_channels(computation) else lanes * group
    return 4 * floats + 256 if reductions(computation) else 0


def place_in_tile(computation: Computation, lanes: int, pixels: int, pixel: Index | int) -> Position:
    """By the variables `line`, `tile` and `channel`."""
    *outer, width, channels = computation.main.shape
    at = variable("tile", blocks(width, pixels)) * pixels + pixel
    return (*unflatten(variable("line", product(outer)), outer), at, vector("channel", channels // lanes, lanes))


@dataclass(frozen=True)
class ReducingWindow:
    """The writer of such a kernel. Given `line`, `tile` and `channel`, the statements `sums` fill `totals`."""

    kernel: KernelWriter
    lanes: int
    pixels: int
    group: int
    sums: str
    scalar: str

    def write(self) -> KernelCode:
        return self._across_channels() if reduces_channels(self.kernel.computation) else self._along_lines()

    def _place(self, pixel: Index | int) -> Position:
        return place_in_tile(self.kernel.computation, self.lanes, self.pixels, pixel)

    def _scope_at(self, position: Position, total: str, axis: int) -> Scope:
        computation, scope = self.kernel.computation, self.kernel.scope(self.lanes)
        scope.settle(position, dict.fromkeys(reductions(computation), with_axis(position, axis, ZERO)))
        scope.define(computation.anchor, scope.named(Value(total, self.scalar, self.lanes)))
        return scope

    def _along_lines(self) -> KernelCode:
        """A team takes one vector of channels along one line. Nothing follows the reduction."""
        kernel, (*outer, width, channels) = self.kernel, self.kernel.computation.main.shape
        (number,), vectors, tiles = reductions(kernel.computation), channels // self.lanes, blocks(width, self.pixels)
        step, rows, axis = kernel.computation.steps[number], product(outer) * vectors, len(outer)
        team = power_of_two_within(typical(tiles), 1, max(self.group // 4, 1))
        teams, combine = self.group // team, COMBINING[step.attr("combiner")]
        total, theirs = (Value(name, "float", self.lanes) for name in ("reduced", "theirs"))
        kernel.share("float", "shared", self.group, lanes=self.lanes)

        position = self._place(variable("pixel", self.pixels))
        # Only the stores are under a condition. Compilers would move the sums there too, far from their loads.
        safe, start = kernel.scope(), neutral(step.attr("combiner"), step.dtype)
        tests, inside = safe.checked(position[axis], width)
        element = self._scope_at(with_axis(position, axis, inside), "totals[pixel]", axis)
        added = element.apply(combine, total, element.either(tests, element.read(step.inputs[0], position), start))
        stores = element.inner()
        stores.write_outputs(self._is_whole)
        result = kernel.scope(self.lanes)
        result.settle(position, {number: with_axis(position, axis, ZERO)})
        result.define(number, total)
        result.write_outputs(lambda each: not self._is_whole(each))
        has_tile = f"tile < {tiles} && member < {team} && row < {rows}"
        over_tiles = f"for (int tile = member; {has_tile}; tile += {team})"
        if is_fixed(tiles) and tiles <= team:
            over_tiles = f"const int tile = member;\nif ({has_tile})"
        body = f"""
            const int item = get_local_id(0), member = item / {teams};
            const int row = get_group_id(0) * {teams} + item % {teams};
            const int own = row % {vectors}, line = row / {vectors};
            {total.type} {total} = {start};
            {over_tiles} {{
                // If this were known not to change, all the weights would be kept in registers around the loop.
                const int channel = own + (tile == INT_MAX - 1);
                {self.sums}
                {unrolled("pixel", self.pixels)} {{
                    {safe}
                    {element}
                    {total} = {added};
                    if ({" & ".join(tests) or 1}) {{
                        {stores}
                    }}
                }}
            }}
            shared[item] = {total};
            {BARRIER}
            if (member == 0 && row < {rows}) {{
                const int channel = own;
                {unrolled("other", team - 1)} {{
                    const {total.type} theirs = shared[item + (other + 1) * {teams}];
                    {total} = {result.apply(combine, total, theirs)};
                }}
                {result}
            }}"""
        return kernel.finish(body, blocks(rows, teams), self.group)

    def _is_whole(self, number: int) -> bool:
        computation = self.kernel.computation
        return computation.steps[number].size == computation.main.size

    def _across_channels(self) -> KernelCode:
        """A team takes all the channels of one tile, which stay in its registers."""
        kernel, (*outer, width, channels) = self.kernel, self.kernel.computation.main.shape
        vectors, tiles, axis = channels // self.lanes, blocks(width, self.pixels), len(outer) + 1
        teams, count, shares = self.group // vectors, product(outer) * tiles, min(SHARES, vectors)
        kernel.share("float", "mine", self.pixels * self.group)
        kernel.share("float", "shares", self.pixels * teams * shares)
        safe, scopes = kernel.scope(), []
        for pixel in range(self.pixels):
            position = self._place(pixel)
            inside = with_axis(position, axis - 1, safe.clamped(position[-2], width))
            scopes.append(self._scope_at(inside, f"totals[{pixel}]", axis))

        statements = [self._reduce(number, scopes, vectors, teams, shares) for number in reductions(kernel.computation)]
        for pixel, scope in enumerate(scopes):
            each, once = scope.inner(), scope.inner()
            each.write_outputs(self._is_whole)
            once.write_outputs(lambda number: not self._is_whole(number))
            statements.append(f"""
                {scope}
                if (works && {self._place(pixel)[-2]} < {width}) {{
                    {each}
                    if (channel == 0) {{
                        {once}
                    }}
                }}""")
        tails = "\n".join(statements)
        body = f"""
            const int item = get_local_id(0), channel = item % {vectors}, which = min(item / {vectors}, {teams - 1});
            const int wanted = get_group_id(0) * {teams} + which, works = item < {teams * vectors} && wanted < {count};
            // Spare work-items repeat the last tile, as all must reach the barriers.
            const int own = wanted < {count} ? wanted : {count - 1}, tile = own % {tiles}, line = own / {tiles};
            {self.sums}
            {safe}
            {tails}"""
        return kernel.finish(body, blocks(count, teams), self.group)

    def _reduce(self, number: int, scopes: list[Scope], vectors: int, teams: int, shares: int) -> str:
        """Statements after which each pixel's scope knows the reduction."""
        step, statements = self.kernel.computation.steps[number], []
        combiner, first = step.attr("combiner"), f"which * {shares * self.pixels}"
        for pixel, scope in enumerate(scopes):
            element = scope.read(step.inputs[0], ()).spread(self.lanes)
            own = across_lanes(scope, scope.named(element), combiner)
            statements.append(f"{scope}\nmine[{pixel * self.group} + item] = {own};")
            scope.lines = []
            parts = (self._fresh(scope, f"shares[{first} + {pixel * shares + share}]") for share in range(shares))
            scope.define(number, scope.total(parts, combiner))
        total, theirs = Value("reduced", "float"), Value("theirs", "float")
        deposits = "\n".join(statements)
        return f"""
            {deposits}
            {BARRIER}
            for (int task = channel; task < {shares * self.pixels} && item < {teams * vectors}; task += {vectors}) {{
                float reduced = {neutral(combiner, step.dtype)};
                {unrolled("turn", blocks(vectors, shares))} {{
                    const int other = turn * {shares} + task % {shares};
                    if (other < {vectors}) {{
                        const float theirs = mine[task / {shares} * {self.group} + which * {vectors} + other];
                        reduced = {scopes[0].apply(COMBINING[combiner], total, theirs)};
                    }}
                }}
                shares[{first} + task] = reduced;
            }}
            {BARRIER}"""

    def _fresh(self, scope: Scope, text: str) -> Value:
        """Not through `named`, which would remember what the same memory held for an earlier reduction."""
        name = self.kernel.fresh_name("v")
        scope.lines.append(f"const float {name} = {text};")
        return Value(name, "float")
