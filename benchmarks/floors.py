"""The least time that each model could take on an H100, by arithmetic, by bytes and by steps. It needs no GPU."""

from __future__ import annotations

import itertools

from harness import CATALOGUE, GROUPS
from report import print_table

from clinfer.compiler.backends import parse_backends
from clinfer.compiler.compiler import Compiler
from clinfer.compiler.options import Options
from clinfer.formats import load_model
from clinfer.kernels import Target
from clinfer.targets.capabilities import Core
from clinfer.targets.nvidia import HOPPER_PREFETCH, INTEGER_DOT, SHUFFLES

H100 = Target(
    "nvidia",
    compute_units=132,
    max_group_size=512,
    local_memory=208 << 10,
    lanes=4,
    doubles=True,
    chains=True,
    max_parameter_size=4352,
    prefetch_bytes=HOPPER_PREFETCH,
    warp_groups=True,
    core=Core(local_memory=225 << 10),
    sub_groups=SHUFFLES,
    integer_dot=INTEGER_DOT,
)
FLOPS = {"fp32": 67e12, "fp16": 790e12}
"""The arithmetic units' peak, and cuBLAS's best."""
BYTES = 3.0e12
STEP = 1.5e-6
"""A barrier across the device: the least that one dependent kernel costs."""


def main() -> None:
    rows = []
    for name in (*GROUPS["onnx"], *GROUPS["others"]):
        model = load_model(CATALOGUE[name].path())
        for batch, precision in itertools.product((1, 32) if name in GROUPS["onnx"] else (1,), FLOPS):
            options = Options(parse_backends(["fused"]), precision == "fp16")
            tracer = Compiler(options, None)
            graph = tracer.compile(tracer.entry_point(model), CATALOGUE[name].feeds(batch)).stage.graph
            kernels = Compiler(options, H100).partition(graph).each_kernel()
            floors = {
                "arithmetic": sum(each.flops for each in kernels) / FLOPS[precision],
                "bytes": sum(each.traffic for each in kernels) / BYTES,
                "steps": len(kernels) * STEP,
            }
            rows.append(
                {"model": name, "case": f"{precision}, batch {batch}", **{k: 1e3 * v for k, v in floors.items()}}
            )
    print_table("Floors, in ms", rows)


if __name__ == "__main__":
    main()
