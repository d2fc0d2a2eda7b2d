"""Calls that change collections: fenced off from pending writes, and followed by the catalog."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from milvus_queue.concurrency.signals import now
from milvus_queue.concurrency.tasks import to_the_end
from milvus_queue.core import records
from milvus_queue.core.errors import QueueError
from milvus_queue.core.ops import Op
from milvus_queue.delivery.advice import Advice
from milvus_queue.delivery.gates import Gates
from milvus_queue.delivery.in_flight import InFlightLog
from milvus_queue.delivery.sender import Sender
from milvus_queue.delivery.senders import Senders
from milvus_queue.milvus import methods, mutations
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import decode_reply
from milvus_queue.milvus.refresher import Refresher
from milvus_queue.milvus.schema import DYNAMIC
from milvus_queue.proxy.call import Call
from milvus_queue.proxy.judgement import unvalidated
from milvus_queue.proxy.relay import Relay
from milvus_queue.proxy.through import WriteThroughs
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
    _senders: Senders
    _gates: Gates
    _in_flight: InFlightLog
    _refresher: Refresher
    _earlier_writes: ReadYourWrites
    _through: WriteThroughs
    _relay: Relay
    _advice: Advice
    _mirrors: Mirrors

    def __post_init__(self) -> None:
        self._link, self._catalog = self._senders.shared.link, self._senders.shared.catalog

    async def serve(self, call: Call) -> bytes:
        lanes = call.lanes()
        is_new = call.method == "CreateCollection" and lanes and not self._catalog.known(lanes[0])
        if call.method in methods.FENCED:
            reply = await self._send_fenced(call, lanes)
        else:
            names = map(self._catalog.real, lanes[:1] if call.method in methods.CREATIONS else ())
            reply = await self._senders.run(names, partial(self._send, call, lanes, []))
        if is_new:
            await self._mirrors.created(lanes[0], call.seq, call.arrived_at)
        elif lanes and call.method in methods.LOADS:
            self._mirrors.note_use(lanes[0])
        for lane in lanes:
            self._senders.of(lane).retry_now()
        return reply

    async def _send_fenced(self, call: Call, lanes: list[str]) -> bytes:
        """Deliver these collections' pending writes, and keep new ones out until the call ends."""
        # Writes to a collection that does not exist cannot be waited for.
        present = [lane for lane in lanes if not await self._is_missing(call, lane)]
        await self._catch_up(call, present)  # most of the backlog, before any writer has to wait
        async with self._gates.closed(lanes):
            await self._committer.sync()
            await self._catch_up(call, present)
            senders = [*dict.fromkeys(map(self._senders.of, present))]
            for sender in senders:
                await sender.until(lambda one: not one.lanes() or one.held_up, call.wait_s())
            names = [sender.lane for sender in senders]
            return await self._senders.run(names, partial(self._send, call, lanes, senders))

    async def _is_missing(self, call: Call, lane: str) -> bool:
        """The sender knows only what its last pass found, so Milvus is asked again."""
        if not self._senders.of(lane).missing:
            return False
        await self._earlier_writes.resolve(call.method, lane, call.wait_s(), thoroughly=True)
        return not self._catalog.known(lane)

    async def _catch_up(self, call: Call, lanes: list[str]) -> None:
        call.seq, earlier_writes = self._committer.last, self._earlier_writes
        for lane in lanes:
            if call.method in _AS_WRITES:
                await earlier_writes.require_schema(call.method, lane, call.wait_s())
            await earlier_writes.resolve(call.method, lane, call.wait_s(), thoroughly=True)
            await earlier_writes.require_delivery(
                call.method, lane, call.wait_s(), call.size, call.seq
            )

    async def _send(self, call: Call, lanes: list[str], fenced: list[Sender]) -> bytes:
        for sender in fenced:
            if sender.lanes():  # an earlier call may still land, on top of the change
                raise self._advice.degraded(call.method, sender.lane)
        if (
            call.method in methods.CREATIONS
            and lanes
            and self._senders.of(lanes[0]).quiet_at() > now()
        ):
            raise self._advice.degraded(call.method, lanes[0])
        # Once sent it is seen through, or the catalog would miss the change.
        return await to_the_end(self._send_and_follow(call, lanes, fenced))

    async def _send_and_follow(self, call: Call, lanes: list[str], fenced: list[Sender]) -> bytes:
        removes = call.method in ("DropCollection", "RenameCollection") and lanes
        if mirror := self._mirrors.of(lanes[0]) if removes else None:
            mirror.is_being_dropped = True
        # Lite drops or renames the collection behind an alias.
        changed = [self._catalog.real(lanes[0]), *lanes[1:]] if removes else lanes
        # Some frameworks load before every call, and lookups would never stop starting again.
        is_repeated_load = self._is_load_of_loaded(call, lanes)
        try:
            if call.method in _AS_WRITES and fenced and self._catalog.known(fenced[0].lane):
                reply = await self._send_as_write(call, lanes[0], fenced[0])
            else:
                send = partial(self._relay.send, call, blocks_others=True)
                reply = await self._in_flight.send_change(fenced, send)
                await self._link.sync()
            if call.method in {*methods.REMOVALS, *methods.RELEASES, *methods.LOADS} and lanes:
                await self._follow(call, changed, reply)
            return reply
        finally:
            if not lanes or call.method in ("RenameCollection", "RestoreSnapshot"):
                self._refresher.sweep_soon()  # it has changed names that are not among `lanes`
            if not (is_repeated_load and self._is_load_of_loaded(call, lanes)):
                self._catalog.outdate(() if call.method in methods.FENCED else lanes)
            await self._refresher.look_again(changed)
            if mirror and mirror.lane in self._catalog.collections:
                mirror.is_being_dropped = False  # Milvus has refused

    def _is_load_of_loaded(self, call: Call, lanes: list[str]) -> bool:
        known = self._catalog.known(lanes[0]) if lanes and call.method in methods.LOADS else None
        return known is not None and known.is_wholly_loaded

    async def _send_as_write(self, call: Call, lane: str, sender: Sender) -> bytes:
        request = mutations.request_of(lane, call.request)
        collection = self._catalog.known(sender.lane)
        prepared = unvalidated(collection, request, _AS_WRITES[call.method], [])
        try:
            return (await self._through.at_once(call, request, prepared, sender)).reply
        except Fault as fault:
            self._relay.raise_if_repeatable(call, fault)
            raise

    async def _follow(self, call: Call, lanes: list[str], reply: bytes) -> None:
        """Invalidate the cache now, in case Milvus dies before it can be asked again."""
        catalog = self._catalog
        if self._link.fault_in(decode_reply(call.method, reply)):
            return
        if call.method in methods.REMOVALS:
            catalog.remove(lanes[-1:] if "Alias" in call.method else lanes)
        elif known := catalog.known(lanes[0]):
            _note_load(known, call)
        if call.method == "RenameCollection" and len(set(lanes)) == 2:
            old, new = lanes
            self._senders.of(new).landed(0)  # reads of the new name are owed the writes to the old
            with suppress(QueueError):  # the rename stands, whatever the history says
                await self._committer.record(records.Move(old, new))


def _note_load(collection: Collection, call: Call) -> None:
    request, schema = call.request, collection.schema
    if call.method == "ReleasePartitions" and not call.opaque:
        collection.released = sorted({*collection.released, *request.partition_names})
    elif call.method in methods.RELEASES:
        collection.loaded = False
    elif not (call.opaque or request.refresh):  # Milvus has no call that lists the loaded fields
        unloaded = schema.fields.keys() - (request.load_fields or schema.fields)
        collection.unloaded = sorted(unloaded) + [DYNAMIC] * request.skip_load_dynamic_field
