"""The register tiles of the default kernels for Arm CPUs, as Clang 15 compiles them. It needs no Arm device."""

from __future__ import annotations

import argparse
import dataclasses
import re
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from harness import CATALOGUE
from report import print_table

from clinfer.compiler.backends import parse_backends
from clinfer.compiler.compiler import Compiler
from clinfer.compiler.options import Options
from clinfer.formats import load_model
from clinfer.kernels import KernelCode, Target
from clinfer.kernels.writer import program_text

NEON = Target("cpu", 4, 256, 1 << 19, 4, doubles=True, clang=True, multiplies_by_lane=True)
CPUS = {
    "NEON": NEON,
    "sdot": dataclasses.replace(NEON, byte_dots=("sdot",)),
    "smmla": dataclasses.replace(NEON, byte_dots=("sdot", "smmla")),
}
_CLANG = "clang-15 -x cl -cl-std=CL1.2 --target=aarch64-linux-gnu -O3 -w -S -o - -"


class Loop(NamedTuple):
    """The instructions of an innermost loop."""

    products: int
    by_lane: int
    """Of the products. A dot product always is."""
    others: int
    spills: int


def inner_loops(codes: Iterable[KernelCode], target: Target) -> list[Loop]:
    tiles = dict.fromkeys(each for code in codes for each in code.functions if "void tile_" in each)
    done = subprocess.run(_CLANG.split(), input=program_text(list(tiles), target), text=True, capture_output=True)
    if done.returncode:
        raise ValueError(done.stderr)
    loops = []
    for label, block in re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", done.stdout, re.MULTILINE | re.DOTALL):
        text, *after = re.split(rf"\t(?:b\.\w+\t|cbn?z\t\w+, ){re.escape(label)}\n", block)
        if not after:
            continue
        lines = re.findall(r"^\t((?:[a-z]|\.inst).*)", text, re.MULTILINE)
        products = [each for each in lines if each.startswith(("fmla", "mla", "smlal", ".inst"))]
        by_lane = sum(each.endswith("]") or each.startswith(".inst") for each in products)
        loops.append(Loop(len(products), by_lane, len(lines) + 1 - len(products), sum("[sp" in each for each in lines)))
    return loops


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    floats = [(name, "NEON") for name in ("mobilenetv2", "resnet50", "minilm", "face-detection")]
    rows = []
    for name, cpu in [*floats, *((name, cpu) for name in ("resnet50-qdq", "vww-int8") for cpu in CPUS)]:
        compiler = Compiler(Options(parse_backends(["fused"])), CPUS[cpu])
        model = compiler.entry_point(load_model(CATALOGUE[name].path()))
        scheduled = compiler.compile(model, CATALOGUE[name].feeds()).scheduled.values()
        loops = inner_loops((each.code for each in scheduled), CPUS[cpu])
        total = Loop(*map(sum, zip(*loops, strict=True)))
        figures = {"by lane": f"{total.by_lane / total.products:.0%}", "others for each": total.others / total.products}
        rows.append({"model": name, "CPU": cpu, "loops": len(loops), **figures, "spills": total.spills})
    print_table("The products in the tiles' innermost loops:", rows)


if __name__ == "__main__":
    main()
