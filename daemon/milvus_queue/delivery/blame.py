"""Finding out, by experiment, whether a write is to blame for an error that does not say.

The suspect is sent again and again, each time after a canary: a call of the same kind that is
known to be sound and is safe to send. The suspect is to blame only if it fails every time while
every canary lands. With no canary there is no verdict, however long the suspect fails, since
the cause may be a service behind Milvus that is down for a while.

    suspect            canary
    a row              a whole row that has landed in this pass, or a partial one with the same
                       fields; failing that, a whole row that is pending later in the lane
    a delete by id     a delete of keys that were just made up, and so name no row
    a filter delete    that, and a read
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from milvus_queue.core.fold import Action, Fold
from milvus_queue.core.ops import DELETE_OPS, WHOLE_ROW_OPS, Op
from milvus_queue.core.reducer import Scope
from milvus_queue.delivery.batches import shape_of
from milvus_queue.delivery.runs import Run, RunReader
from milvus_queue.delivery.target import Target
from milvus_queue.milvus import writes
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.fields.scalars import Text

# A server that fails calls at random passes a round one time in four at best. A pass's first
# verdict on an error code takes enough rounds to rule that out, and the later ones lean on it.
_FIRST_ROUNDS, _LATER_ROUNDS = 8, 2
_BETWEEN_FIRST_ROUNDS_S = 0.1
_MADE_UP_KEYS = 32  # enough to reach every shard
_CANDIDATES = 8  # of the later rows, which may be bad too

Attempt = Callable[[], Awaitable[Fault | None]]
"""Sends something. Returns a fault that it may have caused, and raises any other."""


class Blame:
    """Judges the suspects of one pass. Raises `Fault` when there can be no verdict."""

    def __init__(
        self,
        run: Run,
        begin: Callable[[int], Awaitable[None]],
        reader: RunReader,
        target: Target,
        chance: Callable[[], float],
    ) -> None:
        self._run, self._reader, self._target, self._chance = run, reader, target, chance
        self._begin = begin
        self._schema = target.collection.schema
        self._canaries: dict[Hashable, Action] = {}  # by shape, and under None for a whole row
        self._proven: set[object] = set()  # error codes that a write has been blamed for

    def landed(self, action: Action) -> None:
        """Sending this again would change nothing, and sending an older one of its key would."""
        self._canaries = {k: one for k, one in self._canaries.items() if one.key != action.key}
        if action.op in WHOLE_ROW_OPS:
            self._canaries[None] = action
        elif action.op != Op.DELETE:
            self._canaries[shape_of(action, self._schema.input_names)] = action

    async def is_at_fault(self, suspect: Action, attempt: Attempt, fault: Fault) -> bool:
        """False if the suspect has landed after all."""
        if fault.outcome == Outcome.ROW:
            return True
        first = fault.code not in self._proven
        for _ in range(_FIRST_ROUNDS if first else _LATER_ROUNDS):
            await self.require_canary(suspect, fault)
            if not await attempt():
                return False
            await asyncio.sleep(_BETWEEN_FIRST_ROUNDS_S * first)
        await self.require_canary(suspect, fault)
        self._proven.add(fault.code)
        return True

    async def require_canary(self, suspect: Action, fault: Fault) -> None:
        try:
            if suspect.op in DELETE_OPS:
                await self._delete_nothing(suspect.scope, read=suspect.op == Op.FILTER_DELETE)
                return
            shape = shape_of(suspect, self._schema.input_names)
            canary = self._canaries.get(None) or self._canaries.get(shape)
            if await (self._target.send([canary]) if canary else self._send_later_row()):
                return
        except Fault as other:
            if not other.may_be_row_fault:
                raise
        why = f"no write like it lands, so it may not be at fault: {fault.reason}"
        raise Fault(Outcome.NOT_NOW, why, code=fault.code)

    async def _delete_nothing(self, scope: Scope, *, read: bool) -> None:
        numbers = [
            int(self._chance() * 2**31) << 31 | int(self._chance() * 2**31) | 1 << 62
            for _ in range(_MADE_UP_KEYS)
        ]
        text = isinstance(self._schema.fields[self._schema.key].type, Text)
        keys: list[Any] = [f"milvus-queue-{n:x}" if text else -n for n in numbers]
        await self._target.write(self._target.build_delete(scope, keys))
        if read:
            await self._target.read(writes.trial_call(self._target.collection, scope.namespace))

    async def _send_later_row(self) -> bool:
        """Send a row ahead of its turn. It is sent again in its turn, so the end is the same.

        No earlier pending write may name the row's key, since that write would meet the row early.
        """
        named, tries, past_a_filter = set(self._run.fold.actions), 0, False
        for seq in self._reader.later(self._run.seqs[-1]):
            write, alone = await self._reader.sound_write(seq), Fold()
            if not write or write.op == Op.FILTER_DELETE:
                past_a_filter = True  # a write-through may be one too
                continue
            self._reader.fold_into(alone, seq, write, 0)
            for action in alone.actions.values():
                if action.op == Op.UPSERT and action.key not in named:
                    if past_a_filter and await self._could_mislead_a_filter(action):
                        continue
                    await self._begin(seq)
                    if await self._lands(action):
                        return True
                    if (tries := tries + 1) == _CANDIDATES:
                        return False
            named.update(alone.actions)
        return False

    async def _could_mislead_a_filter(self, action: Action) -> bool:
        """A filter that matches a key's row in one partition deletes the key from the others too.

        Sending the row again would mend only its own partition.
        """
        everywhere = Scope("", action.scope.namespace)
        return bool(action.scope.partition and await self._target.find(everywhere, [action.key]))

    async def _lands(self, action: Action) -> bool:
        try:
            await self._target.send([action])
        except Fault as fault:
            if fault.may_be_row_fault:
                return False
            raise
        self.landed(action)
        return True
