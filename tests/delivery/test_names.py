"""A write goes to the collection that its name means when it is sent, whoever changes the names."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from milvus_queue import Mirrored
from milvus_queue.core.records import typed
from milvus_queue.core.settings import Mirror, Patterns
from milvus_queue.status import status_of
from milvus_queue.store.fates import Fates
from tests.simulation.milvus import LOST_CALL, LOST_REPLY, Trouble, refusal
from tests.simulation.setups import heal, keys_in, on_writes, outage
from tests.simulation.world import row, simulated
from tests.support.model import MESSAGES, Code
from tests.support.samples import memory
from tests.support.waiting import wait_until


def point(world, alias, name):
    world.model.databases["default"].aliases[alias] = world.model.collection(name)


async def with_a_cached_alias(world):
    point(world, "nick", "a")
    await world.upsert("nick", row(0))
    await world.drained()


def test_writes_at_once_all_follow_an_alias_that_was_moved_directly(milvus, daemons, name):
    old, new, alias = milvus.create(f"{name}_old"), milvus.create(f"{name}_new"), name
    milvus.admin.create_alias(old, alias)
    daemon = daemons(milvus, port=True)
    port = daemon.milvus_client()
    port.upsert(alias, milvus.fit(memory("first")))
    daemon.wait_drained()

    milvus.admin.alter_alias(new, alias)
    with ThreadPoolExecutor(8) as pool:
        [*pool.map(lambda n: port.upsert(alias, milvus.fit(memory(f"k{n}"))), range(8))]
    daemon.wait_drained()
    assert (milvus.count(old), milvus.count(new)) == (1, 8)


@simulated
async def test_a_write_in_an_outage_follows_an_alias_that_was_moved_before_it(world):
    await with_a_cached_alias(world)
    point(world, "nick", "b")
    await outage(world)
    receipt = await world.upsert("nick", row(1))
    world.milvus.start()
    await world.drained()
    assert (keys_in(world, "a"), keys_in(world, "b"), world.fate(receipt)) == (
        [0],
        [1],
        "delivered",
    )


@pytest.mark.parametrize(("trouble", "home"), [(refusal(Code.QUOTA), "b"), (LOST_REPLY, "a")])
@simulated
async def test_a_pending_write_follows_its_alias_unless_it_may_have_landed(world, trouble, home):
    await with_a_cached_alias(world)
    on_writes(world, trouble)
    await world.upsert("nick", row(1))
    await asyncio.sleep(1)
    point(world, "nick", "b")
    heal(world)
    await world.drained()
    assert [name for name in "ab" if 1 in keys_in(world, name)] == [home]


async def overtake(world):
    """Gives the receipt of a write whose alias now means a collection that has a later write."""
    await with_a_cached_alias(world)
    await world.queue.commands.pause("a", True)
    older = await world.upsert("nick", row(1, x=1), row(2, x=1))
    await world.upsert("b", row(1, x=2))
    await asyncio.sleep(1)
    point(world, "nick", "b")
    world.milvus.latency_s = lambda: 0.005
    await world.queue.commands.pause("a", False)
    return older


@pytest.mark.parametrize("waits_by", ["wait", "flush", "drain", "reading"])
@simulated
async def test_a_write_that_follows_its_alias_never_replaces_a_later_one_there(world, waits_by):
    older, commands = await overtake(world), world.queue.commands
    if waits_by == "wait":
        assert await commands.wait(older.lane, older.seq, 10) == ("delivered", None)
    elif waits_by == "reading":
        for _ in range(12):
            assert await world.query("nick", "id >= 2") == [row(2, x=1)]
    else:
        await getattr(commands, waits_by)(10)
    assert (world.rows("b"), world.state.dead) == ([row(1, x=2), row(2, x=1)], 0)


@simulated
async def test_its_retry_waits_at_a_closed_gate_and_holds_up_nobody_else(world):
    world.create("c")
    await overtake(world)
    async with world.queue.gates.closed(["b"]):
        await asyncio.sleep(1)
        receipt, began = await world.upsert("c", row(1)), world.now()
        assert await world.queue.commands.wait("c", receipt.seq, 60) == ("delivered", None)
        assert world.now() - began < 1 and keys_in(world, "b") == [1]
    await world.until(lambda: keys_in(world, "b") == [1, 2], within_s=1)


@simulated
async def test_an_update_that_found_no_row_does_not_hide_a_write_that_joins_its_run(world):
    point(world, "nick", "b")
    await world.upsert("nick", row(0))
    await world.drained()
    on_writes(world, refusal(Code.QUOTA))
    await world.queue.commands.pause(None, True)
    await world.update("a", {"id": 9, "x": 5})
    await world.upsert("nick", row(1))
    await world.update("a", {"id": 1, "x": 5})
    await world.upsert("a", row(7))
    await world.queue.commands.pause("a", False)
    await asyncio.sleep(1)
    point(world, "nick", "a")
    await world.queue.commands.pause(None, False)
    await asyncio.sleep(1)
    heal(world)
    await world.drained()
    assert world.rows("a") == [row(1, x=5), row(7)]


@simulated
async def test_a_write_through_an_alias_can_die_before_it_is_sent(world):
    await with_a_cached_alias(world)
    world.milvus.trouble = lambda call: refusal(Code.INVALID) if call.method == "Query" else None
    receipt = await world.update("nick", {"id": 0, "list": [1]}, field_ops={"list": "ARRAY_APPEND"})
    await world.drained(within_s=1)
    assert world.fate(receipt) == "dead"


@pytest.mark.parametrize(("change", "fate"), [("rename", "delivered"), ("recreate", "dead")])
@simulated
async def test_a_write_that_may_have_landed_stays_with_that_collection(world, change, fate):
    await with_a_cached_alias(world)
    on_writes(world, LOST_CALL)
    receipt = await world.upsert("nick", row(1))
    await asyncio.sleep(1)
    if change == "rename":
        request = MESSAGES["RenameCollection"][0](oldName="a", newName="c")
        world.model.call("RenameCollection", request)
    else:
        point(world, "nick", "b")
        world.model.drop("a")
        world.create("a")
    heal(world)
    await asyncio.sleep(10)
    assert (world.fate(receipt), 1 in keys_in(world, "nick")) == (fate, change == "rename")


@pytest.mark.parametrize("ends_by", ["delivery", "clearing"])
@simulated
async def test_a_write_between_two_that_are_stuck_elsewhere_keeps_its_own_fate(world, ends_by):
    await with_a_cached_alias(world)
    on_writes(world, LOST_REPLY, collection="a")
    receipts = []
    for key, home in enumerate("aba", 1):
        point(world, "nick", home)
        receipts.append(await world.upsert("nick", row(key)))
        await asyncio.sleep(6)
    if ends_by == "clearing":
        await world.queue.commands.clear("a")
    heal(world)
    await world.drained()
    fates = Fates()
    for record in world.queue.ledger.journal.records(2):
        fates.see(typed(record))
    homes = [fates.destination(world.queue.ledger.read(one.seq)).name for one in receipts]
    assert (world.fate(receipts[1]), homes) == ("delivered", ["a", "b", "a"])


@simulated
async def test_writes_under_two_names_share_a_request(world):
    await with_a_cached_alias(world)
    await outage(world)
    for key in range(1, 21):
        await world.upsert("nick" if key % 2 else "a", row(key))
    assert status_of(world.queue)["collections"]["a"]["pending"] == 20
    world.milvus.start()
    await world.drained()
    assert [world.milvus.keys(call) for call in world.milvus.writes] == [[0], [*range(1, 21)]]


@simulated
async def test_a_read_of_the_new_collection_sees_a_write_through_the_moved_alias(world):
    await with_a_cached_alias(world)
    await world.queue.commands.pause(None, True)
    point(world, "nick", "b")
    await world.upsert("nick", row(1))
    assert (await world.query("b", "id == 1"), await world.query("a", "id == 1")) == ([row(1)], [])


@simulated
async def test_a_client_s_read_follows_its_alias_though_a_lookup_is_lost(world):
    await with_a_cached_alias(world)
    point(world, "nick", "b")
    await world.upsert("b", row(1))
    await world.drained()
    troubles = [refusal(Code.QUOTA)]

    def fail_the_first_lookup(call):
        is_lookup = (call.method, call.collection) == ("DescribeCollection", "nick")
        return troubles.pop() if is_lookup and troubles else None

    world.milvus.trouble = fail_the_first_lookup
    assert await world.query("nick", "id >= 0") == [row(1)] and not troubles


@simulated
async def test_a_drop_waits_for_the_writes_to_a_collection_that_was_missing_until_now(world):
    await with_a_cached_alias(world)
    collections = world.model.databases["default"].collections
    away = collections.pop("b")
    receipt = await world.upsert("b", row(1))
    await asyncio.sleep(20)
    assert world.queue.senders.of("b").missing
    collections["b"] = away
    await world.call("DropCollection", collection_name="b")
    assert world.fate(receipt) == "delivered"


@simulated
async def test_many_who_need_a_schema_share_one_lookup(world):
    world.create("new")
    before = len(world.milvus.calls)
    world.milvus.trouble = lambda call: Trouble(0.1)
    await asyncio.gather(*(world.upsert("new", row(key)) for key in range(8)))
    assert [call.method for call in world.milvus.calls[before:]].count("DescribeCollection") == 1


@pytest.mark.parametrize("clock_error_s", [-3600, 3600])
@simulated
async def test_old_and_new_writes_are_told_apart_though_the_clocks_differ(world, clock_error_s):
    world.clock_error_s = clock_error_s
    await outage(world)
    old = await world.upsert("a", row(1))
    await asyncio.sleep(5)
    world.model.drop("a")
    world.create("a")
    await asyncio.sleep(5)
    new = await world.upsert("a", row(2))
    world.milvus.start()
    await world.drained()
    assert (world.fate(old), world.fate(new), keys_in(world, "a")) == ("dead", "delivered", [2])


@simulated
async def test_a_write_waits_out_a_change_of_its_alias_that_went_unanswered(world):
    await with_a_cached_alias(world)
    world.milvus.trouble = lambda call: Trouble(20) if call.method == "AlterAlias" else None
    change = world.call("AlterAlias", alias="nick", collection_name="b", timeout_s=1)
    await asyncio.gather(change, return_exceptions=True)
    await asyncio.sleep(15)
    await world.upsert("nick", row(1))
    await world.drained()
    assert keys_in(world, "b") == [1]


@pytest.mark.parametrize("moved", [False, True])
@simulated
async def test_a_mirror_has_the_writes_made_through_an_alias_across_a_crash(world, tmp_path, moved):
    world.disk.directory = tmp_path
    world.settings = replace(world.settings, mirror=Mirror(Patterns(["b"])))
    point(world, "nick", "a" if moved else "b")
    world.restart()
    await asyncio.sleep(1)
    await world.queue.commands.pause("nick", True)
    await world.upsert("nick", row(1))
    await asyncio.sleep(70)  # the mirror saves its position
    point(world, "nick", "b")
    await world.queue.commands.pause(None, False)
    await world.until(lambda: not world.state.pending, every_s=0.001)
    world.restart()
    await asyncio.sleep(2)
    await outage(world)
    found = await world.query("b", "id > 0")
    assert isinstance(found, Mirrored) and found == [row(1)]


@pytest.mark.parametrize("by_port", [False, True])
@simulated
async def test_a_read_that_meets_an_outage_uses_the_mirror_that_its_alias_means(
    world, tmp_path, by_port
):
    world.disk.directory = tmp_path
    world.settings = replace(world.settings, mirror=Mirror(Patterns(["a", "b"])))
    world.restart()
    await with_a_cached_alias(world)
    await world.upsert("b", row(2))
    await asyncio.sleep(3)
    if not by_port:
        world.milvus.kill()
        assert await world.query("nick", "id >= 0") == [row(0)]
        return
    point(world, "nick", "b")
    world.milvus.trouble = lambda call: (
        call.method == "Query" and (world.milvus.kill() or LOST_CALL)
    )
    fields = {"expr": "id >= 0", "output_fields": ["id"], "use_default_consistency": True}
    reply = await world.call("Query", collection_name="nick", timeout_s=30, **fields)
    assert reply.fields_data[0].scalars.long_data.data == [2]


@pytest.mark.parametrize("were_cached", [False, True])
@simulated
async def test_collections_that_milvus_lacks_delay_no_other_and_cost_little(world, were_cached):
    names = [f"a{number:03}" for number in range(400)]
    for name in names if were_cached else ():
        world.create(name)
        await world.queue.refresher.look_up(name)
        world.model.drop(name)
    await outage(world)
    for name in (*names, "b"):
        await world.upsert(name, row(1))
    world.milvus.trouble = lambda call: Trouble(0.05)
    world.milvus.start()
    await world.until(lambda: world.queue.link.up)
    await world.until(lambda: world.rows("b"), within_s=1)  # all of them would take 2.5 s

    await asyncio.sleep(60)
    before = len(world.milvus.calls)
    await asyncio.sleep(100)
    described = [c for c in world.milvus.calls[before:] if c.method == "DescribeCollection"]
    assert len(described) < 400 and len(status_of(world.queue)["problems"]) == 6
    world.create(names[7])
    await world.until(lambda: world.rows(names[7]) or world.state.dead, within_s=35)


def test_status_sums_up_many_stuck_collections(standin, daemons):
    standin.stop()
    daemon = daemons(standin)
    queue = daemon.client()
    for number in range(60):
        queue.upsert(f"gone{number}", memory("a"))
    standin.start()
    wait_until(lambda: "55 more collections" in str(daemon.status()["problems"]), 20)
    shown = daemon.cli("status").stdout
    assert len(shown.splitlines()) < 45 and "and 48 more" in shown
