"""Calls of the port that need Milvus: those that are held, and writes that Milvus judges."""

import asyncio

import pytest
from msgspec.structs import replace

from milvus_queue.concurrency import admission
from milvus_queue.core.errors import MilvusAway, Overloaded, QueueFull
from milvus_queue.core.ops import Op
from milvus_queue.core.settings import Patterns
from milvus_queue.milvus import proto
from milvus_queue.proxy.call import Call
from tests.simulation.milvus import Trouble, refusal
from tests.simulation.oracle import THROUGH
from tests.simulation.setups import heal, on_writes, outage
from tests.simulation.world import row, rows_request, schema, simulated
from tests.support.model import Code

MINUTE = 60


def configure(world, section, **values):
    live = world.queue.live
    live.settings = replace(
        live.settings, **{section: replace(getattr(live.settings, section), **values)}
    )


def begin(call):
    return asyncio.create_task(call)


def query(world, name="a", **options):
    return world.call("Query", collection_name=name, expr="id > 0", **options)


def delete(world, expr, name="a", **options):
    return world.call("Delete", collection_name=name, expr=expr, **options)


@simulated
async def test_a_call_is_held_through_a_short_outage_and_takes_no_grant(world):
    await outage(world)
    await world.upsert("a", row(1))
    held = begin(query(world))
    await asyncio.sleep(MINUTE)
    assert not held.done() and (
        world.queue.room.calls,
        world.queue.read_admission.limiter.active,
    ) == (1, 0)
    back_at = world.now()
    world.milvus.start()
    assert (await held).fields_data[0].scalars.long_data.data == [1]
    assert world.now() - back_at < 3


@simulated
async def test_a_held_call_fails_just_before_its_deadline_and_says_that_it_was_not_kept(world):
    await outage(world)
    began = world.now()
    with pytest.raises(MilvusAway, match=r"is degraded.*This call was not carried out"):
        await query(world, timeout_s=10)
    assert 8 < world.now() - began < 10


@simulated
async def test_in_a_long_outage_calls_fail_at_once_and_are_counted(world):
    await outage(world)
    first = begin(query(world))
    await asyncio.sleep(2 * MINUTE)
    assert isinstance(first.exception(), MilvusAway)
    began = world.now()
    with pytest.raises(MilvusAway):
        await query(world)
    assert world.now() - began < 0.01 and world.queue.holder.failed_for_outage == 2


@simulated
async def test_past_the_limit_the_newest_is_refused_and_the_rest_are_served(world, monkeypatch):
    monkeypatch.setattr(admission, "HELD_CALLS", 3)
    await outage(world)
    held = [begin(query(world)) for _ in range(3)]
    await asyncio.sleep(1)
    with pytest.raises(Overloaded, match=r"holding 3 calls.*Milvus is away"):
        await query(world)
    world.milvus.start()
    assert [reply.status.code for reply in await asyncio.gather(*held)] == [0, 0, 0]


@simulated
async def test_a_write_to_a_full_queue_is_held_until_there_is_room(world):
    configure(world, "queue", max_pending=1)
    await outage(world)
    await world.upsert("a", row(1))
    with pytest.raises(QueueFull, match="is not queued"):
        await world.call_with_rows("Upsert", "a", [row(2)], timeout_s=5)
    held = begin(world.call_with_rows("Upsert", "a", [row(3)]))
    await asyncio.sleep(10)
    world.milvus.start()
    assert (await held).upsert_cnt == 1
    await world.drained()
    assert world.rows("a") == [row(1), row(3)]


@simulated
async def test_a_delete_by_filter_gives_its_count_and_is_journaled_only_in_an_outage(world):
    await world.upsert("a", row(1), row(2), row(3))
    assert (await delete(world, "id > 1")).delete_cnt == 2
    await outage(world)
    assert (await delete(world, "id > 0")).status.code == 0 and world.state.pending == 1
    world.milvus.start()
    await world.drained()
    assert world.rows("a") == []


@simulated
async def test_a_write_through_that_milvus_refuses_leaves_nothing_pending_or_dead(world):
    on_writes(world, refusal(Code.INVALID))
    assert (await delete(world, "id > 1")).status.code == Code.INVALID
    assert (world.state.pending, world.state.dead, world.state.lanes) == (0, 0, {})


@simulated
async def test_an_auto_id_collection_is_not_queued_for_at_all(world):
    world.create("auto", auto_id=True)
    [key] = (await world.call_with_rows("Insert", "auto", [row(None)])).IDs.int_id.data
    await outage(world)
    for call in (
        delete(world, f"id in [{key}]", "auto", timeout_s=5),
        world.call_with_rows("Insert", "auto", [row(None)], timeout_s=5),
    ):
        with pytest.raises(MilvusAway, match="auto_id"):
            await call
    world.milvus.start()
    await asyncio.sleep(MINUTE)
    assert [stored["id"] for stored in world.rows("auto")] == [key]


@simulated
async def test_with_queue_auto_id_both_halves_of_a_replace_are_queued(world):
    configure(world, "port", queue_auto_id=Patterns(["au*"]))
    world.create("auto", auto_id=True)
    assert (await world.call_with_rows("Insert", "auto", [row(None, v=1)])).IDs.int_id.data
    await outage(world)
    await delete(world, "id > 0", "auto")
    reply = await world.call_with_rows("Insert", "auto", [row(None, v=2)])
    assert (reply.insert_cnt, [*reply.IDs.int_id.data]) == (1, [])
    world.milvus.start()
    await world.drained()
    assert [stored["v"] for stored in world.rows("auto")] == [2]


@simulated
async def test_a_write_that_needs_milvus_is_not_sent_during_a_pause(world):
    world.create("auto", auto_id=True)
    await world.queue.commands.pause("auto", True)
    held = begin(world.call_with_rows("Insert", "auto", [row(None)]))
    await asyncio.sleep(MINUTE)
    assert not (held.done() or world.milvus.writes)
    await world.queue.commands.pause("auto", False)
    assert (await held).insert_cnt == len(world.rows("auto")) == 1


@simulated
async def test_a_write_that_needs_milvus_is_not_sent_while_a_refill_holds_the_gate(world):
    world.create("auto", auto_id=True)
    async with world.queue.gates.closed(["auto"]):
        held = begin(world.call_with_rows("Insert", "auto", [row(None)]))
        await asyncio.sleep(20)
        assert not (held.done() or world.milvus.writes)
    assert (await held).insert_cnt == 1


@pytest.mark.parametrize(
    ("rows", "options", "calls"),
    [
        (1, {}, ["Query"]),
        (300, {}, ["Upsert", "Query"]),
        (1, {"iterator": True, "limit": 5}, ["Upsert", "Query"]),
    ],
    ids=["a few rows are merged in", "many are delivered first", "and so for an iterator"],
)
@simulated
async def test_a_read_after_a_write_waits_for_no_linger(world, rows, options, calls):
    await world.upsert("a", row(0))
    await asyncio.sleep(1)
    before, began = len(world.milvus.calls), world.now()
    await world.call_with_rows("Upsert", "a", [row(1 + key) for key in range(rows)])
    found = await world.call(
        "Query",
        collection_name="a",
        expr="id < 2",
        output_fields=["id"],
        query_params=proto.pairs(**options),
    )
    assert found.fields_data[0].scalars.long_data.data == [0, 1]
    assert [call.method for call in world.milvus.calls[before:]] == calls
    assert world.now() - began < 0.015


@simulated
async def test_a_read_after_an_insert_shows_the_key_that_milvus_made(world):
    world.create("auto", auto_id=True)
    await world.write("auto", Op.INSERT, [row(None)])
    [found] = await world.query("auto", "x == 0")
    assert found["id"] == world.rows("auto")[0]["id"] > 0


@simulated
async def test_a_write_that_has_waited_is_sent_only_once_the_collection_is_confirmed(world):
    await world.queue.commands.pause("a", True)
    receipt = await world.upsert("a", row(1))
    await asyncio.sleep(1)
    world.model.drop("a")
    world.create("a")
    await world.queue.commands.pause("a", False)
    assert await world.query("a", "id > 0") == []
    assert world.fate(receipt) == "dead"


@simulated
async def test_a_delete_by_filter_that_milvus_sits_on_is_journaled_before_its_deadline(world):
    await world.upsert("a", row(1))
    await world.drained()
    on_writes(world, Trouble(delay_s=10, applied=False, answered=False))
    began = world.now()
    assert (await delete(world, "id > 0", timeout_s=3)).status.code == 0
    assert world.now() - began < 3 and world.state.pending == 1
    heal(world)
    await world.drained()
    assert world.rows("a") == []


@pytest.mark.parametrize("code", [Code.QUOTA, Code.INTERNAL])
@simulated
async def test_a_truncate_is_in_the_history_though_its_collection_was_hard_to_look_up(world, code):
    world.create("new")
    until = world.now() + 1
    world.milvus.trouble = lambda call: (
        call.method == "DescribeCollection" and world.now() < until and refusal(code)
    )
    assert not (await world.call("TruncateCollection", collection_name="new")).status.code
    assert [head[1:3] for _, head in world.disk.heads() if head[0] == THROUGH] == [
        ("new", Op.TRUNCATE)
    ]


@simulated
async def test_the_collections_that_a_call_names_are_found_for_every_method(world):
    for method in proto.METHODS:
        assert Call(method, b"", []).lanes() == []


@simulated
async def test_a_call_that_is_held_in_a_pause_goes_on_when_its_own_cause_passes(world):
    await world.queue.commands.pause("a", True)
    began = world.now()
    world.milvus.trouble = lambda call: (
        refusal(503) if call.method == "Query" and world.now() < began + 1 else None
    )
    assert not (await query(world, timeout_s=30)).status.code
    assert 1 < world.now() - began < 3


@pytest.mark.parametrize("method", ["LoadCollection", "CreateIndex"])
@simulated
async def test_steady_changes_to_one_collection_delay_no_lookup_of_another(world, method):
    async def change():
        while True:
            world.life.spawn(world.call(method, collection_name="a"))
            await asyncio.sleep(0.02)

    world.milvus.latency_s = lambda: 0.02
    changing = begin(change())
    await asyncio.sleep(1)
    world.create("c")
    for name in ("c", "a") if method == "LoadCollection" else ("c",):
        assert await world.queue.refresher.look_up(name, 0.5)
    changing.cancel()


@simulated
async def test_with_tokens_a_write_to_a_dropped_collection_is_refused_as_without(world):
    world.milvus.root_token = "root:secret"
    world.restart()
    request = rows_request("Upsert", "a", [row(2)], schema().to_dict()["fields"])
    await world.call("Upsert", request)
    await world.drained()
    world.model.call("DropCollection", proto.milvus.DropCollectionRequest(collection_name="a"))
    await world.call("Upsert", request)
    await asyncio.sleep(10)
    assert (await world.call("Upsert", request, 1)).status.code == 100


@simulated
async def test_a_crowd_of_held_calls_is_retried_no_more_often_than_a_few(world):
    await world.upsert("a", row(1))
    await world.drained()
    world.milvus.trouble = lambda call: refusal(503) if call.method == "Query" else None
    calls = [begin(query(world)) for _ in range(500)]
    await asyncio.sleep(20)
    world.milvus.calls.clear()
    await asyncio.sleep(10)
    assert sum(call.method == "Query" for call in world.milvus.calls) < 100 * 10
    heal(world)
    assert not any(reply.status.code for reply in await asyncio.gather(*calls))
