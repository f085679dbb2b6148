"""Attention on a CPU. Each lane of a vector is a query, so softmax needs no work across lanes and has no tail."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.dot_products import Dot
from clinfer.kernels.heads import Heads
from clinfer.kernels.index import LANE, Index, variable
from clinfer.kernels.loops import share, sweep, sweep_between, unrolled
from clinfer.kernels.register_tile import Tile, Walk, register_tile
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, is_fixed, typical
from clinfer.kernels.values import Memory, Value, vector_type
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

_PADDING = 16
"""After each row of values, so that the rows of a column do not crowd into a few of the cache's sets."""


@dataclass(frozen=True)
class BlockedAttention(Schedule):
    """The schedule of attention on a CPU.

    A tile is `vectors` of `lanes` queries, and meets `rows` keys or features at a time. A work-item takes `tiles` of
    them through the keys in `block` × `rows` at a time, under a running softmax.
    """

    name = "blocked-attention"
    lanes: int
    vectors: int
    rows: int
    tiles: int
    block: int

    @property
    def items(self) -> int:
        return 1

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        heads, lanes = Heads(computation), target.lanes
        queries, keys = typical(heads.queries), typical(heads.keys)
        rows = 4 if lanes == 8 else 8

        def spare(span: int) -> float:
            """The lanes without a query: for a free length, on average."""
            return -queries % span if is_fixed(heads.queries) else span / 2

        vectors = min((3, 2, 1), key=lambda count: (queries + spare(count * lanes)) * (1 + 0.4 / count))
        tiles = -(-queries // (lanes * vectors))
        parts = max(-(-4 * target.compute_units // typical(heads.count)), -(-queries // 256))
        schedule = cls(lanes, vectors, rows, -(-tiles // parts), -(-keys // rows // -(-keys // 256)))
        # Free lengths get room to be longer than is typical, or a short last part would copy all the keys again.
        roomy = schedule
        if not is_fixed(heads.queries) and parts == 1:
            roomy = replace(roomy, tiles=min(2 * tiles, -(-256 // (lanes * vectors))))
        if not is_fixed(heads.keys):
            roomy = replace(roomy, block=min(2 * roomy.block, 256 // rows))
        fitting = (each for each in (roomy, schedule) if each.fits(computation, target))
        return next(fitting, cls(min(lanes, 8), 1, 4, 1, 1))

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        return {"vectors": (1, 2, 3, 4), "rows": (4, 6, 8, 12, 16), "tiles": (1, 2, 4, 8, 16), "block": (4, 8, 16, 32)}

    def fits(self, computation: Computation, target: Target) -> bool:
        heads, span, long = Heads(computation), self.lanes * self.vectors, self.rows * self.block
        features = heads.depth + heads.width + self.rows
        floats = self.tiles * (span * (features + 3) + 1) + long * (features + span + 2 + _PADDING)
        return self.lanes in (4, 8, 16) and self.rows * self.vectors <= 28 and 4 * floats + 1536 <= target.local_memory

    def write(self, kernel: KernelWriter) -> KernelCode:
        heads, lanes = Heads(kernel.computation), self.lanes
        kind, span, long = vector_type("float", lanes), lanes * self.vectors, self.rows * self.block
        depth, width = heads.depth, heads.width + -heads.width % self.rows
        stride = width + _PADDING
        parts, steps = blocks(heads.queries, self.tiles * span), blocks(heads.keys, long)
        tile, slot = variable("tile", self.tiles), variable("slot", span)
        query = (variable("part", parts) * self.tiles + tile) * span + slot
        key = variable("step", steps) * long + variable("key", long)

        def across(features: int, body: Callable[[Scope, Index], object]) -> str:
            return sweep(kernel.scope(), features, lanes, body)

        def local(name: str) -> Memory:
            return Memory(f"((__local float*){name})", "float", "__local")

        def copy_query(scope: Scope, at: Index) -> None:
            value = heads.query(scope, scope.clamped(query, heads.queries), at)
            scope.store(local("queries"), (tile * depth + at) * span + slot, value)

        def copy_key(scope: Scope, at: Index) -> None:
            value = heads.key(scope, key, at)
            scope.store(local("keys"), variable("key", long) * depth + at, value)

        def copy_value(scope: Scope, at: Index) -> None:
            value = heads.value(scope, key, at)
            scope.store(local("values"), variable("key", long) * stride + at, value)

        def finish(scope: Scope, at: Index) -> None:
            mixed = scope.load(local("mixed"), (tile * width + at) * span + slot)
            heads.finish(scope, query, at, mixed, "sum")

        each_vector = unrolled("j", self.vectors)
        score, mix = (
            register_tile(
                kernel,
                "float",
                Tile(lanes, self.rows, self.vectors),
                walk,
                local("right"),
                Dot("", 1, "float"),
                resumes=resumes,
            )
            for walk, resumes in ((Walk(local("keys"), depth), False), (Walk(local("values"), 1, stride), True))
        )
        kernel.share("float", "queries", self.tiles, depth, self.vectors, lanes=lanes)
        kernel.share("float", "mixed", self.tiles, width, self.vectors, lanes=lanes)
        kernel.share("float", "highest", self.tiles, self.vectors, lanes=lanes)
        kernel.share("float", "total", self.tiles, self.vectors, lanes=lanes)
        kernel.share("float", "scores", long, self.vectors, lanes=lanes)
        kernel.share("float", "keys", long, depth)
        kernel.share("float", "values", long, stride)
        kernel.share("int", "started", self.tiles)
        if heads.masked:
            kernel.share("int", "sighted", self.tiles, span)
            kernel.share("int", "wanted", long)
            kernel.share("int", "copied", long)
        copy = f"""
            {across(depth, copy_key)}
            {across(heads.width, copy_value)}
            for (int at = {heads.width}; at < {width}; at++) values[key][at] = 0.0f;"""
        # The last rows of keys are filled up with zeros.
        spare = f"""
            for (int key = count; key < (count + {self.rows - 1}) / {self.rows} * {self.rows}; key++) {{
                for (int at = 0; at < {depth}; at++) keys[key][at] = 0.0f;
            }}"""
        if heads.masked:
            searching = f"{heads.search(kernel, query)}\nsighted[tile][slot] = found;"
            searching = searching if heads.bias_by_query else f"if (slot == 0) {{\n{searching}\n}}"
            each_step = "for (int key = 0; key < count; key++) copied[key] = 0;"
            each_tile = self._take_wanted(kernel, heads, query, key - variable("key", long), copy)
        else:
            searching, each_tile = "", "const int from = 0, to = count;"
            each_step = f"for (int key = 0; key < count; key++) {{\n{copy}\n}}"
        body = f"""
            const int part = get_group_id(0) % {parts}, head = get_group_id(0) / {parts};
            const int left = ({heads.queries + (span - 1)} - part * {self.tiles * span}) / {span};
            const int tiles = left < {self.tiles} ? left : {self.tiles};
            for (int tile = 0; tile < tiles; tile++) {{
                started[tile] = 0;
                for (int slot = 0; slot < {span}; slot++) {{
                    {across(depth, copy_query)}
                    {searching}
                }}
            }}
            for (int step = 0; step < {steps}; step++) {{
                const int count = {share(heads.keys, long, "step")};
                {each_step}
                {spare}
                for (int tile = 0; tile < tiles; tile++) {{
                    {each_tile}
                    const int fresh = !started[tile];
                    started[tile] = 1;
                    for (int first = from; first < to; first += {self.rows}) {{
                        __local float* const sums = (__local float*)scores[first];
                        {score}(keys[first], (__local float*)queries[tile], sums, {depth}, 1, 0);
                    }}
                    {self._add_bias(kernel, heads, query - slot, key)}
                    {kind} base[{self.vectors}], sum[{self.vectors}] = {{0}};
                    {each_vector} base[j] = fresh ? ({kind})(-FLT_MAX) : highest[tile][j];
                    for (int key = from; key < to; key++) {{
                        {each_vector} base[j] = scores[key][j] > base[j] ? scores[key][j] : base[j];
                    }}
                    for (int key = from; key < to; key++) {{
                        {each_vector} sum[j] += scores[key][j] = decay_{kind}(scores[key][j] - base[j]);
                    }}
                    {each_vector} {{
                        if (!fresh) {{
                            const {kind} fade = decay_{kind}(highest[tile][j] - base[j]);
                            sum[j] += total[tile][j] * fade;
                            for (int at = 0; at < {width}; at++) mixed[tile][at][j] *= fade;
                        }}
                        total[tile][j] = sum[j];
                        highest[tile][j] = base[j];
                    }}
                    for (int first = 0; first < {width}; first += {self.rows}) {{
                        __local float* const sums = (__local float*)mixed[tile][first];
                        {mix}(values[from] + first, (__local float*)scores[from], sums, to - from, fresh, 0);
                    }}
                }}
            }}
            for (int tile = 0; tile < tiles; tile++) {{
                for (int slot = 0; slot < {span} && {query} < {heads.queries}; slot++) {{
                    const float sum = ((__local float*)total[tile])[slot];
                    {across(heads.width, finish)}
                }}
            }}"""
        return kernel.finish(body, heads.count * parts)

    def _take_wanted(self, kernel: KernelWriter, heads: Heads, query: Index, first_key: Index, copy: str) -> str:
        """Finds the keys `from` and `to` which a tile needs, and copies those that no earlier tile has.

        Keys between them that no query wants are zeros. A tile that would end without any takes the first.
        """
        long, wanted = self.rows * self.block, Memory("wanted", "int", "__local")

        def vote(scope: Scope, at: Index) -> None:
            bias, before = heads.bias(scope, query, first_key + at).spread(scope.lanes), scope.load(wanted, at)
            scope.store(wanted, at, before._replace(text=f"{before} | {heads.wants(bias, 'sighted[tile][slot]')}"))

        slots = self.lanes * self.vectors if heads.bias_by_query else 1
        return f"""
            for (int key = 0; key < count; key++) wanted[key] = 0;
            for (int slot = 0; slot < {slots} && {query} < {heads.queries}; slot++) {{
                {sweep_between(kernel.scope(), "0", "count", long, 1, self.lanes, vote)}
            }}
            int from = 0, to = count, taken = 0;
            for (int key = 0; key < count; key++) taken |= wanted[key];
            if (taken) {{
                while (!wanted[from]) from++;
                while (!wanted[to - 1]) to--;
                from -= from % {self.rows};
            }} else if (started[tile] || {first_key} + count < {heads.keys}) {{
                continue;
            }} else {{
                to = 1;
            }}
            for (int key = from; key < count && key < (to + {self.rows - 1}) / {self.rows} * {self.rows}; key++) {{
                if (copied[key]) continue;
                if (wanted[key]) {{
                    copied[key] = 1;
                    {copy}
                }} else {{
                    for (int at = 0; at < {heads.depth}; at++) keys[key][at] = 0.0f;
                    for (int at = 0; at < {heads.width + -heads.width % self.rows}; at++) values[key][at] = 0.0f;
                }}
            }}"""

    def _add_bias(self, kernel: KernelWriter, heads: Heads, first_query: Index, key: Index) -> str:
        """A vector of queries that hangs over the end reads the mask lane by lane."""
        first = first_query + variable("j", self.vectors) * self.lanes

        def loop(read: Callable[[Scope], Value]) -> str:
            scope = kernel.scope(self.lanes)
            score = heads.biased(scope, Value("scores[key][j]", "float", self.lanes), read(scope))
            return f"for (int key = from; key < to; key++) {{\n{scope}\nscores[key][j] = {score};\n}}"

        def bias_of(scope: Scope, lane: Index) -> Value:
            return heads.bias(scope, scope.clamped(first + lane, heads.queries), key)

        loops = loop(lambda scope: heads.bias(scope, first + variable(LANE, self.lanes), key))
        if heads.bias_by_query:
            loops = f"""
                if ({first} + {self.lanes} <= {heads.queries}) {{
                    {loops}
                }} else if ({first} < {heads.queries}) {{
                    {loop(lambda scope: scope.by_lane(bias_of))}
                }}"""
        return f"for (int j = 0; j < {self.vectors}; j++) {{\n{loops}\n}}"
