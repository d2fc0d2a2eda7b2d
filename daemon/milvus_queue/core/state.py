"""The queue's state, and the one function that changes it: `State.apply`."""

import sys
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import asdict, dataclass
from operator import index
from typing import Any, NamedTuple

import msgpack

from milvus_queue.core.answers import WriteState
from milvus_queue.core.lane import Flight, Lane
from milvus_queue.core.past import DROPPED, Clear, Move, Past, within
from milvus_queue.core.records import ERASED_REASON, Head, Refusal

SESSIONS = 16_384  # resends are recognised for at least this many of the latest sessions
_WORST_FIRST = ("dead", "pending", "unknown", "cleared", "delivered")


class DeadLetter(NamedTuple):
    lane: str
    rows: Sequence[int] | None  # places in the write; None for all of them
    size: int  # in rows
    reason: str
    in_doubt: bool


@dataclass(slots=True)
class Counters:
    """Lifetime totals, in rows unless noted. Attended writes are not counted."""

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
        self.past = Past()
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
            self._attend,
            self._answer,
            self._move,
            self._trim,
            self._erase,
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

    def _attend(self, seq: int, head: Head) -> None:
        lane = self._lane(head[1])
        lane.sizes.append(0)
        lane.seqs.append(seq)
        lane.attended.add(seq)

    def _answer(self, seq: int, head: Head) -> None:
        _, name, attended, _ = head
        if name in self.lanes and attended in self.lanes[name].attended:
            self._settle(name, attended, attended)

    def _begin(self, seq: int, head: Head) -> None:
        _, name, last, once = head
        lane = self._lane(name)
        lane.flight = Flight(index(last), bool(once))
        lane.tried = max(lane.tried, last)

    def _end(self, seq: int, head: Head) -> None:
        _, name, last, coalesced, refusals, failed, late = head
        lane = self._lane(name)
        dead = 0
        for letter, rows, reason, in_doubt in refusals:
            if lane.holds(letter):
                size = lane.size_of(letter) if rows is None else len(rows)
                places = None if rows is None else tuple(rows)
                self._add_letter(letter, DeadLetter(name, places, size, reason, in_doubt))
                dead += size
        self.counters.dead += dead
        self.counters.coalesced += coalesced
        self.counters.failed += failed
        self.counters.passes += 1
        lane.flight, lane.late = None, bool(late)
        self.counters.delivered += self._settle(name, 0, last) - dead

    def _clear(self, seq: int, head: Head) -> None:
        _, name, last = head
        if (lane := self.lanes.get(name)) and lane.seqs:
            self.past.cleared.setdefault(name, []).append(Clear(lane.seqs[0], index(last), seq))
            self.counters.cleared += self._settle(name, 0, last)

    def _move(self, seq: int, head: Head) -> None:
        _, name, into, since = head
        self.past.moves.setdefault(_text(name), []).append(Move(index(since), seq, _text(into)))
        if lane := self.lanes.pop(name, None):
            self._lane(into).absorb(lane)
        for letter in list(self.letters) if name in self.dead_by_lane else ():
            if self.letters[letter].lane == name and letter >= since:
                self._add_letter(letter, self._remove_letter(letter)._replace(lane=into))

    def _pause(self, seq: int, head: Head) -> None:
        _, name, paused = head
        if name is None:
            self.all_paused = bool(paused)
            self.pause_exceptions.clear()
        elif paused != self.is_paused(_text(name)):
            self.pause_exceptions ^= {name}

    def _drop(self, seq: int, head: Head) -> None:
        for letter in head[1]:
            if letter in self.letters:
                self.counters.cleared += self._resolve(letter, (DROPPED,)).size

    def _retry(self, seq: int, head: Head) -> None:
        full: Head = head if len(head) > 2 else (*head, 1, ())  # format 1 has only the letter
        _, letter, writes, left = full
        if letter in self.letters:
            # No commit is long enough for the bound to matter, unless the head is malformed.
            was = self._resolve(letter, tuple(range(seq + 1, seq + 1 + min(writes, 16))))
            if left:
                self._add_letter(letter, was._replace(rows=tuple(left), size=len(left)))

    def _erase(self, seq: int, head: Head) -> None:
        _, letter, left, reason = head
        if letter in self.letters:
            was = self._resolve(letter, () if left else (DROPPED,))
            self.counters.cleared += was.size - len(left)
            if left:
                why = ERASED_REASON if reason else was.reason
                self._add_letter(letter, was._replace(rows=tuple(left), size=len(left), reason=why))

    def _trim(self, seq: int, head: Head) -> None:
        self.past = self.past.without([(index(first), index(last)) for first, last in head[1]])

    def _target(self, seq: int, head: Head) -> None:
        self.target, self.target_since = str(head[1]), seq

    def _rejected(self, seq: int, head: Head) -> None:
        self.counters.rejected += head[1]

    def _lane(self, name: str) -> Lane:
        return self.lanes.setdefault(_text(name), Lane())

    def _settle(self, name: str, first: int, last: int) -> int:
        lane = self.lanes[name]
        rows = lane.remove(first, last)
        self.pending -= rows
        if not (lane.seqs or lane.unanswered):
            del self.lanes[name]
        return rows

    def _resolve(self, letter: int, successors: tuple[int, ...]) -> DeadLetter:
        if successors:
            self.past.successors[letter] = self.past.successors.get(letter, ()) + successors
        return self._remove_letter(letter)

    def _add_letter(self, seq: int, letter: DeadLetter) -> None:
        lane, reason = sys.intern(letter.lane), sys.intern(letter.reason)
        self.letters[seq] = letter._replace(lane=lane, reason=reason)
        self.dead += letter.size
        self.dead_by_lane[lane] += letter.size

    def _remove_letter(self, seq: int) -> DeadLetter:
        letter = self.letters.pop(seq)
        self.dead -= letter.size
        self.dead_by_lane[letter.lane] -= letter.size
        if not self.dead_by_lane[letter.lane]:
            del self.dead_by_lane[letter.lane]
        return letter

    def give_up(self, first: int, last: int) -> int:
        """Forget writes whose records are gone for good. Returns how many rows that was."""
        self.past.lost.append((first, last))
        gone = [seq for seq in self.letters if first <= seq <= last]
        dead = sum(self._remove_letter(seq).size for seq in gone)
        return dead + sum(self._settle(name, first, last) for name in list(self.lanes))

    # Questions

    def is_paused(self, lane: str) -> bool:
        return self.all_paused != (lane in self.pause_exceptions)

    def is_pending(self, lane: str, seq: int) -> bool:
        """`lane` is the one that the write was made to."""
        home = self.lanes.get(self.past.home(lane, seq))
        return home is not None and home.holds(seq)

    def first_pending(self, lane: str) -> int | None:
        found = self.lanes.get(lane)
        return found.seqs[0] if found and found.seqs else None

    def latest(self, lane: str, seq: int) -> list[tuple[str, int]]:
        """The writes that stand for this one now, each with its lane: itself, and its retries."""
        found, unseen = [], [(lane, seq)]
        while unseen:
            found.append(write := unseen.pop())
            for retry in self.past.successors.get(write[1], ()):
                unseen.append((self.past.home(*write, before=retry), retry))
        return found

    def fate(self, lane: str, seq: int) -> tuple[WriteState, str | None]:
        """What became of a write, following it through retries, and why if it is dead."""
        fates = (self._own_fate(*write) for write in self.latest(lane, seq)) if seq else ()
        return min(fates, key=lambda fate: _WORST_FIRST.index(fate[0]), default=("delivered", None))

    def _own_fate(self, lane: str, seq: int) -> tuple[WriteState, str | None]:
        if seq in self.letters:
            return "dead", self.letters[seq].reason
        if seq == DROPPED or self.past.was_cleared(lane, seq):
            return "cleared", None
        if self.is_pending(lane, seq):
            return "pending", None
        if seq in self.past.successors:
            return "delivered", None  # as far as its own record goes; its retries say the rest
        if within(self.past.lost, seq, seq):
            return "dead", "its record was lost to damage, and it may not have been delivered"
        return "unknown" if within(self.past.forgotten, seq, seq) else "delivered", None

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
        packed: bytes = msgpack.packb(
            {
                "lanes": {name: lane.dump() for name, lane in self.lanes.items()},
                "letters": self.letters,
                "counters": asdict(self.counters),
                "target": (self.target, self.target_since),
                "paused": (self.all_paused, sorted(self.pause_exceptions)),
                "sessions": self.sessions,
                **self.past.dump(),
            }
        )
        return packed

    @classmethod
    def restore(cls, checkpoint: bytes) -> "State":
        saved: dict[str, Any] = msgpack.unpackb(checkpoint, use_list=False, strict_map_key=False)
        state = cls()
        state.lanes = {name: Lane.load(*lane) for name, lane in saved["lanes"].items()}
        state.pending = sum(lane.pending for lane in state.lanes.values())
        for seq, letter in saved["letters"].items():
            state._add_letter(seq, DeadLetter(*letter))
        state.counters = Counters(**saved["counters"])
        state.target, state.target_since = saved["target"]
        state.all_paused, state.pause_exceptions = saved["paused"][0], set(saved["paused"][1])
        state.sessions, state.past = saved["sessions"], Past.load(saved)
        return state


def letters_in(checkpoint: bytes) -> list[Refusal]:
    letters = State.restore(checkpoint).letters.items()
    return [Refusal(seq, one.rows, one.reason, one.in_doubt) for seq, one in letters]


def without_reasons(checkpoint: bytes, letters: Container[int]) -> bytes:
    """The checkpoint with the reasons of these dead letters erased; itself, if it has none."""
    state = State.restore(checkpoint)
    chosen = [s for s, one in state.letters.items() if s in letters and one.reason != ERASED_REASON]
    for seq in chosen:
        state.letters[seq] = state.letters[seq]._replace(reason=ERASED_REASON)
    return state.checkpoint() if chosen else checkpoint
