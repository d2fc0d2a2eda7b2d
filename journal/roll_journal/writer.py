"""The segment that is being written."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import lmdb

from roll_journal import commit as codec
from roll_journal import files
from roll_journal.commit import Commit, Encoded, Kind
from roll_journal.cycle import parse_name
from roll_journal.errors import CommitFailed, NoSpace
from roll_journal.segment import SEAL_BYTES, Segment, key, open_environment
from roll_journal.tail import Tail, scan, tail_of

_TREE_BYTES = 128 << 10  # more than the tree pages that one transaction can add
_AHEAD_BYTES = (1 << 20, 32 << 20)  # least and most to allocate ahead of use


class LiveSegment(Segment):
    """Appends to one segment, and reads from it. After `abandon` it reads like any other.

    A small commit goes to the tail. One that the tail does not take goes to LMDB, and brings the
    tail's commits along in the same transaction. The first commit after a restart or a failure
    always goes to LMDB, which outdates whatever an unfinished write left in the tail.
    """

    def __init__(self, path: Path, *, draft: bool = False, sync: bool = True) -> None:
        super().__init__(path)
        self._sync, self._directory = sync, os.fsencode(path.parent)
        self._names_checked: tuple[int, int] | None = None
        self._draft = files.draft_of(path) if draft else None
        self._file = files.open_private(self._draft or path)
        self._tail: Tail | None = None
        self._stored_bytes = self._tail_bytes = 0
        try:
            if draft:
                # LMDB wants an empty file, and may report a full disk as any other I/O error.
                self._allocate(_TREE_BYTES)
                self._file.truncate(0)
            self._open_for_writing()
            if not draft and self.has_tail():
                self._load_tail()
                self._tail_bytes = sum(len(commit.value) for commit in self._in_tail)
                self._tail = Tail(tail_of(path), self.first)
        except BaseException:
            self.abandon()
            raise

    def _open_for_writing(self) -> None:
        self._opened = os.fstat(self._file.fileno())
        self._allocated = self._opened.st_size
        self._writable = self._environment = open_environment(
            self._draft or self.path, readonly=False, sync=self._sync
        )
        self._page_size = self._writable.stat()["psize"]
        self._measure()

    def start_tail(self) -> None:
        """A segment needs this before it is published, unless it is sealed first."""
        tail = Tail.create(tail_of(self.path), self.first)
        if self._tail:
            self._tail.close()
        self._tail = tail

    @property
    def used_bytes(self) -> int:
        return self._stored_bytes + self._tail_bytes

    def _measure(self) -> None:
        self._stored_bytes = (self._writable.info()["last_pgno"] + 1) * self._page_size

    def _scan(self, seq: int) -> Iterator[Commit]:
        """A file that may change is read through LMDB alone."""
        return super()._scan(seq) if self._file.closed else iter(())

    def make_room(self, size: int) -> None:
        """Claim LMDB's space first, for the tail's commits too. A full disk is then a refusal."""
        needed = self.used_bytes + len(self._in_tail) * self._page_size + size + _TREE_BYTES
        if needed > self._allocated:
            least, most = _AHEAD_BYTES
            try:
                self._allocate(needed + min(max(self.used_bytes, least), most))
            except NoSpace:
                # A failed allocation keeps what it did get, which may be all that was left.
                self._allocated = max(self._allocated, self._stored_bytes)
                os.ftruncate(self._file.fileno(), self._allocated)
                self._allocate(needed)

    def _allocate(self, size: int) -> None:
        try:
            os.posix_fallocate(self._file.fileno(), self._stored_bytes, size - self._stored_bytes)
        except OSError as error:
            raise files.failure(f"cannot grow {self.path}", error) from None
        self._allocated = size

    def append(self, first: int, value: bytes) -> None:
        """Write a commit of any kind to LMDB, after those that are in the tail."""
        self.make_room(len(value))
        self._store(self._in_tail, (first, value))

    def append_records(self, commit: Encoded) -> None:
        if not (self._tail and self._tail.takes(commit)):
            self.append(commit.first, commit.value)
            return
        self.make_room(len(commit.value))
        try:
            self._tail.append(commit)
        except OSError as error:
            raise CommitFailed(f"cannot commit to {self._tail.path}: {error}") from None
        finally:
            # A write that failed may be on the disk all the same, so `recover` completes it.
            self._in_tail.append(commit)
            self._tail_bytes += len(commit.value)

    def mark(self, end: int) -> None:
        if self._tail and self._in_tail:
            self._tail.mark(end)

    def empty_tail(self) -> None:
        """Move the tail's commits to LMDB."""
        if self._in_tail:
            self.make_room(0)
            self._store(self._in_tail)

    def _store(self, from_tail: Sequence[Encoded], *more: tuple[int, bytes]) -> None:
        merged = [(commit.first, commit.value) for commit in codec.merge(from_tail)]
        if self._tail:
            self._tail.pause()
        try:
            with self._writable.begin(write=True) as transaction:
                for first, value in (*merged, *more):
                    if not transaction.put(key(first), value, append=True):
                        raise CommitFailed(f"{self.path} already holds record {first}")
        except (lmdb.Error, OSError) as error:
            raise CommitFailed(f"cannot commit to {self.path}: {error}") from None
        self._in_tail, self._tail_bytes = [], 0
        self._measure()
        if self._tail:
            self._tail.rewind()

    def publish(self) -> None:
        if self._draft:
            files.publish(self._draft, self.path)
            self._draft = None

    @property
    def displaced(self) -> Path | None:
        """Its file or its tail, if that was removed, moved or replaced."""
        tail, names = self._tail, self._names_version()
        if names is None or names != self._names_checked:
            if not files.still_named(self.path, self._opened):
                return self.path
            if tail and tail.displaced:
                return tail.path
            if names and _is_past(names[1]):
                self._names_checked = names
        return tail.path if tail and tail.is_cut_short else None

    def _names_version(self) -> tuple[int, int] | None:
        """Differs after any change to the names in the segment's directory.

        Asking for the tail's own status after each commit would make the kernel give its next
        write a new timestamp, which slows the sync by half.
        """
        try:
            found = os.stat(self._directory)  # noqa: PTH116 - a Path costs more than the call
        except OSError:
            return None
        return found.st_ino, found.st_ctime_ns

    def recover(self) -> None:
        """After a failed commit, or when displaced: get every commit into LMDB, under its name."""
        with self._reading:
            if not files.still_named(self.path, self._opened):
                self._put_back()
            self._reopen()
        files.sync(self.path)
        self.empty_tail()
        if self._tail and self._tail.displaced:
            self.start_tail()

    def _put_back(self) -> None:
        """LMDB would go on committing to a file that has lost its name."""
        files.make_directory(self.path.parent)
        with files.replacing(self.path) as copy:
            self._file.seek(0)
            shutil.copyfileobj(self._file, copy)
        self._file.close()
        self._file = files.open_private(self.path)

    def _reopen(self) -> None:
        """After a failed transaction, only a fresh environment shows what reached the file."""
        self._close_environment()
        self._open_for_writing()
        end = self._last_stored().end
        self._in_tail = [commit for commit in self._in_tail if commit.first >= end]
        self._tail_bytes = sum(len(commit.value) for commit in self._in_tail)

    def write_seal(self, end: int, sealed_at: float) -> None:
        """The seal says that LMDB has every commit, so the tail goes."""
        self.empty_tail()
        seal = codec.encode(self.first, end, sealed_at, Kind.SEAL).ljust(SEAL_BYTES, b"\0")
        os.pwrite(self._file.fileno(), seal, self._stored_bytes)
        self._allocated = self._stored_bytes + SEAL_BYTES
        os.ftruncate(self._file.fileno(), self._allocated)
        os.fsync(self._file.fileno())
        if self._tail:
            self._tail.path.unlink(missing_ok=True)
            files.sync(self.path.parent)

    def close(self) -> None:
        """Readers share this object, so it stays open until `abandon`."""
        if self._file.closed:
            super().close()

    def abandon(self) -> None:
        self._file.close()
        self.close()
        if self._tail:
            self._tail.close()
        if self._draft:
            self._draft.unlink(missing_ok=True)


def _is_past(timestamp_ns: int) -> bool:
    """Whether a change made now would get a later timestamp.

    The kernel's clock ticks every 10 ms at worst, and some file systems keep only even seconds.
    """
    tick_ns = 20_000_000 if timestamp_ns % 1_000_000_000 else 2_000_000_000
    return time.time_ns() > timestamp_ns + tick_ns


def clear_stray_tails(directory: Path) -> None:
    """A crash can leave a tail beside a sealed segment, or beside none."""
    for path in directory.glob("*.tail"):
        if not parse_name(owner := path.with_suffix(".lmdb")):
            continue
        segment = Segment(owner)
        if segment.seal():
            files.sync(owner)
            path.unlink()
        elif not owner.exists():
            if scan(path, segment.first).commits:
                path.rename(files.broken_name(path))  # all that is left of a removed segment
            else:
                path.unlink()
