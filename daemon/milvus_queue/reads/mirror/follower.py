"""A mirror's store, kept in step with the journal."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import TypeVar

import msgpack

from milvus_queue.concurrency.workers import Workers
from milvus_queue.core import records
from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import WHOLE_ROW_OPS, Key, Op, Row, Write
from milvus_queue.core.records import Refusal, WriteRecord
from milvus_queue.core.state import Settled, State
from milvus_queue.delivery.sender import Sender
from milvus_queue.milvus.checks import check_shape
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.compare import differing
from milvus_queue.milvus.filters.matcher import Filter
from milvus_queue.milvus.link import Link
from milvus_queue.reads.evaluator.effects import Effects
from milvus_queue.reads.evaluator.rows import Inexact
from milvus_queue.reads.mirror.applier import Applier
from milvus_queue.reads.mirror.backlog import Backlog, Unapplied
from milvus_queue.reads.mirror.kept import Label
from milvus_queue.reads.mirror.lookout import Lookout
from milvus_queue.reads.mirror.store import FAILURES, Header, MirrorDamaged, Store
from milvus_queue.reads.snapshots import checked, in_batches, is_overtaken
from milvus_queue.store.bodies import decode
from milvus_queue.store.ledger import Ledger
from roll_journal import Gap, JournalError

T = TypeVar("T")

_AT_ONCE = 1000  # records


class Follower:
    """One task calls all that changes it. Any task may `read`."""

    def __init__(
        self,
        collection: Collection,
        sender: Callable[[], Sender],
        ledger: Ledger,
        link: Link,
        workers: Workers,
    ) -> None:
        self.collection, self.header = collection, Header()
        self._ledger, self._server, self._workers = ledger, link.server, workers
        self._sender, self.lookout = sender, Lookout(collection, link)
        self._store: Store | None = None
        self._lock = asyncio.Lock()
        self._backlog, self._replaying = Backlog(), True
        # Writes up to this one may have met a released partition. What is replayed cannot tell.
        can_release = len(collection.partitions) > 1 and not collection.schema.partition_key
        self._partly_loaded_until = ledger.last if can_release else 0
        self.damage: MirrorDamaged | None = None
        self.missed: str | None = None  # why the rows may lack a change, until a copy begins

    @property
    def behind(self) -> bool:
        """Whether some write has settled and is not applied."""
        return self._replaying or bool(self._backlog)

    @property
    def lag(self) -> int:
        return self._backlog.rows

    @property
    def saved_rows(self) -> int:
        return self._store.saved_rows if self._store else 0

    @property
    def size(self) -> int:
        return self._store.size if self._store else 0

    @property
    def exact(self) -> bool:
        return self.whole and not self.header.doubts

    @property
    def whole(self) -> bool:
        """Whether every row is right, but for those that are in doubt."""
        return self.header.complete and not (self.missed or self.damage)

    @property
    def tried(self) -> int:
        """Writes up to this one may have reached Milvus."""
        return max(
            [self._backlog.latest, *(lane.tried for lane in self._sender().lanes().values())]
        )

    async def open(self, directory: Path) -> None:
        def open_and_verify() -> None:
            self._store = Store(directory, self.collection.schema)
            self._store.verify()
            self.header = self._store.header
            if not self.header.source:
                collection = self.collection
                described = collection.described.SerializeToString()
                Label(collection.lane, collection.id, described).save(directory)

        await self._run(open_and_verify)

    def require_sound(self) -> None:
        if self.damage:
            raise self.damage

    async def read(self, work: Callable[[Store], T]) -> T:
        """Raises `MirrorDamaged`, which is the end of the follower."""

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
            except FAILURES as error:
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

    def note(self, settled: Settled) -> None:
        """Writes to the collection have just settled."""
        if self.collection.released:
            self._partly_loaded_until = self._ledger.last
        if not self._replaying:
            self._backlog.add(settled)

    def note_rename(self) -> None:
        self._start_from_here("writes under another name became the collection's")

    def _start_from_here(self, missed: str | None) -> None:
        self._backlog, self._replaying, self.missed = Backlog(), False, missed or self.missed

    async def replay(self) -> None:
        """Learn what became of the writes since the store was last changed."""
        ledger, seen = self._ledger, self.header.applied
        if seen > ledger.last:
            self._start_from_here("the journal has been put back to an earlier state")
        elif not self.header.complete or self._waits_for(seen + 1):
            self._start_from_here(None)  # nothing has settled that the rows need
        state = State()
        state.observe(lambda s: self._backlog.add(s) if s.lane == self.collection.lane else None)
        while self._replaying:
            # The journal may be ahead of the ledger. `note` will hear of those records.
            unseen = takewhile(lambda r: r[0] <= ledger.last, ledger.journal.records(seen + 1))
            batch = [*islice(unseen, _AT_ONCE)]
            for record in batch:
                if isinstance(record, Gap):
                    self._start_from_here(f"records {record} are no longer in the journal")
                elif self._replaying:
                    self._replay(state, records.typed(record))
            if len(batch) < _AT_ONCE:
                self._replaying = False
            else:
                seen = batch[-1][0]
                await asyncio.sleep(0)

    def _replay(self, state: State, record: records.AnyRecord) -> None:
        head, lane, header = record.head, self.collection.lane, self.header
        if isinstance(head, records.Move) and lane in (head.lane, head.into):
            self.note_rename()
        elif (
            isinstance(head, records.Begin)
            and head.lane == lane
            and head.aliases
            and header.last_write < head.first <= header.applied
        ):
            self._start_from_here("an alias was moved here with writes pending")
        else:
            state.apply(record.seq, [head])

    def _waits_for(self, seq: int) -> bool:
        """Whether nothing from this record on can have settled."""
        overtaken = is_overtaken(self._ledger.state, self.collection, [seq])
        return self._first_pending() == seq and not overtaken

    def _first_pending(self) -> int:
        """The collection's first write that has not settled or, with none, the next record."""
        return self._sender().first_pending or self._ledger.last + 1

    def differing(
        self, keys: Sequence[Key], rows: dict[Key, Row], store: Store
    ) -> dict[Key, Row | None]:
        """What it holds where Milvus has other `rows`, unless a write of its own may be why."""
        header = store.header
        unsure = header.doubts - header.conflicts
        if header.only_deletes_in_doubt:
            unsure.difference_update(rows)
        held, released = store.get(keys), self.collection.released
        unread = {key for key, stored in held.items() if stored.partition in released}
        keys = [key for key in keys if key not in unsure and key not in unread]
        return differing(self.collection.schema, keys, {k: s.row for k, s in held.items()}, rows)

    async def outdate_matching(self, filter: str) -> None:
        def outdate(store: Store) -> None:
            read = Filter(filter, self.collection.schema, lenient=True)
            rows = (one for _, one in store.scan(read, ordered=False))
            store.header.outdate({one.key for one in rows if read.matches(one.row) is not False})

        if filter:
            await self.change(outdate)

    async def catch_up(self) -> bool:
        """Apply one transaction's worth of settled writes. Returns whether that left some."""
        backlog = self._backlog
        settled = backlog.oldest(_AT_ONCE + 1)
        seqs = [write.seq for write in settled]
        try:
            batch = next(in_batches(self._ledger, seqs[:_AT_ONCE]), [])
            del settled[len(batch) :]
            answers = [
                self._ledger.journal.read(w.answer).body if w.answer else b"" for w in settled
            ]
        except JournalError as error:
            batch, answers, self.missed = [], [], f"a settled write cannot be read: {error}"
        left = seqs[len(settled) :]
        applied = min([*left[:1], self._first_pending()]) - 1

        def apply(store: Store) -> None:
            applier = Applier(store, Effects(self.collection, self._server))
            for write, record, answer in zip(settled, batch, answers, strict=False):
                try:
                    self._apply(applier, write, record, msgpack.unpackb(answer) if answer else None)
                except (Inexact, InvalidWrite) as why:
                    self.missed = str(why)
                    store.header.resolve([*store.header.doubts])
            applier.flush()
            header = store.header
            header.last_write = settled[-1].seq if settled else header.last_write
            header.applied = max(applied, header.last_write)

        await self.change(apply)
        backlog.drop(len(settled))
        return bool(left)

    def _apply(
        self, applier: Applier, settled: Unapplied, record: WriteRecord, made_keys: list[Key] | None
    ) -> None:
        in_doubt = settled.in_doubt
        try:
            write = checked(record, self.collection, self._server)
        except InvalidWrite:  # Milvus may have taken it, and converted it
            write, in_doubt = decode(record.body), True
            check_shape(write.op, write.items)
        # The caller's own Insert can add a second row, and Lite's Upsert keeps old dynamic keys.
        in_doubt |= settled.is_through and write.op in WHOLE_ROW_OPS and not made_keys
        # A filter finds no row in a partition that is not loaded.
        in_doubt |= write.op == Op.FILTER_DELETE and settled.seq <= self._partly_loaded_until
        kept_back: set[Key] = set()
        if (conflict := settled.conflict) and not conflict.in_doubt and self._has_sure_keys(write):
            (write, kept_back), in_doubt = self._without(write, conflict), False
        applier.apply(settled.seq, write, in_doubt=in_doubt, made_keys=made_keys)
        self.header.note_conflicts(kept_back)
        if self.header.doubts:
            self.lookout.doubted_by = settled.seq
        if write.op == Op.TRUNCATE:
            self.lookout.forget(settled.seq)
        self.lookout.touched(applier.touched, settled.seq, by_filter=write.op == Op.FILTER_DELETE)

    def _has_sure_keys(self, write: Write) -> bool:
        schema = self.collection.schema
        is_valid = write.fingerprint == schema.fingerprint
        return is_valid and write.op != Op.FILTER_DELETE and not schema.makes_keys(write.op)

    def _without(self, write: Write, conflict: Refusal) -> tuple[Write, set[Key]]:
        """The part of a write that was delivered, and the keys that were kept back."""
        items, key = write.items, self.collection.schema.key
        sent = [items[place] for place in conflict.other_rows(len(items))]
        kept_back = [items[place] for place in conflict.rows] if conflict.rows else items
        keys = {item if write.op == Op.DELETE else item[key] for item in kept_back}
        return write._replace(items=sent), keys
