"""Faults of Milvus Lite's own, which the daemon must keep from its callers."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from milvus_queue.milvus.faults import Fault
from tests.simulation.milvus import Trouble
from tests.simulation.world import GaveUp, row, simulated
from tests.support.model import MESSAGES
from tests.support.samples import memory
from tests.support.server import Server
from tests.support.waiting import wait_until

LITE = "milvus_lite-3.2.2"
MOVE_ROWS = {"Flush", "Insert", "Upsert", "Delete"}  # any of these can, from memory to a file


def slow_down(world):
    """Gives the pairs of calls that Lite is then given side by side, and cannot take so."""
    clashes = []

    def trouble(call):
        if call.method not in {*MOVE_ROWS, "Query"}:
            return None
        pairs = ({call.method, other.method} for other in world.milvus.in_flight)
        clashes.extend(pair for pair in pairs if pair & MOVE_ROWS)
        return Trouble(0.3)

    world.milvus.trouble = trouble
    return clashes


@pytest.mark.parametrize("patience_s", [None, 0.1])
@simulated(version=LITE)
async def test_a_flush_never_overlaps_the_delivery_of_an_update(world, patience_s):
    async def flush():
        with suppress(GaveUp):
            await world.call("Flush", None, patience_s, collection_names=["a"])

    await world.upsert("a", row(1))
    await world.drained()
    clashes, flushing = slow_down(world), asyncio.create_task(flush())
    await asyncio.sleep(0.01)
    await world.update("a", {"id": 1, "x": 2})
    await asyncio.gather(flushing, world.drained())
    assert (clashes, world.rows("a")) == ([], [row(1, x=2)])


@pytest.mark.parametrize("name", ["c", "nickname"])
@simulated(version=LITE)
async def test_reads_overlap_each_other_and_never_a_delivery(world, name):
    world.create("c", alias="nickname")
    await world.query(name, "id == 1")
    clashes = slow_down(world)
    await world.upsert("c", row(1))
    await world.until(lambda: world.milvus.writes)
    began = world.now()
    found = await asyncio.gather(*(world.query(name, "x == 0") for _ in range(10)))
    assert (clashes, found) == ([], [[row(1)]] * 10)
    assert world.now() - began < 1


@pytest.mark.parametrize("method", ["DropCollection", "RenameCollection", "TruncateCollection"])
@pytest.mark.parametrize("is_open", [True, False])
@simulated(version=LITE)
async def test_a_collection_is_never_described_while_lite_closes_it(world, method, is_open):
    await world.query("a", "id == 1")
    world.milvus.trouble = lambda call: Trouble(0.5) if call.method == method else None
    names = {"oldName": "a", "newName": "c"} if "Rename" in method else {"collection_name": "a"}
    closing = asyncio.create_task(world.call(method, **names))
    await world.until(lambda: any(call.method == method for call in world.milvus.in_flight))
    if not is_open:
        world.queue.link.locks.forget_opened()
    world.milvus.calls.clear()
    describing = asyncio.create_task(world.call("DescribeCollection", collection_name="a"))
    await asyncio.sleep(0.3)
    assert "DescribeCollection" not in [call.method for call in world.milvus.calls]
    _, described = await asyncio.gather(closing, describing)
    assert bool(described.status.code) == (method != "TruncateCollection")


@simulated(version=LITE)
async def test_a_description_does_not_wait_for_a_delivery(world):
    slow_down(world)
    await world.upsert("a", row(1))
    await world.until(lambda: world.milvus.writes)
    began = world.now()
    await world.call("DescribeCollection", collection_name="a")
    assert world.now() - began < 0.1


@simulated(version=LITE)
async def test_the_wait_behind_a_flush_counts_towards_a_reads_deadline(world):
    await world.query("a", "id == 1")
    world.milvus.trouble = lambda call: Trouble(0.8) if call.method in {"Flush", "Query"} else None
    flushing = asyncio.create_task(world.call("Flush", collection_names=["a"]))
    await world.until(lambda: any(call.method == "Flush" for call in world.milvus.in_flight))
    began, query = world.now(), MESSAGES["Query"][0](collection_name="a", expr="id == 1")
    with pytest.raises(Fault):
        await world.queue.link.call("Query", query, 1)
    assert world.now() - began < 1.1
    await flushing


def embedded(daemon):
    wait_until(lambda: daemon.status()["milvus"]["up"], 60, what="the embedded Milvus")
    return Server(daemon.port_uri)


@pytest.mark.soak
def test_updates_beside_flushes_all_land_in_a_real_lite(daemons):
    daemon, keys, until = daemons(port=True), [], time.monotonic() + 20
    with embedded(daemon) as lite, ThreadPoolExecutor(1) as pool:
        client, name = daemon.client(), lite.create("memories")

        def flush():
            while time.monotonic() < until:
                lite.admin.flush(name)

        flushing = pool.submit(flush)
        while not flushing.done():
            keys.append(f"{len(keys):05}")
            client.wait(client.upsert(name, memory(keys[-1])))
            client.wait(client.update(name, {"id": keys[-1], "text": "new"}))
        flushing.result()
        assert lite.count(name, filter='text == "new"') == len(keys)


def test_the_embedded_milvus_rebuilds_an_index_that_a_crash_cut_short(daemons):
    daemon = daemons(port=True)
    with embedded(daemon) as lite:
        lite.admin.upsert(lite.create("memories"), memory("a"))
        scalar = lite.admin.prepare_index_params("text", index_type="INVERTED")
        lite.admin.flush("memories")
        lite.admin.release_collection("memories")
        lite.admin.create_index("memories", scalar, sync=False)
        lite.admin.load_collection("memories")
    daemon.stop()
    indexes = [*daemon.dir.glob("milvus/**/indexes/*")]
    assert len(indexes) == 2
    for index in indexes:
        index.write_bytes(b"")
    with embedded(daemon.start()) as lite:
        lite.admin.load_collection("memories")
        assert lite.rows("memories") == [memory("a")]


@pytest.mark.parametrize("left", ["wal_delta_*", "wal_data_*"])
def test_a_log_that_a_crash_left_behind_a_flush_hides_no_newer_row(daemons, left):
    daemon = daemons(port=True)
    with embedded(daemon) as lite:
        client, name = daemon.client(), lite.create("memories")
        client.wait(client.upsert(name, memory("a", rank=1)))
        client.wait(client.delete(name, ids=["a"]))
        [log] = daemon.dir.glob(f"milvus/**/{left}")
        stale = log.read_bytes()
        client.wait(client.upsert(name, memory("a", rank=2)))
        lite.admin.flush(name)
    daemon.stop()
    log.write_bytes(stale)
    with embedded(daemon.start()) as lite:
        client = daemon.client()
        client.wait(client.update(name, {"id": "a", "text": "new"}), timeout=60)
        assert lite.rows(name) == [memory("a", rank=2) | {"text": "new"}]
