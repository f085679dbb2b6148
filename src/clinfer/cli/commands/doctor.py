"""`clinfer doctor`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from clinfer.cli.options import NO_QUIRKS_HELP, AsJson
from clinfer.cli.terminal import heading, number, print_json, say, table, word
from clinfer.diagnosis.advice import findings
from clinfer.diagnosis.checkup import Checkup, OpenCLLibrary, check_up

_Libraries = typer.Option(help="A driver's library to try too, without an ICD file; repeatable.", metavar="PATH")
_Timeout = typer.Option(help="How long a driver may take to answer.", min=1, metavar="SECONDS")


def doctor(
    library: Annotated[list[str] | None, _Libraries] = None,
    timeout: Annotated[float, _Timeout] = 60,
    to_json: AsJson = False,
    no_quirks: Annotated[bool, typer.Option("--no-quirks", help=NO_QUIRKS_HELP)] = False,
) -> None:
    """List the OpenCL loaders, drivers and devices, try each, and say what to do about any trouble."""
    root = Path("/")
    checkup = check_up(library or (), timeout, root, not no_quirks)
    advice = findings(checkup, root)
    if to_json:
        print_json({"passed": checkup.passed, **asdict(checkup), "findings": [each._asdict() for each in advice]})
    else:
        _show(checkup)
        heading("What to do" if advice else "No trouble found.")
        for each in advice:
            say(f"- {each.trouble}")
            say(f"  {each.remedy}")
    if not checkup.passed:
        raise typer.Exit(1)


def _show(checkup: Checkup) -> None:
    say(", ".join(f"{name} {version}" for name, version in checkup.versions.items()))
    heading("Loaders")
    table(["library", "used by", "platforms"], map(_row, filter(None, (checkup.loader, checkup.system_loader))))
    if drivers := [*checkup.drivers, *checkup.unregistered.values()]:
        heading("Drivers")
        table(["library", "named by", "platforms"], map(_row, drivers))
    if checkup.devices:
        heading("Devices (* is what --device auto picks)")
        rows = [
            (
                f"{'* ' * each.is_auto}{each.facts['index']}",
                each.facts["kind"],
                each.facts["name"],
                f"{each.facts['platform']} {each.facts['driver_version']}",
                "FAILED" if each.failure else "runs",
            )
            for each in checkup.devices
        ]
        table([number("index"), word("kind"), "name", "driver", word("small kernel")], rows)
    if quirks := [_quirk_row(each.facts["index"], quirk) for each in checkup.devices for quirk in each.quirks]:
        heading("Quirks (--no-quirks switches all off)")
        table([number("device"), word("quirk"), word("state"), "tried on", "what it does, or why not"], quirks)


def _quirk_row(index: int, quirk: dict[str, Any]) -> tuple[str, ...]:
    told = (quirk["why_off"] or quirk["purpose"]).partition("\n")[0]
    return str(index), quirk["name"], "on" if quirk["on"] else "off", ", ".join(quirk["tried_on"]), told


def _row(library: OpenCLLibrary) -> tuple[str, str, str]:
    names = ", ".join(name for name, _ in library.platforms)
    return library.path, library.source, "FAILED" if library.failure else names or "none"
