"""The rights of a call's own token, as each step of serving the call needs them."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from milvus_queue.delivery.advice import Advice
from milvus_queue.milvus import methods, offline, proto, writes
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.link import Link
from milvus_queue.proxy.call import Call
from milvus_queue.rights.rights import Rights, Unverified

_UNDELIVERABLE = "a write that the daemon's token cannot deliver"


@dataclass(eq=False)
class Access:
    """A check raises Milvus's refusal as a `Fault`, or `MilvusAway` if only Milvus can say."""

    _link: Link
    _rights: Rights
    _advice: Advice

    async def admit(self, call: Call) -> None:
        try:
            await self._rights.admit(call.authorization)
        except Unverified:
            why = "The daemon does not know this token, and only Milvus can check it."
            raise self._advice.degraded(call.method, None, why) from None

    async def require(self, call: Call, lane: str) -> None:
        """For a write, before any of it is recorded."""
        try:
            await self._rights.require(call.authorization, call.method, lane)
        except Unverified:
            why = f"This token has not been seen to hold {call.method} on {lane}."
            raise self._advice.degraded(call.method, None, why) from None

    async def why_not_queueable(self, call: Call, lane: str, collection: Collection) -> str | None:
        """What kind of write it is, if delivery needs a right that the daemon or caller lacks."""
        if not self._rights.enforced:
            return None
        needed = writes.delivering_methods(collection, self._link.server, call.method)
        # An insert is delivered as an upsert, which removes any row that has its key.
        replaces = call.method == "Insert" and "Upsert" in needed
        if replaces and not await self._rights.may_replace_rows(call.authorization, lane):
            return f"an insert by a token that was not seen to hold Upsert or Delete on {lane}"
        return None if await self._rights.can_deliver(collection.lane, needed) else _UNDELIVERABLE

    def was_seen_to_hold(self, call: Call, lane: str) -> bool:
        # Milvus has one right for both kinds of search.
        right = "Search" if call.method == "HybridSearch" else call.method
        return self._rights.holds(call.authorization, right, lane)

    def was_seen_to_write(self, call: Call) -> bool:
        """Stands in for the rights to flush and to index, which no harmless call can probe."""
        return all(
            any(self._rights.holds(call.authorization, write, lane) for write in methods.WRITES)
            for lane in call.lanes()
        )

    def view(self, call: Call) -> offline.View | None:
        return self._rights.view(call.authorization)

    async def prepare_for_outage(self, call: Call) -> None:
        """After a call, learn its caller's other rights on the collections that it named."""
        if self._rights.enforced and call.method in proto.METHODS:
            changed = call.method in methods.CHANGES
            with suppress(TimeoutError):  # the caller is owed its answer in time
                async with asyncio.timeout(call.share_of_patience_s()):
                    await self._rights.prepare(
                        call.authorization, call.database, call.lanes(), changed=changed
                    )
