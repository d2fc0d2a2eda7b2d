"""The mirror that needs no setting: when it starts, what it costs, and when it stops answering."""

import asyncio

import pytest

from milvus_queue import Mirrored
from milvus_queue.core.errors import MilvusAway
from milvus_queue.core.ops import Op
from milvus_queue.core.settings import Patterns
from milvus_queue.reads.mirror import manager, upkeep
from milvus_queue.reads.mirror.follower import Follower
from tests.simulation.milvus import Trouble
from tests.simulation.setups import outage
from tests.simulation.world import row, simulated

DAY_S = 86_400
mirrored = simulated(mirrors=True)


async def use(world, name="a", keys=(1, 2)):
    world.model.stale_reads = False
    await world.upsert(name, *map(row, keys))
    await world.until(lambda: world.mirror(name).get("rows") == len(keys), 10)
    await world.until(lambda: world.mirror(name)["state"] == "ready", 10)
    await asyncio.sleep(1)


def queries(world):
    return sum(call.method == "Query" for call in world.milvus.calls)


async def keys_in_an_outage(world, name="a"):
    await outage(world)
    found = await world.query(name, "id >= 0")
    assert isinstance(found, Mirrored)
    return [one["id"] for one in found]


@mirrored
async def test_only_a_collection_that_is_used_has_one_and_it_survives_a_restart(world):
    world.directly("a", row(9))
    await asyncio.sleep(100)
    assert not world.queue.mirrors.status() and not queries(world)
    await world.query("a", "id == 0")
    await asyncio.sleep(1)
    world.milvus.kill()
    world.restart()
    assert await keys_in_an_outage(world) == [9]
    assert [*world.queue.mirrors.status()] == ["a"]


@mirrored
async def test_an_idle_mirror_costs_no_query_and_a_busy_one_is_copied_daily(world):
    await use(world)
    await asyncio.sleep(60)
    before = queries(world)
    world.skip(2 * DAY_S)
    await asyncio.sleep(100)
    assert queries(world) == before
    for elapsed_s, copies in ((0, 2), (DAY_S / 2, 2), (DAY_S / 2 + 100, 3)):
        world.skip(elapsed_s)
        await world.query("a", "id == 1")
        await asyncio.sleep(5)
        assert sum(entry["event"] == "mirror copied" for entry in world.logs) == copies


@pytest.mark.parametrize("sign", ["count", "reply", "refresh"])
@mirrored
async def test_another_writer_stops_its_answers(world, sign):
    await use(world)
    world.directly("a", row(3) if sign == "count" else row(2, x=1))
    if sign == "refresh":
        world.configure("mirror", refresh=5.0)
    await world.query("a", f"id == {2 if sign == 'reply' else 1}")
    await asyncio.sleep(0 if sign == "reply" else 31)
    await outage(world)
    with pytest.raises(MilvusAway, match="away"):
        await world.query("a", "id == 1")
    world.restart()
    await asyncio.sleep(1)
    assert world.mirror("a")["shared"] and not world.mirror("a")["answers"]
    world.configure("mirror", collections=Patterns(["auto", "a"]))
    await asyncio.sleep(1)
    assert await world.query("a", "id == 1") == [row(1)]


@mirrored
async def test_it_answers_again_after_a_day_with_no_sign_of_the_other(world):
    await use(world)
    world.directly("a", delete="id == 2")
    for elapsed_s, shared in ((0, True), (DAY_S / 2, True), (DAY_S / 2 + 100, False)):
        world.skip(elapsed_s)
        await world.query("a", "id == 2")
        await asyncio.sleep(5)
        assert world.mirror("a")["shared"] == shared
    assert await keys_in_an_outage(world) == [1]


@pytest.mark.parametrize("text", ["id == 2", "x == 0"])
@mirrored
async def test_a_named_mirror_does_not_serve_a_row_that_was_seen_to_be_gone(world, text):
    world.configure("mirror", collections=Patterns(["a"]))
    await use(world)
    world.directly("a", delete="id == 2")
    assert row(2) not in await world.query("a", text)
    for _ in range(20):
        await world.query("a", "id == 1")
    await outage(world)
    assert await world.query("a", "id == 1") == [row(1)]
    with pytest.raises(MilvusAway, match="stale"):
        await world.query("a", "id == 2")


@mirrored
async def test_a_clock_that_steps_back_stops_neither_the_age_nor_the_refresh(world):
    world.configure("mirror", collections=Patterns(["a"]), refresh=100.0)
    await use(world)
    world.clock_error_s -= 5000
    world.directly("a", row(2, x=1))
    await asyncio.sleep(50)
    assert 50 < world.mirror("a")["age_s"] < 60
    await asyncio.sleep(60)
    await outage(world)
    assert await world.query("a", "id == 2") == [row(2, x=1)]


@mirrored
async def test_queued_rows_whose_keys_milvus_makes_cause_no_new_copy(world):
    world.create("auto", auto_id=True)
    for number in range(5):
        await world.write("auto", Op.INSERT, [row(None, x=number)] * 2)
        await asyncio.sleep(2)
    assert sum(entry["event"] == "mirror copied" for entry in world.logs) == 1
    assert await keys_in_an_outage(world, "auto") == [one["id"] for one in world.rows("auto")]


@mirrored
async def test_past_its_rows_it_turns_off_and_says_so_and_writes_go_on(world, monkeypatch):
    monkeypatch.setattr(upkeep, "_AUTOMATIC_ROWS", 3)
    await use(world)
    await world.upsert("a", row(3), row(4))
    await asyncio.sleep(2)
    assert world.mirror("a")["state"] == "off" and "name it" in world.mirror("a")["reason"]
    assert not [*world.disk.directory.glob("mirror/*")] and len(world.rows("a")) == 4


@mirrored
async def test_the_one_unused_longest_makes_way_and_returns_when_it_is_used(world):
    world.create("c")
    await use(world, "a")
    size = world.queue.mirrors.of("a").follower.size
    world.configure("mirror", max_size=size * 5 // 2)
    await use(world, "b")
    await world.query("a", "id == 1")
    await use(world, "c")
    await asyncio.sleep(100)
    assert [world.mirror(name)["state"] for name in "abc"] == ["ready", "off", "ready"]
    assert "max_size" in world.mirror("b")["reason"]
    await use(world, "b")
    assert [world.mirror(name)["state"] for name in "abc"] == ["off", "ready", "ready"]


@mirrored
async def test_past_their_number_only_an_idle_one_makes_way(world, monkeypatch):
    monkeypatch.setattr(manager, "MOST_AUTOMATIC", 1)
    await use(world, "a")
    await world.upsert("b", row(1))
    await asyncio.sleep(5)
    assert (world.mirror("a")["state"], world.mirror("b")["state"]) == ("ready", "off")
    await asyncio.sleep(700)
    await use(world, "b")
    assert [*world.queue.mirrors.status()] == ["b"]


@mirrored
async def test_an_empty_list_turns_it_off(world):
    await use(world)
    world.configure("mirror", collections=Patterns())
    await world.upsert("b", row(1))
    await asyncio.sleep(2)
    assert not world.queue.mirrors.status() and not [*world.disk.directory.glob("mirror/*")]


@mirrored
async def test_one_that_is_off_does_not_cut_a_slow_read_short(world, monkeypatch):
    monkeypatch.setattr(upkeep, "_AUTOMATIC_ROWS", 1)
    world.directly("a", row(1), row(2))
    await world.query("a", "id == 1")
    await asyncio.sleep(3)
    world.milvus.trouble = lambda call: Trouble(delay_s=20 if call.method == "Query" else 1e4)
    reply = await world.call(
        "Query", timeout_s=40, collection_name="a", expr="id == 1", use_default_consistency=True
    )
    assert not reply.status.code and world.queue.link.away


@mirrored
async def test_it_gives_way_to_a_backlog_that_is_draining_and_then_catches_up(world, monkeypatch):
    catch_up, times = Follower.catch_up, []

    async def slowly(follower):
        times.append(world.now())
        await asyncio.sleep(1)
        return await catch_up(follower)

    await use(world)
    monkeypatch.setattr(Follower, "catch_up", slowly)
    world.milvus.trouble = lambda call: Trouble(0.2) if call.method == "Upsert" else None
    world.configure("drain", conflicts="overwrite")  # or its check would ask for the mirror
    for key in range(3, 53):
        await world.upsert("a", row(key))
        await world.delete_where("a", f"x > {key}")  # which ends a run
    await world.drained()
    assert len(times) == 1
    assert await keys_in_an_outage(world) == [*range(1, 53)]
