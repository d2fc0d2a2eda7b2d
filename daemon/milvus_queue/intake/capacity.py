"""Whether the queue has room for another write, in rows and on disk."""

from milvus_queue.core import ops
from milvus_queue.core.errors import QueueFull
from milvus_queue.core.settings import Live
from milvus_queue.delivery.advice import Advice
from milvus_queue.store.ledger import Ledger


class Capacity:
    def __init__(self, ledger: Ledger, advice: Advice, live: Live) -> None:
        self._ledger, self._advice, self._live = ledger, advice, live
        self._free_bytes = 0
        self._rows = self._bytes = 0  # of writes that are on their way into the journal

    def measure(self) -> None:
        """Look at the disk. Once serves a whole group of writes."""
        self._free_bytes = self._ledger.journal.free_bytes()

    def take(self, rows: int, size: int) -> None:
        """Raises `QueueFull`. Otherwise the room is the write's until `give_back`."""
        ops.check_row_count(rows)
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
        elif shortage := self._advice.shortage(self._free_bytes, size + self._bytes):
            cause, tips = shortage.what, [shortage.next_step]
        else:
            self._rows += rows
            self._bytes += size
            return
        raise QueueFull(" ".join([cause, *tips]), depth=state.pending, tips=tips)

    def give_back(self, rows: int, size: int) -> None:
        """The write's commit has ended, so the state and the disk count it now, or never will."""
        self._rows -= rows
        self._bytes -= size
