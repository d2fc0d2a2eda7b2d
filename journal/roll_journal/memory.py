"""The interface that both journals offer, and the one that has no disk."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from roll_journal.commit import Commit, Entry, Gap, Kind, Record
from roll_journal.errors import Damaged

_RECORD_OVERHEAD_BYTES = 400


class Log(Protocol):
    """What a user of either journal may rely on. `Journal` documents each method."""

    durable: bool
    identity: str
    end: int
    clock: Callable[[], float]

    @property
    def writable(self) -> bool: ...
    def replay(self, *, full: bool = False) -> tuple[bytes | None, Iterator[Commit]]: ...
    def read(self, seq: int, body: bool = True) -> Record: ...
    def preparation(self, seq: int) -> Callable[[], None] | None: ...
    def records(self, start: int) -> Iterator[Record | Gap]: ...
    def missing(self, seqs: Sequence[int]) -> list[Gap]: ...
    def forget(self, seqs: Iterable[int]) -> None: ...
    def resume(self) -> None: ...
    def due(self) -> bool: ...
    def roll(self, checkpoint: bytes) -> None: ...
    def append(self, entries: Sequence[Entry], *, mark: bool = True) -> Commit: ...
    def mark(self) -> None: ...
    def reread(self) -> list[Commit]: ...
    def free_bytes(self) -> int: ...
    def close(self, checkpoint: bytes | None = None) -> None: ...


class MemoryJournal:
    """Holds each record that has a body until it is forgotten. Nothing outlives the process."""

    durable = False
    writable = True

    def __init__(self, capacity_bytes: int, clock: Callable[[], float] = time.time) -> None:
        self.clock = clock
        self.identity = uuid.uuid4().hex
        self.end = 1
        self._free_bytes = capacity_bytes
        self._records: dict[int, Record] = {}
        self._last_forgotten = 0

    def mark(self) -> None:
        """There is no torn write to tell from damage."""

    def append(self, entries: Sequence[Entry], *, mark: bool = True) -> Commit:
        first, now = self.end, self.clock()
        for seq, (head, body) in enumerate(entries, first):
            if body:
                self._records[seq] = Record(seq, now, head, body)
                self._free_bytes -= len(body) + _RECORD_OVERHEAD_BYTES
        self.end += len(entries)
        return Commit(first, self.end, now, Kind.RECORDS, [head for head, _ in entries])

    def read(self, seq: int, body: bool = True) -> Record:
        if seq not in self._records:
            raise Damaged(f"record {seq} is no longer in memory")
        return self._records[seq]

    def preparation(self, seq: int) -> None:
        """No read is slow."""

    def records(self, start: int) -> Iterator[Record | Gap]:
        """All that is forgotten comes as one gap, at the place of its newest record."""
        held = [record for record in self._records.values() if record.seq >= start]
        forgotten = self._last_forgotten
        yield from (record for record in held if record.seq < forgotten)
        if forgotten >= start:
            yield Gap(start, forgotten)
        yield from (record for record in held if record.seq > forgotten)

    def forget(self, seqs: Iterable[int]) -> None:
        for seq in seqs:
            if record := self._records.pop(seq, None):
                self._free_bytes += len(record.body or b"") + _RECORD_OVERHEAD_BYTES
                self._last_forgotten = max(self._last_forgotten, seq)

    def free_bytes(self) -> int:
        return self._free_bytes

    def replay(self, *, full: bool = False) -> tuple[bytes | None, Iterator[Commit]]:
        return None, iter(())

    def missing(self, seqs: Sequence[int]) -> list[Gap]:
        return [Gap(seq, seq) for seq in seqs if seq not in self._records]

    def reread(self) -> list[Commit]:
        return []

    def due(self) -> bool:
        return False

    def resume(self) -> None:
        """There is no segment to go on in."""

    def roll(self, checkpoint: bytes) -> None:
        """There are no segments, and no restart that a checkpoint could serve."""

    def close(self, checkpoint: bytes | None = None) -> None:
        self._records.clear()
