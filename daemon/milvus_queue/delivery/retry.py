"""Queueing one collection's dead letters again, by the plan that `core/retry_plan.py` makes."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import cache, partial

from milvus_queue.core import records
from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import DEFAULT_PARTITION, ITEMLESS_OPS, Op, Write
from milvus_queue.core.records import AnyRecord, Entry, WriteRecord, origin_of
from milvus_queue.core.retry_plan import PastWrite, Planner, RetryPlan
from milvus_queue.core.state import DeadLetter
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.filters.literals import keys_filter, limited_to, narrowed
from milvus_queue.milvus.filters.matcher import matcher
from milvus_queue.milvus.server import Server
from milvus_queue.store.bodies import decode
from milvus_queue.store.committer import Committer
from milvus_queue.store.fates import Fate, Fates
from milvus_queue.store.ledger import Ledger
from roll_journal import Damaged, Gap, Log

_COMMIT_LETTERS = 64
_BETWEEN_YIELDS = 200  # records


@dataclass
class Report:
    retried: list[int] = field(default_factory=list)  # letters with rows that are pending again
    skipped: dict[int, str] = field(default_factory=dict)  # letters with rows left dead, and why
    superseded: int = 0  # rows that later writes have replaced, and that are no longer dead


def dead_part(ledger: Ledger, seq: int) -> tuple[WriteRecord, Write]:
    """A letter's write, cut down to its dead rows. Raises `InvalidWrite` or `Damaged`."""
    letter, record = ledger.state.letters[seq], ledger.read(seq)
    write = decode(record.body)
    if letter.spared:
        write = write._replace(items=[limited_to(write.items[0], letter.spared)])
    elif letter.rows is not None:
        write = write._replace(items=[write.items[place] for place in letter.rows])
    return record, write


class Retry:
    """The caller has closed the collection's gates."""

    def __init__(self, ledger: Ledger, committer: Committer, report: Report) -> None:
        self._ledger, self._state, self._committer = ledger, ledger.state, committer
        self._report = report
        self._entries: list[Entry] = []
        self._planned: list[int] = []

    async def as_they_are(self, seqs: list[int]) -> None:
        for _, seq in self._in_first_order(seqs):
            if letter := self._readable(seq):
                await self._queue(*letter, RetryPlan(letter[1].items))
        await self._commit()

    async def exactly(
        self, seqs: list[int], collection: Collection, server: Server, names: list[str]
    ) -> None:
        def step(record: WriteRecord, write: Write) -> PastWrite:
            op, scope = collection.effective(write.op, server), collection.scope(write)
            if not (scope.partition or collection.schema.partition_key or op in ITEMLESS_OPS):
                # The only partition is named, since the history may hold others that are dropped.
                scope = scope._replace(
                    partition=DEFAULT_PARTITION * (len(collection.partitions) == 1)
                )
            return PastWrite(origin_of(record), op, scope, write.field_ops, write.items)

        test_for = cache(partial(matcher, schema=collection.schema))
        # A row that is queued again can supersede an earlier one that was left, so go round again.
        while seqs:
            planner, done = (
                Planner(collection.schema.key, lambda text, row: test_for(text)(row)),
                len(self._report.retried),
            )
            for seq in seqs:
                self._report.skipped.pop(seq, None)
            await self._read_history(planner, seqs, collection.id, names, step)
            for _, seq in self._in_first_order(seqs):
                if seq not in self._report.skipped and (letter := self._readable(seq)):
                    plan = planner.plan(step(*letter), _obstacle(self._state.letters[seq]))
                    if plan.spared:
                        spared = keys_filter(collection.schema.key, plan.spared)
                        plan.items = [narrowed(plan.items[0], spared)]
                    await self._queue(*letter, plan)
            await self._commit()
            again = len(self._report.retried) > done
            seqs = [seq for seq in seqs if again and seq in self._state.letters]

    async def _read_history(
        self,
        planner: Planner,
        seqs: list[int],
        collection_id: int,
        names: list[str],
        step: Callable[[WriteRecord, Write], PastWrite],
    ) -> None:
        fates, chosen, last = Fates(), set(seqs), self._ledger.last
        async for record in _records(self._ledger.journal, seqs[0], last):
            fates.see(record)
        async for record in _records(self._ledger.journal, seqs[0], last):
            if isinstance(record, Gap):
                why = "history since then was pruned, so newer writes cannot be seen"
                planner.unknown(record.last, why)
            elif not records.is_write(record):
                continue
            elif not _concerns(record, fates, collection_id, names):
                if record.seq in chosen:
                    self._report.skipped[record.seq] = "another collection has taken its name"
            else:
                if record.seq in chosen and (letter := self._readable(record.seq)):
                    planner.dead(step(*letter))
                # One that was sent under a name which the collection then lost may be dead only for
                # that reason, and have landed.
                strayed = record.seq not in chosen and fates.destination(record).name not in names
                self._note_effect(planner, record, fates, step, may_have_landed=strayed)

    def _note_effect(
        self,
        planner: Planner,
        record: WriteRecord,
        fates: Fates,
        step: Callable[[WriteRecord, Write], PastWrite],
        *,
        may_have_landed: bool,
    ) -> None:
        seq, head, fate = record.seq, record.head, fates.of(record)
        # The state knows these even where the history that says so is pruned.
        if letter := self._state.letters.get(seq):
            fate = fate if fate.state == "dead" else Fate("dead", letter.rows, letter.spared)
        elif isinstance(head, records.Queued) and self._state.is_pending(head.lane, seq):
            fate = Fate("pending")
        unsure = fate.state == "unknown" or (fate.state == "dead" and may_have_landed)
        if not (unsure or fate.applied(max(head.rows, 1))):
            return
        try:
            write = decode(record.body)
        except InvalidWrite:
            planner.unknown(seq, f"write {seq} came later, and is damaged")
            return
        if write.op == Op.UNKNOWN:
            planner.unknown(seq, f"write {seq} came later, and what it changed is not known")
        elif unsure:
            planner.later(step(record, write), f"write {seq} came later, and may have landed")
        else:
            planner.later(step(record, write._replace(items=fate.applied_items(write.items))))

    def _in_first_order(self, seqs: list[int]) -> list[tuple[int, int]]:
        def origin(seq: int) -> int:
            try:
                return origin_of(self._ledger.read(seq, body=False))
            except Damaged:
                return seq

        return sorted((origin(seq), seq) for seq in seqs)

    def _readable(self, seq: int) -> tuple[WriteRecord, Write] | None:
        try:
            return dead_part(self._ledger, seq)
        except (InvalidWrite, Damaged) as error:
            self._report.skipped[seq] = str(error)
            return None

    async def _queue(self, record: WriteRecord, write: Write, plan: RetryPlan) -> None:
        seq, letter = record.seq, self._state.letters[record.seq]
        places = letter.rows or range(letter.size)
        if plan.left:
            self._report.skipped[seq] = plan.why_left
            if len(plan.left) == letter.size:
                return
        # Each is checked afresh, against whichever collection has the name now.
        fresh = write._replace(collection_id=0, fingerprint=0)
        again = [
            one
            for one in (
                fresh._replace(op=Op.DELETE, field_ops=None, items=plan.deletes),
                fresh._replace(items=plan.items),
            )
            if one.items
        ]
        self._entries.append((records.Retry(seq, len(again), [places[n] for n in plan.left]), b""))
        alias_of = record.head.alias_of
        for one in again:
            head = records.Queued(
                letter.lane, one.op, len(one.items), None, origin_of(record), alias_of
            )
            self._entries.append((head, one.pack()))
        self._planned.append(seq)
        self._report.retried += [seq] * bool(again)
        self._report.superseded += letter.size - len(plan.items + plan.deletes + plan.left)
        if len(self._planned) >= _COMMIT_LETTERS:
            await self._commit()

    async def _commit(self) -> None:
        entries, planned, self._entries, self._planned = self._entries, self._planned, [], []
        await self._committer.submit(entries)
        self._ledger.release(planned)


def _obstacle(letter: DeadLetter) -> str:
    """Why only an operator can decide to send it, if that is so."""
    if letter.in_doubt:
        return "it may have landed already; look in Milvus first"
    return "it would overwrite another writer's newer change" * letter.conflict


async def _records(journal: Log, start: int, last: int) -> AsyncIterator[AnyRecord | Gap]:
    """The history, read in steps, so that the daemon's other callers need not wait."""
    found = journal.records(start)
    for count in itertools.count():
        if not count % _BETWEEN_YIELDS:
            await asyncio.sleep(0)
        # A segment opens with a checkpoint, so the next record may be in the next segment.
        if prepare := journal.preparation(start + 1):
            await asyncio.to_thread(prepare)
        if (record := next(found, None)) is None or record[0] > last:
            return
        yield record if isinstance(record, Gap) else records.typed(record)
        start = (record.last if isinstance(record, Gap) else record.seq) + 1


def _concerns(record: WriteRecord, fates: Fates, collection_id: int, names: list[str]) -> bool:
    """Whether the write went to this collection, or was made under an alias that now means it."""
    name, went_to = fates.destination(record)
    by_alias = record.head.lane in names[1:] or (record.head.alias_of and record.head.lane in names)
    return bool(name in names or by_alias or 0 != went_to == collection_id)
