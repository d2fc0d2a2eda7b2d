"""The mirror and the overlay show no more than Milvus would, and make up no value."""

import grpc
import pytest
from pymilvus import DataType

from milvus_queue import Degraded
from milvus_queue.core.errors import MilvusAway
from tests.reads.rig import Rig
from tests.simulation.setups import one_run
from tests.simulation.world import row, simulated
from tests.support.samples import memory
from tests.support.waiting import wait_until


def keys(rows):
    return "".join(sorted(row["id"] for row in rows))


@pytest.mark.parametrize("kind", ["standin", pytest.param("full", marks=pytest.mark.full)])
def test_a_released_partition_is_left_out_as_milvus_does(request, name, kind):
    milvus = request.getfixturevalue(kind)
    milvus.create(name, partitions=["old"])
    with Rig(milvus, [name]) as rig:
        rig.port.upsert(name, milvus.fit(memory("a")))
        rig.port.upsert(name, milvus.fit(memory("b")), partition_name="old")
        rig.await_mirror(name, rows=2)
        rig.port.release_partitions(name, ["old"])
        rig.pause()
        rig.port.upsert(name, milvus.fit(memory("c")), partition_name="old")
        assert keys(rig.port.query(name, "id != ''")) == "a"
        assert keys(milvus.admin.query(name, "id != ''")) == "a"
        rig.outage()
        rig.restart()
        assert keys(rig.port.query(name, "id != ''")) == "a"
        assert isinstance(rig.queue.query(name, "id != ''", partition_names=["old"]), Degraded)
        assert not rig.mirror(name)["shared"]


@pytest.mark.parametrize("through_the_port", [True, False])
def test_a_field_that_is_not_loaded_is_never_made_up(standin, rigs, name, through_the_port):
    standin.admin.upsert(standin.create(name, loaded=False), memory("a"))
    rig = rigs(standin, [name])
    (rig.port if through_the_port else standin.admin).load_collection(
        name, load_fields=["id", "vector"]
    )
    rig.port.get(name, "a")
    rig.pause()
    rig.port.upsert(name, memory("b"))
    assert keys(rig.port.query(name, "id != ''", output_fields=["id"])) == "ab"
    with pytest.raises(grpc.RpcError, match="loaded"):
        rig.port.query(name, "id != ''", output_fields=["*"])
    rig.outage()
    assert isinstance(rig.queue.get(name, "a"), Degraded)


@simulated(mirrors=True)
async def test_a_read_does_not_wait_for_a_mirror_that_cannot_fill_and_is_told_why(world):
    world.directly("a", row(1))
    await world.call("ReleaseCollection", collection_name="a")
    await world.call("LoadCollection", collection_name="a", load_fields=["id", "vector"])
    async with one_run(world):
        await world.upsert("a", row(2))
        await world.until(lambda: world.mirror("a").get("state") == "filling", 10)
        began = world.now()
        with pytest.raises(MilvusAway, match=r"state: filling; .* field \w+ is not loaded"):
            await world.query("a", "id > 0", timeout_s=30)
        assert world.now() - began < 1


def test_a_dynamic_key_that_becomes_a_field_does_not_stop_the_mirror(standin, rigs, name):
    standin.admin.upsert(standin.create(name), memory("a", mood="calm", other=1))
    standin.admin.add_collection_field(name, "mood", DataType.VARCHAR, max_length=9, nullable=True)
    rig = rigs(standin, [name])
    wait_until(lambda: rig.mirror(name)["state"] == "ready")
    rig.outage()
    assert rig.queue.get(name, "a") == [memory("a", mood=None, other=1)]
