"""Half-precision attention by Hopper's `wgmma`. A warp group takes 64 queries and keeps their scores in registers."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from clinfer.kernels.computation import Computation
from clinfer.kernels.heads import Heads, Reader
from clinfer.kernels.hopper import BLOCK, PART, WARP_GROUP, Wgmma, descriptor, pinned
from clinfer.kernels.index import ZERO, Index, variable, vector
from clinfer.kernels.loops import unrolled
from clinfer.kernels.rings import MOST_STAGES, Pipeline, Ring, Tile, aligned, feed, has_rings, room_for_rings
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import blocks, divides, typical
from clinfer.kernels.templates.tensor_attention import TensorAttention
from clinfer.kernels.values import Value, literal
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import Target

KEYS = (32, 48, 64, 80, 96)
FEWEST_QUERIES = 48
"""With fewer, most of a block would be padding."""
FREE_REGISTERS = 88
"""That a thread has for its scores, their weights and its mix."""


def suits_warp_groups(computation: Computation, target: Target) -> bool:
    """A mask that differs from query to query is left to the template that skips the keys which it hides."""
    if not has_rings(target) or computation.main.op != "attention":
        return False
    heads = Heads(computation)
    return not heads.votes and typical(heads.queries) >= FEWEST_QUERIES and max(heads.depth, heads.width) <= 128


def _tile(start: int, rows: int, features: int) -> Tile:
    row_bytes = math.gcd(2 * features, 128)
    return Tile(start, 2 * features // row_bytes, rows, row_bytes)


@dataclass(frozen=True)
class WarpGroupAttention(Schedule):
    """The schedule of attention by `wgmma`.

    A work-group has `down` warp groups of 64 queries each. One more fills a ring of `stages` with `keys` at a time.
    """

    name = "warp-group-attention"
    replaces = TensorAttention
    down: int
    keys: int
    stages: int

    @property
    def items(self) -> int:
        return WARP_GROUP * (self.down + 1)

    @property
    def needs_occupancy(self) -> bool:
        return False

    @classmethod
    def default(cls, computation: Computation, target: Target) -> Self:
        heads = Heads(computation)
        choices = itertools.product((1, 2, 3), KEYS, (6, 4, 3))
        fitting = (each for each in itertools.starmap(cls, choices) if each._suits(heads, target))
        return min(fitting, key=lambda each: each._cycles(heads, target))

    def _cycles(self, heads: Heads, target: Target) -> float:
        """A warp group's softmax overlaps its own mixing, and all the work of the others."""
        count, queries, keys = map(typical, (heads.count, heads.queries, heads.keys))
        waves = -(-count * -(-queries // (BLOCK * self.down)) // target.compute_units)
        products = self.keys * (heads.depth + heads.width) / 32
        softmax = self.keys * (5 + 2 * heads.masked) + heads.width
        step = max(products / 2 + softmax + 450, self.down * (max(products, softmax) + 150))
        return waves * (-(-keys // self.keys) * step + 500)

    def options(self, computation: Computation, target: Target) -> Mapping[str, Sequence[int]]:
        return {"down": (1, 2, 3), "keys": KEYS, "stages": (3, 4, 6)}

    def fits(self, computation: Computation, target: Target) -> bool:
        return self.keys in KEYS and 3 <= self.stages <= MOST_STAGES and self._suits(Heads(computation), target)

    def _suits(self, heads: Heads, target: Target) -> bool:
        roomy = self.down <= 3 and 3 * self.keys // 4 + heads.width // 2 <= FREE_REGISTERS
        return roomy and self._rings(heads)[1].end <= room_for_rings(target)

    def _tiles(self, heads: Heads) -> tuple[Tile, Tile, Tile]:
        keys = _tile(0, self.keys, heads.depth)
        return _tile(0, BLOCK * self.down, heads.depth), keys, _tile(keys.end, self.keys, heads.width)

    def _rings(self, heads: Heads) -> tuple[Ring, Ring]:
        queries, _, values = self._tiles(heads)
        first = Ring("queries", 2, queries.end, WARP_GROUP)
        return first, Ring("keys", self.stages, values.end + aligned(4 * self.keys * heads.masked), WARP_GROUP).after(
            first
        )

    def write(self, kernel: KernelWriter) -> KernelCode:
        heads = Heads(kernel.computation)
        groups = blocks(heads.queries, BLOCK * self.down)
        place = f"const int query_group = tile % {groups}, head = tile / {groups};"
        first_query = variable("query_group", groups) * (BLOCK * self.down)
        feeding, multiplying = self._feeding(kernel, heads, first_query), self._attending(kernel, heads, first_query)
        pipeline = Pipeline(self._rings(heads), 1, self.down, heads.count * groups)
        return pipeline.write(kernel, "", f"{place}\n{feeding}", f"{place}\n{multiplying}")

    def _feeding(self, kernel: KernelWriter, heads: Heads, first_query: Index) -> str:
        (query_ring, ring), steps = self._rings(heads), blocks(heads.keys, self.keys)
        first_key, tiles = variable("step", steps) * self.keys, self._tiles(heads)

        def read(operand: Reader, first: Index, extent: int, scope: Scope, row: Index, at: Index) -> Value:
            tests, safe = scope.checked(first + row, extent)
            return scope.either(tests, operand(scope, safe, at), literal(0, "float"))

        readers: list[tuple[Reader, Index, int]] = [(heads.unscaled_query, first_query, heads.queries)]
        readers += [(each, first_key, heads.keys) for each in (heads.key, heads.value)]
        (queries, only_queries), (keys, only_keys), (values, only_values) = (
            feed(kernel, tile, WARP_GROUP, operand, 8, functools.partial(read, *reader))
            for tile, operand, reader in zip(tiles, kernel.computation.main.inputs, readers, strict=False)
        )
        masking = kernel.scope()
        bias = heads.bias_or_end(masking, ZERO, first_key + variable("item", self.keys))
        biases = (
            f"if (item < {self.keys}) {{\n{masking}\n((__local float*)(stage + {tiles[2].end}))[item] = {bias};\n}}"
        )
        return f"""
            {{
                __local uchar* const stage = rings + {query_ring.offset()};
                {query_ring.await_empty()}
                {queries}
                {query_ring.filled(only_queries)}
                {query_ring.advance()}
            }}
            #pragma unroll 1
            for (int step = 0; step < {steps}; step++) {{
                __local uchar* const stage = rings + {ring.offset()};
                {ring.await_empty()}
                {keys}
                {values}
                {biases * heads.masked}
                {ring.filled(only_keys and only_values and not heads.masked)}
                {ring.advance()}
            }}"""

    def _scores(self, kernel: KernelWriter, heads: Heads) -> tuple[str, float]:
        """Makes `scores` what the softmax takes, but for the factor that is given too."""
        step, steps = kernel.computation.main, blocks(heads.keys, self.keys)
        is_plain = not heads.masked and not dict(step.attrs).get("cap") and step.attr("scale") > 0
        scope = kernel.scope(4)
        score = Value(f"(float4)({', '.join(f'scores[4 * j + {at}]' for at in range(4))})", "float", 4)
        score = heads.biased(scope, scope.named(scope.apply("mul", score, heads.scale)), Value("bias", "float", 4))
        start = f"rings + {self._rings(heads)[1].offset()} + {self._tiles(heads)[2].end}"
        biased = f"""
            {unrolled("j", self.keys // 8)} {{
                {f"const float4 bias = ((__local const float2*)({start}))[4 * j + quad].xyxy;" * heads.masked}
                {scope}
                const float4 score = {score};
                {" ".join(f"scores[4 * j + {at}] = score.s{at};" for at in range(4))}
            }}"""
        ended = f"""
            if (step == {steps - 1}) {{
                const int left = {heads.keys} - step * {self.keys} - 2 * quad;
                {unrolled("at", self.keys // 2)} if (at / 4 * 8 + at % 2 >= left) scores[at] = -INFINITY;
            }}"""
        ends_within = not heads.masked and not divides(self.keys, heads.keys)
        return biased * (not is_plain) + ended * ends_within, step.attr("scale") if is_plain else 1.0

    def _attending(self, kernel: KernelWriter, heads: Heads, first_query: Index) -> str:
        (query_ring, ring), (queries, keys, values) = self._rings(heads), self._tiles(heads)
        scoring, mixing = Wgmma(self.keys), Wgmma(heads.width, mixes=True)
        kernel.functions += [scoring.source, mixing.source]
        count, features, parts = self.keys // 2, heads.width // 2, queries.row_bytes // PART

        def part_of(tile: Tile) -> str:
            return f"part / {parts} * {tile.slab_bytes} + part % {parts} * {PART}"

        query = descriptor("asking", f"(uint)own * {BLOCK * queries.row_bytes} + {part_of(queries)}", queries.row_bytes)
        key = descriptor("stage", part_of(keys), keys.row_bytes)
        steps, earlier = blocks(heads.keys, self.keys), f"((address + {ring.offset('last')}) / 16 & 0x3fff)"
        offset = f"{values.start} + part * {16 * values.row_bytes}"
        value = descriptor(earlier, offset, values.row_bytes, next_slab=values.slab_bytes)
        biased, factor = self._scores(kernel, heads)
        to_bits = literal(factor * math.log2(math.e), "float")
        # Under a mask the highest score may be so low that its product with a factor is infinite.
        exponent = f"(scores[at] - base[at / 2 % 2]) * {to_bits}"
        if not heads.masked:
            exponent = f"fma(scores[at], {to_bits}, -base[at / 2 % 2] * {to_bits})"
        row = first_query + variable("own", self.down) * BLOCK + variable("warp", 4) * 16 + variable("line", 8)
        row += variable("lower", 2) * 8
        feature = variable("j", heads.width // 8) * 8 + vector("quad", 4, 2)
        result = Value("(float2)(mixed[4 * j + 2 * lower], mixed[4 * j + 2 * lower + 1]) * share", "float", 2)
        pins = f"{pinned('weights', count // 2, 'uint')}\n{pinned('mixed', features, 'float')}"

        def mix(adds: str) -> str:
            return f"""
                {unrolled("part", self.keys // 16)} {{
                    const uint4 four = (uint4)({", ".join(f"weights[4 * part + {at}]" for at in range(4))});
                    {mixing.name}(mixed, four, {value}, part || {adds});
                }}
                wgmma_commit();"""

        return f"""
            const int warp = warp_number % 4, line = item % 32 / 4, quad = item % 4;
            const uint asking = (address + {query_ring.offset()}) / 16 & 0x3fff;
            // A thread has two queries, eight apart.
            float mixed[{features}] = {{0}}, highest[2] = {{-INFINITY, -INFINITY}}, total[2] = {{0}};
            uint weights[{count // 2}] = {{0}}, last = keys_slot;
            {query_ring.await_full()}
            {ring.await_full()}
            proxy_fence();
            #pragma unroll 1
            for (int step = 0; step < {steps}; step++) {{
                const uint stage = (address + {ring.offset()}) / 16 & 0x3fff;
                float scores[{count}], base[2], fade[2];
                {pins}
                wgmma_fence();
                {unrolled("part", heads.depth // 16)} {scoring.name}(scores, {query}, {key}, part);
                wgmma_commit();
                // The last step's values are mixed during this softmax. What the first step mixes is overwritten.
                {mix("step > 1")}
                wgmma_wait_for_older();
                {pinned("scores", count, "float")}
                {biased}
                float2 top = (float2)(highest[0], highest[1]), other = top;
                {unrolled("j", self.keys // 8)} {{
                    top = fmax(top, (float2)(scores[4 * j], scores[4 * j + 2]));
                    other = fmax(other, (float2)(scores[4 * j + 1], scores[4 * j + 3]));
                }}
                top = fmax(top, other);
                top = fmax(top, shfl_bfly(top, 1));
                top = fmax(top, shfl_bfly(top, 2));
                {unrolled("lower", 2)} {{
                    const float now = lower ? top.y : top.x;
                    base[lower] = now == -INFINITY ? 0.0f : now;
                    fade[lower] = quick_exp2((highest[lower] - base[lower]) * {to_bits});
                    highest[lower] = now;
                    total[lower] *= fade[lower];
                }}
                {unrolled("at", count)} total[at / 2 % 2] += scores[at] = quick_exp2({exponent});
                {pinned("scores", count, "float")}
                const uint present = keys_slot;
                {ring.advance()}
                // Waiting here also keeps the compiler from moving the next wait above the softmax.
                if (step + 1 < {steps}) {{
                    {ring.await_full()}
                    proxy_fence();
                }}
                wgmma_wait();
                {pins}
                if (step) {ring.emptied("last")}
                {unrolled("at", features)} mixed[at] *= fade[at / 2 % 2];
                {unrolled("at", count // 2)} weights[at] = two_halves(scores[2 * at], scores[2 * at + 1]);
                last = present;
            }}
            {pins}
            wgmma_fence();
            {mix(f"{steps} > 1")}
            wgmma_wait();
            {pins}
            {ring.emptied("last")}
            {query_ring.emptied()}
            {query_ring.advance()}
            float2 sum = (float2)(total[0], total[1]);
            sum += shfl_bfly(sum, 1);
            sum += shfl_bfly(sum, 2);
            {unrolled("lower", 2)} if ({row} < {heads.queries}) {{
                const float whole = lower ? sum.y : sum.x;
                const float share = {"!(whole > 0.0f) ? 0.0f : " * heads.guarded}quick_reciprocal(whole);
                {unrolled("j", heads.width // 8)} {{
                    {kernel.scope(2).finish(heads.result(row, feature), result)}
                }}
            }}"""
