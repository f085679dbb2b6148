"""`clinfer tune`."""

import time
from collections.abc import Sequence
from typing import Any

from clinfer.cli.inputs.gathering import gather_inputs
from clinfer.cli.opening import device_name, opened
from clinfer.cli.options import AsJson, EffortOptions, InputOptions, MemoryOptions, SessionOptions
from clinfer.cli.spelling import counted, duration
from clinfer.cli.terminal import number, print_json, say, table
from clinfer.session import internals
from clinfer.tuning import TuningResult


def tune(options: SessionOptions, inputs: InputOptions, effort: EffortOptions, to_json: AsJson = False) -> None:
    """Measure ways to run a model's kernels, and store the fastest."""
    with opened(options, MemoryOptions(), effort) as session:
        feeds, start = gather_inputs(session.inputs, inputs), time.perf_counter()
        session.run(feeds)
        results, spent_ms = internals(session)[1].tuning_results, 1e3 * (time.perf_counter() - start)
        if to_json:
            tuner = session.tuner
            stored = {"file": tuner and str(tuner.path), "postponed": len(tuner.postponed) if tuner else 0}
            kernels = [_facts(each) for each in results]
            print_json({"device": device_name(session), **stored, "spent_ms": spent_ms, "kernels": kernels})
        elif results:
            _report(results, spent_ms)
        else:
            say("Nothing to measure: no kernel lacks a result at this level.")


def _facts(result: TuningResult) -> dict[str, Any]:
    facts = {name: getattr(result, name) for name in ("label", "uses", "tried", "default_ms", "best_ms", "speedup")}
    return facts | {"skipped": len(result.skipped)}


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
