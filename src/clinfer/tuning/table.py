"""The text of a tuning file: Arm Compute Library's rows of `id;x;y;z`, with further columns of ours."""

import hashlib
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from clinfer.errors import TuningFileError
from clinfer.tuning.levels import LEVELS, Level
from clinfer.tuning.task import Choice

_VERSION = 1
_VERSION_MARK = "clinfer-format="
_HEADER = "id;lws_x;lws_y;lws_z;schedule;level;best_us;default_us;label"
_OURS = re.compile("clinfer-[0-9a-f]{32}")
_FATAL = "clinfer-fatal-"
_NUMBER = re.compile("[0-9]{1,10}")
_VERBATIM = " =,:()[]<>+*/|"


@dataclass(frozen=True)
class StoredResult:
    """A row's choice, and the level at which it was found."""

    choice: Choice
    level: Level


@dataclass
class Table:
    """A tuning file's contents: every row as it was written, by id, and the meaning of those that are ours."""

    header: str = _HEADER
    rows: list[tuple[str, str]] = field(default_factory=list)
    entries: dict[str, StoredResult] = field(default_factory=dict)

    def put(self, row: str) -> None:
        """Add a row, in place of any with its id."""
        name, entry = parse_row(row)
        self.rows = [kept for kept in self.rows if kept[0] != name] + [(name, row)]
        if entry:
            self.entries[name] = entry

    def text(self) -> str:
        header = self.header if _VERSION_MARK in self.header else f"{self.header};{_VERSION_MARK}{_VERSION}"
        return "".join(f"{line}\n" for line in (header, *(row for _, row in self.rows)))


def task_id(key: str, device_identity: str) -> str:
    """Part of the file format: changing it orphans every stored result."""
    return "clinfer-" + _digest(device_identity, key)


def fatal_id(task: str, choice: Choice) -> str:
    return _FATAL + _digest(task, *map(str, choice.group_size), choice.schedule)


def is_fatal(name: str) -> bool:
    return name.startswith(_FATAL)


def result_row(task: str, entry: StoredResult, best_ms: float, default_ms: float, label: str) -> str:
    return _row(task, entry.choice, entry.level, f"{best_ms * 1e3:.2f}", f"{default_ms * 1e3:.2f}", label)


def fatal_row(task: str, choice: Choice, label: str) -> str:
    """Says that a process died while it tried this choice."""
    return _row(fatal_id(task, choice), choice, "", "", "", label)


def parse(content: bytes, path: object) -> Table:
    table = Table()

    first = True
    for number, raw in enumerate(content.splitlines(), 1):
        try:
            line = raw.decode("utf-8-sig")
            if not line.replace(";", "").strip():  # A spreadsheet saves a blank row as separators.
                continue
            if first and "lws" in line.lower() and not line.startswith("clinfer-"):
                _check_version(line)
                table.header = line
            else:
                name, entry = parse_row(line)
                table.rows.append((name, line))
                if entry:
                    table.entries[name] = entry
            first = False
        except ValueError as error:
            raise TuningFileError(f"{path}, line {number}: {error}") from None
    return table


def parse_row(line: str) -> tuple[str, StoredResult | None]:
    """A row's id, and its meaning if it is a result of ours. Raises ValueError."""
    name, *columns = (column.strip() for column in line.split(";"))
    if not name or len(columns) < 3 or not all(_NUMBER.fullmatch(column) for column in columns[:3]):
        raise ValueError(f"expected id;x;y;z with whole numbers, found {line[:80]!r}")
    x, y, z = map(int, columns[:3])
    # 0;0;0 leaves the size open, and so the task keeps its default.
    if not _OURS.fullmatch(name) or (x, y, z) == (0, 0, 0):
        return name, None
    if 0 in (x, y, z):
        raise ValueError(f"{x};{y};{z} is no work-group size")
    schedule, written_level = [*columns[3:], "", ""][:2]
    for level in LEVELS:
        if level == (written_level or "rapid"):
            return name, StoredResult(Choice((x, y, z), unquote(schedule)), level)
    raise ValueError(f"the level is one of {', '.join(LEVELS)}, not {written_level[:80]!r}")


def _check_version(header: str) -> None:
    _, marked, rest = header.partition(_VERSION_MARK)
    version = rest.split(";")[0].strip().strip('"')
    if marked and version != str(_VERSION):
        raise ValueError(f"the file has format {version[:20]!r}, and this clinfer reads format {_VERSION}")


def _row(name: str, choice: Choice, level: str, best: str, default: str, label: str) -> str:
    sizes = map(str, choice.group_size)
    return ";".join((name, *sizes, _escape(choice.schedule), level, best, default, _escape(label[:120])))


def _escape(text: str) -> str:
    # Spaces at the ends too, since reading strips them.
    return re.sub("^ | $", "%20", quote(text, safe=_VERBATIM, errors="replace"))


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:32]
