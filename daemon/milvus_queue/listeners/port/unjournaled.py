"""Writes whose caller needs Milvus's own answer, such as the ids that it makes."""

from milvus_queue.core import records
from milvus_queue.core.errors import MilvusAway, OutcomeUnknown
from milvus_queue.listeners.port import relay
from milvus_queue.listeners.port.call import PortCall
from milvus_queue.milvus.consistency import Delivered
from milvus_queue.milvus.faults import Fault, Outcome, from_status
from milvus_queue.milvus.proto import milvus
from milvus_queue.queue.queue import Queue


async def write(queue: Queue, call: PortCall, lane: str, what: str) -> bytes:
    """It goes after the writes that were journaled, as its lane's one write in flight."""
    parts = queue.parts
    if parts.link.away or queue.parts.is_paused(lane):
        why = f"This is {what}: it needs Milvus's answer, so it was not queued."
        raise queue.advice.degraded(call.method, lane, why)
    # It waits on Milvus as a read does, and must not use up the grants of journaled writes.
    async with parts.reads.admit(len(call.payload)):
        await queue.reads.catch_up(call.method, [lane], call.wait_s())
        real = parts.catalog.real(lane)
        async with relay.quiet_turn(queue, call, real):
            return await relay.to_the_end(_send(queue, call, real))


async def _send(queue: Queue, call: PortCall, lane: str) -> bytes:
    """Recorded as a pass is, so that no later write overtakes a call that may still land."""
    parts = queue.parts
    await parts.committer.record(records.begin(lane, 0, once=False))
    fault = None
    try:
        reply = await relay.send(queue, call, holding=True)
        result = milvus.MutationResult.FromString(reply)
        fault = from_status(result.status, lite=parts.link.server.lite)
        if result.timestamp:
            queue.drain.delivered[lane] = Delivered(result.timestamp, parts.now())
        await parts.sync_milvus()
        return reply
    except (Fault, MilvusAway) as error:
        cause = error if isinstance(error, Fault) else error.__cause__
        if not isinstance(cause, Fault) or not cause.transport or cause.unapplied:
            raise
        fault = cause
        raise OutcomeUnknown("Milvus gave no answer, and may have taken the write") from None
    finally:
        queue.drain.courier(lane).late_since = parts.now()
        late = bool(fault and fault.outcome == Outcome.TIMED_OUT)
        await parts.committer.record(records.end(lane, late=late))
