"""The elementwise operators in OpenCL C.

Plain operators are preferred to built-in functions, which the embedded CPU driver calls and does not inline.
"""

from collections.abc import Sequence

from clinfer.kernels import approximations, polynomials, without_fma
from clinfer.kernels.values import BYTES, Value, is_float, literal, vector_type
from clinfer.targets.target import Target

_SAME_NAME = "floor ceil sqrt rsqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf"

_LANE_BY_LANE = {*_SAME_NAME.split(), "fmod", "pow", "atan2"} - {"floor", "ceil", "sqrt", "rsqrt", "exp"}
"""Mesa's library reaches the lanes of these functions' vectors by pointers."""

# {a} and {b} are the operands; {zero} and {one} have their type.
_ANY = {
    "neg": "-{a}",
    "add": "{a} + {b}",
    "sub": "{a} - {b}",
    "mul": "{a} * {b}",
    "sign": "{a} > {zero} ? {one} : {a} < {zero} ? -{one} : {a}",
    "max": "{a} < {b} ? {b} : {a}",
    "min": "{a} > {b} ? {b} : {a}",
}
_FLOAT = {
    **{name: name + "({a})" for name in _SAME_NAME.split()},
    "abs": "fabs({a})",
    "round": "rint({a})",
    "round_away": "round({a})",
    "sigmoid": "{one} / ({one} + exp(-{a}))",
    "div": "{a} / {b}",
    "floor_div": "floor({a} / {b})",
    "fmod": "fmod({a}, {b})",
    "mod": "floor_mod_{type}({a}, {b})",
    "pow": "pow({a}, {b})",
    "atan2": "atan2({a}, {b})",
}
_KEEPING_NAN = {"max": "(({a} < {b}) | ({b} != {b})) ? {b} : {a}", "min": "(({a} > {b}) | ({b} != {b})) ? {b} : {a}"}
_FLOAT_ON_CPU = {
    **polynomials.PATTERNS,
    "abs": "{a} <= {zero} ? {zero} - {a} : {a}",
    "round": "nearest_{type}({a})",
    "round_away": "round_away_{type}({a})",
    "floor": "floor_{type}({a})",
    "ceil": "-floor_{type}(-{a})",
}
# A last bit decides Floor(n / n) and a quantization step, perhaps in a later kernel. Doubles are always rounded right.
_CORRECTED = {
    "div": "quotient_{type}({a}, {b})",
    "floor_div": "floor(quotient_{type}({a}, {b}))",
    "sqrt": "root_{type}({a})",
}
_INTEGER = {
    "abs": "{a} < {zero} ? -{a} : {a}",
    "div": "div_{type}({a}, {b})",
    "fmod": "{b} == {zero} ? {zero} : {a} - div_{type}({a}, {b}) * {b}",
    "floor_div": "floor_div_{type}({a}, {b})",
    "mod": "{b} == {zero} ? {zero} : {a} - floor_div_{type}({a}, {b}) * {b}",
    "pow": "power_{type}({a}, {b})",
    "not": "~{a}",
    "and": "{a} & {b}",
    "or": "{a} | {b}",
    "xor": "{a} ^ {b}",
    "shift_left": "({b} < {zero}) | ({b} > {last_bit}) ? {zero} : {a} << {b}",
    "shift_right": "({b} < {zero}) | ({b} > {last_bit}) ? {a} >> {last_bit} >> {one} : {a} >> {b}",
    "mul_high_rounded": "mul_high_rounded_{type}({a}, {b})",
    "mul_high_up": "high_word_{type}({a}, {b}, 0)",
    "mul_high_away": "high_word_{type}({a}, {b}, 1)",
    "shift_right_rounded": "shift_right_rounded_{type}({a}, {b})",
}
_BY_HALVES = {
    "mul_high_rounded": "mul_high_by_halves_{type}({a}, {b})",
    "mul_high_up": "high_word_by_halves_{type}({a}, {b}, 0)",
    "mul_high_away": "high_word_by_halves_{type}({a}, {b}, 1)",
}
_COMPARISONS = {"equal": "{a} == {b}", "less": "{a} < {b}", "less_equal": "{a} <= {b}", "isnan": "{a} != {a}"}
_SIGNED_OF_SIZE = {1: "char", 2: "short", 4: "int", 8: "long"}

COMBINING = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
"""The operator behind each combiner of a reduction."""


def apply(op: str, operands: Sequence[Value], target: Target, second_is_number: bool = False) -> Value:
    """`second_is_number` promises that the second operand is not NaN."""
    lanes = max(operand.lanes for operand in operands)
    a, b = operands[0].spread(lanes), operands[-1].spread(lanes)
    if op in _COMPARISONS:
        return _truth(_COMPARISONS[op].format(a=a, b=b), a)
    if target.approximations and a.scalar == "float" and op in approximations.OPERATORS:
        return approximations.approximated(op, a, b)
    patterns = [_FLOAT if is_float(a.scalar) else _INTEGER, _ANY]
    if is_float(a.scalar) and not second_is_number:
        patterns.insert(0, _KEEPING_NAN)
    if target.cpu and a.scalar == "float":
        patterns.insert(0, _on_cpu(target))
    if not target.correctly_rounded_division and a.scalar == "float":
        patterns.insert(0, _CORRECTED)
    if target.cpu and a.scalar == "int" and lanes >= 4:
        patterns.insert(0, _BY_HALVES)
    if op == "shift_right" and a.scalar in _SIGNED_OF_SIZE.values():
        patterns.insert(0, {op: "{a} >> (({b} < {zero}) | ({b} > {last_bit}) ? {last_bit} : {b})"})
    if not target.library_sines and a.scalar == "float":
        patterns.insert(0, without_fma.PATTERNS)
    if not target.longs:
        patterns.insert(0, {"mul_high_rounded": "mul_high_in_words_{type}({a}, {b})"})
    zero, one, last_bit = (literal(number, a.scalar).spread(lanes) for number in (0, 1, 8 * BYTES[a.scalar] - 1))
    pattern = next(table[op] for table in patterns if op in table)
    if not target.addressable_registers and pattern == _FLOAT.get(op) and op in _LANE_BY_LANE:
        if op in ("erf", "tanh") and a.scalar == "float":
            pattern = _FLOAT_ON_CPU[op]
        elif lanes > 1:
            each = (pattern.format(a=f"({a}).s{lane:x}", b=f"({b}).s{lane:x}") for lane in range(lanes))
            return Value(f"({a.type})({', '.join(each)})", a.scalar, lanes)
    return Value(pattern.format(a=a, b=b, zero=zero, one=one, last_bit=last_bit, type=a.type), a.scalar, lanes)


def calls_library(op: str, scalar: str, target: Target) -> bool:
    """Whether a CPU computes it by a built-in function."""
    if not is_float(scalar) or op not in _FLOAT:
        return False
    if op in ("div", "sqrt"):
        return scalar == "double" or not target.correctly_rounded_division
    return scalar == "double" or op not in _on_cpu(target)


def _on_cpu(target: Target) -> dict[str, str]:
    return _FLOAT_ON_CPU | polynomials.IN_DOUBLES if target.doubles else _FLOAT_ON_CPU


def _truth(comparison: str, operand: Value) -> Value:
    """Vector comparisons give -1, in integers as wide as their operands."""
    if operand.lanes == 1:
        return Value(comparison, "int")
    return Value(f"-({comparison})", _SIGNED_OF_SIZE[BYTES[operand.scalar]], operand.lanes).converted("int")


def where(condition: Value, a: Value, b: Value) -> Value:
    lanes = max(condition.lanes, a.lanes, b.lanes)
    mask = condition.text
    if condition.lanes > 1:
        mask = Value(f"-{condition}", "int", lanes).converted(_SIGNED_OF_SIZE[BYTES[a.scalar]]).text
    return Value(f"{mask} ? {a.spread(lanes)} : {b.spread(lanes)}", a.scalar, lanes)


def cast(value: Value, scalar: str, to_bool: bool) -> Value:
    if to_bool:
        return _truth(f"{value} != {literal(0, value.scalar)}", value)
    # Through int, so that a float too large for a narrow type wraps as it does on the host.
    return (value.converted("int") if is_float(value.scalar) and BYTES[scalar] < 4 else value).converted(scalar)


def bitcast(value: Value, scalar: str) -> Value:
    return Value(f"as_{vector_type(scalar, value.lanes)}({value})", scalar, value.lanes)
