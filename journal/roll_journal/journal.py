"""A journal on disk: its directory, its live segment, and when that rolls.

DIRECTORY/segments/   the segments; each begins with a checkpoint, and the live one has a tail
DIRECTORY/checkpoint  a copy of the latest checkpoint, which also proves which segment is newest
DIRECTORY/reserve     disk space that is given up when the disk fills
DIRECTORY/pid         the last process that wrote
"""

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import lmdb

from roll_journal import commit as codec
from roll_journal import files
from roll_journal.commit import Commit, Encoded, Entry, Gap, Kind, Record
from roll_journal.cycle import RollCycle, segment_name
from roll_journal.errors import CommitFailed, Damaged, JournalError, NoSpace
from roll_journal.reserve import Reserve
from roll_journal.segment import Segment
from roll_journal.shelf import Shelf
from roll_journal.tail import tail_of
from roll_journal.writer import LiveSegment, clear_stray_tails

SEGMENT_BYTES = 1 << 30
SEGMENT_RECORDS = 100_000  # bounds a replay when records are small
RESERVE_BYTES = 32 << 20


def beyond(segment_first: int) -> int:
    """A sequence number past any that a segment of unknown length can have given out."""
    return segment_first + 10 * SEGMENT_RECORDS


def _checkpoint_copy(directory: Path) -> tuple[Commit, bytes] | None:
    with suppress(FileNotFoundError, Damaged):
        value = (directory / "checkpoint").read_bytes()
        commit = codec.decode(value)
        body = codec.record(value, commit, codec.offsets(value, commit), 0).body
        if body is not None:
            return commit, body
    return None


def identity_of(directory: Path) -> str | None:
    """What tells this journal's segments from another's: the head of each of its checkpoints."""
    copy = _checkpoint_copy(directory)
    return copy and copy[0].heads[0]


class Journal:
    """An append-only log of opaque records, for one process at a time.

    Call `replay` and read it to its end, then `append`, with a `roll` first whenever one is `due`.

    One `append` or `roll` at a time may run on another thread, while the thread that started it
    calls `read`, `records` or `missing`. Nothing else may overlap.
    """

    durable = True

    def __init__(
        self,
        directory: Path,
        cycle: RollCycle = RollCycle.HALF_HOURLY,
        clock: Callable[[], float] = time.time,
        *,
        readonly: bool = False,
        lock: bool = True,
    ) -> None:
        """With `readonly`, opening creates and changes nothing. A tool may still `resume` it.

        Only a reader can do without the `lock`. It may see `Damaged` if a writer starts.
        """
        if not readonly:
            files.make_directory(directory / "segments")
        self._lock = ExitStack()
        self._descriptor = -1
        if lock or not readonly:
            self._descriptor = self._lock.enter_context(files.lock(directory, sign=not readonly))
        self.directory, self.cycle, self.clock = directory, cycle, clock
        self.shelf = Shelf(directory / "segments")
        self.identity = uuid.uuid4().hex
        self.end = 1  # the sequence number that the next record gets
        self._live: LiveSegment | None = None
        self._period = 0  # the live segment's, counted from the epoch
        self._last_time = 0.0
        self._reserve = Reserve(directory / "reserve", RESERVE_BYTES)
        self._unsure = False  # a failed append may have reached the disk

    # Reading

    def replay(self, *, full: bool = False) -> tuple[bytes | None, Iterator[Commit]]:
        """The latest sound checkpoint, or with `full` the earliest, and the commits after it."""
        copy = _checkpoint_copy(self.directory)
        for commit, body in self._checkpoints(copy, full):
            self.identity = commit.heads[0]
            return body, self._commits_from(commit.end, copy[0] if copy else None)
        return None, self._commits_from(1, None)

    def _checkpoints(
        self, copy: tuple[Commit, bytes] | None, full: bool
    ) -> Iterator[tuple[Commit, bytes]]:
        for segment in self._unbroken_tail() if full else reversed(self.shelf.segments):
            if copy and not full and copy[0].end > segment.first:
                break
            commit = next(self.shelf.use(segment).commits())
            if commit.kind == Kind.CHECKPOINT:
                body = segment.read(segment.first).body
                if body is not None:
                    yield commit, body
        if copy:
            yield copy

    def _unbroken_tail(self) -> list[Segment]:
        """The newest segments, as far back as none is missing or has lost records."""
        tail: list[Segment] = []
        for segment in reversed(self.shelf.segments):
            commits = self.shelf.use(segment).commits()
            if any(commit.kind == Kind.LOST for commit in commits):
                break
            if tail and segment.last().end != tail[-1].first:
                break
            tail.append(segment)
        return tail[::-1]

    def _commits_from(self, start: int, copy: Commit | None) -> Iterator[Commit]:
        self.end = start
        for commit in self.shelf.commits(start):
            self.end, self._last_time = commit.end, commit.time
            yield commit
        newest = self.shelf.segments[-1].first if self.shelf.segments else 0
        if copy and copy.kind == Kind.CHECKPOINT and newest < copy.first:
            lost = Commit(copy.first, beyond(copy.first), 0, Kind.LOST)  # the live segment is gone
            self.end = lost.end
            yield lost

    def read(self, seq: int, body: bool = True) -> Record:
        """Raises `Damaged` if it is gone. Without `body`, that may come back empty."""
        return self.shelf.read(seq, body)

    def preparation(self, seq: int) -> Callable[[], None] | None:
        """The slow part of the first `read` from the segment that holds `seq`, if that is to come.

        Any thread may call what this returns.
        """
        segment = self.shelf.find(seq)
        if segment is None or segment is self._live or segment.checked:
            return None

        def prepare() -> None:
            with suppress(Damaged):  # the read reports it
                segment.check_structure()

        return prepare

    def records(self, start: int) -> Iterator[Record | Gap]:
        return self.shelf.records(start)

    def missing(self, seqs: Sequence[int]) -> list[Gap]:
        return self.shelf.missing(seqs, self.end)

    def forget(self, seqs: Iterable[int]) -> None:
        """These records are no longer needed. On disk they stay until an operator prunes."""

    # Writing

    def resume(self) -> None:
        """Go on in the newest segment, if a crash left it unsealed."""
        newest = self.shelf.segments[-1] if self.shelf.segments else None
        if newest and not newest.seal() and self.shelf.use(newest).last().end == self.end:
            newest.close()
            self._live = LiveSegment(newest.path)
            self.shelf.put(self._live)
            if has_tail := self._live.has_tail():
                # After a kill, the last commit that the replay saw may not have been synced.
                files.sync(tail_of(newest.path))
            now = self.clock()
            # Unless the copy names this segment, its removal would go unnoticed; a roll mends that.
            copy = _checkpoint_copy(self.directory)
            named = copy and copy[0].first == newest.first
            current = named and has_tail and newest.period == self.cycle.period(now)
            self._period = int(now // self.cycle.seconds) if current else -1
        for draft in self.shelf.directories[0].glob(".*.draft"):
            draft.unlink()
        clear_stray_tails(self.shelf.directories[0])
        self._reserve.refill()

    def due(self) -> bool:
        live = self._live
        return (
            live is None
            or self.clock() // self.cycle.seconds != self._period
            or live.used_bytes >= SEGMENT_BYTES
            or self.end - live.first >= SEGMENT_RECORDS
        )

    def roll(self, checkpoint: bytes) -> None:
        """Start a new segment. `checkpoint` is the state after every record so far."""
        now = self.clock()
        path = self.shelf.directories[0] / segment_name(self.cycle.period(now), self.end)
        entry = (self.identity, checkpoint)
        value = codec.encode(self.end, self.end + 1, now, Kind.CHECKPOINT, [entry])

        def start() -> None:
            try:
                self._start_segment(path, value)
            except (OSError, lmdb.Error) as error:
                raise files.failure(f"cannot start segment {path}", error) from None

        self._reserve.spend_on(start)
        self._period, self._last_time = int(now // self.cycle.seconds), now
        self._reserve.refill()

    def _start_segment(self, path: Path, value: bytes) -> None:
        # All that needs space comes before the seal, so a full disk leaves the old segment usable.
        files.make_directory(path.parent)
        segment = LiveSegment(path, draft=True)
        published = False
        try:
            segment.start_tail()
            segment.append(self.end, value)
            with files.replacing(self.directory / "checkpoint") as copy:
                copy.write(value)
                copy.flush()
                self._seal()
                segment.publish()
                published = True
        except OSError:
            if not published:  # after that the copy may name it, so the roll stands
                raise
        finally:
            if not published:
                segment.abandon()
                path.unlink(missing_ok=True)  # nothing but its checkpoint is in it
                tail_of(path).unlink(missing_ok=True)
        self._live = segment
        self.shelf.put(segment)
        self.end += 1

    @property
    def live(self) -> LiveSegment | None:
        return self._live

    @property
    def writable(self) -> bool:
        """Whether `append` can go on without the roll that is due."""
        return self._live is not None and self.end < beyond(self._live.first) - SEGMENT_RECORDS

    def append(self, entries: Sequence[Entry], *, mark: bool = True) -> Commit:
        """Write and sync `entries`, all or none.

        A busy writer saves a write by leaving `mark` off, and calls `mark` when it falls idle.
        """
        live, first, now = self._live, self.end, self.clock()
        if live is None:
            raise NoSpace(f"{self.directory} has no live segment; roll first")
        if not entries:
            raise ValueError("a commit needs at least one record")
        end = first + len(entries)
        commit = Encoded(first, end, codec.encode(first, end, now, Kind.RECORDS, entries))
        try:
            self._reserve.spend_on(lambda: live.append_records(commit))
            if path := live.displaced:
                raise CommitFailed(f"{path} was removed while its segment was live")
        except CommitFailed:
            self._unsure = True
            raise
        self.end, self._last_time = end, now
        if mark:
            self.mark()
        return Commit(first, end, now, Kind.RECORDS, [head for head, _ in entries])

    def mark(self) -> None:
        """Note that the last commit is whole, so that damage to it is not taken for a torn write.

        Each earlier commit is vouched for by the one that follows it.
        """
        if self._live and not self._unsure:
            self._live.mark(self.end)

    def reread(self) -> list[Commit]:
        """After `CommitFailed`: reopen, and return the commit if it reached the disk after all."""
        if self._live is None:
            return []
        try:
            self._live.recover()
            found = list(self._commits_from(self.end, None))
        except (OSError, lmdb.Error) as error:
            raise CommitFailed(f"cannot reopen {self._live.path}: {error}") from None
        self._unsure = False
        return found

    def rescan(self) -> bool:
        """Notice removed segments. Returns whether the live one was, and has been put back."""
        live = self._live
        removed = bool(live and live.displaced)
        if live and removed:
            live.recover()
        self.shelf.rescan()
        if live:
            self.shelf.put(live)
        return removed

    def _seal(self) -> None:
        if (live := self._live) is None:
            return
        if self._unsure:
            raise CommitFailed(f"cannot seal {live.path} before a failed commit is reread")
        if live.displaced:
            live.recover()
        live.empty_tail()  # if this fails, the segment is still live
        self._live = None
        try:
            live.write_seal(self.end, self._last_time)
            live.trust()
        finally:
            live.abandon()

    def close(self, checkpoint: bytes | None = None) -> None:
        """With a checkpoint, seal the live segment, so that the next start replays nothing."""
        try:
            if checkpoint is not None and self._live:
                self._seal()
                entry = (self.identity, checkpoint)
                with files.replacing(self.directory / "checkpoint") as copy:
                    copy.write(codec.encode(self.end, self.end, self.clock(), Kind.SEAL, [entry]))
        except (OSError, lmdb.Error, JournalError):
            pass  # every record is already synced; the next start replays them instead
        finally:
            if self._live:
                self._live.abandon()
            self.shelf.close()
            self._lock.close()

    def free_bytes(self) -> int:
        """What new records may take. Space that belongs in the reserve does not count."""
        space = os.fstatvfs(self._descriptor)
        return max(space.f_bavail * space.f_frsize - self._reserve.owed_bytes, 0)
