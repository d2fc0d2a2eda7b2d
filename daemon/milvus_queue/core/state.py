"""The queue's state, and the one function that changes it: `State.apply`."""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from operator import index
from typing import Any, NamedTuple

import msgpack

from milvus_queue.core.answers import WriteState
from milvus_queue.core.records import Head

SESSIONS = 16_384  # resends are recognised for at least this many of the latest sessions


class Flight(NamedTuple):
    """A pass that has begun and not ended."""

    last: int
    once: bool


class DeadLetter(NamedTuple):
    lane: str
    rows: Sequence[int] | None  # places in the write; None for all of them
    size: int  # in rows
    reason: str
    in_doubt: bool


@dataclass(slots=True)
class Lane:
    """One collection's pending writes, in order: 12 bytes each, whatever their payload."""

    seqs: "array[int]" = field(default_factory=lambda: array("Q"))
    sizes: "array[int]" = field(default_factory=lambda: array("I"))
    pending: int = 0
    flight: Flight | None = None
    late: bool = False

    def holds(self, seq: int) -> bool:
        place = bisect_left(self.seqs, seq)
        return place < len(self.seqs) and self.seqs[place] == seq


@dataclass(slots=True)
class Counters:
    """Lifetime totals, in rows unless noted."""

    accepted: int = 0
    rejected: int = 0  # calls
    delivered: int = 0
    coalesced: int = 0  # those of the delivered that needed no row of their own in a batch
    failed: int = 0  # in passes that failed; they stayed pending
    passes: int = 0
    dead: int = 0
    cleared: int = 0


def _text(lane: object) -> str:
    if type(lane) is not str:
        raise TypeError("a lane's name is text")
    return lane


class State:
    def __init__(self) -> None:
        self.lanes: dict[str, Lane] = {}  # only those with something to do or to wait for
        self.pending = 0
        self.letters: dict[int, DeadLetter] = {}
        self.dead = 0  # rows in `letters`
        self.dead_by_lane: Counter[str] = Counter()
        self.counters = Counters()
        self.target = ""
        self.target_since = 0
        self.all_paused = False
        self.pause_exceptions: set[str] = set()  # lanes for which `all_paused` is reversed
        self.sessions: dict[bytes, tuple[int, int, str, int]] = {}  # call, seq, lane, rows
        self.cleared: dict[str, list[Sequence[int]]] = {}  # first and last seq of each clear
        self.successors: dict[int, int] = {}  # a former dead letter's retry; 0 if it was dropped
        self.lost: list[Sequence[int]] = []  # first and last seq of what a repair gave up
        # In the order of the record types.
        self._appliers: tuple[Callable[..., None], ...] = (
            self._write,
            self._begin,
            self._end,
            self._clear,
            self._pause,
            self._drop,
            self._retry,
            self._target,
            self._rejected,
        )

    def apply(self, seq: int, head: Head) -> None:
        """Raises LookupError, TypeError, ValueError or OverflowError on a malformed head."""
        self._appliers[head[0]](seq, head)

    def _write(self, seq: int, head: Head) -> None:
        _, name, _, rows, session, call = head
        lane = self.lanes.get(name) or self._lane(name)
        lane.sizes.append(rows)
        lane.seqs.append(seq)
        lane.pending += rows
        self.pending += rows
        self.counters.accepted += rows
        if session:
            self.sessions[session] = call, seq, name, rows
            if len(self.sessions) > 2 * SESSIONS:
                by_age = sorted(self.sessions.items(), key=lambda item: item[1][1])
                self.sessions = dict(by_age[-SESSIONS:])

    def _begin(self, seq: int, head: Head) -> None:
        _, name, last, once = head
        self._lane(name).flight = Flight(index(last), bool(once))

    def _end(self, seq: int, head: Head) -> None:
        _, name, last, coalesced, refusals, failed, late = head
        lane = self._lane(name)
        dead = 0
        for letter, rows, reason, in_doubt in refusals:
            if lane.holds(letter):
                size = lane.sizes[bisect_left(lane.seqs, letter)] if rows is None else len(rows)
                places = None if rows is None else tuple(rows)
                self._add_letter(letter, name, places, size, reason, in_doubt)
                dead += size
        self.counters.dead += dead
        self.counters.coalesced += coalesced
        self.counters.failed += failed
        self.counters.passes += 1
        lane.flight, lane.late = None, bool(late)
        self.counters.delivered += self._settle(name, last) - dead

    def _clear(self, seq: int, head: Head) -> None:
        _, name, last = head
        if (lane := self.lanes.get(name)) and lane.seqs:
            self.cleared.setdefault(name, []).append((lane.seqs[0], last))
            self.counters.cleared += self._settle(name, last)

    def _pause(self, seq: int, head: Head) -> None:
        _, name, paused = head
        if name is None:
            self.all_paused = bool(paused)
            self.pause_exceptions.clear()
        elif paused != self.is_paused(_text(name)):
            self.pause_exceptions ^= {name}

    def _drop(self, seq: int, head: Head) -> None:
        for letter in head[1]:
            self.counters.cleared += self._resolve(letter, 0)

    def _retry(self, seq: int, head: Head) -> None:
        self._resolve(head[1], seq + 1)

    def _target(self, seq: int, head: Head) -> None:
        self.target, self.target_since = str(head[1]), seq

    def _rejected(self, seq: int, head: Head) -> None:
        self.counters.rejected += head[1]

    def _lane(self, name: str) -> Lane:
        return self.lanes.setdefault(_text(name), Lane())

    def _settle(self, name: str, last: int) -> int:
        lane = self.lanes[name]
        count = bisect_right(lane.seqs, last)
        rows = sum(lane.sizes[:count])
        del lane.seqs[:count], lane.sizes[:count]
        lane.pending -= rows
        self.pending -= rows
        if not (lane.seqs or lane.flight or lane.late):
            del self.lanes[name]
        return rows

    def _resolve(self, letter: int, successor: int) -> int:
        if letter not in self.letters:
            return 0
        self.successors[letter] = successor
        return self._remove_letter(letter)

    def _add_letter(
        self, seq: int, lane: str, rows: Sequence[int] | None, size: int, why: str, in_doubt: bool
    ) -> None:
        self.letters[seq] = DeadLetter(sys.intern(lane), rows, size, sys.intern(why), in_doubt)
        self.dead += size
        self.dead_by_lane[lane] += size

    def _remove_letter(self, seq: int) -> int:
        letter = self.letters.pop(seq)
        self.dead -= letter.size
        self.dead_by_lane[letter.lane] -= letter.size
        if not self.dead_by_lane[letter.lane]:
            del self.dead_by_lane[letter.lane]
        return letter.size

    def give_up(self, first: int, last: int) -> int:
        """Forget writes whose records are gone for good. Returns how many rows that was."""
        self.lost.append((first, last))
        gone = [seq for seq in self.letters if first <= seq <= last]
        rows = sum(map(self._remove_letter, gone))
        for name, lane in list(self.lanes.items()):
            span = slice(bisect_left(lane.seqs, first), bisect_right(lane.seqs, last))
            pending = sum(lane.sizes[span])
            del lane.seqs[span], lane.sizes[span]
            lane.pending -= pending
            self.pending -= pending
            rows += pending
            self._settle(name, 0)
        return rows

    # Questions

    def is_paused(self, lane: str) -> bool:
        return self.all_paused != (lane in self.pause_exceptions)

    def first_pending(self, lane: str) -> int | None:
        found = self.lanes.get(lane)
        return found.seqs[0] if found and found.seqs else None

    def fate(self, lane: str, seq: int) -> tuple[WriteState, str | None]:
        """What became of a write, following it through retries, and why if it is dead."""
        while seq in self.successors:
            seq = self.successors[seq]
            if not seq:
                return "cleared", None
        if seq in self.letters:
            return "dead", self.letters[seq].reason
        if lane in self.lanes and self.lanes[lane].holds(seq):
            return "pending", None
        if any(first <= seq <= last for first, last in self.lost):
            return "dead", "its record was lost to damage, and it may not have been delivered"
        if any(first <= seq <= last for first, last in self.cleared.get(lane, ())):
            return "cleared", None
        return "delivered", None

    def needed(self, before: int) -> "array[int]":
        """The records before `before` that must stay readable, ascending."""
        seqs = array("Q", self.letters)
        for lane in self.lanes.values():
            seqs.extend(lane.seqs)
        if len(self.lanes) > 1 or self.letters:
            seqs = array("Q", sorted(seqs))
        return seqs[: bisect_left(seqs, before)]

    # Checkpoints

    def checkpoint(self) -> bytes:
        lanes = {
            name: (lane.seqs.tobytes(), lane.sizes.tobytes(), lane.flight, lane.late)
            for name, lane in self.lanes.items()
        }
        packed: bytes = msgpack.packb(
            {
                "lanes": lanes,
                "letters": self.letters,
                "counters": asdict(self.counters),
                "target": (self.target, self.target_since),
                "paused": (self.all_paused, sorted(self.pause_exceptions)),
                "sessions": self.sessions,
                "cleared": self.cleared,
                "successors": self.successors,
                "lost": self.lost,
            }
        )
        return packed

    @classmethod
    def restore(cls, checkpoint: bytes) -> "State":
        saved: dict[str, Any] = msgpack.unpackb(checkpoint, use_list=False, strict_map_key=False)
        state = cls()
        for name, (seqs, sizes, flight, late) in saved["lanes"].items():
            lane = Lane(array("Q", seqs), array("I", sizes), 0, flight and Flight(*flight), late)
            lane.pending = sum(lane.sizes)
            state.lanes[name] = lane
            state.pending += lane.pending
        for seq, letter in saved["letters"].items():
            state._add_letter(seq, *letter)
        state.counters = Counters(**saved["counters"])
        state.target, state.target_since = saved["target"]
        state.all_paused, state.pause_exceptions = saved["paused"][0], set(saved["paused"][1])
        state.sessions, state.successors = saved["sessions"], saved["successors"]
        state.cleared = {name: list(spans) for name, spans in saved["cleared"].items()}
        state.lost = list(saved["lost"])
        return state
