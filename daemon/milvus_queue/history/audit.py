"""Comparing every row in Milvus with what the history says that it should be.

Each key's writes, and the row that Milvus holds, are put in a temporary SQLite file and read back
sorted by key. So only one key is in memory at a time.
"""

import sqlite3
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgpack

from milvus_queue.core.ops import ITEMLESS_OPS, Key, Op, Row, is_erased
from milvus_queue.core.packer import pack
from milvus_queue.core.reducer import Change, Scope
from milvus_queue.core.units import counted
from milvus_queue.history.expected import (
    Expected,
    parts_of,
)
from milvus_queue.history.in_milvus import InMilvus
from milvus_queue.history.reader import History
from milvus_queue.history.survey import WIPES, Survey, Written, scope_of
from milvus_queue.history.sweeps import Sweeps
from milvus_queue.milvus.compare import differences, not_compared, slim
from milvus_queue.milvus.filters.literals import narrowed

_IN_MILVUS = 1 << 62  # in place of a sequence number, so that it sorts after the key's writes

Event = tuple[Key, int, bytes]


@dataclass
class Findings:
    collection: str
    in_milvus: int = 0
    expected: int = 0
    deleted: int = 0
    unknown: int = 0  # keys of which the history cannot tell what Milvus should hold
    missing: list[Key] = field(default_factory=list)
    undeleted: list[Key] = field(default_factory=list)
    different: list[Key] = field(default_factory=list)
    different_fields: dict[str, int] = field(default_factory=dict)  # and in how many rows
    unexplained: list[Key] = field(default_factory=list)  # in Milvus, and never written here
    doubts: list[str] = field(default_factory=list)  # why it cannot vouch for the collection
    not_compared: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        found = self.missing, self.undeleted, self.different, self.unexplained
        return not (any(found) or self.unknown or self.doubts)


class Audit:
    def __init__(self, history: History, stored: InMilvus, tick: Callable[[int], object]) -> None:
        self._history, self._stored, self._schema = history, stored, stored.schema
        self._tick = tick  # told of each batch of rows that has been read
        self._findings = Findings(stored.lane, not_compared=not_compared(stored.schema))
        self._sweeps = Sweeps(stored.schema)
        self._blind: list[int] = []  # records at which any row may have changed, ascending
        self._began = 0  # where the history ended when the audit began
        self._emptied = 0  # the last truncate or drop of the whole collection
        self._keyless = 0
        self._counts = 0, 0  # of the rows in Milvus, before and after they were read

    def run(self) -> Findings:
        self._began = self._stored.catch_up()
        try:
            with closing(sqlite3.connect("")) as table:
                table.execute("CREATE TABLE events (key, seq, event)")
                # Milvus is read first, so that the history covers all that changed meanwhile.
                for events in (self._from_milvus(), self._from_history()):
                    table.executemany("INSERT INTO events VALUES (?, ?, ?)", events)
                in_order = table.execute("SELECT * FROM events ORDER BY key, seq, rowid")
                for key, events in groupby(in_order, itemgetter(0)):
                    self._judge(key, events)
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot sort in a temporary file: {error}; set TMPDIR") from None
        return self._findings

    def _from_milvus(self) -> Iterator[Event]:
        stored, findings = self._stored, self._findings
        before = stored.count()
        for page in stored.key_pages():
            findings.in_milvus += len(page)
            for row in stored.rows(page):
                yield row[self._schema.key], _IN_MILVUS, pack(slim(self._schema, row))
            self._tick(len(page))
        self._counts = before, stored.count()

    def _from_history(self) -> Iterator[Event]:
        survey = Survey(self._history)
        if not self._history.directory:  # another journal's archive, with numbers of its own
            self._began = survey.end
        whole = [w for w in survey.wipes(self._stored.names) if scope_of(w.decoded()) == Scope()]
        self._emptied = max((w.record.seq for w in whole if w.record.seq < self._began), default=0)
        gaps = [gap for gap in survey.gaps if gap.last > self._emptied]
        self._blind += [gap.last for gap in gaps]
        quiet, unreadable = True, 0
        for found in survey.writes_to(self._stored.names):
            seq, state = found.record.seq, found.fate.state
            quiet &= seq < self._began
            if state != "unknown" and not found.fate.applied(max(found.record.head.rows, 1)):
                continue
            if found.write and found.write.op not in ITEMLESS_OPS:
                yield from self._events_of(found)
                self._tick(len(found.write.items))
            elif seq <= self._emptied:
                continue
            elif found.write and found.write.op in WIPES and state == "delivered":
                self._sweeps.add(seq, scope_of(found.write), "")
            else:
                self._blind.append(seq)
                unreadable += 1
        self._blind.sort()
        surplus = self._counts[0] - self._findings.in_milvus
        doubts = [
            *(
                f"Records {gap} are pruned or lost; if they were archived, use --from."
                for gap in gaps
            ),
            unreadable and f"The history does not say what {counted(unreadable, 'write')} changed.",
            self._keyless and f"The ids of {counted(self._keyless, 'row')} are not in the history.",
            quiet
            and len(set(self._counts)) == 1
            and surplus > 0
            and f"Milvus holds {counted(surplus, 'row')} more than it has keys: some are doubled.",
        ]
        self._findings.doubts = [doubt for doubt in doubts if isinstance(doubt, str)]

    def _events_of(self, found: Written) -> Iterator[Event]:
        write, seq = found.decoded(), found.record.seq
        # Of a write that came during the audit, either outcome is accepted anyway.
        scope, sure = scope_of(write), found.fate.state != "unknown" or seq >= self._began
        if write.op == Op.FILTER_DELETE:
            if seq > self._emptied:
                text = narrowed(write.items[0], found.fate.spared)
                self._sweeps.add(seq, scope, text, sure=sure)
            return
        dead = set(found.fate.dead_rows or ())
        for place, key, (op, row, field_ops) in parts_of(found, self._schema):
            if place in dead or is_erased(row):
                continue
            if key is None:
                self._keyless += seq > self._emptied
            elif seq < self._emptied:
                yield key, self._emptied, pack((Scope(), True, Op.DELETE, {}, None))
            else:
                yield key, seq, pack((scope, sure, op, slim(self._schema, row), field_ops))

    def _judge(self, key: Key, events: Iterator[Event]) -> None:
        expected, found, last = Expected(self._schema.partition_key), None, None
        only_updated = True  # so any row under the key was made elsewhere
        during: list[list[Row]] = []  # what the key held at any time that Milvus may have been read
        for _, seq, packed in events:
            event = msgpack.unpackb(packed, strict_map_key=False)
            if seq == _IN_MILVUS:
                found = event
                continue
            self._advance(expected, last or 0, seq, during)
            scope, sure, op, row, field_ops = event
            expected.apply(Scope(*scope), Change(Op(op), row, field_ops))
            expected.sure &= sure
            last, only_updated = seq, only_updated and op == Op.UPDATE
        if last is not None:
            self._advance(expected, last, _IN_MILVUS, during)
        if not (only_updated and expected.sure):
            self._record(key, expected, found, during)
        elif found is not None:
            self._findings.unexplained.append(key)

    def _advance(
        self, expected: Expected, after: int, before: int, during: list[list[Row]]
    ) -> None:
        """Apply what happened between two of a key's writes, to no key in particular."""
        if after < self._began <= before:
            self._sweeps.apply(expected, after, self._began)
        if before >= self._began:
            during.append([*expected.rows.values()])
        self._sweeps.apply(expected, after, before)
        if before >= self._began:
            during.append([*expected.rows.values()])
        if bisect_left(self._blind, after) < bisect_left(self._blind, before):
            expected.sure = False

    def _record(self, key: Key, expected: Expected, found: Any, during: list[list[Row]]) -> None:
        findings, rows = self._findings, [*expected.rows.values()]
        # A read shows only one of a key's rows, and none of those in namespaces.
        hidden = len(rows) > 1 or any(scope.namespace is not None for scope, _ in expected.rows)
        if hidden or not expected.sure:
            findings.unknown += 1
            return
        findings.expected += len(rows)
        findings.deleted += not rows
        if found is None:
            if all(during):
                findings.missing.append(key)
        elif all(differences(self._schema, row, found) for then in during for row in then):
            (findings.different if rows else findings.undeleted).append(key)
            for name in differences(self._schema, rows[0], found) if rows else ():
                findings.different_fields[name] = findings.different_fields.get(name, 0) + 1
