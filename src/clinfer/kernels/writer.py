"""Puts a template's body, the arguments that it used and the functions that it named together into a program."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clinfer.graph.dims import parse
from clinfer.kernels import library
from clinfer.kernels.computation import Computation
from clinfer.kernels.index import LANE
from clinfer.kernels.layouts import Layout, layout_for
from clinfer.kernels.packing import Panels
from clinfer.kernels.scope import Scope
from clinfer.kernels.sizes import Size
from clinfer.kernels.texels import Sampled
from clinfer.kernels.unrolling import written_out
from clinfer.kernels.values import BYTES, STORED_AS, Memory, vector_type
from clinfer.targets.target import Target

_FORMULA = re.compile("⟦(.*?)⟧")
"""How a `Dim` prints."""
_ID = re.compile(r"get_(group|global)_id\(0\)(?= [/%])")
_DOUBLES = re.compile(r"double(?:\b|\d)")
_HALF_ARITHMETIC = re.compile(r"(?:convert|as)_half|\(half\)|const half\d* ")

WARP = 32
BARRIER = "barrier(CLK_LOCAL_MEM_FENCE);"
WEIGHTS_ONLY_ABOVE = "// Nothing above depends on another kernel."
"""A line that every work-item of a body reaches, once. A chain runs what is above it while it waits for other links."""
COPIES_UNDER_WAY = "// Nothing above depends on another kernel, and copies may be under way."
"""The same, for a body that must run to its end even if the chain has stalled."""


class Parameter(NamedTuple):
    """A buffer or image that a kernel takes."""

    name: str
    stored: str
    in_arena: bool
    written: bool = False
    image: bool = False
    whole: bool = False
    """Whether it is the right operand of a contraction or of a weighted sum, and so is read whole."""
    partial: bool = False
    """Whether the kernel may write just a part of it, which no other kernel writes or has read."""

    @property
    def declaration(self) -> str:
        if self.image:
            return f"__read_only image2d_t {self.name}"
        return f"__global {'' if self.written else 'const '}{self.stored}* restrict {self.name}"


class LocalArray(NamedTuple):
    """An array that a kernel keeps in local memory."""

    type: str
    name: str
    length: int
    inner: str
    """The brackets of its further axes."""
    words: int
    """Its size in units of 16 bytes, rounded up to keep the next array aligned."""


@dataclass(frozen=True)
class KernelCode:
    """A generated kernel: a program of its own, and the parts from which a chain makes a function of it.

    The body knows the formulas in `sizes` as `n0`, `n1` and so on.
    """

    name: str
    source: str
    groups: Size
    group_size: int
    sizes: tuple[Size, ...]
    packings: Mapping[int, Panels]
    layouts: Mapping[int, Layout]
    checks_indices: bool
    operands: tuple[Parameter, ...]
    local_arrays: tuple[LocalArray, ...]
    functions: tuple[str, ...]
    body: str
    """The statements alone, for a chain to make a function of."""
    images: tuple[int, ...] = ()
    """The operands whose buffers it also takes as images, after all its other arguments."""


class KernelWriter:
    """One kernel as it is written: its arguments, local arrays and functions so far."""

    def __init__(self, computation: Computation, target: Target) -> None:
        self.computation = computation
        self.target = target
        self.packings: dict[int, Panels] = {}
        steps = computation.steps
        self.layouts = {n: layout_for(x.attr("format"), target) for n, x in enumerate(steps) if x.op == "packed"}
        self.sampled: dict[Memory, Sampled] = {}
        self._checks_indices = False
        self._local_arrays: list[LocalArray] = []
        self.functions: list[str] = []
        """What the template defines for its body to call. Functions with one name must have one text."""
        self.attributes = target.attributes
        """Of the kernel function."""
        self._names = itertools.count()
        stored_as = STORED_AS if target.longs else STORED_AS | dict.fromkeys(("int64", "uint64"), "uint2")
        self._inputs = {
            number: Memory(f"{steps[number].op}{slot}", stored_as[self._element_type(number)])
            for slot, number in enumerate(computation.buffers)
        }
        self._outputs = {
            number: Memory(f"output{slot}", stored_as[stored])
            for slot, (number, stored) in enumerate(computation.outputs)
        }

    def _element_type(self, number: int) -> str:
        return self.layouts[number].dtype if number in self.layouts else self.computation.steps[number].attr("stored")

    def fresh_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def input(self, number: int) -> Memory:
        return self._inputs[number]

    def output(self, number: int) -> Memory:
        return self._outputs[number]

    def sample(self) -> None:
        """From now on, aligned vectors of four of the anchor's first operand are read through an image."""
        number = self.computation.memory_behind(self.computation.main.inputs[0])
        assert number is not None
        self.sampled[self.input(number)] = Sampled(self.input(number), self.computation.steps[number].size)

    def scope(self, lanes: int = 1) -> Scope:
        return Scope(self, lanes)

    def share(self, scalar: str, name: str, *shape: int, lanes: int = 1) -> None:
        """Declares an array in local memory."""
        words = -(-math.prod(shape) * lanes * BYTES[scalar] // 128) * 8
        inner = "".join(f"[{extent}]" for extent in shape[1:])
        self._local_arrays.append(LocalArray(vector_type(scalar, lanes), name, shape[0], inner, words))

    @property
    def local_bytes(self) -> int:
        return 16 * sum(each.words for each in self._local_arrays)

    def report_fault(self) -> str:
        """The first code stays: after a stalled chain or a fault, later kernels read indices that mean nothing."""
        self._checks_indices = True
        return "atomic_cmpxchg(fault, 0, launch);"

    def finish(self, body: str, groups: Size, group_size: int = 1) -> KernelCode:
        assert f" {LANE} " not in body
        sizes: dict[str, str] = {}
        body = _FORMULA.sub(lambda found: sizes.setdefault(found[1], f"n{len(sizes)}"), body)
        if not self.target.addressable_registers:  # An id is a size_t, whose division takes hundreds of instructions.
            body = _ID.sub(r"(int)\g<0>", written_out(body))
        steps, images = self.computation.steps, {number for number, each in self.packings.items() if each.image_width}
        multiplied = {each.inputs[1] for each in steps if each.op in ("conv", "matmul")}
        terms = (steps[each.inputs[0]] for each in steps if each.op == "reduce")
        multiplied |= {each.inputs[1] for each in terms if each.op == "mul" and steps[each.inputs[1]].op == "weights"}
        operands = (
            *(
                Parameter(*each[:2], steps[number].op == "input", image=number in images, whole=number in multiplied)
                for number, each in self._inputs.items()
            ),
            *(
                Parameter(*each[:2], in_arena=True, written=True, partial="moves" in dict(steps[number].attrs))
                for number, each in self._outputs.items()
            ),
        )
        in_arena = [each.name for each in operands if each.in_arena]
        # The host gives eight bytes to any device.
        start, low = ("long", "") if self.target.longs else ("uint2", ".x")
        parameters = [each.declaration for each in operands] + [f"const {start} {name}_start" for name in in_arena]
        opening = [
            f"__local {each.type} {each.name}[{each.length}]{each.inner} __attribute__((aligned(128)));"
            for each in self._local_arrays
        ]
        opening += [f"{name} += {name}_start{low};" for name in in_arena]
        parameters += ["__global int* fault", "const int launch"] * self._checks_indices
        parameters += ["__global const int* restrict sizes", "const int first_size"] * bool(sizes)
        opening += [f"const int {name} = sizes[first_size + {at}];" for at, name in enumerate(sizes.values())]
        sampled = {each.memory.name: each.image for each in self.sampled.values() if each.image in body}
        parameters += [f"__read_only image2d_t {image}" for image in sampled.values()]
        name = self._name()
        required = f"__attribute__((reqd_work_group_size({group_size}, 1, 1)))"
        header = f"__kernel {self.attributes}{required}\nvoid {name}(\n"
        source = program_text(
            [*dict.fromkeys(self.functions), "\n".join([header + ",\n".join(parameters), ") {", *opening, body, "}"])],
            self.target,
        )
        return KernelCode(
            name=name,
            source=source,
            groups=groups,
            group_size=group_size,
            sizes=tuple(map(parse, sizes)),
            packings=self.packings,
            layouts=self.layouts,
            checks_indices=self._checks_indices,
            operands=operands,
            local_arrays=tuple(self._local_arrays),
            functions=tuple(self.functions),
            body=body,
            images=tuple(map([each.name for each in operands].index, sampled)),
        )

    def _name(self) -> str:
        ops = dict.fromkeys(step.op for step in self.computation.steps if step.member)
        return "run_" + "_".join(list(ops)[:4])


def program_text(parts: Sequence[str], target: Target) -> str:
    """The parts, laid out, under the extensions and library functions that they need."""
    code = "\n".join(parts)
    parts = [*library.definitions(code, target), *parts]
    pragmas = ["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] * any(map(_DOUBLES.search, parts))
    pragmas += ["#pragma OPENCL EXTENSION cl_khr_fp16 : enable"] * any(map(_HALF_ARITHMETIC.search, parts))
    if target.narrow_library:
        pragmas += library.own_conversions("\n".join(parts), target.clang)
    return "\n\n".join(map(_indented, [*pragmas, *parts])) + "\n"


def _indented(code: str) -> str:
    lines, depth = [], 0
    for line in filter(None, map(str.strip, code.splitlines())):
        depth -= line[0] in "})"
        lines.append("    " * depth + line)
        depth += line[-1] in "{("
    return "\n".join(lines)
