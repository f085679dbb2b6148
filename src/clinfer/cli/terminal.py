"""Printing. Reports go to standard output; notes, progress and errors to standard error.

Every string passes through `printable`, and markup is off, so a model's names can only ever be text.
"""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from clinfer.progress import Progress as Reporter

_UNLIMITED_WIDTH = 100_000


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    return console


def printable(text: str, keep: str = "") -> str:
    """Spells out control characters, which a terminal would obey, and whatever the output's encoding lacks."""
    visible = "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return visible.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "", style: str = "") -> None:
    _console().print(Text(printable(text), style), soft_wrap=True)


def heading(text: str) -> None:
    say()
    say(text, "bold")


def note(text: str) -> None:
    _console(stderr=True).print(Text(printable(text), "dim"), soft_wrap=True)


def complain(kind: str, message: str) -> None:
    label = (f"{kind}: ", "bold red" if kind == "error" else "bold yellow")
    _console(stderr=True).print(Text.assemble(label, printable(message, keep="\n")), soft_wrap=True)


def number(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def word(header: str) -> Column:
    return Column(header, no_wrap=True)


def table(columns: Sequence[Column | str], rows: Iterable[Sequence[str | list[str]]]) -> None:
    """Columns that are given by name fold to fit the terminal.

    A list is a cell of several lines on a terminal. Elsewhere each row stays one line, for grep and sort.
    """
    console = _console()
    made = (Column(each, overflow="fold") if isinstance(each, str) else each for each in columns)
    grid = Table(
        *made, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0, 0, 1)
    )
    for row in rows:
        grid.add_row(*(_cell([each] if isinstance(each, str) else each, console.is_terminal) for each in row))
    for line in console.render_lines(grid, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text, soft_wrap=True)


def _cell(parts: list[str], stacked: bool) -> Text:
    lines = (Text(printable(part), "dim" if position else "") for position, part in enumerate(parts) if part)
    return Text("\n" if stacked else " | ").join(lines)


def source_code(source: str) -> None:
    from rich.syntax import Syntax

    console, text = _console(), printable(source, keep="\n")
    if console.is_terminal:
        console.print(Syntax(text, "c", theme="ansi_dark", word_wrap=True))
    else:
        console.out(text)


@contextmanager
def progress_bar() -> Iterator[Reporter]:
    """Shown on a terminal only, and only while something is under way."""
    console = _console(stderr=True)
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    # Each refresh takes the interpreter from whatever is being timed.
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2)

    def report(activity: str, done: int, total: int) -> None:
        if not console.is_terminal:
            return
        task = bar.task_ids[0] if bar.tasks else bar.add_task(activity)
        bar.update(task, description=activity, completed=done, total=total)
        if done < total:
            bar.start()
        else:
            bar.remove_task(task)
            bar.stop()

    try:
        yield report
    finally:
        bar.live.stop()


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("warning", record.getMessage())


@contextmanager
def warnings_shown() -> Iterator[None]:
    logger, handler = logging.getLogger("clinfer"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
