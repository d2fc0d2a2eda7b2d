"""Counting the writes that were refused."""

import asyncio
from collections import Counter

import structlog

from milvus_queue.core import log_rate, records
from milvus_queue.core.errors import QueueError
from milvus_queue.store.committer import Committer

log = structlog.get_logger()


class Refusals:
    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._by_kind: Counter[str] = Counter()
        self._tallying = asyncio.Lock()
        self.untallied = 0  # those that no record counts yet

    def note(self, error: QueueError, collection: str = "") -> None:
        kind = type(error).__name__
        self._by_kind[kind] += 1
        self.untallied += 1
        if log_rate.is_due(total := self._by_kind[kind]):
            details = {"collection": collection[:255], "reason": str(error)[:300]}
            log.warning("write refused", error=kind, total=total, **details)

    async def tally(self) -> None:
        """Record the count, so that it outlives this process."""
        async with self._tallying:  # two at once would count them twice
            if calls := self.untallied:

                def counted(_: object) -> None:
                    self.untallied -= calls  # as the state gains them, so the total never dips

                self._committer.add([(records.Rejected(calls), b"")], counted)
                await self._committer.sync()
