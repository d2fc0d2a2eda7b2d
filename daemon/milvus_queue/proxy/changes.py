"""Calls that change collections: fenced off from pending writes, and followed by the catalog."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from milvus_queue.concurrency.tasks import to_the_end
from milvus_queue.core import records
from milvus_queue.core.errors import QueueError
from milvus_queue.core.ops import Op
from milvus_queue.delivery.advice import Advice
from milvus_queue.delivery.sender import Sender
from milvus_queue.delivery.senders import Senders
from milvus_queue.intake.validation import Decoded
from milvus_queue.milvus import methods
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link, decode_reply
from milvus_queue.milvus.refresher import Refresher
from milvus_queue.proxy.attending import Attending
from milvus_queue.proxy.call import Call
from milvus_queue.proxy.relay import Relay
from milvus_queue.reads.mirror.manager import Mirrors
from milvus_queue.reads.read_your_writes import ReadYourWrites
from milvus_queue.store.committer import Committer

# These remove rows, so they are writes in the history.
_AS_WRITES = {
    "DropCollection": Op.DROP,
    "TruncateCollection": Op.TRUNCATE,
    "DropPartition": Op.TRUNCATE,
    "DropNamespace": Op.TRUNCATE,
}


@dataclass(eq=False)
class Changes:
    _committer: Committer
    _link: Link
    _catalog: Catalog
    _senders: Senders
    _refresher: Refresher
    _earlier_writes: ReadYourWrites
    _attending: Attending
    _relay: Relay
    _advice: Advice
    _mirrors: Mirrors

    async def serve(self, call: Call) -> bytes:
        lanes, fenced = call.lanes(), []
        is_new = call.method == "CreateCollection" and lanes and not self._catalog.known(lanes[0])
        async with AsyncExitStack() as held:
            if call.method in methods.FENCED:
                fenced = await held.enter_async_context(self._fence(call, lanes))
            elif self._link.server.dialect.changes_one_at_a_time and lanes:
                await held.enter_async_context(self._senders.of(lanes[0]).turn())
            # Once sent it is seen through, or the catalog would miss the change.
            reply = await to_the_end(self._send(call, lanes, fenced))
        if is_new:
            await self._mirrors.created(lanes[0], call.seq)
        for lane in lanes:
            self._senders.of(lane).retry_now()
        return reply

    @asynccontextmanager
    async def _fence(self, call: Call, lanes: list[str]) -> AsyncIterator[list[Sender]]:
        """Deliver these collections' pending writes, keep new writes out, and take the turns."""
        # Writes to a collection that does not exist cannot be waited for.
        present = [lane for lane in lanes if not self._senders.of(lane).missing]
        await self._catch_up(call, present)  # most of the backlog, before any writer has to wait
        async with self._senders.gates_closed(lanes), AsyncExitStack() as turns:
            await self._committer.sync()
            await self._catch_up(call, present)
            senders = [*map(self._senders.named, sorted(set(map(self._catalog.real, present))))]
            for sender in senders:
                await sender.until(lambda one: not one.lanes() or one.held_up, call.wait_s())
                await turns.enter_async_context(sender.turn())
                if sender.lanes():  # an earlier call may still land, on top of the change
                    raise self._advice.degraded(call.method, sender.lane)
            yield senders

    async def _catch_up(self, call: Call, lanes: list[str]) -> None:
        call.seq = self._committer.last
        for lane in lanes:
            await self._earlier_writes.resolve(
                call.method, lane, for_history=call.method in _AS_WRITES
            )
            await self._earlier_writes.require_delivery(
                call.method, lane, call.wait_s(), call.size, call.seq
            )

    async def _send(self, call: Call, lanes: list[str], fenced: list[Sender]) -> bytes:
        catalog = self._catalog
        try:
            if call.method in _AS_WRITES and fenced and catalog.known(fenced[0].lane):
                reply = await self._send_as_write(call, fenced[0])
            else:
                reply = await self._relay.send(call, has_turn=True)
                await self._link.sync()
            if call.method in methods.REMOVALS | methods.RELEASES and lanes:
                await self._follow(call, lanes, reply)
            return reply
        finally:
            if not lanes or call.method in ("RenameCollection", "RestoreSnapshot"):
                self._refresher.sweep_soon()  # it has changed names that are not among `lanes`
            await self._refresher.changed_in_milvus(lanes)

    async def _send_as_write(self, call: Call, sender: Sender) -> bytes:
        op = _AS_WRITES[call.method]
        try:
            return (await self._attending.at_once(call, sender, lambda _: Decoded(op, []))).reply
        except Fault as fault:
            self._relay.raise_if_repeatable(call, fault)
            raise

    async def _follow(self, call: Call, lanes: list[str], reply: bytes) -> None:
        """What is now untrue goes at once, in case Milvus dies before it can be asked again."""
        catalog = self._catalog
        if self._link.fault_in(decode_reply(call.method, reply)):
            return
        if call.method in methods.REMOVALS:
            catalog.outdate(lanes[-1:] if "Alias" in call.method else lanes)
        elif known := catalog.known(lanes[0]):
            known.loaded = False
        if call.method == "RenameCollection" and len(set(lanes)) == 2:
            old, new = lanes
            self._senders.of(new).landed(0)  # reads of the new name are owed the writes to the old
            with suppress(QueueError):  # the rename stands, whatever the history says
                await self._committer.record(records.move(old, new, since=0))
