"""Finding the records that may concern one key by its bytes, without decoding any other."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from milvus_queue.core import records
from milvus_queue.core.ops import ITEMLESS_OPS, Key, Op
from milvus_queue.core.packer import pack
from milvus_queue.history.reader import History
from milvus_queue.history.survey import is_a
from milvus_queue.store.fates import WRITE_RECORDS, Fates
from roll_journal import Commit, Gap, Record, Segment, files

KEYLESS_OPS = frozenset({Op.FILTER_DELETE, *ITEMLESS_OPS})
"""A write of these kinds can change a row without naming its key."""

_PASS_RECORDS = (records.BEGIN, records.END)


class Finder:
    def __init__(self, history: History, key_field: str, key: Key) -> None:
        self.fates = Fates()
        self.found: list[Record | Gap] = [history.pruned] if history.pruned else []
        self.answers: dict[int, Record] = {}  # those that list the key among the ones Milvus made
        self.settled_by: dict[int, int] = {}  # a write, and the pass that folded it with others
        self._bare, self._in_row = pack(key), pack(key_field) + pack(key)
        self._has_rows = cache(
            lambda segment: not segment.seal() or files.holds_any(segment.path, [self._in_row])
        )
        self._unsettled: list[Record] = []
        for record in history.records(sieve=self._sieve):
            if record is not None:
                self._see(record)
        for seq in self.answers.keys() - {record[0] for record in self.found}:
            self.found += [r for r in history.records(seq, seq + 1) if isinstance(r, Record)]
        self.found.sort(key=lambda record: record[0])

    def _sieve(self, segment: Segment, commit: Commit) -> Iterator[Record]:
        rows_here = self._has_rows(segment)
        for seq, head in enumerate(commit.heads, commit.first):
            with suppress(LookupError, TypeError):  # a head that a repair gave up
                if head[0] in WRITE_RECORDS:
                    if not rows_here and head[2] < Op.DELETE:
                        continue
                elif head[0] in _PASS_RECORDS and not self._unsettled:
                    continue
            yield segment.read(seq)

    def _see(self, record: Record | Gap) -> None:
        if isinstance(record, Gap):
            self.found.append(record)
        elif is_a(record, *WRITE_RECORDS):
            needle = self._bare if record.head[2] == Op.DELETE else self._in_row
            if (
                record.body is None
                or needle in record.body
                or (record.head[2] in KEYLESS_OPS and (self.found or self.answers))
            ):
                self.found.append(record)
            else:
                return
            self._unsettled.append(record)
        elif is_a(record, records.ANSWER) and self._bare in (record.body or b""):
            self.answers[record.head[2]] = record
        self.fates.see(record)
        if self._unsettled and is_a(record, records.END):
            self._note_settled(record)

    def _note_settled(self, end: Record) -> None:
        pending = [r for r in self._unsettled if self.fates.is_pending(r)]
        if end.head[3]:
            settled = {r.seq for r in self._unsettled if r.seq <= end.head[2]}
            self.settled_by |= dict.fromkeys(settled - {r.seq for r in pending}, end.seq)
        self._unsettled = pending
