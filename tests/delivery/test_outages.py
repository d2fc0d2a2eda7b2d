"""The drain while Milvus is away, and when it returns, on virtual time."""

import asyncio
from itertools import pairwise

import pytest

from tests.simulation.milvus import Trouble
from tests.simulation.setups import (
    keys_in,
    on_writes,
    one_run,
    outage,
    reasons,
)
from tests.simulation.world import row, simulated
from tests.support.faults import PROBES


@simulated
async def test_the_circuit_opens_after_five_failures_and_closing_starts_the_drain(world):
    world.milvus.calls.clear()
    world.milvus.kill()
    await world.until(lambda: world.queue.link.circuit.state == "open", every_s=0.001)
    assert len(world.milvus.calls) == 5
    await world.upsert("a", row(1))
    assert (await world.queue.commands.drain(10))["result"] == "circuit-open"
    world.milvus.state = "up"
    await world.drained(within_s=3)
    assert world.queue.link.circuit.state == "closed"


@pytest.mark.parametrize("state", ["dead", "silent"])
@simulated
async def test_an_outage_gets_only_single_jittered_probes_whatever_the_backlog(world, state):
    world.milvus.state = state
    await asyncio.sleep(30)
    world.milvus.calls.clear()
    for key in range(1000):
        await world.upsert("ab"[key % 2], row(key))
    await asyncio.sleep(600)
    gaps = [later.at - call.at for call, later in pairwise(world.milvus.calls)]
    assert {call.method for call in world.milvus.calls} <= set(PROBES)
    assert 0.75 + (state == "silent") <= min(gaps) < max(gaps) - 0.5 < 2.1
    world.milvus.state = "up"
    await world.drained(within_s=3)


@simulated
async def test_the_first_read_after_an_outage_waits_for_the_backlog(world):
    on_writes(world, Trouble(delay_s=0.5))
    await world.upsert("a", row(1))
    await world.until(lambda: world.milvus.in_flight)
    await outage(world)
    await asyncio.sleep(60)
    world.milvus.state = "up"
    await world.until(lambda: world.queue.link.up)
    assert await world.query("a", "id == 1") == [row(1)]


@simulated
async def test_a_write_outlasts_four_days_of_outage_and_arrives_within_three_seconds(world):
    await outage(world)
    receipt = await world.upsert("a", row(1))
    for _ in range(4):
        world.skip(86_400)
        await asyncio.sleep(60)
    assert world.fate(receipt) == "pending"
    world.milvus.state = "up"
    await world.drained(within_s=3)
    assert world.rows("a") == [row(1)]


@simulated
async def test_a_milvus_that_died_with_a_call_in_flight_is_not_waited_for(world):
    on_writes(world, Trouble(delay_s=5), times=1)
    await world.upsert("a", row(1))
    await asyncio.sleep(1)
    world.milvus.kill()
    await asyncio.sleep(10)
    world.milvus.state = "up"
    await world.drained(within_s=3)


@simulated
async def test_a_collection_that_an_operator_released_stays_released_on_full_milvus(world):
    await world.upsert("a", row(1))
    await asyncio.sleep(40)
    await outage(world)
    world.model.release_all()
    world.restart()
    world.milvus.state = "up"
    await asyncio.sleep(40)
    assert not world.model.collection("a").loaded


@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_lite_loads_again_only_what_was_loaded_before_an_outage(world, restart):
    world.model.version = "milvus_lite-3.2.2"
    world.restart()
    world.model.collection("b").loaded = False
    await world.upsert("a", row(1))
    await asyncio.sleep(40)
    await outage(world)
    await world.update("a", {"id": 1, "x": 2})
    world.model.release_all()
    if restart:
        world.restart()
    world.milvus.state = "up"
    await world.drained(within_s=3)
    assert world.rows("a") == [row(1, x=2)]
    assert not world.model.collection("b").loaded


@simulated
async def test_a_write_to_a_collection_that_was_made_anew_is_dead_and_a_newer_one_lands(world):
    async with one_run(world):
        old = await world.upsert("a", row(1))
        await asyncio.sleep(1)
        world.model.drop("a")
        world.create("a", dim=3)
        await asyncio.sleep(1)
        await world.upsert("a", row(2, vector=[1.0, 2.0, 3.0]))
    await world.drained()
    assert (world.fate(old), keys_in(world, "a")) == ("dead", [2])
    assert reasons(world) == ["a was dropped and created again after this write"]


@pytest.mark.parametrize(("waited_s", "fate"), [(0, "delivered"), (2, "dead")])
@simulated
async def test_a_write_that_milvuss_lagging_clock_cannot_place_is_dead_if_it_has_waited(
    world, waited_s, fate
):
    await world.upsert("a", row(0))
    await world.drained()
    await world.queue.commands.pause("a", True)
    world.model.drop("a")
    world.create("a")
    await asyncio.sleep(0.04)  # Milvus would give this date to a creation just after the write
    receipt = await world.upsert("a", row(1))
    await asyncio.sleep(waited_s)
    await world.queue.commands.pause("a", False)
    await world.drained()
    assert world.fate(receipt) == fate


@simulated
async def test_a_backlog_across_three_segments_survives_a_crash_in_an_outage(world):
    await outage(world)
    for x in range(3):
        await world.upsert("a", row(1, x=x), row(10 + x))
        await world.delete("a", 9 + x)
        world.skip(1800)
    world.restart()
    assert (len(world.disk.segments), world.state.pending) == (3, 9)
    world.milvus.state = "up"
    await world.drained(within_s=3)
    assert world.rows("a") == [row(1, x=2), row(12)]


@simulated
async def test_a_delivery_is_recorded_only_after_milvus_has_synced(world):
    synced = asyncio.Event()
    world.queue.link.sync = synced.wait
    receipt = await world.upsert("a", row(1))
    await asyncio.sleep(5)
    assert world.rows("a") and world.fate(receipt) == "pending"
    synced.set()
    await world.drained()
