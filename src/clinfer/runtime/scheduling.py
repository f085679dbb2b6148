"""Chooses each kernel's schedule and writes its source, so that a new shape finds its program already built."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from clinfer.kernels import Computation, KernelCode, Schedule, Target, generate, template_for
from clinfer.runtime.describe import Work

SAMPLES_KEPT = 8
APART_IN_A_LAYER = 2
"""Further kernels of one layer and outline are the steps of an unrolled loop, and share a program."""


@dataclass(frozen=True)
class Scheduled:
    schedule: Schedule
    code: KernelCode
    tuned: bool


@dataclass
class _Site:
    """One place in the model: the computations that made its program what it is."""

    samples: list[Computation] = field(default_factory=list)
    last: Scheduled | None = None


def tuning_key(computation: Computation, target: Target) -> str:
    """The anchor's problem. What is fused around a contraction is left out: layers that differ only there share a
    result, and results outlive changes to fusion."""
    step = computation.main
    parts = [target.family, template_for(computation, target).name, step.op, step.dtype, str(list(step.shape))]
    parts += [f"{name}={value}" for name, value in sorted(step.attrs) if name not in ("starts", "scale", "guarded")]
    parts += [f"{'weights' * (each.op == 'weights')}{list(each.shape)}" for each in computation.operands]
    parts += sorted({computation.steps[number].attr("stored") for number in computation.buffers} & {"float16"})
    if step.op not in ("conv", "matmul", "pool", "attention"):
        parts += sorted({each.op for each in computation.steps})
    return " ".join(parts)


def usable_schedule(text: str, computation: Computation, target: Target) -> Schedule | None:
    """A stored schedule, unless this release does not know it or it does not fit."""
    schedule = template_for(computation, target).parse(text)
    return schedule if schedule and schedule.fits(computation, target) else None


class Scheduler:
    """`stored` gives the text of the tuned schedule for a key, if there is one that passes a test."""

    def __init__(self, target: Target, stored: Callable[[str, Callable[[str], object]], str | None]) -> None:
        self.target, self._stored = target, stored
        self._sites: dict[object, _Site] = {}

    def schedule(self, work: Sequence[Work]) -> list[Scheduled]:
        seen: Counter[object] = Counter()
        # Models repeat their layers, and writing a kernel is most of the cost of planning.
        written: dict[object, Scheduled] = {}
        tuned: dict[Computation, Schedule | None] = {}
        outlines: dict[Computation, object] = {}
        results = []
        for each in work:
            computation = each.computation
            if computation not in tuned:
                tuned[computation], outlines[computation] = self._tuned(computation), computation.outline()
            place = (each.group.anchor.layers[:1], outlines[computation])
            repeat = min(seen[place], APART_IN_A_LAYER)
            seen[place] += 1
            site = self._sites.setdefault((place, repeat), _Site())
            exact = tuned[computation] is not None and repeat < APART_IN_A_LAYER
            key = (computation, () if exact else (*site.samples, site.last and site.last.schedule))
            if key not in written:
                written[key] = self._write(computation, _Site() if exact else site, tuned[computation])
                if written[key].code.parameter_size > self.target.max_parameter_size:
                    # With its sizes written into the source, a kernel has no scalars.
                    written[key] = self._write(computation, _Site(), tuned[computation])
            results.append(written[key])
            if not site.samples or not (exact or (site.last and site.last.code.source == written[key].code.source)):
                site.samples = [*site.samples[: SAMPLES_KEPT - 1], computation]
                site.last = written[key]
        return results

    def _tuned(self, computation: Computation) -> Schedule | None:
        usable = partial(usable_schedule, computation=computation, target=self.target)
        text = self._stored(tuning_key(computation, self.target), usable)
        return usable(text) if text else None

    def _write(self, computation: Computation, site: _Site, tuned: Schedule | None) -> Scheduled:
        general = computation.generalised(site.samples) if site.samples else computation
        if site.last and site.last.schedule.fits(general, self.target):
            code = generate(general, site.last.schedule, self.target)
            if code.source == site.last.code.source:
                return Scheduled(site.last.schedule, code, site.last.tuned)
        if tuned and tuned.fits(general, self.target):
            return Scheduled(tuned, generate(general, tuned, self.target), True)
        default = template_for(general, self.target).default(general, self.target)
        return Scheduled(default, generate(general, default, self.target), False)
