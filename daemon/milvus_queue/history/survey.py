"""The writes in a history, each with what became of it.

A write's fate is recorded after the write. So the heads are read first, and the bodies afterwards.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import msgpack

from milvus_queue.core import records
from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import DEFAULT_PARTITION, DELETE_OPS, ITEMLESS_OPS, Key, Op, Write
from milvus_queue.core.records import AnyRecord, WriteRecord, is_write
from milvus_queue.core.reducer import Scope
from milvus_queue.history.reader import DaemonCalls, History, bodies_where
from milvus_queue.store.bodies import decode
from milvus_queue.store.fates import Fate, Fates
from roll_journal import Damaged, Gap

WIPES = (Op.TRUNCATE, Op.DROP)


class KnownAs(NamedTuple):
    """A collection as it is now: its name, its aliases and, unless it is on Lite, its id."""

    lane: str
    aliases: Sequence[str] = ()
    id: int = 0
    name_of: Callable[[int], str | None] = lambda _: None  # asks Milvus about another id

    def is_another(self, collection_id: int) -> bool:
        """Whether that collection still exists, under some other name."""
        return self.name_of(collection_id) not in (None, self.lane)

    @classmethod
    def described(cls, daemon: DaemonCalls, reply: dict[str, Any]) -> "KnownAs":
        """From the reply to the daemon's `describe`."""
        name_of = cache(lambda other: daemon.ask("name_of", lane=reply["lane"], id=other))
        return cls(reply["lane"], reply["aliases"], reply["id"], name_of)


class Written(NamedTuple):
    record: WriteRecord
    write: Write | None  # None if the record's body is damaged
    fate: Fate
    made_keys: Sequence[Key] = ()  # those that Milvus gave its rows, if the journal has them

    def decoded(self) -> Write:
        """Raises `Damaged` if the body is."""
        if self.write is None:
            raise Damaged(f"cannot read write {self.record.seq}: its payload is damaged on disk")
        return self.write


def written(record: WriteRecord, fates: Fates, answer: AnyRecord | None = None) -> Written:
    try:
        write = decode(record.body)
    except InvalidWrite:
        write = None
    keys = msgpack.unpackb(answer.body) if answer and answer.body else ()
    return Written(record, write, fates.of(record), keys)


def scope_of(write: Write) -> Scope:
    """With no partition named, a delete covers them all and a row goes to the default one."""
    everywhere = write.op in DELETE_OPS or write.op in ITEMLESS_OPS
    return Scope(write.partition or ("" if everywhere else DEFAULT_PARTITION), write.namespace)


def belongs(names: KnownAs, fates: Fates, record: WriteRecord, write: Write | None = None) -> bool:
    """Whether a write is in this collection's history. `write` is None if its body is damaged.

    A history follows its collection's id through renames. The history of a collection that is gone
    passes to the one that has its name now, which is how a lost collection is refilled.

    Format 1 did not record that a name turned out to be an alias. So a write under the name of a
    present alias counts too, unless it was validated against a collection that had that name then.
    """
    head, (home, _) = record.head, fates.destination(record)
    if head.alias_of and fates.is_pending(record) and head.lane in (names.lane, *names.aliases):
        return True
    if names.id and (went_to := _collection_id(fates, record, write)):
        return went_to == names.id or (home == names.lane and not names.is_another(went_to))
    unresolved = isinstance(head, records.Queued) and not (write and write.collection_id)
    return home == names.lane or (unresolved and home in names.aliases)


def _collection_id(fates: Fates, record: WriteRecord, write: Write | None) -> int:
    """Where it was sent or, if no record says that, the collection that it was validated for."""
    return fates.destination(record).id or (write.collection_id if write else 0)


def is_related(
    names: KnownAs, fates: Fates, record: WriteRecord, write: Write | None = None
) -> bool:
    """Whether the write belongs, or its retry does, or it has this name and belongs to no other."""
    retry = fates.retry_of(record)
    if belongs(names, fates, record, write):
        return True
    if retry and belongs(names, fates, record._replace(seq=retry)):
        return True
    if record.head.lane != names.lane:
        return False
    if fates.of(record).state == "refused":  # perhaps because the name meant another collection
        return True
    if went_to := _collection_id(fates, record, write):
        return not names.is_another(went_to)
    return fates.destination(record).name in (None, names.lane)


def may_be_related(names: KnownAs, fates: Fates, record: WriteRecord) -> bool:
    """Whether the write's body is worth reading. Without it, the collection id may be unknown."""
    return is_related(names, fates, record) or bool(names.id and not fates.destination(record).id)


class Survey:
    """One reading of the heads, from `start` to the end of the history as it is now."""

    def __init__(
        self,
        history: History,
        start: int | None = None,
        also: Callable[[AnyRecord | Gap], None] | None = None,
    ) -> None:
        self.history, self.fates = history, Fates()
        self.start = start or history.first
        self.gaps = [history.pruned] if history.pruned and not start else []
        self.lanes: set[str] = set()  # the names that were written to
        self.itemless: list[WriteRecord] = []  # truncates, drops and changes of unknown content
        for record in history.records(self.start, selector=bodies_where(_has_small_body)):
            if record is None:
                continue
            self.fates.see(record)
            if isinstance(record, Gap):
                self.gaps.append(record)
            elif is_write(record):
                self.lanes.add(record.head.lane)
                if record.head.op in ITEMLESS_OPS:
                    self.itemless.append(record)
            if also:
                also(record)
        self.end = history.end

    def wipes(self, names: KnownAs) -> list[Written]:
        """The collection's truncates and drops that took effect."""
        every = (written(record, self.fates) for record in self.itemless)
        found = (w for w in every if belongs(names, self.fates, w.record, w.write))
        return [w for w in found if w.write and w.write.op in WIPES and w.fate.state == "delivered"]

    def writes(
        self,
        wanted: Callable[[WriteRecord], bool],
        start: int | None = None,
        stop: float = math.inf,
    ) -> Iterator[Written]:
        """The `wanted` writes, in order. One whose keys Milvus made comes when they were made."""
        made = self.fates.made_keys
        answered: dict[int, WriteRecord] = {}  # an answer that is still to come, and its write

        def needed(record: AnyRecord) -> bool:
            return record.seq in answered or (is_write(record) and wanted(record))

        start, stop = start or self.start, min(stop, self.end)
        for record in self.history.records(start, stop, bodies_where(needed)):
            if isinstance(record, Gap):
                if not any(gap.first <= record.first <= gap.last for gap in self.gaps):
                    raise Damaged(f"records {record} were removed while they were being read")
            elif record is None or not needed(record):
                continue
            elif record.seq in answered:
                yield written(answered.pop(record.seq), self.fates, record)
            elif is_write(record) and made.get(record.seq, stop) < stop:
                answered[made[record.seq]] = record
            elif is_write(record):
                yield written(record, self.fates)

    def writes_to(self, names: KnownAs) -> Iterator[Written]:
        for found in self.writes(partial(may_be_related, names, self.fates)):
            if belongs(names, self.fates, found.record, found.write):
                yield found


def _has_small_body(record: AnyRecord) -> bool:
    """Answers list the keys that Milvus made, and itemless writes say which partition they hit."""
    return isinstance(record.head, records.Answer) or (
        is_write(record) and record.head.op in ITEMLESS_OPS
    )
