"""The Python client's reads, which take `MilvusClient`'s arguments and give plain values."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from milvus_queue.concurrency.admission import Admission
from milvus_queue.concurrency.signals import now
from milvus_queue.core.answers import Mirrored
from milvus_queue.core.errors import InvalidRequest, InvalidWrite
from milvus_queue.core.ops import split_lane
from milvus_queue.delivery.advice import Advice
from milvus_queue.milvus import faults
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.milvus.link import Link
from milvus_queue.milvus.proto import Message
from milvus_queue.milvus.reads import Read
from milvus_queue.milvus.refresher import Refresher
from milvus_queue.reads.reads import ReadCall, Reads
from milvus_queue.reads.recovery import Recovery
from milvus_queue.store.ledger import Ledger

_WAIT_SHARE = 0.9  # of a caller's deadline, which leaves time to tell it why
_CALLERS_MISTAKES = faults.NOT_FOUND | {101, faults.NO_PARTITION, 201}  # 101 and 201: not loaded


def _call_by_name(read: Read, lane: str, collection: Collection) -> tuple[str, Message]:
    """A read keeps the name that its caller gave, since the cache may be wrong about an alias."""
    method, request = read.call(collection)
    request.collection_name = split_lane(lane)[1]
    return method, request


@dataclass(eq=False)
class ClientReads:
    _ledger: Ledger
    _link: Link
    _catalog: Catalog
    _refresher: Refresher
    _reads: Reads
    _admission: Admission
    _recovery: Recovery
    _advice: Advice

    async def collection(self, operation: str, lane: str, *, fresh: bool = False) -> Collection:
        known = self._catalog.known(lane)
        try:
            return known if known and not fresh else await self._refresher.look_up(lane)
        except Fault as fault:
            raise self._failure(operation, lane, fault) from None

    async def name_of(self, lane: str, collection_id: int) -> str | None:
        """The history can be read in an outage, so the cache answers if Milvus does not."""
        try:
            return await self._catalog.name_of(split_lane(lane)[0], collection_id)
        except Fault as fault:
            if not fault.transport:
                raise self._failure("describe", lane, fault) from None
            return self._catalog.cached_name_of(collection_id)

    async def read(
        self, operation: str, lane: str, read: Read, timeout_s: float, size: int = 0
    ) -> list[Any]:
        """A read that fails on an outdated schema gets one more try."""
        deadline = now() + timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                may_have_moved = lane in self._catalog.aliases and await self._link.worth_calling()
                if may_have_moved:
                    with suppress(Fault):  # the read itself will meet that fault, or the mirror
                        await self._refresher.look_up(lane)
                known = await self.collection(operation, lane)
                try:
                    return await self._read(operation, lane, known, read, deadline, size)
                except InvalidRequest:
                    if self._link.away:
                        raise
                    fresh = await self.collection(operation, lane, fresh=True)
                    if fresh.schema.fingerprint == known.schema.fingerprint:
                        raise
                    return await self._read(operation, lane, fresh, read, deadline, size)
        except TimeoutError:
            why = f"Milvus gave no result within {timeout_s:.3g} s."
            raise self._advice.degraded(operation, lane, why) from None

    async def _read(
        self,
        operation: str,
        lane: str,
        collection: Collection,
        read: Read,
        deadline: float,
        size: int,
    ) -> list[Any]:
        method, request = _call_by_name(read, lane, collection)

        async def send(changed: Message | None) -> bytes:
            async with self._admission.admit(size):
                timeout_s = max(deadline - now(), 0.001)
                reply = await self._link.exchange(method, changed or request, timeout_s)
            await self._recovery.require_served(method, lane, reply, request.partition_names)
            return reply

        wait_s = (deadline - now()) * _WAIT_SHARE
        call = ReadCall(
            operation, method, lane, request, send, send, wait_s, size, self._ledger.last
        )
        try:
            reply, mirror_age_s = await self._reads.serve(call)
            results = read.result(collection, self._link.accepted(method, reply))
            return results if mirror_age_s is None else Mirrored(results, mirror_age_s)
        except Fault as fault:
            raise self._failure(operation, lane, fault) from None
        except (Unsupported, InvalidWrite) as error:
            raise InvalidRequest(f"cannot decode {error}; read {lane} through the port") from None

    async def stored(self, lane: str, filter: str, timeout_s: float) -> bytes:
        """Milvus's own QueryResults for an operator: it waits for no write, and merges none in."""
        if not await self._link.worth_calling():
            raise self._advice.degraded("query", lane)
        read = Read(filter, consistency_level="Strong")
        method, request = _call_by_name(read, lane, await self.collection("query", lane))
        try:
            reply = await self._link.call(method, request, max(timeout_s, 0.001))
        except Fault as fault:
            raise self._failure("query", lane, fault) from None
        return bytes(reply.SerializeToString())

    def _failure(self, operation: str, lane: str, fault: Fault) -> Exception:
        if fault.may_be_row_fault or fault.code in _CALLERS_MISTAKES:
            return InvalidRequest(f"Milvus refuses the {operation} on {lane}: {fault.reason}")
        return self._advice.no_result(operation, lane, fault)
