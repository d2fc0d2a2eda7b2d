"""Steering and watching the drain, on virtual time."""

import asyncio

from milvus_queue.core.errors import QueueError
from tests.simulation.milvus import Trouble, refusal
from tests.simulation.setups import (
    BAD,
    keys_in,
    on_writes,
    outage,
    refuse_bad_rows,
)
from tests.simulation.world import row, simulated
from tests.support.model import Code


@simulated
async def test_drain_reports_what_it_did_and_a_second_caller_joins_the_first(world):
    on_writes(world, refusal(Code.QUOTA))
    await world.upsert("a", row(1), row(2, text=BAD))
    await asyncio.sleep(10)
    stuck = await world.queue.drain.attempt(10)
    assert (stuck["result"], stuck["failed"], stuck["passes"]) == ("no-progress", 2, 1)
    refuse_bad_rows(world)
    first, second = await asyncio.gather(*(world.queue.drain.attempt(10) for _ in range(2)))
    assert first is second
    assert (first["result"], first["succeeded"], first["dead"]) == ("drained", 1, 1)


@simulated
async def test_a_new_waiter_does_not_wake_the_earlier_ones(world, monkeypatch):
    await outage(world)
    await world.upsert("a", row(1))
    looks, behind = [], world.queue.drain.behind
    monkeypatch.setattr(world.queue.drain, "behind", lambda *a: looks.append(a) or behind(*a))
    for _ in range(200):
        world.life.spawn(world.queue.flush(60))
        await asyncio.sleep(1e-4)
    assert len(looks) < 1000


@simulated
async def test_a_pause_waits_for_the_call_in_flight_and_outlives_a_crash(world):
    on_writes(world, Trouble(delay_s=2))
    await world.upsert("a", row(1))
    await asyncio.sleep(1)
    await world.queue.pause("a", True)
    assert not world.milvus.in_flight
    await world.upsert("a", row(2))
    world.restart()
    await asyncio.sleep(60)
    assert keys_in(world, "a") == [1]


@simulated
async def test_a_clear_does_not_let_a_new_write_race_a_call_that_may_still_land(world):
    on_writes(world, Trouble(delay_s=29), times=1)
    cleared = await world.upsert("a", row(1, x=1))
    await asyncio.sleep(16)
    assert await world.queue.clear("a") == {"a": 1}
    await world.upsert("a", row(1, x=2))
    await world.drained()
    assert (world.fate(cleared), world.rows("a")) == ("cleared", [row(1, x=2)])


@simulated
async def test_idle_time_and_outages_never_fail_liveness_but_a_hung_pass_does(world):
    overdue = world.queue.parts.heartbeat.overdue
    for state in ("up", "silent", "dead"):
        world.milvus.state = state
        await world.upsert("a", row(1))
        for _ in range(200):
            await asyncio.sleep(1)
            assert not overdue()
    world.queue.parts.sync_milvus = asyncio.Event().wait
    world.milvus.state = "up"
    await world.until(overdue, within_s=120, every_s=1)
    assert overdue() == ["drain of a"]


@simulated
async def test_the_count_of_refusals_neither_dips_nor_doubles_while_it_is_recorded(world):
    async def tally_twice(queue):
        queue.intake.refused(QueueError("refused"))
        tallies, totals = asyncio.gather(queue.intake.tally(), queue.intake.tally()), set()
        while not tallies.done():
            await asyncio.sleep(0)
            totals.add(queue.parts.state.counters.rejected + queue.intake.untallied)
        return totals

    assert await world.ask(tally_twice) == {1}
    assert world.state.counters.rejected == 1
