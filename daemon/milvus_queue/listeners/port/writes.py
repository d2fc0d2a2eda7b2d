"""Insert, Upsert and Delete: into the journal by the same way as the socket's."""

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import Op, Request, lane_of
from milvus_queue.listeners.port import unjournaled
from milvus_queue.listeners.port.call import PortCall
from milvus_queue.milvus import mutations, proto
from milvus_queue.milvus.catalog import Collection
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.queue.checking import Items
from milvus_queue.queue.queue import Queue


async def write(queue: Queue, call: PortCall) -> bytes:
    message, reply = call.request, None
    name, server = message.collection_name, queue.parts.link.server

    def decode(collection: Collection | None) -> Items:
        nonlocal reply
        if collection is None:
            why = f"The daemon has never seen {name}, so it cannot check the write."
            raise queue.advice.degraded(call.method, None, why)
        op, items = mutations.decode(call.method, message, collection, server)
        reply = op, items, collection.schema.key
        return op, items, None

    # The op is not known until the message is decoded against the schema.
    namespace = proto.namespace_of(message)
    request = Request(call.database, name, Op.UPSERT, message.partition_name, namespace)
    try:
        lane = lane_of(call.database, name)
        if (known := queue.parts.catalog.known(lane)) and not server.wants_token:
            # The intake would fetch the schema afresh for each one, as it does before a refusal.
            mutations.require_journalable(call.method, message, known)
        await queue.intake.accept(request, len(call.payload), decode)
    except InvalidWrite as error:
        return bytes(mutations.refusal(error).SerializeToString())
    except Unsupported as what:
        return await unjournaled.write(queue, call, lane, str(what))
    assert reply is not None
    answer = mutations.acknowledgement(call.method, *reply, server)
    return bytes(answer.SerializeToString())
