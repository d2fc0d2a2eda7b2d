"""Bounds on the calls that are running, and on those that are waiting for something else.

A call has a grant only while the daemon or Milvus works on it. While it waits for a backlog, a gate
or the end of an outage, it has a place in the waiting room instead. So one collection's waiters
never keep another's calls from running.
"""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import structlog

from milvus_queue.concurrency.signals import Signal, now
from milvus_queue.core import log_rate
from milvus_queue.core.errors import Overloaded
from milvus_queue.core.limiter import Bounds, Grant, Limiter
from milvus_queue.core.settings import Settings

log = structlog.get_logger()

HELD_CALLS, HELD_BYTES = 4096, 256 << 20  # for any one cause
_CAUSES_AT_THEIR_LIMIT = 2  # the room as a whole takes this many times as much


def _bounds_of(settings: Settings) -> Bounds:
    given = settings.admission
    return Bounds(given.capacity, given.max_queue, given.max_bytes, given.disabled)


class Admission:
    def __init__(self, name: str, settings: Settings) -> None:
        self.limiter = Limiter(name, _bounds_of(settings))

    def configure(self, settings: Settings) -> None:
        self.limiter.rebound(_bounds_of(settings), now())

    def ask(self, size: int, at: float) -> Grant:
        """A grant that is active or waiting. Raises `Overloaded` when the call is shed."""
        try:
            return self.limiter.ask(size, at)
        except Overloaded as error:
            if log_rate.is_due(self.limiter.shed):
                log.warning("call shed", total=self.limiter.shed, reason=str(error))
            raise

    @asynccontextmanager
    async def admit(self, size: int) -> AsyncIterator[None]:
        grant = self.ask(size, now())
        try:
            if not grant.active:
                grant.on_active = (activated := Signal()).fire
                await activated.until(lambda: grant.active)
            yield
        finally:
            self.limiter.release(grant, now())


class WaitingRoom:
    def __init__(self) -> None:
        self.calls = self.bytes = 0
        self.total = 0  # calls that have ever had a place
        self._calls: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    @contextmanager
    def place(self, cause: str, size: int) -> Iterator[int]:
        """`cause` is what the call waits for: a collection's lane, or "Milvus".

        Gives the number of calls that wait for the same.
        """
        for calls, held_bytes, scale in (
            (self._calls[cause], self._bytes[cause], 1),
            (self.calls, self.bytes, _CAUSES_AT_THEIR_LIMIT),
        ):
            if calls >= scale * HELD_CALLS or held_bytes + size > scale * HELD_BYTES:
                raise Overloaded(
                    f"milvus-queue is overloaded: it is holding {calls} calls, of "
                    f"{held_bytes >> 20} MiB, and cannot hold this one for {cause}; try again later"
                )
        self.total += 1
        self._count(cause, 1, size)
        try:
            yield self._calls[cause]
        finally:
            self._count(cause, -1, -size)

    def _count(self, cause: str, calls: int, size: int) -> None:
        self.calls += calls
        self.bytes += size
        self._calls[cause] += calls
        self._bytes[cause] += size
        if not self._calls[cause]:
            del self._calls[cause], self._bytes[cause]
