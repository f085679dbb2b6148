"""A computation and a schedule into OpenCL C and a launch size. Pure text; internal."""

from dataclasses import replace

from clinfer.kernels.approximations import tolerates_approximations
from clinfer.kernels.computation import Computation, Step
from clinfer.kernels.row_product import suits_rows
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.sizes import divides
from clinfer.kernels.templates.blocked import Blocked
from clinfer.kernels.templates.blocked_attention import BlockedAttention
from clinfer.kernels.templates.broadcast import Broadcast, suits_broadcasts
from clinfer.kernels.templates.direct import Direct
from clinfer.kernels.templates.direct_attention import DirectAttention
from clinfer.kernels.templates.fed_tiled import FedTiled, suits_feeding
from clinfer.kernels.templates.frame import Frame
from clinfer.kernels.templates.line import Line
from clinfer.kernels.templates.map import Map
from clinfer.kernels.templates.matrix import Matrix
from clinfer.kernels.templates.reduction import Reduction
from clinfer.kernels.templates.split_attention import SplitAttention
from clinfer.kernels.templates.split_k import SplitK
from clinfer.kernels.templates.streamed import Streamed, takes_many_rows
from clinfer.kernels.templates.streamed_attention import StreamedAttention
from clinfer.kernels.templates.strips import Strips, suits_strips
from clinfer.kernels.templates.tensor_attention import TensorAttention
from clinfer.kernels.templates.tensor_core import TensorCore
from clinfer.kernels.templates.tensor_row import TensorRow, suits_tensor_row
from clinfer.kernels.templates.tile_transform import TileTransform
from clinfer.kernels.templates.tiled import Tiled
from clinfer.kernels.templates.tiled_attention import TiledAttention
from clinfer.kernels.templates.warp_group import warp_group_template
from clinfer.kernels.templates.warp_group_attention import WarpGroupAttention, suits_warp_groups
from clinfer.kernels.templates.window import Window
from clinfer.kernels.words import has_half_operands
from clinfer.kernels.writer import KernelCode, KernelWriter
from clinfer.targets.target import FAMILIES, Target

__all__ = [
    "FAMILIES",
    "Computation",
    "KernelCode",
    "Schedule",
    "Step",
    "Target",
    "generate",
    "template_for",
]

_PRODUCTS: dict[str, type[Schedule]] = {each.name: each for each in (Blocked, Streamed, SplitK, Tiled, Direct)}
_OTHERS: dict[str, type[Schedule]] = {
    "pool": Window,
    "reduce": Reduction,
    "scan": Line,
    "argsort": Line,
    "scatter": Line,
    "put": Line,
    "fit_frame": Frame,
    "transform_tiles": TileTransform,
}


def template_for(computation: Computation, target: Target) -> type[Schedule]:
    step = computation.main
    if step.op == "conv" and step.attr("groups") > 1 and computation.operands[1].shape[-2] == 1:
        return Window
    if target.row_product and suits_rows(computation):
        on_tensor_cores = target.matrix_instructions and suits_tensor_row(computation, target)
        return TensorRow if on_tensor_cores else _PRODUCTS[target.row_product]
    if step.op == "attention" and "stretch" in dict(step.attrs):
        return StreamedAttention if target.cpu else SplitAttention
    if template := warp_group_template(computation, target):
        return template
    if target.matrix_instructions and _suits_tensor_cores(computation):
        if suits_warp_groups(computation, target):
            return WarpGroupAttention
        return TensorAttention if step.op == "attention" else TensorCore
    if step.op in ("conv", "matmul") and target.contraction == Tiled.name:
        if suits_feeding(computation, target):
            return FedTiled
        if target.matrix_unit and target.matrix_unit.lanes <= target.max_group_size and has_half_operands(computation):
            return Matrix
        if target.block_reads and suits_broadcasts(computation, target):
            return Broadcast
    if target.cpu and takes_many_rows(computation, target):
        return Streamed
    if target.cpu and suits_strips(computation, target):
        return Strips
    if step.op == "attention":
        return BlockedAttention if target.cpu else TiledAttention if target.fast_local_memory else DirectAttention
    return _PRODUCTS[target.contraction] if step.op in ("conv", "matmul") else _OTHERS.get(step.op, Map)


def _suits_tensor_cores(computation: Computation) -> bool:
    """They round their operands to half precision, so those must have been stored in it. Pictures may be rounded."""
    step, operands = computation.main, computation.operands
    if step.op not in ("conv", "matmul", "attention"):
        return False
    if step.op == "attention" and not all(divides(16, each.shape[-1]) for each in (operands[0], step)):
        return False
    return has_half_operands(computation)


def generate(computation: Computation, schedule: Schedule, target: Target) -> KernelCode:
    if target.approximations and not tolerates_approximations(computation):
        target = replace(target, approximations=False)
    return schedule.write(KernelWriter(computation, target))
