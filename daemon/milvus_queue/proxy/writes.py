"""Insert, Upsert and Delete: judging each by the table in `judgement`, and then acting on that."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from milvus_queue.concurrency.admission import Admission
from milvus_queue.concurrency.workers import Workers
from milvus_queue.core import timeouts
from milvus_queue.core.errors import InvalidWrite, MilvusAway, OutcomeUnknown, Overloaded, QueueFull
from milvus_queue.core.ops import Request, lane_of
from milvus_queue.core.settings import Live
from milvus_queue.core.tracebacks import stripped
from milvus_queue.delivery.advice import Advice
from milvus_queue.delivery.senders import Senders
from milvus_queue.intake.intake import LARGE_BYTES, Intake, SchemaChanged, Submission
from milvus_queue.intake.validation import Validator
from milvus_queue.milvus import mutations, provisional
from milvus_queue.milvus.faults import Fault
from milvus_queue.proxy.access import Access
from milvus_queue.proxy.call import Call
from milvus_queue.proxy.judgement import Invalid, Judgement, NotQueueable, Valid, for_history, judge
from milvus_queue.proxy.outcome import MAY_HAVE_LANDED
from milvus_queue.proxy.relay import Relay
from milvus_queue.proxy.through import WriteThroughs
from milvus_queue.reads.read_your_writes import ReadYourWrites
from milvus_queue.reads.recent import RecentCalls

T = TypeVar("T")


@dataclass(eq=False)
class Writes:
    _senders: Senders
    _access: Access
    _validator: Validator
    _intake: Intake
    _through: WriteThroughs
    _relay: Relay
    _earlier_writes: ReadYourWrites
    _admission: Admission
    _workers: Workers
    _advice: Advice
    _live: Live
    _recent: RecentCalls

    def __post_init__(self) -> None:
        self._link, self._catalog = self._senders.shared.link, self._senders.shared.catalog

    async def serve(self, call: Call) -> bytes:
        try:
            lane = lane_of(call.database, call.request.collection_name)
        except InvalidWrite as error:
            # No write to such a name can be pending, so there is no turn to wait for.
            return self._refuse(call, error) if self._link.away else await self._relay.send(call)
        await self._access.require(call, lane)
        known = self._catalog.known(lane)
        if known and mutations.provisional_keys_in(call.request, known.schema):
            return self._refuse(call, InvalidWrite.at(provisional.REFUSAL))  # Milvus would take it
        request = mutations.request_of(lane, call.request)
        while True:
            with suppress(SchemaChanged):
                return await self._act(call, lane, request, await self._judge(call, lane, request))

    async def _judge(self, call: Call, lane: str, request: Request) -> Judgement:
        judgement = await self._judge_by_schema(call, lane, request)
        collection = judgement.prepared.collection if isinstance(judgement, Valid) else None
        what = await self._access.why_not_queueable(call, lane, collection) if collection else None
        return NotQueueable(what) if what else judgement

    async def _judge_by_schema(self, call: Call, lane: str, request: Request) -> Judgement:
        """By the cached one, unless there is none or it finds fault with the write's values."""
        match judgement := await self._judge_by_cache(call, lane, request):
            case Valid() | NotQueueable(by_its_values=False):
                return judgement
        if self._link.away:
            return judgement
        try:
            await self._validator.fetch_schema(lane, call.share_of_patience_s())
        except InvalidWrite as error:
            return Invalid(stripped(error))
        return await self._judge_by_cache(call, lane, request)

    async def _judge_by_cache(self, call: Call, lane: str, request: Request) -> Judgement:
        if (collection := self._catalog.known(lane)) is None:
            what = f"a write to {lane}, which the daemon has never seen"
            return NotQueueable(what, by_its_values=True)
        server, auto_id = self._link.server, self._live.settings.port.queue_auto_id
        return await self._decode(call, partial(judge, call, request, collection, server, auto_id))

    async def _decode(self, call: Call, work: Callable[[], T]) -> T:
        if call.size < LARGE_BYTES:
            return work()
        async with self._admission.admit(call.size):
            return await self._workers.run(work)

    async def _act(self, call: Call, lane: str, request: Request, judgement: Judgement) -> bytes:
        if isinstance(judgement, NotQueueable):
            self._note_unqueueable(call, lane, judgement.what)
        is_sure = isinstance(judgement, Valid) and judgement.sure
        asks_milvus = not (is_sure or call.may_have_landed or self._senders.of(lane).held_up)
        if asks_milvus and (reply := await self._write_through(call, lane, request, judgement)):
            return reply
        match judgement:
            case Valid():
                return await self._queue(call, request, judgement)
            case Invalid():
                return self._refuse(call, judgement.error)
            case NotQueueable():
                why = f"This is {judgement.what}: it needs Milvus's answer."
                raise self._advice.degraded(call.method, lane, why)

    def _note_unqueueable(self, call: Call, lane: str, what: str) -> None:
        """`check` speaks of `auto_id` for the whole collection, and by the present settings."""
        if (known := self._catalog.known(lane)) and not known.schema.auto_id:
            self._recent.note(lane, call.method, what, lambda: f"it is {what}")

    async def _write_through(
        self, call: Call, lane: str, request: Request, judgement: Judgement
    ) -> bytes | None:
        """None if Milvus does not answer in time, and the daemon's own judgement can stand."""
        has_fallback = not isinstance(judgement, NotQueueable)
        wait_s = (
            min(call.patience_s(), timeouts.WRITE_THROUGH_WAIT_S)
            if has_fallback
            else call.patience_s()
        )
        # Queueing a write that may have landed is safe only if a second delivery changes nothing.
        repeatable = isinstance(judgement, Valid) and not mutations.makes_keys(
            call.method, judgement.prepared.collection
        )
        try:
            if isinstance(judgement, Valid):
                prepared = judgement.prepared
                if prepared.filter and call.request.expr_template_values and not call.send:
                    call.payload = mutations.without_templates(call.request, self._link.server)
            else:
                await self._earlier_writes.require_schema(call.method, lane, wait_s)
                collection = self._catalog.known(lane)
                prepared = await self._decode(call, partial(for_history, call, request, collection))
            answer = await self._through.in_its_turn(
                call, request, prepared, min(wait_s, call.patience_s()), repeatable=repeatable
            )
        except (MilvusAway, QueueFull, Overloaded):
            if has_fallback:
                return None
            raise
        except Fault as fault:
            if has_fallback and fault.transport and (fault.unapplied or repeatable):
                return None
            self._relay.raise_if_repeatable(call, fault)
            raise
        if answer and answer.fault:
            self._intake.refusals.note(InvalidWrite.at(answer.fault.reason), lane)
        return answer.reply if answer else None

    async def _queue(self, call: Call, request: Request, valid: Valid) -> bytes:
        if valid.prepared.filter:
            wait_s = min(call.share_of_patience_s(), timeouts.VALIDATION_WAIT_S)
            try:
                await self._validator.try_filter(valid.prepared, request.namespace, wait_s)
            except InvalidWrite as error:
                return self._refuse(call, error)
        try:
            await self._intake.accept(
                Submission(request, call.size, call.is_awaited, prepared=valid.prepared)
            )
        except (asyncio.CancelledError, OutcomeUnknown):
            call.may_have_landed = True  # it may be in the journal
            raise
        return valid.acknowledgement

    def _refuse(self, call: Call, error: InvalidWrite) -> bytes:
        self._intake.refusals.note(error, call.request.collection_name)
        if call.may_have_landed:
            raise OutcomeUnknown(f"{MAY_HAVE_LANDED} It cannot be queued: {error}.")
        return bytes(mutations.refusal(error).SerializeToString())
