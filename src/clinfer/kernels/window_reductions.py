"""A reduction of each line of a window's result, in the window's own kernel on a GPU."""

from dataclasses import dataclass

from clinfer.kernels.arithmetic import COMBINING
from clinfer.kernels.computation import Computation
from clinfer.kernels.index import ZERO, Index, Position, unflatten, variable, vector
from clinfer.kernels.loops import unrolled
from clinfer.kernels.movement import with_axis
from clinfer.kernels.schedule import power_of_two_within
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, is_fixed, product, typical
from clinfer.kernels.templates.reduction import neutral
from clinfer.kernels.values import Value
from clinfer.kernels.writer import BARRIER, KernelCode, KernelWriter


def reductions(computation: Computation) -> list[int]:
    return [number for number, step in enumerate(computation.steps) if step.op == "reduce"]


def local_bytes(computation: Computation, lanes: int, group: int) -> int:
    """At most."""
    return 4 * lanes * group + 256 if reductions(computation) else 0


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

    def _scope_at(self, position: Position, total: str, axis: int) -> Scope:
        computation, scope = self.kernel.computation, self.kernel.scope(self.lanes)
        scope.settle(position, dict.fromkeys(reductions(computation), with_axis(position, axis, ZERO)))
        scope.define(computation.anchor, scope.named(Value(total, self.scalar, self.lanes)))
        return scope

    def write(self) -> KernelCode:
        """A team takes one vector of channels along one line. Nothing follows the reduction."""
        kernel, (*outer, width, channels) = self.kernel, self.kernel.computation.main.shape
        (number,), vectors, tiles = reductions(kernel.computation), channels // self.lanes, blocks(width, self.pixels)
        step, rows, axis = kernel.computation.steps[number], product(outer) * vectors, len(outer)
        team = power_of_two_within(typical(tiles), 1, max(self.group // 4, 1))
        teams, combine = self.group // team, COMBINING[step.attr("combiner")]
        total, theirs = (Value(name, "float", self.lanes) for name in ("reduced", "theirs"))
        kernel.share("float", "shared", self.group, lanes=self.lanes)

        position = place_in_tile(kernel.computation, self.lanes, self.pixels, variable("pixel", self.pixels))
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
