"""JSON Lines, a JSON array, and an array under the root key `rows`."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import ijson

from milvus_queue.cli.row_files.entries import NOT_JSON, Entry, Rows, Unreadable, decode_json
from milvus_queue.core import limits

_WRAPPED = re.compile(rb'\{\s*"(rows)"\s*:\s*\[', re.IGNORECASE)
# Any escape in JSON. The group is half of a surrogate pair, on its own.
_ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)
_LONGEST_ESCAPE = 12


def rows_of(head: bytes, file: BinaryIO, *, bare_values: bool) -> Rows | None:
    """None if the file, which begins with `head`, is not JSON. Bare values are ids to delete."""
    head = head.strip()
    try:
        first, whole = decode_json(head), True
    except NOT_JSON:
        first, whole = None, False
    if head.startswith(b"["):
        return Rows("item", _items(file, "item"))
    # A row of JSON Lines may begin with a field named `rows`, but has other fields too.
    if (wrapped := _WRAPPED.match(head)) and not (whole and len(first) > 1):
        return Rows("item", _items(file, f"{wrapped[1].decode()}.item"))
    if head.startswith(b"{") and b"\n" in head and not whole:
        raise Unreadable(
            None,
            'a JSON object that spans lines must be {"rows": [...]}; '
            "otherwise give an array of rows, or one row on each line",
        )
    if not head or head.startswith(b"{") or (whole and bare_values):
        return Rows("line", _lines(file))
    return None


def _lines(file: BinaryIO) -> Iterator[Entry]:
    for place, line in enumerate(iter(partial(file.readline, limits.CALL_BYTES), b""), 1):
        if len(line) == limits.CALL_BYTES:
            raise Unreadable(place, f"it is longer than {limits.CALL_BYTES >> 20} MiB")
        # Files that were joined with `cat` have a byte order mark on later lines too.
        if text := line.removeprefix(codecs.BOM_UTF8).strip():
            try:
                yield Entry(place, decode_json(text), len(line))
            except NOT_JSON as error:
                hint = "each line must be one whole JSON value, in UTF-8, with no NaN"
                raise Unreadable(place, f"{error}; {hint}") from None


def _items(file: BinaryIO, path: str) -> Iterator[Entry]:
    source = _ArraySource(file)
    place = counted = 0
    try:
        for place, value in enumerate(ijson.items(source, path, use_float=True), 1):
            yield Entry(place, value, source.bytes_read - counted)
            counted = source.bytes_read
    except (ijson.JSONError, ValueError) as error:
        # The parser quotes the input after a line break, as bytes if it is not UTF-8.
        why = str(error).removeprefix("b'").replace("\\n", "\n").partition("\n")[0]
        raise Unreadable(place + 1, f"the JSON array is malformed: {why}") from None


class _ArraySource:
    """Feeds the array parser, and stops at a lone surrogate, which it would turn into a `?`."""

    def __init__(self, file: BinaryIO) -> None:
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
