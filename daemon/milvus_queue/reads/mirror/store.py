"""One mirror's files. Calls block, and must not overlap.

    DIRECTORY/rows.db   SQLite: each row less its float32 vectors, its terms, and the header
    DIRECTORY/vectors   see `vector_file`

A new vector goes to a free slot and is synced before the transaction that names it, so a crash
leaves the previous state whole. The header holds the sum of every row's checksum. That is verified
at each opening, and after that the files must change only through this class.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from milvus_queue.core.ops import Key, Row
from milvus_queue.milvus.filters.matcher import Filter
from milvus_queue.milvus.raw_vectors import PAIR
from milvus_queue.milvus.schema import Schema
from milvus_queue.reads.evaluator.rows import Matrix, Stored
from milvus_queue.reads.evaluator.terms import VALUES, Postings, Terms, terms_of_values
from milvus_queue.reads.mirror.posting_file import PostingFile
from milvus_queue.reads.mirror.vector_file import VectorFile
from roll_journal import files

_TABLES = """
CREATE TABLE IF NOT EXISTS header (packed, checksum);
CREATE TABLE IF NOT EXISTS rows
    (slot INTEGER PRIMARY KEY, key UNIQUE, part, record, ahead_until, terms);
"""
_SELECT = "SELECT slot, key, part, record FROM rows"
_WHOLE = "SELECT slot, key, part, record, ahead_until, terms FROM rows"
_AT_ONCE = 500  # values in one statement
_SORTED_AT_ONCE = 2000  # past this many rows, it is quicker to walk the keys in order
_PAGE_BYTES = 4 << 20
_NEEDLES = 3  # sets of them that are looked up for one filter
# Without EXTRA the removal of SQLite's journal is not synced, and a power cut can undo a commit.
_PRAGMAS = "PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA;"
_pack = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(ext_hook=lambda _, digits: int(bytes(digits))).decode

_Batch = tuple[list[int], list[Sequence[bytes]]]
"""Some rows' slots and, for each field of `Terms`, their vectors. With no rows it has no fields."""


class MirrorDamaged(Exception):
    """The files are not as they were left."""


FAILURES = (MirrorDamaged, OSError, sqlite3.Error, msgspec.DecodeError)
"""After one of these, a store is of no more use."""


class Header(msgspec.Struct):
    source: str = ""  # the journal, the server and the collection that the rows are of
    applied: int = 0  # the collection's writes up to this record are accounted for
    last_write: int = 0  # the latest of them that may have reached Milvus
    copied_at: float | None = None  # when the latest whole copy from Milvus began
    complete: bool = False  # no change since then can have been missed, but to the `doubts`
    doubts: set[Key] = set()  # keys whose rows must be fetched from Milvus
    # Those of them that another writer has changed. They are as this host last knew them, so they
    # still show that change to a check for conflicts.
    conflicts: set[Key] = set()
    only_deletes_in_doubt: bool = False  # so each of the others is as it is here, or is gone
    shared_at: float | None = None  # when another writer was last seen, unless that is long ago
    rows: int = 0
    total: int = 0  # of the rows' checksums

    def outdate(self, keys: set[Key]) -> None:
        self.doubts |= keys
        self.conflicts -= keys
        self.only_deletes_in_doubt &= not keys

    def note_conflicts(self, keys: set[Key]) -> None:
        self.conflicts |= keys - self.doubts
        self.doubts |= keys

    def resolve(self, keys: Iterable[Key]) -> None:
        self.doubts.difference_update(keys)
        self.conflicts &= self.doubts


class Store:
    """A `Rows`. Raises `FAILURES`."""

    def __init__(self, directory: Path, schema: Schema) -> None:
        files.make_directory(directory)
        self._paths = directory / "rows.db", directory / "vectors"
        self._paths[0].touch(mode=0o600)
        self.schema, self._mapped, self.header = schema, schema.float_vectors, Header()
        self._vectors = VectorFile(self._paths[1], schema)
        self._terms, self._postings = Terms(schema), dict[str, PostingFile]()
        self.saved_rows = 0  # the header's count includes those of an open transaction
        self._left: list[tuple[int, int, int]] = []  # the files' stamps, as this class left them
        self._free: list[int] = []
        self._freed: list[int] = []  # by the open transaction, so they must not be written yet
        self._connect()

    def _connect(self) -> None:
        self._db = sqlite3.connect(self._paths[0], check_same_thread=False)

    def verify(self) -> None:
        """Must come first, and reads every byte."""
        self._db.executescript(_PRAGMAS + _TABLES)
        if self._db.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
            raise MirrorDamaged("SQLite finds fault with rows.db")
        for packed, expected in self._db.execute("SELECT packed, checksum FROM header").fetchall():
            if type(packed) is not bytes or str(checksum(packed)) != expected:
                raise MirrorDamaged("the header fails its checksum")
            self.header = msgspec.msgpack.decode(packed, type=Header)
        taken, total = [], 0
        for entry in self._db.execute(_WHOLE):
            if not (
                0 <= entry[0] < self._vectors.slots and type(entry[3]) is type(entry[5]) is bytes
            ):
                raise MirrorDamaged("a row is malformed, or its vectors are missing")
            taken.append(entry[0])
            total += self._checksum(*entry)
        if (len(taken), total % (1 << 64)) != (self.header.rows, self.header.total):
            raise MirrorDamaged("the rows fail their checksum")
        self._free = sorted(set(range(self._vectors.slots)).difference(taken), reverse=True)
        self._vectors.occupy(taken)
        self._index()
        self._vectors.vacate(self._free)  # a crash may have left old vectors there
        self._left, self.saved_rows = self._stamps(), self.header.rows
        files.sync(self._paths[0].parent)

    @property
    def size(self) -> int:
        return sum(size for _, size, _ in self._left) + sum(f.size for f in self._postings.values())

    def _index(self) -> None:
        """Fill new posting files from the terms that are kept beside each row."""
        self._close_postings()
        entries = np.zeros(len(self._terms.fields), int)
        for _, fields in self._all_terms():
            entries += [sum(map(len, vectors)) // PAIR.itemsize for vectors in fields]
        for field, count in zip(self._terms.fields, entries.tolist(), strict=True):
            self._postings[field] = PostingFile(self._paths[0].parent, count)
        for slots, fields in self._all_terms():
            for file, vectors in zip(self._postings.values(), fields, strict=True):
                file.add(slots, vectors)

    def _all_terms(self) -> Iterator[_Batch]:
        rows = self._db.execute("SELECT slot, terms FROM rows")
        while entries := rows.fetchmany(_AT_ONCE):
            yield _terms_in(entries)

    def _close_postings(self) -> None:
        while self._postings:
            self._postings.popitem()[1].close()

    def _checksum(
        self, slot: int, key: Key, part: str, record: bytes, ahead_until: int, terms: bytes
    ) -> int:
        seed = checksum(repr((slot, key, part, ahead_until)).encode())
        return checksum(record, checksum(terms, checksum(self._vectors.read(slot), seed)))

    def _stamps(self) -> list[tuple[int, int, int]]:
        return [(s.st_ino, s.st_size, s.st_mtime_ns) for s in map(Path.stat, self._paths)]

    def require_untouched(self) -> None:
        """Reading a map of a file that someone has cut short would crash the process."""
        if self._stamps() != self._left:
            raise MirrorDamaged("another program has changed the files")

    # Reading

    def _where_in(self, select: str, column: str, values: Sequence[Any]) -> Iterator[Any]:
        """Each list is padded to a power of two by repeating a value. The connection keeps a
        compiled statement for each length that it meets, which would add up to megabytes."""
        for start in range(0, len(values), _AT_ONCE):
            some = [*values[start : start + _AT_ONCE]]
            some += some[:1] * (2 ** (len(some) - 1).bit_length() - len(some))
            marks = ",".join("?" * len(some))
            yield from self._db.execute(f"{select} WHERE {column} IN ({marks})", some).fetchall()

    def slots_of(self, keys: Iterable[Key]) -> list[int]:
        return [slot for (slot,) in self._where_in("SELECT slot FROM rows", "key", [*keys])]

    def at(self, slots: Sequence[int]) -> Iterator[tuple[int, Stored]]:
        return _decoded(self._where_in(_SELECT, "slot", slots))

    def candidates(self, filter: Filter) -> Any | None:
        if filter.keys is not None:
            return np.array(sorted(self.slots_of(filter.keys)), int)
        if not filter.needles:
            return None
        values, has = self.postings(VALUES), np.zeros((_NEEDLES, self._vectors.slots), bool)
        for marks, needles in zip(has, filter.needles, strict=False):
            terms = np.fromiter(terms_of_values(needles), np.uint32)
            marks[values.slots[values.entries_of(terms)]] = True
        return np.flatnonzero(has[: len(filter.needles)].all(axis=0))

    def scan(self, filter: Filter, *, ordered: bool) -> Iterator[tuple[int, Stored]]:
        slots = self.candidates(filter)
        if slots is not None and not (ordered and len(slots) > _SORTED_AT_ONCE):
            rows = self.at(slots.tolist())
            return iter(sorted(rows, key=lambda found: found[1].key)) if ordered else rows
        bounds = [filter.lowest] if ordered and filter.lowest is not None else []
        statement = f"{_SELECT} {'WHERE key >= ?' * len(bounds)} {'ORDER BY key' * ordered}"
        is_wanted = np.full(self._vectors.slots, slots is None)
        is_wanted[[] if slots is None else slots] = True
        return _decoded(row for row in self._db.execute(statement, bounds) if is_wanted[row[0]])

    def whole(self, slots: Sequence[int]) -> list[Stored]:
        found = dict(self.at(slots))
        for slot, stored in found.items():
            for name in self._mapped:
                stored.row.setdefault(name, self._vectors.raw(slot, name))
        return [found[slot] for slot in slots]

    def get(self, keys: Iterable[Key]) -> dict[Key, Stored]:
        return {stored.key: stored for stored in self.whole(self.slots_of(keys))}

    def rows(self, keys: Iterable[Key]) -> dict[Key, Row]:
        return {key: stored.row for key, stored in self.get(keys).items()}

    def matrix(self, field: str) -> Matrix:
        return self._vectors.matrix(field)

    def postings(self, field: str) -> Postings:
        return self._postings[field].postings(self._vectors.slots)

    def ahead_until(self, keys: Iterable[Key]) -> dict[Key, int]:
        """A row that was fetched may already show the writes up to this one."""
        return dict(self._where_in("SELECT key, ahead_until FROM rows", "key", [*keys]))

    def keys_in(self, partition: str, after: Key | None, last: Key | None) -> list[Key]:
        bounds = {"part = ?": partition, "key > ?": after, "key <= ?": last}
        given = {term: value for term, value in bounds.items() if value is not None}
        statement = f"SELECT key FROM rows WHERE {' AND '.join(given)}"
        return [key for (key,) in self._db.execute(statement, [*given.values()])]

    def page(self, after: Key | None) -> list[Stored]:
        """The next whole rows by key: a few megabytes of them."""
        where, slots, size = "" if after is None else "WHERE key > ?", [], 0
        statement = f"SELECT slot, length(record) FROM rows {where} ORDER BY key LIMIT {_AT_ONCE}"
        for slot, length in self._db.execute(statement, [after] * bool(where)).fetchall():
            slots.append(slot)
            if (size := size + length + self._vectors.slot_bytes) > _PAGE_BYTES:
                break
        return self.whole(slots)

    def partitions(self) -> list[str]:
        return [part for (part,) in self._db.execute("SELECT DISTINCT part FROM rows")]

    # Changing

    @contextmanager
    def changing(self) -> Iterator[Header]:
        """One transaction, of `put`, `remove` and changes to the header."""
        self.require_untouched()
        with self._db:
            yield self.header
            self._vectors.sync()
            self.header.total %= 1 << 64
            packed = _encode(self.header)
            self._db.execute("DELETE FROM header")
            self._db.execute("INSERT INTO header VALUES (?, ?)", (packed, str(checksum(packed))))
        self._vectors.vacate(self._freed)
        self._free += self._freed
        self._freed = []
        self._left, self.saved_rows = self._stamps(), self.header.rows

    def put(self, rows: list[Stored], ahead_until: int = 0) -> None:
        """Rows with distinct keys. One that is there already costs no write."""
        held = {entry[1]: entry for entry in self._where_in(_WHOLE, "key", [r.key for r in rows])}
        packed = self._vectors.pack([stored.row for stored in rows])
        old, new = [], []
        for (key, row, partition), vectors in zip(rows, packed, strict=True):
            record = _encode({k: v for k, v in row.items() if v is None or k not in self._mapped})
            entry = held.get(key)
            same_vectors = entry and bytes(self._vectors.read(entry[0])) == vectors.tobytes()
            if entry and same_vectors and entry[2:4] == (partition, record):
                continue
            slot = entry[0] if entry and same_vectors else self._take_slot(vectors)
            old += [entry] if entry else []
            terms = _pack([self._terms.vector(field, row) for field in self._terms.fields])
            new.append((slot, key, partition, record, ahead_until, terms))
        self._replace(old, new)

    def remove(self, keys: Iterable[Key]) -> None:
        self._replace([*self._where_in(_WHOLE, "key", [*keys])], [])

    def _take_slot(self, vectors: Any) -> int:
        if not self._free:
            self._free = [*reversed(self._vectors.grow())]
        self._vectors.write(slot := self._free.pop(), vectors.data)
        return slot

    def _replace(self, old: list[Any], new: list[Any]) -> None:
        self._db.executemany("DELETE FROM rows WHERE slot = ?", [entry[:1] for entry in old])
        self._db.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", new)
        self._reindex(_terms_in(old), _terms_in(new))
        self._vectors.occupy(slots := [entry[0] for entry in new])
        self._freed += {entry[0] for entry in old}.difference(slots)
        self.header.rows += len(new) - len(old)
        for sign, entries in ((-1, old), (1, new)):
            self.header.total += sign * sum(self._checksum(*entry) for entry in entries)

    def _reindex(self, old: _Batch, new: _Batch) -> None:
        postings = [*self._postings.values()]
        if not all(map(PostingFile.has_room, postings, new[1])):
            self._index()
            return
        for file, vectors in zip(postings, old[1], strict=False):
            file.remove(old[0], vectors)
        for file, vectors in zip(postings, new[1], strict=False):
            file.add(new[0], vectors)

    def scrub(self) -> None:
        """Leave no byte of a removed row. SQLite's pages can keep stray copies of what moved."""
        self.require_untouched()
        self._vectors.sync()
        draft = self._paths[0].with_suffix(".draft")
        draft.unlink(missing_ok=True)
        draft.touch(mode=0o600)
        self._db.execute("VACUUM INTO ?", [str(draft)])
        files.sync(draft)
        self._db.close()
        draft.replace(self._paths[0])
        files.sync(draft.parent)
        self._connect()
        self._db.executescript(_PRAGMAS)
        self._left = self._stamps()

    def close(self) -> None:
        self._db.close()
        self._vectors.close()
        self._close_postings()


def _terms_in(entries: list[Any]) -> _Batch:
    by_row = [_decode(entry[-1]) for entry in entries]
    return [entry[0] for entry in entries], [*zip(*by_row, strict=True)]


def _decoded(entries: Iterable[Any]) -> Iterator[tuple[int, Stored]]:
    return ((slot, Stored(key, _decode(record), part)) for slot, key, part, record in entries)


def _encode(value: Any) -> bytes:
    try:
        return _pack(value)
    except OverflowError:
        return _pack(_with_digits(value))


def _with_digits(value: Any) -> Any:
    """JSON's integers have no limit, and msgpack's have 64 bits."""
    if type(value) is dict:
        return {key: _with_digits(item) for key, item in value.items()}
    if type(value) is list:
        return [*map(_with_digits, value)]
    is_long = type(value) is int and value.bit_length() > 63
    return msgspec.msgpack.Ext(0, b"%d" % value) if is_long else value
