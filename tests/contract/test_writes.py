"""What each kind of write does to the rows."""

import pytest
from pymilvus import FieldOp
from pymilvus.grpc_gen import schema_pb2 as types

from tests.support.model import Model
from tests.support.raw import insert_request, upsert_request
from tests.support.samples import (
    every_type,
    every_type_schema,
    memories_schema,
    memory,
    numbered,
    numbered_schema,
)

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


def keys(milvus, name):
    return [row["id"] for row in milvus.rows(name)]


def test_a_repeated_upsert_leaves_one_row(milvus, client, name):
    milvus.create(name)
    client.upsert(name, memory("a", text="old"))
    client.upsert(name, memory("a", rank=3, mood="calm"))
    assert milvus.rows(name) == [memory("a", rank=3, mood="calm")]
    assert milvus.count(name) == 1


def test_a_repeated_insert_duplicates_the_row(milvus, client, name, expect):
    milvus.create(name)
    client.insert(name, memory("a"))
    client.insert(name, memory("a"))
    assert milvus.count(name) == expect(full=2, lite=1)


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


def test_one_upsert_may_not_repeat_a_key(milvus, raw, name, expect, memories):
    milvus.create(name)
    request = upsert_request(name, memories, [memory("a"), memory("a")])
    assert raw.code("Upsert", request) == expect(full=1100, lite=0, without_refuses_repeated_keys=0)
    assert milvus.count(name) == expect(full=0, lite=1, without_refuses_repeated_keys=2)


def test_an_auto_id_upsert_mints_a_new_key(milvus, client, name, expect):
    milvus.needs("auto_id_upsert")
    milvus.create(name, numbered_schema(auto_id=True))
    [key] = client.insert(name, {"vector": [1, 2, 3, 4], "x": 1})["ids"]
    client.upsert(name, numbered(key, x=2))
    [row] = milvus.rows(name)
    assert (row["x"], row["id"] == key) == (2, expect(full=False, lite=True))


def test_a_partial_update_merges_dynamic_keys_and_replaces_the_rest(milvus, client, name):
    milvus.needs("partial_update")
    milvus.create(name)
    client.upsert(name, memory("a", meta={"old": 1}, rank=1, mood="calm", place="home"))
    change = {"id": "a", "meta": {"new": 2}, "rank": None, "mood": "glad"}
    client.upsert(name, change, partial_update=True)
    assert milvus.rows(name) == [memory("a", meta={"new": 2}, mood="glad", place="home")]


def test_a_partial_update_inserts_a_missing_row_if_it_is_complete(milvus, client, name):
    milvus.create(name)
    client.upsert(name, memory("a"), partial_update=True)
    assert milvus.rows(name) == [memory("a")]


def test_an_incomplete_missing_row_fails_the_whole_partial_update(
    milvus, raw, name, expect, memories
):
    milvus.needs("partial_update")
    milvus.create(name)
    raw.call("Upsert", upsert_request(name, memories, [memory("a")]))
    changes = [{"id": "a", "text": "new"}, {"id": "missing", "text": "new"}]
    request = upsert_request(name, memories, changes, partial_update=True)
    assert raw.code("Upsert", request) == expect(full=1100, lite=6)
    assert milvus.rows(name) == [memory("a")]


def test_an_array_append_is_not_repeatable(milvus, raw, name, expect):
    milvus.needs("partial_update")
    schema = every_type_schema(lite=True)
    milvus.create(name, schema)
    raw.call("Insert", insert_request(name, schema, [every_type(1, lite=True)]))
    request = upsert_request(name, schema, [{"id": 1, "numbers": [3]}], partial_update=True)
    op = request.field_ops.add(field_name="numbers", op=types.FieldPartialUpdateOp.ARRAY_APPEND)
    raw.call("Upsert", request)
    raw.call("Upsert", request)
    assert milvus.rows(name)[0]["numbers"] == expect(
        full=[1, 2, 3, 3], lite=[3], without_field_ops=[3]
    )
    op.op = types.FieldPartialUpdateOp.ARRAY_REMOVE
    raw.call("Upsert", request)
    assert milvus.rows(name)[0]["numbers"] == expect(full=[1, 2], lite=[3], without_field_ops=[3])


def test_a_server_ignores_the_options_that_it_is_too_old_for(standins):
    def after(version, **options):
        standin, schema = standins(Model(version=version)), every_type_schema(lite=True)
        standin.admin.upsert(standin.create("typed", schema), every_type(2, lite=True))
        row = every_type(2, lite=True, numbers=[3])
        del row["maybe"]
        assert standin.raw().code("Upsert", upsert_request("typed", schema, [row], **options)) == 0
        [stored] = standin.rows("typed")
        return stored["numbers"], stored["maybe"]

    append = {"partial_update": True, "field_ops": {"numbers": FieldOp.array_append()}}
    assert after("2.6.17", **append) == ([1, 2, 3], "present")
    assert after("2.6.16", **append) == ([3], "present")
    assert after("pkg/v2.5.5", **append) == ([3], None)


def test_a_partial_update_that_inserts_needs_the_dynamic_column(standin):
    standin.admin.upsert(standin.create("memories"), memory("old"))
    for key, code in ("old", 0), ("new", 1100):
        request = upsert_request("memories", memories_schema(), [memory(key)], partial_update=True)
        assert request.fields_data.pop().is_dynamic
        assert standin.raw().code("Upsert", request) == code


def test_keys_are_not_unique_across_partitions(milvus, client, name, expect):
    milvus.create(name, partitions=["p"])
    client.upsert(name, memory("a"), partition_name="p")
    client.upsert(name, memory("a"))
    assert milvus.count(name) == expect(full=2, lite=1)
    client.delete(name, ids=["a"])
    assert milvus.count(name) == 0


def test_a_delete_keeps_to_the_partition_it_names(milvus, client, name, expect):
    milvus.create(name, partitions=["p"])
    client.upsert(name, memory("a"))
    client.delete(name, ids=["a"], partition_name="p")
    assert keys(milvus, name) == expect(full=["a"], lite=[])


def test_a_partition_key_moves_the_row(milvus, client, raw, name):
    milvus.needs("partition_key")
    schema = numbered_schema(partition_key_field="x")
    milvus.create(name, schema, num_partitions=4)
    for x in range(4):
        client.upsert(name, numbered(1, x=x))
    assert milvus.count(name) == 1
    assert raw.code("Upsert", upsert_request(name, schema, [numbered(1)], "_default_0")) == 65535


def test_a_filter_delete_removes_every_copy_of_the_keys_that_it_finds(milvus, client, name):
    milvus.needs("partition_key")
    milvus.create(name, numbered_schema(partition_key_field="x"), num_partitions=4)
    for x in range(4):
        client.insert(name, [numbered(1, x=x), numbered(10 + x, x=x)])
    assert milvus.count(name) == 8
    client.delete(name, filter="x == 1", consistency_level="Strong")
    assert keys(milvus, name) == [10, 12, 13]


def test_four_escapes_are_enough_to_name_any_key(milvus, client, name):
    milvus.create(name)
    client.upsert(name, [memory(key) for key in [*AWKWARD_KEYS, "a", "b"]])
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
    literals = ",".join(f'"{key.translate(escapes)}"' for key in AWKWARD_KEYS)
    client.delete(name, filter=f"id in [{literals}]")
    assert keys(milvus, name) == ["a", "b"]


def test_a_rare_han_character_is_safe_only_as_an_escape(milvus, client, raw, name, expect):
    rare, garbled = "\U00020bb7", "\u0bb7"
    client.upsert(milvus.create(name), [memory(rare), memory(garbled)])
    [row] = client.query(name, f'id == "{rare}"', consistency_level="Strong")
    assert row["id"] == expect(full=garbled, lite=rare, without_garbles_rare_han=rare)
    raw.call("Delete", collection_name=name, expr='id == "\\U00020bb7"')
    assert keys(milvus, name) == expect(full=[garbled], lite=[garbled, rare])


def test_a_delete_by_ids_counts_the_ids_sent(milvus, raw, name):
    milvus.create(name)
    assert raw.call("Delete", collection_name=name, expr='id in ["a","b"]').delete_cnt == 2


def test_an_empty_delete_filter_is_refused(milvus, client, raw, name, expect):
    milvus.create(name)
    client.upsert(name, memory("a"))
    assert raw.code("Delete", collection_name=name, expr="") == expect(full=1100, lite=0)
    assert keys(milvus, name) == expect(full=["a"], lite=[])


def test_a_delete_takes_templates_or_is_refused(milvus, client, raw, name):
    milvus.create(name)
    client.upsert(name, [memory("a"), memory("b")])
    values = {"ids": {"array_val": {"string_data": {"data": ["a"]}}}}
    code = raw.code("Delete", collection_name=name, expr="id in {ids}", expr_template_values=values)
    assert (code == 0) == milvus.has("templates")
    assert keys(milvus, name) == (["a", "b"] if code else ["b"])


def test_only_writes_that_read_need_a_loaded_collection(
    milvus, client, raw, name, expect, memories
):
    milvus.create(name)
    client.release_collection(name)
    assert raw.code("Upsert", upsert_request(name, memories, [memory("a"), memory("b")])) == 0
    assert raw.code("Delete", collection_name=name, expr='id in ["b"]') == 0
    update = upsert_request(name, memories, [{"id": "a", "text": "new"}], partial_update=True)
    assert raw.code("Upsert", update) == expect(full=101, lite=0, without_partial_update=1100)
    assert raw.code("Delete", collection_name=name, expr="rank > 1") == expect(full=101, lite=0)


@pytest.mark.parametrize("method", ["Insert", "Upsert"])
def test_writes_carry_rising_timestamps(milvus, raw, name, method, expect, memories):
    milvus.create(name)
    request = {"Insert": insert_request, "Upsert": upsert_request}[method]
    first, second = (raw.call(method, request(name, memories, [memory(k)])) for k in "ab")
    assert list(second.IDs.str_id.data) == ["b"]
    assert (0 < first.timestamp < second.timestamp) == expect(full=True, lite=False)
