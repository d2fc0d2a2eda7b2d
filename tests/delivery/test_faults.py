"""What the drain makes of each way in which Milvus can fail, on virtual time."""

import asyncio
from itertools import pairwise

import pytest
from pymilvus.grpc_gen.milvus_pb2 import RenameCollectionRequest

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.ops import Op
from milvus_queue.delivery.progress import BATCH_BYTES
from milvus_queue.store.bodies import decode
from tests.simulation.milvus import Trouble, refusal
from tests.simulation.setups import (
    BAD,
    heal,
    keys_in,
    on_writes,
    one_run,
    outage,
    reasons,
    refuse_bad_rows,
    sent,
)
from tests.simulation.world import row, simulated
from tests.support.model import Code

FORBIDDEN = 1400
MINUTE = 60


# Lanes and batches


@simulated
async def test_eight_lanes_send_at_once_and_no_more(world):
    names = [f"c{number}" for number in range(12)]
    on_writes(world, Trouble(delay_s=1))
    async with one_run(world):
        for name in names:
            world.create(name)
            await world.upsert(name, row(1))
    await asyncio.sleep(0.5)
    assert len(world.milvus.in_flight) == 8
    await world.drained()
    assert all(map(world.rows, names))


@simulated
async def test_batches_are_sized_in_bytes_and_go_one_at_a_time(world):
    rows = [row(key, note="n" * 50_000) for key in range(150)]
    await world.upsert("a", *rows)
    await world.drained()
    sizes = [len(call.payload) for call in world.milvus.writes]
    assert len(sizes) == 3 and max(sizes) <= BATCH_BYTES
    assert world.rows("a") == rows


@simulated
async def test_a_milvus_too_slow_for_a_whole_batch_gets_smaller_ones(world):
    world.milvus.trouble = lambda call: Trouble(delay_s=16) if len(call.payload) > 3e5 else None
    await world.upsert("a", *(row(key, note="n" * 50_000) for key in range(10)))
    await world.drained()
    assert keys_in(world, "a") == [*range(10)]


# Calls that time out


@simulated
async def test_a_call_that_lands_late_cannot_land_on_a_newer_write(world):
    on_writes(world, Trouble(delay_s=29), times=1)
    await world.upsert("a", row(1, x=1))
    await asyncio.sleep(20)
    await world.upsert("a", row(1, x=2))
    await world.upsert("b", row(1))
    await asyncio.sleep(1)
    assert world.rows("b") and "may still land" in world.queue.advice.holdup("a").what
    await world.drained()
    assert world.rows("a") == [row(1, x=2)]


@pytest.mark.parametrize("restart", [False, True])
@simulated
async def test_the_quiet_time_counts_only_while_milvus_answers_probes(world, restart):
    on_writes(world, Trouble(delay_s=16), times=1)
    await world.upsert("a", row(1))
    await asyncio.sleep(10)
    world.milvus.state = "silent"
    await asyncio.sleep(100)
    if restart:
        world.restart()
    world.milvus.state, back_at = "up", world.now()
    await world.drained()
    assert 15 <= world.milvus.writes[1].at - back_at < 19


# Not now


@pytest.mark.parametrize("code", [Code.RATE_LIMIT, Code.QUOTA])
@simulated
async def test_a_limit_is_met_with_back_off_and_makes_no_dead_letter(world, code):
    on_writes(world, refusal(code), times=5)
    await world.upsert("a", row(1), row(2))
    await world.drained()
    gaps = [later.at - call.at for call, later in pairwise(world.milvus.writes)]
    assert sent(world) == [("Upsert", [1, 2])] * 6
    assert gaps[-1] > 4 * gaps[0]
    assert (keys_in(world, "a"), world.state.dead) == ([1, 2], 0)


@simulated
async def test_a_run_finishes_under_a_limit_that_never_lets_two_batches_through(world):
    world.milvus.trouble = lambda call: (
        call.is_write and len(world.milvus.writes) % 2 == 0 and refusal(Code.RATE_LIMIT)
    )
    await world.upsert("a", *(row(key, note="n" * 50_000) for key in range(150)))
    await world.drained(within_s=10)
    assert len(world.rows("a")) == 150


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        (Code.INTERNAL, "Milvus's log"),
        (Code.NOT_LOADED, "Load the collection"),
        (Code.NO_COLLECTION, "Create it"),
        (FORBIDDEN, "the right to write"),
    ],
)
@simulated
async def test_a_failing_collection_keeps_its_writes_says_why_and_holds_no_other(
    world, code, advice
):
    on_writes(world, refusal(code), collection="a")
    held = await world.upsert("a", row(1))
    await asyncio.sleep(2 * MINUTE)
    await world.upsert("b", row(1))
    await asyncio.sleep(0.1)
    assert world.rows("b") and world.fate(held) == "pending"
    assert advice in world.queue.advice.holdup("a").next_step
    assert world.queue.link.circuit.state == "closed"
    assert len(world.milvus.writes) < 2 * MINUTE
    assert await world.query("a", "id == 1") == [row(1)] and not world.rows("a")
    heal(world)
    await world.drained(within_s=3)


@simulated
async def test_a_refused_listing_of_partitions_does_not_make_a_write_dead(world):
    await outage(world)
    world.create("new", partitions=["p"])
    await world.upsert("new", row(1), partition="p")
    missing = await world.upsert("new", row(2), partition="q")
    world.milvus.trouble = lambda call: call.method == "ShowPartitions" and refusal(Code.RATE_LIMIT)
    world.milvus.state = "up"
    await asyncio.sleep(10)
    heal(world)
    await world.drained()
    assert (world.rows("new", "p"), world.fate(missing)) == ([row(1)], "dead")


# Rows at fault


@pytest.mark.parametrize("code", [Code.INVALID, Code.UNTYPED])
@simulated
async def test_only_the_refused_row_is_dead_with_its_reason(world, code):
    refuse_bad_rows(world, code)
    async with one_run(world):
        receipts = [await world.upsert("a", row(k, text=BAD * (k == 2))) for k in (1, 2, 3)]
    fates = [await world.queue.commands.wait(receipt.lane, receipt.seq, 1) for receipt in receipts]
    assert [fate for fate, _ in fates] == ["delivered", "dead", "delivered"]
    assert [fates[1][1]] == reasons(world) == [f"simulated (code {code})"]
    assert keys_in(world, "a") == [1, 3]
    assert world.queue.link.circuit.state == "closed"


@pytest.mark.parametrize(
    "item", [7, {"x": 1}, row([1]), row(2, vector=None), row(2, x="1")], ids=str
)
@simulated
async def test_a_malformed_write_that_claims_to_be_checked_is_dead_and_stops_nothing(world, item):
    async with one_run(world):
        receipts = [await world.upsert("a", row(key)) for key in (1, 2, 3)]
        record = world.disk.records[receipts[1].seq]
        body = decode(record.body)._replace(items=[item]).pack()
        world.disk.records[record.seq] = record._replace(body=body)
    await world.drained()
    assert [*map(world.fate, receipts)] == ["delivered", "dead", "delivered"]
    assert keys_in(world, "a") == [1, 3]


@simulated
async def test_one_bad_row_in_a_thousand_is_found_by_halving(world):
    refuse_bad_rows(world)
    receipt = await world.upsert("a", *(row(k, text=BAD * (k == 700)) for k in range(1000)))
    await world.drained()
    assert world.state.letters[receipt.seq].rows == (700,)
    assert len(world.rows("a")) == 999 and len(world.milvus.writes) <= 21


UNEXPLAINED = [Code.UNTYPED, Code.INTERNAL, 1001, 2000, 2400, 31337]


@pytest.mark.parametrize("code", UNEXPLAINED)
@simulated
async def test_time_alone_never_makes_a_row_dead(world, code):
    """As when an embedding provider is down: rows fail, while reads and deletes work."""
    world.milvus.trouble = lambda call: call.method == "Upsert" and refusal(code)
    receipt = await world.upsert("a", row(1))
    await world.delete("a", 2)
    await asyncio.sleep(10 * MINUTE)
    heal(world)
    await world.drained()
    assert world.fate(receipt) == "delivered"


@pytest.mark.parametrize("behind_a_filter_delete", [False, True])
@pytest.mark.parametrize("code", UNEXPLAINED)
@simulated
async def test_a_good_row_behind_a_bad_one_lands_within_ten_seconds(
    world, code, behind_a_filter_delete
):
    refuse_bad_rows(world, code)
    bad = await world.upsert("a", row(1, text=BAD))
    await asyncio.sleep(MINUTE)
    if behind_a_filter_delete:
        await world.delete_where("a", "x == 0")
    await world.upsert("a", row(2))
    await world.drained(within_s=10)
    assert (world.fate(bad), keys_in(world, "a")) == ("dead", [2])


@simulated
async def test_a_canary_never_makes_an_earlier_filter_delete_another_partitions_row(world):
    world.create("split", partitions=["p"])
    await world.upsert("split", row(2, x=0))
    await world.drained()
    refuse_bad_rows(world, Code.UNTYPED)
    await world.upsert("split", row(1, text=BAD))
    await world.delete_where("split", "x == 7")
    await world.upsert("split", row(2, x=7), row(3), partition="p")
    await world.drained(within_s=10)
    assert world.rows("split", "_default") == [row(2, x=0)]
    assert world.rows("split", "p") == [row(2, x=7), row(3)]


@pytest.mark.parametrize("code", UNEXPLAINED)
@simulated
async def test_a_filter_that_milvus_keeps_refusing_is_dead_within_ten_seconds(world, code):
    await world.upsert("a", row(1))
    world.milvus.trouble = lambda call: (
        call.is_write and BAD.encode() in call.payload and refusal(code)
    )
    bad = await world.delete_where("a", f"text == '{BAD}'")
    await world.drained(within_s=10)
    assert (world.fate(bad), keys_in(world, "a")) == ("dead", [1])


@simulated
async def test_deletes_are_kept_while_no_delete_lands(world):
    await world.upsert("a", row(1), row(2, x=2))
    await world.drained()
    on_writes(world, refusal(Code.UNTYPED))
    await world.delete_where("a", "x == 2")
    await world.delete("a", 1)
    await asyncio.sleep(10 * MINUTE)
    heal(world)
    await world.drained()
    assert (world.rows("a"), world.state.dead) == ([], 0)


@simulated
async def test_a_server_that_fails_half_its_writes_at_random_gets_no_row_blamed(world):
    world.milvus.trouble = lambda c: (
        c.is_write and world.rng.random() < 0.5 and refusal(Code.UNTYPED)
    )
    for first in range(0, 400, 8):
        await world.upsert("a", *map(row, range(first, first + 8)))
        await world.drained()
    assert (len(world.rows("a")), world.state.dead) == (400, 0)


@simulated
async def test_auto_id_rows_outlast_a_provider_and_only_the_one_it_refuses_is_dead(world):
    world.create("auto", auto_id=True)
    on_writes(world, refusal(2400))
    for text in (BAD, "1", "2"):
        await world.write("auto", Op.INSERT, [row(None, text=text)])
    await asyncio.sleep(MINUTE)
    assert world.state.dead == 0
    refuse_bad_rows(world, 2400)
    await world.drained(within_s=10)
    assert ([found["text"] for found in world.rows("auto")], world.state.dead) == (["1", "2"], 1)


@simulated
async def test_a_write_to_a_partition_that_was_dropped_is_dead_and_holds_up_no_other(world):
    world.create("parted", partitions=["p"])
    async with one_run(world):
        lost = await world.upsert("parted", row(1), partition="p")
        await world.upsert("parted", row(2))
        world.model.collection("parted").partitions.remove("p")
    await world.drained(within_s=10)
    assert (world.fate(lost), keys_in(world, "parted")) == ("dead", [2])


@pytest.mark.parametrize("owes", [True, False], ids=["a bucket that can owe", "one that cannot"])
@simulated
async def test_a_backlog_drains_at_about_the_rate_of_a_limit(world, owes):
    rate, bucket, filled_at = 30_000, 30_000, world.now()

    def limit(call):
        nonlocal bucket, filled_at
        bucket, filled_at = min(bucket + (world.now() - filled_at) * rate, rate), world.now()
        if call.is_write and bucket < (0 if owes else len(call.payload)):
            return refusal(Code.RATE_LIMIT)
        bucket -= len(call.payload) * call.is_write
        return None

    world.milvus.trouble = limit
    await world.upsert("a", *(row(key, note="n" * 3000) for key in range(1200)))
    await world.drained(within_s=(1.2 if owes else 2) * 1200 * 3000 / rate)
    assert len(world.rows("a")) == 1200


@pytest.mark.parametrize("gone_for_s", [0, 3])
@simulated
async def test_a_collection_made_anew_in_mid_pass_gets_none_of_the_old_rows(world, gone_for_s):
    on_writes(world, Trouble(delay_s=1))
    await world.upsert("a", *(row(key, note="n" * 50_000) for key in range(100)))
    await world.delete("a", 1000)
    await world.until(lambda: world.rows("a"), every_s=0.0001)
    world.model.drop("a")
    await asyncio.sleep(gone_for_s)
    world.create("a")
    await world.drained()
    assert (world.rows("a"), world.state.dead) == ([], 101)


@pytest.mark.parametrize("version", ["pkg/v2.5.5", "master-20270101-abc"])
@simulated
async def test_an_update_is_never_sent_to_a_server_that_would_null_the_other_fields(world, version):
    await world.upsert("a", row(1, text="kept"))
    await world.drained()
    await outage(world)
    queued = await world.update("a", {"id": 1, "x": 5})
    world.model.version, world.milvus.state = version, "up"
    await world.drained()
    with pytest.raises(InvalidWrite, match=r"needs Milvus 2\.6\.2"):
        await world.update("a", {"id": 1, "x": 5})
    assert (world.fate(queued), world.rows("a")) == ("dead", [row(1, text="kept")])


@simulated
async def test_a_reply_that_cannot_be_decoded_fails_only_its_call(world, monkeypatch):
    answer, garbled = world.milvus.answer, iter(range(20))

    async def garbling(*call):
        reply = await answer(*call)
        return reply if next(garbled, None) is None else b"\xff\xff"

    monkeypatch.setattr(world.milvus, "answer", garbling)
    await world.upsert("a", row(1))
    await world.drained()
    assert world.rows("a") == [row(1)]


@pytest.mark.parametrize("rows", [2, 200])
@simulated
async def test_when_every_row_fails_unexplained_none_is_blamed(world, rows):
    on_writes(world, refusal(Code.UNTYPED))
    await world.upsert("a", *map(row, range(rows)))
    await asyncio.sleep(1.5 * MINUTE)
    assert "no write like it lands" in world.queue.advice.holdup("a").what
    heal(world)
    await world.drained()
    assert (len(world.rows("a")), world.state.dead) == (rows, 0)


@simulated
async def test_a_milvus_that_starts_to_fail_part_way_through_a_run_gets_no_row_blamed(world):
    world.milvus.trouble = lambda call: (
        call.is_write and len(world.milvus.writes) != 2 and refusal(Code.UNTYPED)
    )
    await world.upsert("a", *map(row, range(8)))
    await asyncio.sleep(1.5 * MINUTE)
    assert (len(world.rows("a")), world.state.dead) == (4, 0)


@simulated
async def test_a_pending_write_does_not_reach_an_older_collection_that_took_over_its_name(world):
    await world.upsert("a", row(0))
    await world.drained()
    await outage(world)
    receipt = await world.upsert("a", row(1))
    for old, new in (("a", "previous"), ("b", "a")):
        world.model.call("RenameCollection", RenameCollectionRequest(oldName=old, newName=new))
    await asyncio.sleep(5)
    world.milvus.start()
    await world.drained()
    assert (world.fate(receipt), world.rows("a")) == ("dead", [])
    assert "has taken the name a" in reasons(world)[0]
