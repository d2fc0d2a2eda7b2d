"""Calls that change nothing: what each waits for, and which are answered in an outage."""

from dataclasses import dataclass, replace
from functools import partial

from milvus_queue.delivery.senders import Senders
from milvus_queue.milvus import faults, methods, offline
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.link import Link, decode_reply
from milvus_queue.milvus.proto import Message
from milvus_queue.milvus.refresher import Refresher
from milvus_queue.proxy.access import Access
from milvus_queue.proxy.call import Call
from milvus_queue.proxy.relay import Relay
from milvus_queue.reads.read_your_writes import ReadYourWrites
from milvus_queue.reads.reads import ReadCall, Reads

MIRROR_HEADER = "milvus-queue-mirror-age"  # in seconds; only on a reply from the mirror


@dataclass(eq=False)
class Forwarder:
    _link: Link
    _catalog: Catalog
    _senders: Senders
    _refresher: Refresher
    _earlier_writes: ReadYourWrites
    _reads: Reads
    _access: Access
    _relay: Relay

    async def serve(self, call: Call) -> bytes:
        method = call.method
        if method in methods.READS and (lane := call.lane()):
            return await self._read(call, lane)
        if method in methods.AFTER_WRITES:
            everything = [
                sender.lane for sender in self._senders.with_work() if method == "FlushAll"
            ]
            for name in everything or call.lanes():
                await self._earlier_writes.resolve(method, name, call.wait_s())
                await self._earlier_writes.require_delivery(
                    method, name, call.wait_s(), call.size, call.seq
                )
        reply = await self._relay.send(call)
        if method == "DescribeCollection" and not call.opaque and (lane := call.lane()):
            await self._learn(lane, reply)
        return reply

    async def _read(self, call: Call, lane: str) -> bytes:
        def changed(request: Message) -> Call:
            payload = request.SerializeToString()
            return replace(call, payload=payload, timeout_s=call.remaining_s())

        read = ReadCall(
            call.method,
            call.method,
            lane,
            call.request,
            forward=lambda request: self._relay.send(call if request is None else changed(request)),
            ask=lambda request: self._relay.send(replace(changed(request), send=None)),
            wait_s=call.patience_s(),
            size=call.size,
            seq=call.seq,
            opaque=call.opaque,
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
            await self._refresher.changed_in_milvus([lane])

    def from_catalog(self, call: Call) -> bytes | None:
        """The reply that the catalog holds for a call that Milvus cannot answer now, if any."""
        if call.opaque or call.method not in offline.METHODS:
            return None
        reply = offline.answer(
            self._catalog,
            self._link.server,
            call.method,
            call.request,
            call.database,
            self._access.view(call),
        )
        return None if reply is None else bytes(reply.SerializeToString())
