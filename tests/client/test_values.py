"""The client takes the values that `MilvusClient` takes, and stores the same thing."""

import array
import enum
import uuid
from collections import OrderedDict, deque
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pymilvus import CollectionSchema, DataType, FieldSchema
from scipy import sparse

from milvus_queue import InvalidRequest, InvalidWrite
from tests.support.samples import memory, numbered, numbered_schema


class Colour(enum.IntEnum):
    RED = 1


FOUR = [1.0, 2.0, 0.5, 4.0]
NUMBERS = [
    *(7, -1.5, True, 1 << 63, 1 << 70, float("nan"), float("inf"), Colour.RED, 1j),
    *(Decimal("0.1"), Decimal(3), Fraction(1, 4)),
    *(np.int8(3), np.uint64(5), np.float16(0.5), np.float32(0.1), np.float64(2), np.bool_(True)),
    *(np.longdouble(0.25), np.array(3), np.array(2.5)),
]
TIMES = [
    *(datetime(2027, 1, 1), date(2027, 1, 1), pd.Timestamp("2027-01-01"), pd.NaT),
    *(np.datetime64("2027-01-01"), np.datetime64("2027-01-01T00:00:00.000000001")),
    np.array(["2027-01-01T00:00:00.000000001"] * 4, "datetime64[ns]"),
]
TEXTS = ["tea", "7", '{"a": 1}', np.str_("tea"), uuid.UUID(int=1), Path("tea"), None, pd.NA]
SEQUENCES = [
    *(FOUR, tuple(FOUR), [1, 2, 3, 4], {1, 2, 3, 4}, frozenset({1}), range(4), deque(FOUR), []),
    *([Decimal(n) for n in FOUR], [np.float32(n) for n in FOUR], [1.0, None, 2.0, 3.0]),
    *(array.array("f", FOUR), array.array("q", [1, 2, 3, 4]), ["a", "b"], {"a"}),
    *(np.array(FOUR), np.array(FOUR, np.float32), np.array([1, 2, 3, 4]), np.array(["a", "b"])),
    *(pd.Series(FOUR), pd.Series([1, 2, 3, 4], [4, 3, 2, 1]), pd.Index(FOUR), pd.array(FOUR)),
    *(pd.Series(["a", "b"]), np.array(FOUR, np.float16), np.array(FOUR, np.float16).tobytes()),
]
MAPPINGS = [
    *({1: 0.5, 9: 2.0}, {"1": "0.5"}, {np.int32(3): np.float32(0.5)}, [(1, 0.5)], OrderedDict(a=1)),
    *({"a": float("nan")}, {"a": {1: 2}}, {"a": (1, np.int64(2))}, {"a": np.array([[1.5], [2]])}),
    *({"a": Decimal(1)}, {"a": {1}}, {"a": datetime(2027, 1, 1)}, {"a": np.datetime64(1, "ns")}),
    *({"a": pd.Series([1])}, {"a": b"x"}),
    *(sparse.csr_matrix([[0, 1.5, 0, 2]]), sparse.csr_array([[0, 1.5]]), sparse.csr_matrix((2, 2))),
]
VALUES = [*NUMBERS, *TIMES, *TEXTS, *SEQUENCES, *MAPPINGS]


def array_of(element, **options):
    return {"dtype": DataType.ARRAY, "element_type": element, "max_capacity": 8, **options}


FIELDS = {
    "int64": {"dtype": DataType.INT64},
    "float": {"dtype": DataType.FLOAT},
    "double": {"dtype": DataType.DOUBLE},
    "bool": {"dtype": DataType.BOOL},
    "varchar": {"dtype": DataType.VARCHAR, "max_length": 64},
    "json": {"dtype": DataType.JSON},
    "dynamic": None,
    "integers": array_of(DataType.INT64),
    "doubles": array_of(DataType.DOUBLE),
    "strings": array_of(DataType.VARCHAR, max_length=8),
    "dense": {"dtype": DataType.FLOAT_VECTOR, "dim": 4},
    "half": {"dtype": DataType.FLOAT16_VECTOR, "dim": 4},
    "binary": {"dtype": DataType.BINARY_VECTOR, "dim": 32},
    "sparse": {"dtype": DataType.SPARSE_FLOAT_VECTOR},
}


def pymilvus_garbles(field, value):
    """It stores a time as a bare count, a dict as its keys, and 7 as true. The client refuses."""
    is_time = getattr(getattr(value, "dtype", None), "kind", "") == "M"
    is_array = field in ("integers", "doubles", "strings")
    too_wide = field == "dynamic" and isinstance(value, int)  # over 64 bits
    not_a_truth = field == "bool" and isinstance(value, int | np.integer)
    return is_time or (is_array and isinstance(value, dict)) or too_wide or not_a_truth


def is_a_harmless_extra(field, value):
    """NumPy's integers and 0-d arrays as numbers, and any sequence of numbers as a vector."""
    if field in ("dense", "half", "binary"):
        return any(value is sequence for sequence in SEQUENCES)
    if field == "sparse":
        return isinstance(value, bytes)  # pairs of index and weight, as Milvus keeps them
    if field == "dynamic":
        return isinstance(value, dict) and set(map(type, value)) == {np.int32}
    return isinstance(value, np.ndarray) and not value.ndim


def stored_by(write, server, name, errors):
    """Write each value. Returns a function that gives those that Milvus then holds, by place."""
    for key, value in enumerate(VALUES):
        try:
            write(name, {"id": key, "vector": FOUR, "value": value})
        except errors:
            continue
    return lambda: {row["id"]: repr(row.get("value")) for row in server.rows(name)}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("field", FIELDS)
def test_each_value_is_stored_as_pymilvus_stores_it_or_refused_as_there(server, queue, name, field):
    fields = [
        FieldSchema("id", DataType.INT64, is_primary=True),
        FieldSchema("vector", DataType.FLOAT_VECTOR, dim=4),
        *([FieldSchema("value", **FIELDS[field])] if FIELDS[field] else []),
    ]
    schema = CollectionSchema(fields, enable_dynamic_field=field == "dynamic")
    ours = stored_by(queue.upsert, server, server.create(name, schema), InvalidWrite)
    theirs = stored_by(server.admin.upsert, server, server.create(f"{name}_2", schema), Exception)
    queue.flush()
    ours, theirs = ours(), theirs()

    assert len(theirs) > 1
    differing = [
        f"{value!r}: {ours.get(key)}, not {theirs.get(key)}"
        for key, value in enumerate(VALUES)
        if ours.get(key) != theirs.get(key)
        and not (key not in ours and pymilvus_garbles(field, value))
        and not (key not in theirs and is_a_harmless_extra(field, value))
    ]
    assert not differing, "\n".join(differing)


@pytest.mark.parametrize("value", [*TIMES, Decimal(1), {1}, 1 << 70], ids=repr)
def test_an_id_or_a_filter_parameter_is_never_changed_in_silence(server, queue, name, value):
    queue.upsert(server.create(name, numbered_schema()), numbered(1))
    with pytest.raises(InvalidWrite):
        queue.delete(name, ids=[value])
    with pytest.raises(InvalidWrite):
        queue.delete(name, filter="id != {x}", filter_params={"x": value})
    with pytest.raises(InvalidRequest):
        queue.get(name, [value])
    with pytest.raises(InvalidRequest):
        queue.query(name, "id != {x}", filter_params={"x": value})
    assert len(queue.get(name, pd.Series([1]))) == 1


def test_a_refusal_names_the_row_and_the_field(server, queue, name):
    with pytest.raises(InvalidWrite, match="Decimal") as caught:
        queue.upsert(server.create(name), [memory("a"), memory("b", text=Decimal(1))])
    assert (caught.value.row, caught.value.field) == (1, "text")


def test_a_search_takes_a_series_as_its_vector(server, queue, name):
    queue.upsert(server.create(name), memory("a", vector=pd.Series(FOUR)))
    assert [hit["id"] for hit in queue.search(name, [pd.Series(FOUR)])[0]] == ["a"]
