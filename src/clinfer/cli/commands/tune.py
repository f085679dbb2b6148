"""`clinfer tune`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from clinfer.cli.inputs.extents import session_dims
from clinfer.cli.inputs.gathering import gather_inputs
from clinfer.cli.opening import declared_inputs, device_name, opened
from clinfer.cli.options import AsJson, EffortOptions, InputOptions, MemoryOptions, ModelOptions
from clinfer.cli.spelling import counted, duration
from clinfer.cli.terminal import number, print_json, say, table
from clinfer.engine.confirming import Comparison
from clinfer.graph import Array
from clinfer.runtime.recording import Recorder
from clinfer.session import Session, internals
from clinfer.tuning import TuningResult


def tune(options: ModelOptions, inputs: InputOptions, effort: EffortOptions, to_json: AsJson = False) -> None:
    """Measure schedules for a model's kernels, and store the fastest."""
    with opened(options, inputs, MemoryOptions(), effort) as session:
        feeds, start = gather_inputs(declared_inputs(session), inputs), time.perf_counter()
        _run_each_class(session, feeds, dims := session_dims(inputs))
        engine, spent_ms = internals(session)[1], 1e3 * (time.perf_counter() - start)
        results = engine.tuning_results
        if to_json:
            tuner = session.tuner
            stored = {"file": tuner and str(tuner.path), "postponed": len(tuner.postponed) if tuner else 0}
            kernels = [_facts(each) for each in results]
            print_json({"device": device_name(session), **stored, "spent_ms": spent_ms, "kernels": kernels})
        elif results:
            _report(results, engine.comparisons, spent_ms, "for a run in each size class" if dims else "a run")
        else:
            say("Nothing to measure: no kernel lacks a result at this level.")


def _run_each_class(session: Session, feeds: Mapping[str, Array], dims: Mapping[str, object]) -> None:
    """Tunes for the inputs' size class, and for all the classes within a range."""
    session.run(feeds)
    model, engine, _ = internals(session)
    if any(low < high for low, high in engine.options.ranges.values()):
        session.prepare()
    elif any(isinstance(each, int) for each in dims.values()):
        # A plain number also serves the sessions that leave the dimension free.
        engine.compiler.options = replace(engine.options, ranges={})
        engine.run(engine.open(model), session._fed(feeds), Recorder())


def _facts(result: TuningResult) -> dict[str, Any]:
    facts = {name: getattr(result, name) for name in ("label", "uses", "tried", "default_ms", "best_ms", "speedup")}
    return facts | {"skipped": len(result.skipped)}


def _report(results: Sequence[TuningResult], comparisons: Sequence[Comparison], spent_ms: float, unit: str) -> None:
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
    before = sum(each.uses * each.default_ms for each in results)
    after = sum(each.uses * each.best_ms for each in results)
    done = f"Tuned {counted(len(results), 'kernel')} in {duration(spent_ms)}"
    say()
    if after < before:
        say(f"{done}: from {duration(before)} to {duration(after)} {unit}, timed singly.")
    else:
        say(f"{done}. There is nothing to gain: the default schedules stay.")
    for each in comparisons:
        times = f"{duration(each.after)} with the winners and {duration(each.before)} without"
        say(f"The whole model takes {times}, so they are {'stored' if each.is_gain else 'dropped'}.")
    if skipped := sum(len(each.skipped) for each in results):
        say(f"Skipped {counted(skipped, 'candidate')} that failed or computed something else.")
