"""Floats into bytes and back, without the slow instructions for conversion."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from clinfer.kernels import arithmetic
from clinfer.kernels.computation import Step
from clinfer.kernels.values import BYTES, COMPUTED_AS, Value, lanes_of, literal, vector_type

if TYPE_CHECKING:
    from clinfer.kernels.scope import Scope

ROUNDER = 3 << 22
"""Added to a small float, it pushes the fraction out, and leaves the nearest whole number in the lowest bits."""
_ROUNDER_BITS = 0x4B400000


def _packing(scalar: str, kind: str) -> str:
    return f"""
        // Rounds, saturates and packs. That takes Hopper two instructions.
        static inline uint packed_{scalar}s(float4 x) {{
            uint word;
            __asm__("{{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; "
                "cvt.rni.s32.f32 d, %4; cvt.pack.sat.{kind}.s32.b32 c, d, c, 0; "
                "cvt.pack.sat.{kind}.s32.b32 %0, b, a, c; }}"
                : "=r"(word) : "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));
            return word;
        }}"""


FUNCTIONS = {
    "packed_chars": _packing("char", "s8"),
    "packed_uchars": _packing("uchar", "u8"),
    "above_rounder": f"""
        // Each byte of the word plus {ROUNDER}.
        static inline float4 above_rounder(uint word) {{
            uint a, b, c, d;
            __asm__("prmt.b32 %0, %4, %5, 0x7650; prmt.b32 %1, %4, %5, 0x7651; "
                "prmt.b32 %2, %4, %5, 0x7652; prmt.b32 %3, %4, %5, 0x7653;"
                : "=&r"(a), "=&r"(b), "=&r"(c), "=&r"(d) : "r"(word), "r"({_ROUNDER_BITS:#x}));
            return as_float4((uint4)(a, b, c, d));
        }}""",
}


def quantized(scope: Scope, x: Value, step: Step) -> Value:
    zero, low, high = map(step.attr, ("zero", "low", "high"))
    scalar, target = COMPUTED_AS[step.dtype], scope.writer.target

    def with_number(op: str, value: Value, number: float) -> Value:
        return scope.named(arithmetic.apply(op, (value, literal(number, value.scalar)), target, True))

    if target.approximations and x.lanes % 4 == 0:
        x, limits = with_number("add", x, zero) if zero else scope.named(x), np.iinfo(step.dtype)
        x = with_number("max", x, low) if low > limits.min else x
        x = with_number("min", x, high) if high < limits.max else x
        words = (f"packed_{scalar}s({x}.s{''.join(f'{at + n:x}' for n in range(4))})" for at in range(0, x.lanes, 4))
        whole = f"({vector_type('uint', x.lanes // 4)})({', '.join(words)})"
        return Value(f"as_{vector_type(scalar, x.lanes)}({whole})", scalar, x.lanes)
    # An odd zero point would send ties to the odd neighbour, so that part of it comes after the rounding.
    bits = arithmetic.bitcast(with_number("add", with_number("max", x, low - zero), ROUNDER + zero - zero % 2), "int")
    # Positive floats are ordered as their bits. Of a float's bound before an addition, LLVM makes a slow selection.
    bits = with_number("min", scope.named(bits), _ROUNDER_BITS + high - zero % 2)
    return (with_number("add", bits, 1) if zero % 2 else bits).converted(scalar)


def are_packed(scope: Scope, x: Value) -> bool:
    """Whether they are whole words of bytes, on a GPU that takes those apart in one instruction a byte."""
    return scope.writer.target.approximations and BYTES[x.scalar] == 1 and x.lanes % 4 == 0


def floats_of(scope: Scope, x: Value) -> Value:
    """Exact. NVIDIA's own instruction runs at an eighth of the rate of an addition."""
    words = scope.named(Value(f"as_{vector_type('uint', x.lanes // 4)}({x})", "uint", x.lanes // 4))
    lift = 128 * (x.scalar == "char")
    fours = (f"above_rounder({word} ^ {lift * 0x01010101:#x}u)" for word in lanes_of(words))
    return Value(f"(float{x.lanes})({', '.join(fours)}) - {ROUNDER + lift}.0f", "float", x.lanes)
