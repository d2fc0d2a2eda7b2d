"""Serving one call: by its kind, and again and again while it is held."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from milvus_queue.core.errors import Forbidden, MilvusAway, Overloaded, QueueFull
from milvus_queue.intake.refusals import Refusals
from milvus_queue.milvus import methods
from milvus_queue.proxy.access import Access
from milvus_queue.proxy.call import Call
from milvus_queue.proxy.changes import Changes
from milvus_queue.proxy.forward import Forwarder
from milvus_queue.proxy.hold import Holder
from milvus_queue.proxy.outcome import Outcomes
from milvus_queue.proxy.writes import Writes
from milvus_queue.reads.read_your_writes import ReadYourWrites
from milvus_queue.store.ledger import Ledger

T = TypeVar("T")


@dataclass(eq=False)
class Router:
    _ledger: Ledger
    _access: Access
    _writes: Writes
    _changes: Changes
    _forwarder: Forwarder
    _holder: Holder
    _earlier_writes: ReadYourWrites
    _refusals: Refusals
    _outcomes: Outcomes = field(default_factory=Outcomes)

    async def admit(self, call: Call) -> None:
        """Judge a call by its token. A listener does this before it reads the message."""
        attempt = partial(self._access.admit, call)
        await self._until_served(call, attempt, cause="a check of its token")

    async def serve(self, call: Call) -> bytes:
        """Raises `QueueError`, or a `Fault` whose gRPC status is the caller's to have."""
        call.seq = self._ledger.last
        try:
            reply = await self._until_served(call, partial(self._attempt, call))
        except (MilvusAway, QueueFull, Overloaded, Forbidden) as error:
            if call.method in methods.WRITES:
                self._refusals.note(error, call.request.collection_name)
            raise
        try:
            await self._access.prepare_for_outage(call)
        except BaseException:  # the call has been carried out, and its caller will not hear so
            call.may_have_landed = not methods.is_read_only(call.method)
            self._outcomes.note_failure(call)
            raise
        self._outcomes.note_answer(call)
        return reply

    async def await_milvus(self, call: Call) -> None:
        """Hold a call that the listener relays itself, such as a stream, until Milvus is there."""
        await self.admit(call)
        attempt = partial(self._earlier_writes.require_milvus, call.method, None)
        await self._until_served(call, attempt)

    async def _until_served(
        self, call: Call, attempt: Callable[[], Awaitable[T]], cause: str = ""
    ) -> T:
        try:
            return await self._holder.until_served(call, attempt, cause)
        except (MilvusAway, QueueFull, Overloaded) as error:
            self._outcomes.note_failure(call)
            raise self._outcomes.explained(call, error) from None
        except BaseException:  # a cancellation too: the connection to the caller may have broken
            self._outcomes.note_failure(call)
            raise

    async def _attempt(self, call: Call) -> bytes:
        if call.method in methods.WRITES:
            return await self._writes.serve(call)
        await self._access.admit(call)  # again, since the token may be revoked while a call is held
        try:
            if call.method not in methods.READS:  # the mirror may answer those
                await self._earlier_writes.require_milvus(call.method, None)
            changes = call.method in methods.CHANGES
            return await (self._changes if changes else self._forwarder).serve(call)
        except (MilvusAway, Overloaded):
            if (reply := await self._forwarder.substitute(call)) is None:
                raise
            return reply
