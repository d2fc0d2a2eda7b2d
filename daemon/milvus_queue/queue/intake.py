"""The one way in: admit, check, journal, acknowledge."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial

import structlog

from milvus_queue.core import ops, records
from milvus_queue.core.answers import Receipt
from milvus_queue.core.errors import OutcomeUnknown, Overloaded, QueueError, QueueFull
from milvus_queue.core.ops import Op, Request
from milvus_queue.core.wire import Repack
from milvus_queue.process import logs
from milvus_queue.queue.advice import Advice
from milvus_queue.queue.checking import Checked, Checker, Decode, decode_packed
from milvus_queue.queue.parts import Parts
from milvus_queue.store.committer import promise

log = structlog.get_logger()

GATE_WAIT_S = 5.0

Acknowledge = Callable[[Receipt | QueueError], None]


class Intake:
    def __init__(self, parts: Parts, checker: Checker, advice: Advice) -> None:
        self._parts, self._checker, self._advice = parts, checker, advice
        self._uncommitted_rows = self._uncommitted_bytes = 0
        self._open_sessions: set[bytes | None] = set()
        self.refusals: Counter[str] = Counter()
        self.untallied = 0  # refusals that no record counts yet
        self._tallying = asyncio.Lock()

    def offer_packed(self, request: Request, payload: bytes, acknowledge: Acknowledge) -> bool:
        """Take a write from the socket if nothing stands in its way, which is the usual case.

        It needs no task, which would cost more than the rest of a small write. If this returns
        False or raises, nothing has happened, and `accept_packed` waits or gives the refusal.
        """
        parts, session = self._parts, request.session
        name = ops.lane_of(request.database, request.collection)
        collection, limiter = parts.catalog.collections.get(name), parts.writes.limiter
        if (
            not (collection and session and limiter.has_room(len(payload)))
            or request.op == Op.FILTER_DELETE
            or name in parts.gates.users
            or session in self._open_sessions
            or parts.committer.unsure
            or self._resent(request)
        ):
            return False
        decoded = decode_packed(request, payload, collection)
        checked = self._checker.check_items(collection, name, request, decoded)
        if not checked.rows:
            return False

        def done(outcome: Receipt | QueueError) -> None:
            self._open_sessions.discard(session)
            limiter.release(grant, parts.now())
            if isinstance(outcome, QueueFull):
                self.refused(outcome, request.collection)
            acknowledge(outcome)

        self._record(checked, request, done)
        grant = limiter.ask(len(payload), 0.0)
        self._open_sessions.add(session)
        return True

    async def accept_packed(self, request: Request, payload: bytes, held: str = "") -> Receipt:
        """A write from the socket. `held` is a lane whose gate this caller holds."""
        session, parts = request.session, self._parts
        decode = partial(decode_packed, request, payload)
        if not session:
            return await self.accept(request, len(payload), decode, held)
        # A resend is answered before anything can refuse it: a refusal says "not recorded".
        while session in self._open_sessions:
            await parts.changed.wait(0.01)
        self._open_sessions.add(session)
        try:
            if parts.committer.unsure:
                await parts.committer.settle()
            return self._resent(request) or await self.accept(request, len(payload), decode, held)
        finally:
            self._open_sessions.discard(session)

    def _resent(self, request: Request) -> Receipt | None:
        latest = self._parts.state.sessions.get(request.session or b"")
        return self._receipt(*latest[1:]) if latest and latest[0] == request.call else None

    async def accept(self, request: Request, size: int, decode: Decode, held: str = "") -> Receipt:
        parts = self._parts
        try:
            name = ops.lane_of(request.database, request.collection)
            while True:
                async with parts.writes.admit(size):
                    checked = await self._checker.check(name, request, decode)
                    if not checked.rows:
                        return self._receipt(0, checked.lane, 0)
                    if not self._shut(name, held):
                        receipt: Receipt = await promise(partial(self._record, checked, request))
                        return receipt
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
        if logs.is_due(total := self.refusals[kind]):
            details = {"collection": collection[:255], "reason": str(error)[:300]}
            log.warning("write refused", error=kind, total=total, **details)

    async def tally(self) -> None:
        """Record the count of refusals, so that it outlives this process."""
        committer = self._parts.committer
        async with self._tallying:  # two at once would count them twice
            if calls := self.untallied:

                def counted(_: object) -> None:
                    self.untallied -= calls  # as the state gains them, so the total never dips

                committer.add([(records.rejected(calls), b"")], counted)
                await committer.settle()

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

    def _record(self, checked: Checked, request: Request, acknowledge: Acknowledge) -> None:
        lane, op, rows, body = checked
        size = len(body)
        self._require_room(rows, size)
        self._uncommitted_rows += rows
        self._uncommitted_bytes += size

        def committed(seq: int | QueueError) -> None:
            self._uncommitted_rows -= rows
            self._uncommitted_bytes -= size
            acknowledge(self._receipt(seq, lane, rows) if isinstance(seq, int) else seq)

        head = records.write(lane, op, rows, request.session, request.call)
        self._parts.committer.add([(head, body)], committed)

    def _require_room(self, rows: int, size: int) -> None:
        state, most = self._parts.state, self._parts.live.now.queue.max_pending
        ops.check_row_count(rows)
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
