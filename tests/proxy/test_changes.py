"""Calls that must come after queued writes, and the catalog that follows them."""

import json

import grpc
import pytest
from pymilvus import DataType, MilvusException

from tests.proxy.rig import degraded, fails_with, ids
from tests.support.faults import WRITES
from tests.support.samples import memory, numbered, numbered_schema
from tests.support.waiting import wait_until

CALLS = {
    "Flush": lambda client, name: client.flush(name),
    "FlushAll": lambda client, name: client.flush_all(),
    "GetCollectionStatistics": lambda client, name: client.get_collection_stats(name),
    "DropCollection": lambda client, name: client.drop_collection(name),
    "RenameCollection": lambda client, name: client.rename_collection(name, f"{name}_new"),
    "TruncateCollection": lambda client, name: client.truncate_collection(name),
    "ReleaseCollection": lambda client, name: client.release_collection(name),
    "DropPartition": lambda client, name: client.drop_partition(name, "nowhere"),
    "CreateAlias": lambda client, name: client.create_alias(name, f"{name}_alias"),
    "AddCollectionField": lambda client, name: client.add_collection_field(
        name, "more", DataType.INT64, nullable=True
    ),
}


@pytest.mark.parametrize("method", CALLS)
def test_the_call_reaches_milvus_only_after_the_queued_writes(rig, name, method):
    rig.milvus.create(name)
    with rig.milvus.faults.stall(method=WRITES) as stall:
        rig.client.upsert(name, memory("a"))
        stall.wait()
        rig.client.upsert(name, memory("b"))
        call = rig.begin(CALLS[method], rig.client, name)
    call.result()
    arrived = rig.milvus.calls_to("Upsert", method)
    assert [call.keys or call.method for call in arrived] == [["a"], ["b"], method]


def test_a_write_during_a_truncate_waits_and_survives_it(rig, name):
    rig.client.upsert(rig.milvus.create(name), memory("old"))
    with rig.milvus.faults.stall(method="TruncateCollection") as stall:
        truncate = rig.threads.submit(rig.client.truncate_collection, name)
        stall.wait()
        write = rig.begin(rig.client.upsert, name, memory("new"))
        assert not write.done()
    truncate.result(), write.result()
    assert ids(rig.port.rows(name)) == ["new"]


def test_a_write_during_a_drop_is_refused_and_not_left_queued(rig, name):
    rig.client.upsert(rig.milvus.create(name), memory("old"))
    with rig.milvus.faults.stall(method="DropCollection") as stall:
        rig.threads.submit(rig.client.drop_collection, name)
        stall.wait()
        write = rig.begin(rig.client.upsert, name, memory("new"))
    with pytest.raises(MilvusException, match="not found"):
        write.result()
    assert rig.daemon.status()["pending"] == 0


def test_a_drop_whose_caller_gave_up_waiting_is_never_sent(rig, name):
    rig.milvus.create(name)
    with rig.milvus.faults.stall(method=WRITES):
        rig.client.upsert(name, memory("a"))
        raw = rig.port.raw()
        drop = raw.stub.DropCollection.future(raw.request("DropCollection", collection_name=name))
        wait_until(rig.held)
        drop.cancel()
        wait_until(lambda: not rig.held())
    assert ids(rig.port.rows(name)) == ["a"]
    assert not rig.milvus.calls_to("DropCollection")


def test_a_drop_is_refused_while_its_writes_cannot_be_delivered(rig, name):
    with rig.paused(rig.milvus.create(name)):
        rig.client.upsert(name, memory("a"))
        with degraded("not delivered yet"):
            rig.client.drop_collection(name)
    assert ids(rig.port.rows(name)) == ["a"]


def test_a_drop_whose_reply_was_lost_fails_as_it_would_directly(rig, name):
    rig.port.create(name)
    rig.milvus.faults.drop_reply(method="DropCollection")
    with fails_with(grpc.StatusCode.UNAVAILABLE):
        rig.port.raw().call("DropCollection", collection_name=name)
    with pytest.raises(MilvusException, match="not found"):
        rig.daemon.milvus_client().upsert(name, memory("a"))


def test_a_collection_dropped_and_made_again_takes_rows_of_its_new_shape(any_rig, name):
    client = any_rig.client
    client.upsert(any_rig.port.create(name), memory("a"))
    client.drop_collection(name)
    client.upsert(any_rig.port.create(name, numbered_schema()), numbered(1))
    assert any_rig.port.rows(name) == [numbered(1)]


def test_a_renamed_collection_keeps_its_writes_and_gives_up_its_old_name(any_rig, name):
    client, new = any_rig.client, f"{name}_new"
    client.upsert(any_rig.port.create(name), memory("a"))
    client.rename_collection(name, new)
    client.load_collection(new)
    assert ids(client.get(new, "a")) == ["a"]
    with pytest.raises(MilvusException):
        client.upsert(name, memory("b"))
    client.upsert(new, memory("c"))
    assert ids(any_rig.port.rows(new)) == ["a", "c"]


def test_a_dropped_partition_loses_its_queued_rows_and_takes_no_more(any_rig, name):
    client = any_rig.client
    client.upsert(
        any_rig.port.create(name, partitions=["side"]), memory("a"), partition_name="side"
    )
    client.upsert(name, memory("b"))
    client.release_collection(name)
    client.drop_partition(name, "side")
    with pytest.raises(MilvusException, match="code=200"):
        client.upsert(name, memory("c"), partition_name="side")
    client.load_collection(name)
    assert ids(any_rig.port.rows(name)) == ["b"]


def test_writes_go_where_an_alias_pointed_when_they_were_acknowledged(any_rig, name):
    client, alias = any_rig.client, f"{name}_alias"
    old, new = any_rig.port.create(name), any_rig.port.create(f"{name}_new")
    client.create_alias(old, alias)
    client.upsert(alias, memory("a"))
    client.alter_alias(new, alias)
    client.upsert(alias, memory("b"))
    client.drop_alias(alias)
    with pytest.raises(MilvusException):
        client.upsert(alias, memory("c"))
    assert (ids(any_rig.port.rows(old)), ids(any_rig.port.rows(new))) == (["a"], ["b"])


def test_an_alias_shares_its_collections_lane_in_an_outage(rig, name):
    alias = f"{name}_alias"
    rig.client.create_alias(rig.port.create(name), alias)
    with rig.outage():
        for turn, target in enumerate([alias, name, alias, name, alias]):
            rig.client.upsert(target, memory("a", rank=turn))
        assert list(rig.daemon.status()["collections"]) == [name]
    assert rig.client.get(name, "a")[0]["rank"] == 4


def test_collections_of_one_name_in_two_databases_stay_apart(any_rig, name):
    any_rig.client.create_database(name)
    elsewhere = any_rig.port.client(db_name=name)
    elsewhere.create_collection(name, 4)
    any_rig.client.upsert(any_rig.port.create(name), memory("a"))
    elsewhere.upsert(name, numbered(1))
    assert ids(elsewhere.query(name, "id > 0")) == [1]
    any_rig.daemon.wait_drained()
    assert ids(any_rig.milvus.client(db_name=name).get(name, 1, consistency_level="Strong")) == [1]
    assert ids(any_rig.port.rows(name)) == ["a"]


def test_an_outage_is_answered_with_the_latest_changes(rig, name):
    client, dropped, released = rig.client, f"{name}_dropped", f"{name}_released"
    client.create_partition(rig.port.create(name), "side")
    client.drop_collection(rig.port.create(dropped))
    client.release_collection(rig.port.create(released))
    with rig.outage():
        fresh = rig.port.client()
        assert {name, dropped, released} & {*fresh.list_collections()} == {name, released}
        assert fresh.list_partitions(name) == ["_default", "side"]
        assert fresh.list_indexes(name) == ["vector"]
        fresh.load_collection(name)
        for refused in (fresh.load_collection, fresh.drop_collection, fresh.compact):
            with degraded():
                refused(released)
    assert not client.get(name, "a")
    assert not rig.milvus.model.collection(released).loaded


def test_a_database_made_through_the_port_can_be_written_in_an_outage(rig, name):
    rig.client.create_database(name)
    rig.port.client(db_name=name).create_collection(name, 4)
    with rig.outage():
        rig.port.client(db_name=name).upsert(name, numbered(1))
    rig.daemon.wait_drained()
    assert ids(rig.milvus.rows(name, db=name)) == [1]


def test_a_schema_changed_elsewhere_and_seen_by_a_client_holds_in_an_outage(rig, name):
    rig.port.create(name, numbered_schema())
    rig.milvus.admin.add_collection_field(name, "more", DataType.INT64, nullable=True)
    rig.client.describe_collection(name)
    with rig.outage():
        rig.client.upsert(name, numbered(1, more=5))
    assert rig.port.rows(name) == [numbered(1, more=5)]


def test_a_name_that_only_lite_allows_harms_no_other_collection(lite_rig, name):
    odd = lite_rig.milvus.create(f"{name}.記憶")
    lite_rig.client.create_database(name)  # after which the daemon lists everything afresh
    lite_rig.client.upsert(odd, memory("a"))
    assert ids(lite_rig.port.rows(odd)) == ["a"]
    lite_rig.client.upsert(lite_rig.port.create(name), memory("a"))
    assert ids(lite_rig.port.rows(name)) == ["a"]
    lite_rig.client.drop_collection(odd)


def test_a_change_whose_reply_has_no_plain_status_is_relayed(rig, name):
    rig.port.create(name)
    rig.milvus.faults.answer(b"", method="AlterCollectionSchema")
    assert not rig.port.raw().call("AlterCollectionSchema", collection_name=name).alter_status.code
    with fails_with(grpc.StatusCode.UNIMPLEMENTED):
        rig.port.raw().call("DropNamespace", collection_name=name)


def test_a_dropped_namespace_is_recorded_as_that_namespace_alone(rig, name):
    rig.port.create(name)
    rig.milvus.faults.answer(b"", method="DropNamespace")
    rig.port.raw().call("DropNamespace", collection_name=name, namespace_name="tenant")
    line = json.loads(rig.daemon.cli("export", "--collection", name).stdout)
    assert (line["op"], line["namespace"]) == ("truncate", "tenant")


def test_on_lite_a_drop_through_an_alias_drops_the_collection(lite_rig, name):
    lite_rig.client.create_alias(lite_rig.port.create(name), f"{name}_alias")
    lite_rig.client.upsert(name, memory("a"))
    lite_rig.client.drop_collection(f"{name}_alias")
    with pytest.raises(MilvusException, match="code=100"):
        lite_rig.client.upsert(name, memory("b"))
