"""Holding a call that cannot be served yet, as a connection pooler does.

A call is held until just before its caller's deadline, and only while the trouble is younger than
`[port] wait`. So a restart, a stall or a failover of Milvus is invisible, and a long outage does
not make every call slow to fail.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from milvus_queue.concurrency.admission import WaitingRoom
from milvus_queue.concurrency.signals import now
from milvus_queue.core.circuit import backoff_s
from milvus_queue.core.errors import MilvusAway, Overloaded, QueueFull
from milvus_queue.core.settings import Live
from milvus_queue.core.tracebacks import stripped
from milvus_queue.delivery.outages import Outages
from milvus_queue.delivery.senders import Senders
from milvus_queue.milvus import proto
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link
from milvus_queue.proxy.call import Call

T = TypeVar("T")

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.02, 1.0
# More than this many calls back off further, to share the rate of so many. Otherwise refusing them
# again and again can take all of a busy event loop, so that the calls they wait for never finish.
_FEW_CALLS = 50


@dataclass(eq=False)
class Holder:
    _link: Link
    _senders: Senders
    _room: WaitingRoom
    _live: Live
    _outages: Outages
    failed_for_outage: int = 0

    async def until_served(
        self, call: Call, attempt: Callable[[], Awaitable[T]], cause: str = ""
    ) -> T:
        """Try until `attempt` raises none of the errors which say that it did nothing.

        Calls that give a `cause` wait apart, and cannot crowd the others out of the waiting room.
        """
        try:
            return await self._retried(call, attempt, cause)
        except (MilvusAway, QueueFull, Overloaded, Fault, asyncio.CancelledError) as error:
            if not isinstance(error, Fault) or error.transport:  # any other is Milvus's answer
                self._outages.note_failed(call.method)
            raise

    async def _retried(self, call: Call, attempt: Callable[[], Awaitable[T]], cause: str) -> T:
        tries = 0
        while True:
            try:
                return await attempt()
            except (MilvusAway, QueueFull, Overloaded) as error:
                refusal = stripped(error)
            tries += 1
            try:
                worth_trying = await self._wait(call, refusal, tries, cause)
            except Overloaded as full:
                raise Overloaded(f"{full}. {refusal}") from None
            if not worth_trying:
                self.failed_for_outage += isinstance(refusal, MilvusAway)
                raise refusal

    async def _wait(self, call: Call, refusal: Exception, tries: int, cause: str) -> bool:
        """Returns whether the call should be tried again."""
        link = self._link
        if not link.up and not isinstance(refusal, Overloaded):
            with self._room.place(cause or "Milvus", call.size):
                if patience_s := self._patience_s(call, link.down_at):
                    self._note_held(call)
                return await link.changed.until(lambda: link.up, patience_s)
        lanes = call.lanes() if call.method in proto.METHODS else []
        sender = next((o for o in map(self._senders.of, lanes) if o.held_up), None)
        since = getattr(refusal, "recovering_since", None) or now()
        if not (patience_s := self._patience_s(call, sender.held_up_since() if sender else since)):
            return False
        with self._room.place(cause or (sender.lane if sender else "its turn"), call.size) as crowd:
            self._note_held(call)
            shared_s = min(_LONGEST_RETRY_S * crowd / _FEW_CALLS, patience_s / 2)
            longest_s = max(_LONGEST_RETRY_S, shared_s)
            delay_s = backoff_s(tries, _FIRST_RETRY_S, longest_s, link.chance())
            if not sender:
                await asyncio.sleep(min(delay_s, patience_s))
            elif await sender.changed.until(lambda: not sender.held_up, min(delay_s, patience_s)):
                return True
            return delay_s < patience_s

    def _note_held(self, call: Call) -> None:
        if not call.was_held:
            call.was_held = True
            self._outages.note_held()

    def _patience_s(self, call: Call, trouble_since: float) -> float:
        give_up_at = min(trouble_since, call.arrived_at) + self._live.settings.port.wait
        return max(min(give_up_at - now(), call.patience_s()), 0)
