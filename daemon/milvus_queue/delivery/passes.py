"""A pass: one attempt to send a collection's next run, from the journal to its recorded end."""

from dataclasses import dataclass
from math import inf

import structlog

from milvus_queue.core import records
from milvus_queue.core.errors import InvalidWrite, QueueError
from milvus_queue.core.heartbeat import Heartbeat
from milvus_queue.delivery.at_most_once import AtMostOnceDelivery
from milvus_queue.delivery.idempotent import IdempotentDelivery
from milvus_queue.delivery.in_flight import InFlightLog
from milvus_queue.delivery.progress import Progress
from milvus_queue.delivery.runs import Run, RunReader
from milvus_queue.delivery.sender import Sender
from milvus_queue.delivery.senders import Senders
from milvus_queue.delivery.target import Target
from milvus_queue.milvus.catalog import Catalog, Collection
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.link import Link
from milvus_queue.store.committer import Committer
from milvus_queue.store.ledger import Ledger
from roll_journal import Damaged

log = structlog.get_logger()

SLACK_S = 60.0  # on top of a call's deadline, before a pass counts as hung
_FRESH_S = 0.1
_REPAIR = "; put the segment back, or stop the daemon and run `milvus-queue repair`"


@dataclass(eq=False)
class Passes:
    _ledger: Ledger
    _committer: Committer
    _link: Link
    _catalog: Catalog
    _senders: Senders
    _in_flight: InFlightLog
    _heartbeat: Heartbeat

    async def make(self, sender: Sender, progress: Progress) -> bool:
        """The caller holds the turn. Returns whether more was waiting than the pass could take.

        Whatever goes wrong holds up this collection alone.
        """
        sender.pass_began()
        landed = progress.calls_landed
        self._still_alive(sender)
        try:
            return await self._make(sender, progress)
        except Fault as failure:
            fault = failure
        except (QueueError, Damaged, OSError) as error:
            fault = Fault(Outcome.NOT_NOW, f"{error}{_REPAIR * isinstance(error, Damaged)}")
        except Exception as error:
            # A malformed write is the likeliest cause, and a recheck will find and park that.
            if not progress.recheck:
                log.exception("a pass failed on a fault in the daemon", collection=sender.lane)
            progress.recheck = True
            sender.calling()
            fault = Fault(Outcome.NOT_NOW, f"the daemon failed on its writes ({error!r})")
        finally:
            self._heartbeat.rest(_part(sender))
        limited = fault.outcome == Outcome.NOT_NOW and fault.unapplied
        sender.pass_failed(fault, made_progress=limited and progress.calls_landed > landed)
        return False

    def _still_alive(self, sender: Sender) -> None:
        self._heartbeat.expect(_part(sender), 2 * self._link.timeout_s + SLACK_S)

    async def _make(self, sender: Sender, progress: Progress) -> bool:
        # A commit that failed may yet turn out to hold a pause, or the end of the last pass.
        await self._committer.sync()
        for name, lane in sender.lanes().items():
            if sender.abandoned(lane) and not (
                name != sender.lane and self._senders.named(name).sending
            ):
                await self._in_flight.tidy(sender, name, lane)
                return True
        if not (sender.lanes() and sender.may_send()):
            return False
        more = await self._send_next(sender, progress)
        sender.pass_succeeded()
        return more

    async def _send_next(self, sender: Sender, progress: Progress) -> bool:
        await self._gather(sender, progress)
        lane = self._ledger.state.lanes[sender.lane]
        if not lane.seqs:
            await self._in_flight.keep(sender, 0)  # records that no call can still land
            return False
        if attendant := sender.attendant(lane.seqs[0]):
            self._heartbeat.rest(_part(sender))  # its caller's deadline may be far longer than ours
            if fault := await self._in_flight.attend(sender, lane.seqs[0], attendant):
                raise fault
            return bool(lane.seqs)
        first_rows = lane.sizes[0]  # the lane can be cleared while Milvus is asked
        try:
            trusted = self._as_the_door_saw_it(sender, lane.seqs[0])
            collection = trusted or await self._senders.describe(sender.lane, self._link.timeout_s)
            if sender.lanes().keys() != {sender.lane} or sender.paused or not lane.seqs:
                return True  # such as an alias come to light, which the next pass must allow for
            progress.begin((lane.seqs[0], collection.id, self._link.returns))
            reader = RunReader(self._ledger, self._link, collection, lane, recheck=progress.recheck)
            once_bytes = progress.batch_bytes if lane.seqs[0] > progress.apart_until else 0
            run = await reader.read(last=progress.ends_at, once_bytes=once_bytes)
        except Fault as fault:
            await self._in_flight.keep(sender, first_rows)
            raise fault.harmless() from None
        if not run.seqs:
            return True
        target = Target(
            self._link,
            self._catalog,
            collection,
            may_repeat=lane.tried >= run.seqs[0],
            confirmed=not (trusted and run.once),  # those get no second try
            on_call=lambda: self._still_alive(sender),
            on_landed=sender.landed,
        )
        if run.once:
            await AtMostOnceDelivery(sender, self._in_flight, reader, target, progress).send(run)
        else:
            await self._send(sender, run, reader, target, progress)
        progress.forget()
        return run.cut

    def _as_the_door_saw_it(self, sender: Sender, first: int) -> Collection | None:
        """The catalog's word for the collection, if a caller is waiting for writes just made.

        Any other pass asks Milvus first, since the collection may have been replaced while its
        writes waited. These have waited no longer than a direct call can be under way.
        """
        journal = self._ledger.journal
        if not sender.awaited or sender.fault or self._senders.has_unresolved_names():
            return None
        record = journal.read(first, body=False)
        is_fresh = 0 <= journal.clock() - record.time < _FRESH_S
        return self._catalog.collections.get(sender.lane) if is_fresh else None

    async def _gather(self, sender: Sender, progress: Progress) -> None:
        """Move the writes that were made under an alias into the collection's own lane."""
        for alias, lane in sender.lanes().items():
            if alias == sender.lane:
                continue
            other = self._senders.named(alias)
            if other.sending:  # never waited for, since turns are taken in the order of their names
                raise Fault(Outcome.NOT_NOW, f"its alias {alias} is in use", unapplied=True)
            async with other.turn():
                since = lane.seqs[0] if lane.seqs else self._ledger.last
                await self._committer.record(records.move(alias, sender.lane, since))
            progress.forget()

    async def _send(
        self, sender: Sender, run: Run, reader: RunReader, target: Target, progress: Progress
    ) -> None:
        await self._in_flight.begin(sender, run.seqs[-1], once=False)
        try:
            refusals = await IdempotentDelivery(
                run, reader, target, progress, self._link.chance
            ).send()
        except Fault as fault:
            # Only a run that waits for a control must be able to grow.
            progress.ends_at = run.seqs[-1] if progress.landed and not progress.recheck else inf
            await self._in_flight.keep(sender, run.rows, fault)
            raise
        except InvalidWrite as error:  # a record went bad mid-pass; the next pass will park it
            await self._in_flight.keep(sender, run.rows)
            raise Fault(Outcome.NOT_NOW, str(error)) from None
        coalesced = 0 if run.barrier else run.folded_rows - len(run.fold.actions)
        await self._in_flight.settle(sender, run.seqs, refusals, coalesced=coalesced)


def _part(sender: Sender) -> str:
    return f"drain of {sender.lane}"
