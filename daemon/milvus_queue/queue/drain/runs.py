"""Reading a lane's next run from the journal: as many writes as are safe to send, and resend."""

import asyncio
from dataclasses import dataclass, field
from itertools import groupby, repeat
from operator import itemgetter

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.fold import Action, Fold, Origin, Scope
from milvus_queue.core.ops import DEFAULT_PARTITION, Op, Write
from milvus_queue.core.records import Refusal
from milvus_queue.milvus.catalog import Collection
from milvus_queue.milvus.checks import check_shape, check_write, is_once
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.queue.parts import Parts
from milvus_queue.store.export import decode
from roll_journal import Record

RUN_ROWS = 100_000
RUN_BYTES = 12 << 20  # of folded rows, so hot keys make for long runs
ROW_OVERHEAD_BYTES = 500  # what a decoded row takes beyond its payload
_READ_BETWEEN_YIELDS = 512 << 10
_FOLDED_AS = tuple(Op.UPSERT if op == Op.INSERT else op for op in Op)
_DELETE, _FILTER_DELETE = Op.DELETE, Op.FILTER_DELETE  # an enum's attributes are slow to read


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

    def __init__(self, parts: Parts, collection: Collection, *, recheck: bool) -> None:
        """With `recheck`, even a write that passed this schema at the door is checked."""
        self._parts, self.collection, self._recheck = parts, collection, recheck
        self._partitions_listed = False
        self._scopes: dict[object, Scope] = {}
        self._key_of = itemgetter(collection.schema.key)

    async def read(self, lane: str, *, before: float, once_bytes: int) -> Run:
        """Writes that are sent once share a request up to `once_bytes`. Raises `Damaged`."""
        run, unyielded = Run(), 0
        pending, read = self._parts.state.lanes[lane], self._parts.ledger.journal.read
        for seq, rows in zip(pending.seqs[: RUN_ROWS + 1], pending.sizes, strict=False):
            full = run.rows + rows > RUN_ROWS or run.fold.size >= RUN_BYTES or run.barrier
            if seq >= before or (run.seqs and full):
                run.cut = True
                break
            record = read(seq)
            size = len(record.body or b"") + ROW_OVERHEAD_BYTES * rows
            try:
                write = decode(record)
                if not self._still_checked(record, write):
                    await self._list_partitions(write)
                    self._check(write)
            except InvalidWrite as error:
                if run.once or run.barrier:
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

    def _still_checked(self, record: Record, write: Write) -> bool:
        collection = self.collection
        replaced = (
            write.collection_id not in (0, collection.id)
            and record.seq > self._parts.state.target_since
            # A write made after the new one's creation was meant for it, whatever the catalog said.
            and not 0 < collection.described.created_utc_timestamp <= record.time * 1000
        )
        if replaced:
            raise InvalidWrite.at(
                f"{collection.lane} was dropped and created again after this write"
            )
        return write.fingerprint == collection.schema.fingerprint and not self._recheck

    async def _list_partitions(self, write: Write) -> None:
        """Only Milvus's own word that a partition is missing may make a write dead."""
        if write.partition not in ("", DEFAULT_PARTITION) and not self._partitions_listed:
            request = self.collection.request("ShowPartitions")
            shown = await self._parts.link.call("ShowPartitions", request, self._parts.timeout_s)
            self.collection.partitions = list(shown.partition_names)
            self._partitions_listed = True
            self._scopes.clear()

    def require_same(self, fresh: Collection) -> None:
        old = self.collection
        if (fresh.id, fresh.schema.fingerprint) != (old.id, old.schema.fingerprint):
            raise Fault(Outcome.NOT_NOW, "the collection changed during the pass", unapplied=True)

    def _check(self, write: Write) -> None:
        check_shape(Op(write.op), write.items)
        vectors = self.collection.schema.vectors
        for name, element in write.vectors.items():
            given = any(name in row for row in write.items if type(row) is dict)
            if given and vectors.get(name) != element:
                raise InvalidWrite.at(f"is no longer a {element} vector in the schema", field=name)
        check_write(self.collection, self._parts.link.server, write)

    def _add(self, run: Run, seq: int, write: Write, size: int, once_bytes: int) -> bool:
        if write.op == _FILTER_DELETE:
            run.barrier = None if run.seqs else write
            return not run.seqs
        if is_once(self.collection.schema, write):
            fits = run.once and run.once_bytes + size <= once_bytes
            if run.seqs and not (fits and self._share_a_request(run.once[0], write)):
                return False
            run.once.append(write)
            run.once_bytes += size
            return True
        where = write.destination
        scope = self._scopes.get(where) or self._scopes.setdefault(
            where, self.collection.scope(write)
        )
        if run.once or not self._fold(run.fold, seq, write, scope, size // len(write.items)):
            return False
        run.folded_rows += len(write.items)
        return True

    def _share_a_request(self, first: Write, write: Write) -> bool:
        key = self.collection.schema.key
        same = first.destination == write.destination
        return same and write.op == Op.INSERT and key not in first.items[0] | write.items[0]

    def _fold(
        self,
        fold: Fold,
        seq: int,
        write: Write,
        scope: Scope,
        row_size: int,
        places: list[int] | None = None,
    ) -> bool:
        items = write.items if places is None else [write.items[place] for place in places]
        op = _FOLDED_AS[write.op]
        keys, rows = (items, repeat({})) if op is _DELETE else ([*map(self._key_of, items)], items)
        if not fold.admits(op, scope, keys):
            return False
        origins = zip(repeat(seq), places or range(len(items)))
        fold.add(op, scope, keys, rows, origins, row_size)
        return True

    async def refold(self, origins: list[Origin], scope: Scope) -> Action:
        """The action for some of one key's writes, read again from the journal."""
        fold = Fold()
        for seq, group in groupby(origins, itemgetter(0)):
            write = decode(self._parts.ledger.journal.read(seq))
            if write.fingerprint != self.collection.schema.fingerprint:
                self._check(write)
            self._fold(fold, seq, write, scope, 0, [place for _, place in group])
            await asyncio.sleep(0)
        [action] = fold.actions.values()
        return action
