"""A history's deletes by filter and truncates, kept so that each row meets few of them.

Most such filters name one user or one document. They are indexed by that string, since trying
every filter on every row would take time in proportion to both.
"""

from bisect import bisect_left
from collections import defaultdict
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from milvus_queue.core.reducer import Scope
from milvus_queue.history.expected import Expected, strings_of
from milvus_queue.milvus.filters.matcher import matcher
from milvus_queue.milvus.filters.quotes import required_strings
from milvus_queue.milvus.schema import Schema

_PARSED = 4096  # filters


class _Sweep(NamedTuple):
    seq: int
    scope: Scope
    filter: str  # empty for all rows
    sure: bool  # whether it is known to have landed


class Sweeps:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._by_string: defaultdict[str | None, list[_Sweep]] = defaultdict(list)
        self._defaults = [f.default for f in schema.fields.values() if type(f.default) is str]
        self._matcher = lru_cache(_PARSED)(lambda text: matcher(text, schema))

    def add(self, seq: int, scope: Scope, filter: str, *, sure: bool = True) -> None:
        """In the order of the history."""
        strings: list[str | None] = [*required_strings(filter)]
        for string in strings or [None]:
            self._by_string[string].append(_Sweep(seq, scope, filter, sure))

    def apply(self, expected: Expected, after: int, before: int) -> None:
        """The order among them does not matter, since no write changes the key in between."""
        if not (self._by_string and expected.rows):
            return
        strings = {s for row in expected.rows.values() for s in strings_of(self._schema, row)}
        tried = set()
        for string in self._by_string.keys() & {None, *strings, *self._defaults}:
            sweeps = self._by_string[string]
            start, stop = (bisect_left(sweeps, at, key=attrgetter("seq")) for at in (after, before))
            for place in range(start, stop):
                _, scope, text, sure = sweep = sweeps[place]
                if sweep[1:] not in tried:
                    tried.add(sweep[1:])
                    if expected.delete_where(scope, self._matcher(text)) and not sure:
                        expected.sure = False
                    if not (expected.rows and expected.sure):
                        return
