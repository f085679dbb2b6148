"""A computation and a schedule into OpenCL C and a launch size. Pure text; internal."""

from clinfer.kernels.computation import Computation, Step
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.target import FAMILIES, Target
from clinfer.kernels.templates.blocked import Blocked
from clinfer.kernels.templates.blocked_attention import BlockedAttention
from clinfer.kernels.templates.direct import Direct
from clinfer.kernels.templates.line import Line
from clinfer.kernels.templates.map import Map
from clinfer.kernels.templates.reduction import Reduction
from clinfer.kernels.templates.tiled import Tiled
from clinfer.kernels.templates.tiled_attention import TiledAttention
from clinfer.kernels.templates.window import Window
from clinfer.kernels.writer import KernelCode, KernelWriter

__all__ = [
    "FAMILIES",
    "Computation",
    "KernelCode",
    "Schedule",
    "Step",
    "Target",
    "generate",
    "template_for",
    "widest_head",
]

_CONTRACTIONS: dict[str, type[Schedule]] = {"cpu": Blocked, "desktop": Tiled, "nvidia": Tiled, "mobile": Direct}
_OTHERS: dict[str, type[Schedule]] = {
    "pool": Window,
    "reduce": Reduction,
    "scan": Line,
    "argsort": Line,
    "scatter": Line,
}


def template_for(computation: Computation, target: Target) -> type[Schedule]:
    step = computation.main
    if step.op == "conv" and step.attr("groups") > 1 and computation.operands[1].shape[-2] == 1:
        return Window
    if step.op == "attention":
        return BlockedAttention if target.cpu else TiledAttention
    return _CONTRACTIONS[target.family] if step.op in ("conv", "matmul") else _OTHERS.get(step.op, Map)


def widest_head(target: Target) -> int:
    """The most features a head for which attention is one kernel. The mobile family has no memory to share tiles in."""
    return 0 if target.family == "mobile" else min(target.local_memory // 128, 256)


def generate(computation: Computation, schedule: Schedule, target: Target) -> KernelCode:
    return schedule.write(KernelWriter(computation, target))
