"""From a write's record to the write."""

import msgspec

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import ITEMLESS_OPS, Write, expand_floats
from milvus_queue.core.records import WriteRecord

_unpack = msgspec.msgpack.Decoder(Write, ext_hook=expand_floats).decode


def decode(record: WriteRecord) -> Write:
    """Raises `InvalidWrite` if the record's body is damaged."""
    if record.body is None:
        raise InvalidWrite.at("its payload is damaged on disk: it fails its checksum")
    return unpack(record.body)


def unpack(body: bytes) -> Write:
    try:
        write = _unpack(body)
    except (ValueError, RecursionError) as error:
        raise InvalidWrite.at(f"its payload cannot be decoded: {error}") from None
    if bool(write.items) == (write.op in ITEMLESS_OPS):
        raise InvalidWrite.at("its payload cannot be decoded: its items do not fit its op")
    return write


def weight(body: bytes | None) -> int:
    """About how many bytes a record with this body takes in memory."""
    return 500 + len(body or b"")
