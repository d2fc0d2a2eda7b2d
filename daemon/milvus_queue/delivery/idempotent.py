"""Delivering a fold or a filter delete. Only the rows that Milvus refuses become dead letters."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from milvus_queue.concurrency.signals import now
from milvus_queue.core.fold import Action, Origin
from milvus_queue.core.ops import Op, Write
from milvus_queue.core.records import Refusal
from milvus_queue.delivery.batches import batches
from milvus_queue.delivery.blame import Blame
from milvus_queue.delivery.progress import Progress
from milvus_queue.delivery.runs import Run, RunReader
from milvus_queue.delivery.target import Target
from milvus_queue.milvus import writes
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.writes import Rpc

_FAILURES_BETWEEN_CANARIES = 32
_SEND_FIRST_S = 0.001  # lets a call get on the wire before the loop turns to building the next


@dataclass(eq=False)
class IdempotentDelivery:
    """Sends one run. Raises `Fault` when the run must be kept and repeated."""

    _run: Run
    _begin: Callable[[int], Awaitable[None]]  # records that the writes up to this one are sent
    _reader: RunReader
    _target: Target
    _progress: Progress
    _chance: Callable[[], float]

    def __post_init__(self) -> None:
        self._blame = Blame(self._run, self._begin, self._reader, self._target, self._chance)
        self._failed_alone: list[tuple[Action, Fault]] = []
        self._failures_in_a_row = 0
        self._dead_rows: dict[int, tuple[list[int], str]] = {}

    async def send(self) -> list[Refusal]:
        """Returns the rows that will never be delivered."""
        run = self._run
        await self._begin(run.seqs[-1])
        await (
            self._send_filter_delete(run.seqs[0], run.filter_delete)
            if run.filter_delete
            else self._send_fold()
        )
        dead = [Refusal(seq, sorted(rows), why) for seq, (rows, why) in self._dead_rows.items()]
        return run.refusals + dead

    async def _send_filter_delete(self, seq: int, write: Write) -> None:
        collection = self._target.collection
        suspect = Action(Op.FILTER_DELETE, None, {}, collection.scope(write), 0, [(seq, 0)])
        call = writes.delete_call(collection, suspect.scope, write.items[0])

        async def attempt() -> Fault | None:
            return await self._guarded(self._target.write(call), len(write.items[0]))

        if (fault := await attempt()) and await self._blame.is_at_fault(suspect, attempt, fault):
            self._mark_dead(suspect.origins[0], fault)

    async def _send_fold(self) -> None:
        progress, declared = self._progress, self._target.collection.schema.input_names
        actions = self._run.fold.actions.values()
        unsent = [action for action in actions if action.origins[-1] not in progress.landed]
        planned = batches(unsent, declared, lambda: progress.batch_bytes)
        batch = next(planned, None)
        call = self._target.build(batch) if batch else None
        while batch and (following := next(planned, None)):
            sending = asyncio.create_task(self._send_or_split(batch, call))
            try:
                await asyncio.wait([sending], timeout=_SEND_FIRST_S)
                batch, call = following, self._target.build(following)
                await sending
            finally:
                sending.cancel()
        if batch:
            await self._send_or_split(batch, call)
        # Plain row faults go first, since what lands of their writes may serve as a canary.
        self._failed_alone.sort(key=lambda failed: failed[1].outcome == Outcome.AMBIGUOUS)
        for action, fault in self._failed_alone:
            await self._judge(action, fault)

    async def _guarded(self, sending: Awaitable[object], size: int) -> Fault | None:
        """Returns a fault that what was sent may have caused, and raises any other."""
        try:
            await sending
        except Fault as fault:
            self._progress.call_failed(fault, size, now())
            if not fault.may_be_row_fault:
                raise
            await self._target.confirm()  # a change of schema makes every row look bad
            return fault
        self._progress.call_landed(size)
        return None

    async def _try(self, batch: list[Action], call: Rpc | None = None) -> Fault | None:
        async def send() -> None:
            if await self._target.send(batch, call):
                self._failures_in_a_row = 0
                self._blame.landed(batch[-1])

        return await self._guarded(send(), sum(action.size for action in batch))

    async def _send_or_split(self, batch: list[Action], call: Rpc | None = None) -> None:
        fault = await self._try(batch, call)
        if fault is None:
            # A pass that has written nothing may be undone, and its next run may differ.
            if self._target.may_have_written:
                self._progress.landed.update(action.origins[-1] for action in batch)
        elif len(batch) > 1:
            # The newest goes first, as the likeliest to be sound after a bad stretch. The rest are
            # shuffled, so that bad rows in a cluster cannot hide the good ones from every pass.
            batch = [batch[-1], *sorted(batch[:-1], key=lambda _: self._chance())]
            await self._send_or_split(batch[: len(batch) // 2])
            await self._send_or_split(batch[len(batch) // 2 :])
        else:
            self._failed_alone.append((batch[0], fault))
            self._failures_in_a_row += fault.outcome == Outcome.AMBIGUOUS
            if self._failures_in_a_row >= _FAILURES_BETWEEN_CANARIES:
                await self._blame.require_canary(batch[0], fault)
                self._failures_in_a_row = 0

    async def _judge(self, action: Action, fault: Fault) -> None:
        """One key failed alone. Send its writes apart, in order, to find the bad ones."""
        origins = action.origins
        if len(origins) > 1:
            for half in (origins[: len(origins) // 2], origins[len(origins) // 2 :]):
                part = await self._reader.refold(half)
                if again := await self._try([part]):
                    await self._judge(part, again)
        elif await self._blame.is_at_fault(action, partial(self._try, [action]), fault):
            self._mark_dead(origins[0], fault)

    def _mark_dead(self, origin: Origin, fault: Fault) -> None:
        seq, place = origin
        self._dead_rows.setdefault(seq, ([], fault.reason))[0].append(place)
