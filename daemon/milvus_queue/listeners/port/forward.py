"""Calls that are not writes: what each waits for, and which are answered in an outage."""

from milvus_queue.core.errors import MilvusAway, Overloaded
from milvus_queue.listeners.port import changes, relay
from milvus_queue.listeners.port.call import PortCall
from milvus_queue.milvus import faults, offline
from milvus_queue.milvus.proto import milvus
from milvus_queue.queue.queue import Queue

_READS = frozenset({"Query", "Search", "HybridSearch"})
# These act on the rows as they stand, so earlier writes must have arrived.
_AFTER_WRITES = frozenset(
    {"Flush", "FlushAll", "GetCollectionStatistics", "GetPartitionStatistics", "GetNamespaceStats"}
    | {"CreateSnapshot", "Import"}
)


async def forward(queue: Queue, call: PortCall) -> bytes:
    parts = queue.parts
    try:
        await queue.reads.require_milvus(call.method, None)
        async with parts.reads.admit(len(call.payload)):
            return await _by_kind(queue, call)
    except (MilvusAway, Overloaded):
        if call.method not in offline.METHODS:
            raise
        reply = offline.answer(
            parts.catalog, parts.link.server, call.method, call.request, call.database, call.lane()
        )
        if reply is None:
            raise
        return bytes(reply.SerializeToString())


async def _by_kind(queue: Queue, call: PortCall) -> bytes:
    method = call.method
    if method in changes.METHODS:
        return await changes.change(queue, call)
    if method in _READS and (lane := call.lane()):
        if await queue.reads.prepare(method, lane, call.request, call.remaining_s()):
            call.payload = call.request.SerializeToString()
    elif method in _AFTER_WRITES:
        lanes = list(queue.parts.state.lanes) if method == "FlushAll" else call.lanes()
        await queue.reads.catch_up(method, lanes, call.wait_s())
    reply = await relay.send(queue, call)
    if method == "DescribeCollection" and (lane := call.lane()):
        await _learn(queue, lane, reply)
    return reply


async def _learn(queue: Queue, lane: str, reply: bytes) -> None:
    """A client must be able to write in an outage to the collection as it last saw it."""
    described = milvus.DescribeCollectionResponse.FromString(reply)
    known = queue.parts.catalog.known(lane)
    if fault := faults.from_status(described.status, lite=queue.parts.link.server.lite):
        news = bool(known) and fault.code in faults.NOT_FOUND
    else:
        news = not (known and known.is_described_by(described))
    if news:
        await queue.keeper.changed_in_milvus([lane])
