"""The forms in which label files are published: lines, indexed lines, JSON, and tables with a header."""

import ast
import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from clinfer.errors import OptionError

Names = list[str] | dict[int, str]
"""By position, or by the index that the file states."""

# Headings and keys, the most telling first.
_NAME_FIELDS = ("displayname", "classname", "labelname", "categoryname", "name", "label", "class", "category")
_INDEX_FIELDS = ("index", "classindex", "labelindex", "idx", "classid", "labelid", "categoryid", "id", "label", "class")
_WRAPPERS = ("id2label", "label2id", "labels", "names", "classes", "class_names", "categories")

_INDEX = "[0-9]{1,7}"  # WordNet's offsets have eight digits.
_INDEXED_LINE = re.compile(rf"""["']?({_INDEX})["']?(?:\s*[:,;=]\s*|[.)]?\s+(?:-\s+)?|$)(.*)""")
_JSON_START = re.compile(r"""\s*(\{\s*["'0-9}]|\[\s*["'\[\]{])""")
_LONGEST_PREAMBLE = 10


def parse_labels(text: str, suffix: str) -> Names:
    if not text.strip():
        return []
    if suffix == ".json" or _JSON_START.match(text):
        return _from_json(_decoded(text))
    lines = text.rstrip().split("\n")
    try:
        table = _from_table(lines, suffix in (".csv", ".tsv"))
    except csv.Error as error:
        raise OptionError(f"it is not valid CSV: {error}") from error
    return _from_lines([line.strip() for line in lines]) if table is None else table


def _decoded(text: str) -> Any:
    """ImageNet's labels often come as a Python dictionary."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise OptionError(f"it is not valid JSON: {error}") from error


def _from_json(value: Any) -> Names:
    if isinstance(value, dict):
        value = next((value[key] for key in _WRAPPERS if isinstance(value.get(key), list | dict)), value)
    if isinstance(value, dict):
        if all(map(_is_index, value)):
            return _by_index((f"key {key!r}", key, _name(entry)) for key, entry in value.items())
        if all(map(_is_index, value.values())):
            return _by_index((f"key {key!r}", index, str(key)) for key, index in value.items())
        raise OptionError(f"it maps neither indices to names nor names to indices, and has no {_WRAPPERS[0]!r}")
    if not isinstance(value, list):
        raise OptionError("it holds neither a list nor a map")
    records = [dict(enumerate(each)) if isinstance(each, list) else each for each in value]
    if records and all(isinstance(each, dict) for each in records):
        key = _field(records[0], _INDEX_FIELDS, records[0]) if isinstance(value[0], dict) else 0
        if _is_index(records[0].get(key)):
            pairs = enumerate(zip(records, value, strict=True), 1)
            return _by_index((f"entry {place}", record.get(key), _name(each)) for place, (record, each) in pairs)
    return list(map(_name, value))


def _name(entry: Any) -> str:
    """Keras's entries are [WordNet id, name]."""
    name = entry[-1] if isinstance(entry, list) and len(entry) == 2 else entry
    if isinstance(entry, dict):
        name = entry.get(_field(entry, _NAME_FIELDS))
    if not isinstance(name, str | int):
        raise OptionError(f"the entry {entry!r:.80} has no name")
    return str(name)


def _from_table(lines: Sequence[str], named_as_table: bool) -> Names | None:
    """None unless a header names the columns. A title may stand above it."""
    for top, line in enumerate(lines[:_LONGEST_PREAMBLE]):
        delimiter = max(",;\t", key=line.count)
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        name = _field(header, _NAME_FIELDS)
        # In a plain list, "label" can be a class.
        if name is None or not (named_as_table or _field([each for each in header if each != name], _INDEX_FIELDS)):
            continue
        body = (f"{each} " for each in lines[top + 1 :])  # A line break within quotes becomes a space.
        reader = csv.DictReader(body, header, restval="", delimiter=delimiter, skipinitialspace=True)
        rows = {
            f"line {top + 1 + reader.line_num}": row
            for row in reader
            if any(row[heading].strip() for heading in header)
        }
        for place, row in rows.items():
            if "".join(row.get(None, ())).strip():
                raise OptionError(
                    f"{place} has more fields than the header: put quotes around a name with {delimiter!r}"
                )
        index = _field(["", *header], (*_INDEX_FIELDS, ""), next(iter(rows.values()), {}))  # pandas leaves it unnamed.
        if index is None:
            return [row[name].strip() for row in rows.values()]
        name = _field([each for each in header if each != index], _NAME_FIELDS) or name
        return _by_index((place, row[index], row[name].strip()) for place, row in rows.items())
    return None


def _from_lines(lines: list[str]) -> Names:
    """A blank line is a class without a name, unless the lines have indices."""
    matches = {number: _INDEXED_LINE.fullmatch(line) for number, line in enumerate(lines, 1) if line}
    indexed = [match for match in matches.values() if match and match[2]]
    # The numbers in "1 star", "2 stars" or "0 degrees", "90 degrees" belong to the names.
    if 2 * len({match[2] for match in indexed}) <= len(matches):
        return lines
    return _by_index(
        (f"line {number}", *((match[1], _unquoted(match[2])) if match else (lines[number - 1], "")))
        for number, match in matches.items()
    )


def _unquoted(name: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1,?""", name)
    return quoted[2] if quoted else name


def _by_index(entries: Iterable[tuple[str, Any, str]]) -> dict[int, str]:
    """Each entry is its place in the file, its index and its name."""
    names: dict[int, str] = {}
    for place, index, name in entries:
        if not _is_index(index):
            raise OptionError(f"{place} has {index!r:.80} where the others have a class's index")
        if int(index) in names:
            raise OptionError(f"{place} gives class {index} a second name: {names[int(index)]!r}, then {name!r}")
        names[int(index)] = name
    return names


def _is_index(value: Any) -> bool:
    return bool(re.fullmatch(_INDEX, str(value).strip()))


def _field(fields: Iterable[Any], wanted: Sequence[str], indices: Mapping[Any, Any] | None = None) -> Any:
    """The first of `wanted` among `fields`, however it is spelt. With `indices`, only one that holds an index there."""
    usable = (field for field in fields if indices is None or _is_index(indices.get(field)))
    spelt = {re.sub(r"[\s_-]", "", str(field)).lower(): field for field in usable}
    return next((spelt[name] for name in wanted if name in spelt), None)
