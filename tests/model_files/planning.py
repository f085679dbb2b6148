"""Takes a model through every step short of a compiler: passes, fusion, memory plan and kernel source."""

from onnx_format.stage_driver import run_model

from clinfer.compiler.backends import parse_backends
from clinfer.compiler.options import Options
from clinfer.compiler.partition import partition
from clinfer.compiler.scheduling import schedule_all
from clinfer.kernels import Target

TARGETS = (
    Target("cpu", compute_units=2, max_group_size=256, local_memory=1 << 20, lanes=8, doubles=True),
    Target("desktop", compute_units=32, max_group_size=256, local_memory=48 << 10, lanes=4),
    Target("mobile", compute_units=4, max_group_size=256, local_memory=32 << 10, lanes=4),
    Target("nvidia", compute_units=132, max_group_size=512, local_memory=48 << 10, lanes=4, doubles=True),
)


def work_of(graph, target):
    """What each kernel has to compute."""
    options = Options(parse_backends(["fused", "reference"]))
    return partition(graph, options, target).each_kernel()


def write_kernels(work, target, stored_schedule=lambda *_: None):
    return schedule_all(work, target, stored_schedule)


def graphs_of(source, feeds):
    """Of each stage that a run goes through."""
    stages = []
    run_model(source, feeds, stages)
    return [stage.graph for stage in stages]
