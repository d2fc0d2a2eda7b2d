"""The segments of a running daemon: listing, sealing, reading the live one, noticing removals."""

from typing import Any

import structlog

from milvus_queue.concurrency.signals import Signal
from milvus_queue.core import records
from milvus_queue.core.errors import InvalidRequest
from milvus_queue.store.bodies import weight
from milvus_queue.store.committer import Committer
from milvus_queue.store.growth import Growth
from milvus_queue.store.ledger import Ledger
from milvus_queue.store.segments import Needs, pruned_spans, survey
from roll_journal import Journal, Record

log = structlog.get_logger()

_REPLY_BYTES = 4 << 20


class Maintenance:
    def __init__(self, ledger: Ledger, committer: Committer) -> None:
        self._ledger, self._committer = ledger, committer
        self._removed: dict[str, tuple[int, int]] = {}  # needed segments, and their ranges
        self.growth = Growth(ledger.journal) if isinstance(ledger.journal, Journal) else None
        self._committed = Signal()
        ledger.effects.append(lambda *_: self._committed.fire())

    def journal(self) -> Journal:
        journal = self._ledger.journal
        if not isinstance(journal, Journal):
            raise InvalidRequest(
                "the daemon runs with --in-memory, so it has no segments or history"
            )
        return journal

    async def segments(self) -> list[dict[str, Any]]:
        await self.rescan()
        async with self._committer.idle:
            return survey(self.journal(), self._ledger.state)

    async def roll(self) -> None:
        """Seal what has been written, so that another process can read it or remove it."""
        journal, committer = self.journal(), self._committer
        await committer.sync()
        async with committer.idle:
            newest = journal.shelf.segments[-1].first if journal.shelf.segments else -1
            if not committer.unsure and journal.end > newest + 1:
                await committer.disk.run(self._ledger.roll)

    async def rescan(self) -> None:
        journal = self.journal()
        async with self._committer.idle:
            before = list(journal.shelf.segments)
            if journal.rescan():
                log.warning("the live segment was removed, and has been put back")
        if self.growth:
            self.growth.files_changed()
        present = {segment.path.name for segment in journal.shelf.segments}
        self._removed = {name: span for name, span in self._removed.items() if name not in present}
        ends = [segment.first for segment in before[1:]] + [journal.end]
        gone = [
            (s, end) for s, end in zip(before, ends, strict=False) if s.path.name not in present
        ]
        needs = Needs(self._ledger.state) if gone else None
        for segment, end in gone:
            name = segment.path.name
            if needs and (needed_by := needs.between(segment.first, end)):
                self._removed[name] = segment.first, end
                log.error("a needed segment was removed", segment=name, needed_by=needed_by)
            else:
                log.info("segment removed", segment=name)
        if gone:
            await self.trim()

    async def trim(self) -> None:
        """Forget what became of pruned writes, so that checkpoints shrink with the history."""
        past = self._ledger.state.past
        if past.cleared or past.successors or past.moves:
            async with self._committer.idle:
                pruned = pruned_spans(self.journal())
            if past.without(pruned) != past:
                await self._committer.record(records.Trim(pruned))

    def missing(self) -> list[str]:
        """A sentence for each segment that was removed while needed, and still is."""
        needs = Needs(self._ledger.state) if self._removed else None
        return [
            f"Segment {name} was removed, and records {first}-{end - 1} are still needed."
            for name, (first, end) in self._removed.items()
            if needs and needs.between(first, end)
        ]

    async def tail(self, start: int, timeout_s: float) -> dict[str, Any] | None:
        """Records from `start`, waiting for one. None if it is in a segment that is sealed."""
        ledger, journal = self._ledger, self.journal()
        await self._committed.until(lambda: ledger.last >= start, timeout_s)
        if start <= ledger.last and (not journal.live or start < journal.live.first):
            return None
        found, size, end = [], 0, ledger.last + 1
        for record in journal.records(start) if start < end else ():
            if not isinstance(record, Record) or record.seq >= end or size > _REPLY_BYTES:
                end = min(end, record[0])
                break
            found.append(record)
            size += weight(record.body)
        return {"records": found, "end": max(end, start)}
