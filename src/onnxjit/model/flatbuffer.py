"""Reading a FlatBuffer that nobody has verified. Whatever does not make sense raises `ValueError`."""

from __future__ import annotations

import struct
from typing import Any

from onnxjit.model.source import Content

# As for protobuf's messages.
_MAX_DEPTH = 100
_MAX_TEXT_BYTES = (1 << 31) - 1
# Writers share strings, so that a name costs four bytes for each further use.
_TEXT_BYTES_PER_FILE_BYTE = 64
_LEAST_TABLE_BYTES = 4


class _Buffer:
    """Many references may lead to one place, so a small file could unfold without end. What is read is counted."""

    def __init__(self, content: Content) -> None:
        self.data = content.view(0, content.size).data
        self.bytes_left = content.size
        self.text_left = min(_TEXT_BYTES_PER_FILE_BYTE * content.size, _MAX_TEXT_BYTES)

    def count(self, size: int = 0, text: int = 0) -> None:
        self.bytes_left -= size
        self.text_left -= text
        if self.bytes_left < 0 or self.text_left < 0:
            raise ValueError("its parts add up to more than its size")

    def check(self, start: int, size: int) -> None:
        if not 0 <= start <= len(self.data) - size:
            raise ValueError(f"it refers to bytes {start} to {start + size}, but has {len(self.data)}")

    def number(self, code: str, position: int) -> Any:
        self.check(position, struct.calcsize(code))
        return struct.unpack_from(f"<{code}", self.data, position)[0]

    def follow(self, position: int) -> int:
        return position + self.number("I", position)

    def vector(self, reference: int, item_bytes: int) -> range:
        """The positions of its items."""
        start = self.follow(reference)
        size = self.number("I", start) * item_bytes
        self.check(start + 4, size)
        return range(start + 4, start + 4 + size, item_bytes)

    def string(self, reference: int) -> bytes:
        span = self.vector(reference, 1)
        self.count(text=len(span))
        return bytes(self.data[span.start : span.stop])


class Table:
    """Fields go by their position in the schema, and types by the codes of `struct`. One that is absent is empty."""

    def __init__(self, buffer: _Buffer, reference: int, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        buffer.count(_LEAST_TABLE_BYTES)
        self._buffer, self._depth, self._start = buffer, depth, buffer.follow(reference)
        self._layout = self._start - buffer.number("i", self._start)
        self._fields = buffer.number("H", self._layout) // 2 - 2

    @classmethod
    def root(cls, content: Content) -> Table:
        return cls(_Buffer(content), 0, 0)

    def _position(self, field: int) -> int:
        offset = self._buffer.number("H", self._layout + 4 + 2 * field) if field < self._fields else 0
        return offset and self._start + offset

    def number(self, field: int, code: str) -> Any:
        position = self._position(field)
        return position and self._buffer.number(code, position)

    def string(self, field: int) -> bytes:
        position = self._position(field)
        return self._buffer.string(position) if position else b""

    def table(self, field: int) -> Table | None:
        position = self._position(field)
        return Table(self._buffer, position, self._depth + 1) if position else None

    def vector(self, field: int, item_bytes: int) -> range:
        """The positions of its items in the file."""
        position = self._position(field)
        items = self._buffer.vector(position, item_bytes) if position else range(0)
        self._buffer.count(items.stop - items.start)
        return items

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        items = self.vector(field, struct.calcsize(code))
        return struct.unpack_from(f"<{len(items)}{code}", self._buffer.data, items.start)

    def strings(self, field: int) -> list[bytes]:
        return [self._buffer.string(reference) for reference in self.vector(field, 4)]

    def tables(self, field: int) -> list[Table]:
        return [Table(self._buffer, reference, self._depth + 1) for reference in self.vector(field, 4)]
