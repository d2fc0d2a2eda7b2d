"""A caller's rows as msgpack. NumPy and SciPy are recognised by shape, and never imported."""

import struct
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import check_row_count
from milvus_queue.core.packer import packer

_UNPACKABLE = (TypeError, ValueError, OverflowError)


def plain(value: Any) -> Any:
    """For what msgpack does not know."""
    if hasattr(value, "tocoo"):
        matrix = value.tocoo()
        if len(matrix.shape) == 1 or matrix.shape[0] == 1:
            return dict(zip(matrix.col.tolist(), matrix.data.tolist(), strict=True))
    elif hasattr(value, "tolist"):
        return value.tolist()
    elif isinstance(value, datetime):
        return value.isoformat()
    elif isinstance(value, Mapping):
        return dict(value)
    elif isinstance(value, int):
        raise TypeError("an integer must fit in 64 bits")
    raise TypeError(f"Milvus has no type for a {type(value).__name__}")


pack = packer(plain)


def as_list(data: Any) -> list[Any]:
    """One row or id, or many."""
    if type(data) is list:
        return data
    if isinstance(data, Mapping | str | bytes) or not getattr(
        data, "ndim", hasattr(data, "__iter__")
    ):
        return [data]
    return list(data)


def pack_items(items: list[Any], float_vectors: Sequence[str] = ()) -> bytes:
    check_row_count(len(items))
    for name in float_vectors:
        items = [
            {**row, name: _float32(row[name])} if isinstance(row, dict) and name in row else row
            for row in items
        ]
    try:
        return pack(items)
    except _UNPACKABLE as error:
        raise _culprit(items) or InvalidWrite.at(str(error)) from None


def _float32(vector: Any) -> Any:
    """Raw bytes if it is a vector. Anything else is left for the daemon to name."""
    if type(vector) is list or type(vector) is tuple:
        try:
            return struct.pack(f"<{len(vector)}f", *vector)
        except (struct.error, OverflowError):
            return vector
    try:
        if vector.ndim == 1 and vector.dtype.kind == "f":
            return vector.astype("<f4", order="C", copy=False).tobytes()
    except AttributeError:
        pass
    return vector


def _culprit(items: list[Any]) -> InvalidWrite | None:
    for row, item in enumerate(items):
        for name, value in item.items() if isinstance(item, Mapping) else [(None, item)]:
            try:
                pack({name: value})
            except _UNPACKABLE as error:
                return InvalidWrite.at(str(error), row, name and str(name))
    return None
