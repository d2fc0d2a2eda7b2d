"""One collection's pending writes, in order."""

from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Flight(NamedTuple):
    """A pass that has begun and not ended."""

    last: int  # the last write that it sends
    once: bool  # its writes must not be sent twice


@dataclass(slots=True)
class Lane:
    """A write takes 12 bytes here, whatever its payload."""

    seqs: "array[int]" = field(default_factory=lambda: array("Q"))
    sizes: "array[int]" = field(default_factory=lambda: array("I"))  # in rows
    pending: int = 0  # rows
    flight: Flight | None = None
    late: bool = False  # the last pass left a call unanswered, which may still land
    tried: int = 0  # writes up to this one may have been sent before
    attended: set[int] = field(default_factory=set)  # not acknowledged, so their size is 0

    @property
    def unanswered(self) -> bool:
        """Whether a call to Milvus is in flight, or may still land."""
        return self.late or self.flight is not None

    def holds(self, seq: int) -> bool:
        place = bisect_left(self.seqs, seq)
        return place < len(self.seqs) and self.seqs[place] == seq

    def size_of(self, seq: int) -> int:
        return self.sizes[bisect_left(self.seqs, seq)]

    def span(self, first: int, last: int) -> slice:
        return slice(bisect_left(self.seqs, first), bisect_right(self.seqs, last))

    def remove(self, first: int, last: int) -> int:
        """Returns how many rows went."""
        span = self.span(first, last)
        rows = sum(self.sizes[span])
        if self.attended:
            self.attended.difference_update(self.seqs[span])
        del self.seqs[span], self.sizes[span]
        self.pending -= rows
        return rows

    def absorb(self, other: "Lane") -> None:
        """Take over another lane's writes, each in its place by sequence number."""
        writes = sorted(zip(self.seqs + other.seqs, self.sizes + other.sizes, strict=True))
        self.seqs = array("Q", (seq for seq, _ in writes))
        self.sizes = array("I", (size for _, size in writes))
        self.pending += other.pending
        self.late |= other.unanswered
        self.tried = max(self.tried, other.tried)
        self.attended |= other.attended

    def dump(self) -> tuple[Any, ...]:
        arrays = self.seqs.tobytes(), self.sizes.tobytes()
        return *arrays, self.flight, self.late, self.tried, sorted(self.attended)

    @classmethod
    def load(
        cls, seqs: bytes, sizes: bytes, flight: Any, late: bool, tried: int = 0, attended: Any = ()
    ) -> "Lane":
        """Format 1 has neither `tried` nor `attended`."""
        rows = array("I", sizes)
        flight = flight and Flight(*flight)
        return cls(array("Q", seqs), rows, sum(rows), flight, late, tried, set(attended))
