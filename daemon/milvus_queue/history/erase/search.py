"""Finding the rows to erase, in Milvus and in every version that the history holds.

A filter picks a key if Milvus's row, or any version of it in the history, matches. Then:

    the key's row in Milvus     in Milvus        in the history
    matches, or there is none   it is deleted    every version is erased
    does not match              it stays         the versions that matched are erased, unless the
                                                 present row was made from them by updates
    is one of several, and      all stay         nothing is erased
    only some of them match

If Milvus has no row, and the key's last whole row in the history does not match, that row counts as
the one in Milvus: it may be someone else's, dead or waiting for a refill. A dead row that does not
match is never erased, since it may be someone else's only copy.

An update seldom says whose row it is of. If that row is neither in Milvus nor in the history, as
after another host has erased it, its key is only reported.

Others go on writing, so Milvus is asked again just before each delete. What they wrote to a key
meanwhile is erased only if it matches, or if it is an update of a row that is erased.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, takewhile

from milvus_queue.core import reducer
from milvus_queue.core.ops import (
    DELETE_OPS,
    ITEMLESS_OPS,
    PARTIAL_ROW_OPS,
    WHOLE_ROW_OPS,
    Key,
    Op,
    Row,
    is_erased,
)
from milvus_queue.core.records import WriteRecord
from milvus_queue.core.reducer import Change, Scope
from milvus_queue.history.erase.filters import Filters
from milvus_queue.history.erase.plan import Plan, Selection
from milvus_queue.history.erase.reasons import Reasons
from milvus_queue.history.erase.renames import Renames
from milvus_queue.history.erase.texts import Texts
from milvus_queue.history.expected import Part, parts_of
from milvus_queue.history.in_milvus import KEYS_IN_A_FILTER, InMilvus
from milvus_queue.history.reader import History
from milvus_queue.history.survey import Survey, Written, is_related, may_be_related, scope_of
from milvus_queue.milvus.compare import differences, slim
from milvus_queue.milvus.filters.literals import keys_filter
from milvus_queue.milvus.filters.matcher import matcher


@dataclass
class _Life:
    """A whole row as it was written, and the updates that followed it."""

    row: Row
    versions: list[tuple[int, int, Row]] = field(default_factory=list)  # record, place, content
    matched: bool = False  # at any time


class Search:
    """Adds to `plan`, which holds what an earlier run left unfinished."""

    def __init__(
        self,
        history: History,
        stored: InMilvus,
        selection: Selection,
        plan: Plan,
        tick: Callable[[int], object],
    ) -> None:
        self._history, self._stored, self._schema = history, stored, stored.schema
        self._selection, self.plan, self._tick = selection, plan, tick
        self._matches = matcher(selection.filter, self._schema) if selection.filter else None
        self.texts, self._reasons = Texts(self._schema, selection.filter), Reasons()
        self._filters = Filters(self._schema, selection.filter, self.texts, plan, self._remaining)
        self._present: set[Key] = set()  # in Milvus
        self._picked: set[Key] = set()  # keys whose last row in the history is to be erased
        self._places: defaultdict[Key | None, list[tuple[int, int]]] = defaultdict(list)
        self.left: set[Key] = set()  # keys that the filter picks, and that cannot be erased alone
        self.undecided = 0  # versions in the history of which the filter may or may not be true
        self._keyless: list[Row] = []  # Milvus's rows, where the history may lack their keys
        self._maybe: set[Key] = set()  # not in Milvus, and matching only once updates are merged
        self.unowned: set[Key] = set()  # updated here, with no row anywhere to say whose it was
        stored.catch_up()
        self._surveys = [Survey(history, also=self._reasons.see)]
        self.gaps = self._surveys[0].gaps
        if selection.filter:
            stored.count(selection.filter)  # Milvus judges it alone, before a walk adds terms to it
        matching = stored.keys(selection.filter) if selection.filter else set()
        plan.keys |= {*selection.ids, *matching}
        self.renames = Renames(stored, self._surveys[0], self._is_chosen)
        self._find_versions(self._choose_keys(matching))
        self.unowned = {*stored.possible(self.unowned)} - plan.keys - self.left
        self.unowned -= {row[self._schema.key] for row in stored.rows([*self.unowned])}
        self._filters.add_to_plan(has_gaps=bool(self.gaps))
        self.left_under = self._count_unsure() if self.renames.unsure else {}
        self._reasons.add_to(plan, history.shelf, self.texts.telling())

    @property
    def in_milvus(self) -> int:
        return len(self.plan.keys & self._present)

    def _writes(self, survey: Survey) -> Iterator[Written]:
        """Refused and cleared writes too, and those of an earlier collection of the same name."""
        fates, names, is_ours = survey.fates, self._stored.names, self.renames.is_ours

        def wanted(record: WriteRecord) -> bool:
            if record.head.op in ITEMLESS_OPS or (ours := is_ours(record)) is False:
                return False
            return ours or may_be_related(names, fates, record)

        for found in survey.writes(wanted):
            if is_ours(found.record) or is_related(names, fates, found.record, found.write):
                self._tick(found.record.head.rows)
                yield found

    def _rows(self) -> Iterator[tuple[Written, Part]]:
        for found in chain.from_iterable(map(self._writes, self._surveys)):
            if found.write and found.write.op not in DELETE_OPS:
                yield from ((found, part) for part in parts_of(found, self._schema))

    def _is_chosen(self, part: Part) -> bool:
        row = part.change.row
        chosen = part.key in self.plan.keys or self._is_match(row)
        return chosen and bool(row) and not is_erased(row)

    def _choose_keys(self, matching: set[Key]) -> set[Key]:
        """Returns the keys that matched once, and that now hold a row which does not."""
        stored, text, keys = self._stored, self._selection.filter, self.plan.keys
        self._maybe, reused = self._keys_in_history(keys) if text else (set(), set())
        present = self._present
        for row in stored.rows([*keys, *self._maybe]):
            present.add(key := row[self._schema.key])
            if key in matching or not text:
                self.texts.add(row)
                if self._schema.auto_id:
                    self._keyless.append(slim(self._schema, row))
        others = (present | reused) - matching if text else set()
        self.left = self._shared([*matching])
        self.plan.keys = keys - others - self.left
        self._picked |= self.plan.keys
        self._maybe -= present | keys
        return others

    def _keys_in_history(self, keys: set[Key]) -> tuple[set[Key], set[Key]]:
        """Adds those that match.

        Returns those with an update that may have made them match, and those of `keys` that were
        last written with a whole row which does not match.
        """
        text, maybe, reused, erased = self._selection.filter, set(), set(), set()
        whole, partial = (matcher(text, self._schema, partial=flag) for flag in (False, True))
        named = set(re.findall(r"\w+", text)) - {self._schema.key}
        for _, (_, key, (op, row, _)) in self._rows():
            if key is None or op == Op.DELETE:
                continue
            if is_erased(row):
                erased.add(key)
                continue
            if op in WHOLE_ROW_OPS:
                erased.discard(key)
            verdict = whole(row) if op in WHOLE_ROW_OPS else partial(row)
            if verdict:
                keys.add(key)
                reused.discard(key)
            elif verdict is False and op in WHOLE_ROW_OPS and key in keys:
                reused.add(key)
            elif verdict is None and op not in WHOLE_ROW_OPS:
                self.unowned.add(key)
                if not named.isdisjoint(row):
                    maybe.add(key)
        keys.update(self._left_in_the_archive(erased) if erased else ())
        return maybe, reused

    def _left_in_the_archive(self, erased: set[Key]) -> Iterator[Key]:
        """A run that was not given the archive may have erased the only version that matched."""
        archived_until = self._history.archived_until
        for _, part in takewhile(lambda one: one[0].record.seq < archived_until, self._rows()):
            if part.key in erased and part.change.row and not is_erased(part.change.row):
                yield part.key

    def _hold_others(self, keys: list[Key]) -> bool:
        """Whether any of these keys has a row that does not match."""
        these, count = keys_filter(self._schema.key, keys), self._stored.count
        return count(these) > count(self._matching(keys))

    def _matching(self, keys: list[Key]) -> str:
        return f"({self._selection.filter}) and {keys_filter(self._schema.key, keys)}"

    def _shared(self, keys: list[Key]) -> set[Key]:
        """Those with a second row that does not match: a delete by key would take both."""
        if not keys or (len(keys) <= KEYS_IN_A_FILTER and not self._hold_others(keys)):
            return set()
        if len(keys) == 1:
            return self._stored.keys(self._matching(keys))
        return self._shared(keys[: len(keys) // 2]) | self._shared(keys[len(keys) // 2 :])

    def taken(self, keys: list[Key]) -> set[Key]:
        """Those that now hold a row which the filter does not match."""
        if not (self._selection.filter and self._hold_others(keys)):
            return set()
        matching = self._stored.keys(self._matching(keys))
        for key in (shared := self._shared([*matching])):
            self._leave(key, self._places[key])
        return (self._stored.keys(keys_filter(self._schema.key, keys)) - matching) | shared

    def _find_versions(self, others: set[Key]) -> None:
        lives: defaultdict[Key, dict[Scope, _Life]] = defaultdict(dict)
        for found in self._writes(self._surveys[0]):
            if found.write is None:
                self.plan.rows.setdefault(found.record.seq, set())  # no one can tell whose it is
            elif found.write.op == Op.FILTER_DELETE:
                self._filters.see(found)
            else:
                for part in parts_of(found, self._schema):
                    if part.change.op in WHOLE_ROW_OPS and not is_erased(part.change.row):
                        self.unowned.discard(part.key)
                    if part.key in others or part.key in self._maybe:
                        self._follow(lives[part.key], found, part)
                    elif part.change.op != Op.DELETE:
                        self._judge(found, part)
        for key, by_scope in lives.items():
            for life in (life for life in by_scope.values() if life.matched):
                # A life that still matches cannot be the row in Milvus, since that does not.
                if key not in others or self._is_match(life.row):
                    self._erase_life(key, life)
                    self._picked.add(key)
                else:
                    self._leave(key, (version[:2] for version in life.versions))

    def _is_match(self, row: Row) -> bool:
        return is_erased(row) or bool(self._matches and self._matches(row))

    def _judge(self, found: Written, part: Part) -> None:
        place, key, (op, row, _) = part
        if is_erased(row) or key in self.left:
            return
        if key in self.plan.keys or (key is None and self._is_keyless_match(row)):
            if not self._is_anothers_dead_row(found, part):
                self._erase(key, found.record.seq, place, row)
        elif self._matches and op in WHOLE_ROW_OPS and self._matches(row) is None:
            self.undecided += 1

    def _is_anothers_dead_row(self, found: Written, part: Part) -> bool:
        (place, _, (op, row, _)), fate = part, found.fate
        is_dead = fate.state == "dead" and (fate.dead_rows is None or place in fate.dead_rows)
        return is_dead and op in WHOLE_ROW_OPS and self._is_other(row)

    def _is_other(self, row: Row) -> bool:
        """Whether the filter surely does not match this whole row."""
        return self._matches is not None and self._matches(row) is False

    def _is_keyless_match(self, row: Row) -> bool:
        if self._is_match(row):
            return True
        row, key = slim(self._schema, row), self._schema.key
        vectors = [(name, row.get(name)) for name in self._schema.vectors]
        alike = (r for r in self._keyless if all(r.get(name) == v for name, v in vectors))
        return any(differences(self._schema, row, stored) == [key] for stored in alike)

    def _follow(
        self, lives: dict[Scope, _Life], found: Written, part: Part, *, chosen: bool = False
    ) -> None:
        """A version that is `chosen` counts as a match, whatever it holds."""
        place, key, change = part
        assert key is not None
        seq, write = found.record.seq, found.decoded()
        scope = scope_of(write)
        if place not in found.fate.applied(len(write.items)):
            if change.row and (chosen or self._is_match(change.row)):
                self._erase(key, seq, place, change.row)
            elif change.op in PARTIAL_ROW_OPS and scope in lives:
                lives[scope].versions.append((seq, place, change.row))
            return
        if change.op == Op.DELETE or change.op in WHOLE_ROW_OPS:
            for ended in [lives.pop(where) for where in [*lives] if scope.covers(where)]:
                if ended.matched:
                    self._erase_life(key, ended)
        if change.op != Op.DELETE:
            life = lives.setdefault(scope, _Life({}))
            life.row = reducer.merged(life.row, change)
            life.versions.append((seq, place, change.row))
            life.matched |= chosen or self._is_match(life.row)

    def _erase_life(self, key: Key, life: _Life) -> None:
        if key in self._maybe:
            self.plan.keys.add(key)
        for version in life.versions:
            self._erase(key, *version)

    def _erase(self, key: Key | None, seq: int, place: int, row: Row) -> None:
        if not is_erased(row):
            self.plan.rows.setdefault(seq, set()).add(place)
            self._places[key].append((seq, place))
            self.texts.add(row)

    def _leave(self, key: Key, places: Iterable[tuple[int, int]]) -> None:
        """Its row stays in Milvus, so the versions that it was made from stay too."""
        self.left.add(key)
        for seq, place in places:
            if self.plan.rows.get(seq) == {place}:
                del self.plan.rows[seq]
            self.plan.rows.get(seq, set()).discard(place)

    def _remaining(self) -> Iterator[tuple[int, Change]]:
        for found, (place, _, change) in self._rows():
            is_planned = place in self.plan.rows.get(found.record.seq, ())
            if change.row and not (is_planned or is_erased(change.row)):
                yield found.record.seq, change

    def _count_unsure(self) -> dict[str, int]:
        """The writes that would be erased if it were sure that their name was this collection's."""
        counts, values_in = Counter[str](), self._filters.values_finder()
        planned = self.plan.records
        for found in self._surveys[0].writes(self.renames.is_unsure):
            if not (write := found.write) or found.record.seq in planned:
                continue
            if (
                values_in(write.items[0])
                if write.op == Op.FILTER_DELETE
                else any(map(self._is_chosen, parts_of(found, self._schema)))
            ):
                counts[self.renames.name_of(found.record)] += 1
        return dict(counts)

    def add_written_since(self, deleted_at: Mapping[Key, int]) -> None:
        """What was written to the picked keys after the search, and before any delete of them."""
        stop, has_filters = self._stored.catch_up(), False
        self._surveys.append(Survey(self._history, self._surveys[0].end, self._reasons.see))
        lives: defaultdict[Key, dict[Scope, _Life]] = defaultdict(dict)
        for found in self._writes(self._surveys[-1]):
            if found.record.seq >= stop or not found.write or found.write.op == Op.DELETE:
                continue
            if found.write.op == Op.FILTER_DELETE:
                self._filters.see(found)
                has_filters = True
                continue
            for part in parts_of(found, self._schema):
                key, (op, row, _) = part.key, part.change
                if key in self._picked and found.record.seq < deleted_at.get(key, stop):
                    # With no whole row before it, an update is of the row that was picked.
                    chosen = (
                        key in deleted_at and not self._is_other(row)
                        if op in WHOLE_ROW_OPS
                        else not lives[key]
                    )
                    self._follow(lives[key], found, part, chosen=chosen)
        for key, by_scope in lives.items():
            for life in (life for life in by_scope.values() if life.matched):
                if key in deleted_at:
                    self._erase_life(key, life)
                else:
                    self._leave(key, self._places[key])
        if lives or has_filters:
            self._filters.add_to_plan(has_gaps=bool(self.gaps))
        self._reasons.add_to(self.plan, self._history.shelf, self.texts.telling())
