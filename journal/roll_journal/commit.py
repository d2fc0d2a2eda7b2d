"""The one stored structure: a commit, which is a run of records written together.

    magic | version | index size | index checksum | index | body | body | ...

The index is msgpack and holds every record's head, so a replay never touches a body. Each body
has its own checksum, so one damaged body costs one record. The first four fields keep their
meaning in every version of the format.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import msgpack
from xxhash import xxh3_64_intdigest as checksum

from roll_journal.errors import Damaged, UnknownFormat

FORMAT_VERSION = 2
MAGIC = b"ROLL"
_PREFIX = struct.Struct("<4sHIQ")

Head: TypeAlias = Any
"""Whatever msgpack can carry. Arrays come back as tuples."""

Entry: TypeAlias = tuple[Head, bytes]
"""A record to append: its head and its body."""


class Kind(IntEnum):
    RECORDS = 0
    CHECKPOINT = 1  # opens every segment; the body is the state before it
    LOST = 2  # stands in for records that are gone, so that sequence numbers stay contiguous
    SEAL = 3  # ends a file that will not change again


class Record(NamedTuple):
    seq: int
    time: float
    head: Head
    body: bytes | None  # None when it fails its checksum


class Gap(NamedTuple):
    """Sequence numbers `first` to `last` are pruned or lost."""

    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"


class Commit(NamedTuple):
    """A commit's index. It covers sequence numbers from `first` up to, not including, `end`."""

    first: int
    end: int
    time: float
    kind: int
    heads: Sequence[Head] = ()
    sizes: Sequence[int] = ()
    checksums: Sequence[int] = ()

    @property
    def gap(self) -> Gap:
        return Gap(self.first, self.end - 1)


def encode(first: int, end: int, time: float, kind: Kind, entries: Sequence[Entry] = ()) -> bytes:
    heads, bodies = zip(*entries, strict=True) if entries else ((), ())
    sizes, checksums = [*map(len, bodies)], [*map(checksum, bodies)]
    index = msgpack.packb((first, end, time, kind, heads, sizes, checksums))
    prefix = _PREFIX.pack(MAGIC, FORMAT_VERSION, len(index), checksum(index, FORMAT_VERSION))
    return b"".join((prefix, index, *bodies))


def decode(value: bytes | memoryview) -> Commit:
    try:
        magic, version, size, expected = _PREFIX.unpack_from(value)
    except struct.error:
        raise Damaged("a commit is cut short") from None
    index = value[_PREFIX.size : _PREFIX.size + size]
    # The version seeds the checksum, which tells a later format from a damaged version field.
    if magic != MAGIC or len(index) != size or checksum(index, version) != expected:
        raise Damaged("a commit's index fails its checksum")
    if not 1 <= version <= FORMAT_VERSION:
        raise UnknownFormat(
            f"the journal has format version {version} and this release reads up to "
            f"{FORMAT_VERSION}; run the release that wrote it"
        )
    try:
        commit = Commit(*msgpack.unpackb(index, use_list=False, strict_map_key=False))
        first, end, _, _, heads, sizes, checksums = commit
        if (
            type(heads) is type(sizes) is type(checksums) is tuple
            and len(heads) == len(sizes) == len(checksums)
            and type(sum(sizes, end - first)) is int
            and first <= end
        ):
            return commit
    except (ValueError, TypeError):
        pass
    raise Damaged("a commit's index is malformed")


def offsets(value: bytes | memoryview, commit: Commit) -> list[int]:
    """Where each body starts in `value`, and last of all where the commit ends."""
    return [*accumulate(commit.sizes, initial=_PREFIX.size + _PREFIX.unpack_from(value)[2])]


def record(value: bytes | memoryview, commit: Commit, starts: list[int], place: int) -> Record:
    body = bytes(value[starts[place] : starts[place + 1]])
    sound = checksum(body) == commit.checksums[place]
    return Record(commit.first + place, commit.time, commit.heads[place], body if sound else None)
