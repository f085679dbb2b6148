"""Attention of a few queries over a long cache on a GPU. Work-groups share out the keys, and read each once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.heads import Heads
from clinfer.kernels.index import LANE, ZERO, Index, variable, vector
from clinfer.kernels.loops import unrolled, zeroed
from clinfer.kernels.schedule import Schedule, power_of_two_within, powers_of_two
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, is_fixed, widest
from clinfer.kernels.sub_groups import can_shuffle, combine_in_reach, reach
from clinfer.kernels.values import Memory, Value, lanes_of, pairwise_sum, vector_type
from clinfer.kernels.writer import BARRIER, WARP, WEIGHTS_ONLY_ABOVE, KernelCode, KernelWriter
from clinfer.targets.target import Target

_MOST_HELD = 32
"""The floats of keys, and as many of values, that a work-item keeps in registers by default."""
_MOST_SLICES = 16
"""By default, as each work-item of the result merges them all."""
_MOST_FLAGS = 256
"""Steps that are so many apart share the flag that tells if the mask leaves them a key."""


@dataclass(frozen=True)
class SplitAttention(Schedule):
    """The schedule of attention for a few queries on a GPU.

    A work-group is `down` slices of `across` work-items. In a step each slice takes `keys` keys, under a running
    softmax of its own. For the scores, a team shares each key. For the mix, a work-item takes vectors of `lanes`
    features of its slice's values. Keys and values go straight to registers, all asked for at once.
    """

    name = "split-attention"
    lanes: int
    across: int
    down: int
    keys: int

    @property
    def items(self) -> int:
        return self.down * self.across

    @property
    def needs_occupancy(self) -> bool:
        return False

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        heads = Heads(computation)
        # In a chain a work-group has its compute unit to itself.
        most = min(512 if target.chains else 256 if target.fast_local_memory else 64, target.max_group_size)
        lanes = widest(heads.width, 2 if most == 512 and heads.width <= 2 * WARP else 4)
        across = power_of_two_within(heads.width // lanes, 1, min(WARP, most))
        held = target.core.affordable(_MOST_HELD) if target.fast_local_memory else target.mobile.registers // 12
        keys = power_of_two_within(held * across // max(heads.depth, heads.width), 1, min(across, 8))
        downs = reversed(powers_of_two(1, min(most // across, max(WARP // across, _MOST_SLICES))))
        schedules = (cls(lanes, across, down, min(heads.stretch // down, keys)) for down in downs)
        return next(each for each in schedules if each.fits(computation, target))

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        return {"down": powers_of_two(1, 64), "keys": (1, 2, 4, 8, 16), "across": (4, 8, 16, 32), "lanes": (1, 2, 4, 8)}

    def fits(self, computation: Computation, target: Target) -> bool:
        heads, long = Heads(computation), self.down * self.keys
        floats = heads.queries * (heads.depth + 4 + self.items + long + self.down * (heads.width + 2))
        floats += _in_fours(heads.queries) * (long + self.down) + heads.depth + heads.width + _MOST_FLAGS
        small = self.items <= target.max_group_size and 4 * floats + 1664 <= target.local_memory
        even = heads.stretch % long == 0 and self.across % self.keys == 0
        return small and even and self.lanes in (1, 2, 4, 8) and heads.width % self.lanes == 0

    def write(self, kernel: KernelWriter) -> KernelCode:
        return _SplitKernel(self, kernel).write()


def _in_fours(count: int) -> int:
    return count + -count % 4


def _greatest(terms: Sequence[str]) -> str:
    return pairwise_sum(terms, "fmax({}, {})")


def _local(name: str) -> Memory:
    return Memory(name, "float", "__local")


class _SplitKernel:
    """The writer of one `SplitAttention` kernel. Its time is that of its longest run of instructions and loads.

    In it, `i` counts queries, `y` is the work-item's slice, and `x` its place in that. A key that a query does not
    want has the score minus infinity and the weight -1, so whatever its key and value hold is never used.
    """

    def __init__(self, schedule: SplitAttention, kernel: KernelWriter) -> None:
        self.schedule, self.kernel, self.items = schedule, kernel, schedule.items
        self.heads = heads = Heads(kernel.computation)
        self.long, self.team = schedule.down * schedule.keys, schedule.across // schedule.keys
        self.shuffles = can_shuffle(kernel.target) and self.team.bit_count() == 1
        self.steps = blocks(heads.keys, self.long)
        self.flags = min(self.steps, _MOST_FLAGS) if is_fixed(self.steps) else _MOST_FLAGS
        self.first = variable("step", self.steps) * self.long
        self.row, self.each_row = variable("i", heads.queries), unrolled("i", heads.queries)
        self.padded_rows = heads.queries if heads.queries < 3 else _in_fours(heads.queries)
        self.pairs = blocks(heads.queries * self.long, self.items)
        """The scores of a step that each work-item turns into weights."""
        self.busy = blocks(heads.queries * heads.depth, 4 * WARP)
        """The warps that copy the queries."""

        narrow = not kernel.target.fast_local_memory and heads.depth <= 4 * self.team  # It saves registers.
        self.key_lanes = lanes = widest(heads.depth, 4 if narrow else 8)
        self.turns = blocks(heads.depth, lanes * self.team)
        self.column, member = variable("item", self.items).divide(self.team)
        self.key_feature = (variable("turn", self.turns) * self.team + member) * lanes + variable(LANE, lanes)

        across, lanes = schedule.across, schedule.lanes
        self.vectors = blocks(heads.width, lanes * across)
        self.value_feature = variable("j", self.vectors) * across * lanes + vector("x", across, lanes)
        self.value_row = variable("y", schedule.down) * schedule.keys + variable("k", schedule.keys)
        self.each_key, self.each_vector = unrolled("k", schedule.keys), unrolled("j", self.vectors)
        self.kind = vector_type("float", lanes)

    def write(self) -> KernelCode:
        heads, schedule, rows, target = self.heads, self.schedule, self.heads.queries, self.kernel.target
        # A work-group takes the steps of every `parts`-th stretch.
        run = heads.stretch // self.long
        advance = f"step += (step + 1) % {run} ? 1 : {(heads.parts - 1) * run + 1}"
        skip = f"while (!blind && step < {self.steps} && !wanted[step % {self.flags}]) {advance};" * heads.masked
        # Of a fixed capacity under a mask, most work-groups have nothing to read.
        # A mobile GPU has no registers to keep loads in meanwhile.
        eager = target.fast_local_memory and not (heads.masked and is_fixed(heads.keys))
        early = f"if (step < {self.steps}) {{\n{self._load()}\n}}" * eager
        sighted = " & ".join(f"sighted[{at}]" for at in range(rows if heads.bias_by_query else 1))
        body = f"""
            const int item = get_local_id(0), x = item % {schedule.across}, y = item / {schedule.across};
            const int head = get_group_id(0) % {heads.count}, part = get_group_id(0) / {heads.count};
            int step = part * {run};
            const int loaded = {"step" if eager else -1};
            {zeroed(target, vector_type("float", self.key_lanes), "keys", self.turns)}
            {zeroed(target, self.kind, "values", schedule.keys, self.vectors)}
            {zeroed(target, self.kind, "mixed", rows, self.vectors)}
            float highest[{self.pairs}];
            {zeroed(target, "float", "total", rows)}
            {unrolled("pair", self.pairs)} highest[pair] = -FLT_MAX;
            {early}
            {heads.search_together(self.kernel, self.items, ZERO, rows, self.flags, self._opening())}
            {f"const int blind = !({sighted});" if heads.masked else BARRIER}
            {skip}
            while (step < {self.steps}) {{
                if ({"step != loaded" if target.fast_local_memory else 1}) {{
                    {self._load()}
                }}
                {self._products()}
                {BARRIER}
                {self._weights()}
                {BARRIER}
                {self._mix()}
                {advance};
                {skip}
            }}
            {self._finish()}"""
        return self.kernel.finish(body, heads.count * heads.parts, self.items)

    def _load(self) -> str:
        heads, schedule = self.heads, self.schedule
        for_keys, for_values = self.kernel.scope(self.key_lanes), self.kernel.scope(schedule.lanes)
        at = for_keys.clamped(self.first + self.column, heads.keys)
        key = heads.key(for_keys, at, for_keys.clamped(self.key_feature, heads.depth))
        at = for_values.clamped(self.first + self.value_row, heads.keys)
        value = heads.value(for_values, at, for_values.clamped(self.value_feature, heads.width))
        return f"""
            {unrolled("turn", self.turns)} {{
                {for_keys}
                keys[turn] = {key.spread(self.key_lanes)};
            }}
            {self.each_key} {{
                {self.each_vector} {{
                    {for_values}
                    values[k][j] = {value.spread(schedule.lanes)};
                }}
            }}"""

    def _opening(self) -> str:
        """Fills local memory. Each job goes to other warps, so that none waits for another's loads."""
        heads, stride = self.heads, _in_fours(self.heads.depth)
        self.kernel.share("float", "queries", heads.queries * stride)
        jobs = [WEIGHTS_ONLY_ABOVE] * heads.reads_only_the_past
        jobs += [heads.copy_queries(self.kernel, self.items, _local("queries"), stride, heads.queries)]
        jobs += [self._copy_new_entry(False), self._copy_new_entry(True)] if heads.has_new_entries else []
        jobs += [self._flag_steps()] if heads.masked else []
        return "\n".join(jobs)

    def _from_warp(self, warp: int) -> str:
        """The work-item's number, if they are counted from this warp on."""
        return f"(item + {-WARP * warp % self.items}) % {self.items}"

    def _copy_new_entry(self, of_values: bool) -> str:
        heads = self.heads
        name, features = ("new_value", heads.width) if of_values else ("new_key", heads.depth)
        outer, scope = self.kernel.scope(), self.kernel.scope(widest(features, 4))
        count = features // scope.lanes
        at = vector("at", count, scope.lanes)
        scope.store(_local(name), at, heads.new_entry(scope, at, of_values))
        self.kernel.share("float", name, features)
        if of_values:
            self.kernel.share("int", "places", 2)
            places = ", ".join(f"places[{which}] = {heads.new_place(outer, bool(which))}" for which in range(2))
            scope.lines.append(f"if (at == 0) {places};")
        return f"""
            for (int at = {self._from_warp(self.busy + of_values)}; at < {count}; at += {self.items}) {{
                {outer}
                {scope}
            }}"""

    def _flag_steps(self) -> str:
        """Marks the steps of this part in which a sighted query wants a key."""
        heads, scope = self.heads, self.kernel.scope()
        bias = heads.bias(scope, self.row, variable("key", heads.keys))
        return f"""
            for (int at = {self._from_warp(self.busy + 2)}; ; at += {self.items}) {{
                const int key = (at / {heads.stretch} * {heads.parts} + part) * {heads.stretch} + at % {heads.stretch};
                if (key >= {heads.keys}) break;
                {unrolled("i", heads.queries if heads.bias_by_query else 1)} {{
                    {scope}
                    if ({heads.wants(bias, "1")}) wanted[key / {self.long} % {self.flags}] = 1;
                }}
            }}"""

    def _products(self) -> str:
        """Each member of a team multiplies its share of a key's features with those of every query."""
        heads, lanes = self.heads, self.key_lanes
        fresh, scope = self.kernel.scope(lanes), self.kernel.scope(lanes)
        new = fresh.load(_local("new_key"), fresh.clamped(self.key_feature, heads.depth))
        replacing = f"""
            if ({self.first + self.column} == places[0]) {{
                {unrolled("turn", self.turns)} {{
                    {fresh}
                    keys[turn] = {new};
                }}
            }}"""
        tests, feature = scope.checked(self.key_feature, heads.depth)
        query = scope.load(_local("queries"), self.row * _in_fours(heads.depth) + feature)
        terms = (f"{query}.s{at} * keys[turn].s{at}" for at in range(lanes)) if lanes > 1 else [f"{query} * keys[turn]"]
        self.kernel.share("float", "products", heads.queries * self.items)
        # A shuffle needs all of its sub-group, so those beyond the last key then repeat it.
        is_wanted = 1 if self.shuffles and self.team > 1 else f"{self.first + self.column} < {heads.keys}"
        return f"""
            if ({is_wanted}) {{
                {replacing * heads.has_new_entries}
                {self.each_row} {{
                    float sum = 0.0f;
                    {unrolled("turn", self.turns)} {{
                        {scope}
                        {"".join(f"if ({each}) " for each in tests)}sum = sum + {" + ".join(terms)};
                    }}
                    {combine_in_reach(self.kernel.target, Value("sum", "float"), "sum", self.team) * self.shuffles}
                    products[i * {self.items} + item] = sum;
                }}
            }}"""

    def _neighbours(self, scope: Scope, name: str, first: Index, count: int) -> list[str]:
        """So many floats of local memory, loaded in vectors."""
        starts = (first + at + variable(LANE, scope.lanes) for at in range(0, count, scope.lanes))
        return [lane for start in starts for lane in lanes_of(scope.load(_local(name), start))]

    def _each_pair(self, body: str) -> str:
        """Deals the pairs of a query `i` and a step's key `column` to the work-items."""
        return f"""
            {unrolled("pair", self.pairs)} {{
                const int at = pair * {self.items} + item, i = at / {self.long}, column = at % {self.long};
                if (i < {self.heads.queries}) {{
                    {body}
                }}
            }}"""

    def _weights(self) -> str:
        """From the products to each key's weight, and the factor by which each slice's earlier sums fade."""
        kernel, heads, keys, decay = self.kernel, self.heads, self.schedule.keys, self.kernel.target.decay
        column, masking, scoring = variable("column", self.long), kernel.scope(), kernel.scope()
        adding, comparing = kernel.scope(min(self.team, 4)), kernel.scope(min(keys, 4))
        bias = heads.bias_or_end(masking, self.row, self.first + column)
        sighted = f"sighted[{'i' if heads.bias_by_query else 0}]" if heads.masked else "1"
        first = self.row * self.items + column * self.team
        if self.shuffles:
            total, near = "gathered", reach(self.team)
            adding.lines.append(f"""
                float gathered = 0.0f;
                for (int other = 0; other < {self.team}; other += {near}) gathered += products[{first} + other];""")
        else:
            total = pairwise_sum(self._neighbours(adding, "products", first, self.team))
        score = heads.biased(scoring, Value("sum", "float"), bias)
        top = _greatest(self._neighbours(comparing, "scores", self.row * self.long + column // keys * keys, keys))
        kernel.share("float", "scores", heads.queries * self.long)
        kernel.share("float", "weights", self.long * self.padded_rows)
        kernel.share("float", "fades", self.schedule.down * self.padded_rows)
        scores = f"""
            {masking}
            wants[pair] = {heads.wants(bias, sighted)};
            if (wants[pair]) {{
                {adding}
                const float sum = {total};
                {scoring}
                score[pair] = {score};
            }} else {{
                score[pair] = -INFINITY;
            }}
            scores[at] = score[pair];"""
        weights = f"""
            {comparing}
            const float top = fmax(highest[pair], {top});
            weights[column * {self.padded_rows} + i] = wants[pair] ? {decay}(score[pair] - top) : -1.0f;
            if (column % {keys} == 0) fades[column / {keys} * {self.padded_rows} + i] = {decay}(highest[pair] - top);
            highest[pair] = top;"""
        return f"""
            {zeroed(kernel.target, "int", "wants", self.pairs)}
            {zeroed(kernel.target, "float", "score", self.pairs)}
            {self._each_pair(scores)}
            {BARRIER}
            {self._each_pair(weights)}"""

    def _by_query(self, scope: Scope, name: str, row: Index) -> list[str]:
        """One number for each query, from a row of local memory."""
        found = []
        for at in range(self.heads.queries):
            first = row * self.padded_rows + at // scope.lanes * scope.lanes
            loaded = scope.load(_local(name), first + variable(LANE, scope.lanes))
            found.append(lanes_of(loaded)[at % scope.lanes])
        return found

    def _mix(self) -> str:
        heads, schedule, slice_ = self.heads, self.schedule, variable("y", self.schedule.down)
        fading, weighing = (self.kernel.scope(min(self.padded_rows, 4)) for _ in range(2))
        fresh = self.kernel.scope(schedule.lanes)
        new = fresh.load(_local("new_value"), fresh.clamped(self.value_feature, heads.width))
        for i, fade in enumerate(self._by_query(fading, "fades", slice_)):
            fading.lines.append(f"total[{i}] *= {fade};\n{self.each_vector} mixed[{i}][j] *= {fade};")
        weights = self._by_query(weighing, "weights", self.value_row)
        for i, weight in enumerate(weights):
            weighing.lines.append(f"""
                if (!({weight if heads.bias_by_query else weights[0]} < 0.0f)) {{
                    total[{i}] += {weight};
                    {self.each_vector} mixed[{i}][j] += {weight} * values[k][j];
                }}""")
        first = self.first + slice_ * schedule.keys
        replacing = f"""
            const int new_row = places[1] - ({first});
            if ((uint)new_row < {schedule.keys}) {{
                {self.each_vector} {{
                    {fresh}
                    {self.each_key} values[k][j] = k == new_row ? {new} : values[k][j];
                }}
            }}"""
        return f"""
            if ({first} < {heads.keys}) {{
                {replacing * heads.has_new_entries}
                {fading}
                {self.each_key} {{
                    {weighing}
                }}
            }}"""

    def _finish(self) -> str:
        """Merges the slices."""
        kernel, heads, down, keys = self.kernel, self.heads, self.schedule.down, self.schedule.keys
        rows, width, each_slice = heads.queries, heads.width, unrolled("s", down)
        comparing = kernel.scope(min(down, 4))
        top = _greatest(self._neighbours(comparing, "tops", self.row * down, down))
        kernel.share("float", "shares", rows * down * width)
        for name in ("tops", "totals"):
            kernel.share("float", name, rows * down)
        return f"""
            {self._each_pair(f"if (column % {keys} == 0) tops[i * {down} + column / {keys}] = highest[pair];")}
            {self.each_row} {{
                {self.each_vector} {{
                    const int at = {self.value_feature.with_lane(ZERO)};
                    if (at < {width}) *(__local {self.kind}*)(shares + (i * {down} + y) * {width} + at) = mixed[i][j];
                }}
                if (x == 0) totals[i * {down} + y] = total[i];
            }}
            {BARRIER}
            for (int at = item; at < {rows * width}; at += {self.items}) {{
                const int i = at / {width}, feature = at % {width};
                {comparing}
                const float top = {top};
                float sum = 0.0f, weighted = 0.0f;
                {each_slice} {{
                    const float fade = {kernel.target.decay}(tops[i * {down} + s] - top);
                    sum += fade * totals[i * {down} + s];
                    weighted += fade * shares[(i * {down} + s) * {width} + feature];
                }}
                {heads.finish(kernel.scope(), self.row, variable("feature", width), Value("weighted", "float"), "sum")}
                if (feature == 0) {{
                    {heads.statistics(kernel, self.row, "top", "sum")}
                }}
            }}"""
