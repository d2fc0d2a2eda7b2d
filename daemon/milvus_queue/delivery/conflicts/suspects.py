"""Rows that have changed under late writes, and deciding which of those writes are conflicts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from milvus_queue.core import reducer
from milvus_queue.core.fold import Origin
from milvus_queue.core.ops import PARTIAL_ROW_OPS, ROW_OPS, Key, Op, Row, Write
from milvus_queue.core.records import Refusal
from milvus_queue.core.reducer import Change
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.compare import Digests, changed_fields, digests, not_compared
from milvus_queue.milvus.filters.literals import keys_filter, parse_keys
from milvus_queue.milvus.filters.matcher import matcher

MOST_SPARED = 10_000  # keys that one filter leaves out; past that, none of it is sent
_NEXT_STEP = "`milvus-queue dead drop` keeps that change, and `dead retry --force` overwrites it"


class Source(NamedTuple):
    """Where the earlier state of some rows is known from."""

    is_mirror: bool  # which already has the effect of every settled write
    hides_rows: bool = False  # some key had several rows, of which a read shows only one


@dataclass(slots=True)
class _Suspect:
    source: Source
    now: Digests
    final: Row | None  # the digests that the row would have after the writes in `origins`
    is_new: bool
    until: int = 0  # it changed after the writes up to this one were made
    unexplained: set[str] = field(default_factory=set)  # fields
    filters: set[int] = field(default_factory=set)  # the filter deletes that match it now
    origins: list[Origin] = field(default_factory=list)


class Suspects:
    """Give it, in this order: `own_sweeps`, changed rows to `add`, `own_write`s, `late_write`s.

    It keeps no row's contents, and only changed rows take memory.
    """

    def __init__(self, collection: Collection) -> None:
        self._collection, self._schema = collection, collection.schema
        self._suspects: defaultdict[str | None, dict[Key, _Suspect]] = defaultdict(dict)
        # What may have landed and deletes by more than keys: whether it is settled, and its test.
        self._sweeps: list[tuple[bool, Callable[[Row], bool | None]]] = []
        self._matched: defaultdict[int, list[_Suspect]] = defaultdict(list)  # by filter delete
        self._respelled = set(not_compared(self._schema))

    def __bool__(self) -> bool:
        return any(one.unexplained for some in self._suspects.values() for one in some.values())

    def own_sweeps(self, writes: Iterable[Write], *, settled: bool) -> None:
        """Note the filter deletes and truncates among writes that may have landed."""
        for write in writes:
            if write.op == Op.FILTER_DELETE:
                self._sweeps.append((settled, matcher(write.items[0], self._schema)))
            elif write.op in (Op.TRUNCATE, Op.DROP):
                self._sweeps.append((settled, lambda row: None))

    def add(
        self,
        place: tuple[str | None, Key],
        then: Row | None,
        now: Row | None,
        until: int,
        source: Source,
    ) -> None:
        """`place` is a namespace and a key."""
        if then is not None and self._may_be_swept(then, now, source):
            return
        suspects, key = self._suspects[place[0]], place[1]
        if (suspect := suspects.get(key)) is None:
            found = digests(self._schema, now)
            suspect = suspects[key] = _Suspect(source, found, found or None, then is None)
        suspect.until = max(suspect.until, until)
        suspect.unexplained |= changed_fields(digests(self._schema, then), suspect.now)

    def _may_be_swept(self, then: Row, now: Row | None, source: Source) -> bool:
        tests = [test for settled, test in self._sweeps if not (settled and source.is_mirror)]
        if source.hides_rows:  # a filter may have matched a hidden row, or brought one to light
            return bool(tests)
        return now is None and any(matches(then) is not False for matches in tests)

    def note_matches(self, seq: int, namespace: str | None, keys: Sequence[Key]) -> None:
        """The filter delete at `seq` would take these keys."""
        self._matched[seq] += filter(None, map(self._suspects[namespace].get, keys))

    def _touched(self, write: Write) -> Iterator[tuple[int, _Suspect]]:
        suspects = self._suspects[write.namespace]
        for place, item in enumerate(write.items if write.op <= Op.DELETE else ()):
            key: Any = item.get(self._schema.key) if type(item) is dict else item
            if type(key) in (int, str) and (suspect := suspects.get(key)):
                yield place, suspect

    def own_write(self, write: Write, *, settled: bool) -> None:
        """A write that may have landed: alone, merged with others, or again and again."""
        # Milvus may have converted the values of a write that the daemon never validated.
        is_opaque = settled and write.fingerprint != self._schema.fingerprint
        if self._schema.makes_keys(write.op):
            self._explain_new_keys(write, is_opaque=is_opaque)
        for place, suspect in self._touched(write):
            if settled and suspect.source.is_mirror:
                continue
            if (
                is_opaque
                or self._may_have_removed(write, suspect)
                or self._may_have_updated_another(write, place, suspect)
            ):
                suspect.unexplained.clear()
            elif write.op in ROW_OPS:
                suspect.unexplained -= self._fields_given(write, write.items[place], suspect)

    def _may_have_removed(self, write: Write, suspect: _Suspect) -> bool:
        """Whether the row's absence, or an older row in its place, may be this daemon's doing."""
        removes = write.op == Op.DELETE or self._schema.makes_keys(write.op) or self._sweeps
        return bool(removes) and (not suspect.now or suspect.source.hides_rows)

    def _may_have_updated_another(self, write: Write, place: int, suspect: _Suspect) -> bool:
        """Whether an update may have been merged into another row than the one that was seen.

        The row that it replaced may be compacted away, or be one of several under its key.
        """
        was_unseen = suspect.source.hides_rows or (suspect.is_new and not suspect.source.is_mirror)
        if write.op not in PARTIAL_ROW_OPS or not was_unseen:
            return False
        row = write.items[place]
        return self._differing(row, suspect).difference(write.field_ops or ()).isdisjoint(row)

    def _fields_given(self, write: Write, row: Row, suspect: _Suspect) -> set[str]:
        """Those that now hold what the write gives them, whatever the others hold."""
        written = suspect.unexplained & row.keys() if write.op == Op.UPDATE else suspect.unexplained
        return (written - self._differing(row, suspect)).union(write.field_ops or ())

    def _differing(self, row: Row, suspect: _Suspect) -> set[str]:
        """The fields in which Milvus's present row is not this one."""
        return changed_fields(digests(self._schema, row), suspect.now) - self._respelled

    def _explain_new_keys(self, write: Write, *, is_opaque: bool) -> None:
        """Milvus made the keys of its rows, so they are known by their other fields."""

        def content(row: Digests) -> frozenset[tuple[str, int]]:
            ignored = {self._schema.key, *self._respelled}
            return frozenset(item for item in row.items() if item[0] not in ignored)

        written = {content(digests(self._schema, row)) for row in write.items}
        is_unknown = is_opaque or write.op in PARTIAL_ROW_OPS
        for suspect in self._suspects[write.namespace].values():
            if suspect.is_new and (is_unknown or content(suspect.now) in written):
                suspect.unexplained.clear()

    def late_write(self, seq: int, write: Write) -> None:
        changes = [(0, suspect) for suspect in self._matched.pop(seq, ())]
        for place, suspect in (*changes, *self._touched(write)):
            if suspect.unexplained and seq <= suspect.until:
                suspect.origins.append((seq, place))
                suspect.final = self._after(suspect.final, write, place)
                if write.op == Op.FILTER_DELETE:
                    suspect.filters.add(seq)

    def _after(self, before: Row | None, write: Write, place: int) -> Row | None:
        if write.op not in ROW_OPS:
            return None
        row, is_partial = write.items[place], write.op in PARTIAL_ROW_OPS
        given: Row = digests(self._schema, row, partial=is_partial)
        if is_partial:  # a null has no digest, and the result of a change to an array is unknown
            given = dict.fromkeys(row) | given | dict.fromkeys(write.field_ops or (), "unknown")
        after = reducer.apply(before, Change(write.op, given))
        return after and {name: value for name, value in after.items() if value is not None}

    def conflicts(self, earlier: dict[int, Refusal]) -> list[Refusal]:
        """Those found by an `earlier` check still stand."""
        places: defaultdict[int, set[int]] = defaultdict(set)
        spared: defaultdict[int, list[Key]] = defaultdict(list)
        verbs: dict[int, str] = {}
        for suspects in self._suspects.values():
            for key, suspect in suspects.items():
                verb = "added" if suspect.is_new else "changed" if suspect.now else "deleted"
                if (suspect.final or {}) == suspect.now:
                    continue  # the writes would leave the row as it is
                for seq, place in suspect.origins:
                    verbs[seq] = verb if verbs.get(seq, verb) == verb else "changed"
                    places[seq].add(place)
                    if seq in suspect.filters:
                        spared[seq].append(key)
        return [
            self._refusal(seq, verb, places[seq], spared.get(seq), earlier.get(seq))
            for seq, verb in sorted(verbs.items())
        ]

    def _refusal(
        self, seq: int, verb: str, places: set[int], keys: list[Key] | None, earlier: Refusal | None
    ) -> Refusal:
        what = "rows that this filter matches" if keys else "the row"
        reason = f"conflict: another writer {verb} {what} while this write waited; {_NEXT_STEP}"
        if earlier and not (earlier.rows or earlier.spared):
            return earlier
        if not keys:
            rows = sorted(places.union(earlier.rows or () if earlier else ()))
            return Refusal(seq, rows, reason, conflict=True)
        key = self._schema.key
        keys = sorted({*keys, *(parse_keys(earlier.spared, key) or () if earlier else ())})
        spared = keys_filter(key, keys) if len(keys) <= MOST_SPARED else ""
        return Refusal(seq, None, reason, conflict=True, spared=spared)
