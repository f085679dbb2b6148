"""Elementary functions for CPUs, whose drivers' own are calls, and often of four lanes at a time.

They are written as library.py's are. docs/performance.md has their errors.
"""

_EXPONENT = """
            const $I bits = as_$I(x < FLT_MIN ? x * 8388608.0f : x) - 0x3f3504f3;
            const $T n = as_$T((bits >> 23) + 0x4b400000) - (x < FLT_MIN ? ($T)(12582935.0f) : ($T)(12582912.0f));
""".strip()
"""Statements that give n, for which x / 2^n is within a factor of sqrt(2) of 1. `bits` holds the rest of x."""

DEFINITIONS = {
    "exp": """
        // 2^n * e^r with |r| <= ln(2) / 2.
        static inline $T exp_$T($T x) {
            x = x < -104.0f ? ($T)(-104.0f) : x;
            x = x > 89.0f ? ($T)(89.0f) : x;
            const $T shifted = x * 1.44269504f + 12582912.0f;
            const $T n = shifted - 12582912.0f;
            const $T r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
            const $T p = (((0.0013751389f * r + 0.008368927f) * r + 0.041669536f) * r + 0.16666518f) * r + 0.49999988f;
            return scaled_$T((p * r + 1.0f) * r + 1.0f, n, shifted);
        }""",
    "scaled": """
        // x * 2^n, where n is also the low bits of `shifted`. In two halves, to overflow and vanish as late as it can.
        static inline $T scaled_$T($T x, $T n, $T shifted) {
            const $I power = as_$I(shifted) - 0x4b400000, first = power >> 1;
            return x * as_$T((first + 127) << 23) * as_$T((power - first + 127) << 23);
        }""",
    "decay": """
        // exp for x <= 0, as softmax needs it. What would be subnormal is zero.
        static inline $T decay_$T($T x) {
            const $T shifted = x * 1.44269504f + 12582912.0f;
            const $T n = shifted - 12582912.0f;
            const $T r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
            const $T p = (((0.0013751389f * r + 0.008368927f) * r + 0.041669536f) * r + 0.16666518f) * r + 0.49999988f;
            const $T power = as_$T((as_$I(shifted) - (0x4b400000 - 127)) << 23);
            return x < -87.0f ? ($T)(0.0f) : ((p * r + 1.0f) * r + 1.0f) * power;
        }""",
    "expm1": """
        // As exp, with the 1 left out of the series. Half the power is applied first, so that it cannot overflow.
        static inline $T expm1_$T($T x) {
            const $T y = x < -20.0f ? ($T)(-20.0f) : x > 89.0f ? ($T)(89.0f) : x;
            const $T shifted = y * 1.44269504f + 12582912.0f;
            const $T n = shifted - 12582912.0f;
            const $T r = (y - n * 0.693359375f) + n * 2.12194440e-4f;
            const $T high = (1.9841270e-4f * r + 0.0013888889f) * r + 0.008333334f;
            const $T small = (((high * r + 0.041666668f) * r + 0.16666667f) * r + 0.5f) * r * r + r;
            const $T power = as_$T((as_$I(shifted) - (0x4b400000 - 126)) << 23);
            const $T result = n == 0.0f ? small : (power * small + (power - 0.5f)) * 2.0f;
            return as_$T(as_$I(result) | (as_$I(x) & INT_MIN));
        }""",
    "log": f"""
        // x is 2^n * (1 + f), with 1 + f within a factor of sqrt(2) of 1. Its log is 2 atanh(s), and 2s is f - s * f.
        static inline $T log_$T($T x) {{
            {_EXPONENT}
            const $T f = as_$T((bits & 0x7fffff) + 0x3f3504f3) - 1.0f, s = f / (2.0f + f), z = s * s;
            const $T series = (((0.22222222f * z + 0.2857143f) * z + 0.4f) * z + 0.6666667f) * z;
            const $T result = n * 0.693359375f + (f - (s * (f - series) + n * 2.12194440e-4f));
            return x > 0.0f ? (x < INFINITY ? result : x) : x == 0.0f ? ($T)(-INFINITY) : ($T)(NAN);
        }}""",
    "log1p": """
        // What rounding takes from 1 + x comes back through the derivative.
        static inline $T log1p_$T($T x) {
            const $T sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum;
            const $T result = log_$T(sum) + ((sum > 0.0f) & (sum < INFINITY) ? lost : ($T)(0.0f));
            return as_$T(as_$I(result) | (as_$I(x) & INT_MIN));
        }""",
    "tanh": """
        static inline $T tanh_$T($T x) {
            const $T z = x * x;
            const $T p = (((1.3354646e-8f * z + 2.060907e-5f) * z + 0.0034955873f) * z + 0.13381025f) * z + 1.0f;
            const $T q = (((7.7765515e-7f * z + 0.00032856336f) * z + 0.025876978f) * z + 0.46714342f) * z + 1.0f;
            return x > 7.9f ? ($T)(1.0f) : x < -7.9f ? ($T)(-1.0f) : x * p / q;
        }""",
    "erf": """
        static inline $T erf_$T($T x) {
            const $T z = x * x;
            const $T high = (2.0664672e-6f * z + 0.00028506332f) * z + 0.0037383898f;
            const $T p = ((high * z + 0.052668218f) * z + 0.18966784f) * z + 1.1283791f;
            const $T low = (3.8270016e-5f * z + 0.001157387f) * z + 0.014914365f;
            const $T q = ((low * z + 0.113819376f) * z + 0.5014215f) * z + 1.0f;
            return x > 3.6f ? ($T)(1.0f) : x < -3.6f ? ($T)(-1.0f) : x * p / q;
        }""",
    "sigmoid": """
        static inline $T sigmoid_$T($T x) {
            const $T small = decay_$T(as_$T(as_$I(x) | INT_MIN));
            return (x < 0.0f ? small : ($T)(1.0f)) / (1.0f + small);
        }""",
    "atan": """
        // Beyond 1 it is a right angle less that of 1 / x.
        static inline $T atan_$T($T x) {
            const $T size = as_$T(as_$I(x) & INT_MAX), t = size > 1.0f ? 1.0f / size : size, z = t * t;
            const $T high = ((0.0029206846f * z - 0.0163679f) * z + 0.043211814f) * z - 0.0755221f;
            const $T p = (((high * z + 0.10666003f) * z - 0.14211056f) * z + 0.19993773f) * z - 0.33333153f;
            const $T angle = p * z * t + t;
            return as_$T(as_$I(size > 1.0f ? 1.5707964f - angle : angle) | (as_$I(x) & INT_MIN));
        }""",
    "small_asin": """
        // Of x up to a half, and beyond that of the half angle's sine, which is sqrt((1 - |x|) / 2).
        static inline $T small_asin_$T($T x) {
            const $T size = as_$T(as_$I(x) & INT_MAX), z = size > 0.5f ? 0.5f - 0.5f * size : x * x;
            const $T t = size > 0.5f ? sqrt_$T(z) : x;
            const $T p = (((0.042166334f * z + 0.024179501f) * z + 0.04547038f) * z + 0.074952975f) * z + 0.16666752f;
            return p * z * t + t;
        }""",
    "asin": """
        static inline $T asin_$T($T x) {
            const $T angle = small_asin_$T(x), size = as_$T(as_$I(x) & INT_MAX);
            return as_$T(as_$I(size > 0.5f ? 1.5707964f - 2.0f * angle : angle) | (as_$I(x) & INT_MIN));
        }""",
    "acos": """
        static inline $T acos_$T($T x) {
            const $T angle = small_asin_$T(x);
            return x > 0.5f ? 2.0f * angle : x < -0.5f ? 3.1415927f - 2.0f * angle : 1.5707964f - angle;
        }""",
    "wave": """
        // sin(x + phase * pi), for a phase of 0 or a half. The first part of pi has an exact product up to x = 1e6.
        static inline $T wave_$T($T x, double phase) {
            const $D wide = convert_$D(x), shifted = (wide * M_1_PI + phase) + 0x1.8p52;
            const $D k = (shifted - 0x1.8p52) - phase;
            const $D r = (wide - k * 0x1.921fb544p1) - k * 0x1.0b4611a626331p-33, z = r * r;
            const $D p = (((2.605630958e-06 * z - 0.0001980953889) * z + 0.008333065429) * z - 0.1666665952) * z + 1.0;
            $T result = convert_$T(as_$D(as_$L(p * r) ^ as_$L(shifted) << 63));
            $I far = as_$T(as_$I(x) & INT_MAX) > 1e6f;
            int any_far = 0;
            for (int lane = 0; lane < sizeof(x) / 4; lane++) any_far |= ((int*)&far)[lane];
            return any_far ? (far ? far_wave_$T(x, phase) : result) : result;
        }""",
    "far_wave": """
        static inline $T far_wave_$T($T x, double phase) {
            float* const lanes = (float*)&x;
            #pragma nounroll
            for (int at = 0; at < sizeof(x) / 4; at++) lanes[at] = phase == 0 ? sin(lanes[at]) : cos(lanes[at]);
            return x;
        }""",
    "fmod": """
        // Exact in doubles while the quotient has no more bits than a float.
        static inline $T fmod_$T($T a, $T b) {
            const $T x = as_$T(as_$I(a) & INT_MAX), y = as_$T(as_$I(b) & INT_MAX);
            const $D wide = convert_$D(y), rest = convert_$D(x) - (convert_$D(x) / wide + 0x1p52 - 0x1p52) * wide;
            $T result = as_$T(as_$I(convert_$T(rest < 0.0 ? rest + wide : rest)) | (as_$I(a) & INT_MIN));
            $I is_near = (x * 0x1p-24f < y) & (y < INFINITY);
            int all_near = -1;
            for (int lane = 0; lane < sizeof(a) / 4; lane++) all_near &= ((int*)&is_near)[lane];
            if (all_near) return result;
            #pragma nounroll
            for (int at = 0; at < sizeof(a) / 4; at++) ((float*)&result)[at] = fmod(((float*)&a)[at], ((float*)&b)[at]);
            return result;
        }""",
    "pow": f"""
        // 2^(b * log2|a|), with the series of log and exp. In doubles, so that a power that is a float comes out exact.
        static inline $T pow_$T($T a, $T b) {{
            const $T x = as_$T(as_$I(a) & INT_MAX), y = as_$T(as_$I(b) & INT_MAX);
            {_EXPONENT}
            const $D m = convert_$D(as_$T((bits & 0x7fffff) + 0x3f3504f3)), s = (m - 1.0) / (m + 1.0), z = s * s;
            const $D tail = (z * (1.0 / 13) + 1.0 / 11) * z + 1.0 / 9;
            const $D series = (((tail * z + 1.0 / 7) * z + 0.2) * z + 1.0 / 3) * z;
            const $D whole = convert_$D(x == 0.0f ? ($T)(-INFINITY) : x < INFINITY ? n : x);
            const $D free = convert_$D(b) * ((series * s + s) * (2.0 * M_LOG2E) + whole);
            const $D t = free < -200.0 ? ($D)(-200.0) : free > 200.0 ? ($D)(200.0) : free, shifted = t + 0x1.8p52;
            const $D r = (t - (shifted - 0x1.8p52)) * M_LN2;
            const $D high = (((r * (1.0 / 40320) + 1.0 / 5040) * r + 1.0 / 720) * r + 1.0 / 120) * r + 1.0 / 24;
            const $D p = (((high * r + 1.0 / 6) * r + 0.5) * r + 1.0) * r + 1.0;
            const $T size = convert_$T(p * as_$D((as_$L(shifted) + 1023) << 52));
            const $T result = (b == 0.0f) | (a == 1.0f) | ((x == 1.0f) & (y == INFINITY)) ? ($T)(1.0f) : size;
            const $T sign = nearest_$T(0.5f * y) == 0.5f * y ? ($T)(0.0f) : as_$T(as_$I(a) & INT_MIN);
            const $T if_fraction = (a < 0.0f) & (x < INFINITY) ? ($T)(NAN) : result;
            return nearest_$T(y) == y ? as_$T(as_$I(result) | as_$I(sign)) : if_fraction;
        }}""",
}

_IN_FLOATS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sigmoid", "atan", "asin", "acos")
PATTERNS = {name: name + "_{type}({a})" for name in _IN_FLOATS} | {
    "sqrt": "sqrt_{type}({a})",
    "rsqrt": "{one} / sqrt_{type}({a})",
}
IN_DOUBLES = {
    "sin": "wave_{type}({a}, 0.0)",
    "cos": "wave_{type}({a}, 0.5)",
    "pow": "pow_{type}({a}, {b})",
    "fmod": "fmod_{type}({a}, {b})",
}
"""For a device that has them."""
