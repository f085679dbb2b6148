"""Puts a template's body, the arguments that it used and the functions that it named together into a program."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from clinfer.kernels import library
from clinfer.kernels.computation import Computation
from clinfer.kernels.index import LANE, Index, variable, vector
from clinfer.kernels.packing import Panels
from clinfer.kernels.scope import Scope
from clinfer.kernels.target import Target
from clinfer.kernels.values import STORED_AS, Memory
from clinfer.kernels.varying import PLACEHOLDER, Size, divides, present

_NUMPY_TYPES = {scalar: np.dtype(name).type for name, scalar in STORED_AS.items()}


@dataclass(frozen=True)
class KernelCode:
    """Arguments are the computation's buffers, its outputs, where each of those but the weights starts, two for faults
    if `checks_indices`, then `scalars`."""

    name: str
    source: str
    groups: tuple[int, int, int]
    group_size: tuple[int, int, int]
    scalars: tuple[Any, ...]
    packings: Mapping[int, Panels]
    checks_indices: bool


class KernelWriter:
    def __init__(self, computation: Computation, target: Target) -> None:
        self.computation = computation
        self.target = target
        self.packings: dict[int, Panels] = {}
        self._checks_indices = False
        self._names = itertools.count()
        self._inputs = {
            number: Memory(f"{computation.steps[number].op}{slot}", STORED_AS[computation.steps[number].attr("stored")])
            for slot, number in enumerate(computation.buffers)
        }
        self._outputs = {
            number: Memory(f"output{slot}", STORED_AS[stored])
            for slot, (number, stored) in enumerate(computation.outputs)
        }

    def fresh_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def input(self, number: int) -> Memory:
        return self._inputs[number]

    def output(self, number: int) -> Memory:
        return self._outputs[number]

    def scope(self, lanes: int = 1) -> Scope:
        return Scope(self, lanes)

    def report_fault(self) -> str:
        self._checks_indices = True
        return "*fault = launch;"

    def sweep(self, outer: Scope, name: str, count: Size, lanes: int, body: Callable[[Scope, Index], object]) -> str:
        """Loops that take one work-item over `count` elements: in vectors, then one by one over what is left."""
        whole, loops = count // lanes, []
        if whole != 0:
            scope = outer.inner(lanes)
            body(scope, vector(name, whole, lanes))
            loops.append(f"for (int {name} = 0; {name} < {whole}; {name}++) {{\n{scope}\n}}")
        if not divides(lanes, count):
            scope = outer.inner(1)
            body(scope, variable(name, count))
            loops.append(f"for (int {name} = {whole * lanes}; {name} < {count}; {name}++) {{\n{scope}\n}}")
        return "\n".join(loops)

    def finish(self, body: str, groups: tuple[Size, ...], group_size: tuple[int, ...] = ()) -> KernelCode:
        assert f" {LANE} " not in body
        scalars: dict[str, str] = {}
        body = PLACEHOLDER.sub(lambda found: scalars.setdefault(found[1], f"n{len(scalars)}"), body)
        parameters = [
            f"__read_only image2d_t {each.name}"
            if number in self.packings and self.packings[number].image_width
            else f"__global const {each.stored}* restrict {each.name}"
            for number, each in self._inputs.items()
        ]
        parameters += [f"__global {each.stored}* restrict {each.name}" for each in self._outputs.values()]
        in_arena = [each.name for number, each in self._inputs.items() if self.computation.steps[number].op == "input"]
        in_arena += [each.name for each in self._outputs.values()]
        parameters += [f"const long {name}_start" for name in in_arena]
        body = "".join(f"{name} += {name}_start;\n" for name in in_arena) + body
        parameters += ["__global int* fault", "const int launch"] * self._checks_indices
        values = []
        for samples, name in scalars.items():
            scalar, _, numbers = samples.rpartition(":")
            number = numbers.partition(",")[0]
            parameters.append(f"const {scalar or 'int'} {name}")
            values.append(_NUMPY_TYPES[scalar or "int"](number if scalar in ("float", "double") else int(number)))

        x, y, z = (*group_size, 1, 1, 1)[:3]
        name = self._name()
        header = f"__kernel __attribute__((reqd_work_group_size({x}, {y}, {z})))\nvoid {name}(\n"
        kernel = header + ",\n".join(parameters) + f"\n) {{\n{body}\n}}"
        pragmas = ["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] * ("double" in kernel)
        pragmas += ["#pragma OPENCL EXTENSION cl_khr_fp16 : enable"] * ("convert_half" in kernel or "(half)" in kernel)
        source = "\n\n".join(map(_indented, [*pragmas, *library.definitions(kernel), kernel])) + "\n"
        columns, rows, layers = (*map(present, groups), 1, 1)[:3]
        counts = (columns, rows, layers)
        return KernelCode(name, source, counts, (x, y, z), tuple(values), self.packings, self._checks_indices)

    def _name(self) -> str:
        ops = dict.fromkeys(step.op for step in self.computation.steps if step.member)
        return "run_" + "_".join(list(ops)[:4])


def unrolled(name: str, count: int) -> str:
    """The head of a loop that the compiler must unroll, so that the arrays it indexes can be registers."""
    return f"#pragma unroll\nfor (int {name} = 0; {name} < {count}; {name}++)"


def _indented(code: str) -> str:
    lines, depth = [], 0
    for line in filter(None, map(str.strip, code.splitlines())):
        depth -= line[0] in "})"
        lines.append("    " * depth + line)
        depth += line[-1] in "{("
    return "\n".join(lines)
