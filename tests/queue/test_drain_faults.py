"""What the drain makes of each way in which Milvus can fail, on virtual time."""

import asyncio
from itertools import pairwise

import pytest

from milvus_queue.core.errors import MilvusAway
from milvus_queue.core.ops import Write
from milvus_queue.queue.drain import passes as courier
from milvus_queue.queue.drain.blame import SUSPECT_S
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
    assert len(sizes) == 3 and max(sizes) <= courier.BATCH_BYTES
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
    assert world.rows("b") and "may still land" in world.queue.advice.hold("a").what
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
    await asyncio.sleep(2 * SUSPECT_S)
    await world.upsert("b", row(1))
    await asyncio.sleep(0.1)
    assert world.rows("b") and world.fate(held) == "pending"
    assert advice in world.queue.advice.hold("a").next_step
    assert world.queue.parts.link.circuit.state == "closed"
    assert len(world.milvus.writes) < 2 * SUSPECT_S
    with pytest.raises(MilvusAway):
        await world.query("a", "id == 1")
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
async def test_only_the_refused_row_is_parked_with_its_reason(world, code):
    refuse_bad_rows(world, code)
    async with one_run(world):
        receipts = [await world.upsert("a", row(k, text=BAD * (k == 2))) for k in (1, 2, 3)]
    fates = [await world.queue.wait(receipt.lane, receipt.seq, 1) for receipt in receipts]
    assert [fate for fate, _ in fates] == ["delivered", "dead", "delivered"]
    assert [fates[1][1]] == reasons(world) == [f"simulated (code {code})"]
    assert keys_in(world, "a") == [1, 3]
    assert world.queue.parts.link.circuit.state == "closed"


@pytest.mark.parametrize(
    "item", [7, {"x": 1}, row([1]), row(2, vector=None), row(2, x="1")], ids=str
)
@simulated
async def test_a_malformed_write_that_claims_to_be_checked_is_dead_and_stops_nothing(world, item):
    async with one_run(world):
        receipts = [await world.upsert("a", row(key)) for key in (1, 2, 3)]
        record = world.disk.records[receipts[1].seq]
        body = Write.unpack(record.body)._replace(items=[item]).pack()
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


@simulated
async def test_a_lone_row_with_an_unexplained_error_is_parked_after_a_minute(world):
    refuse_bad_rows(world, Code.UNTYPED)
    receipt = await world.upsert("a", row(1, text=BAD))
    await asyncio.sleep(SUSPECT_S - 1)
    assert world.fate(receipt) == "pending"
    await world.drained(within_s=5)
    assert world.fate(receipt) == "dead"


@simulated
async def test_a_lone_row_is_not_blamed_while_reads_fail_too(world):
    failing = ("Upsert", "Query")
    world.milvus.trouble = lambda call: call.method in failing and refusal(Code.UNTYPED)
    receipt = await world.upsert("a", row(1))
    await asyncio.sleep(3 * SUSPECT_S)
    heal(world)
    await world.drained()
    assert world.fate(receipt) == "delivered"


@simulated
async def test_an_outage_between_two_unexplained_errors_does_not_count_toward_the_minute(world):
    on_writes(world, refusal(Code.UNTYPED), times=4)
    receipt = await world.upsert("a", row(1))
    await world.until(lambda: world.state.counters.failed)
    await outage(world)
    await asyncio.sleep(2 * SUSPECT_S)
    world.milvus.state = "up"
    await world.drained()
    assert world.fate(receipt) == "delivered"


@pytest.mark.parametrize("rows", [2, 200])
@simulated
async def test_when_every_row_fails_unexplained_none_is_blamed(world, rows):
    on_writes(world, refusal(Code.UNTYPED))
    await world.upsert("a", *map(row, range(rows)))
    await asyncio.sleep(1.5 * SUSPECT_S)
    assert "every row fails" in world.queue.advice.hold("a").what
    heal(world)
    await world.drained()
    assert (len(world.rows("a")), world.state.dead) == (rows, 0)


@simulated
async def test_a_milvus_that_starts_to_fail_part_way_through_a_run_gets_no_row_blamed(world):
    world.milvus.trouble = lambda call: (
        call.is_write and len(world.milvus.writes) != 2 and refusal(Code.UNTYPED)
    )
    await world.upsert("a", *map(row, range(8)))
    await asyncio.sleep(1.5 * SUSPECT_S)
    assert (len(world.rows("a")), world.state.dead) == (4, 0)
