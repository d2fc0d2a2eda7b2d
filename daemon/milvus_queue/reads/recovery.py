"""Telling a Milvus that is still recovering from one that refuses a call.

After a restart it answers probes well before it can serve a collection. For that collection's
callers the outage goes on: they are held, or the mirror answers them.
"""

from collections.abc import Sequence
from contextlib import suppress

from milvus_queue.concurrency.signals import now
from milvus_queue.core import timeouts
from milvus_queue.delivery.advice import Advice
from milvus_queue.delivery.outages import Outages
from milvus_queue.milvus import faults
from milvus_queue.milvus.catalog import LOADED, Catalog
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link, decode_reply

_REFUSAL_BYTES = 4096  # a longer reply holds results, so it need not be decoded


class Recovery:
    def __init__(self, link: Link, catalog: Catalog, advice: Advice, outages: Outages) -> None:
        self._link, self._catalog, self._advice, self._outages = link, catalog, advice, outages
        self._unserved: dict[str, tuple[float, float]] = {}  # the first and the latest such failure

    async def require_served(
        self, method: str, name: str | None, reply: bytes, partitions: Sequence[str] = ()
    ) -> None:
        """Raises `MilvusAway` if the reply says that Milvus or the collection is not ready."""
        lane = self._catalog.real(name or "")
        is_short = len(reply) <= _REFUSAL_BYTES
        fault = self._link.fault_in(decode_reply(method, reply)) if is_short else None
        if fault and await self._explains(fault, lane, partitions):
            first, latest = self._unserved.get(lane, (now(), now()))
            first = first if now() - latest < timeouts.RECOVERY_S else now()
            self._unserved[lane] = first, now()
            self._outages.note_loading(lane)
            error = self._advice.degraded(
                method, name, f"Milvus is not ready ({fault.reason[:200]})."
            )
            error.recovering_since = first
            raise error
        if self._unserved.pop(lane, None):
            self._outages.note_served(lane)

    async def _explains(self, fault: Fault, lane: str, partitions: Sequence[str]) -> bool:
        link, collection = self._link, self._catalog.collections.get(lane)
        if fault.code == faults.NOT_READY:
            link.probe_now()
            return True
        if collection and fault.code in faults.NOT_FOUND:
            with suppress(Fault):  # if it is gone, its mirror must not answer in its place
                await self._catalog.describe(lane)
        if not (collection and fault.may_be_recovery):
            return False
        request = collection.request("GetLoadState", partition_names=partitions)
        try:
            return (await link.call("GetLoadState", request, link.timeout_s)).state in LOADED
        except Fault as refusal:
            has_just_returned = now() < link.returned_at + timeouts.RECOVERY_S
            return refusal.transport or (collection.is_wholly_loaded and has_just_returned)
