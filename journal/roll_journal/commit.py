"""The one stored structure: a commit, which is a run of records written together.

    magic | version | index size | index checksum | index | body | body | ...

The index is msgpack and holds every record's head, so a replay never touches a body. Each body
has its own checksum, so one damaged body costs one record. The first four fields keep their
meaning in every version of the format.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import msgpack
from xxhash import xxh3_64_intdigest as checksum

from roll_journal.errors import Damaged, UnknownFormat

FORMAT_VERSION = 3
MAGIC = b"ROLL"
_PREFIX = struct.Struct("<4sHIQ")
MERGED_RECORDS = 128  # more would speed a replay, and slow the read of a single record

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
    times: Sequence[float] = ()  # each record's, in a merged commit, whose `time` is the last

    @property
    def gap(self) -> Gap:
        return Gap(self.first, self.end - 1)

    def time_of(self, place: int) -> float:
        return self.times[place] if self.times else self.time

    def since(self, seq: int) -> "Commit":
        """The part of a commit of records that starts at `seq`."""
        rest = slice(seq - self.first, None)
        lists = self.heads[rest], self.sizes[rest], self.checksums[rest], self.times[rest]
        return Commit(seq, self.end, self.time, self.kind, *lists)


class Encoded(NamedTuple):
    """A commit as it is stored."""

    first: int
    end: int
    value: bytes


def encode(first: int, end: int, time: float, kind: Kind, entries: Sequence[Entry] = ()) -> bytes:
    heads, bodies = zip(*entries, strict=True) if entries else ((), ())
    sizes, checksums = [*map(len, bodies)], [*map(checksum, bodies)]
    return pack(Commit(first, end, time, kind, heads, sizes, checksums), bodies)


def pack(commit: Commit, bodies: Iterable[bytes | memoryview]) -> bytes:
    index = msgpack.packb(commit if commit.times else commit[:-1], buf_size=4096)
    prefix = _PREFIX.pack(MAGIC, FORMAT_VERSION, len(index), checksum(index, FORMAT_VERSION))
    return b"".join((prefix, index, *bodies))


def merge(commits: Iterable[Encoded]) -> Iterator[Encoded]:
    """Join consecutive commits of records into fewer, since a replay pays for each commit."""
    group: list[Encoded] = []
    for commit in commits:
        if group and commit.end - group[0].first > MERGED_RECORDS:
            yield _join(group)
            group = []
        group.append(commit)
    if group:
        yield _join(group)


def _join(group: list[Encoded]) -> Encoded:
    if len(group) == 1:
        return group[0]
    heads: list[Head] = []
    sizes: list[int] = []
    checksums: list[int] = []
    times: list[float] = []
    bodies = []
    for _, _, value in group:
        commit = decode(value)
        heads += commit.heads
        sizes += commit.sizes
        checksums += commit.checksums
        times += [commit.time] * len(commit.heads)
        bodies.append(memoryview(value)[bodies_start(value) :])
    first, end = group[0].first, group[-1].end
    joined = Commit(first, end, commit.time, Kind.RECORDS, heads, sizes, checksums, times)
    return Encoded(first, end, pack(joined, bodies))


def version_of(value: bytes | memoryview) -> int:
    """The format version of a commit that `decode` has accepted."""
    return int(_PREFIX.unpack_from(value)[1])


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
        first, end, _, _, heads, sizes, checksums, times = commit
        if (
            type(heads) is type(sizes) is type(checksums) is type(times) is tuple
            and len(heads) == len(sizes) == len(checksums)
            and len(times) in (0, len(heads))
            and type(sum(sizes, end - first)) is int
            and first <= end
        ):
            return commit
    except (ValueError, TypeError):
        pass
    raise Damaged("a commit's index is malformed")


def offsets(value: bytes | memoryview, commit: Commit) -> list[int]:
    """Where each body starts in `value`, and last of all where the commit ends."""
    return [*accumulate(commit.sizes, initial=bodies_start(value))]


def bodies_start(value: bytes | memoryview) -> int:
    """Where the index ends. It needs only the start of `value`."""
    return int(_PREFIX.size + _PREFIX.unpack_from(value)[2])


def record(value: bytes | memoryview, commit: Commit, starts: list[int], place: int) -> Record:
    body = bytes(value[starts[place] : starts[place + 1]])
    sound = checksum(body) == commit.checksums[place]
    time, head = commit.time_of(place), commit.heads[place]
    return Record(commit.first + place, time, head, body if sound else None)
