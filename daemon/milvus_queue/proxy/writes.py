"""Insert, Upsert and Delete: who judges each, and who answers it.

    the door is                  with Milvus there    in an outage, or if the collection is held up
    sure that Milvus takes it    journaled            journaled
    unsure                       attended             journaled
    sure that Milvus refuses it  attended             refused by the door
    unable to journal it         attended             held

So a limit that a site has raised, and a rule that the door has never heard of, come out right.
The door is also unable to journal a write that the daemon's own token could not deliver.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from milvus_queue.core.errors import InvalidWrite, MilvusAway, Overloaded, QueueFull
from milvus_queue.core.ops import Op, check_row_count, lane_of
from milvus_queue.core.packer import pack
from milvus_queue.core.settings import Live
from milvus_queue.core.tracebacks import stripped
from milvus_queue.delivery.advice import Advice
from milvus_queue.delivery.senders import Senders
from milvus_queue.intake.intake import Intake, Submission
from milvus_queue.intake.validation import Decoded
from milvus_queue.milvus import mutations
from milvus_queue.milvus.catalog import Catalog, Collection
from milvus_queue.milvus.checks import check_shape
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.milvus.link import Link
from milvus_queue.proxy.access import Access
from milvus_queue.proxy.attending import Attending
from milvus_queue.proxy.call import Call
from milvus_queue.proxy.relay import Relay
from milvus_queue.reads.read_your_writes import ReadYourWrites

ATTEND_S = 30.0  # behind a longer backlog than this, the door's own verdict stands


class _Unsure(Exception):
    """The write could be journaled, but only Milvus can give its true answer."""


@dataclass(eq=False)
class Writes:
    _link: Link
    _catalog: Catalog
    _senders: Senders
    _access: Access
    _intake: Intake
    _attending: Attending
    _relay: Relay
    _earlier_writes: ReadYourWrites
    _advice: Advice
    _live: Live

    async def serve(self, call: Call) -> bytes:
        try:
            lane = lane_of(call.database, call.request.collection_name)
        except InvalidWrite as error:
            # No write to such a name can be pending, so there is no turn to wait for.
            return self._refuse(call, error) if self._link.away else await self._relay.send(call)
        await self._access.require(call, lane)
        if not await self._access.can_deliver(call, lane):
            return await self.attend(call, lane, "a write that the daemon's token cannot deliver")
        try:
            return await self._journal(call, lane, even_if_unsure=not self._can_attend(lane))
        except _Unsure as unsure:
            stripped(unsure)
            if call.method == "Delete" and call.request.expr_template_values and not call.send:
                call.payload = mutations.without_templates(call.request, self._link.server)
            reply = await self._attend_if_possible(call, lane, fallback_is_safe=True)
            try:
                return reply or await self._journal(call, lane, even_if_unsure=True)
            except InvalidWrite as error:
                return self._refuse(call, error)
        except InvalidWrite as error:
            stripped(error)
            reply = await self._attend_if_possible(call, lane, fallback_is_safe=False)
            return reply or self._refuse(call, error)
        except Unsupported as what:
            return await self.attend(call, lane, str(stripped(what)))

    async def attend(self, call: Call, lane: str, what: str) -> bytes:
        """For a write that is never answered from the journal. `what` says what kind it is."""
        try:
            if self._can_attend(lane) and (
                reply := await self._attend(call, lane, call.patience_s())
            ):
                return reply
        except Fault as fault:
            self._relay.raise_if_repeatable(call, fault)
            raise
        raise self._advice.degraded(call.method, lane, f"This is {what}: it needs Milvus's answer.")

    def _can_attend(self, lane: str) -> bool:
        return not self._senders.of(lane).held_up

    async def _attend_if_possible(
        self, call: Call, lane: str, *, fallback_is_safe: bool
    ) -> bytes | None:
        """`fallback_is_safe` if the door's verdict holds even though the write may have landed."""
        repeatable = fallback_is_safe and not mutations.makes_keys(
            call.method, self._catalog.known(lane)
        )
        if not self._can_attend(lane):
            return None
        try:
            wait_s = min(call.patience_s(), ATTEND_S)
            return await self._attend(call, lane, wait_s, repeatable=repeatable)
        except (MilvusAway, QueueFull, Overloaded):
            return None
        except Fault as fault:
            if fault.transport and (fault.unapplied or repeatable):
                return None
            raise

    async def _attend(
        self, call: Call, lane: str, wait_s: float, *, repeatable: bool = False
    ) -> bytes | None:
        await self._earlier_writes.resolve(call.method, lane, for_history=True)
        answer = await self._attending.in_its_turn(
            call, lane, partial(_for_history, call), wait_s, repeatable=repeatable
        )
        if answer and answer.fault:
            self._intake.refusals.note(InvalidWrite.at(answer.fault.reason), lane)
        return answer.reply if answer else None

    async def _journal(self, call: Call, lane: str, *, even_if_unsure: bool) -> bytes:
        """Raises `InvalidWrite`, `Unsupported` or `_Unsure` with nothing recorded."""
        method, message, server = call.method, call.request, self._link.server
        accepted: tuple[Op, list[Any], Collection] | None = None

        def require_journalable(collection: Collection) -> None:
            if call.opaque:
                raise Unsupported("a write that the daemon cannot read")
            queued = self._live.settings.port.queue_auto_id
            auto_id = bool(queued) and (queued.match(collection.lane) or queued.match(lane))
            mutations.require_journalable(method, message, collection, queue_auto_id=auto_id)

        def decode(collection: Collection | None) -> Decoded:
            nonlocal accepted
            if collection is None:
                raise Unsupported(f"a write to {lane}, which the daemon has never seen")
            require_journalable(collection)
            op, items = mutations.decode(method, message, collection)
            mutations.check_request(method, collection, server, items)
            if not even_if_unsure and mutations.needs_milvus_to_answer(op, collection):
                raise _Unsure
            accepted = op, items, collection
            return Decoded(op, items)

        if (known := self._catalog.known(lane)) and not server.wants_token:
            require_journalable(known)  # here, to spare the fresh look that precedes a refusal
        request = mutations.request_of(lane, message)
        await self._intake.accept(Submission(request, call.size, decode, counts_refusal=False))
        assert accepted is not None
        return bytes(mutations.acknowledgement(method, *accepted, server).SerializeToString())

    def _refuse(self, call: Call, error: InvalidWrite) -> bytes:
        self._intake.refusals.note(error, call.request.collection_name)
        return bytes(mutations.refusal(error).SerializeToString())


def _for_history(call: Call, collection: Collection | None) -> Decoded:
    """As much of an attended write as the journal can hold. Its values are not checked."""
    if collection and not call.opaque:
        with suppress(InvalidWrite, Unsupported, OverflowError, ValueError):
            op, items = mutations.decode(call.method, call.request, collection)
            check_shape(op, items, deeply=True)
            check_row_count(len(items))
            if items:
                return Decoded(op, items, pack(items))
    return Decoded(Op.UNKNOWN, [])
