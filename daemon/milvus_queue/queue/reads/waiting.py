"""Reads that see earlier writes, or say that they cannot."""

import asyncio
from typing import Any

from milvus_queue.core.errors import InvalidRequest, InvalidWrite
from milvus_queue.milvus import consistency, faults
from milvus_queue.milvus.catalog import Collection
from milvus_queue.milvus.consistency import Delivered
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.milvus.proto import Message
from milvus_queue.milvus.reads import Read
from milvus_queue.queue.advice import Advice
from milvus_queue.queue.drain.scheduler import Drain
from milvus_queue.queue.keeper import LOOKUP_TIMEOUT_S, Keeper
from milvus_queue.queue.parts import Parts

READ_WAIT_S = 60.0
WAIT_SHARE = 0.9  # of a caller's deadline, which leaves time to tell it why


class Reads:
    def __init__(self, parts: Parts, drain: Drain, keeper: Keeper, advice: Advice) -> None:
        self._parts, self._drain, self._keeper, self._advice = parts, drain, keeper, advice

    async def require_milvus(self, operation: str, lane: str | None) -> None:
        if not await self._parts.link.worth_calling():
            raise self._advice.degraded(operation, lane)

    async def catch_up(self, operation: str, lanes: list[str], timeout_s: float) -> None:
        """Wait for the collections' earlier writes. Raises `MilvusAway` if they do not arrive."""
        await self.resolve(operation, lanes)
        busy = [name for lane in lanes for name in self._parts.lanes_of(lane)]
        if busy and not await self._drain.catch_up(busy, timeout_s):
            [lane, *_] = self._drain.behind(busy, self._parts.ledger.last)
            why = f"Earlier writes to {lane} are not delivered yet."
            raise self._advice.degraded(operation, lane, why)

    async def resolve(self, operation: str, lanes: list[str]) -> None:
        """Learn which names share a collection: aliases can be made and moved elsewhere.

        That includes the names that writes were accepted under while Milvus was away.
        """
        catalog = self._parts.catalog
        on_trust = [lane for lane in self._parts.state.lanes if not catalog.known(lane)]
        for lane in {*lanes, *(lane for lane in on_trust if not self.is_missing(lane))}:
            try:
                if lane in catalog.aliases:
                    await catalog.describe(lane, LOOKUP_TIMEOUT_S)
                elif lane not in catalog.collections:
                    await self._keeper.look_up(lane)
            except Fault as fault:
                if fault.outcome in (Outcome.UNREACHABLE, Outcome.TIMED_OUT):
                    raise self._failure(operation, lane, fault) from None

    def is_missing(self, lane: str) -> bool:
        """Whether the lane's writes are held because Milvus has no such collection."""
        courier = self._drain.couriers.get(lane)
        return bool(courier and courier.fault and courier.fault.code in faults.NOT_FOUND)

    async def prepare(
        self, operation: str, lane: str, request: Message, timeout_s: float | None
    ) -> bool:
        """Make a Query or a search see earlier writes. Returns whether `request` was changed."""
        parts = self._parts
        wait_s = READ_WAIT_S if timeout_s is None else min(timeout_s * WAIT_SHARE, READ_WAIT_S)
        await self.require_milvus(operation, lane)
        collection = parts.catalog.known(lane)
        if collection and collection.loaded and parts.catalog.reloading:
            await parts.changed.until(
                lambda: parts.link.away or not parts.catalog.reloading, wait_s
            )
            await self.require_milvus(operation, lane)
        if consistency.skips_wait(request):
            return False
        await self.catch_up(operation, [lane], wait_s)
        if parts.link.server.lite:
            return False  # it has one view, the latest
        if not (collection := parts.catalog.known(lane)):
            return False  # then nothing was delivered to it
        # What an earlier run of the daemon delivered, it delivered before this one started.
        unknown = Delivered(0, self._drain.started_at)
        delivered = self._drain.delivered.get(collection.lane, unknown)
        default = collection.described.consistency_level
        return consistency.include(request, default, delivered, parts.now())

    async def collection(self, operation: str, lane: str, *, fresh: bool = False) -> Collection:
        known = self._parts.catalog.known(lane)
        try:
            return known if known and not fresh else await self._keeper.look_up(lane)
        except Fault as fault:
            raise self._failure(operation, lane, fault) from None

    async def read(
        self, operation: str, lane: str, read: Read, timeout_s: float, size: int = 0
    ) -> list[Any]:
        """A read from the socket."""
        deadline = self._parts.now() + timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                await self.require_milvus(operation, lane)
                async with self._parts.reads.admit(size):
                    return await self._read_afresh(operation, lane, read, deadline)
        except TimeoutError:
            why = f"Milvus gave no result within {timeout_s:.3g} s."
            raise self._advice.degraded(operation, lane, why) from None

    async def _read_afresh(
        self, operation: str, lane: str, read: Read, deadline: float
    ) -> list[Any]:
        """If it fails on the catalog's schema and that is out of date, it gets one more try."""
        collection = await self.collection(
            operation, lane, fresh=lane in self._parts.catalog.aliases
        )
        try:
            return await self._read(operation, collection, read, deadline)
        except InvalidRequest:
            fresh = await self.collection(operation, lane, fresh=True)
            if fresh.schema.fingerprint == collection.schema.fingerprint:
                raise
            return await self._read(operation, fresh, read, deadline)

    async def _read(
        self, operation: str, collection: Collection, read: Read, deadline: float
    ) -> list[Any]:
        parts, lane = self._parts, collection.lane
        method, request = read.call(collection)
        await self.prepare(operation, lane, request, deadline - parts.now())
        try:
            reply = await parts.link.call(method, request, max(deadline - parts.now(), 0.001))
            return read.result(collection, reply)
        except Fault as fault:
            raise self._failure(operation, lane, fault) from None
        except (Unsupported, InvalidWrite) as error:
            raise InvalidRequest(f"cannot decode {error}; read {lane} through the port") from None

    def _failure(self, operation: str, lane: str, fault: Fault) -> Exception:
        mistake = fault.outcome in (Outcome.ROW, Outcome.AMBIGUOUS)
        if mistake or fault.code in faults.NOT_FOUND | {101, 200, 201}:
            return InvalidRequest(f"Milvus refuses the {operation} on {lane}: {fault.reason}")
        why = None if self._parts.link.away else f"Milvus gave no result ({fault.reason[:200]})."
        return self._advice.degraded(operation, lane, why)
