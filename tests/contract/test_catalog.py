"""Names, identities and the errors for things that are not there."""

import asyncio

import grpc
import pytest
from pymilvus import AsyncMilvusClient, DataType

from tests.support.raw import upsert_request
from tests.support.samples import memories_schema, memory

MEMORIES = memories_schema()


def test_each_missing_thing_has_its_code(milvus, raw, name, expect):
    request = upsert_request(name, MEMORIES, [memory("a")], partition="absent")
    assert raw.code("Upsert", request) == 100
    assert raw.code("DescribeCollection", collection_name=name) == 100
    milvus.create(name)
    assert raw.code("Upsert", request) == 200
    assert milvus.raw(db="absent").code("Upsert", request) == expect(full=800, lite=6)


def test_the_request_names_the_database_before_the_header_does(milvus, name):
    milvus.create(name)
    request = upsert_request(name, MEMORIES, [memory("a")])
    request.db_name = "default"
    assert milvus.raw(db="absent").code("Upsert", request) == 0


def test_a_recreated_collection_has_a_new_id(milvus, client, raw, name, expect):
    ids = set()
    for _ in range(2):
        milvus.create(name)
        ids.add(raw.call("DescribeCollection", collection_name=name).collectionID)
        client.drop_collection(name)
    assert len(ids - {0}) == expect(full=2, lite=0)


def test_an_alias_stands_for_its_collection(milvus, client, raw, name, expect):
    alias = f"{name}_alias"
    client.create_alias(milvus.create(name), alias)
    client.upsert(alias, memory("a"))
    described = raw.call("DescribeCollection", collection_name=alias)
    assert described.schema.name == name
    assert described.aliases == expect(full=[alias], lite=[])
    assert client.list_aliases(name)["aliases"] == [alias]
    assert milvus.rows(name) == [memory("a")]


def test_rename_keeps_the_rows_and_truncate_does_not(milvus, client, raw, name, expect):
    client.upsert(milvus.create(name), memory("a"))
    client.rename_collection(name, f"{name}_new")
    assert not client.has_collection(name)
    code = raw.code("Query", collection_name=f"{name}_new", expr='id == "a"')
    assert code == expect(full=0, lite=101)
    client.load_collection(f"{name}_new")
    assert milvus.rows(f"{name}_new") == [memory("a")]
    client.truncate_collection(f"{name}_new")
    assert milvus.rows(f"{name}_new") == []


def test_a_write_against_an_old_schema_is_refused(milvus, client, raw, name, full_only):
    milvus.create(name)
    before = raw.call("DescribeCollection", collection_name=name).update_timestamp
    client.add_collection_field(name, "added", DataType.INT64, nullable=True)
    request = upsert_request(name, MEMORIES, [memory("a")], schema_timestamp=before)
    assert raw.code("Upsert", request) == 109
    request.schema_timestamp = 0
    assert raw.code("Upsert", request) == 0


def test_the_server_answers_probes(milvus, raw):
    assert raw.call("CheckHealth").isHealthy
    assert raw.call("GetVersion").version
    if milvus.kind == "lite":
        with pytest.raises(grpc.RpcError) as caught:
            raw.call("AllocTimestamp")
        assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED
    else:
        assert raw.call("AllocTimestamp").timestamp > 0


def test_the_quick_setup_of_the_sdk_works(client, name):
    client.create_collection(name, dimension=2, consistency_level="Strong")
    client.insert(name, {"id": 1, "vector": [1.0, 0.0], "note": "first"})
    client.flush(name)
    assert name in client.list_collections()
    assert client.search(name, [[1.0, 0.0]], output_fields=["note"])[0][0]["note"] == "first"


def test_the_async_sdk_works(milvus, name, full_only):
    async def scenario():
        async with AsyncMilvusClient(milvus.uri, token=milvus.token or "") as client:
            await client.create_collection(name, dimension=2, consistency_level="Strong")
            await client.upsert(name, {"id": 1, "vector": [1.0, 0.0]})
            return await client.get(name, [1])

    assert [*map(dict, asyncio.run(scenario()))] == [{"id": 1, "vector": [1.0, 0.0]}]


def test_lite_restarts_with_its_rows_and_nothing_loaded(own_lite, name):
    own_lite.admin.upsert(own_lite.create(name), memory("a"))
    own_lite.kill()
    own_lite.start()
    assert own_lite.raw().code("Query", collection_name=name, expr='id == "a"') == 101
    own_lite.admin.load_collection(name)
    assert own_lite.rows(name) == [memory("a")]
