"""The calls that programs make around a search, in an outage and under a pause."""

import pytest
from pymilvus import Collection, utility

from tests.proxy.rig import AT_ONCE, degraded
from tests.proxy.test_sdks import orm
from tests.reads.rig import Rig as MirroredRig
from tests.support.rest import Rest
from tests.support.samples import memory, numbered, numbered_schema
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*ORM")


def test_an_orm_program_starts_flushes_and_counts_with_lite_away(lite, name):
    lite.admin.insert(lite.create(name, numbered_schema(), partitions=["old"]), numbered(0))
    with MirroredRig(lite, [name, "absent"], circuit={"failures": 1}) as rig:
        rig.await_mirror(name)
        # A name is reported as matching nothing once the daemon has listed every collection.
        wait_until(lambda: rig.daemon.status()["unmatched_mirror_names"], 120)
        rig.outage()
        with degraded():
            rig.raw().call("AllocTimestamp")
        with orm(rig.daemon.port_uri) as alias:
            assert utility.has_collection(name, using=alias)
            assert name in utility.list_collections(using=alias)
            assert utility.list_indexes(name, using=alias) == ["vector"]
            collection = Collection(name, using=alias)
            assert collection.has_index()
            collection.create_index("vector", collection.index().params)
            collection.load()
            assert utility.load_state(name, using=alias).name == "Loaded"
            collection.insert([numbered(1), numbered(2)], partition_name="old")
            collection.flush()
            assert (collection.num_entities, collection.partition("old").num_entities) == (3, 2)
            with degraded():
                collection.create_index("vector", {"index_type": "HNSW", "metric_type": "IP"})
        assert rig.raw().call("AllocTimestamp").timestamp == 0
        with degraded():  # the poll of a flush that Milvus began
            rig.raw().call("GetFlushState", collection_name=name, flush_ts=7)
        with degraded():
            rig.port.flush("never_seen")
        with degraded():
            rig.port.get_partition_stats(name, "never_seen")
        rest, about = Rest(rig.daemon.port_uri), {"collectionName": name}
        assert rest.post("collections/flush", **about) == {"code": 0, "data": {}}
        assert rest.post("collections/get_stats", **about) == {"code": 0, "data": {"rowCount": 3}}
        old = rest.v2("partitions/get_stats", about | {"partitionName": "old"})
        assert old.json["data"] == {"rowCount": 2} and "milvus-queue-mirror-age" in old.headers
        assert "Traceback" not in rig.daemon.log_text()


def test_a_paused_collection_is_flushed_and_counted(any_rig, name):
    client = any_rig.client
    client.upsert(any_rig.port.create(name), [memory("a"), memory("b")])
    client.flush(name)
    with any_rig.paused(name):
        client.upsert(name, [memory("b"), memory("c")])
        client.flush(name)
        assert client.get_collection_stats(name) == {"row_count": 3}
        assert len(any_rig.milvus.rows(name)) == 2


def test_a_flush_waits_for_writes_that_are_only_in_memory(rigs, standin):
    rig = rigs(standin, settings=AT_ONCE | {"circuit": {"failures": 1}}, args=["--in-memory"])
    rig.port.create("memories")
    with rig.paused("memories"):
        rig.client.upsert("memories", memory("a"))
        with degraded("Flush"):
            rig.client.flush("memories")
        standin.kill()
        with degraded():  # which makes the daemon probe at once
            rig.client.has_collection("never_seen")
        rig.wait_away()
        with degraded("Flush"):
            rig.client.flush("memories")
        with degraded("GetCollectionStatistics"):  # there is no mirror to count
            rig.client.get_collection_stats("memories")
