"""Sending one batch to Milvus."""

import asyncio
from collections.abc import Callable

from milvus_queue.core.circuit import backoff_s
from milvus_queue.core.fold import Action, Scope
from milvus_queue.core.ops import Op, Row, Write
from milvus_queue.milvus import writes
from milvus_queue.milvus.catalog import Collection
from milvus_queue.milvus.consistency import Delivered
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.filters.literals import keys_filter
from milvus_queue.milvus.proto import Message
from milvus_queue.milvus.writes import Call
from milvus_queue.queue.parts import Parts

PATIENCE_S = 60.0
_SLACK_S = 60.0  # on top of a call's deadline, before a pass counts as hung


class Sender:
    """Sends for one pass. Every failure is raised as a `Fault`."""

    def __init__(
        self,
        parts: Parts,
        collection: Collection,
        part: str,
        on_wait: Callable[[Fault | None], bool],
        delivered: dict[str, Delivered],
    ) -> None:
        """`on_wait` hears why the pass is waiting, or None when it goes on; False ends the wait."""
        self._parts, self._collection, self._part = parts, collection, part
        self._on_wait, self._delivered = on_wait, delivered
        self._landed = False

    def build(self, batch: list[Action]) -> Call | None:
        """The call for a batch, unless that depends on which of its rows exist."""
        op, scope = batch[0].op, batch[0].scope
        if op == Op.DELETE:
            text = keys_filter(self._collection.schema.key, (action.key for action in batch))
            return writes.delete_call(self._collection, scope, text)
        return None if op == Op.UPDATE else self._rows(op, scope, [action.row for action in batch])

    async def build_update(
        self, scope: Scope, rows: list[Row], field_ops: dict[str, str] | None = None
    ) -> Call | None:
        """Milvus would insert, or refuse, an update of an unknown key, so those are left out."""
        key = self._collection.schema.key
        call = writes.existence_call(self._collection, scope, [row[key] for row in rows])
        found = set(writes.found_keys(self._collection, await self.read(call)))
        rows = [row for row in rows if row[key] in found]
        return self._rows(Op.UPDATE, scope, rows, field_ops) if rows else None

    async def build_once(self, once: list[Write]) -> Call | None:
        first, rows = once[0], [row for write in once for row in write.items]
        scope = self._collection.scope(first)
        if first.op == Op.UPDATE:
            return await self.build_update(scope, rows, first.field_ops)
        return self._rows(Op(first.op), scope, rows, first.field_ops)

    def _rows(
        self, op: Op, scope: Scope, rows: list[Row], field_ops: dict[str, str] | None = None
    ) -> Call:
        server = self._parts.link.server
        return writes.rows_call(self._collection, server, op, scope, rows, field_ops)

    async def read(self, call: Call) -> Message:
        try:
            return await self._call(call)
        except Fault as fault:
            if fault.outcome == Outcome.ROW:
                raise
            raise fault.harmless() from None

    async def write(self, call: Call) -> None:
        """A pass that is under way waits out a rate limit, or a long run could never finish."""
        parts = self._parts
        give_up_at, failures = parts.now() + PATIENCE_S, 0
        while True:
            try:
                reply = await self._call(call)
                break
            except Fault as fault:
                waits = self._landed and fault.outcome == Outcome.NOT_NOW
                if not (waits and parts.now() < give_up_at and self._on_wait(fault)):
                    raise
            failures += 1
            await asyncio.sleep(backoff_s(failures, 0.05, 1.0, parts.link.chance()))
        if failures:
            self._on_wait(None)
        self._landed = True
        # Now, since a read may go ahead the moment that the end of the pass is recorded.
        self._delivered[self._collection.lane] = Delivered(reply.timestamp, parts.now())

    async def _call(self, call: Call) -> Message:
        parts = self._parts
        parts.heartbeat.expect(self._part, parts.timeout_s + _SLACK_S)
        return await parts.link.call(*call, parts.timeout_s)
