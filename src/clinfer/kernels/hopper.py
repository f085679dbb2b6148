"""Hopper's instructions as functions of inline PTX: barriers in local memory, bulk copies, and `wgmma`.

Four warps, a warp group, issue `wgmma` together. It reads its operands from local memory by descriptors, and runs on
after the call has returned.
"""

from typing import NamedTuple

from clinfer.retargeting import MARK

WARP_GROUP = 128
BLOCK = 64
"""The rows of one product."""
PART = 32
"""The bytes along the sum of one product."""
ALIGNMENT = 1024
"""The swizzle repeats after so many bytes."""


def _function(head: str, assembly: str, operands: str = "", comment: str = "") -> str:
    return f"""
        {"// " * bool(comment)}{comment}
        static inline void {head} {{
            __asm__ volatile("{assembly}" :: {operands} : "memory");
        }}"""


HOPPER_FUNCTIONS = {
    "mbarrier_init": _function(
        "mbarrier_init(uint at, int count)", "mbarrier.init.shared::cta.b64 [%0], %1;", '"r"(at), "r"(count)'
    ),
    "mbarrier_inval": _function("mbarrier_inval(uint at)", "mbarrier.inval.shared::cta.b64 [%0];", '"r"(at)'),
    "mbarrier_arrive": _function("mbarrier_arrive(uint at)", "mbarrier.arrive.shared::cta.b64 _, [%0];", '"r"(at)'),
    "mbarrier_wait": """
        static inline void mbarrier_wait(uint at, uint phase) {
            uint done;
            do {
                __asm__ volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; "
                    "selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(at), "r"(phase) : "memory");
            } while (!done);
        }""",
    "arrive_when_copied": _function(
        "arrive_when_copied(uint at)",
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];",
        '"r"(at)',
        "Arrives once this thread's asynchronous copies have ended.",
    ),
    "hold_until_copied": _function(
        "hold_until_copied(uint at)",
        "cp.async.mbarrier.arrive.shared::cta.b64 [%0];",
        '"r"(at)',
        "Holds the barrier until then, and is no arrival.",
    ),
    "bulk_copy": _function(
        "bulk_copy(uint target, __global const void* source, int nbytes, uint at)",
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2; "
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];",
        '"r"(target), "l"(source), "r"(nbytes), "r"(at)',
        "Arrives at the barrier, and holds it until the bytes have come.",
    ),
    "proxy_fence": _function(
        "proxy_fence(void)",
        "fence.proxy.async.shared::cta;",
        comment="Puts ordinary accesses of local memory before those of wgmma and of bulk copies.",
    ),
    "wgmma_fence": _function("wgmma_fence(void)", f"{MARK}wgmma.fence.sync.aligned;"),
    "wgmma_commit": _function("wgmma_commit(void)", f"{MARK}wgmma.commit_group.sync.aligned;"),
    "wgmma_wait": _function("wgmma_wait(void)", f"{MARK}wgmma.wait_group.sync.aligned 0;"),
    "wgmma_wait_for_older": _function("wgmma_wait_for_older(void)", f"{MARK}wgmma.wait_group.sync.aligned 1;"),
}


def pinned(array: str, count: int, scalar: str) -> str:
    """Keeps the compiler from moving any use of these registers across this point."""
    constraint = "+f" if scalar == "float" else "+r"
    loop = f"#pragma unroll\nfor (int each = 0; each < {count}; each++)"
    return f'{loop} __asm__ volatile("" : "{constraint}"({array}[each]) :: "memory");'


def swizzled(offset: object, row_bytes: int) -> str:
    """Where a byte of a tile lies. The 16-byte pieces of a row trade places, so that eight rows fill all banks."""
    return f"(({offset}) ^ (({offset}) >> 3 & {row_bytes - 16}))"


def descriptor(address: str, offset: object, row_bytes: int, eight_rows: int = 0, next_slab: int = 16) -> str:
    """Of a swizzled tile that starts so many bytes after an address, which is in units of 16 bytes."""
    high = {128: 1, 64: 2, 32: 3}[row_bytes] << 30 | (eight_rows or 8 * row_bytes) // 16
    return f"(uint2)({address} + ({offset}) / 16 + {next_slab // 16 << 16}, {high}u)"


class Wgmma(NamedTuple):
    """The function `name(sums, left, right, adds)`: 64 rows by `width` columns, and 32 bytes along the sum.

    Of the sums, a thread has `4 j + 2 h + e` at row `16 warp + thread / 4 + 8 h` and column `8 j + 2 (thread % 4) + e`.
    """

    width: int
    left: str = "half"
    """The type of the left operand. Bytes are multiplied by signed bytes."""
    mixes: bool = False
    """Whether the left operand is a `uint4` in registers, and the right one has a row for each term of the sum."""

    @property
    def name(self) -> str:
        return f"wgmma_{self.left}_by_{self.width}{'_mixing' * self.mixes}"

    @property
    def source(self) -> str:
        count, is_half = self.width // 2, self.left == "half"
        sums = ", ".join(f'"+{"f" if is_half else "r"}"(sums[{at}])' for at in range(count))
        words = [f"left.s{at}" for at in range(4 if self.mixes else 2)] + ["right.x", "right.y", "adds"]
        *left, low, high, adds = (f"%{count + at}" for at in range(len(words)))
        types = "k16.f32.f16.f16" if is_half else f"k32.s32.{'u8' if self.left == 'uchar' else 's8'}.s8"
        opening = f"{{ .reg .pred p; .reg .b64 a, b; setp.ne.b32 p, {adds}, 0; mov.b64 b, {{{low}, {high}}}; "
        opening += "" if self.mixes else f"mov.b64 a, {{{', '.join(left)}}}; "
        operands = f"{{{', '.join(left)}}}, b, p, 1, 1, 1" if self.mixes else "a, b, p" + ", 1, 1, 0, 0" * is_half
        return f"""
            static inline __attribute__((always_inline)) void {self.name}(
                {"float" if is_half else "int"}* sums, uint{len(left)} left, uint2 right, int adds
            ) {{
                __asm__ volatile("{MARK}{opening}wgmma.mma_async.sync.aligned.m64n{self.width}{types} "
                    "{{{", ".join(f"%{at}" for at in range(count))}}}, {operands}; }}"
                    : {sums}
                    : {", ".join(f'"r"({each})' for each in words)});
            }}"""
