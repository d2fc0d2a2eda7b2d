"""Each collection's pending writes, read from the journal once and kept until some settle."""

import asyncio
from array import array
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from math import inf
from weakref import WeakValueDictionary

from msgspec import Struct, field
from msgspec.structs import replace

from milvus_queue.concurrency.workers import Workers
from milvus_queue.core import records
from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.lane import in_order
from milvus_queue.core.ops import ITEMLESS_OPS, Op, Write
from milvus_queue.core.records import WriteRecord
from milvus_queue.core.settings import Live
from milvus_queue.core.state import State, identity
from milvus_queue.delivery.senders import Senders
from milvus_queue.milvus.checks import check_again
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.link import Link
from milvus_queue.milvus.server import Server
from milvus_queue.reads.evaluator.effects import Effects
from milvus_queue.reads.evaluator.pending import Pending
from milvus_queue.reads.evaluator.rows import Inexact
from milvus_queue.store.bodies import decode, weight
from milvus_queue.store.ledger import Ledger
from roll_journal import Damaged

_MEMORY_SHARE = 4  # all that is kept takes at most one part in this many of [queue] max_memory
_BYTES_AT_ONCE, _RECORDS_AT_ONCE = 4 << 20, 1000


def checked(record: WriteRecord, collection: Collection, server: Server) -> Write:
    """A write with its values in canonical form. Raises `InvalidWrite`."""
    write = decode(record.body)
    if write.fingerprint != collection.schema.fingerprint and write.op not in ITEMLESS_OPS:
        check_again(collection, server, write)
    return write


def is_overtaken(state: State, collection: Collection, pending: Sequence[int]) -> bool:
    """Whether Milvus already has a write that is later than the first of these."""
    latest = state.latest_sent.get(identity(collection.lane, collection.id), 0)
    return bool(pending) and pending[0] < latest


def in_batches(ledger: Ledger, seqs: Sequence[int]) -> Iterator[list[WriteRecord]]:
    """Records, as many at a time as are quick to read. Raises `Damaged`."""
    batch, size = [], 0
    for seq in seqs:
        batch.append(record := ledger.read(seq))
        size += len(record.body or b"")
        if size >= _BYTES_AT_ONCE or len(batch) >= _RECORDS_AT_ONCE or seq == seqs[-1]:
            yield batch
            batch, size = [], 0


class Snapshot(Struct, frozen=True):
    """Write-throughs count for nothing in it, since they have not been acknowledged."""

    pending: Pending
    seqs: "array[int]" = field(default_factory=lambda: array("Q"))
    size: int = 0  # about, in bytes
    first_append: float = inf  # the first write that must not be applied to a row twice
    failure: str | None = None


class Snapshots:
    def __init__(
        self, ledger: Ledger, link: Link, senders: Senders, workers: Workers, live: Live
    ) -> None:
        self._ledger, self._link, self._senders = ledger, link, senders
        self._workers, self._live = workers, live
        self._kept: dict[str, Snapshot] = {}  # the least recently used first
        self._reading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._reading_much = asyncio.Lock()
        ledger.state.observe(lambda settled: self.forget(settled.lane))

    def forget(self, lane: str) -> None:
        self._kept.pop(lane, None)

    def _seqs(self, lane: str) -> "array[int]":
        return in_order(self._senders.of(lane).lanes().values())

    def is_unsettled(self, snapshot: Snapshot) -> bool:
        """Whether its writes are all still pending."""
        lane = snapshot.pending.effects.collection.lane
        return self._seqs(lane)[: len(snapshot.seqs)] == snapshot.seqs

    async def take(self, collection: Collection) -> Snapshot:
        """Every write that was pending at some moment of the call. Raises `Inexact`."""
        lane, state = collection.lane, self._ledger.state
        seqs = self._seqs(lane)
        if self._senders.of(lane).retrying or is_overtaken(state, collection, seqs):
            raise Inexact("a pending write is older than one that Milvus has")
        snapshot = self._reusable(collection)
        if len(snapshot.seqs) < len(seqs) and not snapshot.failure:
            async with self._reading.setdefault(lane, asyncio.Lock()):
                snapshot = await self._extended(self._reusable(collection))
            self._keep(lane, snapshot)
        elif snapshot.seqs:
            self._kept[lane] = self._kept.pop(lane)
        if snapshot.failure:
            raise Inexact(snapshot.failure)
        return snapshot

    def _reusable(self, collection: Collection) -> Snapshot:
        kept = self._kept.get(collection.lane)
        if kept and kept.pending.effects.collection is collection and self.is_unsettled(kept):
            return kept
        return Snapshot(Pending(Effects(collection, self._link.server)))

    def _keep(self, lane: str, snapshot: Snapshot) -> None:
        self.forget(lane)
        if snapshot.seqs and self.is_unsettled(snapshot):
            self._kept[lane] = snapshot
        while sum(kept.size for kept in self._kept.values()) > self._most_bytes:
            self.forget(next(iter(self._kept)))

    @property
    def _most_bytes(self) -> int:
        return self._live.settings.queue.max_memory // _MEMORY_SHARE

    async def _extended(self, old: Snapshot) -> Snapshot:
        seqs = self._seqs(old.pending.effects.collection.lane)[:]
        new = replace(old, pending=old.pending.copy(), seqs=seqs)
        try:
            async with AsyncExitStack() as locks:
                for number, batch in enumerate(in_batches(self._ledger, seqs[len(old.seqs) :])):
                    # Only one large backlog is read at a time, which bounds memory. A backlog
                    # that fits in one batch never waits for another collection's.
                    if number == 1:
                        await locks.enter_async_context(self._reading_much)
                    size: float = sum(weight(one.body, one.head.rows) for one in batch)
                    if any(record.head.op == Op.FILTER_DELETE for record in batch):
                        size = inf  # its filter is tested on every earlier row
                    new = await self._workers.run(partial(self._with, new, batch), size)
        except (Inexact, Damaged) as why:
            return Snapshot(Pending(old.pending.effects), seqs, failure=str(why))
        return new

    def _with(self, snapshot: Snapshot, batch: list[WriteRecord]) -> Snapshot:
        collection, size = snapshot.pending.effects.collection, snapshot.size
        first_append = snapshot.first_append
        for record in (record for record in batch if isinstance(record.head, records.Queued)):
            size += weight(record.body, record.head.rows)
            if size > self._most_bytes:
                raise Inexact("more is pending than a quarter of [queue] max_memory holds")
            try:
                write = checked(record, collection, self._link.server)
            except InvalidWrite:
                if not self._link.server.version:
                    raise Inexact("Milvus has not said which version it is") from None
                continue  # it will become a dead letter
            if write.collection_id not in (0, collection.id) and not record.head.alias_of:
                raise Inexact("a pending write was made to an earlier collection of this name")
            snapshot.pending.add(record.seq, write)
            first_append = min(first_append, record.seq if write.field_ops else inf)
        return replace(snapshot, size=size, first_append=first_append)
