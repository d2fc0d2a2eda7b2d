"""Reading a lane's next run from the journal: as many writes as are safe to send, and resend."""

import asyncio
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.fold import Action, Fold, Origin
from milvus_queue.core.lane import Lane
from milvus_queue.core.ops import DEFAULT_PARTITION, Op, Write
from milvus_queue.core.records import Refusal
from milvus_queue.core.reducer import Scope
from milvus_queue.milvus import proto
from milvus_queue.milvus.catalog import Collection
from milvus_queue.milvus.checks import check_again, is_once
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.link import Link
from milvus_queue.store.bodies import decode
from milvus_queue.store.ledger import Ledger
from roll_journal import Record

RUN_ROWS = 100_000
RUN_BYTES = 12 << 20  # of folded rows, so hot keys make for long runs
ROW_OVERHEAD_BYTES = 500  # what a decoded row takes beyond its payload
_READ_BETWEEN_YIELDS = 512 << 10
_UNDER_WAY_S = 1.0
_CLOCK_LAG_S = 0.25  # Milvus moves its clock on every 50 ms, and less often when it is busy
_LOOK_AHEAD = 1000  # writes
_DELETE, _FILTER_DELETE, _INSERT = Op.DELETE, Op.FILTER_DELETE, Op.INSERT  # quicker than Op.X


@dataclass
class Run:
    """One of: a fold, a barrier, or writes that are sent once."""

    seqs: list[int] = field(default_factory=list)
    rows: int = 0
    fold: Fold = field(default_factory=Fold)
    folded_rows: int = 0
    barrier: Write | None = None
    once: list[Write] = field(default_factory=list)
    once_bytes: int = 0
    refusals: list[Refusal] = field(default_factory=list)
    cut: bool = False  # more was waiting than it could take


class RunReader:
    """Reads for one pass, against the schema that the pass began with."""

    def __init__(
        self, ledger: Ledger, link: Link, collection: Collection, lane: Lane, *, recheck: bool
    ) -> None:
        """With `recheck`, even a write that passed this schema at the door is checked."""
        self._ledger, self._link, self._lane = ledger, link, lane
        self.collection, self._recheck = collection, recheck
        self._partitions_listed = False
        self._existing: dict[int, bool] = {}
        self._scopes: dict[object, Scope] = {}
        self._key_of = itemgetter(collection.schema.key)
        self._folded_as = [collection.effective(op, link.server) for op in Op]

    async def read(self, *, last: float, once_bytes: int) -> Run:
        """Writes that are sent once share a request up to `once_bytes`. Raises `Damaged`."""
        run, unyielded, lane = Run(), 0, self._lane
        for seq, rows in zip(lane.seqs[: RUN_ROWS + 1], lane.sizes, strict=False):
            full = run.rows + rows > RUN_ROWS or run.fold.size >= RUN_BYTES or run.barrier
            if seq in lane.attended or (run.seqs and (full or seq > last)):
                run.cut = True
                break
            record = self._ledger.journal.read(seq)
            size = len(record.body or b"") + ROW_OVERHEAD_BYTES * rows
            try:
                write = await self._checked(record)
            except InvalidWrite as error:
                if run.once:
                    run.cut = True
                    break
                run.refusals.append(Refusal(seq, None, str(error)))
            else:
                if not self._add(run, seq, write, size, once_bytes):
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
        start = self._lane.span(0, last).stop
        return self._lane.seqs[start : start + _LOOK_AHEAD]

    async def sound_write(self, seq: int) -> Write | None:
        """None for one that is attended, or that will be parked in its turn."""
        await asyncio.sleep(0)
        with suppress(InvalidWrite):
            if seq not in self._lane.attended:
                return await self._checked(self._ledger.journal.read(seq))
        return None

    async def _checked(self, record: Record) -> Write:
        """Raises `InvalidWrite` for a write that the collection, as it is now, cannot take."""
        collection, server, write = self.collection, self._link.server, decode(record)
        if write.collection_id not in (0, collection.id):
            await self._require_meant_for_it(record, write.collection_id)
        try:
            server.require(write)  # the server may be another than the one that the door knew
        except InvalidWrite:
            if not server.version:
                raise Fault(Outcome.NOT_NOW, "Milvus has not said which version it is") from None
            raise
        if write.fingerprint != collection.schema.fingerprint or self._recheck:
            await self._list_partitions(write)
            check_again(collection, server, write)
        return write

    async def _require_meant_for_it(self, record: Record, meant_id: int) -> None:
        """The door knew another collection by this name. Either may have had it at the time."""
        collection, ledger = self.collection, self._ledger
        if record.seq <= ledger.state.target_since:
            return  # the journal has moved to another Milvus since
        # A write that has hardly waited could have met the same change on its way there directly.
        # So only one that has waited is parked when it is not clear which of the two came first.
        has_waited = ledger.journal.clock() - record.time > _UNDER_WAY_S
        created_at = collection.described.created_utc_timestamp / 1000
        if not 0 < created_at <= record.time - (_CLOCK_LAG_S if has_waited else 0):
            raise InvalidWrite.at(
                f"{collection.lane} was dropped and created again after this write"
            )
        if has_waited and await self._exists(meant_id):  # Milvus does not date a rename
            raise InvalidWrite.at(
                f"another collection has taken the name {collection.lane}, perhaps after this write"
            )

    async def _exists(self, collection_id: int) -> bool:
        if collection_id not in self._existing:
            request = proto.milvus.DescribeCollectionRequest(
                db_name=self.collection.database, collectionID=collection_id
            )
            try:
                await self._link.call("DescribeCollection", request, self._link.timeout_s)
            except Fault as fault:
                if fault.transport:
                    raise
                self._existing[collection_id] = False
        return self._existing.setdefault(collection_id, True)

    async def _list_partitions(self, write: Write) -> None:
        """Only Milvus's own word that a partition is missing may make a write dead."""
        if write.partition not in ("", DEFAULT_PARTITION) and not self._partitions_listed:
            request = self.collection.request("ShowPartitions")
            shown = await self._link.call("ShowPartitions", request, self._link.timeout_s)
            self.collection.partitions = list(shown.partition_names)
            self._partitions_listed = True
            self._scopes.clear()

    def _add(self, run: Run, seq: int, write: Write, size: int, once_bytes: int) -> bool:
        """Returns whether the write could join the run."""
        if write.op == _FILTER_DELETE:
            run.barrier = None if run.seqs else write
            return not run.seqs
        if is_once(self.collection.schema, write):
            fits = run.once and run.once_bytes + size <= once_bytes
            if run.seqs and not (fits and self.commute(run.once[0], write)):
                return False
            run.once.append(write)
            run.once_bytes += size
            return True
        if run.once or not self.fold_into(run.fold, seq, write, size // len(write.items)):
            return False
        run.folded_rows += len(write.items)
        return True

    def commute(self, one: Write, other: Write) -> bool:
        """Whether both only add rows, in one place, under keys that Milvus makes."""
        key = self.collection.schema.key
        same = one.destination == other.destination
        return same and one.op == _INSERT and key not in one.items[0] | other.items[0]

    def fold_into(
        self, fold: Fold, seq: int, write: Write, row_size: int, places: list[int] | None = None
    ) -> bool:
        """Add the write's rows, or those at `places`. Returns whether the fold admitted them."""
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
            write = await self._checked(self._ledger.journal.read(seq))
            self.fold_into(fold, seq, write, 0, [place for _, place in group])
            await asyncio.sleep(0)
        [action] = fold.actions.values()
        return action
