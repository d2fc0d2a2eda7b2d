"""Sending a caller's request on to Milvus as it came, under the caller's own token."""

from milvus_queue.concurrency.admission import Admission
from milvus_queue.core import timeouts
from milvus_queue.core.errors import Overloaded
from milvus_queue.delivery.advice import Advice
from milvus_queue.milvus import methods, proto
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link
from milvus_queue.proxy.call import Call
from milvus_queue.reads.recovery import Recovery


class Relay:
    def __init__(
        self, link: Link, admission: Admission, recovery: Recovery, advice: Advice
    ) -> None:
        self._link, self._admission, self._advice = link, admission, advice
        self._recovery = recovery

    async def send(self, call: Call, *, blocks_others: bool = False) -> bytes:
        """Raises `MilvusAway` if the call may be made again, or a `Fault` for the caller to have.

        `blocks_others` is for a call that holds a lock, such as one that a sender's job makes.
        """
        if not await self._link.worth_calling():
            raise self._advice.degraded(call.method, None)
        try:
            async with self._admission.admit(call.size):
                if blocks_others and not call.is_awaited():  # it would get a longer deadline
                    raise Overloaded("milvus-queue: the call's time ran out before it was sent.")
                reply = await self.exchange(call, blocks_others=blocks_others)
        except Fault as fault:
            self.raise_if_repeatable(call, fault)
            raise
        await self.require_served(call, reply)
        return reply

    async def require_served(self, call: Call, reply: bytes) -> None:
        """Raises `MilvusAway` for a refusal that only shows Milvus to be still recovering."""
        if call.method in methods.READS | methods.WRITES:
            request = call.request
            named = getattr(request, "partition_names", None) or [
                getattr(request, "partition_name", "")
            ]
            await self._recovery.require_served(
                call.method, call.lane(), reply, [*filter(None, named)]
            )
        elif call.method in proto.METHODS and call.method not in methods.HEALTH:
            await self._recovery.require_served(call.method, None, reply)

    async def exchange(self, call: Call, *, blocks_others: bool) -> bytes:
        """One attempt. Raises `Fault` if Milvus gives no reply."""
        link, timeout_s = self._link, call.remaining_s()
        if blocks_others:
            # A call that is cut off may still land, which stops the collection for a while. So a
            # caller's short deadline ends the caller's wait, and not the call.
            timeout_s = (
                timeouts.LONGEST_CALL_S if timeout_s is None else max(timeout_s, link.timeout_s)
            )
        in_doubt = call.may_have_landed
        call.may_have_landed = not methods.is_read_only(call.method)
        try:
            lanes = call.lanes() if link.server.dialect.needs_locks else []  # spares a parse
            async with link.locked(call.method, lanes, timeout_s):
                timeout_s = timeout_s if blocks_others else call.remaining_s()
                if call.send:
                    return await call.send(call.payload, timeout_s)
                path = proto.SERVICE + call.method
                return await link.send(path, call.payload, timeout_s, call.headers)
        except Fault as fault:
            if fault.unapplied:
                call.may_have_landed = in_doubt
            raise

    def raise_if_repeatable(self, call: Call, fault: Fault) -> None:
        """After any other broken call, the caller gets the status that it would have directly."""
        broken = fault.transport and not fault.deadline_passed
        if broken and (fault.unapplied or methods.is_safe_to_repeat(call.method)):
            raise self._advice.no_result(call.method, None) from None
