"""Arm's instructions for sums of products of bytes and of bfloat16, as assembly in kernels for PoCL's CPU device."""

from typing import TYPE_CHECKING

from clinfer.opencl.quirks.clang_extensions import CLANG_EXTENSIONS
from clinfer.opencl.quirks.quirk import Quirk, run_probe

if TYPE_CHECKING:
    from clinfer.opencl.context import Context

# Each adds a number to every lane: 4 × 2 × -1, 8 × 2 × -1, and 2 × 2.0 × 2.0.
_TRIALS = {
    "asimddp": ("dotprod", "sdot %0.4s, %1.16b, %2.4b[0]", "int4", "0x02020202", "-1", -8),
    "i8mm": ("i8mm", "smmla %0.4s, %1.16b, %2.16b", "int4", "0x02020202", "-1", -16),
    "bf16": ("bf16", "bfdot %0.4s, %1.8h, %2.2h[0]", "float4", "0x40004000", "0x40004000", 8),
}
_STEP = r"""
    {{
        {2} sums = convert_{2}(*(__global int4*)x);
        __asm__(".arch armv8.2-a+{0}\n{1}" : "+w"(sums) : "w"((int4)({3})), "w"((int4)({4})));
        *(__global int4*)x = convert_int4(sums);
    }}"""
_PROBE = """
__attribute__((noinline)) void multiply(__global int* x) {{ {} }}
__attribute__((noinline)) void enter(__global int* x) {{ multiply(x); }}
__kernel __attribute__((reqd_work_group_size(1, 1, 1))) void probe(__global int* x) {{ enter(x); }}
"""


def _check(context: "Context") -> None:
    trials = [each for flag, each in _TRIALS.items() if flag in context.device.cpu_flags]
    source = _PROBE.format("".join(_STEP.format(*each) for each in trials))
    run_probe(context, source, 1, [lane + sum(each[-1] for each in trials) for lane in range(4)])


ARM_DOT_PRODUCTS = Quirk(
    "arm-dot-products",
    "products use Arm's sdot, smmla and bfdot",
    concerns=lambda device: CLANG_EXTENSIONS.concerns(device) and "asimddp" in device.cpu_flags,
    tried_on=("3.1",),
    only_where_tried=False,
    check=_check,
    needs=(CLANG_EXTENSIONS,),
    kept_as=_STEP,
)
