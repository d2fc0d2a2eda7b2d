"""One object owns each collection: who may send to it, when, and who waits for what.

The collection is in the first of these phases that applies:

    phase        means                                             ends when
    SENDING      someone has the turn: a pass, a clear, a change   the turn is given back
    IDLE         nothing is pending, and no call can still land    a write is committed
    TIDYING      a write was abandoned by a crash or by its        a pass records that, which needs
                 caller, and must not be sent                      nothing of Milvus
    PAUSED       an operator paused it, under any of its names     an operator resumes it
    AWAY         Milvus is not answering probes                    a probe is answered
    UNANSWERED   an earlier call may still land, and would         Milvus has answered probes for
                 overwrite whatever was sent now                   one deadline, or was seen dead
    BACKING_OFF  the last pass failed                              the backoff has passed
    LINGERING    writes are gathering into a batch                 the linger has passed, or a
                                                                   caller waits for them
    READY        a pass may start                                  the scheduler starts one

Locks are always taken in this order, and those of one kind in the order of their lanes' names:

    1. the lock on resolving dead letters
    2. gates: while a collection's is closed, new writes to it wait
    3. turns: only the holder of a collection's may send it a write or a change
    4. the committer's lock on the journal
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from enum import Enum, auto
from math import inf

import structlog

from milvus_queue.concurrency.signals import Signal, now
from milvus_queue.core.circuit import backoff_s
from milvus_queue.core.lane import Lane
from milvus_queue.core.state import State
from milvus_queue.core.tracebacks import stripped
from milvus_queue.delivery.write_through import Attendant
from milvus_queue.milvus import faults
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.consistency import Delivered
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link

log = structlog.get_logger()

FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.1, 2.5
HELD_UP_AFTER_S = 3.0  # a collection that has failed for this long is not worth waiting for


class Phase(Enum):
    SENDING = auto()
    IDLE = auto()
    TIDYING = auto()
    PAUSED = auto()
    AWAY = auto()
    UNANSWERED = auto()
    BACKING_OFF = auto()
    LINGERING = auto()
    READY = auto()


class _Lock(asyncio.Lock):
    users = 0  # its holder, and those who wait for it


class Sender:
    def __init__(
        self,
        lane: str,
        state: State,
        catalog: Catalog,
        link: Link,
        started_at: float,
        reschedule: Callable[["Sender"], None],
    ) -> None:
        self.lane = lane
        self._state, self._catalog, self._link = state, catalog, link
        self._reschedule = reschedule
        self._turn, self._gate = _Lock(), _Lock()
        self._attendants: dict[int, Attendant] = {}
        self._due_at = -inf
        self._held_up_at = inf  # when the present fault will have lasted too long
        self._found_held_up_at = inf
        # Whatever an earlier run of the daemon sent, it sent before this one started.
        self._unanswered_since = started_at
        self.delivered = Delivered(0, started_at)
        self.changed = Signal()
        self.fault: Fault | None = None  # why the last pass failed
        self.failures = 0  # passes in a row
        self.passes = 0
        self.hurried = False  # someone has waited on it since its last pass began
        self.awaited = False  # `hurried`, as it was when that pass began
        self.callers = 0  # reads and attended writes that are waiting now

    # What it is doing

    def lanes(self) -> dict[str, Lane]:
        """Its own lane, and that of any name that took writes before it was known as an alias."""
        names, lanes = self._catalog.names_of(self.lane), self._state.lanes
        ours = names if names[0] == self.lane else ()  # else the name is another's alias now
        return {name: lanes[name] for name in ours if name in lanes}

    def phase(self) -> tuple[Phase, float]:
        """The phase, and the time from which a pass may start if nothing else changes."""
        if self._turn.users:
            return Phase.SENDING, inf
        if not (lanes := self.lanes()):
            return Phase.IDLE, inf
        if any(map(self.abandoned, lanes.values())):
            return Phase.TIDYING, self._due_at if self.failures else -inf
        if self.paused:
            return Phase.PAUSED, inf
        if not self._link.up:
            return Phase.AWAY, inf
        if (quiet_at := self.quiet_at()) > now():
            return Phase.UNANSWERED, max(quiet_at, self._due_at)
        if self._due_at > now():
            return Phase.BACKING_OFF if self.failures else Phase.LINGERING, self._due_at
        return Phase.READY, self._due_at

    def abandoned(self, lane: Lane) -> bool:
        """Whether the lane has a write that must leave it unsent. Not for use during a flight."""
        cut_off = lane.flight is not None and lane.flight.once
        return cut_off or not lane.attended <= self._attendants.keys()

    def quiet_at(self) -> float:
        """From when no earlier call to the collection can still land."""
        if not any(lane.unanswered for lane in self.lanes().values()):
            return -inf
        return self._link.safe_at(self._unanswered_since, self._link.timeout_s)

    def may_send(self) -> bool:
        """For the holder of the turn, since things may have changed while it waited for that."""
        return self._link.up and not self.paused and self.quiet_at() <= now()

    @property
    def paused(self) -> bool:
        exceptions = self._state.pause_exceptions
        excepted = bool(exceptions) and not exceptions.isdisjoint(self._catalog.names_of(self.lane))
        return self._state.all_paused != excepted

    @property
    def held_up(self) -> bool:
        """Whether its pending writes are unlikely to be delivered soon."""
        failing = self.fault is not None and now() >= self._held_up_at
        return self._link.away or failing or self.paused

    def held_up_since(self) -> float:
        """When a caller first found it held up, with no delivery and no change to it since."""
        self._found_held_up_at = min(self._found_held_up_at, now())
        return self._found_held_up_at

    @property
    def missing(self) -> bool:
        """Whether its writes are waiting for Milvus to have such a collection."""
        return self.fault is not None and self.fault.code in faults.NOT_FOUND

    @property
    def pending(self) -> int:
        """In rows."""
        return sum(lane.pending for lane in self.lanes().values())

    def behind(self, seq: int) -> bool:
        """Whether a write up to `seq` is pending."""
        return any(lane.seqs and lane.seqs[0] <= seq for lane in self.lanes().values())

    def may_have_sent_after(self, seq: int) -> bool:
        """Whether a write later than `seq` may have reached Milvus."""
        return not self.behind(seq) or any(lane.tried > seq for lane in self.lanes().values())

    def touch(self) -> None:
        """Something that the phase depends on has changed."""
        if self.fault and not (self.sending or self.lanes()):
            self.fault, self.failures = None, 0  # what the fault held up is gone
        self.changed.fire()
        self._reschedule(self)

    # Locks

    @property
    def sending(self) -> bool:
        return self._turn.users > 0

    @property
    def closed(self) -> bool:
        return self._gate.users > 0

    def turn(self) -> AbstractAsyncContextManager[None]:
        return self._taking(self._turn)

    def gate_closed(self) -> AbstractAsyncContextManager[None]:
        return self._taking(self._gate)

    @asynccontextmanager
    async def _taking(self, lock: _Lock) -> AsyncIterator[None]:
        lock.users += 1
        try:
            async with lock:
                yield
        finally:
            lock.users -= 1
            self.touch()

    # What callers ask of it

    def hurry(self) -> None:
        """Someone is waiting, so do not linger. A backoff still runs its course."""
        self.hurried = True
        if not self.failures:
            self._due_at = -inf
        self._reschedule(self)

    async def until(
        self, condition: Callable[["Sender"], object], timeout_s: float, *, urgent: bool = False
    ) -> bool:
        """Hurry the collection, and wait until the condition holds. Returns whether it does."""
        self.callers += urgent
        try:
            self.hurry()
            return await self.changed.until(lambda: condition(self), timeout_s)
        finally:
            self.callers -= urgent

    def retry_now(self) -> None:
        """Something has changed, so a held-up collection is worth trying and waiting for."""
        self._due_at, self._found_held_up_at = -inf, inf
        if self.fault:
            self._start_patience()
        self.touch()

    def linger(self, seconds: float) -> None:
        if not (self.hurried or self.failures):
            self._due_at = max(self._due_at, now() + seconds)

    def attend(self, seq: int, attendant: Attendant) -> None:
        """The write at `seq` may be sent for as long as its caller stays."""

        def leave() -> None:
            del self._attendants[seq]
            self.touch()

        if not attendant.gone:
            self._attendants[seq], attendant.on_leave = attendant, leave

    def attendant(self, seq: int) -> Attendant | None:
        return self._attendants.get(seq)

    # What passes tell it

    def calling(self) -> None:
        """A call that changes the collection has just been sent, or has just gone unanswered."""
        self._unanswered_since = now()

    def landed(self, timestamp: int) -> None:
        """Said before the pass's end is recorded, since a read may go ahead at that moment."""
        self.delivered, self._found_held_up_at = Delivered(timestamp, now()), inf

    def require_latest_view(self) -> None:
        """Have reads see all that Milvus has taken by now, whoever sent it."""
        self.delivered = Delivered(0, now())

    def pass_began(self) -> None:
        # An agent that has just read after a write is likely to read after its next one too.
        self.awaited, self.hurried, self._due_at = self.hurried, self.callers > 0, -inf

    def pass_succeeded(self) -> None:
        if self.fault:
            log.info("lane delivers again", collection=self.lane)
            self._found_held_up_at = inf
        self.passes, self.failures, self.fault = self.passes + 1, 0, None

    def pass_failed(self, fault: Fault, *, made_progress: bool = False) -> None:
        if not fault.transport and (not self.fault or self.fault.code != fault.code):
            log.warning("lane held; its writes are kept", collection=self.lane, reason=fault.reason)
        if not self.fault:
            self._start_patience()
        self.passes, self.fault = self.passes + 1, stripped(fault)
        self.failures = 1 if made_progress else self.failures + 1
        delay_s = backoff_s(self.failures, FIRST_BACKOFF_S, LONGEST_BACKOFF_S, self._link.chance())
        self._due_at = now() + delay_s

    def _start_patience(self) -> None:
        self._held_up_at = now() + HELD_UP_AFTER_S
        # A little late, since a timer may fire within the clock's resolution of its time.
        asyncio.get_running_loop().call_later(HELD_UP_AFTER_S + 0.01, self.changed.fire)
