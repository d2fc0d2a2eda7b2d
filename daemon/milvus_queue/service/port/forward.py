"""Calls that go on to Milvus as bytes, and what must happen before and after each kind."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from milvus_queue.core import records
from milvus_queue.core.errors import MilvusAway, OutcomeUnknown, Overloaded
from milvus_queue.milvus import offline, proto
from milvus_queue.milvus.consistency import Delivered
from milvus_queue.milvus.faults import NOT_FOUND, Fault, Outcome
from milvus_queue.service.port.call import PortCall
from milvus_queue.service.queue import Queue
from milvus_queue.service.reads import WAIT_SHARE

FENCE_WAIT_S = 600.0

READS = frozenset({"Query", "Search", "HybridSearch"})
# These act on the rows as they stand, so earlier writes must have arrived.
AFTER_WRITES = frozenset(
    {"Flush", "FlushAll", "GetCollectionStatistics", "GetPartitionStatistics", "GetNamespaceStats"}
    | {"CreateSnapshot", "Import"}
)
# These would redirect, revive, invalidate or strand a queued write, so none may be queued.
REMOVALS = frozenset({"DropCollection", "RenameCollection", "DropAlias", "AlterAlias"})
FENCED = REMOVALS | frozenset(
    {"TruncateCollection", "DropPartition", "DropNamespace", "CreateAlias"}
    | {"ReleaseCollection", "ReleasePartitions"}
    | {"AlterCollection", "AlterCollectionField", "AlterCollectionSchema"}
    | {"AddCollectionField", "AddCollectionStructField", "AddCollectionFunction"}
    | {"AlterCollectionFunction", "DropCollectionFunction"}
)
# These only change what the catalog holds.
CHANGES = frozenset(
    {"CreateCollection", "CreatePartition", "CreateIndex", "AlterIndex", "DropIndex"}
    | {"LoadCollection", "LoadPartitions", "CreateDatabase", "DropDatabase", "RestoreSnapshot"}
)


class Forwarder:
    """Raises `QueueError`, or a `Fault` whose gRPC status is the caller's to have."""

    def __init__(self, queue: Queue) -> None:
        self._queue, self._parts = queue, queue.parts

    async def forward(self, call: PortCall) -> bytes:
        try:
            await self._queue.reads.require_milvus(call.method, None)
            async with self._parts.reads.admit(len(call.payload)):
                return await self._by_kind(call)
        except (MilvusAway, Overloaded):
            if call.method in offline.METHODS and (reply := self._from_catalog(call)) is not None:
                return bytes(reply.SerializeToString())
            raise

    def _from_catalog(self, call: PortCall) -> proto.Message | None:
        catalog, server = self._parts.catalog, self._parts.link.server
        return offline.answer(
            catalog, server, call.method, call.request, call.database, call.lane()
        )

    async def _by_kind(self, call: PortCall) -> bytes:
        reads, method = self._queue.reads, call.method
        if method in READS and (lane := call.lane()):
            if await reads.prepare(method, lane, call.request, call.remaining_s()):
                call.payload = call.request.SerializeToString()
        elif method in AFTER_WRITES:
            lanes = list(self._parts.state.lanes) if method == "FlushAll" else self._named(call)
            await reads.catch_up(method, lanes, self._wait_s(call))
        elif method in FENCED or method in CHANGES:
            # Seen through even if the caller leaves, or the catalog would miss the change.
            return await _to_the_end(self._change(call))
        reply = await self._send(call)
        if method == "DescribeCollection":
            await self._learn(call, reply)
        return reply

    async def _send(self, call: PortCall) -> bytes:
        await self._queue.reads.require_milvus(call.method, None)
        path = proto.SERVICE + call.method
        try:
            return await self._parts.link.send(path, call.payload, call.remaining_s(), call.headers)
        except Fault as fault:
            if not fault.transport or fault.deadline_passed:
                raise
            acts = call.method in FENCED | CHANGES and not fault.unapplied
            why = f"Milvus gave no answer{', and may have acted on the call' * acts}."
            raise self._queue.advice.degraded(call.method, None, why) from fault

    async def _learn(self, call: PortCall, reply: bytes) -> None:
        """A client that has opened a collection must be able to write to it in an outage."""
        lane = call.lane()
        if lane and _succeeded(call, reply) != bool(self._parts.catalog.known(lane)):
            await self._queue.keeper.changed_in_milvus([lane])

    def _named(self, call: PortCall) -> list[str]:
        request = call.request
        if call.method == "RenameCollection":
            lanes = [call.lane(request.oldName), call.lane(request.newName, request.newDBName)]
        else:
            names = [*getattr(request, "collection_names", ()), getattr(request, "alias", "")]
            lanes = [call.lane(), *map(call.lane, names)]
        return [lane for lane in lanes if lane]

    def _wait_s(self, call: PortCall) -> float:
        remaining_s = call.remaining_s()
        return FENCE_WAIT_S if remaining_s is None else min(remaining_s * WAIT_SHARE, FENCE_WAIT_S)

    async def _change(self, call: PortCall) -> bytes:
        parts, keeper, lanes = self._parts, self._queue.keeper, self._named(call)
        async with AsyncExitStack() as stack:
            if call.method in FENCED:
                await stack.enter_async_context(self._fence(call, lanes))
            elif parts.link.server.lite and lanes:  # Lite takes one change at a time
                await stack.enter_async_context(parts.sending.take(parts.catalog.real(lanes[0])))
            try:
                reply = await self._send(call)
                await parts.sync_milvus()
                if _succeeded(call, reply):
                    self._forget(call, lanes)
            finally:
                await keeper.changed_in_milvus(lanes)
        self._queue.drain.retry_now()
        return reply

    def _forget(self, call: PortCall, lanes: list[str]) -> None:
        """What is now untrue goes at once, in case Milvus dies before it can be asked again."""
        catalog = self._parts.catalog
        if call.method in REMOVALS:
            catalog.outdate(lanes[-1:] if "Alias" in call.method else lanes)
        elif call.method.startswith("Release") and lanes and (known := catalog.known(lanes[0])):
            known.loaded = False
        if call.method == "RenameCollection" or not lanes:
            self._queue.keeper.sweep_soon()

    @asynccontextmanager
    async def _fence(self, call: PortCall, lanes: list[str]) -> AsyncIterator[None]:
        """Deliver what is queued for these collections, and hold new writes until the end."""
        parts, reads = self._parts, self._queue.reads
        # Writes to a collection that does not exist cannot be waited for.
        existing = sorted({parts.catalog.real(lane) for lane in lanes if not self._missing(lane)})
        await reads.catch_up(call.method, existing, self._wait_s(call))  # most of it, with no hold
        async with AsyncExitStack() as stack:
            for lane in sorted({*lanes, *existing}):
                await stack.enter_async_context(parts.gates.take(lane))
            await parts.committer.settle()
            await reads.catch_up(call.method, existing, self._wait_s(call))
            for lane in existing:
                await stack.enter_async_context(self._quiet_turn(call, lane))
            if call.context.done():
                raise Overloaded(f"{call.method} was not sent: its caller stopped waiting")
            yield

    def _missing(self, lane: str) -> bool:
        courier = self._queue.drain.couriers.get(lane)
        return bool(courier and courier.fault and courier.fault.code in NOT_FOUND)

    @asynccontextmanager
    async def _quiet_turn(self, call: PortCall, lane: str) -> AsyncIterator[None]:
        async with self._queue.drain.quiet_turn(lane, self._wait_s(call)) as quiet:
            if not quiet:
                raise self._queue.advice.degraded(call.method, lane)
            yield

    async def forward_write(self, call: PortCall, lane: str, what: str) -> bytes:
        """A write that cannot be journaled goes after those that were, as the one in flight."""
        parts, reads = self._parts, self._queue.reads
        if parts.link.away or self._queue.drain.is_paused(lane):
            why = f"This is {what}: it needs Milvus's answer, so it was not queued."
            raise self._queue.advice.degraded(call.method, lane, why)
        async with parts.reads.admit(len(call.payload)):
            await reads.catch_up(call.method, [lane], self._wait_s(call))
            async with self._quiet_turn(call, lane):
                return await _to_the_end(self._send_write(call, parts.catalog.real(lane)))

    async def _send_write(self, call: PortCall, lane: str) -> bytes:
        parts, drain = self._parts, self._queue.drain
        await parts.committer.record(records.begin(lane, 0, once=False))
        late = False
        try:
            reply = await self._send(call)
            await parts.sync_milvus()
        except (Fault, MilvusAway) as error:
            fault = error if isinstance(error, Fault) else error.__cause__
            if not isinstance(fault, Fault) or not fault.transport or fault.unapplied:
                raise
            late = fault.outcome == Outcome.TIMED_OUT
            raise OutcomeUnknown("Milvus gave no answer, and may have taken the write") from None
        finally:
            drain.courier(lane).late_since = parts.now()
            await parts.committer.record(records.end(lane, late=late))
        timestamp = proto.reply_type(call.method).FromString(reply).timestamp
        if timestamp:
            drain.delivered[lane] = Delivered(timestamp, parts.now())
        return reply


def _succeeded(call: PortCall, reply: bytes) -> bool:
    status = proto.status_of(proto.reply_type(call.method).FromString(reply))
    return not (status.code or status.error_code)


async def _to_the_end(work: Coroutine[Any, Any, bytes]) -> bytes:
    """Finish `work` even if the caller goes away, and keep what the caller holds until then."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise
