"""What each kind of write does to the rows."""

import pytest
from pymilvus.grpc_gen import schema_pb2 as types

from tests.support.raw import insert_request, upsert_request
from tests.support.samples import (
    every_type,
    every_type_schema,
    memories_schema,
    memory,
    numbered,
    numbered_schema,
)

MEMORIES = memories_schema()
AWKWARD_KEYS = [
    "it's",
    'q"r',
    "back\\slash",
    "line\nfeed",
    "cr\r",
    "tab\t",
    "a','b",
    "茶",
    "%",
    " ",
]


def count(client, name):
    return client.query(name, output_fields=["count(*)"], consistency_level="Strong")[0]["count(*)"]


def keys(milvus, name):
    return [row["id"] for row in milvus.rows(name)]


def test_a_repeated_upsert_leaves_one_row(milvus, client, name):
    milvus.create(name)
    client.upsert(name, memory("a", text="old"))
    client.upsert(name, memory("a", rank=3, mood="calm"))
    assert milvus.rows(name) == [memory("a", rank=3, mood="calm")]
    assert count(client, name) == 1


def test_a_repeated_insert_duplicates_the_row(milvus, client, name, expect):
    milvus.create(name)
    client.insert(name, memory("a"))
    client.insert(name, memory("a"))
    assert count(client, name) == expect(full=2, lite=1)


def test_an_upsert_drops_old_dynamic_keys(milvus, client, name, expect):
    milvus.create(name)
    client.upsert(name, memory("a", mood="calm"))
    client.upsert(name, memory("a"))
    assert milvus.rows(name) == [expect(full=memory("a"), lite=memory("a", mood="calm"))]


def test_on_lite_an_insert_replaces_the_row_whole(lite, name):
    lite.create(name)
    lite.admin.insert(name, memory("a", rank=1, mood="calm"))
    lite.admin.insert(name, memory("a"))
    assert lite.rows(name) == [memory("a")]


def test_one_upsert_may_not_repeat_a_key(milvus, raw, name, expect):
    milvus.create(name)
    request = upsert_request(name, MEMORIES, [memory("a"), memory("a")])
    assert raw.code("Upsert", request) == expect(full=1100, lite=0)


def test_an_auto_id_upsert_mints_a_new_key(milvus, client, name, expect):
    milvus.create(name, numbered_schema(auto_id=True))
    [key] = client.insert(name, {"vector": [1, 2, 3, 4], "x": 1})["ids"]
    client.upsert(name, numbered(key, x=2))
    [row] = milvus.rows(name)
    assert (row["x"], row["id"] == key) == (2, expect(full=False, lite=True))


def test_a_partial_update_merges_dynamic_keys_and_replaces_the_rest(milvus, client, name):
    milvus.create(name)
    client.upsert(name, memory("a", meta={"old": 1}, rank=1, mood="calm", place="home"))
    change = {"id": "a", "meta": {"new": 2}, "rank": None, "mood": "glad"}
    client.upsert(name, change, partial_update=True)
    assert milvus.rows(name) == [memory("a", meta={"new": 2}, mood="glad", place="home")]


def test_a_partial_update_inserts_a_missing_row_if_it_is_complete(milvus, client, name):
    milvus.create(name)
    client.upsert(name, memory("a"), partial_update=True)
    assert milvus.rows(name) == [memory("a")]


def test_an_incomplete_missing_row_fails_the_whole_partial_update(milvus, raw, name, expect):
    milvus.create(name)
    raw.call("Upsert", upsert_request(name, MEMORIES, [memory("a")]))
    changes = [{"id": "a", "text": "new"}, {"id": "missing", "text": "new"}]
    request = upsert_request(name, MEMORIES, changes, partial_update=True)
    assert raw.code("Upsert", request) == expect(full=1100, lite=6)
    assert milvus.rows(name) == [memory("a")]


def test_an_array_append_is_not_repeatable(milvus, raw, name, expect):
    schema = every_type_schema(lite=True)
    milvus.create(name, schema)
    raw.call("Insert", insert_request(name, schema, [every_type(1, lite=True)]))
    request = upsert_request(name, schema, [{"id": 1, "numbers": [3]}], partial_update=True)
    op = request.field_ops.add(field_name="numbers", op=types.FieldPartialUpdateOp.ARRAY_APPEND)
    raw.call("Upsert", request)
    raw.call("Upsert", request)
    assert milvus.rows(name)[0]["numbers"] == expect(full=[1, 2, 3, 3], lite=[3])
    op.op = types.FieldPartialUpdateOp.ARRAY_REMOVE
    raw.call("Upsert", request)
    assert milvus.rows(name)[0]["numbers"] == expect(full=[1, 2], lite=[3])


def test_keys_are_not_unique_across_partitions(milvus, client, name, expect):
    milvus.create(name, partitions=["p"])
    client.upsert(name, memory("a"), partition_name="p")
    client.upsert(name, memory("a"))
    assert count(client, name) == expect(full=2, lite=1)
    client.delete(name, ids=["a"])
    assert count(client, name) == 0


def test_a_delete_keeps_to_the_partition_it_names(milvus, client, name, expect):
    milvus.create(name, partitions=["p"])
    client.upsert(name, memory("a"))
    client.delete(name, ids=["a"], partition_name="p")
    assert keys(milvus, name) == expect(full=["a"], lite=[])


def test_a_partition_key_moves_the_row(milvus, client, raw, name, full_only):
    schema = numbered_schema(partition_key_field="x")
    milvus.create(name, schema)
    for x in range(4):
        client.upsert(name, numbered(1, x=x))
    assert count(client, name) == 1
    assert raw.code("Upsert", upsert_request(name, schema, [numbered(1)], "_default_0")) != 0


def test_four_escapes_are_enough_to_name_any_key(milvus, client, name):
    milvus.create(name)
    client.upsert(name, [memory(key) for key in [*AWKWARD_KEYS, "a", "b"]])
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
    literals = ",".join(f'"{key.translate(escapes)}"' for key in AWKWARD_KEYS)
    client.delete(name, filter=f"id in [{literals}]")
    assert keys(milvus, name) == ["a", "b"]


def test_a_delete_by_ids_counts_the_ids_sent(milvus, raw, name):
    milvus.create(name)
    assert raw.call("Delete", collection_name=name, expr='id in ["a","b"]').delete_cnt == 2


def test_an_empty_delete_filter_is_refused(milvus, client, raw, name, expect):
    milvus.create(name)
    client.upsert(name, memory("a"))
    assert raw.code("Delete", collection_name=name, expr="") == expect(full=1100, lite=0)
    assert keys(milvus, name) == expect(full=["a"], lite=[])


def test_a_delete_takes_templates(milvus, client, raw, name, expect):
    milvus.create(name)
    client.upsert(name, [memory("a"), memory("b")])
    values = {"ids": {"array_val": {"string_data": {"data": ["a"]}}}}
    code = raw.code("Delete", collection_name=name, expr="id in {ids}", expr_template_values=values)
    assert (code, keys(milvus, name)) == expect(full=(0, ["b"]), lite=(6, ["a", "b"]))


def test_only_writes_that_read_need_a_loaded_collection(milvus, client, raw, name, expect):
    milvus.create(name)
    client.release_collection(name)
    assert raw.code("Upsert", upsert_request(name, MEMORIES, [memory("a"), memory("b")])) == 0
    assert raw.code("Delete", collection_name=name, expr='id in ["b"]') == 0
    update = upsert_request(name, MEMORIES, [{"id": "a", "text": "new"}], partial_update=True)
    assert raw.code("Upsert", update) == expect(full=101, lite=0)
    assert raw.code("Delete", collection_name=name, expr="rank > 1") == expect(full=101, lite=0)


@pytest.mark.parametrize("method", ["Insert", "Upsert"])
def test_writes_carry_rising_timestamps(milvus, raw, name, method, expect):
    milvus.create(name)
    request = {"Insert": insert_request, "Upsert": upsert_request}[method]
    first, second = (raw.call(method, request(name, MEMORIES, [memory(k)])) for k in "ab")
    assert list(second.IDs.str_id.data) == ["b"]
    assert (0 < first.timestamp < second.timestamp) == expect(full=True, lite=False)
