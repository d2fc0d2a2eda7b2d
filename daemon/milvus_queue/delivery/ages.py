"""How long a pending write has waited, even if the wall clock has been set back since."""

import asyncio

from milvus_queue.core import timeouts
from milvus_queue.store.ledger import Ledger


class Ages:
    """A step forward looks like a suspended host, whose writes really have waited, so it counts."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._now = ledger, asyncio.get_running_loop().time
        self._offset_s = ledger.journal.clock() - self._now()
        self._steps: list[tuple[int, float]] = []  # the first record after each, and its size
        ledger.effects.append(lambda first, _heads: self._read_clock(first))

    def _read_clock(self, next_seq: int) -> float:
        clock = self._ledger.journal.clock()
        before_s, self._offset_s = self._offset_s, clock - self._now()
        if before_s - self._offset_s > timeouts.CLOCK_STEP_S:
            self._steps = self._steps if self._ledger.state.lanes else []
            self._steps.append((next_seq, before_s - self._offset_s))
        return clock

    def of(self, seq: int, made_at: float | None = None) -> float:
        """In seconds. Negative if the clock was set back while the daemon was down."""
        if made_at is None:
            made_at = self._ledger.journal.read(seq, body=False).time
        clock = self._read_clock(self._ledger.last + 1)
        return clock - made_at + sum(size for after, size in self._steps if after > seq)

    def has_waited(self, seq: int, seconds: float) -> bool:
        """A write from the future may be of any age. Raises `Damaged`."""
        return not -timeouts.CLOCK_STEP_S <= self.of(seq) <= seconds
