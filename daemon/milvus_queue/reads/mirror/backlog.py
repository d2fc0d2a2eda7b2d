"""The writes that a mirror has yet to account for, from the journal's records of its lane.

    record                      the write
    END                         is applied; if any of its rows was refused, it is in doubt
    ANSWER of an attended one   is applied, forgotten or in doubt, as Milvus answered
    CLEAR                       is in doubt if it was ever sent, and is otherwise forgotten

The rows that a write in doubt could have touched are fetched from Milvus.
"""

from array import array
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from milvus_queue.core import records
from milvus_queue.core.lane import Lane
from milvus_queue.core.records import Head


class Settled(NamedTuple):
    seq: int
    in_doubt: bool
    answer: int | None  # the record of Milvus's answer, if the write was attended


class Backlog:
    def __init__(self, lane: Lane | None = None) -> None:
        """`lane` has the writes that are pending already."""
        self.tried = lane.tried if lane else 0  # writes up to this one may have reached Milvus
        self._seqs = array("Q", lane.seqs if lane else ())
        self._ended = 0
        self._doubted: set[int] = set()
        self._answers: dict[int, int] = {}

    def note(self, seq: int, head: Head) -> None:
        """A record of the mirror's lane."""
        match head[0]:
            case records.WRITE | records.ATTEND:
                self._seqs.append(seq)
            case records.BEGIN:
                self.tried = max(self.tried, head[2])
            case records.END:
                self._ended = max(self._ended, head[2])
                self._doubted.update(refusal[0] for refusal in head[4] if self._holds(refusal[0]))
            case records.ANSWER if self._holds(attended := head[2]):
                if head[3] == "refused":
                    del self._seqs[bisect_left(self._seqs, attended)]
                else:
                    self._answers[attended] = seq
                    self._doubted.update([attended] if head[3] == "unknown" else [])
            case records.CLEAR:
                first, sent, last = (
                    bisect_right(self._seqs, seq) for seq in (self._ended, self.tried, head[2])
                )
                self._doubted.update(
                    set(self._seqs[first : min(sent, last)]) - self._answers.keys()
                )
                del self._seqs[max(first, sent) : last]
                self._ended = max(self._ended, head[2])

    def _holds(self, seq: int) -> bool:
        place = bisect_left(self._seqs, seq)
        return place < len(self._seqs) and self._seqs[place] == seq

    def settled(self, most: int) -> list[Settled]:
        """The oldest writes, as far as they have all left the lane."""
        found = []
        for seq in self._seqs[:most]:
            if seq > self._ended and seq not in self._answers:
                break
            found.append(Settled(seq, seq in self._doubted, self._answers.get(seq)))
        return found

    def applied_after(self, count: int, last: int) -> int:
        """The record up to which all is accounted for, once the oldest `count` writes are."""
        return self._seqs[count] - 1 if count < len(self._seqs) else last

    def drop(self, count: int) -> None:
        for seq in self._seqs[:count]:
            self._doubted.discard(seq)
            self._answers.pop(seq, None)
        del self._seqs[:count]
