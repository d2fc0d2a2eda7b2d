"""Reading the journal's history from outside the daemon, and the options that select from it."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, pairwise
from pathlib import Path
from typing import TypeGuard

import click

from milvus_queue.cli.failures import Failure
from milvus_queue.cli.options import TIME, Command, Place
from milvus_queue.core.errors import DaemonUnavailable, InvalidWrite
from milvus_queue.core.ops import Write
from milvus_queue.service.export import decode
from roll_journal import Gap, Locked, Record, Shelf, files
from roll_journal.journal import identity_of

POLL_S = 15.0
_RETRY_S = 0.2


def with_span(command: Command) -> Command:
    folder = click.Path(exists=True, file_okay=False, path_type=Path)
    for option in (
        click.option("--from", "archive", type=folder, help="An archive that `prune` made."),
        click.option("--until", type=TIME, default=math.inf, help="Only writes before this time."),
        click.option("--since", type=TIME, default=0.0, help="Only writes from this time on."),
    ):
        command = option(command)
    return command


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
        self.first = self._shelf.segments[0].first if self._shelf.segments else 1
        self.end = self.first  # how far it has been read

    def skip_to(self, since: float) -> None:
        """Leave out leading segments that were sealed before `since`."""
        for segment, following in pairwise(self._shelf.segments):
            seal = segment.seal()
            if not seal or seal.time >= since:
                break
            self.first = following.first

    def records(
        self, start: int | None = None, stop: float = math.inf, *, follow: bool = False
    ) -> Iterator[Record | Gap | None]:
        """From `start` up to `stop`, or to the end as it is now. None marks a wait in `follow`."""
        self.end = start or self.first
        if not follow and self._directory and (position := self._place.position()):
            stop = min(stop, position["end"])
        while self.end < stop:
            before = self.end
            for record in chain(self._sealed(), self._tail(follow)):
                if record[0] >= stop:
                    return
                yield record
            if follow:
                yield None
            elif self.end == before and stop == math.inf:
                return

    def _sealed(self) -> Iterator[Record | Gap]:
        shelf = self._shelf
        shelf.rescan()
        newest = shelf.segments[-1] if shelf.segments and self._directory else None
        yield from self._from_disk(newest.first if newest and not newest.seal() else None)

    def _from_disk(self, stop: int | None) -> Iterator[Record | Gap]:
        if stop is not None and stop <= self.end:
            return
        for commit in self._shelf.commits(self.end, stop):
            yield from self._shelf.records_of(commit, self.end)
            self.end = commit.end
        if stop and self.end < stop:
            yield Gap(self.end, stop - 1)
            self.end = stop

    def _tail(self, follow: bool) -> Iterator[Record | Gap]:
        """From the daemon, as a long poll; with no daemon, from disk under the journal's lock."""
        if not self._directory:
            return
        try:
            while reply := self._place.ask("tail", start=self.end, wait_s=POLL_S * follow):
                yield from (Record(*record) for record in reply["records"])
                self.end = reply["end"]
                if follow or not reply["records"]:
                    return
        except DaemonUnavailable:
            try:
                with files.lock(self._directory, sign=False), closing(self._shelf):
                    self._shelf.rescan()
                    yield from self._from_disk(None)
            except Locked:
                if not follow:
                    raise
            time.sleep(_RETRY_S * follow)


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
