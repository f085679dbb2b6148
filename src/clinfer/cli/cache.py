"""`clinfer cache`."""

from typing import Annotated, Literal

import typer

from clinfer.cli.options import AsJson
from clinfer.cli.spelling import counted, size
from clinfer.cli.terminal import print_json, say
from clinfer.errors import Error
from clinfer.opencl import ProgramCache


def cache(
    action: Annotated[Literal["show", "clear"], typer.Argument(help="'clear' keeps tuning results.")] = "show",
    to_json: AsJson = False,
) -> None:
    """Show or clear the cache of compiled programs."""
    programs = ProgramCache()
    usage = programs.usage()
    contents = f"{counted(usage.entries, 'program')}, {size(usage.nbytes)}"
    if action == "clear" and (left := programs.clear().entries):
        raise Error(f"{counted(left, 'program')} in {programs.folder} could not be deleted")
    if to_json:
        found = {"programs": usage.entries, "nbytes": usage.nbytes, "cleared": action == "clear"}
        print_json({"folder": str(programs.folder), "max_bytes": programs.max_bytes, **found})
    elif action == "show":
        say(f"{contents} of at most {size(programs.max_bytes)}, in {programs.folder}")
    else:
        say(f"Deleted {contents}, from {programs.folder}")
