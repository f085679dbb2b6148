"""The least time that each model could take on an H100, by arithmetic, by bytes and by steps. It needs no GPU."""

from __future__ import annotations

import itertools

from models import MODELS
from report import print_table

from clinfer.compiler.backends import parse_backends
from clinfer.compiler.compiler import Compiler
from clinfer.compiler.options import Options
from clinfer.formats import load_model
from clinfer.kernels import Target

H100 = Target("nvidia", compute_units=132, max_group_size=512, local_memory=200 << 10, lanes=4)
FLOPS = {"fp32": 67e12, "fp16": 647e12}
BYTES = 3.0e12
STEP = 1.5e-6
"""A barrier across the device: the least that one dependent kernel costs."""


def main() -> None:
    rows = []
    for name in ("mobilenetv2", "resnet50", "vit", "minilm"):
        model = load_model(MODELS[name].path())
        for batch, precision in itertools.product((1, 32), FLOPS):
            options = Options(parse_backends(["fused"]), precision == "fp16")
            tracer = Compiler(options, None)
            graph = tracer.compile(tracer.entry_point(model), MODELS[name].feeds(batch)).stage.graph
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
