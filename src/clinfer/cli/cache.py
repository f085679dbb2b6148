"""`clinfer cache`."""

from typing import Annotated, Literal

import typer

from clinfer.cli.spelling import counted, size
from clinfer.cli.terminal import say
from clinfer.errors import Error
from clinfer.opencl import ProgramCache


def cache(
    action: Annotated[Literal["show", "clear"], typer.Argument(help="'clear' keeps tuning results.")] = "show",
) -> None:
    """Show or clear the cache of compiled programs."""
    programs = ProgramCache()
    usage = programs.usage()
    contents = f"{counted(usage.entries, 'program')}, {size(usage.nbytes)}"
    if action == "show":
        say(f"{contents} of at most {size(programs.max_bytes)}, in {programs.folder}")
    elif left := programs.clear().entries:
        raise Error(f"{counted(left, 'program')} in {programs.folder} could not be deleted")
    else:
        say(f"Deleted {contents}, from {programs.folder}")
