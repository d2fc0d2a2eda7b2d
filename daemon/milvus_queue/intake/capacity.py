"""Whether the queue has room for another write, in rows and on disk."""

import asyncio
from math import inf

from milvus_queue.core.errors import QueueFull
from milvus_queue.core.settings import Live
from milvus_queue.delivery.advice import Advice, Problem
from milvus_queue.store.ledger import Ledger

_MEASURE_EVERY_S = 0.05  # in between, the free space is counted down, which spares a system call
_MARGIN_BYTES = 128 << 20  # the journal claims its space in steps, which the count does not see


class Capacity:
    def __init__(self, ledger: Ledger, advice: Advice, live: Live) -> None:
        self._ledger, self._advice, self._live = ledger, advice, live
        self._now = asyncio.get_running_loop().time
        self._free_bytes, self._measured_at = 0, -inf
        self._rows = self._bytes = 0  # of writes that are on their way into the journal

    def take(self, rows: int, size: int) -> None:
        """Raises `QueueFull`. Otherwise the room is the write's until `give_back`."""
        state, most = self._ledger.state, self._live.settings.queue.max_pending
        if rows and state.pending + state.dead + self._rows + rows > most:
            cause = (
                f"the queue is full: {state.pending} rows are pending and {state.dead} dead, and "
                f"{rows} more would pass max_pending ({most})."
            )
            tips = [
                *self._advice.tips(),
                "See `milvus-queue status`, or raise [queue] max_pending.",
            ]
        elif shortage := self._shortage(size + self._bytes):
            cause, tips = shortage.what, [shortage.next_step]
        else:
            self._rows += rows
            self._bytes += size
            return
        raise QueueFull(" ".join([cause, *tips]), depth=state.pending, tips=tips)

    def _shortage(self, wanted: int) -> Problem | None:
        """An estimate is enough only while there is plenty of room."""
        is_recent = self._now() < self._measured_at + _MEASURE_EVERY_S
        if is_recent and not self._advice.shortage(self._free_bytes, wanted + _MARGIN_BYTES):
            return None
        self._free_bytes, self._measured_at = self._ledger.journal.free_bytes(), self._now()
        return self._advice.shortage(self._free_bytes, wanted)

    def give_back(self, rows: int, size: int) -> None:
        """A commit has ended, so the state and the disk count its writes now, or never will."""
        self._rows -= rows
        self._bytes -= size
        self._free_bytes -= 2 * size  # LMDB's pages can take this much
