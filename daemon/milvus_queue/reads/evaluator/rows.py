"""Rows that are held on this host, and what any holder of them must offer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from milvus_queue.core.ops import Key, Row
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.fields import nested, scalars, vectors
from milvus_queue.milvus.filters.matcher import Filter
from milvus_queue.milvus.raw_vectors import view
from milvus_queue.milvus.schema import Schema
from milvus_queue.reads.evaluator.terms import Postings, Terms

MAX_ROWS = 100_000
MAX_VECTOR_BYTES = 64 << 20

_VERBATIM = (scalars.Bool, scalars.Integer, scalars.Float, scalars.Text, nested.Json, nested.Array)
_HIDING_PROPERTIES = ("ttl", "rls")


class Inexact(Exception):
    """The exact answer cannot be worked out on this host. The message says why."""


class Stored(NamedTuple):
    """A row in the journal's form: vectors are raw bytes, and dynamic keys stand beside fields."""

    key: Key
    row: Row
    partition: str


class Matrix(NamedTuple):
    """One vector field of all rows, by slot."""

    vectors: Any  # float32
    squares: Any  # each vector's squared length; NaN for a free slot or a null vector


class Rows(Protocol):
    """Each row has a slot: its place in every Matrix. Only `whole` must include dense vectors."""

    def slots_of(self, keys: Iterable[Key]) -> list[int]: ...

    def at(self, slots: Sequence[int]) -> Iterator[tuple[int, Stored]]:
        """In any order."""

    def candidates(self, filter: Filter) -> Any | None:
        """The slots of at least those rows that may match, in order. None for every row."""

    def scan(self, filter: Filter, *, ordered: bool) -> Iterator[tuple[int, Stored]]:
        """At least those rows that may match. `ordered` is by key."""

    def whole(self, slots: Sequence[int]) -> list[Stored]:
        """In the order of `slots`."""

    def matrix(self, field: str) -> Matrix: ...

    def postings(self, field: str) -> Postings: ...


class Table:
    """`Rows` in memory."""

    def __init__(self, schema: Schema, terms: Terms, rows: Iterable[Stored]) -> None:
        self._schema, self._terms = schema, terms
        self._rows = sorted(rows, key=lambda stored: stored.key)
        self._slots = {stored.key: slot for slot, stored in enumerate(self._rows)}
        self._matrices: dict[str, Matrix] = {}
        self._postings: dict[str, Postings] = {}

    def slots_of(self, keys: Iterable[Key]) -> list[int]:
        return [self._slots[key] for key in keys if key in self._slots]

    def at(self, slots: Sequence[int]) -> Iterator[tuple[int, Stored]]:
        return zip(slots, self.whole(slots), strict=True)

    def candidates(self, filter: Filter) -> Any | None:
        return None if filter.keys is None else np.array(sorted(self.slots_of(filter.keys)), int)

    def scan(self, filter: Filter, *, ordered: bool) -> Iterator[tuple[int, Stored]]:
        slots = self.candidates(filter)
        return enumerate(self._rows) if slots is None else self.at(slots.tolist())

    def whole(self, slots: Sequence[int]) -> list[Stored]:
        return [self._rows[slot] for slot in slots]

    def matrix(self, field: str) -> Matrix:
        if field not in self._matrices:
            raws = [stored.row.get(field) for stored in self._rows]
            numbers = float32_matrix(searchable(self._schema)[field], raws)
            self._matrices[field] = Matrix(numbers, squared_lengths(numbers))
        return self._matrices[field]

    def postings(self, field: str) -> Postings:
        if field not in self._postings:
            vectors = [self._terms.remembered(field, stored.row) for stored in self._rows]
            self._postings[field] = Postings.of(vectors)
        return self._postings[field]


def searchable(schema: Schema) -> dict[str, vectors.Dense]:
    """The dense vector fields that can be searched here: those of numbers."""
    return {
        name: field.type
        for name, field in schema.fields.items()
        if isinstance(field.type, vectors.Dense) and field.type.element != "binary"
    }


def float32_matrix(dense: vectors.Dense, raws: Sequence[bytes | None]) -> Any:
    """One row of a matrix for each vector, with no loss. A null vector's is NaN."""
    blank = bytes(dense.row_bytes)
    joined = view(dense.element, bytearray().join(raw or blank for raw in raws))  # type: ignore[arg-type]
    numbers = joined.astype("<f4", copy=False).reshape(len(raws), dense.dim)
    if nulls := [place for place, raw in enumerate(raws) if raw is None]:
        numbers[nulls] = np.nan
    return numbers


def squared_lengths(numbers: Any) -> Any:
    return np.einsum("ij,ij->i", numbers, numbers)


def require_plain(collection: Collection) -> None:
    """Raises `Inexact` unless Milvus returns this collection's rows as they were written."""
    schema = collection.schema
    odd = schema.unsupported | {
        name
        for name, field in schema.fields.items()
        if not isinstance(field.type, (*_VERBATIM, vectors.Vector))
    }
    if odd:
        raise Inexact(f"only Milvus can return the field {min(odd)!r}")
    if schema.namespaces:
        raise Inexact("the collection has namespaces")
    for pair in collection.described.properties:
        words = pair.key.lower().replace("_", ".").split(".")
        if pair.value.lower() not in ("", "0", "-1", "false") and any(
            word in _HIDING_PROPERTIES for word in words
        ):
            raise Inexact(f"the property {pair.key} lets Milvus hide rows")


def require_room(collection: Collection, rows: int) -> None:
    """Raises `Inexact` unless one read may hold this many rows."""
    row_bytes = sum(dense.row_bytes for dense in searchable(collection.schema).values())
    if rows > MAX_ROWS or rows * row_bytes > MAX_VECTOR_BYTES:
        raise Inexact(
            f"its answer is over {MAX_ROWS:,} rows or {MAX_VECTOR_BYTES >> 20} MiB of vectors"
        )


def computed_fields(collection: Collection) -> set[str]:
    """Fields that Milvus fills in and returns, such as embeddings. BM25's are never returned."""
    return collection.schema.outputs & searchable(collection.schema).keys()
