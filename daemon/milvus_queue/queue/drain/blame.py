"""Delivering a fold or a barrier, and finding the rows at fault when Milvus refuses a batch."""

import asyncio
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import TypeAlias

from milvus_queue.core.fold import Action, Origin
from milvus_queue.core.ops import Op, Write
from milvus_queue.core.records import Refusal
from milvus_queue.milvus import proto, writes
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.writes import Call
from milvus_queue.queue.drain.runs import RunReader
from milvus_queue.queue.drain.sending import Sender
from milvus_queue.queue.parts import Parts

Suspects: TypeAlias = dict[Origin, tuple[float, float]]
"""For how long each row has been seen failing alone, and when it last was."""

SUSPECT_S = 60.0
_SUSPECT_GAP_S = 5.0  # an outage or a pause between two failures is no evidence against a row
_FAILURES_BETWEEN_CONTROLS = 32
_SEND_FIRST_S = 0.001  # lets a call get on the wire before the loop turns to building the next


def batches(
    actions: Iterable[Action], declared: frozenset[str], size: int
) -> Iterator[list[Action]]:
    """Each key has one action, so actions that can share a request may be sent together."""
    partial = (Op.UPDATE, Op.PARTIAL_UPSERT)
    by_shape: defaultdict[object, list[Action]] = defaultdict(list)
    for action in actions:
        shape: object = action.op, action.scope
        if action.op in partial:
            shape = shape, declared.intersection(action.row), declared.issuperset(action.row)
        by_shape[shape].append(action)
    for alike in by_shape.values():
        ends, start = [0, *accumulate(map(attrgetter("size"), alike))], 0
        while start < len(alike):
            stop = max(bisect_right(ends, ends[start] + size) - 1, start + 1)
            yield alike[start:stop]
            start = stop


class Delivery:
    """Raises `Fault` when the run must be kept and repeated."""

    def __init__(self, parts: Parts, reader: RunReader, sender: Sender, suspects: Suspects) -> None:
        """`suspects` lasts from pass to pass."""
        self._parts, self._reader, self._sender = parts, reader, sender
        self._suspects = suspects
        self._failed_alone: list[tuple[Action, Fault]] = []
        self._failures_in_a_row = 0
        self._schema_confirmed = False
        # The latest delete and the latest row that landed. Sending one again changes nothing,
        # and shows whether Milvus is taking such calls at that moment.
        self._controls: dict[bool, Action] = {}
        self._parked: dict[int, tuple[list[int], str]] = {}

    @property
    def refusals(self) -> list[Refusal]:
        return [Refusal(seq, sorted(rows), why) for seq, (rows, why) in self._parked.items()]

    async def send_barrier(self, seq: int, write: Write) -> None:
        collection = self._reader.collection
        try:
            await self._sender.write(
                writes.delete_call(collection, collection.scope(write), write.items[0])
            )
        except Fault as fault:
            await self._require_row_or_ambiguous(fault)
            if fault.outcome == Outcome.AMBIGUOUS:
                await self._require_long_failure((seq, 0), fault)
            self._park((seq, 0), fault)

    async def send_fold(self, actions: Iterable[Action], batch_bytes: int) -> None:
        planned = list(batches(actions, self._reader.collection.schema.input_names, batch_bytes))
        call = self._sender.build(planned[0]) if planned else None
        for batch, following in pairwise(planned):
            sending = asyncio.create_task(self._send_or_split(batch, call))
            try:
                await asyncio.wait([sending], timeout=_SEND_FIRST_S)
                call = self._sender.build(following)
                await sending
            finally:
                sending.cancel()
        if planned:
            await self._send_or_split(planned[-1], call)
        # Plain row faults go first, since what lands of them may serve as a control.
        self._failed_alone.sort(key=lambda failed: failed[1].outcome == Outcome.AMBIGUOUS)
        for action, fault in self._failed_alone:
            await self._judge(action, fault)

    async def _try(self, batch: list[Action], call: Call | None = None) -> Fault | None:
        """Send a batch. Returns a fault that its rows may have caused, and raises any other."""
        sender, last = self._sender, batch[-1]
        try:
            if last.op == Op.UPDATE:
                call = await sender.build_update(last.scope, [action.row for action in batch])
            else:
                call = call or sender.build(batch)
            if call is None:
                return None
            await sender.write(call)
        except Fault as fault:
            await self._require_row_or_ambiguous(fault)
            return fault
        self._failures_in_a_row = 0
        self._controls = {kind: a for kind, a in self._controls.items() if a.key != last.key}
        self._controls[last.op == Op.DELETE] = last
        return None

    async def _require_row_or_ambiguous(self, fault: Fault) -> None:
        if fault.outcome not in (Outcome.ROW, Outcome.AMBIGUOUS):
            raise fault
        if not self._schema_confirmed:  # a change of schema makes every row look bad
            parts = self._parts
            try:
                fresh = await parts.catalog.describe(self._reader.collection.lane, parts.timeout_s)
            except Fault as other:
                raise other.harmless() from None
            self._reader.require_same(fresh)
            self._schema_confirmed = True

    async def _send_or_split(self, batch: list[Action], call: Call | None = None) -> None:
        fault = await self._try(batch, call)
        if fault is None:
            return
        if len(batch) > 1:
            # Shuffled, so that bad rows in a cluster cannot hide the good ones from every pass.
            batch = sorted(batch, key=lambda _: self._parts.link.chance())
            await self._send_or_split(batch[: len(batch) // 2])
            await self._send_or_split(batch[len(batch) // 2 :])
            return
        self._failed_alone.append((batch[0], fault))
        if fault.outcome == Outcome.AMBIGUOUS:
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= _FAILURES_BETWEEN_CONTROLS:
                await self._require_control(batch[0], fault)

    async def _judge(self, action: Action, fault: Fault) -> None:
        """One key failed alone. Send its writes apart, in order, and park only the bad ones."""
        origins = action.origins
        if len(origins) > 1:
            for half in (origins[: len(origins) // 2], origins[len(origins) // 2 :]):
                part = await self._reader.refold(half, action.scope)
                if again := await self._try([part]):
                    await self._judge(part, again)
        elif fault.outcome == Outcome.ROW or await self._keeps_failing(action, fault):
            self._park(origins[0], fault)

    async def _keeps_failing(self, action: Action, fault: Fault) -> bool:
        unexplained = sum(f.outcome == Outcome.AMBIGUOUS for _, f in self._failed_alone[-2:])
        if (action.op == Op.DELETE) not in self._controls and unexplained <= 1:
            await self._require_long_failure(action.origins[0], fault)
            return True
        for _ in range(2):
            await self._require_control(action, fault)
            if not await self._try([action]):
                return False
        await self._require_control(action, fault)
        return True

    async def _require_control(self, action: Action, fault: Fault) -> None:
        control = self._controls.get(action.op == Op.DELETE)
        if control is None or await self._try([control]):
            raise Fault(Outcome.NOT_NOW, f"every row fails, so no row is the cause: {fault.reason}")

    async def _require_long_failure(self, origin: Origin, fault: Fault) -> None:
        collection, now = self._reader.collection, self._parts.now()
        request = collection.request(
            "Query", output_fields=[collection.schema.key], query_params=proto.pairs(limit=1)
        )
        # A failed read starts the minute afresh.
        failing_s, last = self._suspects.pop(origin, (0.0, now))
        try:
            await self._sender.read(("Query", request))
        except Fault:
            raise fault.harmless() from None
        failing_s += min(now - last, _SUSPECT_GAP_S)
        self._suspects[origin] = failing_s, now
        if failing_s < SUSPECT_S:
            raise fault.harmless()

    def _park(self, origin: Origin, fault: Fault) -> None:
        seq, place = origin
        self._parked.setdefault(seq, ([], fault.reason))[0].append(place)
