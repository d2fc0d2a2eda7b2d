"""Reading JSON Lines or a JSON array, as a stream."""

import codecs
import io
import re
import select
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import ijson
import msgspec

from milvus_queue.core import limits

_decode = msgspec.json.Decoder().decode
# Any escape in JSON. The group is half of a surrogate pair, on its own.
_ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)
_LONGEST_ESCAPE = 12


class Entry(NamedTuple):
    place: int  # a line, or a place in the array, from 1
    value: Any
    size: int
    more_is_ready: bool  # if not, the producer is slow and what has come should not wait


class Unreadable(Exception):
    def __init__(self, place: int, why: str) -> None:
        super().__init__(why)
        self.place = place


class _ArraySource:
    """Feeds the array parser, and stops at a lone surrogate, which it would turn into a `?`."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._stopped = file, False
        self.bytes_read = 0

    def read(self, size: int) -> bytes:
        if self._stopped:
            raise ValueError("a string holds half of a surrogate pair, which is not text")
        data = bytearray(self._file.read(size))
        while b"\\" in data[-_LONGEST_ESCAPE:] and (more := self._file.read(_LONGEST_ESCAPE)):
            data += more  # an escape is never cut in two
        if lone := next((found for found in _ESCAPE.finditer(data) if found[1]), None):
            del data[lone.start() + 1 :]  # the items before it are still parsed
            self._stopped = True
        self.bytes_read += len(data)
        return bytes(data)


class RowsFile:
    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._skipped_lines = file, 0
        if file.peek(3).startswith(codecs.BOM_UTF8):
            file.read(3)
        while (first := file.peek(1)[:1]).isspace():
            self._skipped_lines += file.read(1) == b"\n"
        self.unit = "item" if first == b"[" else "line"

    def __iter__(self) -> Iterator[Entry]:
        return self._items() if self.unit == "item" else self._lines()

    def _lines(self) -> Iterator[Entry]:
        lines = iter(partial(self._file.readline, limits.CALL_BYTES), b"")
        for place, line in enumerate(lines, self._skipped_lines + 1):
            if len(line) == limits.CALL_BYTES:
                raise Unreadable(place, f"it is longer than {limits.CALL_BYTES >> 20} MiB")
            # Files that were joined with `cat` have a byte order mark on later lines too.
            if text := line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    yield Entry(place, _decode(text), len(line), self._ready())
                except (ValueError, msgspec.DecodeError, RecursionError) as error:
                    hint = "each line must be one whole JSON value, in UTF-8, with no NaN"
                    raise Unreadable(place, f"{error}; {hint}") from None

    def _ready(self) -> bool:
        with suppress(OSError, ValueError):
            return bool(select.select([self._file], [], [], 0)[0])
        return True

    def _items(self) -> Iterator[Entry]:
        source = _ArraySource(self._file)
        place = counted = 0
        try:
            for place, value in enumerate(ijson.items(source, "item", use_float=True), 1):
                yield Entry(place, value, source.bytes_read - counted, True)
                counted = source.bytes_read
        except (ijson.JSONError, ValueError) as error:
            # The parser quotes the input after a line break, as bytes if it is not UTF-8.
            why = str(error).removeprefix("b'").replace("\\n", "\n").partition("\n")[0]
            raise Unreadable(place + 1, f"the JSON array is malformed: {why}") from None
