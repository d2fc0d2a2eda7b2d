"""The history as lines of JSON, each with what became of its row."""

import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from milvus_queue.core import records
from milvus_queue.core.records import Record, WriteRecord, is_write
from milvus_queue.history.reader import History
from milvus_queue.history.survey import (
    KnownAs,
    Survey,
    Written,
    is_related,
    may_be_related,
    written,
)
from milvus_queue.milvus.filters.literals import limited_to, narrowed
from milvus_queue.store.json_lines import lines_of
from roll_journal import Damaged, Gap

Lines = list[dict[str, Any]]


class Export:
    """Gives each write's lines, each gap, each damaged write's error, and None when it waits."""

    def __init__(self, history: History, names: KnownAs | None, since: float, until: float) -> None:
        history.skip_to(since)
        self._names, self._since, self._until = names, since, until
        self._history, self._survey = history, Survey(history)
        self._fates = self._survey.fates

    def _is_chosen(self, record: WriteRecord) -> bool:
        if not self._since <= record.time < self._until:
            return False
        names = self._names
        return not names or may_be_related(names, self._fates, record)

    def so_far(self, stop: float = math.inf) -> Iterator[Lines | Gap | Damaged]:
        yield from (g for g in self._survey.gaps if self._history.first <= g.first < stop)
        for found in self._survey.writes(self._is_chosen, stop=stop):
            yield self._lines(found)

    def follow(self) -> Iterator[Lines | Gap | Damaged | None]:
        """A write-through is acknowledged only by its answer, so it and later ones wait."""
        yield from self.so_far(start := self._fates.first_unanswered() or self._survey.end)
        waiting: deque[WriteRecord] = deque()
        for record in self._history.records(start, follow=True):
            if record is not None and record[0] >= self._survey.end:
                self._fates.see(record)
            if is_write(record) and self._is_chosen(record):
                waiting.append(record)
            while waiting and not self._is_unanswered(waiting[0]):
                yield self._lines(written(waiting.popleft(), self._fates))
            if not isinstance(record, Record):
                yield record
                if time.time() >= self._until:
                    return

    def _is_unanswered(self, record: WriteRecord) -> bool:
        return isinstance(record.head, records.Through) and self._fates.is_pending(record)

    def _lines(self, found: Written) -> Lines | Damaged:
        record = found.record
        if found.fate.state == "refused":
            return []
        names, fates = self._names, self._fates
        if names and not is_related(names, fates, record, found.write):
            return []
        try:
            lines = lines_of(record, found.decoded())
        except Damaged as error:
            return error
        states = fates.states_of(record, len(lines))
        if spared := found.fate.spared:  # a delete by filter that took all but some rows
            [line], text = lines, lines[0]["filter"]
            texts = narrowed(text, spared), limited_to(text, spared)
            lines, states = [line | {"filter": one} for one in texts], ["delivered", *states]
        # `enqueue` takes the lines of one collection only, whatever names it was written under.
        home = names.lane if names else fates.destination(record).name or record.head.lane
        for line, state in zip(lines, states, strict=True):
            line["collection"] = home
            # Without the journal that follows an archive, nothing says how a write ended.
            line["state"] = (
                "unknown" if state == "pending" and not self._history.directory else state
            )
        return lines
