"""What the state remembers of settled writes, so that a receipt can say what became of its write.

A settled write that is not mentioned here, and is no dead letter, was delivered.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from milvus_queue.core.records import Span

DROPPED = 0
"""In place of a retry's sequence number: the dead letter was given up."""


class Cleared(NamedTuple):
    first: int
    last: int
    at: int = 1  # the record that says so; format 1 did not keep it


class Renamed(NamedTuple):
    since: int
    at: int  # the record that says so
    into: str


def within(spans: Sequence[Span], first: int, last: int) -> bool:
    return any(start <= first and last <= end for start, end in spans)


@dataclass(slots=True)
class Past:
    cleared: dict[str, list[Cleared]] = field(default_factory=dict)
    moves: dict[str, list[Renamed]] = field(default_factory=dict)
    successors: dict[int, tuple[int, ...]] = field(default_factory=dict)  # a dead letter's retries
    lost: list[Span] = field(default_factory=list)  # what a repair gave up
    forgotten: list[Span] = field(default_factory=list)  # pruned, along with what was known of them

    def homes(self, lane: str, seq: int, before: float = inf) -> Iterator[tuple[str, int]]:
        """Each lane that a write has been in, and the record that put it there."""
        at = seq
        yield lane, 0
        while move := next(
            (m for m in self.moves.get(lane, ()) if m.since <= seq and at < m.at < before), None
        ):
            lane, at = move.into, move.at
            yield lane, at

    def home(self, lane: str, seq: int, before: float = inf) -> str:
        """The lane that a write is in now, or was in just `before` some record."""
        return [*self.homes(lane, seq, before)][-1][0] if self.moves else lane

    def was_cleared(self, lane: str, seq: int) -> bool:
        return any(
            clear.first <= seq <= clear.last and clear.at > since
            for home, since in self.homes(lane, seq)
            for clear in self.cleared.get(home, ())
        )

    def without(self, pruned: Sequence[Span]) -> "Past":
        """This past, less what it says of pruned writes. Their receipts then read as unknown."""

        def kept(by_lane: dict[str, list[Any]]) -> dict[str, list[Any]]:
            spans = {
                lane: [span for span in spans if not within(pruned, max(span[0], 1), span[1])]
                for lane, spans in by_lane.items()
            }
            return {lane: left for lane, left in spans.items() if left}

        successors = {k: v for k, v in self.successors.items() if not within(pruned, k, k)}
        rest = Past(kept(self.cleared), kept(self.moves), successors, self.lost, self.forgotten)
        if rest != self:
            earlier = [span for span in self.forgotten if not within(pruned, *span)]
            rest.forgotten = [*earlier, *map(tuple, pruned)]
        return rest

    def dump(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}

    @classmethod
    def load(cls, saved: dict[str, Any]) -> "Past":
        """Format 1 has one successor for each letter, and neither moves nor forgotten spans."""
        return cls(
            {lane: [Cleared(*one) for one in spans] for lane, spans in saved["cleared"].items()},
            {
                lane: [Renamed(*one) for one in moves]
                for lane, moves in saved.get("moves", {}).items()
            },
            {k: (v,) if type(v) is int else v for k, v in saved["successors"].items()},
            list(saved["lost"]),
            list(saved.get("forgotten", ())),
        )
