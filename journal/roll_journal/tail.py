"""A live segment's write-ahead tail: a file of fixed size where a small commit costs one sync.

    header | header | mark | frame | frame | frame | frame | ...

Each part starts on a block of its own, so no write shares a block with an acknowledged commit.
The assumption is that a power cut may leave anything in the blocks being written, and leaves all
other blocks alone.

A frame holds one commit, and is written twice. Damage to one copy costs nothing, so a last commit
with no sound copy is taken for a torn write, which was never acknowledged. The mark guards that
verdict: it says how far the acknowledged commits reach. A later frame says as much, so the mark is
needed only when the writer falls idle. It is not synced, so after a crash it may be behind.

Once the segment's LMDB file has every commit, the tail is written over from its start. Old frames
are told by their sequence numbers, which LMDB already has. Bytes in a body cannot pass for a
frame, because checksums are seeded with a random salt that only the header knows.
"""

import os
import secrets
import shutil
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as checksum

from roll_journal import commit as codec
from roll_journal import files
from roll_journal.commit import Encoded
from roll_journal.errors import Damaged

BLOCK_BYTES = 4096
TAIL_BYTES = 2 << 20
SMALL_BYTES = 128 << 10  # a larger commit gains less from one sync than it loses by its copies
_MARK_AT, _FRAMES_AT = 2 * BLOCK_BYTES, 3 * BLOCK_BYTES

_FRAME = struct.Struct("<QI")  # the payload's checksum and size
_HEADER = struct.Struct("<QQ")  # the salt and the file's size
_MARK = struct.Struct("<Q")


def tail_of(segment: Path) -> Path:
    return segment.with_suffix(".tail")


class Contents(NamedTuple):
    commits: dict[int, Encoded]  # every sound commit, old ones too, by first sequence number
    acknowledged: int  # the records before this one were, and later ones may have been
    damage: str | None  # to the file as a whole


def scan(path: Path, segment_first: int) -> Contents:
    """All that is sound in a tail, whatever state the file is in."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return Contents({}, 0, "is missing")
    if not (header := _header(data, segment_first)):
        return Contents({}, 0, "has no sound header")
    salt, size = header
    commits = {}
    for offset in range(_FRAMES_AT, len(data), BLOCK_BYTES):
        if value := _unframe(data, offset, salt):
            commit = codec.decode(value)
            commits[commit.first] = Encoded(commit.first, commit.end, value)
    mark = _unframe(data, _MARK_AT, salt)
    acknowledged = _MARK.unpack(mark)[0] if mark else 0
    return Contents(commits, acknowledged, "is cut short" if len(data) < size else None)


def commits_after(path: Path, segment_first: int, end: int) -> list[Encoded]:
    """The commits that follow on from `end`. Raises if an acknowledged one may be missing."""
    commits, acknowledged, damage = scan(path, segment_first)
    if damage:
        raise Damaged(f"its tail {path.name} {damage}")
    found = []
    while commit := commits.pop(end, None):
        found.append(commit)
        end = commit.end
    # A commit is written only after the one before it was synced.
    if end < max([acknowledged, *commits]):
        raise Damaged(f"its tail {path.name} lacks record {end}, which was acknowledged")
    return found


class Tail:
    """Writes to a tail. It takes no commit until the first `rewind`."""

    def __init__(self, path: Path, segment_first: int) -> None:
        with path.open("rb") as file:
            header = _header(file.read(_MARK_AT), segment_first)
        if not header:
            raise Damaged(f"the tail {path} has no sound header")
        self.path = path
        self._salt, self._size = header
        self._file = files.open_private(path)
        self._opened = os.fstat(self._file.fileno())
        self._offset = self._size

    @classmethod
    def create(cls, path: Path, segment_first: int) -> "Tail":
        """On a disk that is nearly full the tail is short, and more commits go to LMDB."""
        size = max(min(TAIL_BYTES, shutil.disk_usage(path.parent).free // 32), _FRAMES_AT)
        header = _frame(_HEADER.pack(secrets.randbits(64), size), segment_first)
        with files.replacing(path) as file:
            # A sync into blocks that were written before needs no commit of the file system's own.
            file.write((2 * header).ljust(size, b"\0"))
        return cls(path, segment_first)

    def takes(self, commit: Encoded) -> bool:
        size = _FRAME.size + len(commit.value)
        return size <= SMALL_BYTES and self._offset + 2 * (size + -size % BLOCK_BYTES) <= self._size

    def append(self, commit: Encoded) -> None:
        """After an error the tail takes no more, so no sequence number is written to it twice."""
        descriptor, offset = self._file.fileno(), self._offset
        frames = 2 * _frame(commit.value, self._salt)
        self.pause()
        if os.pwrite(descriptor, frames, offset) < len(frames):
            raise OSError("the write was cut short")
        os.fdatasync(descriptor)
        self._offset = offset + len(frames)

    def mark(self, end: int) -> None:
        with suppress(OSError):  # every commit is on disk without it
            os.pwrite(self._file.fileno(), _frame(_MARK.pack(end), self._salt), _MARK_AT)

    def rewind(self) -> None:
        """Only once LMDB has synced every commit that is in the tail."""
        self._offset = _FRAMES_AT

    def pause(self) -> None:
        """Take no commit until the next `rewind`."""
        self._offset = self._size

    @property
    def displaced(self) -> bool:
        """Whether the file was removed, moved, replaced or truncated."""
        return not files.still_named(self.path, self._opened) or self.is_cut_short

    @property
    def is_cut_short(self) -> bool:
        return os.lseek(self._file.fileno(), 0, os.SEEK_END) < self._size

    def close(self) -> None:
        self._file.close()


def _header(data: bytes, segment_first: int) -> tuple[int, int] | None:
    """The salt and the file's size. The seed ties the tail to its segment."""
    for offset in (0, BLOCK_BYTES):
        if header := _unframe(data, offset, segment_first):
            return _HEADER.unpack(header)
    return None


def _frame(payload: bytes, seed: int) -> bytes:
    padding = bytes(-(_FRAME.size + len(payload)) % BLOCK_BYTES)
    return b"".join((_FRAME.pack(checksum(payload, seed), len(payload)), payload, padding))


def _unframe(data: bytes, offset: int, seed: int) -> bytes | None:
    start = offset + _FRAME.size
    if start > len(data):
        return None
    expected, size = _FRAME.unpack_from(data, offset)
    payload = data[start : start + size] if size <= SMALL_BYTES else b""
    return payload if payload and checksum(payload, seed) == expected else None
