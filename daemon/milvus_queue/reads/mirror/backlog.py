"""The writes that have settled in a mirror's collection, and that it has yet to apply.

A write that Milvus took whole is applied. One that never reached Milvus is forgotten. Any other is
in doubt, and the rows that it could have touched are fetched from Milvus.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from milvus_queue.core.records import Refusal
from milvus_queue.core.state import Settled


class Unapplied(NamedTuple):
    seq: int
    in_doubt: bool
    answer: int | None  # the record of Milvus's answer, if that is kept
    is_through: bool
    conflict: Refusal | None


class Backlog:
    """A collection is sent its writes in order, so they settle in order too."""

    def __init__(self) -> None:
        self._settled: deque[Settled] = deque()
        self._applied = 0  # of the first entry's writes
        self.rows = 0  # in the entries
        self.latest = 0  # write that may have reached Milvus

    def __bool__(self) -> bool:
        return bool(self._settled)

    def add(self, settled: Settled) -> None:
        if sent := settled.sent:
            self._settled.append(settled)
            self.rows += settled.writes.pending
            self.latest = max(self.latest, sent[-1])

    def oldest(self, most: int) -> list[Unapplied]:
        return [*islice(self._writes(), most)]

    def _writes(self) -> Iterator[Unapplied]:
        for place, settled in enumerate(self._settled):
            refused = {refusal.seq: refusal for refusal in settled.refusals}
            through = settled.writes.through
            for seq in settled.sent[0 if place else self._applied :]:
                in_doubt = settled.outcome != "delivered" or seq in refused
                conflict = refused[seq] if seq in refused and refused[seq].conflict else None
                yield Unapplied(seq, in_doubt, settled.answers.get(seq), seq in through, conflict)

    def drop(self, count: int) -> None:
        self._applied += count
        while self._settled and self._applied >= len(self._settled[0].sent):
            done = self._settled.popleft()
            self._applied, self.rows = (
                self._applied - len(done.sent),
                self.rows - done.writes.pending,
            )
