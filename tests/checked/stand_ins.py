"""Intel's and AMD's instructions in plain C, from their specifications, for kernels that are written as for the chips.

Work-items pass their registers to each other through local memory.
"""

import dataclasses
import re
from typing import NamedTuple

import numpy as np
from checked.exact import ExactFixture
from checked.small_cases import SMALL

from clinfer.diagnosis.cases import attention, conv, matmul, packed_product, quantized
from clinfer.targets.instructions import with_instructions

_XMX = "cl_intel_subgroup_matrix_multiply_accumulate cl_intel_subgroup_local_block_io"
_BLOCKS = "cl_intel_subgroups cl_intel_required_subgroup_size cl_khr_integer_dot_product"

# A work-item's halves of the left operand lie at 0 to 15 of its 32, and those of the right at 16 to 31.
_MATRIX = """
#define AT(lane, element) vload_half((first + (lane)) * 32 + (element), (__local const half*)exchange)
float{sums} multiplied(__local uint* exchange, {left} a, {right} b, float{sums} c) {{
    const int item = get_local_id(0), mine = item % {lanes}, first = item - mine;
    *(__local {left}*)(exchange + item * 16) = a;
    *(__local {right}*)(exchange + item * 16 + 8) = b;
    barrier(CLK_LOCAL_MEM_FENCE);
    float added[{sums}];
    for (int e = 0; e < {sums}; e++) {{
        added[e] = 0;
        for (int k = 0; k < 16; k++) added[e] += {product};
    }}
    barrier(CLK_LOCAL_MEM_FENCE);
    return c + vload{sums}(0, added);
}}
#define {name}(a, b, c, ...) multiplied(exchange, as_{left}(a), as_{right}(b), c)
"""
_BLOCK_READ = """
#define {name}(p) ({kind}8)(ONE(p, 0), ONE(p, 1), ONE(p, 2), ONE(p, 3), ONE(p, 4), ONE(p, 5), ONE(p, 6), ONE(p, 7))
#define ONE(p, n) (p)[get_local_id(0) % {lanes} + n * {lanes}]
"""
_BROADCAST = """
uint from(__local uint* exchange, uint mine, int lane) {
    exchange[get_local_id(0)] = mine;
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint theirs = exchange[get_local_id(0) / 16 * 16 + lane];
    barrier(CLK_LOCAL_MEM_FENCE);
    return theirs;
}
__attribute__((overloadable)) float passed(__local uint* x, float a, int l) { return as_float(from(x, as_uint(a), l)); }
__attribute__((overloadable)) uint passed(__local uint* x, uint a, int l) { return from(x, a, l); }
__attribute__((overloadable)) int passed(__local uint* x, int a, int l) { return from(x, a, l); }
#define sub_group_broadcast(mine, lane) passed(exchange, mine, lane)
"""
# As on a GPU, all must come to a shuffle. Oclgrind reports those that do not.
_SHUFFLES = """
int exchanged(__local uint* exchange, int mine, int bits) {
    exchange[get_local_id(0)] = mine;
    barrier(CLK_LOCAL_MEM_FENCE);
    const int theirs = exchange[get_local_id(0) ^ bits];
    barrier(CLK_LOCAL_MEM_FENCE);
    return theirs;
}
"""
_COMMON = """
// Oclgrind's check for uninitialised values cannot follow a vector that is made of two.
uint8 joined(uint4 a, uint4 b) {
    return (uint8)(a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w);
}
int signed_bytes(int a, int b, int sum) {
    for (int at = 0; at < 32; at += 8) sum += (char)(a >> at) * (char)(b >> at);
    return sum;
}
int signed_by_unsigned(int a, uint b, int sum) {
    for (int at = 0; at < 32; at += 8) sum += (char)(a >> at) * (int)(b >> at & 255);
    return sum;
}
float two_halves(uint a, uint b, float sum) {
    const ushort4 bits = as_ushort4((uint2)(a, b));
    const float4 x = vload_half4(0, (const half*)&bits);
    return sum + x.s0 * x.s2 + x.s1 * x.s3;
}
#define __builtin_amdgcn_sdot4(a, b, sum, clamp) signed_bytes(a, b, sum)
#define __builtin_amdgcn_sudot4(left_signed, a, right_signed, b, sum, clamp) signed_bytes(a, b, sum)
#define __builtin_amdgcn_fdot2(a, b, sum, clamp) two_halves(a, b, sum)
#define dot_4x8packed_ss_int(a, b) signed_bytes(a, b, 0)
#define qcom_dot8_acc signed_by_unsigned
"""


def _matrix(name, lanes, sums, left, right, product):
    return _MATRIX.format(name=name, lanes=lanes, sums=sums, left=left, right=right, product=product)


class Chip(NamedTuple):
    """What a device reports, and the functions that its compiler would bring."""

    name: str
    extensions: str
    functions: str


_INTEL_MAD = "intel_sub_group_f16_f16_matrix_mad_k16"
CHIPS = {
    "xmx8": Chip(
        "Intel",
        _XMX,
        _BLOCK_READ.format(name="intel_sub_group_block_read8", kind="uint", lanes=8)
        + _matrix(_INTEL_MAD, 8, 8, "uint8", "uint8", "AT(k / 2, 2 * e + k % 2) * AT(mine, 16 + k)"),
    ),
    "xmx16": Chip(
        "Intel",
        f"{_XMX} cl_intel_subgroup_2d_block_io",
        _BLOCK_READ.format(name="intel_sub_group_block_read_us8", kind="ushort", lanes=16)
        + _matrix(_INTEL_MAD, 16, 8, "uint4", "uint8", "AT(k, e) * AT(mine, 16 + k)"),
    ),
    # Each half of the wave reads its own copy of the operands.
    "wmma": Chip(
        "gfx1100",
        "",
        _matrix(
            "__builtin_amdgcn_wmma_f32_16x16x16_f16_w32",
            *(32, 8, "uint8", "uint8"),
            "AT(mine / 16 * 16 + 2 * e + mine / 16, k) * AT(mine, 16 + k)",
        ),
    ),
    "mfma": Chip(
        "gfx90a",
        "",
        _matrix(
            "__builtin_amdgcn_mfma_f32_16x16x16f16",
            *(64, 4, "uint2", "uint2"),
            "AT(k / 4 * 16 + mine / 16 * 4 + e, k % 4) * AT(k / 4 * 16 + mine % 16, 16 + k % 4)",
        ),
    ),
    "dots": Chip("gfx1030", "", ""),
    "unsigned": Chip("Adreno", "cl_qcom_dot_product8", ""),
    "shuffles": Chip("Adreno", "", _SHUFFLES),
    "blocks": Chip(
        "Intel", _BLOCKS, _BROADCAST + _BLOCK_READ.format(name="intel_sub_group_block_read8", kind="uint", lanes=16)
    ),
}
MATRIX_UNITS = ("xmx8", "xmx16", "wmma", "mfma")

HALVED = {
    "weights": matmul((5, 70), (70, 31)),
    "conv": conv((1, 2, 3, 8), (3, 3), 29),
    "fed": matmul((2, 9, 12), (2, 12, 13), fed=True),
    "packed": packed_product((9, 48), 44, 4, 16, "uint8"),
}
"""Small products, but with enough weights for those to be stored in half precision."""
STOOD_IN = {
    "xmx8-conv": ("xmx8", HALVED["conv"], "matrix_product"),
    "xmx16-fed": ("xmx16", HALVED["fed"], "matrix_product"),
    "wmma-packed": ("wmma", HALVED["packed"], "matrix_product"),
    "mfma-weights": ("mfma", HALVED["weights"], "matrix_product"),
    "halves-fed": ("dots", HALVED["fed"], "dot_halves"),
    "halves-packed": ("dots", HALVED["packed"], "dot_halves"),
    "bytes": ("unsigned", SMALL["conv_int32"], "dot_bytes"),
    "blocks-bytes": ("blocks", quantized((1, 2, 3, 8), (3, 3, 8, 17)), "read_block"),
    **{name: ("shuffles", SMALL[name], "shuffled_word") for name in ("softmax", "packed_gate", "attention_one_query")},
    "one_key": ("shuffles", attention((1,), 1, 1, 128), "shuffled_word"),
    "masked_keys": ("shuffles", attention((1,), 11, 70, 8, mask=(1, 11, 70)), "shuffled_word"),
    "few_slices": ("shuffles", packed_product((1, 32), 24), "shuffled_word"),
}
"""A chip, a case, and the function that it must reach."""
SWEPT_BY_STAND_INS = {"xmx8": matmul((3, 18), (18, 9), fed=True), "blocks": matmul((3, 18), (18, 17))}

SUB_GROUPS_OF_ONE = "int shuffle_span(void) { return 1; }\nint shuffled_word(int mine, int bits) { return mine; }"
"""Barriers are slow, so only the chip "shuffles" has larger ones."""


def used(compilation, function):
    return any(f"{function}(" in each.code.body for each in compilation.scheduled.values())


def extreme_bytes(dtype, zero):
    """A padded convolution of the least and the greatest bytes alone."""

    def build(b):
        ends = np.iinfo(dtype)
        x = b.sub(b.cast(b.feed(b.random.choice([ends.min, ends.max], (1, 4, 5, 8)), dtype), "i4"), zero)
        weights = b.constant(b.random.choice([-128, 127], (3, 3, 8, 20)), "i4")
        return b.conv(x, weights, (1, 1), (1, 1), [(1, 1)] * 2)

    return build


def shallow(computation, schedule, target):
    """Short steps, since the stand-ins' barriers are slow to compile and to simulate."""
    depths = {"matrix": 16, "broadcast": 1}
    return dataclasses.replace(schedule, depth=depths[schedule.name], slices=1) if schedule.name in depths else schedule


def pretending(target, device, chip):
    """The target with the instructions of the chip."""
    name, extensions, _ = CHIPS[chip]
    facts = {"name": name, "vendor": "", "vendor_id": 0, "kind": "gpu", "platform_version": "OpenCL 3.0"}
    reported = dataclasses.replace(device, extensions=frozenset(extensions.split()), **facts)
    return dataclasses.replace(with_instructions(target, reported, lambda quirk: True), sub_groups=SUB_GROUPS_OF_ONE)


class StandInFixture(ExactFixture):
    """A device that runs the kernels of one of `CHIPS`."""

    def __init__(self, context, configuration, chip):
        super().__init__(context, configuration)
        self.target, self._chip = pretending(self.target, context.device, chip), CHIPS[chip]
        self.limit(max_group_size=64, local_memory=16 << 10)

    def rewritten(self, source):
        source = re.sub(r"__attribute__\(\(intel_reqd\w+\(\d+\)\)\)|\bas_half\d+|//.*", "", source)
        source = source.replace("(uint8)(*", "joined(*")
        if self._chip.functions is _SHUFFLES:
            source = source.replace("(void) { return 1; }", "(void) { return 4; }")
            source = source.replace("shuffled_word(as_int(", "exchanged(exchange, as_int(")
        source = source.replace("\n) {\n", "\n) {\n__local uint exchange[64 * 16] __attribute__((aligned(32)));\n")
        return _COMMON + self._chip.functions + super().rewritten(source)
