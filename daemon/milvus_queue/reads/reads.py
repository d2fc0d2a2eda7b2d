"""Where a read gets its answer. Each way sees every write that was acknowledged before the read.

Milvus answers if it can include the pending writes, by their delivery or through the overlay.
Otherwise the mirror answers, if it can. Otherwise the read is degraded, and the port holds it.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import NamedTuple

from milvus_queue.concurrency.admission import Admission
from milvus_queue.concurrency.signals import now
from milvus_queue.core import timeouts
from milvus_queue.core.errors import InvalidWrite, MilvusAway
from milvus_queue.core.ops import Key
from milvus_queue.delivery.advice import Advice
from milvus_queue.delivery.senders import Senders
from milvus_queue.milvus import consistency, mutations, provisional
from milvus_queue.milvus.away import answer_within, unless_away
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link, decode_reply
from milvus_queue.milvus.proto import Message, copy_of, method_of
from milvus_queue.reads.evaluator import questions
from milvus_queue.reads.evaluator.options import Malformed
from milvus_queue.reads.evaluator.rows import Inexact
from milvus_queue.reads.mirror import lookup
from milvus_queue.reads.mirror.lookout import Reply
from milvus_queue.reads.mirror.manager import Mirrors
from milvus_queue.reads.mirror.mirror import Mirror
from milvus_queue.reads.mirror.store import MirrorDamaged
from milvus_queue.reads.overlay import Overlay
from milvus_queue.reads.read_your_writes import ReadYourWrites
from milvus_queue.reads.recent import RecentCalls
from milvus_queue.reads.snapshots import Snapshots

DELIVERY_WAIT_S = 0.5  # for a collection that is moving, if the overlay would be slow
_BY_OPERATORS = ("ids", "count")  # the operations behind commands, which are no agent's
_NOTED_BYTES = 128 << 10  # a larger request is not kept for `check`
_COMPARED_BYTES = 16 << 10  # a filter that leaves out more pending keys is slow to read again


@dataclass
class ReadCall:
    operation: str  # as the caller knows it
    method: str
    name: str  # a collection's lane, or an alias's
    request: Message
    # Gives the caller Milvus's reply to this request or, for None, to the caller's own.
    forward: Callable[[Message | None], Awaitable[bytes]]
    ask: Callable[[Message], Awaitable[bytes]]  # likewise, but the reply is for the daemon to read
    wait_s: float
    size: int
    seq: int  # it must see the writes up to this record
    opaque: bool = False  # the request holds only names, so only Milvus can answer
    by_rest: bool = False  # so Milvus's own response is better than one that the daemon words
    has_right: Callable[[], bool] = lambda: True  # Milvus was seen to allow the caller such a read


class Served(NamedTuple):
    reply: bytes
    mirror_age_s: float | None = None  # only for a reply from the mirror


class _Declined(Exception):
    """The mirror answers no such caller, or none at present. The message says why."""


@dataclass(eq=False)
class Reads:
    _link: Link
    _catalog: Catalog
    _senders: Senders
    _earlier_writes: ReadYourWrites
    _snapshots: Snapshots
    _overlay: Overlay
    _mirrors: Mirrors
    _admission: Admission
    _advice: Advice
    _recent: RecentCalls
    from_mirror: int = 0

    async def serve(self, call: ReadCall) -> Served:
        """Raises `MilvusAway`, `Overloaded`, and whatever `forward` and `ask` do."""
        link, deadline = self._link, now() + min(call.wait_s, timeouts.READ_WAIT_S)
        if present := consistency.without_snapshot(call.request):
            forward = call.forward
            call.request, call.forward = present, lambda changed: forward(changed or present)
        mirror = self._mirrors.note_use(call.name)
        known = None if call.opaque else self._catalog.known(call.name)
        if call.operation not in _BY_OPERATORS and call.size <= _NOTED_BYTES:
            obstacle = partial(self._obstacle, call.name, call.method, call.request, call.opaque)
            self._recent.note(call.name, call.method, questions.kind_of(call.request), obstacle)
        if known and (keys := mutations.provisional_keys_in(call.request, known.schema)):
            return await self._by_provisional_keys(call, keys, mirror, deadline)
        may_fill = link.up and self._senders.of(call.name).held_up  # so the read may wait for that
        is_of_use = mirror and mirror.may_answer and (mirror.has_rows or may_fill)
        if not is_of_use or consistency.is_strong(call.request):
            return Served(await self._with_milvus(call, deadline))
        try:
            return Served(await unless_away(link, partial(self._with_milvus, call, deadline)))
        except (MilvusAway, Fault) as failure:
            # After a broken connection, the next probe tells whether Milvus is away.
            await link.changed.until(lambda: link.up or link.away, max(deadline - now(), 0))
            is_held_up = isinstance(failure, MilvusAway) and self._senders.of(call.name).held_up
            since = getattr(failure, "recovering_since", None)
            # The attempt may have shown that the name now means another collection.
            if not ((link.away or since or is_held_up) and (mirror := self._mirrors.of(call.name))):
                raise
        try:
            return await self._from_mirror(call, mirror, deadline)
        except MirrorDamaged:
            why = "Its mirror is damaged, and will be built again."
        except lookup.InDoubt:
            why = "Its mirror is stale in rows that the read needs."
        except _Declined as declined:
            why = str(declined)
        except Inexact as obstacle:
            why = f"Its mirror cannot answer this read exactly: {obstacle}."
        error = self._degraded(call, why)
        error.recovering_since = since
        raise error

    async def _by_provisional_keys(
        self, call: ReadCall, keys: list[Key], mirror: Mirror | None, deadline: float
    ) -> Served:
        """Milvus would misread such a key, so the mirror answers while its row is pending."""
        why = ""
        try:
            if consistency.is_strong(call.request):
                raise _Declined("The mirror answers no read that asks for Strong.")
            if mirror and (collection := self._catalog.known(call.name)):
                served = await self._from_mirror(call, mirror, deadline)
                snapshot = await self._snapshots.take(collection)
                if snapshot.pending.known.keys() >= {*keys}:
                    return served
        except (MirrorDamaged, Inexact, _Declined) as obstacle:
            why = f". Only the mirror can read by it, and it declined: {obstacle}"
        refusal = mutations.refusal(InvalidWrite.at(provisional.REFUSAL + why), call.method)
        return Served(refusal.SerializeToString())

    def _obstacle(self, name: str, method: str, request: Message, is_opaque: bool) -> str | None:
        """Why a ready mirror would not answer such a read, whatever its rows."""
        if is_opaque:
            return "it has an option that the daemon cannot read"
        if consistency.is_strong(request):
            return "it asks for the consistency level Strong"
        try:
            if collection := self._catalog.known(name):
                lookup.answerable(method, request, collection, self._link.server)
        except Malformed:
            return None  # it fails with Milvus there too
        except Inexact as why:
            return str(why)
        return None

    def _degraded(self, call: ReadCall, why: str) -> MilvusAway:
        return self._advice.degraded(call.operation, call.name, why)

    async def _with_milvus(self, call: ReadCall, deadline: float) -> bytes:
        earlier_writes, name, seq = self._earlier_writes, call.name, call.seq
        await earlier_writes.until_readable(call.operation, name)
        if consistency.skips_wait(call.request):
            return await call.forward(None)
        await earlier_writes.resolve(call.operation, name, deadline - now())
        sender = self._senders.of(name)
        if call.opaque or not sender.behind(seq):
            return await self._after_delivery(call, deadline)
        if not sender.fault and (
            call.by_rest or not await self._overlay.is_quick(call.request, name)
        ):
            wait_s = min(DELIVERY_WAIT_S, (deadline - now()) / 4)
            await earlier_writes.delivery(name, wait_s, call.size, seq)
        collection = self._catalog.known(name)
        if not (collection and self._senders.of(name).behind(seq)):
            return await self._after_delivery(call, deadline)
        # A search needs its index's metric, and anyone may have loaded a released partition.
        if collection.released or not (call.method == "Query" or collection.indexes):
            with suppress(Fault):
                refresh = self._catalog.refresh(collection.lane, quick=True)
                collection = await answer_within(deadline - now(), refresh)
        return await self._without_waiting(call, collection, deadline)

    async def _after_delivery(self, call: ReadCall, deadline: float) -> bytes:
        await self._earlier_writes.require_delivery(
            call.operation, call.name, deadline - now(), call.size, call.seq
        )
        reply = await call.forward(self._seeing_deliveries(call.name, call.request))
        self._show_to_mirror(call, Reply(call.method, call.request, reply), call.seq)
        return reply

    def _show_to_mirror(self, call: ReadCall, seen: Reply, since: int) -> None:
        """Milvus's reply has the writes up to `since`, and may show another writer."""
        # An iterator's later pages show an earlier time, which would look like another writer.
        is_present = not (call.opaque or consistency.is_iterator(call.request))
        if (mirror := self._mirrors.note_use(call.name)) and is_present:
            mirror.note_reply(since, seen)

    def _seeing_deliveries(self, name: str, request: Message) -> Message | None:
        """A copy whose consistency covers what has been delivered, or None if none is needed."""
        collection = self._catalog.known(name)
        if self._link.server.dialect.has_one_view or collection is None:
            return None  # nothing has been delivered to a collection that the catalog lacks
        default, request = collection.described.consistency_level, copy_of(request)
        delivered = self._senders.of(name).delivered
        return request if consistency.include(request, default, delivered, now()) else None

    async def _without_waiting(
        self, call: ReadCall, collection: Collection, deadline: float
    ) -> bytes:
        method, request, overlay = call.method, call.request, self._overlay

        async def ask(changed: Message) -> bytes:
            return await call.ask(self._seeing_deliveries(call.name, changed) or changed)

        async def ask_for_part(part: Message, pending_keys: set[Key]) -> bytes:
            since = min((self._senders.of(call.name).first_pending or inf) - 1, call.seq)
            seen = Reply(method_of(part), part, await ask(part), pending_keys)
            if part.ByteSize() <= _COMPARED_BYTES:
                self._show_to_mirror(call, seen, int(since))
            return seen.reply

        try:
            question = await overlay.decode(method, request, collection, call.size)
            return await overlay.merged(method, request, question, ask_for_part, call.has_right)
        except Malformed as why:
            obstacle = str(why)
            # Milvus's refusal is the answer, whatever is pending.
            if self._link.fault_in(decode_reply(method, reply := await ask(request))):
                return reply
        except Inexact as why:
            obstacle = str(why)
        if (fault := self._senders.of(call.name).fault) and fault.may_be_recovery:
            await ask(request)  # which raises if Milvus cannot serve the collection at all
        if not call.has_right():
            obstacle = "see `milvus-queue status`"  # the true one may quote what is pending
            if self._link.fault_in(decode_reply(method, reply := await ask(request))):
                return reply
            call.has_right = lambda: True  # Milvus has just allowed this very read
        try:
            return await self._after_delivery(call, deadline)
        except MilvusAway as away:
            detail = f"The pending writes cannot be merged into this read: {obstacle}."
            raise MilvusAway(f"{away} {detail}", **vars(away)) from None

    async def _from_mirror(self, call: ReadCall, mirror: Mirror, deadline: float) -> Served:
        if not call.has_right():
            raise _Declined(f"This token has not been seen to hold {call.method} on it.")
        if self._link.up:
            await mirror.await_first_copy(deadline - now())
        while follower := await mirror.caught_up(deadline - now()):
            if not mirror.may_answer:
                raise _Declined(
                    "It has another writer, so only a mirror named in [mirror] collections answers."
                )
            if not (collection := follower.collection).loaded:
                raise _Declined("The collection is not loaded.")
            if call.opaque:
                raise Inexact("the daemon cannot read the request")
            async with self._admission.admit(call.size):
                snapshot = await self._snapshots.take(collection)
                if follower.lookout.ahead_until >= snapshot.pending.first_keyless:
                    raise Inexact("it may already have pending rows under their real keys")
                # Nothing yields from here until the wait for the store, which serves in order.
                if (
                    follower.whole
                    and not follower.behind
                    and self._snapshots.is_unsettled(snapshot)
                ):
                    age_s, server = mirror.age_s(), self._link.server
                    work = partial(lookup.answer, call.method, call.request, snapshot, server)
                    reply = await follower.read(work)
                    self.from_mirror += 1
                    return Served(reply, age_s)
        reason = f"; {mirror.reason}" if mirror.reason else ""
        raise _Declined(f"Its mirror is not ready (state: {mirror.state}{reason}).")
