"""Retrying and dropping dead letters, on virtual time."""

import asyncio
import random
from contextlib import suppress

import pytest

from milvus_queue.core import settings
from milvus_queue.core.errors import InvalidRequest, InvalidWrite, QueueFull
from milvus_queue.core.ops import Op
from tests.simulation.milvus import LOST_REPLY, refusal
from tests.simulation.setups import BAD, heal, on_writes, one_run, outage, refuse_bad_rows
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
    assert await retry(world) == {"retried": [receipt.seq], "skipped": {}, "superseded": 0}
    assert world.rows("a") == [row(1, text=BAD), row(2, x=5)]
    assert (world.fate(receipt), world.state.dead) == ("delivered", 0)


async def prune_after_a_write(world):
    for _ in range(2):
        world.skip(1800)
        await world.upsert("b", row(9))
        await world.drained()
    world.disk.prune(world.state.needed(before=world.disk.end))


@pytest.mark.parametrize(
    ("since", "expected"),
    [
        (lambda world: world.upsert("a", row(1, x=5)), [row(1, x=5), row(3, text=BAD)]),
        (lambda world: world.delete("a", 1), [row(3, text=BAD)]),
        (lambda w: w.update("a", {"id": 1, "x": 5}), [row(1, x=5, text=BAD), row(3, text=BAD)]),
        (lambda world: world.delete_where("a", "id < 2"), [row(3, text=BAD)]),
        (lambda world: world.call("TruncateCollection", collection_name="a"), []),
    ],
    ids=["upsert", "delete", "update", "filter delete", "truncate"],
)
@simulated
async def test_a_retry_gives_what_the_first_order_would_have_row_by_row(world, since, expected):
    refuse_bad_rows(world)
    receipt = await world.upsert("a", row(1, text=BAD), row(3, text=BAD))
    await world.drained()
    heal(world)
    await since(world)
    assert (await retry(world))["skipped"] == {}
    assert (world.rows("a"), world.fate(receipt), world.state.dead) == (expected, "delivered", 0)


@simulated
async def test_a_drop_supersedes_a_dead_letter_and_a_rename_takes_it_along(world):
    await dead_letter(world, "a")
    await dead_letter(world, "b")
    await world.call("DropCollection", collection_name="a")
    await world.call("RenameCollection", oldName="b", newName="c")
    world.create("a")
    report = await retry(world)
    assert (report["superseded"], report["skipped"]) == (1, {})
    assert (world.rows("a"), world.rows("c")) == ([], [row(1, text=BAD), row(2)])


@simulated
async def test_writes_that_were_pending_through_a_restore_are_all_retried_in_order(world):
    async with one_run(world):
        await world.upsert("a", row(1, x=1), row(2, x=2), row(3, x=3))
        await world.update("a", {"id": 1, "x": 2})
        await world.delete("a", 3)
        await world.delete_where("a", "x == 2")
        await world.upsert("a", row(2, x=2))
        await asyncio.sleep(1)
        world.model.drop("a")
        world.create("a")
    await world.drained()
    report = await retry(world)
    assert (len(report["retried"]), report["skipped"], world.rows("a")) == (5, {}, [row(2, x=2)])


@simulated
async def test_only_the_rows_whose_result_cannot_be_known_are_left_and_force_sends_them(world):
    await world.upsert("a", row(1), row(2))
    await world.drained()
    on_writes(world, refusal(Code.INVALID))
    receipt = await world.delete("a", 1, 2)
    await world.drained()
    heal(world)
    await world.write("a", Op.PARTIAL_UPSERT, [{"id": 1, "x": 5}])
    assert "depends on this one" in (await retry(world))["skipped"][receipt.seq]
    assert (world.rows("a"), world.fate(receipt), world.state.dead) == ([row(1, x=5)], "dead", 1)
    await retry(world, force=True)
    assert (world.rows("a"), world.fate(receipt)) == ([], "delivered")


@simulated
async def test_a_retry_across_pruned_history_takes_force(world):
    receipt = await dead_letter(world)
    await prune_after_a_write(world)
    assert "pruned" in (await retry(world))["skipped"][receipt.seq]
    assert world.rows("a") == [row(2)]
    await retry(world, force=True)
    assert row(1, text=BAD) in world.rows("a")


@simulated
async def test_a_dead_filter_delete_spares_the_rows_that_were_written_after_it(world):
    await world.upsert("a", row(1), row(2))
    await world.drained()
    on_writes(world, refusal(Code.INVALID), times=1)
    await world.delete_where("a", "x == 0")
    await world.upsert("a", row(2), row(3))
    await world.drained()
    await retry(world)
    assert world.rows("a") == [row(2), row(3)]


def random_write(rng, number):
    key, x = rng.randrange(3), rng.randrange(3)
    return rng.choice(
        [
            (Op.UPSERT, [row(key, x=x, text=str(number)), row(rng.randrange(3, 5), x=x)], None),
            (Op.UPSERT, [row(key, x=x, text=str(number))], None),
            (Op.UPDATE, [{"id": key, rng.choice(["x", "red"]): x}], None),
            (Op.UPDATE, [{"id": key, "list": [number]}], {"list": "ARRAY_APPEND"}),
            (Op.PARTIAL_UPSERT, [row(key, x=x)], None),
            (Op.DELETE, [key], None),
            (Op.FILTER_DELETE, [f"x == {x}"], None),
        ]
    )


@simulated
async def test_random_retries_end_as_the_first_order_would_have_unless_they_say_otherwise(world):
    """Each history goes to one collection that refuses some writes, and to one that takes all."""
    histories, exact = 300, 0
    for seed in range(histories):
        rng, faulty, sound = random.Random(seed), f"faulty{seed}", f"sound{seed}"
        world.create(faulty), world.create(sound)
        for number in range(rng.randint(2, 7)):
            op, items, field_ops = random_write(rng, number)
            heal(world)
            if rng.random() < 0.5:  # as a query, so that an update dies even if its row is missing
                world.milvus.trouble = lambda call, name=faulty: (
                    (call.is_write or call.method == "Query")
                    and name.encode() in call.payload
                    and refusal(Code.INVALID)
                )
            for name in (faulty, sound):
                with suppress(InvalidWrite):  # the trial of a filter was refused
                    await world.write(name, op, items, field_ops=field_ops)
                    continue
                heal(world)
                async with one_run(world):
                    await world.write(name, op, items)
                    on_writes(world, refusal(Code.INVALID), collection=faulty)
            await world.drained()
        heal(world)
        for letter in rng.sample(list(world.state.letters), len(world.state.letters) // 2):
            await world.queue.dead.retry([letter], False)
            await world.drained()
        if not (await retry(world))["skipped"]:
            assert world.rows(faulty) == world.rows(sound), f"seed {seed}"
            exact += 1
        await world.queue.dead.drop(None)
        world.model.drop(faulty), world.model.drop(sound)
    assert exact > 0.75 * histories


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
    while not world.queue.gates.keep_out("a"):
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
    await world.queue.commands.pause(None, True)
    await world.queue.dead.retry(None, False)
    assert world.fate(receipt) == "pending"


@simulated
async def test_dead_rows_count_toward_the_cap_until_they_are_dropped(world):
    receipt = await dead_letter(world)
    world.queue.live.settings = settings.Settings(queue=settings.Queue(max_pending=1))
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
