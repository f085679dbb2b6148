"""`clinfer selftest`."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from clinfer.cli.options import NO_QUIRKS_HELP, AsJson
from clinfer.cli.saving import check_destination, written
from clinfer.cli.spelling import counted
from clinfer.cli.terminal import heading, number, print_json, progress_bar, say, table, word
from clinfer.diagnosis.selftest import Outcome, Report, self_test

_Device = typer.Option("--device", "-d", help="auto, gpu, cpu, an index, part of a name, or a driver's library.")
_Output = typer.Option("--output", "-o", help="Where to save the result.", dir_okay=False)
_Only = typer.Option(help="Only the checks whose names contain this; repeatable.", metavar="TEXT")
_Full = typer.Option("--full", help="Every case in every family and precision.")
_Timeout = typer.Option(help="How long one check may take.", min=1, metavar="SECONDS")


def selftest(
    device: Annotated[str, _Device] = "auto",
    output: Annotated[Path, _Output] = Path("clinfer-selftest.json"),
    only: Annotated[list[str] | None, _Only] = None,
    full: Annotated[bool, _Full] = False,
    timeout: Annotated[float, _Timeout] = 120,
    to_json: AsJson = False,
    no_quirks: Annotated[bool, typer.Option("--no-quirks", help=NO_QUIRKS_HELP)] = False,
) -> None:
    """Check every kernel family on a device against NumPy, and save a result that is fit for a bug report."""
    check_destination(output)
    with progress_bar() as progress:
        report = self_test(device, only or (), full, timeout, progress, not no_quirks)
    result = {"passed": not report.failures, **asdict(report)}
    if to_json:
        print_json(result)
    else:
        _show(report)
    with written(output) as file:
        file.write(json.dumps(result, indent=2).encode() + b"\n")
    if report.failures:
        raise typer.Exit(1)


def _show(report: Report) -> None:
    device = report.device
    say(f"{device['name']} ({device['platform']} {device['driver_version']}), whose own family is {report.family}")
    say()
    configurations: defaultdict[tuple[str, ...], list[Outcome]] = defaultdict(list)
    for each in report.outcomes:
        configurations[tuple(each.check.split("/")[:2])].append(each)
    rows = []
    for configuration, outcomes in configurations.items():
        errors = [each.error or 0.0 for each in outcomes if each.status == "passed"]
        rows.append(
            (*configuration, str(len(errors)), str(len(outcomes) - len(errors)), f"{max(errors, default=0):.1e}")
        )
    table([word("family"), word("precision"), number("passed"), number("failed"), number("largest error")], rows)
    if not report.failures:
        heading(f"{counted(len(report.outcomes), 'check')} passed.")
        return
    heading(f"{len(report.failures)} of {counted(len(report.outcomes), 'check')} failed")
    failures = [(each.check, each.status, each.detail.partition("\n")[0][:200]) for each in report.failures]
    table([word("check"), word("result"), "detail"], failures)
