"""A caller's objects as plain values, by the rules that `MilvusClient` has for each type of field.

NumPy, pandas and SciPy are recognised by what their objects can do, and are never imported.
"""

import json
import operator
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from milvus_queue.core import kinds

_PLAIN_DTYPES = "biufUO"  # not times, whose `tolist` gives a bare count of nanoseconds
_AS_THEY_ARE = (str, bytes, bytearray, type(None))
_ELEMENTS = {kinds.DENSE: kinds.FLOAT, kinds.BINARY: kinds.INTEGER, kinds.UNKNOWN: kinds.UNKNOWN}


def plain(value: Any) -> Any:
    """For an object that msgpack does not know, if it means the same in every field."""
    if type(value).__module__ == "numpy" and value.dtype.kind in _PLAIN_DTYPES:
        return (value.astype(float) if value.dtype.char == "g" else value).tolist()  # long double
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, int):
        raise TypeError("an integer must fit in 64 bits")
    raise TypeError(f"cannot hold a {type(value).__name__}; convert it to the field's type")


def converted(value: Any, kind: kinds.Kind) -> Any:
    """The value for a field of this kind. One that does not fit is left as it is."""
    if isinstance(value, _AS_THEY_ARE) or _is_numpy_time(value):
        return value
    if isinstance(value, Mapping):
        if isinstance(kind, dict):
            return {k: converted(v, kind.get(k, kinds.PLAIN)) for k, v in value.items()}
    elif hasattr(value, "tocoo"):
        return _sparse(value) if kind in (kinds.SPARSE, kinds.UNKNOWN) else value
    elif isinstance(value, Iterable) and getattr(value, "ndim", None) != 0:
        if element := _element_of(kind):
            return [converted(item, element) for item in value]
    elif isinstance(value, datetime):
        return value.isoformat() if kind in (kinds.TIME, kinds.UNKNOWN) else value
    elif kind == kinds.FLOAT and hasattr(value, "__float__"):
        return float(value)
    elif kind == kinds.INTEGER and hasattr(value, "__index__") and type(value) is not bool:
        return operator.index(value)
    return _json_text(value) if kind == kinds.JSON else value


def _is_numpy_time(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M")


def _element_of(kind: kinds.Kind) -> kinds.Kind | None:
    if isinstance(kind, str):
        return _ELEMENTS.get(kind)
    return kind[0] if isinstance(kind, list) else None


def _sparse(matrix: Any) -> dict[int, float]:
    if len(matrix.shape) > 1 and matrix.shape[0] != 1:
        raise ValueError(f"must be one row of a sparse matrix, not {matrix.shape[0]}")
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    return dict(zip(entries.col.tolist(), entries.data.tolist(), strict=True))


def _json_text(value: Any) -> Any:
    """Text can carry an integer of any size, which msgpack cannot."""
    try:
        return json.dumps(
            value, default=plain, allow_nan=False, separators=(",", ":"), ensure_ascii=False
        )
    except (TypeError, ValueError):
        return value
