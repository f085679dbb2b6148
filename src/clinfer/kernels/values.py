"""Values in OpenCL C: their types, their literals, and how they are read from and written to memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clinfer.graph.dims import Dim

STORED_AS = {
    "bool": "uchar",
    "int8": "char",
    "uint8": "uchar",
    "int16": "short",
    "uint16": "ushort",
    "int32": "int",
    "uint32": "uint",
    "int64": "long",
    "uint64": "ulong",
    "float16": "half",
    "float32": "float",
    "float64": "double",
}
COMPUTED_AS = {**STORED_AS, "bool": "int", "float16": "float"}
"""A bool is 0 or 1. Half precision is only ever a way to store."""

BYTES = {STORED_AS[name]: np.dtype(name).itemsize for name in STORED_AS}
_SUFFIXES = {"float": "f", "uint": "u", "long": "l", "ulong": "ul"}


def vector_type(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"{scalar}{lanes}"


def is_float(scalar: str) -> bool:
    return scalar in ("float", "double")


class Value(NamedTuple):
    """A C expression. One lane means the same in all lanes."""

    text: str
    scalar: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.text

    @property
    def type(self) -> str:
        return vector_type(self.scalar, self.lanes)

    def spread(self, lanes: int) -> "Value":
        if lanes == self.lanes:
            return self
        return Value(f"({vector_type(self.scalar, lanes)})({self.text})", self.scalar, lanes)

    def converted(self, scalar: str) -> "Value":
        if scalar == self.scalar:
            return self
        cast = f"({scalar})" if self.lanes == 1 else f"convert_{vector_type(scalar, self.lanes)}"
        return Value(f"{cast}({self.text})", scalar, self.lanes)


def lanes_of(value: Value) -> list[str]:
    return [f"{value}.s{lane:x}" for lane in range(value.lanes)] if value.lanes > 1 else [value.text]


def pairwise_sum(terms: Sequence[str], add: str = "({} + {})") -> str:
    """Their sum, with few additions that wait for each other."""
    half = len(terms) // 2
    return add.format(pairwise_sum(terms[:half], add), pairwise_sum(terms[half:], add)) if half else terms[0]


def literal(number: float, scalar: str) -> Value:
    if isinstance(number, Dim):
        text = f"{number}" if scalar == "int" else f"({scalar}){number}"
    elif is_float(scalar) and not math.isfinite(number):
        text = f"({scalar})" + ("NAN" if math.isnan(number) else "INFINITY" if number > 0 else "-INFINITY")
    elif is_float(scalar):
        text = str(np.float32(number) if scalar == "float" else float(number)) + _SUFFIXES.get(scalar, "")
    elif scalar in ("int", "long") and number == -(2 ** (8 * BYTES[scalar] - 1)):
        text = f"{scalar.upper()}_MIN"
    else:
        text = ("" if BYTES[scalar] >= 4 else f"({scalar})") + f"{int(number)}{_SUFFIXES.get(scalar, '')}"
    return Value(f"({text})" if text.startswith("-") else text, scalar)


class Memory(NamedTuple):
    """An array of `stored` elements that a kernel can name."""

    name: str
    stored: str
    space: str = "__global"
    is_bfloat16: bool = False
    """Whether floats are rounded to that as they are stored."""

    def words(self, const: str = "") -> "Memory":
        return Memory(f"(({self.space} {const}uint*){self.name})", "uint", self.space)

    def pointer(self, offset: str) -> str:
        return self.name if offset == "0" else f"{self.name} + {offset}"

    def _place(self, offset: str, lanes: int, aligned: bool, const: str = "") -> str:
        if lanes == 1:
            return f"{self.name}[{offset}]"
        pointee = ("" if aligned else "unaligned_") + vector_type(
            "ushort" if self.stored == "half" else self.stored, lanes
        )
        return f"*({self.space} {const}{pointee}*)({self.pointer(offset)})"

    def load(self, offset: str, lanes: int, aligned: bool, as_stored: bool = False) -> Value:
        place = self._place(offset, lanes, aligned, "const ")
        if as_stored and aligned and BYTES[self.stored] == 1 and lanes >= 4:
            words = vector_type("uint", lanes // 4)
            return Value(f"*({self.space} const {words}*)({self.pointer(offset)})", "uint", lanes // 4)
        if self.stored != "half":
            return Value(place, self.stored, lanes)
        if as_stored and lanes > 1:
            return Value(f"as_half{lanes}({place})", "half", lanes)
        if lanes == 8 and aligned:  # As words, since NVIDIA's compiler cuts eight narrow elements in two accesses.
            place = f"as_ushort8(*({self.space} const uint4*)({self.pointer(offset)}))"
        text = f"vload_half({offset}, {self.name})" if lanes == 1 else f"widened_float{lanes}({place})"
        return Value(text, "float", lanes)

    def store(self, offset: str, value: Value, aligned: bool) -> str:
        place = self._place(offset, value.lanes, aligned)
        if self.is_bfloat16:
            return f"{place} = bfloat16_{value.type}({value});"
        if self.stored != "half":
            return f"{place} = {value.converted(self.stored)};"
        if value.lanes == 1:
            return f"vstore_half({value}, {offset}, {self.name});"
        if value.lanes == 8 and aligned:
            return f"*({self.space} uint4*)({self.pointer(offset)}) = as_uint4(halved_{value.type}({value}));"
        return f"{place} = halved_{value.type}({value});"
