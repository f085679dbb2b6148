"""`clinfer tune`."""

import time
from collections.abc import Sequence

from clinfer.cli.inputs import gather_inputs
from clinfer.cli.opening import opened
from clinfer.cli.options import EffortOptions, InputOptions, MemoryOptions, SessionOptions
from clinfer.cli.spelling import counted, duration
from clinfer.cli.terminal import number, say, table
from clinfer.session import internals
from clinfer.tuning import TuningResult


def tune(options: SessionOptions, inputs: InputOptions, effort: EffortOptions) -> None:
    """Measure ways to run a model's kernels, and store the fastest."""
    with opened(options, MemoryOptions(), effort) as session:
        feeds, start = gather_inputs(session.inputs, inputs), time.perf_counter()
        session.run(feeds)
        _, compiler = internals(session)
        if compiler and compiler.tuning_results:
            _report(compiler.tuning_results, 1e3 * (time.perf_counter() - start))
        else:
            say("Nothing to measure: no kernel lacks a result at this level.")


def _report(results: Sequence[TuningResult], spent_ms: float) -> None:
    rows = [
        (
            each.label,
            str(each.uses),
            str(each.tried),
            f"{each.default_ms:.3f}",
            f"{each.best_ms:.3f}",
            f"{each.speedup:.2f}x",
        )
        for each in results
    ]
    say()
    table(["kernel", *map(number, ("uses", "tried", "default ms", "tuned ms", "gain"))], rows)
    before = duration(sum(each.uses * each.default_ms for each in results))
    after = duration(sum(each.uses * each.best_ms for each in results))
    say()
    say(f"Tuned {counted(len(results), 'kernel')} in {duration(spent_ms)}: from {before} a run to {after}.")
    if skipped := sum(len(each.skipped) for each in results):
        say(f"Skipped {counted(skipped, 'candidate')} that failed or computed something else.")
