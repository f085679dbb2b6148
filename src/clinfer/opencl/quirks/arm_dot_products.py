"""Arm's instructions for sums of products of bytes and of bfloat16, in kernels for PoCL's CPU device."""

from typing import TYPE_CHECKING

from clinfer.arm_assembly import arm_dot
from clinfer.opencl.quirks.clang_extensions import CLANG_EXTENSIONS
from clinfer.opencl.quirks.quirk import Quirk, run_probe

if TYPE_CHECKING:
    from clinfer.opencl.context import Context

_TRIALS = {
    "asimddp": (arm_dot("sdot", "sums", "(int4)(0x02020202)", "(int4)(-1)"), 4 * 2 * -1),
    "i8mm": (arm_dot("smmla", "sums", "(int4)(0x02020202)", "(int4)(-1)"), 8 * 2 * -1),
    "bf16": (arm_dot("bfdot", "floats", "(int4)(0x40004000)", "(int4)(0x40404040)"), 2 * 2 * 3),
}
"""For each feature, a statement and what it adds to every lane."""
_PROBE = """
__attribute__((noinline)) void multiply(__global int4* x) {{
    int4 sums = *x;
    float4 floats = 0;
    {}
    *x = sums + convert_int4(floats);
}}
__attribute__((noinline)) void enter(__global int4* x) {{ multiply(x); }}
__kernel __attribute__((reqd_work_group_size(1, 1, 1))) void probe(__global int4* x) {{ enter(x); }}
"""


def _check(context: "Context") -> None:
    statements, added = zip(*(each for flag, each in _TRIALS.items() if flag in context.device.cpu_flags), strict=True)
    run_probe(context, _PROBE.format("\n".join(statements)), 1, [lane + sum(added) for lane in range(4)])


ARM_DOT_PRODUCTS = Quirk(
    "arm-dot-products",
    "products use Arm's sdot, smmla and bfdot",
    concerns=lambda device: CLANG_EXTENSIONS.concerns(device) and "asimddp" in device.cpu_flags,
    tried_on=("3.1",),
    only_where_tried=False,
    check=_check,
    needs=(CLANG_EXTENSIONS,),
)
