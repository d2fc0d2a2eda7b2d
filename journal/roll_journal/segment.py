"""One segment: an LMDB file that maps each commit's first sequence number to the commit.

A sealed segment ends in a seal, outside LMDB's pages, which states where its records end.

LMDB's own locks are off. The directory lock admits one writer, other processes read only sealed
segments, and in the writer's process no read transaction lasts longer than one append.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import lmdb
from lmdb.verify import VerifyError, verify

from roll_journal import commit as codec
from roll_journal.commit import Commit, Kind, Record
from roll_journal.cycle import parse_name
from roll_journal.errors import Damaged

SEAL_BYTES = 4096
MAP_BYTES = 8 << 30  # address space only; far above a segment's size, so it is never resized
_COMMITS_PER_TRANSACTION = 256
_COPY_BYTES = 128 << 10
_NOTHING_READ: tuple[Commit, list[int], bytes] = Commit(0, 0, 0, Kind.LOST), [], b""

_META = struct.Struct("=40xIH46xH26xQ8xQQ")


class _Meta(NamedTuple):
    """What is checked of each of LMDB's two meta pages."""

    page_size: int
    free_list_flags: int
    flags: int
    entries: int
    last_page: int
    transaction: int


def key(seq: int) -> bytes:
    return seq.to_bytes(8, "big")


def open_environment(path: Path, *, readonly: bool, sync: bool = True) -> lmdb.Environment:
    return lmdb.open(
        str(path),
        subdir=False,
        lock=False,
        readonly=readonly,
        map_size=MAP_BYTES,
        sync=sync,
        metasync=sync,
        writemap=False,  # with it, a full disk is a SIGBUS
        lib_version=0,  # the file format differs between LMDB 0.9 and 1.0
    )


class Segment:
    """Reads one segment, which it opens on first use and again after `close`."""

    def __init__(self, path: Path) -> None:
        parsed = parse_name(path)
        if parsed is None:
            raise ValueError(f"{path} is not named like a segment")
        self.path = path
        self.period, self.first = parsed
        self._trusted: tuple[int, ...] = ()  # the version of the file whose structure is sound
        self._environment: lmdb.Environment | None = None
        self._last_read = _NOTHING_READ

    def seal(self) -> Commit | None:
        """The seal, whose `end` and `time` are those of the last commit, if there is one."""
        try:
            with self.path.open("rb") as file:
                file.seek(-SEAL_BYTES, os.SEEK_END)
                found = codec.decode(file.read())
        except (OSError, Damaged):
            return None
        return found if found.kind == Kind.SEAL and found.first == self.first else None

    def last(self) -> Commit:
        """The seal, or else the last commit."""
        if seal := self.seal():
            return seal
        with self._begin() as transaction:
            cursor = transaction.cursor()
            cursor.last()
            return self._decode(cursor.value(), int.from_bytes(cursor.key(), "big"))

    def commits(self, start: int = 0) -> Iterator[Commit]:
        """Every commit from the one that holds `start`. Raises unless they are contiguous."""
        seal = self.seal()
        seq = max(start, self.first)
        while (not seal or seq < seal.end) and (found := self._some_commits(seq)):
            yield from found
            seq = found[-1].end
        if seal and seq < seal.end:
            raise self._damage(f"records {seq}-{seal.end - 1} are missing")

    def _some_commits(self, seq: int) -> list[Commit]:
        found: list[Commit] = []
        with self._begin() as transaction:
            cursor = transaction.cursor()
            if not _seek(cursor, seq):
                raise self._damage(f"record {seq} is missing")
            for stored_key, value in cursor.iternext():
                try:
                    commit = self._decode(value, seq)
                    misplaced = commit.first > seq or (found and commit.first < seq)
                    if misplaced or int.from_bytes(stored_key) != commit.first:
                        raise self._damage(f"record {seq} is missing")
                except Damaged:
                    if found:
                        break  # the sound commits go first; the next call raises
                    raise
                if commit.end > seq:
                    found.append(commit)
                    seq = commit.end
                    if len(found) == _COMMITS_PER_TRANSACTION:
                        break
        return found

    def read(self, seq: int, body: bool = True) -> Record:
        commit, starts, copy = self._last_read
        if copy and body and commit.first <= seq < commit.end:
            return codec.record(copy, commit, starts, seq - commit.first)
        with self._begin() as transaction:
            if commit.first <= seq < commit.end:
                value = transaction.get(key(commit.first))
            else:
                cursor = transaction.cursor()
                value = cursor.value() if _seek(cursor, seq) else None
                if value is not None:
                    commit = self._decode(value, seq)
                    starts = codec.offsets(value, commit)
                    # A copy spares the records that follow a transaction each.
                    small = len(commit.heads) > 1 and len(value) <= _COPY_BYTES
                    self._last_read = commit, starts, bytes(value) if small else b""
            if value is None or not 0 <= seq - commit.first < len(commit.heads):
                raise Damaged(f"record {seq} is not in {self.path}: it was removed or lost")
            if not body:
                return Record(seq, commit.time, commit.heads[seq - commit.first], b"")
            return codec.record(value, commit, starts, seq - commit.first)

    def close(self) -> None:
        self._last_read = _NOTHING_READ
        if self._environment is not None:
            self._environment.close()
            self._environment = None

    def trust(self) -> None:
        """Spare the file the check of its structure for as long as it does not change."""
        self._trusted = self._version()

    def _version(self) -> tuple[int, ...]:
        stat = self.path.stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns

    def _check_structure(self) -> None:
        """LMDB has no page checksums and follows a bad pointer to a crash, so look first."""
        try:
            if (version := self._version()) == self._trusted:
                return
            problems = verify(str(self.path))  # type: ignore[no-untyped-call]
            with self.path.open("rb") as file:
                even = _Meta(*_META.unpack(file.read(_META.size)))
                file.seek(even.page_size)
                odd = _Meta(*_META.unpack(file.read(_META.size)))
                size = file.seek(0, os.SEEK_END)
        except FileNotFoundError:
            raise self._damage("the file was removed") from None
        except (VerifyError, struct.error) as error:
            raise self._damage(str(error)) from None
        if problems:
            raise self._damage(problems[0])
        # Each transaction adds one entry. A wrong id would make LMDB fall back, in silence, to the
        # commit before the last.
        if (
            abs(even.transaction - odd.transaction) != 1
            or even.free_list_flags != odd.free_list_flags  # a wrong one aborts the next commit
            or any(meta.flags or meta.entries != meta.transaction for meta in (even, odd))
        ):
            raise self._damage("its meta pages disagree with its contents")
        # `verify` reads only the first page of a long value.
        if size < (max(even.last_page, odd.last_page) + 1) * even.page_size:
            raise self._damage("the file is cut short")
        self._trusted = version

    def _begin(self) -> lmdb.Transaction:
        try:
            if self._environment is None:
                self._check_structure()
                self._environment = open_environment(self.path, readonly=True)
            return self._environment.begin(buffers=True)
        except lmdb.Error as error:
            raise self._damage(str(error)) from None

    def _decode(self, value: bytes | memoryview, seq: int) -> Commit:
        try:
            return codec.decode(value)
        except Damaged as error:
            raise self._damage(f"at record {seq}, {error}") from None

    def _damage(self, what: str) -> Damaged:
        return Damaged(f"segment {self.path} is damaged: {what}")


def _seek(cursor: lmdb.Cursor, seq: int) -> bool:
    """Move to the last commit that starts at or before `seq`."""
    return cursor.prev() if cursor.set_range(key(seq + 1)) else cursor.last()
