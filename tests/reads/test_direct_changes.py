"""The overlay and the mirror, when Milvus is no longer as the daemon last saw it."""

import asyncio

import pytest
from pymilvus.client.prepare import Prepare

from milvus_queue.core.errors import MilvusAway
from milvus_queue.milvus import proto
from milvus_queue.milvus.reads import Read
from tests.reads.test_automatic_mirrors import DAY_S, keys_in_an_outage, mirrored, use
from tests.simulation.milvus import refusal
from tests.simulation.setups import outage
from tests.simulation.world import row, schema, simulated
from tests.support.model import MESSAGES, Code

EXTRA = proto.schema.FieldSchema(
    name="extra", data_type=proto.schema.Int64, nullable=True, default_value={"long_data": 42}
).SerializeToString()
P = {"collection_name": "c", "partition_names": ["p"]}


def directly(world, method, **fields):
    assert not proto.status_of(world.model.call(method, MESSAGES[method][0](**fields))).code


async def keys(world, filter, name="a"):
    return [found["id"] for found in await world.query(name, filter)]


async def fill_a_partition(world):
    world.create("c", partitions=["p"])
    await world.upsert("c", row(1), row(2), partition="p")
    await asyncio.sleep(3)


@simulated
async def test_a_pending_row_has_the_default_of_a_field_that_was_just_added(world):
    await world.upsert("a", row(1), row(2))
    await asyncio.sleep(3)
    directly(world, "AddCollectionField", collection_name="a", schema=EXTRA)
    await world.upsert("a", row(1, x=3))
    fields = {"expr": "extra == 42", "output_fields": ["id"], "use_default_consistency": True}
    [column] = (await world.call("Query", collection_name="a", **fields)).fields_data
    assert column.scalars.long_data.data == [1, 2]


@simulated
async def test_pending_rows_are_found_in_a_partition_that_someone_has_loaded_again(world):
    await fill_a_partition(world)
    await world.call("ReleasePartitions", **P)
    directly(world, "LoadPartitions", **P)
    await world.queue.commands.pause("c", True)
    await world.upsert("c", row(1, x=6), row(3), partition="p")
    assert await keys(world, "id >= 0", "c") == [1, 2, 3]


@simulated
async def test_a_refusal_of_the_overlays_own_request_is_not_the_callers(world):
    await world.upsert("a", row(1), row(2))
    await world.drained()
    world.milvus.trouble = lambda call: (
        refusal(Code.INVALID) if call.method == "Query" and "not" in call.request.expr else None
    )
    await world.delete("a", 1)
    assert await keys(world, "x == 0") == [2]


@mirrored
async def test_a_filter_delete_takes_no_mirrored_row_from_a_released_partition(world):
    await fill_a_partition(world)
    await world.call("ReleasePartitions", **P)
    await world.delete_where("c", "x == 0")
    await world.drained()
    await world.call("LoadPartitions", **P)
    await asyncio.sleep(2)
    assert await keys_in_an_outage(world, "c") == [found["id"] for found in world.rows("c")] != []


@mirrored
async def test_another_writer_shows_in_a_read_that_merges_a_pending_write(world):
    await use(world)
    world.directly("a", row(2, x=7))
    await world.upsert("a", row(1, x=1))
    assert await world.query("a", "id == 2") == [row(2, x=7)]
    assert world.queue.reads._overlay.answered == 1
    await world.until(lambda: world.mirror("a")["shared"], 5)


@simulated(mirrors=True, version="v2.4.17")
async def test_a_search_does_not_hide_a_change_under_a_waiting_write_from_its_check(world):
    await use(world)
    await world.queue.commands.pause("a", True)
    await world.upsert("a", row(1, x=1))
    await asyncio.sleep(3)
    world.directly("a", row(1, x=7))
    search = Read(data=[[1.0, 2.0]], limit=5, output_fields=["x"])
    await world.queue.client_reads.read("search", "a", search, 5)
    await asyncio.sleep(5)
    await world.queue.commands.pause("a", False)
    await world.drained()
    assert world.rows("a")[0]["x"] == 7 and world.state.counters.conflicts == 1


@mirrored
async def test_another_writer_shows_in_a_callers_count(world):
    await use(world)
    world.directly("a", row(3))
    await world.call("Query", collection_name="a", output_fields=["count(*)"])
    await world.until(lambda: world.mirror("a")["shared"], 5)


@mirrored
async def test_rows_are_counted_while_a_refresh_waits_for_writes(world):
    await use(world)
    await world.queue.commands.pause("a", True)
    await world.upsert("a", row(1, x=1))
    world.skip(DAY_S + 100)
    await world.upsert("a", row(1, x=2))
    await asyncio.sleep(5)
    world.directly("a", row(3))
    await world.upsert("a", row(1, x=3))
    await world.until(lambda: world.mirror("a")["shared"], 60)


@mirrored
async def test_a_collection_that_a_caller_found_dropped_is_not_served_in_an_outage(world):
    await use(world)
    directly(world, "DropCollection", collection_name="a")
    assert (await world.call("Query", collection_name="a", expr="id >= 0")).status.code == 100
    await outage(world)
    with pytest.raises(MilvusAway):
        await world.query("a", "id >= 0")


@pytest.mark.parametrize("cause", ["a new field", "an erasure"])
@mirrored
async def test_a_mirror_that_is_built_again_remembers_the_other_writer(world, cause):
    await use(world)
    world.directly("a", row(2, x=1))
    await world.query("a", "id == 2")
    await asyncio.sleep(2)
    if cause == "a new field":
        await world.call("AddCollectionField", collection_name="a", schema=EXTRA)
    else:
        await world.queue.mirrors.rebuild("a")
    await asyncio.sleep(10)
    assert (world.mirror("a")["state"], world.mirror("a")["shared"]) == ("ready", True)


@mirrored
async def test_a_mirror_whose_removal_is_given_up_leaves_no_files(world):
    await use(world)
    removing = asyncio.create_task(world.queue.mirrors.rebuild("a"))
    while world.queue.mirrors.of("a"):
        await asyncio.sleep(0)
    removing.cancel()
    await asyncio.wait([removing])
    assert not [*world.disk.directory.rglob("rows.db")]


@pytest.mark.parametrize("existed", [False, True])
@mirrored
async def test_only_a_collection_that_the_call_created_is_known_to_be_empty(world, existed):
    """Milvus's statistics show none of another host's rows until those are flushed."""
    request = Prepare.create_collection_request("c", schema())
    if existed:
        assert not world.model.call("CreateCollection", request).code
        await asyncio.sleep(5)
    assert not (await world.call("CreateCollection", request)).code
    assert (world.mirror("c")["state"] == "ready") != existed
