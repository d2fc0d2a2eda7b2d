"""Retrying and dropping dead letters, on virtual time."""

import asyncio

import pytest

from milvus_queue.core import settings
from milvus_queue.core.errors import InvalidRequest, QueueFull
from milvus_queue.core.ops import Op
from tests.simulation.milvus import LOST_REPLY, refusal
from tests.simulation.setups import BAD, heal, on_writes, outage, refuse_bad_rows
from tests.simulation.world import row, simulated
from tests.support.model import Code


async def dead_letter(world, name="a"):
    """Row 1 is dead and row 2 is delivered. Milvus would take row 1 now."""
    refuse_bad_rows(world)
    receipt = await world.upsert(name, row(1, text=BAD), row(2))
    world.milvus.state = "up"
    await world.drained()
    heal(world)
    return receipt


async def retry(world, force=False):
    report = await world.queue.dead.retry(None, force)
    await world.drained()
    return report


@simulated
async def test_a_retry_sends_only_the_dead_rows_and_the_receipt_follows_it(world):
    receipt = await dead_letter(world)
    await world.upsert("a", row(2, x=5))
    world.restart()
    assert await retry(world) == {"retried": [receipt.seq], "skipped": {}}
    assert world.rows("a") == [row(1, text=BAD), row(2, x=5)]
    assert (world.fate(receipt), world.state.dead) == ("delivered", 0)


async def prune_after_a_write(world):
    for _ in range(2):
        world.skip(1800)
        await world.upsert("b", row(9))
        await world.drained()
    world.disk.prune(world.state.needed(before=world.disk.end))


@pytest.mark.parametrize(
    ("since", "why"),
    [
        (lambda world: world.upsert("a", row(1, x=5)), "key 1 was written again"),
        (lambda world: world.delete("a", 1), "key 1 was written again"),
        (lambda world: world.delete_where("a", "x == 7"), "could revive a row"),
        (prune_after_a_write, "pruned"),
    ],
    ids=["upsert", "delete", "barrier", "prune"],
)
@simulated
async def test_a_retry_that_could_undo_something_newer_takes_force(world, since, why):
    receipt = await dead_letter(world)
    await since(world)
    assert why in (await retry(world))["skipped"][receipt.seq]
    assert row(1, text=BAD) not in world.rows("a")
    await retry(world, force=True)
    assert row(1, text=BAD) in world.rows("a")


@simulated
async def test_a_dead_filter_delete_takes_force(world):
    on_writes(world, refusal(Code.INVALID), times=1)
    receipt = await world.delete_where("a", "x == 0")
    await world.drained()
    assert "filter delete" in (await retry(world))["skipped"][receipt.seq]


@simulated
async def test_a_letter_in_doubt_takes_force(world):
    world.create("auto", auto_id=True)
    on_writes(world, LOST_REPLY, times=1)
    receipt = await world.write("auto", Op.INSERT, [row(None)])
    await world.drained()
    assert "may have landed" in (await retry(world))["skipped"][receipt.seq]
    assert len(world.rows("auto")) == 1


@simulated
async def test_a_write_that_arrives_during_a_retry_is_not_overwritten_by_it(world):
    await dead_letter(world)
    retrying = asyncio.create_task(retry(world))
    while not world.queue.parts.gates.users:
        await asyncio.sleep(0)
    await world.upsert("a", row(1, x=5))
    await retrying
    await world.drained()
    assert world.rows("a")[0] == row(1, x=5)


@pytest.mark.parametrize("head_start", range(6))
@simulated
async def test_a_letter_is_retried_or_dropped_but_never_both(world, head_start):
    receipt = await dead_letter(world)
    retrying = asyncio.create_task(retry(world))
    for _ in range(head_start):
        await asyncio.sleep(0)
    dropped = await world.queue.dead.drop(None)
    assert dropped + (await retrying)["retried"] == [receipt.seq]
    assert len(world.rows("a")) == (1 if dropped else 2)


@simulated
async def test_the_receipt_of_a_write_to_an_alias_is_pending_while_its_retry_is(world):
    await outage(world)
    world.create("real", alias="nick")
    receipt = await dead_letter(world, "nick")
    await world.queue.pause(None, True)
    await world.queue.dead.retry(None, False)
    assert world.fate(receipt) == "pending"


@simulated
async def test_dead_rows_count_toward_the_cap_until_they_are_dropped(world):
    receipt = await dead_letter(world)
    world.queue.parts.live.now = settings.Settings(queue=settings.Queue(max_pending=1))
    with pytest.raises(QueueFull, match="1 dead"):
        await world.upsert("a", row(3))
    await world.queue.dead.drop([receipt.seq])
    await world.upsert("a", row(3))
    assert world.fate(receipt) == "cleared"


@simulated
async def test_a_letter_whose_segment_is_gone_can_be_shown_and_is_not_retried(world):
    receipt = await dead_letter(world)
    del world.disk.records[receipt.seq]
    assert world.queue.dead.show(receipt.seq)["writes"] == []
    assert list((await retry(world, force=True))["skipped"]) == [receipt.seq]


@simulated
async def test_an_unknown_id_is_named_and_nothing_is_dropped(world):
    receipt = await dead_letter(world)
    with pytest.raises(InvalidRequest, match="no dead letter 999"):
        await world.queue.dead.drop([receipt.seq, 999])
    assert world.fate(receipt) == "dead"
