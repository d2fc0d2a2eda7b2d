"""The pending writes of one name, in order.

A write waits in the lane of the name that its caller gave. If that is an alias, the write moves to
the collection's own lane when it is sent, and returns if it turns out that nothing was.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class InFlight(NamedTuple):
    """A pass that has begun and not ended."""

    last: int  # the last write that it sends
    at_most_once: bool  # its writes must not be sent twice
    tried_before: int = 0  # the lane's `tried` when it began


class Moved(NamedTuple):
    """Where a write was before it moved to its collection's lane."""

    alias: str
    moved_at: int  # the record that moved it, along with the writes next to it in that lane


@dataclass(slots=True)
class Lane:
    """A write takes 12 bytes here, whatever its payload."""

    seqs: "array[int]" = field(default_factory=lambda: array("Q"))
    sizes: "array[int]" = field(default_factory=lambda: array("I"))  # in rows
    pending: int = 0  # rows
    in_flight: InFlight | None = None
    late: bool = False  # the last pass left a call unanswered, which may still land
    tried: int = 0  # writes up to this one may have reached Milvus
    through: set[int] = field(default_factory=set)  # not acknowledged, so their size is 0
    collection_id: int = 0  # where the tried writes were sent
    aliased: dict[int, Moved] = field(default_factory=dict)  # writes that moved here

    @property
    def unanswered(self) -> bool:
        """Whether a call to Milvus is in flight, or may still land."""
        return self.late or self.in_flight is not None

    def holds(self, seq: int) -> bool:
        place = bisect_left(self.seqs, seq)
        return place < len(self.seqs) and self.seqs[place] == seq

    def size_of(self, seq: int) -> int:
        return self.sizes[bisect_left(self.seqs, seq)]

    def span(self, first: int, last: int) -> slice:
        return slice(bisect_left(self.seqs, first), bisect_right(self.seqs, last))

    def take(self, first: int, last: int) -> "Lane":
        """Remove these writes, and give them as a lane of their own."""
        span = self.span(first, last)
        taken = Lane(self.seqs[span], self.sizes[span], sum(self.sizes[span]))
        taken.tried, taken.collection_id = min(self.tried, last), self.collection_id
        if self.through:
            taken.through = self.through.intersection(taken.seqs)
            self.through -= taken.through
        if self.aliased:
            taken.aliased = {s: self.aliased.pop(s) for s in taken.seqs if s in self.aliased}
        del self.seqs[span], self.sizes[span]
        self.pending -= taken.pending
        return taken

    def absorb(self, other: "Lane") -> None:
        """Take over another lane's writes, each in its place by sequence number."""
        if other.seqs:
            among = self.span(other.seqs[0], other.seqs[-1])
            seqs, sizes = self.seqs[among] + other.seqs, self.sizes[among] + other.sizes
            if len(seqs) > len(other.seqs):
                writes = sorted(zip(seqs, sizes, strict=True))
                seqs = array("Q", (seq for seq, _ in writes))
                sizes = array("I", (size for _, size in writes))
            self.seqs[among], self.sizes[among] = seqs, sizes
        self.pending += other.pending
        self.late |= other.unanswered
        self.tried = max(self.tried, other.tried)
        self.through |= other.through
        self.aliased |= other.aliased

    def by_given_name(self, own_name: str) -> list[tuple[str, "Lane"]]:
        """Its writes, in stretches that were consecutive under the name that their callers gave."""
        if not self.aliased:
            return [(own_name, self)] if self.seqs else []
        parts: defaultdict[Moved, Lane] = defaultdict(Lane)
        own = Moved(own_name, 0)
        for seq, size in zip(self.seqs, self.sizes, strict=True):
            part = parts[self.aliased.get(seq, own)]
            part.seqs.append(seq)
            part.sizes.append(size)
            part.pending += size
            if seq in self.through:
                part.through.add(seq)
        return [(origin.alias, part) for origin, part in parts.items()]

    def dump(self) -> tuple[Any, ...]:
        arrays = self.seqs.tobytes(), self.sizes.tobytes()
        sending = self.in_flight, self.late, self.tried
        return *arrays, *sending, sorted(self.through), self.collection_id, self.aliased

    @classmethod
    def load(
        cls,
        seqs: bytes,
        sizes: bytes,
        in_flight: Any,
        late: bool,
        tried: int = 0,
        through: Iterable[int] = (),
        collection_id: int = 0,
        aliased: Any = None,
    ) -> "Lane":
        """Earlier formats lack the parts that have defaults."""
        rows = array("I", sizes)
        sending = in_flight and InFlight(*in_flight), late, tried
        origins = {seq: Moved(*origin) for seq, origin in (aliased or {}).items()}
        return cls(
            array("Q", seqs), rows, sum(rows), *sending, set(through), collection_id, origins
        )


def in_order(lanes: Iterable[Lane]) -> "array[int]":
    """The sequence numbers of several lanes' writes, ascending. Do not change the result."""
    parts = sorted((lane.seqs for lane in lanes if lane.seqs), key=lambda seqs: seqs[0])
    seqs = parts[0] if parts else array("Q")
    for part in parts[1:]:
        seqs = seqs + part if seqs[-1] < part[0] else array("Q", sorted(seqs + part))
    return seqs
