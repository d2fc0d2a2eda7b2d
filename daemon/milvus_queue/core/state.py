"""The queue's state, and the one function that changes it: `State.apply`."""

import sys
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, astuple, dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import msgpack

from milvus_queue.core import records
from milvus_queue.core.answers import WriteState
from milvus_queue.core.landings import Landings
from milvus_queue.core.lane import InFlight, Lane, Moved
from milvus_queue.core.past import DROPPED, Cleared, Past, Renamed, within
from milvus_queue.core.records import ERASED_REASON, Refusal

SESSIONS = 16_384  # resends are recognised for at least this many of the latest sessions
_MOST_SESSIONS = 2 * SESSIONS
_WORST_FIRST = ("dead", "pending", "unknown", "cleared", "delivered")


class DeadLetter(NamedTuple):
    lane: str  # the name that its caller gave
    rows: Sequence[int] | None  # places in the write; None for all of them
    size: int  # in rows
    reason: str
    in_doubt: bool
    conflict: bool = False
    spared: str = ""


@dataclass(slots=True)
class Counters:
    """Lifetime totals, in rows unless noted. Write-throughs are not counted."""

    accepted: int = 0
    rejected: int = 0  # calls
    delivered: int = 0
    coalesced: int = 0  # those of the delivered that needed no row of their own in a batch
    failed: int = 0  # in passes that failed; they stayed pending
    passes: int = 0
    dead: int = 0
    cleared: int = 0
    conflicts: int = 0  # those of the dead that would have destroyed another writer's change


Outcome: TypeAlias = records.Verdict | Literal["cleared"]


class Settled(NamedTuple):
    """Writes that have just left a lane. This is the one account of what became of them."""

    lane: str  # for those that were sent, the name of their collection
    writes: Lane
    outcome: Outcome
    refusals: Sequence[Refusal]  # of delivered writes, the rows that are dead instead
    answers: dict[int, int]  # a write, and the record of Milvus's answer to it

    @property
    def sent(self) -> Sequence[int]:
        """Those that may have reached Milvus."""
        writes = self.writes
        return () if self.outcome == "refused" else writes.seqs[writes.span(0, writes.tried)]


def identity(name: str, collection_id: int) -> int | str:
    """What tells a collection from all others, across renames. Lite has only the name."""
    return collection_id or name


class State:
    def __init__(self) -> None:
        self.lanes: dict[str, Lane] = {}  # only those with something to do or to wait for
        self.pending = 0
        self.letters: dict[int, DeadLetter] = {}
        self.dead = 0  # rows in `letters`
        self.dead_by_lane: Counter[str] = Counter()
        self.in_conflict = 0  # rows in `letters` that are conflicts
        self.conflicts: dict[int, Refusal] = {}  # of writes that are still pending
        self.landings = Landings()
        self.counters = Counters()
        self.target = ""
        self.target_since = 0
        self.all_paused = False
        self.pause_exceptions: set[str] = set()  # lanes for which `all_paused` is reversed
        self.copied: set[str] = set()  # lanes that are paused because the journal is a copy
        self.sessions: dict[bytes, tuple[int, int, str, int]] = {}  # call, seq, lane, rows
        self.past = Past()
        # The latest write that has settled in each collection and may have landed, by `identity`.
        # It is forgotten whenever nothing is pending, since nothing can then have been overtaken.
        self.latest_sent: dict[int | str, int] = {}
        self._observers: list[Callable[[Settled], None]] = []
        self._answers: dict[int, int] = {}  # each shares a commit with the settling of its write
        self._with_aliased: set[str] = set()  # lanes that hold writes made under other names
        self._appliers: dict[type, Callable[[int, Any], None]] = {
            records.Begin: self._begin,
            records.End: self._end,
            records.Clear: self._clear,
            records.Pause: self._pause,
            records.Drop: self._drop,
            records.Retry: self._retry,
            records.Target: self._target,
            records.Rejected: self._rejected,
            records.Through: self._through,
            records.Answer: self._answer,
            records.Move: self._move,
            records.Trim: self._trim,
            records.Erase: self._erase,
            records.Conflicts: self._conflicts,
        }

    def observe(self, observer: Callable[[Settled], None]) -> None:
        """Tell `observer` of the writes that settle from now on. It must not change the state."""
        self._observers.append(observer)

    def apply(self, first: int, heads: Iterable[records.Head | None]) -> list[int]:
        """Apply consecutive records. Returns the sequence numbers of any that are malformed."""
        lanes, sessions, accepted, malformed = self.lanes, self.sessions, 0, []
        for seq, head in enumerate(heads, first):
            try:
                if type(head) is not records.Queued:
                    self._appliers[type(head)](seq, head)
                    continue
                # Nearly every record is of this kind, and a call for each would slow a replay.
                name, rows = head.lane, head.rows
                lane = lanes.get(name) or self._lane(name)
                lane.sizes.append(rows)
                lane.seqs.append(seq)
                lane.pending += rows
                accepted += rows
                if head.session:
                    sessions[head.session] = head.call, seq, name, rows
            except (LookupError, OverflowError):  # no head at all, or a number out of range
                malformed.append(seq)
        self.pending += accepted
        self.counters.accepted += accepted
        if len(sessions) > _MOST_SESSIONS:
            self.sessions = dict(sorted(sessions.items(), key=lambda item: item[1][1])[-SESSIONS:])
        return malformed

    def _through(self, seq: int, head: records.Through) -> None:
        lane = self._lane(head.lane)
        lane.sizes.append(0)
        lane.seqs.append(seq)
        lane.through.add(seq)

    def _answer(self, seq: int, head: records.Answer) -> None:
        self._answers[head.seq] = seq
        if head.lane in self.lanes and head.seq in self.lanes[head.lane].through:
            self._settle(head.lane, head.seq, head.seq, head.verdict, (), head.timestamp)

    def _conflicts(self, seq: int, head: records.Conflicts) -> None:
        self.conflicts |= {conflict.seq: conflict for conflict in head.refusals}

    def _begin(self, seq: int, head: records.Begin) -> None:
        lane = self._lane(head.lane)
        for alias in filter(self.lanes.__contains__, set(head.aliases) - {head.lane}):
            moved = self.lanes[alias].take(0, head.last)
            moved.aliased = dict.fromkeys(moved.seqs, Moved(alias, seq)) | moved.aliased
            lane.absorb(moved)
            self._tidy(alias)
            self._with_aliased.add(head.lane)
        lane.in_flight = InFlight(head.last, head.at_most_once, lane.tried)
        lane.tried, lane.collection_id = max(lane.tried, head.last), head.collection_id

    def _end(self, seq: int, head: records.End) -> None:
        lane, dead = self._lane(head.lane), 0
        refusals = {refusal.seq: refusal for refusal in head.refusals}
        for letter in lane.seqs[lane.span(0, head.last)] if self.conflicts else ():
            if conflict := self.conflicts.get(letter):
                refusals[letter] = _joined(conflict, refusals.get(letter))
                self.counters.conflicts += len(conflict.rows or ()) or lane.size_of(letter)
        for letter, rows, *why in refusals.values():
            if lane.holds(letter):
                size = lane.size_of(letter) if rows is None else len(rows)
                given = lane.aliased[letter].alias if letter in lane.aliased else head.lane
                self._add_letter(letter, DeadLetter._make((given, rows and (*rows,), size, *why)))
                dead += size
        if head.unsent and lane.in_flight:
            self._undo_begin(head.lane, lane, lane.in_flight)
        lane.in_flight, lane.late = None, head.late
        rows_settled = self._settle(
            head.lane, 0, head.last, "delivered", [*refusals.values()], head.timestamp
        )
        self.counters.delivered += rows_settled - dead
        self.counters.dead += dead
        self.counters.coalesced += head.coalesced
        self.counters.failed += head.failed
        self.counters.passes += 1

    def _undo_begin(self, name: str, lane: Lane, begun: InFlight) -> None:
        """Writes that were not sent after all go back to their names, and so follow them again."""
        lane.tried = begun.tried_before
        if lane.aliased:
            unsent = lane.take(lane.tried + 1, begun.last)
            for given, part in unsent.by_given_name(name):
                self._lane(given).absorb(part)

    def _clear(self, seq: int, head: records.Clear) -> None:
        if lane := self.lanes.get(head.lane):
            for given, part in lane.by_given_name(head.lane):
                # Writes that moved here from an alias may have later ones in the alias's lane.
                span = Cleared(part.seqs[0], min(part.seqs[-1], head.last), seq)
                self.past.cleared.setdefault(given, []).append(span)
            self.counters.cleared += self._settle(head.lane, 0, head.last, "cleared")

    def _move(self, seq: int, head: records.Move) -> None:
        name, into, since = head.lane, head.into, head.since
        self.past.moves.setdefault(name, []).append(Renamed(since, seq, into))
        if lane := self.lanes.pop(name, None):
            self._lane(into).absorb(lane)
            self._with_aliased.add(into)
            self._tidy(name)
            self._tidy(into)
        for letter in list(self.letters) if name in self.dead_by_lane else ():
            if self.letters[letter].lane == name and letter >= since:
                self._add_letter(letter, self._remove_letter(letter)._replace(lane=into))

    def _pause(self, seq: int, head: records.Pause) -> None:
        if head.lane is None:
            self.all_paused = head.paused
            self.pause_exceptions.clear()
        elif head.paused != self.is_paused(head.lane):
            self.pause_exceptions ^= {head.lane}
        if head.copied and head.lane:
            self.copied.add(head.lane)
        elif not head.paused:
            self.copied = set(filter(self.is_paused, self.copied))

    def _drop(self, seq: int, head: records.Drop) -> None:
        for letter in head.letters:
            if letter in self.letters:
                self.counters.cleared += self._resolve(letter, (DROPPED,)).size

    def _retry(self, seq: int, head: records.Retry) -> None:
        letter, left = head.letter, head.left
        if letter in self.letters:
            # No commit is long enough for the bound to matter, unless the head is malformed.
            was = self._resolve(letter, tuple(range(seq + 1, seq + 1 + min(head.writes, 16))))
            if left:
                self._add_letter(letter, was._replace(rows=tuple(left), size=len(left)))

    def _erase(self, seq: int, head: records.Erase) -> None:
        letter, left = head.letter, head.left
        if letter in self.letters:
            was = self._resolve(letter, () if left else (DROPPED,))
            self.counters.cleared += was.size - len(left)
            if left:
                why = ERASED_REASON if head.reason else was.reason
                self._add_letter(letter, was._replace(rows=tuple(left), size=len(left), reason=why))

    def _trim(self, seq: int, head: records.Trim) -> None:
        self.past = self.past.without(head.pruned)

    def _target(self, seq: int, head: records.Target) -> None:
        self.target, self.target_since, self.landings = head.uri, seq, Landings()

    def _rejected(self, seq: int, head: records.Rejected) -> None:
        self.counters.rejected += head.calls

    def _lane(self, name: str) -> Lane:
        return self.lanes.setdefault(name, Lane())

    def _settle(
        self,
        name: str,
        first: int,
        last: int,
        outcome: Outcome,
        refusals: Sequence[Refusal] = (),
        timestamp: int = 0,
    ) -> int:
        """Take writes out of a lane for good. Returns how many rows they had."""
        writes = self.lanes[name].take(first, last)
        self.pending -= writes.pending
        settled = Settled(name, writes, outcome, refusals, self._answers)
        self._answers = {}
        for seq in writes.seqs if self.conflicts else ():
            self.conflicts.pop(seq, None)
        if sent := settled.sent:
            where = identity(name, writes.collection_id)
            self.latest_sent[where] = max(self.latest_sent.get(where, 0), sent[-1])
        if writes.collection_id:
            in_doubt = [refusal.seq for refusal in refusals if refusal.in_doubt]
            undated = in_doubt if outcome == "delivered" else sent
            self.landings.note(writes.collection_id, timestamp, undated)
        self._tidy(name)
        for observer in self._observers if writes.seqs else ():
            observer(settled)
        return writes.pending

    def _tidy(self, name: str) -> None:
        """Forget a lane that has nothing to do and nothing to wait for."""
        lane = self.lanes.get(name)
        if not (lane and lane.aliased):
            self._with_aliased.discard(name)
        if lane and not (lane.seqs or lane.unanswered):
            del self.lanes[name]
            if not self.lanes:
                self.latest_sent.clear()
                self.landings.nothing_pending()

    def _resolve(self, letter: int, successors: tuple[int, ...]) -> DeadLetter:
        if successors:
            self.past.successors[letter] = self.past.successors.get(letter, ()) + successors
        return self._remove_letter(letter)

    def _add_letter(self, seq: int, letter: DeadLetter) -> None:
        lane, reason = sys.intern(letter.lane), sys.intern(letter.reason)
        self.letters[seq] = letter._replace(lane=lane, reason=reason)
        self.dead += letter.size
        self.in_conflict += letter.size * letter.conflict
        self.dead_by_lane[lane] += letter.size

    def _remove_letter(self, seq: int) -> DeadLetter:
        letter = self.letters.pop(seq)
        self.dead -= letter.size
        self.in_conflict -= letter.size * letter.conflict
        self.dead_by_lane[letter.lane] -= letter.size
        if not self.dead_by_lane[letter.lane]:
            del self.dead_by_lane[letter.lane]
        return letter

    def give_up(self, first: int, last: int) -> int:
        """Forget writes whose records are gone for good. Returns how many rows that was."""
        self.past.lost.append((first, last))
        gone = [seq for seq in self.letters if first <= seq <= last]
        dead = sum(self._remove_letter(seq).size for seq in gone)
        return dead + sum(self._settle(name, first, last, "unknown") for name in [*self.lanes])

    # Questions

    def is_paused(self, lane: str) -> bool:
        return self.all_paused != (lane in self.pause_exceptions)

    def is_pending(self, lane: str, seq: int) -> bool:
        return self.lane_holding(lane, seq) is not None

    def lane_holding(self, lane: str, seq: int) -> str | None:
        """Where a write that was made under the name `lane` is pending, if it is."""
        for name in (self.past.home(lane, seq), *self._with_aliased):
            if name in self.lanes and self.lanes[name].holds(seq):
                return name
        return None

    def first_pending(self, lane: str) -> int | None:
        found = self.lanes.get(lane)
        return found.seqs[0] if found and found.seqs else None

    def undelivered(self) -> list[tuple[str, int, int]]:
        """Each lane's name, with how many of its rows are pending and how many dead."""
        pending = {name: lane.pending for name, lane in self.lanes.items()}
        names = sorted({*pending, *self.dead_by_lane})
        return [(name, pending.get(name, 0), self.dead_by_lane[name]) for name in names]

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
                "latest_sent": self.latest_sent,
                "conflicts": [*self.conflicts.values()],
                "landings": astuple(self.landings),
                "copied": sorted(self.copied),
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
        # These are new in format 3.
        state.latest_sent, state.copied = saved.get("latest_sent", {}), {*saved.get("copied", ())}
        state.conflicts = {one[0]: Refusal(*one) for one in saved.get("conflicts", ())}
        state.landings = Landings(*saved.get("landings", ()))
        state._with_aliased = {name for name, lane in state.lanes.items() if lane.aliased}
        state.sessions, state.past = saved["sessions"], Past.load(saved)
        return state


def _joined(conflict: Refusal, other: Refusal | None) -> Refusal:
    """A write has one dead letter, even if Milvus refused some of the rows that were sent."""
    if other is None:
        return conflict
    rows = sorted({*conflict.rows, *other.rows}) if conflict.rows and other.rows else None
    reason = f"{conflict.reason}. Besides, {other.reason}"
    return Refusal(other.seq, rows, reason, other.in_doubt, conflict=True)
