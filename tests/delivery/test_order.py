"""Sequences of writes that simpler designs get wrong."""

import asyncio
from itertools import count

import pytest

from milvus_queue.core import records
from milvus_queue.core.errors import OutcomeUnknown, QueueFull
from milvus_queue.core.ops import Op
from milvus_queue.delivery import runs as run
from tests.simulation.milvus import LOST_REPLY, Trouble, refusal
from tests.simulation.oracle import END
from tests.simulation.setups import BAD, on_writes, one_run, outage, refuse_bad_rows, sent
from tests.simulation.world import Crashed, row, simulated
from tests.support.model import Code

APPEND = {"field_ops": {"list": "ARRAY_APPEND"}}


@simulated
async def test_upsert_delete_upsert_leaves_the_row_and_no_request_repeats_a_key(world):
    async with one_run(world):
        await world.upsert("a", row(1, x=1), row(2), row(3, x=1), row(3, x=2))
        await world.delete("a", 1, 2)
        await world.upsert("a", row(1, x=2))
    await world.drained()
    assert world.rows("a") == [row(1, x=2), row(3, x=2)]
    assert sent(world) == [("Upsert", [1, 3]), ("Delete", [2])]
    assert (world.state.counters.delivered, world.state.counters.coalesced) == (7, 4)


@simulated
async def test_a_failed_write_is_never_retried_after_a_newer_one(world):
    on_writes(world, refusal(Code.INTERNAL), times=3)
    await world.upsert("a", row(1, x=1))
    await world.until(lambda: world.milvus.writes)
    await world.upsert("a", row(1, x=2))
    await asyncio.sleep(60)
    assert world.rows("a") == [row(1, x=2)]


@simulated
async def test_a_good_upsert_lands_though_a_refused_one_was_folded_over_it(world):
    refuse_bad_rows(world)
    async with one_run(world):
        good = await world.upsert("a", row(1, x=1))
        bad = await world.upsert("a", row(1, x=2, text=BAD))
        later = await world.update("a", {"id": 1, "mood": "calm"})
    await world.drained()
    assert world.rows("a") == [row(1, x=1, mood="calm")]
    assert [*map(world.fate, (good, bad, later))] == ["delivered", "dead", "delivered"]


@simulated
async def test_a_row_upserted_into_a_partition_after_a_delete_from_all_stays(world):
    world.create("parted", partitions=["p"])
    async with one_run(world):
        await world.upsert("parted", row(1, x=0))
        await world.upsert("parted", row(1, x=1), partition="p")
        await world.delete("parted", 1)
        await world.upsert("parted", row(1, x=2), partition="p")
    await world.drained()
    assert world.model.rows_by_partition("parted") == {"_default": [], "p": [row(1, x=2)]}


@pytest.mark.parametrize("step", range(16))
@simulated
async def test_a_crash_never_repeats_a_filter_delete_after_a_later_update(world, step):
    await world.upsert("a", row(1, x=1), row(2, x=2))
    await world.drained()
    async with one_run(world):
        await world.delete_where("a", "x == 2")
        await world.update("a", {"id": 1, "x": 2})
    steps = count()
    world.die_when(lambda: next(steps) == step)
    await world.until(lambda: world.life.over)
    world.restart()
    await world.drained()
    assert world.rows("a") == [row(1, x=2)]


@simulated
async def test_a_key_that_is_rewritten_without_pause_is_delivered_and_starves_no_other(world):
    on_writes(world, Trouble(delay_s=0.05))
    for x in range(500):
        await world.upsert("a", row(1, x=x))
        if x == 250:
            await world.upsert("a", row(2))
        await asyncio.sleep(0.002)
    hot, other = world.rows("a")
    assert hot["x"] > 400 and other == row(2)
    assert len(world.milvus.writes) < 50


@simulated
async def test_a_resend_after_a_crash_gets_the_first_receipt_and_is_applied_once(world):
    await world.upsert("a", row(1))
    await world.drained()
    end, call = world.disk.end, {"session": b"s", "call": 7, **APPEND}
    world.die_when(lambda: world.disk.end > end)
    with pytest.raises(Crashed):
        await world.update("a", {"id": 1, "list": [5]}, **call)
    assert (await world.update("a", {"id": 1, "list": [5]}, **call)).seq == end
    await world.drained()
    assert world.rows("a") == [row(1, list=[5])]


@simulated
async def test_a_resend_of_a_journaled_write_is_not_refused_for_a_full_disk(world):
    call = {"session": b"s", "call": 7}
    await world.upsert("a", row(1))
    await world.drained()
    world.disk.commit_trouble, world.disk.reread_fails = lambda _: "landed", lambda: True
    with pytest.raises(OutcomeUnknown):
        await world.upsert("a", row(2), **call)
    world.disk.commit_trouble, world.disk.reread_fails = lambda _: "full", lambda: False
    resend, other = await asyncio.gather(
        world.upsert("a", row(2), **call), world.upsert("a", row(3)), return_exceptions=True
    )
    assert isinstance(other, QueueFull)
    assert world.fate(resend) == "pending"


@simulated
async def test_an_update_of_an_unknown_key_does_nothing_and_is_delivered(world):
    receipt = await world.update("a", row(1))
    await world.drained()
    assert (world.fate(receipt), world.rows("a")) == ("delivered", [])


@simulated
async def test_a_partial_upsert_of_an_unknown_key_is_inserted_only_if_complete(world):
    async with one_run(world):
        partial = await world.write("a", Op.PARTIAL_UPSERT, [{"id": 1, "x": 1}])
        await world.write("a", Op.PARTIAL_UPSERT, [row(1, x=2)])
    await world.drained()
    assert (world.fate(partial), world.rows("a")) == ("dead", [row(1, x=2)])


@simulated
async def test_an_insert_whose_reply_is_lost_is_repeated_and_leaves_one_row(world):
    on_writes(world, LOST_REPLY, times=1)
    await world.write("a", Op.INSERT, [row(1)])
    await world.drained()
    assert (sent(world), world.rows("a")) == ([("Upsert", [1])] * 2, [row(1)])


@simulated
async def test_a_crash_before_delivery_is_recorded_repeats_one_run_and_sends_no_delete(
    world, monkeypatch
):
    monkeypatch.setattr(run, "RUN_ROWS", 2)
    async with one_run(world):
        for x, key in enumerate([1, 2, 3, 1, 4]):
            await world.upsert("a", row(key, x=x))
    world.die_when(lambda: len(world.rows("a")) == 3)
    await world.until(lambda: world.life.over)
    world.restart()
    await world.drained()
    assert sent(world) == [("Upsert", keys) for keys in ([1, 2], [3, 1], [3, 1], [4])]
    assert world.rows("a")[0] == row(1, x=3)


@pytest.mark.parametrize("crash", [False, True])
@simulated
async def test_auto_id_rows_with_an_unknown_outcome_are_in_doubt_and_never_duplicated(world, crash):
    world.create("auto", auto_id=True)
    on_writes(world, LOST_REPLY)
    receipt = await world.write("auto", Op.INSERT, [row(None)])
    if crash:
        world.die_when(lambda: world.milvus.writes)
        on_writes(world, Trouble())
        await world.until(lambda: world.life.over)
        world.restart()
    await world.drained()
    assert len(world.rows("auto")) == len(world.milvus.writes) == 1
    assert world.queue.dead.show(receipt.seq)["in_doubt"]


@simulated
async def test_auto_id_writes_share_a_request_and_only_the_refused_one_is_dead(world):
    world.create("auto", auto_id=True)
    refuse_bad_rows(world)
    async with one_run(world):
        receipts = [
            await world.write("auto", Op.INSERT, [row(None, text=text)]) for text in ("1", BAD, "2")
        ]
    await world.drained()
    assert world.milvus.writes[0].request.num_rows == 3
    assert [*map(world.fate, receipts)] == ["delivered", "dead", "delivered"]
    assert [found["text"] for found in world.rows("auto")] == ["1", "2"]


@simulated
async def test_a_failed_commit_that_ended_a_timed_out_pass_does_not_cut_its_quiet_time(world):
    await world.upsert("a", row(1))
    await world.drained()
    on_writes(world, Trouble(delay_s=25), times=1)
    rereads = count()
    world.disk.reread_fails = lambda: next(rereads) == 0
    world.disk.commit_trouble = lambda heads: heads[0][0] == END and heads[0][4] and "landed"
    await world.update("a", {"id": 1, "list": [5]}, **APPEND)
    await world.upsert("a", row(1, x=2))
    await asyncio.sleep(60)
    assert world.rows("a") == [row(1, x=2)]


@simulated
async def test_a_read_at_the_moment_that_a_delivery_is_recorded_sees_it(world):
    await world.upsert("a", row(1, x=1))
    await world.drained()
    await world.upsert("a", row(1, x=2))
    guarantees = []
    sender = world.queue.senders.of("a")
    world.queue.ledger.effects.append(lambda *_: guarantees.append(sender.delivered.timestamp))
    await world.drained()
    assert guarantees[-1] == world.model.last_timestamp
    assert await world.query("a", "id == 1") == [row(1, x=2)]


async def write_under_both_names(world):
    """In an outage, and before the daemon has heard of the alias."""
    await outage(world)
    world.model.databases["default"].aliases["nick"] = world.model.collection("a")
    for x, name in enumerate(["a", "nick", "a"]):
        await world.upsert(name, row(1, x=x))


@simulated
async def test_writes_under_an_alias_keep_their_place_even_if_it_cannot_be_looked_up(world):
    await write_under_both_names(world)
    world.milvus.trouble = lambda call: b"nick" in call.payload and refusal(Code.RATE_LIMIT)
    world.milvus.state = "up"
    await asyncio.sleep(10)
    assert (world.rows("a"), world.state.pending) == ([row(1, x=2)], 0)


@simulated
async def test_an_alias_and_its_collection_never_wait_for_each_other(world):
    await write_under_both_names(world)
    for lane in ("a", "nick"):
        await world.queue.committer.record(records.End(lane, late=True))
    world.milvus.state = "up"
    await world.drained()
    assert world.rows("a") == [row(1, x=2)]


@simulated
async def test_a_pause_under_an_unknown_alias_holds_the_collection_until_either_resumes(world):
    await write_under_both_names(world)
    await world.queue.commands.pause("nick", True)
    world.milvus.state = "up"
    await asyncio.sleep(10)
    assert not world.milvus.writes
    await world.queue.commands.pause("a", False)
    await world.drained()


@simulated
async def test_lanes_that_are_waited_on_do_not_starve_one_that_is_not(world):
    async def write_and_wait(name):
        while True:
            seq = (await world.upsert(name, row(1))).seq
            await world.ask(lambda queue, seq=seq: queue.commands.wait(name, seq, 60))

    on_writes(world, Trouble(delay_s=0.05))
    names = [f"busy{number}" for number in range(3 * world.settings.drain.concurrency)]
    for name in names:
        world.create(name)
    await world.upsert("a", row(1), row(2))
    await world.delete("a", 2)
    for x in range(10, 15):  # each filter delete takes a pass of its own
        last = await world.write("a", Op.FILTER_DELETE, [f"x == {x}"])
    busy = [asyncio.create_task(write_and_wait(name)) for name in names]

    await world.until(lambda: world.state.fate("a", last.seq)[0] == "delivered", within_s=5)

    for task in busy:
        task.cancel()


def tenants(world):
    return sorted((found["x"], found["text"]) for found in world.rows("tenants"))


@pytest.mark.parametrize("lost_replies", [0, 1, 2])
@pytest.mark.parametrize("together", [False, True])
@simulated
async def test_an_insert_never_removes_another_tenants_row(world, together, lost_replies):
    world.create("tenants", tenant=True)
    rows = [row(1, x=1, text="old"), row(1, x=1, text="new"), row(1, x=2, text="other", red=0.1)]
    for some in [rows] if together else [[one] for one in rows]:
        on_writes(world, LOST_REPLY, times=lost_replies)
        await world.write("tenants", Op.INSERT, some)
        await world.drained()
    assert tenants(world) == [(1, "new"), (2, "other")]


@simulated
async def test_tenants_inserts_need_no_loaded_collection(world):
    world.create("tenants", tenant=True)
    world.model.collection("tenants").loaded = False
    for x in (1, 2):
        await world.write("tenants", Op.INSERT, [row(1, x=x)])
    await world.drained(within_s=1)
    assert tenants(world) == [(1, ""), (2, "")]
