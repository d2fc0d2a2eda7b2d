"""A write's record, decoded; and as lines of JSON, one for each row."""

from datetime import UTC, datetime
from typing import Any

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import Op, Row, Write
from milvus_queue.milvus.raw_vectors import to_numbers
from roll_journal import Record

ITEM_NAMES = {Op.DELETE: "id", Op.FILTER_DELETE: "filter"}  # for any other op, "row"


def decode(record: Record) -> Write:
    if record.body is None:
        raise InvalidWrite.at("its payload is damaged on disk: it fails its checksum")
    try:
        return Write.unpack(record.body)
    except (ValueError, TypeError) as error:
        raise InvalidWrite.at(f"its payload cannot be decoded: {error}") from None


def with_numbers(write: Write) -> list[Any]:
    """The write's items, with each vector as plain numbers."""

    def plain(row: Row) -> Row:
        raw = [name for name in write.vectors if type(row.get(name)) is bytes]
        return row | {name: to_numbers(write.vectors[name], row[name]) for name in raw}

    return write.items if write.op in ITEM_NAMES else [*map(plain, write.items)]


def lines_of(record: Record, write: Write) -> list[dict[str, Any]]:
    op = Op(write.op)
    shared = {
        "seq": record.seq,
        "time": datetime.fromtimestamp(record.time, UTC).isoformat(timespec="milliseconds"),
        "collection": record.head[1],
        "op": op.word,
    }
    options = {
        "partition": write.partition or None,
        "namespace": write.namespace,
        "field_ops": write.field_ops,
    }
    shared |= {name: value for name, value in options.items() if value is not None}
    return [shared | {ITEM_NAMES.get(op, "row"): item} for item in with_numbers(write)]
