"""Attention on a CPU. Each lane of a vector is a query, so softmax needs no work across lanes and has no tail."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.heads import Heads
from clinfer.kernels.index import Index, variable
from clinfer.kernels.loops import share, sweep
from clinfer.kernels.register_tile import Tile, Walk, register_tile
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, is_fixed, typical
from clinfer.kernels.values import Memory, Value, vector_type
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target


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
        floats = self.tiles * span * (features + 2) + long * (features + span)
        return self.lanes in (4, 8, 16) and self.rows * self.vectors <= 28 and 4 * floats + 1024 <= target.local_memory

    def write(self, kernel: KernelWriter) -> KernelCode:
        heads, lanes = Heads(kernel.computation), self.lanes
        kind, span, long = vector_type("float", lanes), lanes * self.vectors, self.rows * self.block
        depth, width = heads.depth, heads.width + -heads.width % self.rows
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
            value = heads.key(scope, scope.clamped(key, heads.keys), at)
            scope.store(local("keys"), variable("key", long) * depth + at, value)

        def copy_value(scope: Scope, at: Index) -> None:
            value = heads.value(scope, scope.clamped(key, heads.keys), at)
            scope.store(local("values"), variable("key", long) * width + at, value)

        def finish(scope: Scope, at: Index) -> None:
            mixed = scope.load(local("mixed"), (tile * width + at) * span + slot)
            scope.finish(
                heads.result(query, at), Value(heads.normalised(mixed.text, "sum", mixed.type), "float", mixed.lanes)
            )

        score, mix = (
            register_tile(kernel, "float", Tile(lanes, self.rows, self.vectors), walk, local("right"))
            for walk in (Walk(local("keys"), depth), Walk(local("values"), 1, width))
        )
        kernel.share("float", "queries", self.tiles, depth, self.vectors, lanes=lanes)
        kernel.share("float", "mixed", self.tiles, width, self.vectors, lanes=lanes)
        kernel.share("float", "highest", self.tiles, self.vectors, lanes=lanes)
        kernel.share("float", "total", self.tiles, self.vectors, lanes=lanes)
        kernel.share("float", "scores", long, self.vectors, lanes=lanes)
        kernel.share("float", "keys", long, depth)
        kernel.share("float", "values", long, width)
        body = f"""
            const int part = get_group_id(0) % {parts}, head = get_group_id(0) / {parts};
            const int left = ({heads.queries + (span - 1)} - part * {self.tiles * span}) / {span};
            const int tiles = left < {self.tiles} ? left : {self.tiles};
            for (int tile = 0; tile < tiles; tile++) {{
                for (int slot = 0; slot < {span}; slot++) {{
                    {across(depth, copy_query)}
                }}
            }}
            for (int step = 0; step < {steps}; step++) {{
                const int count = {share(heads.keys, long, "step")};
                for (int key = 0; key < (count + {self.rows - 1}) / {self.rows} * {self.rows}; key++) {{
                    {across(depth, copy_key)}
                    {across(heads.width, copy_value)}
                    for (int at = {heads.width}; at < {width}; at++) values[key][at] = 0.0f;
                }}
                for (int tile = 0; tile < tiles; tile++) {{
                    for (int first = 0; first < count; first += {self.rows}) {{
                        __local float* const sums = (__local float*)scores[first];
                        {score}(keys[first], (__local float*)queries[tile], sums, {depth}, 1, 0);
                    }}
                    for (int j = 0; j < {self.vectors}; j++) {{
                        const {kind} before = step == 0 ? ({kind})(-INFINITY) : highest[tile][j];
                        {kind} top = before, sum = 0.0f;
                        for (int key = 0; key < count; key++) {{
                            {self._add_bias(kernel, heads, query - slot, key)}
                            top = top < scores[key][j] ? scores[key][j] : top;
                        }}
                        const {kind} base = top == -INFINITY ? ({kind})(0.0f) : top;
                        for (int key = 0; key < count; key++) {{
                            sum += scores[key][j] = decay_{kind}(scores[key][j] - base);
                        }}
                        const {kind} fade = decay_{kind}(before - base);
                        total[tile][j] = step == 0 ? sum : total[tile][j] * fade + sum;
                        for (int at = 0; step > 0 && at < {width}; at++) mixed[tile][at][j] *= fade;
                        highest[tile][j] = top;
                    }}
                    for (int first = 0; first < {width}; first += {self.rows}) {{
                        __local float* const sums = (__local float*)mixed[tile][first];
                        {mix}(values[0] + first, (__local float*)scores, sums, count, step == 0, 0);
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

    def _add_bias(self, kernel: KernelWriter, heads: Heads, first_query: Index, key: Index) -> str:
        def bias(scope: Scope, lane: Index) -> Value:
            query = first_query + variable("j", self.vectors) * self.lanes + lane
            return heads.bias(scope, scope.clamped(query, heads.queries), key)

        scope = kernel.scope(self.lanes)
        value = scope.by_lane(bias) if heads.bias_by_query else heads.bias(scope, Index(), key)
        return f"{scope}\nscores[key][j] += {value};"
