"""A bad write is refused at once, by row, field and rule, and nothing of it is recorded."""

import math
from functools import reduce

import numpy as np
import pytest

from milvus_queue import InvalidWrite, QueueFull
from tests.support.samples import (
    bm25_schema,
    every_type,
    every_type_schema,
    memory,
    numbered,
    numbered_schema,
)

MISSING = object()

BAD_VALUES = [
    ("id", MISSING, "missing"),
    ("id", None, "null"),
    ("id", "7", "must be an integer"),
    ("id", True, "must be an integer"),
    ("id", 1 << 63, "must be from"),
    ("id", 1 << 70, "64 bits"),
    ("flag", 2, "true or false"),
    ("int8", 128, "-128 to 127"),
    ("int16", -32_769, "must be from"),
    ("int32", 1.0, "must be an integer"),
    ("float32", 1e39, "finite"),
    ("float64", math.nan, "NaN"),
    ("text", "é" * 9, "18 bytes"),
    ("text", b"raw", "must be a string"),
    ("text", "\ud800", "surrogate"),
    ("text", MISSING, "missing"),
    ("doc", {"n": {1: "a", "1": "b"}}, "two keys"),
    ("doc", {1: "a"}, "strings as keys"),
    ("doc", {"raw": b"x"}, "bytes"),
    ("doc", "{broken", "valid JSON"),
    ("doc", {"long": "x" * 65_536}, "over the limit"),
    ("doc", reduce(lambda inner, _: {"a": inner}, range(201), 0), "nested"),
    ("doc", {"set": {1}}, "cannot hold a set"),
    ("numbers", [1, 2, 3, 4, 5], "max_capacity"),
    ("numbers", [1, None], "must be an integer"),
    ("tags", ["123456789"], "max_length"),
    ("tags", "ab", "must be a list"),
    ("vector", [1.0, 2.0], "dimension 4, not 2"),
    ("vector", np.ones(5), "dimension 4, not 5"),
    ("vector", np.ones((4, 2)), "only numbers"),
    ("vector", [1, 2, 3, math.nan], "NaN"),
    ("vector", [1, 2, 3, 1e39], "finite"),
    ("vector", [1, 2, 3, "4"], "only numbers"),
    ("vector", [1, 2, 3, None], "only numbers"),
    ("vector", "abcd", "must be a vector"),
    ("float16", [1, 2, 3, 1e5], "finite"),
    ("bfloat16", [1, 2, 3, math.nan], "NaN"),
    ("bytes8", [1, 2, 3, 200], "-128 to 127"),
    ("binary", b"abc", "dimension 16, not 24"),
    ("sparse", {-1: 1.0}, "indexes from 0"),
    ("sparse", {2**32 - 1: 1.0}, "indexes from 0"),
    ("sparse", {1: math.nan}, "NaN"),
    ("sparse", {1: -1.0}, "not negative"),
    ("sparse", [[1, 1.0], [1, 2.0]], "twice"),
    ("chunks", [{"label": "a"}], "label, embedding"),
    ("chunks", [{"label": "a", "embedding": [1.0]}], "dimension 4, not 1"),
    ("extra", b"raw", "bytes"),
    ("$meta", {}, "leave it out"),
]


@pytest.fixture(scope="module")
def typed(server):
    return server.create("typed", every_type_schema())


@pytest.mark.parametrize(("field", "value", "rule"), BAD_VALUES, ids=lambda v: f"{v!r:.20}")
def test_a_bad_value_is_named_and_its_whole_call_refused(queue, typed, field, value, rule):
    bad = {k: v for k, v in every_type(2, **{field: value}).items() if v is not MISSING}
    accepted = queue.status()["counters"]["accepted"]

    with pytest.raises(InvalidWrite, match=rule) as refusal:
        queue.upsert(typed, [every_type(1), bad, every_type(3)])

    assert (refusal.value.row, refusal.value.field) == (1, field)
    assert str(refusal.value) == f"row 1, field {field!r}: {refusal.value.rule}"
    assert queue.status()["counters"]["accepted"] == accepted


@pytest.mark.parametrize(
    ("write", "rule"),
    [
        (lambda q, c: q.upsert("nowhere", numbered(1)), "collection not found"),
        (lambda q, c: q.upsert("../etc", numbered(1)), "not a collection name"),
        (lambda q, c: q.upsert(c, [numbered(1), 5]), "row 1: must be a dict"),
        (lambda q, c: q.upsert(c, numbered(1, y=1)), "'y': is not in the schema"),
        (lambda q, c: q.upsert(c, numbered(1), partition_name="p"), "partition not found"),
        (lambda q, c: q.upsert(c, numbered(1), namespace="n"), "no namespaces"),
        (lambda q, c: q.update(c, {"x": 1}), "'id': is missing"),
        (lambda q, c: q.update(c, {"id": 1, "x": None}), "'x': is null"),
        (lambda q, c: q.update(c, {"id": 1, "x": 1}, field_ops={"x": "array_append"}), "array"),
        (lambda q, c: q.upsert(c, [numbered(1)] * 2, partial_update=True), "repeats"),
        (lambda q, c: q.delete(c, ids=[1, "2"]), "row 1, field 'id'"),
        (lambda q, c: q.delete(c), "not empty"),
        (lambda q, c: q.delete(c, filter="  "), "not empty"),
        (lambda q, c: q.delete(c, filter="x >"), "filter"),
        (lambda q, c: q.delete(c, ids=[1], filter="x > 0"), "not both"),
        (lambda q, c: q.delete(c, ids=range(100_001)), "at most 100,000 rows"),
    ],
)
def test_a_bad_call_is_refused_and_the_next_is_served(server, queue, name, write, rule):
    server.create(name, numbered_schema())

    with pytest.raises(InvalidWrite, match=rule):
        write(queue, name)

    queue.wait(queue.upsert(name, numbered(9)))
    assert server.rows(name) == [numbered(9)]


def test_fields_that_milvus_fills_in_are_refused(server, queue, name):
    server.create(name, bm25_schema())
    server.create(f"{name}_auto", numbered_schema(auto_id=True))

    with pytest.raises(InvalidWrite, match="'terms': is computed by Milvus"):
        queue.upsert(name, {"id": 1, "text": "tea", "terms": {1: 1.0}})
    with pytest.raises(InvalidWrite, match="'id': is set by Milvus"):
        queue.insert(f"{name}_auto", numbered(1))


def test_the_schema_is_fetched_again_before_a_refusal(server, queue, name):
    server.create(name)
    queue.wait(queue.upsert(name, memory("a")))
    server.admin.create_partition(name, "new")

    assert queue.wait(queue.upsert(name, memory("b"), partition_name="new")).state == "delivered"


def test_checks_and_the_cap_hold_in_an_outage_and_after_a_restart(standin, daemons, name):
    standin.create(name)
    daemon = daemons(standin, {"queue": {"max_pending": 3}})
    queue = daemon.client()
    queue.wait(queue.upsert(name, memory("first")))
    standin.stop()
    daemon.kill()
    daemon.start()

    with pytest.raises(InvalidWrite, match="dimension"):
        queue.upsert(name, memory("a", vector=[1.0]))
    with pytest.raises(InvalidWrite, match="cannot parse"):
        queue.delete(name, filter="rank >")
    queue.upsert(name, [memory("a"), memory("b")])
    with pytest.raises(QueueFull, match="max_pending") as full:
        queue.upsert(name, [memory("c"), memory("d")])
    assert (full.value.depth, bool(full.value.tips)) == (2, True)
    with pytest.raises(TimeoutError, match="still pending"):
        queue.flush(timeout=0.05)

    standin.start()
    queue.flush()
    assert [row["id"] for row in standin.rows(name)] == ["a", "b", "first"]
    assert daemon.stop() == 0
    assert daemon.start().status()["counters"]["rejected"] == 3
