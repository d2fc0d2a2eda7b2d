"""What the daemon does to its own directory between commits."""

from typing import Any

import structlog

from milvus_queue.core.errors import InvalidRequest
from milvus_queue.queue.parts import Parts
from milvus_queue.store.segments import Needs, survey
from roll_journal import Journal

log = structlog.get_logger()


class Housekeeping:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._removed: dict[str, tuple[int, int]] = {}  # needed segments, and their ranges

    def journal(self) -> Journal:
        journal = self._parts.ledger.journal
        if not isinstance(journal, Journal):
            raise InvalidRequest(
                "the daemon runs with --in-memory, so it has no segments or history"
            )
        return journal

    async def segments(self) -> list[dict[str, Any]]:
        await self.rescan()
        async with self._parts.committer.idle:
            return survey(self.journal(), self._parts.state)

    async def roll(self) -> None:
        """Seal what has been written, so that another process can read it or remove it."""
        journal, committer = self.journal(), self._parts.committer
        await committer.settle()
        async with committer.idle:
            newest = journal.shelf.segments[-1].first if journal.shelf.segments else -1
            if not committer.unsure and journal.end > newest + 1:
                self._parts.ledger.roll()

    async def rescan(self) -> None:
        journal = self.journal()
        async with self._parts.committer.idle:
            before = list(journal.shelf.segments)
            if journal.rescan():
                log.warning("the live segment was removed, and has been put back")
        present = {segment.path.name for segment in journal.shelf.segments}
        self._removed = {name: span for name, span in self._removed.items() if name not in present}
        ends = [segment.first for segment in before[1:]] + [journal.end]
        gone = [
            (s, end) for s, end in zip(before, ends, strict=False) if s.path.name not in present
        ]
        needs = Needs(self._parts.state) if gone else None
        for segment, end in gone:
            name = segment.path.name
            if needs and (needed_by := needs.between(segment.first, end)):
                self._removed[name] = segment.first, end
                log.error("a needed segment was removed", segment=name, needed_by=needed_by)
            else:
                log.info("segment removed", segment=name)

    def missing(self) -> dict[str, tuple[int, int]]:
        """Segments that were removed while needed, and still are."""
        needs = Needs(self._parts.state) if self._removed else None
        return {
            name: span for name, span in self._removed.items() if needs and needs.between(*span)
        }
