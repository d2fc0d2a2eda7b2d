"""The one protocol for sending writes to Milvus: record BEGIN, send, record END.

BEGIN is on disk before anything is sent. So after a crash the daemon knows that a call may still
land, and that a write which must not be repeated may have been sent. Only END settles writes.
Everything here is for the holder of the collection's turn.
"""

from collections.abc import Sequence

import structlog

from milvus_queue.core import records
from milvus_queue.core.lane import Lane
from milvus_queue.core.packer import pack
from milvus_queue.core.records import Refusal
from milvus_queue.delivery.sender import Sender
from milvus_queue.delivery.write_through import Answer, Attendant
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.link import Link
from milvus_queue.store.committer import Committer
from milvus_queue.store.ledger import Ledger

log = structlog.get_logger()


def in_doubt(seqs: Sequence[int], why: str) -> list[Refusal]:
    reason = f"in doubt: it may have landed, and sending it again could repeat it ({why})"
    return [Refusal(seq, None, reason, True) for seq in seqs]


class InFlightLog:
    def __init__(self, ledger: Ledger, committer: Committer, link: Link) -> None:
        self._ledger, self._committer, self._link = ledger, committer, link

    async def begin(self, sender: Sender, last: int, *, once: bool) -> None:
        sender.calling()
        await self._committer.record(records.begin(sender.lane, last, once))

    async def settle(
        self,
        sender: Sender,
        seqs: Sequence[int],
        refusals: Sequence[Refusal] = (),
        *,
        coalesced: int = 0,
        fault: Fault | None = None,
    ) -> None:
        """End a flight whose writes are now delivered or dead. `fault` is its last call's."""
        late = self._may_still_land(sender, fault)
        await self._link.sync()
        await self._end(sender.lane, seqs, refusals, coalesced, late)

    async def keep(self, sender: Sender, rows: int, fault: Fault | None = None) -> None:
        """End a flight whose writes stay pending."""
        late = self._may_still_land(sender, fault)
        await self._committer.record(records.end(sender.lane, failed=rows, late=late))

    async def attend(self, sender: Sender, seq: int, attendant: Attendant) -> Fault | None:
        """Send an attended write as its caller made it. Returns a fault that is not the write's."""
        attendant.taken = True
        outcome: Answer | Exception | None = None
        try:
            await self.begin(sender, seq, once=True)
            try:
                outcome = await attendant.send()
            except Fault as unanswered:
                outcome = unanswered
            await self._record_answer(sender, seq, outcome)
        except Exception as error:
            outcome = outcome or error  # Milvus's answer stands, even if it cannot be recorded
            raise
        finally:
            attendant.outcome = outcome
            attendant.answered.fire()
        return outcome if isinstance(outcome, Fault) and outcome.transport else None

    async def _record_answer(self, sender: Sender, seq: int, outcome: Answer | Fault) -> None:
        fault, keys = outcome.fault if isinstance(outcome, Answer) else outcome, None
        verdict: records.Verdict = "refused" if fault and fault.unapplied else "unknown"
        if isinstance(outcome, Answer) and not fault:
            verdict, keys = "delivered", outcome.made_keys
            sender.landed(outcome.timestamp)
            await self._link.sync()
        await self._committer.submit(
            [
                (records.answer(sender.lane, seq, verdict), pack(keys) if keys else b""),
                (records.end(sender.lane, late=self._may_still_land(sender, fault)), b""),
            ]
        )
        self._ledger.release([seq])

    async def tidy(self, sender: Sender, name: str, lane: Lane) -> None:
        """Take out of a lane the writes that were abandoned, by a crash or by their callers."""
        flight = lane.flight if lane.flight and lane.flight.once else None
        cut_off = lane.seqs[lane.span(0, flight.last)] if flight else ()
        unattended = [s for s in sorted(lane.attended) if s in cut_off or not sender.attendant(s)]
        doubtful = [seq for seq in cut_off if seq not in lane.attended]
        await self._committer.submit(
            [
                (records.answer(name, seq, "unknown" if seq in cut_off else "refused"), b"")
                for seq in unattended
            ]
        )
        self._ledger.release(unattended)
        if flight:
            refusals = in_doubt(doubtful, "the daemon stopped while it was in flight")
            await self._end(name, doubtful, refusals, 0, late=True)

    def _may_still_land(self, sender: Sender, fault: Fault | None) -> bool:
        late = fault is not None and fault.outcome == Outcome.TIMED_OUT
        if late:
            sender.calling()
        return late

    async def _end(
        self,
        lane: str,
        seqs: Sequence[int],
        refusals: Sequence[Refusal],
        coalesced: int,
        late: bool,
    ) -> None:
        last = max(seqs, default=0)
        await self._committer.record(
            records.end(lane, last, coalesced=coalesced, refusals=refusals, late=late)
        )
        self._ledger.release(seqs)
        if refusals:
            log.error(
                "writes became dead letters; see `milvus-queue dead list`",
                collection=lane,
                letters=len(refusals),
                first=refusals[0].seq,
                reason=refusals[0].reason,
            )
