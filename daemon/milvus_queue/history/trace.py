"""Why one row is, or is not, in Milvus: each write that touched it, and what became of that."""

from itertools import dropwhile, takewhile
from typing import Any

from milvus_queue.core.errors import QueueError
from milvus_queue.core.ops import DELETE_OPS, Key, Op, Row, is_erased
from milvus_queue.core.reducer import Change, Scope, combine
from milvus_queue.history.expected import Expected, parts_of
from milvus_queue.history.in_milvus import InMilvus
from milvus_queue.history.key_search import KEYLESS_OPS, KeySearch, spares
from milvus_queue.history.reader import History
from milvus_queue.history.survey import WIPES, Written, belongs, scope_of, written
from milvus_queue.milvus.compare import differences, slim
from milvus_queue.milvus.filters.matcher import matcher
from milvus_queue.store.fates import Fate
from milvus_queue.store.json_lines import time_text
from roll_journal import Gap

_PEEK_S = 5.0
_PAST_THE_QUEUE = "it was changed past this queue, or Milvus lost a write"


def _is_update(note: dict[str, Any]) -> bool:
    return bool(note["op"] == Op.UPDATE.word)


class Trace:
    def __init__(self, history: History, stored: InMilvus, key: Key) -> None:
        self._stored, self._schema, self._key = stored, stored.schema, key
        self._search = KeySearch(history, self._schema.key, key)
        self._fates = self._search.fates
        self._expected = Expected(self._schema.partition_key)  # from the writes that were delivered
        self._gaps: list[Gap] = []
        self._writes: list[dict[str, Any]] = []
        self._last: tuple[dict[str, Any], Scope, Change] | None = None  # the last one delivered
        for record in self._search.found:
            if isinstance(record, Gap):
                self._gaps.append(record)
                self._expected.sure = False
                continue
            found = written(record, self._fates, self._search.answers.get(record.seq))
            if belongs(stored.names, self._fates, record, found.write):
                self._add(found)

    def _add(self, found: Written) -> None:
        write = found.write
        if found.fate.state == "refused":
            return  # its caller was told, so it was never acknowledged
        if write is None:
            self._note(found, 0, damaged=True)
            self._expected.sure &= found.fate.state not in ("delivered", "unknown")
        elif write.op in KEYLESS_OPS:
            self._add_keyless(found)
        else:
            for part in parts_of(found, self._schema):
                if part.key == self._key:
                    self._add_change(found, part.place, part.change)

    def _add_keyless(self, found: Written) -> None:
        if spares(found.fate.spared, self._schema.key, self._key):
            self._note(found, 0, filter=found.decoded().items[0])
            return
        if found.fate.spared:
            found = found._replace(fate=Fate("delivered"))
        write, expected = found.decoded(), self._expected
        if found.fate.state != "delivered":  # see what it would do, to a copy
            expected = Expected(self._schema.partition_key, sure=expected.sure)
            expected.rows = dict(self._expected.rows)
        scope, details = scope_of(write), {}
        if write.op == Op.FILTER_DELETE:
            details["filter"] = write.items[0]
            took = expected.delete_where(scope, matcher(write.items[0], self._schema))
        elif write.op in WIPES:
            took = expected.delete_where(scope, lambda row: True)
            expected.apply(scope, Change(Op.DELETE, {}))
        else:
            took, expected.sure = None, False
        if took is not False:
            self._note(found, 0, **details, matched=took)
            self._expected.sure &= found.fate.state != "unknown"
            self._last = None

    def _add_change(self, found: Written, place: int, change: Change) -> None:
        details: dict[str, Any] = {}
        if is_erased(change.row):
            details["erased"] = True
        elif change.op not in DELETE_OPS:
            details["fields"] = [name for name in change.row if name != self._schema.key]
        note, scope = self._note(found, place, **details), scope_of(found.decoded())
        if note["state"] == "unknown":
            self._expected.sure = False
        if note["state"] != "delivered":
            return
        if change.op == Op.UPDATE and self._expected.sure and not self._expected.rows:
            note["matched"] = False
        self._expected.apply(scope, change._replace(row=slim(self._schema, change.row)))
        if change.op == Op.INSERT and not self._schema.partition_key:
            change = change._replace(op=Op.UPSERT)
        if self._last and (folded_by := self._search.settled_by.get(note["seq"])):
            earlier, earlier_scope, earlier_change = self._last
            same_pass = self._search.settled_by.get(earlier["seq"]) == folded_by
            if same_pass and scope == earlier_scope and combine(earlier_change, change):
                earlier["coalesced_into"] = note["seq"]
        self._last = note, scope, change

    def _note(self, found: Written, place: int, **details: Any) -> dict[str, Any]:
        record, write = found.record, found.write
        state: str = found.fate.state
        if state == "dead":
            state = self._fates.states_of(record, place + 1)[place]
        optional = {
            "written_as": record.head.lane if record.head.lane != self._stored.lane else None,
            "partition": write and write.partition,
            "namespace": write and write.namespace,
            "reason": state != "delivered" and self._fates.reason_for(record),
            "retried_as": state == "dead" and self._fates.retry_of(record),
        }
        note = {"seq": record.seq, "time": time_text(record.time), "op": record.head.op.word}
        note |= {"state": state} | {name: v for name, v in optional.items() if v} | details
        self._writes.append(note)
        return note

    def report(self) -> dict[str, Any]:
        rows, unreachable = [], None
        try:
            rows = list(self._stored.rows([self._key], _PEEK_S))
        except QueueError as error:
            unreachable = str(error)
        # The row may have come from elsewhere, and then the first updates did find it.
        for note in takewhile(_is_update, self._writes) if rows else ():
            note.pop("matched", None)
        return {
            "collection": self._stored.lane,
            "key": self._key,
            "writes": self._writes,
            "gaps": [list(gap) for gap in self._gaps],
            "in_milvus": None if unreachable else bool(rows),
            "row": self._plain(rows[0]) if rows else None,
            "verdict": f"Milvus could not be asked: {unreachable}"
            if unreachable
            else self._verdict(rows),
        }

    def _plain(self, row: Row) -> Row:
        fields = self._schema.fields
        return {
            name: fields[name].type.plain(value) if name in fields and value is not None else value
            for name, value in row.items()
        }

    def _verdict(self, rows: list[Row]) -> str:
        now = "The row is in Milvus" if rows else "The row is not in Milvus"
        delivered = [n for n in self._writes if n["state"] == "delivered"]
        effective = [n for n in dropwhile(_is_update, delivered) if n.get("matched") is not False]
        cause = f"the {effective[-1]['op']} at {effective[-1]['seq']}" if effective else None
        expected = list(self._expected.rows.values())
        if not self._expected.sure:
            why = ", and the history cannot tell whether it should be"
        elif not cause:
            why = ", and no write that went through this queue put it there"
        elif bool(rows) != bool(expected):
            why = f", though after {cause} it should{' not' * bool(rows)} be: {_PAST_THE_QUEUE}"
        elif rows and (changed := self._changed(expected, rows[0])):
            why = f", and differs in {', '.join(changed)} from {cause}: {_PAST_THE_QUEUE}"
        else:
            why = f", as {cause} left it" if rows else f": {cause} removed it"
        last = self._writes[-1] if self._writes else None
        if last and last["state"] != "delivered":
            return f"{now}{why}. The last write, at {last['seq']}, is {last['state']}."
        return f"{now}{why}."

    def _changed(self, expected: list[Row], row: Row) -> list[str]:
        stored = slim(self._schema, row)
        return min((differences(self._schema, one, stored) for one in expected), key=len)
