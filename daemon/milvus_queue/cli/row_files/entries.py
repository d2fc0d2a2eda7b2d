"""What the reader of every format gives, and how it says that it cannot go on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

_DYNAMIC = "$meta"

decode_json = msgspec.json.Decoder().decode
NOT_JSON = (ValueError, msgspec.DecodeError, RecursionError)


class Entry(NamedTuple):
    place: int  # counted from 1, in the file's unit
    value: Any
    size: int  # about how many bytes it takes in a call


class Rows(NamedTuple):
    unit: str  # what a place counts: "line", "item" or "row"
    entries: Iterator[Entry]


class Unreadable(Exception):
    """`place` is None for a fault of the whole file, which is found before any row is read."""

    def __init__(self, place: int | None, why: str) -> None:
        super().__init__(why)
        self.place = place


def spread_dynamic(row: dict[str, Any], place: int) -> None:
    """Bulk import takes dynamic fields beside the others, or under `$meta` as JSON or its text."""
    extra = row.pop(_DYNAMIC, None)
    if extra is None or extra == "":
        return
    try:
        extra = decode_json(extra) if type(extra) is str else extra
    except NOT_JSON:
        extra = None
    if type(extra) is not dict:
        raise Unreadable(place, f"field {_DYNAMIC!r}: must be a JSON object")
    for name, value in extra.items():
        if row.setdefault(name, value) != value:
            raise Unreadable(place, f"field {name!r}: has another value inside {_DYNAMIC!r}")
