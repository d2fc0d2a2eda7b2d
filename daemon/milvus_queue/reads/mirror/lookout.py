"""Noticing another writer, from differences between Milvus and a mirror.

Milvus is seen in its replies to callers, in a count, and in the pages of a refresh. This daemon's
own writes may land at any moment meanwhile, so a sighting is judged only once the mirror has
applied every write that Milvus could have shown. A difference counts if none of them touched it.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from milvus_queue.core.ops import Key, Row
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.compare import digests
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link
from milvus_queue.milvus.proto import Message
from milvus_queue.reads.evaluator import questions, replies
from milvus_queue.reads.evaluator.matches import find
from milvus_queue.reads.evaluator.rows import Inexact
from milvus_queue.reads.mirror.store import Store

_SAMPLE = 4  # replies of each method that wait to be judged; a newer one pushes out the oldest
_WAITING_BYTES = 16 << 20
_RECENT_KEYS = 5000


class Reply(NamedTuple):
    method: str
    request: Message
    reply: bytes
    # Their rows must stay as they are, for the check of conflicts to see a change to them.
    pending_keys: Set[Key] = frozenset()


class Count(NamedTuple):
    rows: int


class Sighting(NamedTuple):
    since: int  # Milvus showed this daemon's writes up to this record,
    until: int  # and perhaps those up to this one
    seen: Reply | Count | set[Key]  # a set has keys whose rows a refresh has already corrected


@dataclass
class Verdict:
    other_writer: bool = False
    outdated: set[Key] = field(default_factory=set)  # keys whose rows the mirror must not serve
    recount: bool = False  # a caller's count differs, but only the mirror's own is sure to be fair
    scanned: bool = False  # it took a reading of every row


class Lookout:
    """`note` and `due` are for the event loop, and the rest for work on the store."""

    def __init__(self, collection: Collection, link: Link) -> None:
        self.collection, self._link = collection, link
        self.ahead_until = 0  # rows that were fetched may show the writes up to this one
        self._waiting: dict[str, deque[Sighting]] = {}  # by method
        self._touched_by: dict[Key, int] = {}  # the latest write of this daemon's to each key
        self._forgotten_until = 0  # writes up to this one are not in `_touched_by`
        self._swept_by = 0  # the latest filter delete
        self.doubted_by = 0  # the latest write after which some key may have had several rows

    def note(self, sighting: Sighting, *, sampled: bool = False) -> None:
        seen = sighting.seen
        method, size = (seen.method, len(seen.reply)) if isinstance(seen, Reply) else ("", 0)
        waiting = self._waiting.setdefault(method, deque())
        waiting.append(sighting)
        most = _SAMPLE if sampled else _WAITING_BYTES // (size + 1000)
        while len(waiting) > most:
            waiting.popleft()

    def is_due(self, applied: int) -> bool:
        firsts = (some[0].until for some in self._waiting.values() if some)
        return max(min(firsts, default=inf), self.ahead_until) <= applied

    def due(self, applied: int) -> Iterator[Sighting]:
        for some in self._waiting.values():
            while some and some[0].until <= applied:
                yield some.popleft()

    def touched(self, keys: set[Key], seq: int, *, by_filter: bool = False) -> None:
        self._swept_by = seq if by_filter else self._swept_by
        if len(self._touched_by) + len(keys) > _RECENT_KEYS:
            self.forget(seq)
        else:
            self._touched_by |= dict.fromkeys(keys, seq)

    def forget(self, seq: int) -> None:
        """Any row may have been changed by this daemon's writes up to `seq`."""
        self._touched_by.clear()
        self._forgotten_until = max(self._forgotten_until, seq)

    def judge(
        self, sightings: Iterable[Sighting], verdict: Verdict, store: Store, *, may_scan: bool
    ) -> None:
        for since, _, seen in sightings:
            # If a fetch ran ahead of a filter delete, the rows that it took count as untouched.
            if since < max(self._forgotten_until, min(self._swept_by, self.ahead_until)):
                continue
            if isinstance(seen, Count):
                verdict.other_writer |= self._miscounts(seen.rows, since, store)
            elif isinstance(seen, Reply):
                with suppress(Inexact, Fault):
                    keys = self._differing(seen, since, store, verdict, may_scan=may_scan)
                    verdict.outdated |= self._untouched(keys, since, store)
            else:
                verdict.other_writer |= bool(self._untouched(seen, since, store))
        verdict.other_writer |= bool(verdict.outdated)

    def _miscounts(self, rows: int, since: int, store: Store) -> bool:
        slack = sum(seq > since for seq in self._touched_by.values())
        return abs(rows - store.header.rows) > slack and self.doubted_by <= since

    def _untouched(self, keys: set[Key], since: int, store: Store) -> set[Key]:
        return {key for key in keys - store.header.doubts if self._touched_by.get(key, 0) <= since}

    def _differing(
        self, seen: Reply, since: int, store: Store, verdict: Verdict, *, may_scan: bool
    ) -> set[Key]:
        question = questions.decode(seen.method, seen.request, self.collection, self._link.server)
        found = replies.decode(question, self._link.accepted(seen.method, seen.reply))
        if question.outputs is None:
            is_of_all = question.filter.is_empty and not question.partitions
            verdict.recount |= is_of_all and self._miscounts(found.count, since, store)
            return set()
        shown = {hit.key: hit.row or {} for hits in found.hits for hit in hits}
        held = store.rows(shown)
        keys = {key for key, row in shown.items() if not self._agrees(row, held.get(key))}
        is_all = not (question.ranked_by or question.offset) and len(shown) != question.end
        if is_all and (question.filter.keys is not None or may_scan):
            verdict.scanned |= question.filter.keys is None
            keys |= {hit.key for hit in find(question, store).hits[0] if hit.row} - shown.keys()
        return keys.difference(seen.pending_keys)

    def _agrees(self, shown: Row, held: Row | None) -> bool:
        """A reply has only the fields that its caller asked for."""
        if held is None or shown.items() <= held.items():
            return held is not None
        schema, asked = self.collection.schema, {name: held.get(name) for name in shown}
        return digests(schema, shown, partial=True) == digests(schema, asked, partial=True)
