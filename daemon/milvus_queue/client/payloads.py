"""A caller's rows as msgpack."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from milvus_queue.client.conversions import converted, plain
from milvus_queue.core import kinds
from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import check_row_count
from milvus_queue.core.packer import packer

UNPACKABLE = (TypeError, ValueError, OverflowError)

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
    """Raises one of `UNPACKABLE` for a value whose meaning depends on its field's type."""
    check_row_count(len(items))
    rows = []
    for row in items if float_vectors else ():
        if isinstance(row, dict):
            row = {**row}
            for name in float_vectors:
                if name in row:
                    row[name] = _float32(row[name])
        rows.append(row)
    return pack(rows or items)


def for_their_fields(items: list[Any], fields: Mapping[str, kinds.Kind] | None) -> list[Any]:
    """The items, with values that `pack_items` takes. `fields` is None if no schema is known."""
    other = kinds.UNKNOWN if fields is None else kinds.PLAIN

    def value_of(value: Any, row: int, name: Any = None) -> Any:
        try:
            pack({name: (value := converted(value, (fields or {}).get(name, other)))})
        except (*UNPACKABLE, RecursionError) as error:
            raise InvalidWrite.at(str(error), row, name and str(name)) from None
        return value

    return [
        {name: value_of(value, row, name) for name, value in item.items()}
        if isinstance(item, Mapping)
        else value_of(item, row)
        for row, item in enumerate(items)
    ]


def _float32(vector: Any) -> Any:
    """Raw bytes if it is a vector. Anything else is left for the daemon to name."""
    if type(vector) in (list, tuple, memoryview):
        with suppress(struct.error, OverflowError, TypeError):
            return struct.pack(f"<{len(vector)}f", *vector)
    elif type(vector).__module__ == "numpy" and vector.ndim == 1 and vector.dtype.kind == "f":
        return vector.astype("<f4", "C", copy=False).data  # a view, since packing makes the copy
    return vector
