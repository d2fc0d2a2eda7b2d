"""One lane's passes: each sends one run, and records how it ended."""

from dataclasses import dataclass, field
from math import inf

import structlog

from milvus_queue.core import records
from milvus_queue.core.circuit import backoff_s
from milvus_queue.core.errors import InvalidWrite, QueueError
from milvus_queue.core.records import Refusal
from milvus_queue.milvus.consistency import Delivered
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.queue.drain.blame import Delivery, Suspects
from milvus_queue.queue.drain.runs import Run, RunReader
from milvus_queue.queue.drain.sending import Sender
from milvus_queue.queue.parts import Parts
from roll_journal import Damaged

log = structlog.get_logger()

BATCH_BYTES = 3 << 20
_SMALLEST_BATCH_BYTES = 16 << 10
FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.1, 2.5
STUCK_S = 3.0  # a lane that has failed for this long is not worth waiting for
_MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


@dataclass(eq=False)
class Courier:
    parts: Parts
    lane: str
    delivered: dict[str, Delivered]  # shared by all lanes, for reads
    late_since: float  # when a call of this lane last went unanswered
    due_at: float = inf  # lanes send in this order, so hurrying moves it only as far as now
    hurried: bool = False  # someone is waiting on this lane
    passes: int = 0
    failures: int = 0  # passes in a row
    fault: Fault | None = None  # what holds the lane up
    stuck_at: float = 0.0  # if the fault lasts until then
    _batch_bytes: int = BATCH_BYTES
    _apart_until: int = 0  # up to this write, those that are sent once do not share a request
    _recheck: bool = False  # a write could not be folded or encoded, so trust none
    _suspects: Suspects = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.make_due()

    def make_due(self) -> None:
        self.due_at = min(self.due_at, self.parts.now())

    @property
    def part(self) -> str:
        return f"drain of {self.lane}"

    def quiet_until(self) -> float:
        """Nothing may be sent while an earlier call could still land on top of it."""
        lane = self.parts.state.lanes.get(self.lane)
        if not lane or not (lane.late or lane.flight):
            return 0.0
        return self.parts.link.safe_at(self.late_since, self.parts.timeout_s)

    def gives_way(self) -> bool:
        """Whether all that it could do is send, and another lane of its collection goes first."""
        lane = self.parts.state.lanes.get(self.lane)
        if not lane or not lane.seqs or lane.late or lane.flight:
            return False
        return lane.seqs[0] >= self._others_first()

    def allowed_at(self) -> float:
        parts = self.parts
        lane = parts.state.lanes.get(self.lane)
        if lane and lane.flight and lane.flight.once:
            return 0.0  # declaring those writes in doubt needs nothing of Milvus
        if not lane or not parts.link.up or parts.is_paused(self.lane) or self.gives_way():
            return inf
        return self.quiet_until()

    async def make_pass(self, turn: str, linger_s: float) -> None:
        """The caller holds the lane's turn to send, and that of the collection called `turn`."""
        parts = self.parts
        self.hurried = False
        try:
            # A commit that failed may yet turn out to hold a pause, or the end of the last pass.
            await parts.committer.settle()
            if self.allowed_at() > parts.now():
                return
            more = await self._pass(turn)
        except Fault as fault:
            self._back_off(fault)
        except _MALFORMED as error:
            if self._recheck:
                raise  # no write is the cause
            self._recheck, self.late_since = True, parts.now()
            self._back_off(Fault(Outcome.NOT_NOW, f"a write is malformed ({error!r})"))
        except (QueueError, Damaged, OSError) as error:
            hint = "; put the segment back, or stop the daemon and run `milvus-queue repair`"
            self._back_off(Fault(Outcome.NOT_NOW, f"{error}{hint * isinstance(error, Damaged)}"))
        else:
            if self.fault:
                log.info("lane delivers again", collection=self.lane)
            self.failures, self.fault = 0, None
            self.due_at = parts.now() + (0 if more or self.hurried else linger_s)
        self.passes += 1

    def _back_off(self, fault: Fault) -> None:
        self._held_by(fault)
        self.failures += 1
        chance = self.parts.link.chance()
        delay_s = backoff_s(self.failures, FIRST_BACKOFF_S, LONGEST_BACKOFF_S, chance)
        self.due_at = self.parts.now() + delay_s

    def _held_by(self, fault: Fault | None) -> bool:
        """Note what holds the lane up. Returns whether its pass may go on waiting."""
        parts = self.parts
        if fault and not self.fault:
            self.stuck_at = parts.now() + STUCK_S
        if fault and not fault.transport and (not self.fault or self.fault.code != fault.code):
            log.warning("lane held; its writes are kept", collection=self.lane, reason=fault.reason)
        self.fault = fault
        parts.changed.fire()
        return parts.sending.users[parts.catalog.real(self.lane)] <= 1

    async def _pass(self, turn: str) -> bool:
        """Returns whether more was waiting than this pass could take."""
        parts = self.parts
        lane = parts.state.lanes[self.lane]
        if lane.flight and lane.flight.once:
            seqs = [seq for seq in lane.seqs if seq <= lane.flight.last]
            await self._end_in_doubt(seqs, "the daemon stopped while it was in flight", late=True)
            return True
        if not lane.seqs or lane.seqs[0] >= self._others_first():
            await parts.committer.record(records.end(self.lane))  # its quiet time is over
            return False
        try:
            collection = await parts.catalog.describe(self.lane, parts.timeout_s)
            if collection.lane != turn:
                return True  # it is an alias, and the next pass will take the right turn
            reader = RunReader(parts, collection, recheck=self._recheck)
            once_bytes = self._batch_bytes if lane.seqs[0] > self._apart_until else 0
            run = await reader.read(self.lane, before=self._others_first(), once_bytes=once_bytes)
        except Fault as fault:
            await parts.committer.record(records.end(self.lane, failed=lane.sizes[0]))
            raise fault.harmless() from None
        if run.seqs:
            sender = Sender(parts, collection, self.part, self._held_by, self.delivered)
            await (self._send_once if run.once else self._send)(run, reader, sender)
        return run.cut and bool(run.seqs)

    def _others_first(self) -> float:
        """Where this lane must stop, if another lane holds an earlier write to its collection."""
        parts = self.parts
        others = (name for name in parts.lanes_of(self.lane) if name != self.lane)
        lanes = [parts.state.lanes[name] for name in others]
        if any(lane.late or lane.flight for lane in lanes):
            return 0
        return min((lane.seqs[0] for lane in lanes if lane.seqs), default=inf)

    async def _begin(self, run: Run) -> None:
        self.late_since = self.parts.now()
        await self.parts.committer.record(records.begin(self.lane, run.seqs[-1], bool(run.once)))

    async def _send(self, run: Run, reader: RunReader, sender: Sender) -> None:
        delivery = Delivery(self.parts, reader, sender, self._suspects)
        await self._begin(run)
        try:
            if run.barrier:
                await delivery.send_barrier(run.seqs[0], run.barrier)
            else:
                await delivery.send_fold(run.fold.actions.values(), self._batch_bytes)
        except Fault as fault:
            await self._end_unsettled(run, fault)
            raise
        except InvalidWrite as error:  # a record went bad mid-pass; the next pass will park it
            raise Fault(Outcome.NOT_NOW, str(error)) from None
        coalesced = 0 if run.barrier else run.folded_rows - len(run.fold.actions)
        await self._end(run.seqs, run.refusals + delivery.refusals, coalesced=coalesced)
        self._batch_bytes = min(self._batch_bytes * 5 // 4, BATCH_BYTES)

    async def _send_once(self, run: Run, reader: RunReader, sender: Sender) -> None:
        try:
            call = await sender.build_once(run.once)
            await self._begin(run)
            if call:
                await sender.write(call)
        except Fault as fault:
            if not fault.unapplied:
                await self._end_in_doubt(run.seqs, fault.reason, late=self._is_late(fault))
            elif fault.outcome != Outcome.ROW:
                await self._end_unsettled(run, fault)
                raise
            elif len(run.seqs) > 1:
                self._apart_until, run.cut = run.seqs[-1], True
                await self._end_unsettled(run, fault)
            else:
                await self._end(run.seqs, [Refusal(run.seqs[0], None, fault.reason)])
        else:
            await self._end(run.seqs, [])

    def _is_late(self, fault: Fault) -> bool:
        if fault.outcome != Outcome.TIMED_OUT:
            return False
        self.late_since = self.parts.now()
        # The batch may be more than this Milvus can take within one deadline.
        self._batch_bytes = max(self._batch_bytes // 2, _SMALLEST_BATCH_BYTES)
        return True

    async def _end_unsettled(self, run: Run, fault: Fault) -> None:
        head = records.end(self.lane, failed=run.rows, late=self._is_late(fault))
        await self.parts.committer.record(head)

    async def _end_in_doubt(self, seqs: list[int], why: str, *, late: bool) -> None:
        reason = f"in doubt: it may have landed, and sending it again could repeat it ({why})"
        await self._end(seqs, [Refusal(seq, None, reason, True) for seq in seqs], late=late)

    async def _end(
        self, seqs: list[int], refusals: list[Refusal], *, coalesced: int = 0, late: bool = False
    ) -> None:
        parts = self.parts
        await parts.sync_milvus()
        last = max(seqs, default=0)
        await parts.committer.record(
            records.end(self.lane, last, coalesced=coalesced, refusals=refusals, late=late)
        )
        parts.ledger.release(seqs)
        self._suspects.clear()
        self._recheck = False
        if refusals:
            log.error(
                "writes became dead letters; see `milvus-queue dead list`",
                collection=self.lane,
                letters=len(refusals),
                first=refusals[0].seq,
                reason=refusals[0].reason,
            )
