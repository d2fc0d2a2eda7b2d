"""Calls that change collections: fenced off from queued writes, and followed by the catalog."""

from contextlib import AsyncExitStack

from milvus_queue.listeners.port import relay
from milvus_queue.listeners.port.call import PortCall
from milvus_queue.milvus.consistency import Delivered
from milvus_queue.milvus.faults import from_status
from milvus_queue.milvus.proto import common
from milvus_queue.queue.queue import Queue

_REMOVALS = frozenset({"DropCollection", "RenameCollection", "DropAlias", "AlterAlias"})
_RELEASES = frozenset({"ReleaseCollection", "ReleasePartitions"})
# These would redirect, revive, invalidate or strand a queued write, so none may be queued.
_FENCED = frozenset(
    {*_REMOVALS, *_RELEASES, "TruncateCollection", "DropPartition", "DropNamespace", "CreateAlias"}
    | {"AlterCollection", "AlterCollectionField", "AlterCollectionSchema"}
    | {"AddCollectionField", "AddCollectionStructField", "AddCollectionFunction"}
    | {"AlterCollectionFunction", "DropCollectionFunction"}
)
# The rest only change what the catalog holds.
METHODS = _FENCED | frozenset(
    {"CreateCollection", "CreatePartition", "CreateIndex", "AlterIndex", "DropIndex"}
    | {"LoadCollection", "LoadPartitions", "CreateDatabase", "DropDatabase", "RestoreSnapshot"}
)


async def change(queue: Queue, call: PortCall) -> bytes:
    parts, lanes = queue.parts, call.lanes()
    async with AsyncExitStack() as held:
        if call.method in _FENCED:
            await _fence(queue, call, lanes, held)
        elif parts.link.server.lite and lanes:  # Lite takes one change at a time
            await held.enter_async_context(parts.turn(lanes[0]))
        # Once sent it is seen through, or the catalog would miss the change.
        reply = await relay.to_the_end(_send(queue, call, lanes))
    queue.drain.retry_now()
    return reply


async def _fence(queue: Queue, call: PortCall, lanes: list[str], held: AsyncExitStack) -> None:
    """Deliver what is queued for these collections, and hold new writes until `held` ends."""
    parts, reads = queue.parts, queue.reads
    # Writes to a collection that does not exist cannot be waited for.
    present = [lane for lane in lanes if not reads.is_missing(lane)]
    await reads.catch_up(call.method, present, call.wait_s())  # most of it, with no hold
    # Always taken in one order, so that two fences cannot wait for each other.
    real = sorted(set(map(parts.catalog.real, present)))
    for lane in sorted({*lanes, *real}):
        await held.enter_async_context(parts.gates.take(lane))
    await parts.committer.settle()
    await reads.catch_up(call.method, real, call.wait_s())
    for lane in real:
        await held.enter_async_context(relay.quiet_turn(queue, call, lane))


async def _send(queue: Queue, call: PortCall, lanes: list[str]) -> bytes:
    try:
        reply = await relay.send(queue, call, holding=True)
        await queue.parts.sync_milvus()
        if call.method in _REMOVALS | _RELEASES and lanes and _succeeded(reply):
            _forget(queue, call.method, lanes)
        return reply
    finally:
        if not lanes or call.method in ("RenameCollection", "RestoreSnapshot"):
            queue.keeper.sweep_soon()  # it has changed names that are not among `lanes`
        await queue.keeper.changed_in_milvus(lanes)


def _succeeded(reply: bytes) -> bool:
    return not from_status(common.Status.FromString(reply), lite=False)


def _forget(queue: Queue, method: str, lanes: list[str]) -> None:
    """What is now untrue goes at once, in case Milvus dies before it can be asked again."""
    catalog = queue.parts.catalog
    if method in _REMOVALS:
        catalog.outdate(lanes[-1:] if "Alias" in method else lanes)
    elif known := catalog.known(lanes[0]):
        known.loaded = False
    if method == "RenameCollection":  # reads of the new name are owed the writes to the old
        queue.drain.delivered[lanes[-1]] = Delivered(0, queue.parts.now())
