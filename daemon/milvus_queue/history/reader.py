"""Reading the journal's records from outside the daemon, whether that is running or not."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Protocol

from milvus_queue.core.errors import DaemonUnavailable
from milvus_queue.core.records import AnyRecord, Record, parse, typed
from milvus_queue.store.bodies import weight
from roll_journal import Commit, Damaged, Gap, Kind, Locked, Segment, Shelf, files
from roll_journal.journal import identity_of

POLL_S = 15.0
_RETRY_S = 0.2
_IDLE_ROUNDS = 25  # a daemon that is starting or stopping has the lock, and does not answer
_LOCKED_READ_BYTES = 4 << 20

Selector = Callable[[Segment, Commit], Iterable[AnyRecord]]
"""Picks the records of a commit that are worth reading from disk.

It only saves work: the records that the daemon hands over from the live segment all come whole.
"""


class DaemonCalls(Protocol):
    """The calls of the daemon's socket."""

    def position(self) -> dict[str, Any] | None: ...

    def ask(self, name: str, *, wait_s: float | None = None, **arguments: Any) -> Any: ...


def bodies_where(wanted: Callable[[AnyRecord], bool]) -> Selector:
    """Every record, with an empty body unless it is `wanted`, which sees it without one."""

    def select(segment: Segment, commit: Commit) -> Iterator[AnyRecord]:
        for place, head in enumerate(parse(commit.heads)):
            record = Record(commit.first + place, commit.time_of(place), head, b"")
            yield with_body(segment, record) if wanted(record) else record

    return select


def with_body(segment: Segment, record: AnyRecord) -> AnyRecord:
    return Record(record.seq, record.time, record.head, segment.read(record.seq).body)


def continues(directory: Path, archive: Path) -> bool:
    """Whether the journal in `directory` is the one that the archive was pruned from."""
    with closing(Shelf(archive)) as shelf:
        return bool(shelf.read(shelf.segments[-1].first, body=False).head == identity_of(directory))


class History:
    """Sealed segments are read from disk. The live one is read by whoever may: see `_tail`.

    One reading of `records` must end before the next begins.
    """

    def __init__(
        self, daemon: DaemonCalls, directory: Path | None, archive: Path | None = None
    ) -> None:
        self._daemon, self.directory = daemon, directory
        self.shelf = Shelf(*filter(None, [archive, directory and directory / "segments"]))
        own = (one.first for one in self.shelf.segments if one.path.parent != archive)
        self.archived_until = min(own, default=math.inf) if archive else 0
        self.first = self.shelf.segments[0].first if self.shelf.segments else 1
        self.pruned = Gap(1, self.first - 1) if self.first > 1 else None  # at the start
        self.end = self.first  # how far it has been read
        self._selector: Selector | None = None
        self._read_to_end: tuple[int, ...] | None = None  # the live segment's files, as they were

    def close(self) -> None:
        self.shelf.close()

    def skip_to(self, since: float) -> None:
        """Leave out leading segments that were sealed before `since`."""
        for segment in self.shelf.segments[:-1]:
            seal = segment.seal()
            if not seal or seal.time >= since:
                break
            self.first, self.pruned = seal.end, None

    def records(
        self,
        start: int | None = None,
        stop: float = math.inf,
        selector: Selector | None = None,
        *,
        follow: bool = False,
    ) -> Iterator[AnyRecord | Gap | None]:
        """From `start` up to `stop`, or to the end as it is now. None marks a wait in `follow`."""
        self.end, self._selector, self._read_to_end = start or self.first, selector, None
        if not follow and self.directory and (position := self._daemon.position()):
            stop = min(stop, position["end"])
        idle = 0
        while self.end < stop:
            for record in self._sealed(stop):
                if record[0] < stop:
                    yield record
            if self.end >= stop:
                break
            before = self.end
            try:
                tail, ended = self._tail(follow)
            except Locked:
                if idle >= _IDLE_ROUNDS and not follow:
                    raise
                tail, ended = [], False
            yield from (record for record in tail if record[0] < stop)
            if follow:
                yield None
            elif ended:
                break
            idle = idle + 1 if self.end == before else 0
            if idle > _IDLE_ROUNDS and not follow:
                raise Damaged(f"record {self.end} is in no segment that can be read")
            if idle > 1:
                time.sleep(_RETRY_S)
        self.end = int(min(self.end, stop))

    def _sealed(self, stop: float) -> Iterator[AnyRecord | Gap]:
        shelf = self.shelf
        shelf.rescan()
        newest = shelf.segments[-1] if shelf.segments and self.directory else None
        live = newest.first if newest and not newest.seal() else None
        for record in self._from_disk(live):
            yield record
            if self.end >= stop:
                return

    def _from_disk(
        self, stop: int | None = None, most: float = math.inf
    ) -> Iterator[AnyRecord | Gap]:
        """Whole commits, until they pass `most` bytes."""
        if stop is not None and stop <= self.end:
            return
        for commit in self.shelf.commits(self.end, stop):
            segment = self.shelf.find(commit.first)
            found: Iterable[AnyRecord | Gap] = (
                one if isinstance(one, Gap) else typed(one)
                for one in self.shelf.records_of(commit, self.end)
            )
            if self._selector and segment and commit.kind == Kind.RECORDS:
                found = self._selector(segment, commit)
            for record in found:
                most -= weight(None if isinstance(record, Gap) else record.body)
                yield record
            self.end = commit.end
            if most < 0:
                return
        if stop and self.end < stop:
            yield Gap(self.end, stop - 1)
            self.end = stop

    def _tail(self, follow: bool) -> tuple[list[AnyRecord | Gap], bool]:
        """The next records of the live segment, and whether the history has no more."""
        if not self.directory:
            return [], True
        try:
            reply = self._daemon.ask("tail", start=self.end, wait_s=POLL_S * follow)
        except DaemonUnavailable:
            return self._tail_from_disk(self.directory)
        if reply is None:
            return [], False  # it has been sealed meanwhile
        ended, self.end = reply["end"] == self.end, reply["end"]
        return [*map(typed, reply["records"])], ended

    def _tail_from_disk(self, directory: Path) -> tuple[list[AnyRecord | Gap], bool]:
        """The lock keeps the daemon from starting, so it is never held while the caller runs."""
        newest = self.shelf.segments[-1] if self.shelf.segments else None
        if newest is None or ((seal := newest.seal()) and seal.end <= self.end):
            return [], True
        its_files = sorted(newest.path.parent.glob(f"{newest.path.stem}.*"))
        version = (newest.first, *(path.stat().st_mtime_ns for path in its_files))
        if self._read_to_end == version:
            return [], True
        with files.lock(directory, sign=False), closing(self.shelf):
            before = self.end
            self.shelf.rescan()
            found = list(self._from_disk(most=_LOCKED_READ_BYTES))
        if self.end == before:
            self._read_to_end = version
        return found, self.end == before
