"""A write: as a caller asks for it, and as the journal keeps it."""

import re
import struct
from array import array
from collections.abc import Sized
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import msgpack

from milvus_queue.core import limits
from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.packer import pack, pack_in_pieces

Row: TypeAlias = dict[str, Any]
Key: TypeAlias = int | str

DEFAULT_DATABASE = "default"
DEFAULT_PARTITION = "_default"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_$-]{0,254}")


class Op(IntEnum):
    UPSERT = 0
    INSERT = 1
    UPDATE = 2  # does nothing on an unknown key
    PARTIAL_UPSERT = 3  # inserts on an unknown key, if the row is complete
    DELETE = 4
    FILTER_DELETE = 5
    # These are only ever written through, and have no items.
    TRUNCATE = 6  # of the collection or, if the write names one, of a partition or a namespace
    DROP = 7
    UNKNOWN = 8  # a write that the daemon cannot read, so any row may have changed

    @property
    def word(self) -> str:
        return self.name.lower().replace("_", "-")


WHOLE_ROW_OPS = frozenset({Op.UPSERT, Op.INSERT})
PARTIAL_ROW_OPS = frozenset({Op.UPDATE, Op.PARTIAL_UPSERT})
ROW_OPS = WHOLE_ROW_OPS | PARTIAL_ROW_OPS
DELETE_OPS = frozenset({Op.DELETE, Op.FILTER_DELETE})
ITEMLESS_OPS = frozenset({Op.TRUNCATE, Op.DROP, Op.UNKNOWN})


@lru_cache(4096)  # every write asks
def lane_of(database: str, collection: str) -> str:
    """A collection's lane is its name, behind its database's unless that is the default."""
    for what, name in (("database", database or DEFAULT_DATABASE), ("collection", collection)):
        if not _NAME.fullmatch(name):
            raise InvalidWrite.at(
                f"{name!r:.80} is not a {what} name; use up to 255 letters, digits and "
                "underscores, and no digit first"
            )
    return collection if database in ("", DEFAULT_DATABASE) else f"{database}/{collection}"


def split_lane(lane: str) -> tuple[str, str]:
    database, _, collection = lane.rpartition("/")
    return database or DEFAULT_DATABASE, collection


class Request(NamedTuple):
    """A write as its caller asks for it, less its items: rows, keys, or one filter."""

    database: str
    collection: str
    op: Op
    partition: str = ""
    namespace: str | None = None
    field_ops: dict[str, str] | None = None
    filter_params: dict[str, Any] | None = None
    # The fields that the caller packed as float32, which loses nothing only for float vectors.
    packed: tuple[str, ...] | None = None
    # A caller has one call open per session, so these two identify a resend.
    session: bytes | None = None
    call: int = 0


class Write(NamedTuple):
    """The body of a write's record."""

    op: Op
    partition: str
    namespace: str | None
    field_ops: dict[str, str] | None
    collection_id: int  # 0 when it is not known
    fingerprint: int  # of the schema that the items passed; 0 when they are unchecked
    vectors: dict[str, str]  # the element type of each field that is stored as raw bytes
    items: list[Any]

    @property
    def destination(self) -> tuple[Op, str, str | None]:
        """Writes can share a request to Milvus only if this is the same for them."""
        return self.op, self.partition, self.namespace

    def pack(self, packed_items: bytes | None = None) -> bytes:
        """Items that are already packed are appended as they are, in place of a one-byte nil."""
        items = (packed_items,) if packed_items else pack_in_pieces(self.items)
        return b"".join((pack((*self[:-1], None))[:-1], *items))  # `+` would stop other threads


def erased(row: Row, key_field: str) -> Row:
    """What the history keeps of an erased row. No caller can write a field that is named None."""
    kept: dict[Any, Any] = {key_field: row[key_field]} if key_field in row else {}
    kept[None] = None
    return kept


def is_erased(item: object) -> bool:
    return type(item) is dict and None in item


def check_row_count(rows: int) -> None:
    if rows > limits.CALL_ROWS:
        raise InvalidWrite.at(f"a call holds at most {limits.CALL_ROWS:,} rows; split it")


def unpack_items(payload: bytes, *, long_lists: bool = False) -> list[Any]:
    """Decode what a caller sent, within the limits on a call. `long_lists` is for a filter's."""
    values = 0

    def count(container: Sized) -> Sized:
        nonlocal values
        values += len(container) + 4
        if values > limits.CALL_VALUES:
            raise InvalidWrite.at(f"a call holds at most {limits.CALL_VALUES:,} values; split it")
        return container

    hook = count if len(payload) > 1 << 20 else None  # a small payload cannot reach the limit
    longest = min(limits.CALL_ROWS, len(payload))  # room for a list is made before it is filled
    try:
        if long_lists and len(payload) > longest:
            scanner = msgpack.Unpacker(max_buffer_size=len(payload))
            scanner.feed(payload)
            scanner.skip()  # shows, with no allocation, that each list is as long as it claims
            longest = limits.CALL_VALUES
        items = msgpack.unpackb(
            payload,
            strict_map_key=False,
            max_array_len=longest,
            max_map_len=limits.CALL_ROWS,
            max_ext_len=0,
            ext_hook=_no_extension,
            list_hook=hook,
            object_hook=hook,
        )
    except (ValueError, TypeError, msgpack.OutOfData) as error:
        raise InvalidWrite.at(
            f"the rows cannot be decoded ({str(error) or type(error).__name__}); a call is msgpack "
            f"and holds at most {limits.CALL_ROWS:,} rows, nested at most {limits.JSON_DEPTH} deep"
        ) from None
    if type(items) is not list:
        raise InvalidWrite.at("the rows must be a list")
    return items


def _no_extension(code: int, data: bytes) -> None:
    raise ValueError(f"extension type {code} is not a value")


def compact_floats(row: Row) -> Row:
    """Without a schema, any list of floats may be a vector: store it raw, and without loss."""
    return {name: _raw(value) for name, value in row.items()}


def _raw(value: Any) -> Any:
    if type(value) is not list or set(map(type, value)) != {float}:
        return value
    code = "f" if array("f", value).tolist() == value else "d"
    return msgpack.ExtType(ord(code), struct.pack(f"<{len(value)}{code}", *value))


def expand_floats(code: int, data: memoryview) -> list[float]:
    """Undo `compact_floats` for one value, given as a msgpack extension."""
    if code not in tuple(b"fd"):
        raise ValueError(f"unknown extension type {code}")
    return [*array(chr(code), bytes(data))]
