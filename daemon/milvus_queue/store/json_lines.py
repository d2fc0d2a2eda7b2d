"""A write as lines of JSON, one for each row."""

from base64 import b64decode
from datetime import UTC, datetime
from typing import Any

from milvus_queue.core.ops import ITEMLESS_OPS, Op, Row, Write, is_erased
from milvus_queue.core.records import WriteRecord
from milvus_queue.milvus.raw_vectors import to_numbers

ITEM_NAMES = {Op.DELETE: "id", Op.FILTER_DELETE: "filter"}  # for any other op, "row"


def with_numbers(write: Write) -> list[Any]:
    """The write's items, with each vector as plain numbers."""

    def plain(row: Row) -> Row:
        raw = [name for name in write.vectors if type(row.get(name)) is bytes]
        return row | {name: to_numbers(write.vectors[name], row[name]) for name in raw}

    return write.items if write.op in ITEM_NAMES else [*map(plain, write.items)]


def time_text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def lines_of(record: WriteRecord, write: Write) -> list[dict[str, Any]]:
    op = write.op
    shared = {
        "seq": record.seq,
        "time": time_text(record.time),
        "collection": record.head.lane,
        "op": op.word,
    }
    options = {
        "partition": write.partition or None,
        "namespace": write.namespace,
        "field_ops": write.field_ops,
    }
    shared |= {name: value for name, value in options.items() if value is not None}
    if op in ITEMLESS_OPS:
        return [shared]
    if op in ITEM_NAMES:
        return [shared | {ITEM_NAMES[op]: item} for item in write.items]
    return [shared | _row_part(row) for row in with_numbers(write)]


def _row_part(row: Row) -> dict[str, Any]:
    if is_erased(row):
        return {"row": {name: key for name, key in row.items() if name}, "erased": True}
    return {"row": row} | _mark_bytes(row)


def _mark_bytes(row: Row) -> dict[str, list[list[str]]]:
    """Name what JSON will spell in base64: vectors whose element type the record does not give.

    Those are the ones inside structs, and any that were taken with no schema to check them by.
    """
    paths = []
    for name, value in row.items():
        if type(value) is bytes:
            paths.append([name])
        elif type(value) is list and value and type(value[0]) is dict:
            members = (item for struct in value if type(struct) is dict for item in struct.items())
            paths += [[name, raw] for raw in sorted({k for k, v in members if type(v) is bytes})]
    return {"base64": paths} if paths else {}


def restore_bytes(row: Row, paths: list[list[str]]) -> None:
    """Undo `_mark_bytes`. Raises LookupError, TypeError or ValueError if the paths do not fit."""
    for *outer, name in paths:
        for holder in row[outer[0]] if outer else [row]:
            if type(holder[name]) is str:
                holder[name] = b64decode(holder[name], validate=True)
