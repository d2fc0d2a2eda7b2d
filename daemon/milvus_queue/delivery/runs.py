"""Reading a collection's next run from the journal: the writes that are safe to send together."""

import asyncio
import heapq
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice, repeat
from math import inf
from operator import itemgetter
from typing import Any

from milvus_queue.core import timeouts
from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.fold import Action, Fold, Origin
from milvus_queue.core.ops import DEFAULT_PARTITION, Op, Write
from milvus_queue.core.records import Refusal, WriteRecord
from milvus_queue.core.reducer import Scope
from milvus_queue.delivery.sender import Shared
from milvus_queue.milvus.checks import check_again, is_at_most_once
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.filters.literals import narrowed
from milvus_queue.store.bodies import decode, weight

RUN_ROWS = 100_000
RUN_BYTES = 12 << 20  # of folded rows, so hot keys make for long runs
_READ_BETWEEN_YIELDS = 512 << 10
# Reading, decoding and folding a large write each take long, so other calls are served in between.
_LARGE_BYTES, _OTHERS_TURN_S = 8 << 20, 0.002
_LOOK_AHEAD = 1000  # writes
_DELETE, _FILTER_DELETE, _INSERT = Op.DELETE, Op.FILTER_DELETE, Op.INSERT  # quicker than Op.X


@dataclass
class Run:
    """One of: a fold, a filter delete, or writes that are sent at most once."""

    seqs: list[int] = field(default_factory=list)
    rows: int = 0
    fold: Fold = field(default_factory=Fold)
    folded_rows: int = 0
    filter_delete: Write | None = None
    at_most_once: list[Write] = field(default_factory=list)
    at_most_once_bytes: int = 0
    refusals: list[Refusal] = field(default_factory=list)
    cut: bool = False  # more was waiting than it could take


class RunReader:
    """Reads for one pass, against the schema that the pass began with."""

    def __init__(
        self,
        shared: Shared,
        collection: Collection,
        names: Sequence[str],
        last: int,
        recheck: bool,
    ) -> None:
        """It reads the lanes of these `names`, up to `last`.

        With `recheck`, even a write that was validated against this schema is validated again.
        """
        self._ledger, self._link, self._catalog = shared.ledger, shared.link, shared.catalog
        self.collection, self.last, self._recheck = collection, last, recheck
        self.names = [*{collection.lane: None} | dict.fromkeys(names)]
        lanes = [self._ledger.state.lanes[name] for name in names]
        self.tried = max(lane.tried for lane in lanes)
        self._conflicts = self._ledger.state.conflicts
        self._through = set().union(*(lane.through for lane in lanes))
        self._created_at: float | None = None
        self._partitions_listed = False
        self._existing: dict[int, bool] = {}
        self._scopes: dict[object, Scope] = {}
        self._key_of = itemgetter(collection.schema.key)
        self._folded_as = [collection.effective(op, self._link.server) for op in Op]

    def writes(self, after: int = 0) -> Iterator[tuple[int, int]]:
        """The next writes in order, each with its number of rows."""
        found = []
        for lane in filter(None, map(self._ledger.state.lanes.get, self.names)):
            span = lane.span(after + 1, self.last)
            span = slice(span.start, min(span.stop, span.start + RUN_ROWS + 1))
            found.append(zip(lane.seqs[span], lane.sizes[span], strict=True))
        return islice(heapq.merge(*found), RUN_ROWS + 1)

    async def read(self, *, last: float, at_most_once_bytes: int) -> Run:
        """Writes that are sent at most once share a request up to that size. Raises `Damaged`."""
        run, unyielded = Run(), 0
        for seq, rows in self.writes():
            full = run.rows + rows > RUN_ROWS or run.fold.size >= RUN_BYTES or run.filter_delete
            if seq in self._through or (run.seqs and (full or seq > last)):
                run.cut = True
                break
            body = self._ledger.journal.read(seq).body
            size = weight(body, rows)
            try:
                if size > _LARGE_BYTES:
                    await asyncio.sleep(_OTHERS_TURN_S)
                write = await self._checked(seq, body)
                if size > _LARGE_BYTES:
                    await asyncio.sleep(_OTHERS_TURN_S)
            except InvalidWrite as error:
                if run.at_most_once:
                    run.cut = True
                    break
                run.refusals.append(Refusal(seq, None, str(error)))
            else:
                if not self._add(run, seq, write, size, at_most_once_bytes):
                    run.cut = True
                    break
            run.seqs.append(seq)
            run.rows += rows
            if (unyielded := unyielded + size) > _READ_BETWEEN_YIELDS:
                unyielded = 0
                await asyncio.sleep(0)
        return run

    def later(self, last: int) -> Sequence[int]:
        """The next few writes after `last`."""
        return [seq for seq, _ in islice(self.writes(last), _LOOK_AHEAD)]

    async def sound_write(self, seq: int, body: bytes | None = None) -> Write | None:
        """None for a write-through, or for a write that will become a dead letter in its turn."""
        if body is None:
            await asyncio.sleep(0)
            body = self._ledger.journal.read(seq).body
        try:
            return None if seq in self._through else await self._checked(seq, body)
        except InvalidWrite:
            return None

    async def _checked(self, seq: int, body: bytes | None) -> Write:
        """Raises `InvalidWrite` for a write that the collection, as it is now, cannot take."""
        collection, server, write = self.collection, self._link.server, decode(body)
        if write.collection_id not in (0, collection.id):
            await self._require_meant_for_it(self._ledger.read(seq), write.collection_id)
        try:
            server.require(write)  # the server may be another than the one that took the write
        except InvalidWrite:
            if not server.version:
                raise Fault(Outcome.NOT_NOW, "Milvus has not said which version it is") from None
            raise
        if write.fingerprint != collection.schema.fingerprint or self._recheck:
            await self._list_partitions(write)
            check_again(collection, server, write)
        return write

    async def _require_meant_for_it(self, record: WriteRecord, cached_id: int) -> None:
        """The name was cached with another collection id. Decide which one the write meant.

        When it is not clear which of the two came first, only a write that has waited is refused.
        """
        if record.head.alias_of or record.seq <= self._ledger.state.target_since:
            return  # it follows its alias, or the journal has moved to another Milvus since
        name = record.head.lane
        has_waited = self._ledger.journal.clock() - record.time > timeouts.UNDER_WAY_S
        margin_s = timeouts.CLOCK_STEP_S if has_waited else 0
        if await self._creation_time() > record.time - margin_s:
            raise InvalidWrite.at(f"{name} was dropped and created again after this write")
        if has_waited and await self._exists(cached_id):  # Milvus does not date a rename
            raise InvalidWrite.at(
                f"another collection has taken the name {name}, perhaps after this write"
            )

    async def _creation_time(self) -> float:
        """By this host's clock, which may be set differently from Milvus's."""
        if self._created_at is None:
            milvus_now = await self._link.clock_s()
            ahead_s = self._ledger.journal.clock() - milvus_now if milvus_now else 0
            created_at = self.collection.described.created_utc_timestamp / 1000 or inf
            # A difference of less than a step is only the lag of Milvus's reading.
            self._created_at = created_at + (ahead_s if abs(ahead_s) > timeouts.CLOCK_STEP_S else 0)
        return self._created_at

    async def _exists(self, collection_id: int) -> bool:
        if collection_id not in self._existing:
            name = await self._catalog.name_of(self.collection.database, collection_id)
            self._existing[collection_id] = name is not None
        return self._existing[collection_id]

    async def _list_partitions(self, write: Write) -> None:
        """A write is dead for a missing partition only if Milvus, and not the cache, says so."""
        if write.partition not in ("", DEFAULT_PARTITION) and not self._partitions_listed:
            request = self.collection.request("ShowPartitions")
            shown = await self._link.call("ShowPartitions", request, self._link.timeout_s)
            self.collection.partitions = list(shown.partition_names)
            self._partitions_listed = True
            self._scopes.clear()

    def _add(self, run: Run, seq: int, write: Write, size: int, at_most_once_bytes: int) -> bool:
        """Returns whether the write could join the run."""
        if (sendable := self.without_conflicts(seq, write)) is None:
            return not run.at_most_once
        if write.op == _FILTER_DELETE:
            run.filter_delete = None if run.seqs else sendable
            return not run.seqs
        if is_at_most_once(self.collection.schema, write):
            fits = run.at_most_once and run.at_most_once_bytes + size <= at_most_once_bytes
            if run.seqs and not (fits and self.commute(run.at_most_once[0], write)):
                return False
            run.at_most_once.append(sendable)
            run.at_most_once_bytes += size
            return True
        if run.at_most_once or not self.fold_into(run.fold, seq, write, size // len(write.items)):
            return False
        run.folded_rows += len(sendable.items)
        return True

    def without_conflicts(self, seq: int, write: Write) -> Write | None:
        """What may be sent of a write, if anything."""
        if (conflict := self._conflicts.get(seq)) is None:
            return write
        if conflict.spared:
            return write._replace(items=[narrowed(write.items[0], conflict.spared)])
        items = [write.items[place] for place in conflict.other_rows(len(write.items))]
        return write._replace(items=items) if items else None

    def commute(self, one: Write, other: Write) -> bool:
        """Whether both only add rows, in one place, under keys that Milvus makes."""
        key = self.collection.schema.key
        same = one.destination == other.destination
        return same and one.op == _INSERT and key not in one.items[0] | other.items[0]

    def fold_into(
        self, fold: Fold, seq: int, write: Write, row_size: int, places: list[int] | None = None
    ) -> bool:
        """Add the rows that are no conflicts, or those at `places`. Returns whether they fit."""
        if places is None and seq in self._conflicts:
            places = self._conflicts[seq].other_rows(len(write.items))
        where = write.destination
        scope = self._scopes.get(where) or self._scopes.setdefault(
            where, self.collection.scope(write)
        )
        items = write.items if places is None else [write.items[place] for place in places]
        op = self._folded_as[write.op]
        keys, rows = (items, repeat({})) if op is _DELETE else ([*map(self._key_of, items)], items)
        if not fold.admits(op, scope, keys):
            return False
        if op is _INSERT:
            keys = self._apart_by_tenant(keys, items)
        fold.add(op, scope, keys, rows, zip(repeat(seq), places or range(len(items))), row_size)
        return True

    def _apart_by_tenant(self, keys: list[Any], rows: list[Any]) -> list[Hashable]:
        """One insert may hold a key under two tenants, and those are two rows."""
        first: dict[Hashable, Any] = {}
        pairs = zip(keys, map(self.collection.schema.tenant_of, rows), strict=True)
        return [k if first.setdefault(k, tenant) == tenant else (k, tenant) for k, tenant in pairs]

    async def refold(self, origins: list[Origin]) -> Action:
        """The action for some of one key's writes, read again from the journal."""
        fold = Fold()
        for seq, group in groupby(origins, itemgetter(0)):
            write = await self._checked(seq, self._ledger.journal.read(seq).body)
            self.fold_into(fold, seq, write, 0, [place for _, place in group])
            await asyncio.sleep(0)
        [action] = fold.actions.values()
        return action
