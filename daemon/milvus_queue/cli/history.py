"""Reading the journal's history from outside the daemon, and the options that select from it."""

import functools
import math
import os
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, TypeGuard

import click

from milvus_queue.cli.failures import Failure
from milvus_queue.cli.options import TIME, Command, Place
from milvus_queue.core.errors import DaemonUnavailable, InvalidWrite
from milvus_queue.core.ops import Write
from milvus_queue.store.decoding import decode, weight
from roll_journal import Damaged, Gap, Locked, Record, Shelf, files
from roll_journal.journal import identity_of

POLL_S = 15.0
_RETRY_S = 0.2
_IDLE_ROUNDS = 25  # a daemon that is starting or stopping has the lock, and does not answer
_LOCKED_READ_BYTES = 4 << 20


with_archive = click.option(
    "--from",
    "archive",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="An archive that `prune` made.",
)


def with_span(command: Command) -> Command:
    @functools.wraps(command)
    def checked(*, since: float, until: float, **options: Any) -> Any:
        if since >= until:
            raise click.UsageError("--since must be earlier than --until.")
        return command(since=since, until=until, **options)

    decorated: Command = checked
    for option in (
        with_archive,
        click.option("--until", type=TIME, default=math.inf, help="Only writes before this time."),
        click.option("--since", type=TIME, default=0.0, help="Only writes from this time on."),
    ):
        decorated = option(decorated)
    return decorated


class History:
    """Sealed segments are read from disk. The live one is read by whoever may: see `_tail`."""

    def __init__(self, place: Place, archive: Path | None = None, *, alone: bool = False) -> None:
        """The journal continues an archive of itself, unless that is to be read `alone`."""
        self._place = place
        archived = (
            [archive / "segments" if (archive / "segments").is_dir() else archive]
            if archive
            else []
        )
        if archived and not Shelf(*archived).segments:
            raise Failure(f"there are no segments in {archive}", os.EX_NOINPUT)
        self._directory = None if alone and archive else place.journal_directory()
        if archived and self._directory and not _same_journal(archived[0], self._directory):
            self._directory = None
        self._shelf = Shelf(*archived, *([self._directory / "segments"] if self._directory else []))
        click.get_current_context().call_on_close(self._shelf.close)
        self.first = self._shelf.segments[0].first if self._shelf.segments else 1
        self._starts_late = self.first > 1
        self.end = self.first  # how far it has been read
        self._read_to_end: tuple[Path, int] | None = None  # the live segment, and its mtime then

    def skip_to(self, since: float) -> None:
        """Leave out leading segments that were sealed before `since`."""
        for segment in self._shelf.segments[:-1]:
            seal = segment.seal()
            if not seal or seal.time >= since:
                break
            self.first, self._starts_late = seal.end, False

    def mention_pruning(self) -> None:
        if self._starts_late:
            note = f"Records before {self.first} are pruned; if they were archived, use --from."
            click.echo(note, err=True)

    def records(
        self, start: int | None = None, stop: float = math.inf, *, follow: bool = False
    ) -> Iterator[Record | Gap | None]:
        """From `start` up to `stop`, or to the end as it is now. None marks a wait in `follow`."""
        self.end, self._read_to_end = start or self.first, None
        if not follow and self._directory and (position := self._place.position()):
            stop = min(stop, position["end"])
        idle = 0
        while self.end < stop:
            for record in self._sealed():
                if record[0] >= stop:
                    return
                yield record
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
                return
            idle = idle + 1 if self.end == before else 0
            if idle > _IDLE_ROUNDS and not follow:
                raise Damaged(f"record {self.end} is in no segment that can be read")
            if idle > 1:
                time.sleep(_RETRY_S)

    def _sealed(self) -> Iterator[Record | Gap]:
        shelf = self._shelf
        shelf.rescan()
        newest = shelf.segments[-1] if shelf.segments and self._directory else None
        return self._from_disk(newest.first if newest and not newest.seal() else None)

    def _from_disk(self, stop: int | None = None, most: float = math.inf) -> Iterator[Record | Gap]:
        """Whole commits, until they pass `most` bytes."""
        if stop is not None and stop <= self.end:
            return
        for commit in self._shelf.commits(self.end, stop):
            for record in self._shelf.records_of(commit, self.end):
                most -= weight(record)
                yield record
            self.end = commit.end
            if most < 0:
                return
        if stop and self.end < stop:
            yield Gap(self.end, stop - 1)
            self.end = stop

    def _tail(self, follow: bool) -> tuple[list[Record | Gap], bool]:
        """The next records of the live segment, and whether the history has no more."""
        if not self._directory:
            return [], True
        try:
            reply = self._place.ask("tail", start=self.end, wait_s=POLL_S * follow)
        except DaemonUnavailable:
            return self._tail_from_disk(self._directory)
        if reply is None:
            return [], False  # it has been sealed meanwhile
        ended, self.end = reply["end"] == self.end, reply["end"]
        return [Record(*record) for record in reply["records"]], ended

    def _tail_from_disk(self, directory: Path) -> tuple[list[Record | Gap], bool]:
        """The lock keeps the daemon from starting, so it is never held while the caller runs."""
        newest = self._shelf.segments[-1] if self._shelf.segments else None
        if newest is None or ((seal := newest.seal()) and seal.end <= self.end):
            return [], True
        if self._read_to_end == (version := (newest.path, newest.path.stat().st_mtime_ns)):
            return [], True
        with files.lock(directory, sign=False), closing(self._shelf):
            before = self.end
            self._shelf.rescan()
            found = list(self._from_disk(most=_LOCKED_READ_BYTES))
        if self.end == before:
            self._read_to_end = version
        return found, self.end == before


def is_about(record: object, kinds: tuple[int, ...], lane: str | None) -> TypeGuard[Record]:
    """Whether it is a record of one of these kinds, for `lane` if that is given."""
    if not isinstance(record, Record) or not isinstance(record.head, tuple | list):
        return False
    return len(record.head) > 2 and record.head[0] in kinds and lane in (None, record.head[1])


def decoded(record: Record) -> Write:
    try:
        return decode(record)
    except InvalidWrite as error:
        raise Failure(f"cannot read write {record.seq}: {error}", os.EX_DATAERR) from None


def _same_journal(archive: Path, directory: Path) -> bool:
    with closing(Shelf(archive)) as shelf:
        return bool(shelf.read(shelf.segments[-1].first, body=False).head == identity_of(directory))
