"""Functions of floats in a few of NVIDIA's instructions each, for kernels whose results are rounded to halves or bytes.

Their errors are a few units of a float's last place, and for `erf` and `tanh` under 1e-6 in all.
"""

from clinfer.kernels.computation import Computation
from clinfer.kernels.values import Value, lanes_of

_DECIDING = {"floor", "ceil", "round", "round_away", "mod", "fmod", "floor_div", "equal", "less", "less_equal", "sign"}
"""A last bit of their operands can change their results by a whole step."""


def _instruction(name: str, instruction: str) -> str:
    return f"""
        static inline float {name}(float x) {{
            __asm__("{instruction} %0, %0;" : "+f"(x));
            return x;
        }}"""


def _of_two(name: str, instruction: str) -> str:
    return f"""
        static inline float {name}(float a, float b) {{
            __asm__("{instruction} %0, %0, %1;" : "+f"(a) : "f"(b));
            return a;
        }}"""


_OF_TWO = {"div": "div.full.f32", "max": "max.NaN.f32", "min": "min.NaN.f32"}
FUNCTIONS = {
    "quick_exp2": _instruction("quick_exp2", "ex2.approx.ftz.f32"),
    "quick_reciprocal": _instruction("quick_reciprocal", "rcp.approx.ftz.f32"),
    **{f"quick_{op}": _of_two(f"quick_{op}", instruction) for op, instruction in _OF_TWO.items()},
    "quick_sigmoid": """
        static inline float quick_sigmoid(float x) {
            return quick_reciprocal(1.0f + quick_exp2(x * -1.442695f));
        }""",
    "quick_tanh": """
        static inline float quick_tanh(float x) {
            return fabs(x) < 0.005f ? x : 1.0f - 2.0f * quick_reciprocal(1.0f + quick_exp2(x * 2.88539f));
        }""",
    "quick_erf": """
        // The polynomial is the logarithm of what is missing to one.
        static inline float quick_erf(float x) {
            const float z = fabs(x), high = (-0.0029441686f * z + 0.02959008f) * z - 0.14866567f;
            return copysign(1.0f - quick_exp2(((high * z - 0.91850936f) * z - 1.627889f) * z), x);
        }""",
}
OPERATORS = (*_OF_TWO, "sigmoid", "tanh", "erf")


def tolerates_approximations(computation: Computation) -> bool:
    """Its results must be halves, or the bytes of a sum, whose last bits differ between runtimes anyway."""
    steps, anchor = computation.steps, computation.main.op
    # The sums of a window's lines are in single precision only because they may be large.
    sums = {at for at, each in enumerate(steps) if each.op == "reduce" != anchor}
    results = {stored for number, stored in computation.outputs if number not in sums}
    rounded = {"float16", *("int8", "uint8") * (anchor in ("conv", "matmul", "attention", "reduce"))}
    casts = ((steps[each.inputs[0]].dtype, each.dtype) for each in steps if each.op == "cast")
    truncates = any(source.startswith("float") and not result.startswith("float") for source, result in casts)
    return bool(results) and results <= rounded and not truncates and _DECIDING.isdisjoint(each.op for each in steps)


def approximated(op: str, a: Value, b: Value) -> Value:
    a, b = (each._replace(text=f"({each})") for each in (a, b))
    calls = (
        f"quick_{op}({x}, {y})" if op in _OF_TWO else f"quick_{op}({x})"
        for x, y in zip(*map(lanes_of, (a, b)), strict=True)
    )
    return Value(f"({a.type})({', '.join(calls)})", a.scalar, a.lanes)
