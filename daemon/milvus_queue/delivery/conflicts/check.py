"""One check of a collection's late writes, from the walk of its backlog to the journaled result."""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import structlog

from milvus_queue.concurrency.signals import now
from milvus_queue.concurrency.workers import Workers
from milvus_queue.core import records, timeouts
from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.lane import in_order
from milvus_queue.core.ops import Key, Op, Row, Write
from milvus_queue.core.records import Refusal
from milvus_queue.core.settings import Live
from milvus_queue.delivery.conflicts.evidence import Evidence, Refused, Unreadable
from milvus_queue.delivery.conflicts.suspects import Source, Suspects
from milvus_queue.delivery.runs import RunReader
from milvus_queue.delivery.sender import Sender, Shared
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.compare import differing
from milvus_queue.milvus.consistency import TICKS_PER_S
from milvus_queue.milvus.faults import Fault
from milvus_queue.store.bodies import decode, weight
from milvus_queue.store.committer import Committer
from roll_journal import Damaged

log = structlog.get_logger()

_BATCH_BYTES = 512 << 10
_IN_A_RECORD = 1000
_STEP = int(timeouts.CLOCK_STEP_S * TICKS_PER_S)

Rows = dict[Key, Row]
Earlier = dict[Key, Row | None]


class Mirrors(Protocol):
    async def has_whole(self, collection: Collection) -> bool:
        """Whether a mirror has all the collection's rows, with every write that has settled."""

    async def differing(self, collection: Collection, keys: Sequence[Key], rows: Rows) -> Earlier:
        """What the mirror holds, under each of these keys for which Milvus has other `rows`."""

    async def outdate(self, collection: Collection, keys: set[Key]) -> None:
        """The mirror's rows under these keys are of no use as evidence: fetch them again now."""


@dataclass(eq=False)
class Conflicts:
    _shared: Shared
    _committer: Committer
    _workers: Workers
    _live: Live
    _mirrors: Mirrors

    @property
    def are_checked(self) -> bool:
        return self._live.settings.drain.conflicts == "keep"

    async def check(self, sender: Sender, reader: RunReader, on_call: Callable[[], None]) -> None:
        """For a pass, before it sends. Raises `Fault`."""
        began, collection = now(), reader.collection
        evidence = Evidence(self._shared, sender, collection, self._workers, on_call)
        # While Milvus is refusing the backlog, every write in it is being kept waiting.
        refused = sender.fault and not sender.fault.transport
        delayed_until = reader.last if refused else sender.delayed_until
        check = _Check(self._shared, reader, evidence, self._workers, self._mirrors, delayed_until)
        try:
            found = await check.run()
        except Fault as fault:
            await self._committer.record(records.End(sender.lane, failed=sender.pending))
            raise fault.harmless() from None
        if found:
            parts = (found[n : n + _IN_A_RECORD] for n in range(0, len(found), _IN_A_RECORD))
            await self._committer.submit([(records.Conflicts((*part,)), b"") for part in parts])
            log.error(
                "writes conflict with another writer's changes; see `milvus-queue dead list`",
                collection=collection.lane,
                writes=len(found),
                first=found[0].seq,
            )
        # What was written during the check is part of the catch-up, or one would lead to another.
        sender.checked(
            self._shared.ledger.last if now() - began > timeouts.UNDER_WAY_S else check.last,
            now() - began,
        )


class _Moment(NamedTuple):
    timestamp: int  # Milvus's, and never before the true one
    last: int  # the latest write that had been made by then


class _Waiting(NamedTuple):
    seq: int
    age_s: float  # when the check began
    write: Write


@dataclass
class _Page:
    """Keys to look at together."""

    namespace: str | None
    keys: dict[Key, int] = field(default_factory=dict)  # each with its first write
    ages_s: dict[int, float] = field(default_factory=dict)  # of each write
    matched: list[tuple[int, Sequence[Key]]] = field(default_factory=list)  # by filter deletes
    rows: Rows = field(default_factory=dict)  # Milvus's, now


class _Check:
    def __init__(
        self,
        shared: Shared,
        reader: RunReader,
        evidence: Evidence,
        workers: Workers,
        mirrors: Mirrors,
        delayed_until: int,
    ) -> None:
        """It covers the late writes, and all others that sat through the same wait."""
        self._ledger, self._state, self._ages = shared.ledger, shared.ledger.state, shared.ages
        self._reader, self._evidence = reader, evidence
        self._workers, self._mirrors = workers, mirrors
        self._collection, self._schema = reader.collection, reader.collection.schema
        self._suspects, self._began = Suspects(reader.collection), now()
        self._has_mirror = False
        self._clock: int | None = None  # Milvus's timestamp then, if it has as-of reads
        self._undated: list[Write] | None = None  # settled writes that may have landed at any time

        seqs = in_order(filter(None, map(self._state.lanes.get, reader.names)))
        late = bisect_left(
            seqs, True, 1, key=lambda s: not self._ages.has_waited(s, timeouts.LATE_S)
        )
        self.last = min(max(seqs[late - 1], reader.tried, delayed_until), reader.last)
        self._tried = seqs[: bisect_right(seqs, reader.tried)]
        # Young writes are looked at too: once a write lands, no earlier change can be dated.
        # After a move to another Milvus, every row there is newer than the writes from before.
        self._waiting = seqs[
            bisect_left(seqs, self._state.target_since) : bisect_right(seqs, reader.last)
        ]

    async def run(self) -> list[Refusal]:
        suspects = self._suspects
        try:
            await self._find_changes()
        except Unreadable as why:
            log.warning(
                "late writes are sent without a check for conflicts, since Milvus gives no rows",
                collection=self._collection.lane,
                reason=str(why),
            )
        for write in self._undated or ():
            suspects.own_write(write, settled=True)
        async for batch in self._batches(self._tried if suspects else ()):
            await self._workers.run(partial(self._explain, batch))
        async for batch in self._batches(self._waiting if suspects else ()):
            await self._workers.run(partial(self._accuse, batch))
        return suspects.conflicts(self._state.conflicts)

    def _explain(self, batch: list[_Waiting]) -> None:
        for write in self._sendable(batch):
            self._suspects.own_write(write, settled=False)

    def _sendable(self, batch: list[_Waiting]) -> Iterable[Write]:
        return filter(None, (self._reader.without_conflicts(one.seq, one.write) for one in batch))

    def _accuse(self, batch: list[_Waiting]) -> None:
        for seq, _, write in batch:
            self._suspects.late_write(seq, write)

    async def _batches(self, seqs: Iterable[int]) -> AsyncIterator[list[_Waiting]]:
        """Writes that will never be sent are left out, and so are write-throughs."""
        batch, size = [], 0
        for seq in seqs:
            _, made_at, _, body = self._ledger.journal.read(seq)
            if write := await self._reader.sound_write(seq, body):
                batch.append(
                    _Waiting(seq, self._ages.of(seq, made_at) - (now() - self._began), write)
                )
            if (size := size + weight(body)) > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
                await asyncio.sleep(0)
        yield batch

    async def _find_changes(self) -> None:
        pages: dict[str | None, _Page] = {}
        async for batch in self._batches(self._waiting):
            for seq, age_s, write in batch:
                namespace = write.namespace
                if write.op == Op.INSERT and self._schema.key not in write.items[0]:
                    continue
                if self._undated is None and not await self._prepare(namespace):
                    return
                async for keys in self._keys_of(write):
                    page = pages.get(namespace) or pages.setdefault(namespace, _Page(namespace))
                    page.ages_s[seq] = age_s
                    for key in keys:
                        page.keys.setdefault(key, seq)
                    if write.op == Op.FILTER_DELETE:
                        page.matched.append((seq, keys))
                    if len(page.keys) >= self._evidence.page or len(page.matched) > _IN_A_RECORD:
                        await self._look_at(pages.pop(namespace))
        for page in pages.values():
            await self._look_at(page)

    async def _keys_of(self, write: Write) -> AsyncIterator[Sequence[Key]]:
        """Those that the write would touch now, up to a page at a time."""
        if write.op == Op.FILTER_DELETE:
            with suppress(Refused):  # Milvus will refuse the delete as well
                scope = self._collection.scope(write)
                async for matched in self._evidence.matching(write.items[0], scope):
                    yield matched
            return
        key, size = self._schema.key, self._evidence.page
        keys = write.items if write.op == Op.DELETE else [r[key] for r in write.items if key in r]
        for start in range(0, len(keys), size):
            yield keys[start : start + size]

    async def _prepare(self, namespace: str | None) -> bool:
        """Returns whether there is any evidence. Rows that have no keys yet need none."""
        self._undated = []
        await self._evidence.require_loaded()
        with suppress(Damaged, InvalidWrite):  # then anything may have been written, at any time
            seqs = self._state.landings.undated.get(self._collection.id, ())
            self._undated = [decode(self._ledger.read(seq).body) for seq in seqs]
            is_known = all(write.op != Op.UNKNOWN for write in self._undated)
            if is_known and (clock := await self._evidence.clock(namespace)):
                self._clock = clock - int((now() - self._began) * TICKS_PER_S)
        self._suspects.own_sweeps(self._undated, settled=True)
        async for batch in self._batches(self._tried):
            self._suspects.own_sweeps(self._sendable(batch), settled=False)
        self._has_mirror = await self._mirrors.has_whole(self._collection)
        return bool(self._clock or self._has_mirror)

    async def _look_at(self, page: _Page) -> None:
        page.rows = await self._evidence.rows(page.keys, page.namespace)
        keys = [*page.keys] if self._has_mirror else []
        mirrored = await self._mirrors.differing(self._collection, keys, page.rows)
        # Milvus forgets a row that was deleted and compacted away, so it cannot date its absence.
        datable = [key for key in mirrored if key in page.rows and self._clock]
        undatable = {key: mirrored[key] for key in mirrored.keys() - datable}
        await self._note(page, undatable, min(max(page.ages_s), self.last), Source(is_mirror=True))
        if self._clock:
            delivered = self._state.landings.last_timestamp(self._collection.id)
            then = page.rows | await self._date(page, datable, self._moments(page, self._clock, 1))
            # If the mirror was wrong before the write, it would later blame that write's landing.
            if stale := await self._workers.run(
                partial(differing, self._schema, datable, mirrored, then)
            ):
                await self._mirrors.outdate(self._collection, {*stale})
            others = [key for key in page.keys if key not in mirrored]
            await self._date(page, others, self._moments(page, self._clock, delivered))
        for seq, matched in page.matched:
            self._suspects.note_matches(seq, page.namespace, matched)

    def _moments(self, page: _Page, clock: int, earliest: int) -> list[_Moment]:
        """A write's time is its age before Milvus's present, so the two clocks need not agree."""
        last_by_then: dict[int, int] = {}
        for seq, age_s in page.ages_s.items():
            if age_s >= -timeouts.CLOCK_STEP_S:
                earliest = max(earliest, clock - int(age_s * TICKS_PER_S))
            rounded = (earliest // _STEP + 2) * _STEP
            last_by_then[min(rounded, max(clock, earliest))] = seq
        return [*map(_Moment._make, last_by_then.items())]

    async def _date(self, page: _Page, keys: list[Key], moments: list[_Moment]) -> Earlier:
        """Find the keys whose rows have changed since the first of these moments, and when."""
        changed = await self._changed_since(page, keys, moments[0])
        # A row that expired between the two reads has only seemed to change.
        again = await self._evidence.rows(changed, page.namespace)
        changed = {key: then for key, then in changed.items() if then != again.get(key)}
        await self._note_as_of(page, changed, moments[0])
        await self._bisect(page, [*changed], moments[1:])
        return changed

    async def _bisect(self, page: _Page, keys: list[Key], moments: list[_Moment]) -> None:
        if keys and moments:
            moment = moments[middle := len(moments) // 2]
            later = await self._changed_since(page, keys, moment)
            await self._note_as_of(page, later, moment)
            await self._bisect(page, [*later], moments[middle + 1 :])
            await self._bisect(page, [key for key in keys if key not in later], moments[:middle])

    async def _changed_since(self, page: _Page, keys: list[Key], moment: _Moment) -> Earlier:
        then = await self._evidence.rows(keys, page.namespace, moment.timestamp)
        return await self._workers.run(partial(differing, self._schema, keys, then, page.rows))

    async def _note_as_of(self, page: _Page, changed: Earlier, moment: _Moment) -> None:
        held = [key for key, then in changed.items() if then]
        rows = await self._evidence.count(held, page.namespace, moment.timestamp) if held else 0
        await self._note(page, changed, moment.last, Source(False, hides_rows=rows > len(held)))

    async def _note(self, page: _Page, changed: Earlier, until: int, source: Source) -> None:
        """These rows have changed since the writes up to `until` were made."""

        def add() -> None:
            for key, then in changed.items():
                if page.keys[key] <= until:
                    self._suspects.add(
                        (page.namespace, key), then, page.rows.get(key), until, source
                    )

        if changed:
            await self._workers.run(add)
