"""From a record's body to the write."""

import msgspec

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import ITEMLESS_OPS, Write, expand_floats

_ROW_OVERHEAD_BYTES = 500
_unpack = msgspec.msgpack.Decoder(Write, ext_hook=expand_floats).decode


def decode(body: bytes | None) -> Write:
    """Raises `InvalidWrite` if it is damaged. The journal gives None for a bad checksum."""
    if body is None:
        raise InvalidWrite.at("its payload is damaged on disk: it fails its checksum")
    try:
        write = _unpack(body)
    except (ValueError, RecursionError) as error:
        raise InvalidWrite.at(f"its payload cannot be decoded: {error}") from None
    if bool(write.items) == (write.op in ITEMLESS_OPS):
        raise InvalidWrite.at("its payload cannot be decoded: its items do not fit its op")
    return write


def weight(body: bytes | None, rows: int = 1) -> int:
    """About how many bytes a record with this body takes in memory, once it is decoded."""
    return len(body or b"") + _ROW_OVERHEAD_BYTES * rows
