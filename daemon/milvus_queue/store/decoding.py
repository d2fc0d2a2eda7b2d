"""From a write's record to the write."""

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import Write
from roll_journal import Gap, Record


def decode(record: Record) -> Write:
    """Raises `InvalidWrite` if the record's body is damaged."""
    if record.body is None:
        raise InvalidWrite.at("its payload is damaged on disk: it fails its checksum")
    try:
        return Write.unpack(record.body)
    except (ValueError, TypeError) as error:
        raise InvalidWrite.at(f"its payload cannot be decoded: {error}") from None


def weight(record: Record | Gap) -> int:
    """About how many bytes the record takes in memory."""
    return 500 + (len(record.body or b"") if isinstance(record, Record) else 0)
