"""The one way in: admit, check, journal, acknowledge."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import structlog

from milvus_queue.core import limits, ops, records
from milvus_queue.core.answers import Receipt
from milvus_queue.core.errors import (
    Forbidden,
    InvalidWrite,
    OutcomeUnknown,
    Overloaded,
    QueueError,
    QueueFull,
    UnknownCollection,
)
from milvus_queue.core.ops import DELETE_OPS, Op, Request, Write
from milvus_queue.core.wire import Repack
from milvus_queue.milvus import faults, filters, proto
from milvus_queue.milvus.catalog import Collection
from milvus_queue.milvus.checks import check_shape, check_write
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.service.advice import Advice
from milvus_queue.service.keeper import LOOKUP_TIMEOUT_S, Keeper
from milvus_queue.service.parts import Parts

log = structlog.get_logger()

GATE_WAIT_S = 5.0
ALIAS_FRESH_S = 1.0


class Items(NamedTuple):
    op: Op
    items: list[Any]
    packed: bytes | None = None  # the same items, if the caller sent them as msgpack


Decode = Callable[[Collection | None], Items]
"""Gives a call's items. It is asked again if the collection turns out to have changed."""


class _Checked(NamedTuple):
    lane: str
    op: Op
    rows: int
    body: bytes


class Intake:
    def __init__(self, parts: Parts, keeper: Keeper, advice: Advice, *, has_token: bool) -> None:
        self._parts, self._keeper, self._advice = parts, keeper, advice
        self._has_token = has_token
        self._uncommitted_rows = self._uncommitted_bytes = 0
        self._open_sessions: set[bytes] = set()
        self._alias_seen: dict[str, float] = {}
        self.refusals: Counter[str] = Counter()
        self.untallied = 0  # refusals that no record counts yet

    async def accept_packed(self, request: Request, payload: bytes, held: str = "") -> Receipt:
        """A write from the socket. `held` is a lane whose gate this caller holds."""

        def decode(collection: Collection | None) -> Items:
            vectors = collection.schema.float_vectors if collection else ()
            if request.op not in DELETE_OPS and request.packed != vectors:
                raise Repack("the collection has other vector fields", fields=vectors)
            items = ops.unpack_items(payload)
            if request.op == Op.FILTER_DELETE and request.filter_params:
                check_shape(request.op, items)
                return Items(request.op, [filters.fill_templates(items[0], request.filter_params)])
            return Items(request.op, items, payload)

        session, parts = request.session, self._parts
        if not session:
            return await self.accept(request, len(payload), decode, held)
        # A resend is answered before anything can refuse it: a refusal says "not recorded".
        while session in self._open_sessions:
            await parts.changed.wait(0.01)
        self._open_sessions.add(session)
        try:
            if parts.committer.unsure:
                await parts.committer.settle()
            call, seq, lane, rows = parts.state.sessions.get(session, (None, 0, "", 0))
            if call == request.call:
                return self._receipt(seq, lane, rows)
            return await self.accept(request, len(payload), decode, held)
        finally:
            self._open_sessions.discard(session)

    async def accept(self, request: Request, size: int, decode: Decode, held: str = "") -> Receipt:
        parts = self._parts
        try:
            name = ops.lane_of(request.database, request.collection)
            while True:
                async with parts.writes.admit(size):
                    checked = await self._check(name, request, decode)
                    if not self._shut(name, held):
                        return await self._record(checked, request)
                del checked
                await self._wait_at_gate(name, size)
        except (Repack, OutcomeUnknown):
            raise
        except QueueError as error:
            self.refused(error, request.collection)
            raise

    def refused(self, error: QueueError, collection: str = "") -> None:
        kind = type(error).__name__
        self.refusals[kind] += 1
        self.untallied += 1
        if (total := self.refusals[kind]) == 1 or not total % 1000:
            details = {"collection": collection[:255], "reason": str(error)[:300]}
            log.warning("write refused", error=kind, total=total, **details)

    async def tally(self) -> None:
        """Record the count of refusals, so that it outlives this process."""
        if calls := self.untallied:

            def counted() -> None:
                self.untallied -= calls

            await self._parts.committer.submit([(records.rejected(calls), b"")], counted)

    def _shut(self, name: str, held: str = "") -> bool:
        shut = self._parts.gates.users
        if not shut:
            return False
        real = self._parts.catalog.real(name)
        return real != held and (name in shut or real in shut)

    async def _wait_at_gate(self, name: str, size: int) -> None:
        # It waits as a read does, so that one held collection cannot use up the grants of the rest.
        async with self._parts.reads.admit(size):
            if not await self._parts.changed.until(lambda: not self._shut(name), GATE_WAIT_S):
                raise Overloaded(
                    f"{name} takes no writes while it is being refilled, dropped or altered; "
                    "try again shortly"
                )

    async def _check(self, name: str, request: Request, decode: Decode) -> _Checked:
        """Check against the catalog, and before any refusal against Milvus's present schema."""
        parts = self._parts
        collection = parts.catalog.known(name)
        self._require_token()
        if collection and (collection.lane == name or self._alias_is_fresh(name)):
            try:
                return await self._check_against(collection, name, request, decode)
            except (InvalidWrite, Unsupported):
                if parts.link.away:
                    raise
        try:
            collection = await self._keeper.look_up(name)
        except Fault as fault:
            if fault.code in faults.NOT_FOUND:
                raise UnknownCollection.at(
                    f"collection not found: Milvus has no {name}; create it first"
                ) from None
            collection = parts.catalog.known(name)
        self._require_token()
        return await self._check_against(collection, name, request, decode)

    def _require_token(self) -> None:
        if self._parts.link.server.wants_token and not self._has_token:
            raise Forbidden(
                "Milvus wants a token and the daemon has none, so this write could never be "
                "delivered; set [milvus] token_file and restart the daemon"
            )

    def _alias_is_fresh(self, name: str) -> bool:
        """An alias can be moved behind the daemon's back, so it is trusted only briefly."""
        now = self._parts.now()
        if (
            self._parts.link.up
            and now - self._alias_seen.get(name, -ALIAS_FRESH_S) >= ALIAS_FRESH_S
        ):
            self._alias_seen[name] = now
            return False
        return True

    async def _check_against(
        self, collection: Collection | None, name: str, request: Request, decode: Decode
    ) -> _Checked:
        op, items, packed = decode(collection)
        check_shape(op, items, deeply=collection is None)
        given = op, request.partition, request.namespace, request.field_ops
        if collection:
            schema = collection.schema
            write = Write(*given, collection.id, schema.fingerprint, schema.vectors, items)
            if items and check_write(collection, self._parts.link.server, write):
                packed = None
        elif op in DELETE_OPS:
            write = Write(*given, 0, 0, {}, items)
        else:
            write, packed = Write(*given, 0, 0, {}, [*map(ops.compact_floats, items)]), None
        if op == Op.FILTER_DELETE:
            await self._check_filter(collection, items[0])
        try:
            body = write.pack(packed)
        except OverflowError:
            raise Unsupported("a write with an integer of more than 64 bits") from None
        return _Checked(collection.lane if collection else name, op, len(items), body)

    async def _check_filter(self, collection: Collection | None, text: str) -> None:
        """Milvus's verdict stands if it gives one. Otherwise, what can be seen from here."""
        if collection and self._parts.link.up:
            request = collection.request(
                "Query",
                expr=text,
                output_fields=[collection.schema.key],
                query_params=proto.pairs(limit=1),
                consistency_level=proto.common.Eventually,
            )
            try:
                await self._parts.link.call("Query", request, LOOKUP_TIMEOUT_S)
                return
            except Fault as fault:
                if fault.outcome == Outcome.ROW:
                    raise InvalidWrite.at(f"Milvus refuses the filter: {fault.reason}") from None
        closed = collection and not (collection.schema.dynamic or collection.schema.unsupported)
        filters.check_filter(text, collection.schema.fields if collection and closed else None)

    async def _record(self, checked: _Checked, request: Request) -> Receipt:
        lane, op, rows, body = checked
        if not rows:
            return self._receipt(0, lane, 0)
        self._require_room(rows, len(body))
        self._uncommitted_rows += rows
        self._uncommitted_bytes += len(body)

        def committed() -> None:
            self._uncommitted_rows -= rows
            self._uncommitted_bytes -= len(body)

        head = records.write(lane, op, rows, request.session, request.call)
        return self._receipt(
            await self._parts.committer.submit([(head, body)], committed), lane, rows
        )

    def _require_room(self, rows: int, size: int) -> None:
        state, most = self._parts.state, self._parts.live.now.queue.max_pending
        if rows > limits.CALL_ROWS:
            raise InvalidWrite.at(f"a call holds at most {limits.CALL_ROWS:,} rows; split it")
        if state.pending + state.dead + self._uncommitted_rows + rows > most:
            cause = (
                f"the queue is full: {state.pending} rows are pending and {state.dead} dead, and "
                f"{rows} more would pass max_pending ({most})."
            )
            tips = [
                *self._advice.tips(),
                "See `milvus-queue status`, or raise [queue] max_pending.",
            ]
        elif shortage := self._advice.shortage(size + self._uncommitted_bytes):
            cause, tips = shortage.what, [shortage.next_step]
        else:
            return
        raise QueueFull(" ".join([cause, *tips]), depth=state.pending, tips=tips)

    def _receipt(self, seq: int, lane: str, rows: int) -> Receipt:
        parts = self._parts
        tips = self._advice.tips() if parts.link.away else ()
        return Receipt(seq, rows, parts.state.pending, parts.ledger.journal.durable, lane, tips)
