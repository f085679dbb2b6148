"""Chooses each kernel's schedule, and writes its source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from clinfer.compiler.describe import Fused
from clinfer.graph.dims import dims_in, formula, typical
from clinfer.graph.packed import BFLOAT16
from clinfer.kernels import Computation, KernelCode, Schedule, Target, generate, template_for
from clinfer.kernels.row_sums import row_sums_in
from clinfer.kernels.templates.warp_group import WarpGroup
from clinfer.kernels.templates.window import Window

StoredSchedule = Callable[[str, Callable[[str], object]], str | None]
"""Gives the text of the tuned schedule for a key, if there is one that passes a test."""

_NOT_IN_KEYS = ("starts", "scale", "guarded", "fill")


@dataclass(frozen=True)
class Scheduled:
    """A kernel's schedule, the code that it gives, and whether it came from the tuning file."""

    schedule: Schedule
    code: KernelCode
    tuned: bool


def tuning_key(computation: Computation, target: Target) -> str:
    """The anchor's problem. What is fused around a contraction is left out: layers that differ only there share a
    result, and results outlive changes to fusion."""
    step, template = computation.main, template_for(computation, target)
    parts = [target.family, (template.replaces or template).name, step.op, step.dtype, _spelt(list(step.shape))]
    parts += [f"{name}={_spelt(value)}" for name, value in sorted(step.attrs) if name not in _NOT_IN_KEYS]
    parts += [f"{'weights' * (each.op == 'weights')}{_spelt(list(each.shape))}" for each in computation.operands]
    parts += [
        "{0.bits} bits by {0.block}".format(each.attr("format")) for each in computation.operands if each.op == "packed"
    ]
    parts += sorted({computation.steps[number].attr("stored") for number in computation.buffers} & {"float16"})
    parts += ["bfloat16"] * any(
        x.op == "weights" and (x.attr("stored"), x.dtype) == (BFLOAT16, "float32") for x in computation.operands
    )
    parts += ["normalised"] * (template is WarpGroup and bool(row_sums_in(computation)))
    if step.op not in ("conv", "matmul", "pool", "attention"):
        parts += sorted({each.op for each in computation.steps})
    elif template is Window:  # These change how its work is dealt.
        later = (each for each in computation.steps if each is not step and each.op in ("reduce", "conv", "matmul"))
        parts += dict.fromkeys(f"then {each.op} {_spelt(list(each.shape))}" for each in later)
    return " ".join(parts)


def _spelt(value: object) -> str:
    """A free extent is known by the value that is typical of its size class, so a result holds for all the class."""
    text = str(value)
    for size in dims_in(value):
        text = text.replace(f"⟦{formula(size)}⟧", f"~{typical(size)}")
    return text


def usable_schedule(text: str, computation: Computation, target: Target) -> Schedule | None:
    """A stored schedule, unless this release does not know it or it does not fit."""
    template = template_for(computation, target)
    schedule = template.parse(text) or (template.replaces or template).parse(text)
    return schedule if schedule and schedule.fits(computation, target) else None


def schedule_all(kernels: Sequence[Fused], target: Target, stored: StoredSchedule) -> list[Scheduled]:
    # Models repeat their layers, and writing a kernel is most of the cost of compiling.
    written: dict[Computation, Scheduled] = {}
    for computation in dict.fromkeys(each.computation for each in kernels):
        usable = partial(usable_schedule, computation=computation, target=target)
        text = stored(tuning_key(computation, target), usable)
        tuned = usable(text) if text else None
        schedule = tuned or template_for(computation, target).default(computation, target)
        written[computation] = Scheduled(schedule, generate(computation, schedule, target), tuned is not None)
    return [written[each.computation] for each in kernels]
