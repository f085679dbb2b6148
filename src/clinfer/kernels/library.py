"""Types and functions that a kernel may name. Those that it does are put above it."""

import re
import string

from clinfer.kernels import approximations, polynomials, quantizing, without_fma
from clinfer.kernels.hopper import HOPPER_FUNCTIONS
from clinfer.kernels.ptx import PTX_FUNCTIONS
from clinfer.targets.target import Target

# $T is the type that the name ends with, $S its scalar, $N its lanes, and $I, $L and $D the int, long and double types
# with them. $M is half as many lanes, and $H the long type with those.
_DEFINITIONS = {
    **polynomials.DEFINITIONS,
    **without_fma.DEFINITIONS,
    "sqrt": """
        static inline $T sqrt_$T($T x) {
            return sqrt(x);
        }""",
    "unaligned": "typedef $T unaligned_$T __attribute__((aligned(sizeof($S))));",
    "widened": """
        // Through a register, so that memory is read in one access and not one a lane.
        static inline $T widened_$T(ushort$N bits) {
            return vload_half$N(0, (const half*)&bits);
        }""",
    "vcvtph2ps": """
        // The driver's own conversion may be a call.
        static inline $T vcvtph2ps_$T(ushort$N bits) {
            $T x;
            __asm__("vcvtph2ps %1, %0" : "=v"(x) : "v"(bits));
            return x;
        }""",
    "halved": """
        static inline ushort$N halved_$T($T x) {
            ushort$N bits;
            vstore_half$N(x, 0, (half*)&bits);
            return bits;
        }""",
    "nearest": """
        // Adding 2^23 pushes the fraction out. Larger numbers have none.
        static inline $T nearest_$T($T x) {
            const $T size = as_$T(as_$I(x) & INT_MAX);
            const $T whole = size < 8388608.0f ? (size + 8388608.0f) - 8388608.0f : size;
            return as_$T(as_$I(whole) | (as_$I(x) & INT_MIN));
        }""",
    "floor": """
        static inline $T floor_$T($T x) {
            const $T whole = nearest_$T(x);
            return whole > x ? whole - 1.0f : whole;
        }""",
    "round_away": """
        static inline $T round_away_$T($T x) {
            const $T whole = floor_$T(as_$T(as_$I(x) & INT_MAX) + 0.49999997f);
            return as_$T(as_$I(whole) | (as_$I(x) & INT_MIN));
        }""",
    "floor_mod": """
        static inline $T floor_mod_$T($T a, $T b) {
            const $T r = fmod(a, b);
            return (r != ($T)(0)) & ((r < ($T)(0)) != (b < ($T)(0))) ? r + b : r;
        }""",
    "quotient": """
        // Correctly rounded, however rough the device's division. Mantissas keep the remainders from underflowing.
        static inline $T quotient_$T($T a, $T b) {
            $I above, below;
            const $T x = frexp(a, &above), y = frexp(b, &below);
            const $T inverse = 1.0f / y;
            const $T rough = x * inverse, near = fma(-rough, y, x) * inverse + rough, rest = fma(-near, y, x);
            const $T next = as_$T(as_$I(near) + ((as_$I(rest) ^ as_$I(x)) >> 31 | 1));
            const $T best = fabs(fma(-next, y, x)) < fabs(rest) ? next : near;
            return (rough == 0.0f) | (rest != rest) ? rough : ldexp(best, above - below);
        }""",
    "root": """
        // Correctly rounded, however rough the device's square root: a step of Newton's, then Tuckerman's test.
        static inline $T root_$T($T a) {
            $I power;
            const $T mantissa = frexp(a, &power), x = (power & 1) == 1 ? mantissa + mantissa : mantissa;
            const $T rough = sqrt(x);
            const $T step = 0.5f / rough;
            const $T near = fma(-rough, rough, x) * step + rough;
            const $T down = as_$T(as_$I(near) - 1), up = as_$T(as_$I(near) + 1);
            const $T best = fma(-down, near, x) <= 0.0f ? down : fma(-up, near, x) > 0.0f ? up : near;
            return (x > 0.0f) & (x < INFINITY) ? ldexp(best, power >> 1) : rough;
        }""",
    "div": """
        // A CPU traps on a zero divisor, and on the lowest number over -1.
        static inline $T div_$T($T a, $T b) {
            const $T zero = ($T)(0), one = ($T)(1);
            const $T divisor = (b == zero) | ((b < zero) & (b + one == zero)) ? one : b;
            return b == divisor ? a / divisor : a * b;
        }""",
    "floor_div": """
        static inline $T floor_div_$T($T a, $T b) {
            const $T zero = ($T)(0), q = div_$T(a, b);
            return (b != zero) & (q * b != a) & ((a < zero) != (b < zero)) ? q - ($T)(1) : q;
        }""",
    "power": """
        static inline $T power_$T($T a, $T b) {
            const $T zero = ($T)(0), one = ($T)(1);
            $T result = (b < zero) & (a != one) & (a + one != zero) ? zero : one;
            for (int bit = 0; bit < 8 * (int)sizeof($S); bit++) {
                result = ((b >> ($T)(bit)) & one) == one ? result * a : result;
                a *= a;
            }
            return result;
        }""",
    "mul_high_rounded": """
        static inline $T mul_high_rounded_$T($T a, $T b) {
            const $T high = convert_$T((convert_$L(a) * convert_$L(b) + (1l << 30)) >> 31);
            return high == INT_MIN ? ($T)(INT_MAX) : high;
        }""",
    "mul_high_in_words": """
        static inline $T mul_high_in_words_$T($T a, $T b) {
            const u$T low = as_u$T(a) * as_u$T(b);
            const $T high = as_$T((as_u$T(mul_hi(a, b)) << 1) + (((low >> 30) + 1) >> 1));
            return high == INT_MIN ? ($T)(INT_MAX) : high;
        }""",
    "mul_high_by_halves": """
        // The even and the odd lanes in turn, where they lie, since widening a vector costs shuffles.
        static inline $T mul_high_by_halves_$T($T a, $T b) {
            const $H x = as_$H(a), y = as_$H(b);
            const $H even = (x << 32 >> 32) * (y << 32 >> 32) + (1l << 30), odd = (x >> 32) * (y >> 32) + (1l << 30);
            const $T high = as_$T(($H)(0xffffffffl)) ? as_$T(even >> 31) : as_$T(odd << 1);
            return high == INT_MIN ? ($T)(INT_MAX) : high;
        }""",
    "bfloat16": """
        // The nearest, with ties to even. A NaN stays one.
        static inline ushort$N bfloat16_$T($T x) {
            const uint$N bits = as_uint$N(x);
            return convert_ushort$N((x == x ? bits + 0x7fffu + (bits >> 16 & 1u) : (uint$N)(0x7fc00000u)) >> 16);
        }""",
    "high_word": """
        // Of a × b + 2³⁰. With `away`, that is taken from a negative product instead.
        static inline $T high_word_$T($T a, $T b, const int away) {
            const $L product = convert_$L(a) * convert_$L(b);
            return convert_$T(product + (away ? product >> 63 << 31 | 1l << 30 : ($L)(1l << 30)) >> 32);
        }""",
    "high_word_by_halves": """
        static inline $T high_word_by_halves_$T($T a, $T b, const int away) {
            const $H x = as_$H(a), y = as_$H(b), up = 1l << 30;
            const $H even = (x << 32 >> 32) * (y << 32 >> 32), odd = (x >> 32) * (y >> 32);
            const $T low = as_$T(even + (away ? even >> 63 << 31 | up : up) >> 32);
            return as_$T(($H)(0xffffffffl)) ? low : as_$T(odd + (away ? odd >> 63 << 31 | up : up));
        }""",
    "shift_right_rounded": """
        static inline $T shift_right_rounded_$T($T x, $T count) {
            const $T mask = ~(($T)(-1) << count);
            return (x >> count) + ((x & mask) > (mask >> 1) - (x >> 31) ? ($T)(1) : ($T)(0));
        }""",
}
# These two take no vector's address, which would put it in scratch memory.
_BY_CONVERSION = {
    "widened": """
        static inline $T widened_$T(ushort$N bits) {
            return convert_$T(as_half$N(bits));
        }""",
    "halved": """
        static inline ushort$N halved_$T($T x) {
            return as_ushort$N(convert_half$N(x));
        }""",
}
_IN_AVX512 = {
    "sqrt": """
        static inline $T sqrt_$T($T x) {
            return __builtin_ia32_sqrtps512(x, 4);
        }""",
    "scaled": """
        static inline $T scaled_$T($T x, $T n, $T shifted) {
            return __builtin_ia32_scalefps512_mask(x, n, x, -1, 4);
        }""",
}
_SQRT_IN_HALVES = """
    static inline $T sqrt_$T($T x) {
        return ($T)(sqrt_float$M(x.lo), sqrt_float$M(x.hi));
    }"""
_IN_HALVES = {
    "widened": """
        static inline $T widened_$T(ushort$N bits) {
            return ($T)(widened_float$M(bits.lo), widened_float$M(bits.hi));
        }""",
    "halved": """
        static inline ushort$N halved_$T($T x) {
            return (ushort$N)(halved_float$M(x.lo), halved_float$M(x.hi));
        }""",
}
_NAME = re.compile(rf"\b({'|'.join(_DEFINITIONS)})_(float|double|u?(?:char|short|int|long))(\d*)\b")


def _definition(name: str, scalar: str, lanes: str, target: Target) -> str:
    if name in _IN_AVX512 and target.clang and target.lanes == 16 and (scalar, lanes) == ("float", "16"):
        return _IN_AVX512[name]
    if name == "sqrt" and target.narrow_library and lanes in ("8", "16"):
        return _SQRT_IN_HALVES
    if name not in _IN_HALVES or not lanes:
        return _DEFINITIONS[name]
    if not target.addressable_registers:
        return (_BY_CONVERSION if target.half_arithmetic else _IN_HALVES)[name]
    return (_IN_HALVES if target.narrow_library and lanes == "16" else _DEFINITIONS)[name]


def definitions(code: str, target: Target) -> list[str]:
    """What the code needs, each after what it needs itself."""
    found: dict[tuple[str, ...], str] = {}

    def visit(text: str, itself: tuple[str, ...]) -> None:
        for use in _NAME.findall(text):
            if use != itself and use not in found:
                name, scalar, lanes = use
                definition = _definition(name, scalar, lanes, target)
                if not target.fused_multiply_add:
                    definition = definition.replace("fma(", "cancelled_$T(")
                if target.asks_for_avx512:
                    definition = definition.replace(
                        "inline", f"inline __attribute__((always_inline)) {target.attributes}"
                    )
                definition = definition.replace("$T", scalar + lanes).replace("$S", scalar).replace("$N", lanes)
                definition = definition.replace("$I", "int" + lanes).replace("$L", "long" + lanes)
                definition = definition.replace("$D", "double" + lanes)
                definition = definition.replace("$H", f"long{int(lanes or 0) // 2}")
                definition = definition.replace("$M", "" if lanes == "2" else str(int(lanes or 0) // 2))
                visit(definition, use)
                found[use] = definition

    visit(code, ())
    return [
        *target.definitions(code),
        *found.values(),
        *(_in_assembly(code) if not target.cpu else ()),
    ]


def _in_assembly(code: str) -> list[str]:
    """NVIDIA's functions that the code names, or that those do. Each names only earlier ones."""
    needed: list[str] = []
    for name, text in reversed(
        (PTX_FUNCTIONS | HOPPER_FUNCTIONS | approximations.FUNCTIONS | quantizing.FUNCTIONS).items()
    ):
        if any(f"{name}(" in each for each in (code, *needed)):
            needed.insert(0, text)
    return needed


def own_conversions(code: str, clang: bool) -> list[str]:
    """Has the compiler convert wide vectors itself, in place of its library. Plain OpenCL C does it in fours."""
    types = dict.fromkeys(re.findall(r"\bconvert_([a-z]+(?:8|16))\(", code))
    convert = (lambda each: f"__builtin_convertvector(x, {each})") if clang else _converted_in_fours
    return [f"#undef convert_{each}\n#define convert_{each}(x) {convert(each)}" for each in types]


def _converted_in_fours(kind: str) -> str:
    fours = ("lo", "hi") if kind.endswith("8") else ("lo.lo", "lo.hi", "hi.lo", "hi.hi")
    return f"(({kind})({', '.join(f'convert_{kind.rstrip(string.digits)}4((x).{each})' for each in fours)}))"
