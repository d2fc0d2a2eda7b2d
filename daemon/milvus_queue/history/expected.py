"""What a history says that Milvus holds under one key, and comparing rows with that."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from milvus_queue.core import reducer
from milvus_queue.core.ops import WHOLE_ROW_OPS, Key, Op, Row, is_erased
from milvus_queue.core.reducer import Change, Scope
from milvus_queue.history.survey import Written
from milvus_queue.milvus import proto
from milvus_queue.milvus.fields import nested, scalars, vectors
from milvus_queue.milvus.fields.base import Broken, FieldType, Unsupported
from milvus_queue.milvus.schema import Schema

Matcher = Callable[[Row], bool | None]

# Milvus gives these back in a spelling of its own.
_RESPELLED = {n for name, n in proto.schema.DataType.items() if name in ("Timestamptz", "Geometry")}


class Part(NamedTuple):
    """One write's part for one key."""

    place: int  # among the write's items
    key: Key | None  # None if Milvus made it and the journal does not have it
    change: Change


def parts_of(written: Written, schema: Schema) -> Iterator[Part]:
    """Of a write of rows or keys. Where Milvus gave a row a new key, it deleted the old one."""
    write, made = written.decoded(), written.made_keys
    op = write.op
    for place, item in enumerate(write.items):
        if op == Op.DELETE:
            yield Part(place, item if type(item) in (int, str) else None, Change(op, {}))
            continue
        key = item.get(schema.key)
        if len(made) == len(write.items) and made[place] != key:
            if type(key) in (int, str) and op == Op.UPSERT:
                yield Part(place, key, Change(Op.DELETE, {}))
            key, item = made[place], item | {schema.key: made[place]}
        yield Part(
            place, key if type(key) in (int, str) else None, Change(op, item, write.field_ops)
        )


class Expected:
    """A key has one row, unless it was written to several partitions or partition-key values."""

    def __init__(self, partition_key: str, *, sure: bool = True) -> None:
        self._partition_key = partition_key
        self.rows: dict[tuple[Scope, str], Row] = {}
        self.sure = sure  # false from something that the history cannot tell, to the next whole row

    def apply(self, scope: Scope, change: Change) -> None:
        if is_erased(change.row):
            return  # a later write deleted or replaced it
        reached = [place for place in self.rows if scope.covers(place[0])]
        if change.op in reducer.REPLACING_OPS:
            for place in reached:
                del self.rows[place]
        if change.op in WHOLE_ROW_OPS or (change.op == Op.PARTIAL_UPSERT and not reached):
            reached = [(scope, repr(change.row.get(self._partition_key)))]
        for place in reached:
            if (row := reducer.apply(self.rows.get(place), change)) is not None:
                self.rows[place] = row
        self.sure |= change.op in WHOLE_ROW_OPS or (change.op == Op.DELETE and scope == Scope())

    def delete_where(self, scope: Scope, matches: Matcher) -> bool | None:
        """Whether a delete by filter took the key. None if the history cannot tell."""
        verdicts = {matches(row) for place, row in self.rows.items() if scope.covers(place[0])}
        if not self.sure or (None in verdicts and True not in verdicts):
            self.sure = False
            return None
        if True in verdicts:  # Milvus finds keys, and then deletes every row under each
            self.apply(scope, Change(Op.DELETE, {}))
        return True in verdicts


def not_compared(schema: Schema) -> list[str]:
    respelled = (f.name for f in schema.inputs if f.data_type in _RESPELLED)
    return sorted({*respelled, *schema.unsupported})


def slim(schema: Schema, row: Row) -> Row:
    """The row with a digest in place of each vector, which is enough to compare and to filter."""
    digests = {}
    for name in schema.vectors:
        if (vector := row.get(name)) is not None:
            with suppress(Broken):
                raw = vector if type(vector) is bytes else schema.fields[name].type.check(vector)
                digests[name] = xxh3_64_digest(raw)
    return row | digests


def differences(schema: Schema, written: Row, stored: Row) -> list[str]:
    """The fields in which two `slim` rows differ, once Milvus has rounded and filled in values."""
    if written == stored:
        return []
    names = {*written, *stored} - schema.outputs - {*not_compared(schema)}
    return sorted(
        name
        for name in names
        if _as_stored(schema, written, name) != _as_stored(schema, stored, name)
    )


def _as_stored(schema: Schema, row: Row, name: str) -> Any:
    if not (field := schema.fields.get(name)):
        return name in row, row.get(name)
    value = field.default if row.get(name) is None else row[name]
    if value is None or isinstance(field.type, vectors.Vector):
        return value
    try:
        return _rounded(field.type, field.type.plain(field.type.check(value)))
    except (Broken, Unsupported):
        return value  # Milvus took it, so a site has raised a limit


def _rounded(kind: FieldType, value: Any) -> Any:
    if isinstance(kind, nested.Structs):
        return [{n: _rounded(kind.members[n].element, v) for n, v in s.items()} for s in value]
    if isinstance(kind, nested.Array):
        return [_rounded(kind.element, item) for item in value]
    if isinstance(kind, scalars.Float):
        return float(np.float32(value) if kind.array == "float_data" else value)
    return value


def strings_of(schema: Schema, row: Row) -> Iterator[str]:
    """Every string among a row's values, however deep."""
    unseen = [
        field.type.plain(value)
        if (field := schema.fields.get(name)) and isinstance(field.type, nested.Json)
        else value
        for name, value in row.items()
    ]
    while unseen:
        value = unseen.pop()
        if type(value) is str:
            yield value
        elif type(value) in (list, dict):
            unseen += value.values() if type(value) is dict else value
