"""A TFLite file in memory while it is parsed, since the schema's accessors need one buffer with true offsets."""

import contextlib
import mmap
import struct
from collections.abc import Iterator

from clinfer.formats.files import Bytes, in_memory
from clinfer.graph.limits import MAX_NODES

_READ_WHOLE = 32 << 20
"""Up to this size the weights are read too: a damaged offset that leads into zeros would look like an empty table."""
_MODEL_BUFFERS = 12
BUFFER_DATA, _BUFFER_OFFSET, _BUFFER_SIZE = 4, 6, 8
"""Where a table lists these fields."""


def read_outline(data: Bytes) -> memoryview:
    """A large file's weights are left as zeros, in pages that take no memory."""
    if isinstance(data, memoryview) or len(data) <= _READ_WHOLE:
        return in_memory(data)
    weights: list[tuple[int, int]] = []
    with contextlib.suppress(struct.error):  # Damage is left for the reader to report.
        weights += _weight_ranges(data)
    outline, at = memoryview(mmap.mmap(-1, len(data), access=mmap.ACCESS_COPY)), 0
    for start, size in [*sorted(weights), (len(data), 0)]:
        if at < start:
            data.read_into(outline[at:start], at)
        at = max(at, start + size)
    return outline


def _weight_ranges(data: Bytes) -> Iterator[tuple[int, int]]:
    """The start and size of each buffer of a page or more."""

    def number(code: str, at: int) -> int:
        return int(struct.unpack("<" + code, bytes(data[at : at + struct.calcsize(code)]) if at >= 0 else b"")[0])

    def followed(at: int) -> int:
        return at + number("I", at)

    def field(table: int, listed_at: int) -> int:
        """Its position, or 0 if it is absent."""
        listing = table - number("i", table)
        offset = number("H", listing + listed_at) if listed_at < number("H", listing) else 0
        return offset and table + offset

    if not (listed := field(followed(0), _MODEL_BUFFERS)):
        return
    buffers = followed(listed)
    for table in [followed(buffers + 4 + 4 * index) for index in range(min(number("I", buffers), MAX_NODES))]:
        inside, offset, length = (field(table, each) for each in (BUFFER_DATA, _BUFFER_OFFSET, _BUFFER_SIZE))
        if offset and length and number("Q", offset) > 1:
            start, size = number("Q", offset), number("Q", length)
        elif inside:
            start, size = followed(inside) + 4, number("I", followed(inside))
        else:
            continue
        if size >= mmap.PAGESIZE and start + size <= len(data):
            yield start, size
