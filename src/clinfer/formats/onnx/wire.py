"""Protobuf's wire format, read in place.

The onnx package would copy every weight, and importing it takes longer than loading most models does.
"""

from __future__ import annotations

import struct
from typing import Any

from clinfer.errors import ModelError
from clinfer.formats.files import Bytes, in_memory

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
_LONGEST_HEADER, _WINDOW = 20, 4096
_CUT_SHORT = "this is not an ONNX or TFLite model, or it is cut short or damaged"


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number as a signed 64-bit one, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        if at == len(data):
            raise ModelError(_CUT_SHORT)
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return ((value + 2**63) & (2**64 - 1)) - 2**63, at
    raise ModelError("this is not an ONNX or TFLite model, or it is damaged: a number in it never ends")


class Message:
    """A protobuf message.

    It has fields by their numbers in onnx.proto. Long ones stay in the file until they are asked for.
    """

    __slots__ = ("data", "fields")

    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.fields: dict[int, list[Any]] = {}
        # Tags and lengths are read from a window: all of the message, or the piece of the file that starts at `base`.
        window, base, at, end = data if isinstance(data, memoryview) else memoryview(b""), 0, 0, len(data)
        try:
            while base + at < end:
                if window is not data and at + _LONGEST_HEADER > len(window):
                    base, at = base + at, 0
                    window = in_memory(data[base : base + _WINDOW])
                tag, at = (window[at], at + 1) if window[at] < 0x80 else _varint(window, at)
                kind = tag & 7
                value: Any
                if kind in (VARINT, SIZED):
                    value, at = (window[at], at + 1) if window[at] < 0x80 else _varint(window, at)
                elif kind in (FIXED32, FIXED64):
                    value = 4 if kind == FIXED32 else 8
                else:
                    raise ModelError("this is not an ONNX or TFLite model, or it is damaged: a field has no valid type")
                if kind != VARINT:
                    if not 0 <= value <= end - base - at:
                        raise IndexError
                    value, at = data[base + at : base + at + value], at + value
                self.fields.setdefault(tag >> 3, []).append(value)
        except IndexError:
            raise ModelError(_CUT_SHORT) from None

    def __contains__(self, number: int) -> bool:
        return number in self.fields

    def chunks(self, number: int) -> list[Bytes]:
        found = self.fields.get(number, [])
        if int in map(type, found):
            raise ModelError("the model is damaged: a number stands where bytes belong")
        return found

    def chunk(self, number: int) -> Bytes:
        return self.chunks(number)[-1] if number in self.fields else memoryview(b"")

    def texts(self, number: int) -> list[str]:
        return [str(in_memory(chunk), "utf-8", "backslashreplace") for chunk in self.chunks(number)]

    def text(self, number: int) -> str:
        return str(in_memory(self.chunk(number)), "utf-8", "backslashreplace")

    def messages(self, number: int) -> list[Message]:
        return [Message(chunk) for chunk in self.chunks(number)]

    def message(self, number: int) -> Message:
        return Message(self.chunk(number))

    def pairs(self, number: int) -> dict[str, str]:
        return {entry.text(1): entry.text(2) for entry in self.messages(number)}

    def integers(self, number: int) -> list[int]:
        """Packed or not."""
        numbers = []
        for item in self.fields.get(number, ()):
            if isinstance(item, int):
                numbers.append(item)
                continue
            packed, at = in_memory(item), 0
            while at < len(packed):
                value, at = _varint(packed, at)
                numbers.append(value)
        return numbers

    def integer(self, number: int) -> int:
        return [0, *self.integers(number)][-1]

    def joined(self, number: int) -> Bytes:
        """The bytes of a repeated field of fixed width, packed or not."""
        chunks = self.chunks(number)
        return chunks[0] if len(chunks) == 1 else memoryview(b"".join(map(in_memory, chunks)))

    def floats(self, number: int) -> tuple[float, ...]:
        data = in_memory(self.joined(number))
        return struct.unpack_from(f"<{len(data) // 4}f", data)
