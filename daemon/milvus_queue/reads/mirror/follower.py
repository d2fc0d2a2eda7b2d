"""A mirror's store, kept in step with the journal."""

import asyncio
import sqlite3
from collections.abc import Callable
from itertools import islice, takewhile
from pathlib import Path
from typing import TypeVar

import msgpack
import msgspec

from milvus_queue.concurrency.workers import Workers
from milvus_queue.core import records
from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import WHOLE_ROW_OPS, Key
from milvus_queue.core.records import Head
from milvus_queue.milvus.catalog import Collection
from milvus_queue.milvus.checks import check_shape
from milvus_queue.milvus.server import Server
from milvus_queue.reads.evaluator.effects import Effects
from milvus_queue.reads.evaluator.rows import Inexact
from milvus_queue.reads.mirror.applier import Applier
from milvus_queue.reads.mirror.backlog import Backlog, Settled
from milvus_queue.reads.mirror.store import Header, MirrorDamaged, Store
from milvus_queue.reads.snapshots import checked, in_batches
from milvus_queue.store.bodies import decode
from milvus_queue.store.ledger import Ledger
from roll_journal import Gap, JournalError, Record

T = TypeVar("T")

_AT_ONCE = 1000  # records


class Replica:
    """One task calls all that changes it. Any task may `read`."""

    def __init__(
        self, collection: Collection, ledger: Ledger, server: Server, workers: Workers
    ) -> None:
        self.collection, self.header = collection, Header()
        self._ledger, self._server, self._workers = ledger, server, workers
        self._store: Store | None = None
        self._lock = asyncio.Lock()
        self._backlog, self._replaying = Backlog(), True
        self.damage: MirrorDamaged | None = None
        self.missed: str | None = None  # why the rows may lack a change, until a copy begins

    @property
    def behind(self) -> bool:
        """Whether some write has settled and is not applied."""
        return self._replaying or bool(self._backlog.settled(1))

    @property
    def exact(self) -> bool:
        return self.whole and not self.header.doubts

    @property
    def whole(self) -> bool:
        """Whether every row is right, but for those that are in doubt."""
        return self.header.complete and not (self.missed or self.damage)

    @property
    def tried(self) -> int:
        return self._backlog.tried

    async def open(self, directory: Path) -> None:
        def open_and_verify() -> None:
            self._store = Store(directory, self.collection.schema)
            self._store.verify()
            self.header = self._store.header

        await self._run(open_and_verify)

    def require_sound(self) -> None:
        if self.damage:
            raise self.damage

    async def read(self, work: Callable[[Store], T]) -> T:
        """Raises `MirrorDamaged`, which is the end of the replica."""

        def on_the_store() -> T:
            if self._store is None:
                raise MirrorDamaged("it has been closed")
            self._store.require_untouched()
            return work(self._store)

        return await self._run(on_the_store)

    async def _run(self, work: Callable[[], T]) -> T:
        async with self._lock:
            self.require_sound()
            try:
                return await self._workers.run(work)
            except (MirrorDamaged, OSError, sqlite3.Error, msgspec.DecodeError) as error:
                self.damage = MirrorDamaged(f"its files are damaged or cannot be written: {error}")
                raise self.damage from None

    async def change(self, work: Callable[[Store], None]) -> None:
        def in_one_transaction(store: Store) -> None:
            with store.changing() as header:
                work(store)
                header.complete &= self.missed is None

        await self.read(in_one_transaction)

    async def close(self) -> None:
        async with self._lock:
            if store := self._store:
                self._store = None
                store.close()

    # Following the journal

    def note(self, seq: int, head: Head) -> None:
        """A record that names the collection has just been committed."""
        if not self._replaying:
            self._note(seq, head)

    def _note(self, seq: int, head: Head) -> None:
        if head[0] == records.MOVE:
            self._start_from_here("writes under another name became the collection's")
        else:
            self._backlog.note(seq, head)

    def _start_from_here(self, missed: str | None) -> None:
        self._backlog = Backlog(self._ledger.state.lanes.get(self.collection.lane))
        self._replaying, self.missed = False, missed or self.missed

    async def replay(self) -> None:
        """Learn what became of the writes since the store was last changed."""
        ledger, lane, seen = self._ledger, self.collection.lane, self.header.applied
        if seen > ledger.last:
            self._start_from_here("the journal has been put back to an earlier state")
        elif not self.header.complete or ledger.state.first_pending(lane) == seen + 1:
            self._start_from_here(None)  # nothing has settled that the rows need
        while self._replaying:
            # The journal may be ahead of the ledger. `note` will hear of those records.
            unseen = takewhile(lambda r: r[0] <= ledger.last, ledger.journal.records(seen + 1))
            batch = [*islice(unseen, _AT_ONCE)]
            for record in batch:
                if isinstance(record, Gap):
                    self._start_from_here(f"records {record} are no longer in the journal")
                elif self._replaying and lane in lanes_named(record.head):
                    self._note(record.seq, record.head)
            if len(batch) < _AT_ONCE:
                self._replaying = False
            else:
                seen = batch[-1][0]
                await asyncio.sleep(0)

    async def catch_up(self) -> bool:
        """Apply one transaction's worth of settled writes. Returns whether that left some."""
        backlog = self._backlog
        waiting = len(settled := backlog.settled(_AT_ONCE + 1))
        try:
            batch = next(in_batches(self._ledger, [write.seq for write in settled]), [])
            del settled[len(batch) :]
            answers = [
                self._ledger.journal.read(w.answer).body if w.answer else b"" for w in settled
            ]
        except JournalError as error:
            batch, answers, self.missed = [], [], f"a settled write cannot be read: {error}"
        applied = backlog.applied_after(len(settled), self._ledger.last)

        def apply(store: Store) -> None:
            applier = Applier(store, Effects(self.collection, self._server))
            for write, record, answer in zip(settled, batch, answers, strict=False):
                try:
                    self._apply(applier, write, record, msgpack.unpackb(answer) if answer else None)
                except (Inexact, InvalidWrite) as why:
                    self.missed = str(why)
                    store.header.doubts.clear()
            applier.flush()
            store.header.applied = applied

        await self.change(apply)
        backlog.drop(len(settled))
        return len(settled) < waiting or waiting > _AT_ONCE

    def _apply(
        self, applier: Applier, settled: Settled, record: Record, made_keys: list[Key] | None
    ) -> None:
        try:
            write, in_doubt = checked(record, self.collection, self._server), settled.in_doubt
        except InvalidWrite:
            write, in_doubt = decode(record), True  # Milvus may have taken it, and converted it
            check_shape(write.op, write.items)
        # The caller's own Insert can add a second row, and Lite's Upsert keeps old dynamic keys.
        in_doubt |= bool(settled.answer) and write.op in WHOLE_ROW_OPS and not made_keys
        applier.apply(settled.seq, write, in_doubt=in_doubt, made_keys=made_keys)


def lanes_named(head: Head) -> Head:
    return head[1:3] if head[0] == records.MOVE else head[1:2] * (head[0] in records.OF_A_LANE)
