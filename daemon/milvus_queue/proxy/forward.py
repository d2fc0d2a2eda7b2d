"""Calls that change nothing: what each waits for, and which are answered in an outage."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from milvus_queue.concurrency.signals import now
from milvus_queue.concurrency.tasks import to_the_end
from milvus_queue.core.errors import MilvusAway, Overloaded
from milvus_queue.delivery.senders import Senders
from milvus_queue.milvus import faults, methods, offline, proto
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.columns import COUNT, count_in
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link, decode_reply
from milvus_queue.milvus.proto import Message
from milvus_queue.milvus.refresher import Refresher
from milvus_queue.proxy.access import Access
from milvus_queue.proxy.call import Call, Send
from milvus_queue.proxy.relay import Relay
from milvus_queue.reads.read_your_writes import ReadYourWrites
from milvus_queue.reads.reads import ReadCall, Reads
from milvus_queue.reads.recent import RecentCalls
from milvus_queue.store.ledger import Ledger

MIRROR_HEADER = "milvus-queue-mirror-age"  # in seconds; only on a reply from the mirror
# `check` names none of these: they are answered in an outage, or are meant to fail in one.
_FINE_IN_AN_OUTAGE = offline.METHODS | methods.STATISTICS | methods.HEALTH
_TIMESTAMP_WINDOW_S = 5.0  # pymilvus asks for a timestamp straight after a CreateIndex


@dataclass(eq=False)
class Forwarder:
    _ledger: Ledger
    _link: Link
    _catalog: Catalog
    _senders: Senders
    _refresher: Refresher
    _earlier_writes: ReadYourWrites
    _reads: Reads
    _access: Access
    _relay: Relay
    _recent: RecentCalls
    _timestamps_until: float = 0.0

    async def serve(self, call: Call) -> bytes:
        method = call.method
        self._catalog.note_use()
        if method in methods.READS and (lane := call.lane()):
            return await self._read(call, lane)
        if method in methods.AFTER_WRITES:
            senders = self._senders.with_work() if method == "FlushAll" else []
            for name in [sender.lane for sender in senders] or call.lanes():
                await self._await_earlier_writes(call, name)
        if self._link.server.dialect.needs_locks and not methods.is_read_only(method):
            # Lite goes on with a call whose caller has gone, so the lock must outlast the caller.
            reply = await to_the_end(self._relay.send(call, blocks_others=True))
        else:
            reply = await self._relay.send(call)
        if method in proto.METHODS and method not in _FINE_IN_AN_OUTAGE:
            self._recent.note(call.lane() or "", method, None, lambda: "only Milvus can answer it")
        if method == "DescribeCollection" and not call.opaque and (lane := call.lane()):
            await self._learn(lane, reply)
        return reply

    async def _await_earlier_writes(self, call: Call, name: str) -> None:
        await self._earlier_writes.resolve(call.method, name, call.wait_s())
        try:
            await self._earlier_writes.require_delivery(
                call.method, name, call.wait_s(), call.size, call.seq
            )
        except MilvusAway:
            # What a pause keeps back is on disk already, and Milvus can flush the rest.
            is_paused = self._senders.of(name).paused
            if not (call.method in methods.FLUSHES and is_paused and self._is_durable()):
                raise

    def _is_durable(self) -> bool:
        return self._ledger.journal.durable or not self._ledger.state.pending

    async def _read(self, call: Call, lane: str) -> bytes:
        def changed(request: Message, send: Send | None) -> Call:
            """The overlay asks for each search of a hybrid one by itself."""
            method = proto.method_of(request)
            payload, timeout_s = request.SerializeToString(), call.remaining_s()
            sent = Call(method, payload, call.headers, timeout_s, send, call.opaque, call.size)
            sent.request = request
            return sent

        read = ReadCall(
            call.method,
            call.method,
            lane,
            call.request,
            forward=lambda request: self._relay.send(
                call if request is None else changed(request, call.send)
            ),
            ask=lambda request: self._relay.send(changed(request, None)),
            wait_s=call.patience_s(),
            size=call.size,
            seq=call.seq,
            opaque=call.opaque,
            by_rest=call.send is not None,
            has_right=partial(self._access.was_seen_to_hold, call, lane),
        )
        reply, mirror_age_s = await self._reads.serve(read)
        if mirror_age_s is not None:
            call.reply_headers.append((MIRROR_HEADER, f"{mirror_age_s:.3f}"))
        return reply

    async def _learn(self, lane: str, reply: bytes) -> None:
        """A client must be able to write in an outage to the collection as it last saw it."""
        described, known = decode_reply("DescribeCollection", reply), self._catalog.known(lane)
        if fault := self._link.fault_in(described):
            news = bool(known) and fault.code in faults.NOT_FOUND
        else:
            news = not (known and known.is_described_by(described))
        if news:
            self._catalog.outdate([lane])
            await self._refresher.look_again([lane])

    async def substitute(self, call: Call) -> bytes | None:
        """The daemon's own reply to a call that Milvus cannot answer now, if it has one."""
        if call.opaque:
            return None
        if call.method in methods.STATISTICS:
            return await self._counted(call)
        return self._from_catalog(call) if self._may_answer(call) else None

    async def _counted(self, call: Call) -> bytes | None:
        """Statistics from a `count(*)`, which the overlay or the mirror can answer."""
        asked = call.request
        query = proto.milvus.QueryRequest(
            db_name=asked.db_name,
            collection_name=asked.collection_name,
            partition_names=[asked.partition_name] if hasattr(asked, "partition_name") else [],
            output_fields=[COUNT],
            use_default_consistency=True,
        )
        count = Call("Query", query.SerializeToString(), call.headers, call.remaining_s())
        count.seq = call.seq
        if not ((lane := call.lane()) and self._access.was_seen_to_hold(count, lane)):
            return None
        # A refusal of the query is no answer to the call that was made, so that call is held.
        with suppress(MilvusAway, Overloaded, Fault):
            counted = decode_reply("Query", await self._read(count, lane))
            if not self._link.fault_in(counted):
                call.reply_headers += count.reply_headers
                stats = proto.pairs(row_count=count_in(counted))
                reply = proto.reply_type(call.method)(status={}, stats=stats)
                return bytes(reply.SerializeToString())
        return None

    def _may_answer(self, call: Call) -> bool:
        match call.method:
            case "Flush":  # a Milvus that is only slow or busy is waited for
                is_safe = not self._link.up and self._is_durable()
                return is_safe and self._access.was_seen_to_write(call)
            case "CreateIndex":
                return self._access.was_seen_to_write(call)
            case "AllocTimestamp":  # any other caller needs a real one, so it waits for Milvus
                return now() < self._timestamps_until
        return call.method in offline.METHODS

    def _from_catalog(self, call: Call) -> bytes | None:
        reply = offline.answer(
            self._catalog,
            self._link.server,
            call.method,
            call.request,
            call.database,
            self._access.view(call),
        )
        if reply is not None and call.method == "CreateIndex":
            self._timestamps_until = now() + _TIMESTAMP_WINDOW_S
        return None if reply is None else bytes(reply.SerializeToString())
