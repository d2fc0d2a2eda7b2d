"""Late writes beside another writer, on virtual time: what is a conflict, and what is not."""

import asyncio

import pytest

from milvus_queue.core.errors import MilvusAway
from milvus_queue.core.ops import Op
from milvus_queue.core.settings import Patterns
from milvus_queue.delivery.conflicts import suspects
from milvus_queue.milvus.proto import common
from tests.simulation.milvus import LOST_CALL, LOST_REPLY, Trouble, refusal
from tests.simulation.setups import BAD, heal, keys_in, on_writes, outage, refuse_bad_rows
from tests.simulation.world import row, rows_request, schema, simulated
from tests.support.model import reads
from tests.support.model.refusal import Code

WITHOUT_AS_OF = "v2.4.17"
by_mirror = simulated(mirrors=True, version=WITHOUT_AS_OF)


async def start_with(world, *keys):
    await world.upsert("a", *(row(key, text="old") for key in keys))
    await world.drained()
    await asyncio.sleep(2)


async def later(world, *rows, delete=None):
    await asyncio.sleep(2)
    world.directly("a", *rows, delete=delete)


async def come_back(world):
    await asyncio.sleep(6)
    world.milvus.start()
    await world.drained()


def texts(world):
    return {found["id"]: found["text"] for found in world.rows("a")}


def letters(world):
    return [(one["rows"], one["conflict"]) for one in world.queue.dead.page(0)]


def queries(world):
    return [call for call in world.milvus.calls if call.method in ("Query", "AllocTimestamp")]


async def a_host_returns(world):
    await start_with(world, 1, 2, 3, 4, 5)
    await world.upsert("a", row(4, text="gone"))
    await world.drained()
    await outage(world)
    upsert = await world.upsert("a", *(row(key, text="mine") for key in (1, 2, 5)))
    await world.delete("a", 3)
    sweep = await world.delete_where("a", 'text == "gone"')
    await later(
        world, row(1, text="new"), row(3, text="new"), row(6, text="gone"), delete="id == 2"
    )
    await come_back(world)
    assert texts(world) == {1: "new", 3: "new", 5: "mine", 6: "gone"}
    assert letters(world) == [(2, True), (1, True), (1, True)]
    assert world.state.counters.conflicts == world.state.in_conflict == 4
    fate, reason = world.state.fate("a", upsert.seq)
    assert fate == "dead" and "another writer" in reason and "dead retry --force" in reason

    report = await world.ask(lambda queue: queue.dead.retry(None, False))
    assert not report["retried"] and len(report["skipped"]) == 3
    await world.upsert("a", row(1, text="afterwards"), row(7, text="gone"))
    await world.ask(lambda queue: queue.dead.retry([sweep.seq], True))
    await world.drained()
    assert texts(world) == {1: "afterwards", 3: "new", 5: "mine", 7: "gone"}
    await world.ask(lambda queue: queue.dead.retry(None, True))
    await world.drained()
    assert texts(world) == {1: "mine", 2: "mine", 5: "mine", 7: "gone"} and not world.state.dead


test_as_of_reads_show_conflicts = simulated(a_host_returns)
test_the_mirror_shows_conflicts_on_a_server_that_ignores_as_of = by_mirror(a_host_returns)


@simulated(version=WITHOUT_AS_OF)
async def test_with_no_evidence_the_last_to_arrive_wins(world):
    await start_with(world, 1)
    await outage(world)
    await world.upsert("a", row(1, text="mine"))
    await later(world, row(1, text="new"))
    await come_back(world)
    assert texts(world) == {1: "mine"} and not letters(world)


@simulated
async def test_overwrite_skips_the_check(world):
    world.configure("drain", conflicts="overwrite")
    await outage(world)
    await world.upsert("a", row(1, text="mine"))
    await later(world, row(1, text="new"))
    await come_back(world)
    assert texts(world) == {1: "mine"} and not queries(world)


@simulated
async def test_a_write_that_has_not_waited_costs_no_call(world):
    for key in range(20):
        await world.upsert("a", row(key))
        await asyncio.sleep(1)
    await outage(world)
    await world.upsert("a", row(1))
    world.milvus.start()
    await world.drained()
    assert not queries(world)


@simulated(mirrors=True)
async def test_a_change_from_before_the_write_is_no_conflict_though_the_mirror_missed_it(world):
    await start_with(world, 1, 2)
    await outage(world)
    await world.upsert("a", row(2, text="first"))
    await later(world, row(1, text="older"), row(2, text="between"))
    await asyncio.sleep(2)
    await world.upsert("a", row(1, text="mine"), row(2, text="mine"))
    await come_back(world)
    assert texts(world) == {1: "mine", 2: "mine"} and letters(world) == [(1, True)]


@simulated(mirrors=True)
async def test_the_mirror_shows_a_delete_that_was_compacted_away(world):
    await start_with(world, 1)
    await outage(world)
    await world.upsert("a", row(1, text="mine"))
    await later(world, delete="id == 1")
    world.model.collection("a").compact()
    await come_back(world)
    assert not texts(world) and letters(world) == [(1, True)]


@simulated
async def test_a_row_that_is_already_as_the_write_would_leave_it_is_no_conflict(world):
    await start_with(world, 1, 2, 3)
    await outage(world)
    await world.upsert("a", row(1, text="same"))
    await world.delete("a", 2)
    await world.update("a", {"id": 3, "x": 1})
    await later(world, row(1, text="same"), delete="id in [2, 3]")
    await come_back(world)
    assert texts(world) == {1: "same"} and not letters(world)


@simulated
async def test_a_row_that_has_expired_is_no_conflict(world):
    world.model.collection("a").properties["collection.ttl.seconds"] = "8"
    await start_with(world, 1)
    await outage(world)
    await world.upsert("a", row(1, text="mine"))
    await come_back(world)
    assert texts(world) == {1: "mine"} and not letters(world)


@pytest.mark.parametrize("step_s", [-3600, 3600])
@simulated
async def test_a_step_of_the_clock_neither_hides_a_conflict_nor_makes_one(world, step_s):
    await start_with(world, 1, 2)
    await outage(world)
    await world.upsert("a", row(1, text="mine"), row(2, text="mine"))
    await later(world, row(1, text="new"))
    world.clock_error_s += step_s
    await come_back(world)
    assert texts(world) == {1: "new", 2: "mine"} and letters(world) == [(1, True)]


async def an_attempt_landed(world):
    await start_with(world, 1, 2)
    on_writes(world, LOST_REPLY)
    await world.upsert("a", row(1, text="landed"), row(2, text="landed"))
    await world.until(lambda: texts(world)[1] == "landed")
    await outage(world)
    heal(world)
    await world.upsert("a", row(1, text="mine"), row(2, text="mine"))
    await later(world, row(2, text="new"))
    world.restart()
    await come_back(world)
    assert texts(world) == {1: "mine", 2: "new"} and letters(world) == [(1, True)] * 2


test_an_attempt_that_landed_is_told_from_another_writer_as_of = simulated(an_attempt_landed)
test_an_attempt_that_landed_is_told_from_another_writer_by_mirror = by_mirror(an_attempt_landed)


@by_mirror
async def test_a_filter_delete_whose_caller_got_no_answer_still_spares_a_newer_row(world):
    await start_with(world, 1, 2)
    world.milvus.state = "silent"
    await world.call("Delete", timeout_s=60, collection_name="a", expr='text == "old"')
    await later(world, row(1, text="old", x=5))
    await come_back(world)
    assert keys_in(world, "a") == [1] and letters(world) == [(1, True)]


@simulated
async def test_a_verdict_outlives_a_restart_in_the_middle_of_the_catch_up(world):
    await start_with(world, 1, 2)
    await outage(world)
    await world.upsert("a", row(1, text="mine"))
    await world.delete_where("a", "x == 9")  # which ends the first run
    await world.upsert("a", row(2, text="mine"))
    await later(world, row(2, text="new"))
    await asyncio.sleep(6)
    world.die_when(lambda: world.state.pending == 2)
    world.milvus.start()
    await world.until(lambda: world.life.over)
    world.queue.ledger.journal._step = lambda: None
    world.queue.ledger.roll()  # so that the verdict must come from a checkpoint
    world.restart()
    await world.drained()
    assert texts(world) == {1: "mine", 2: "new"} and letters(world) == [(1, True)]


@simulated
async def test_a_backlog_that_stands_still_is_checked_again(world):
    await start_with(world, 1)
    on_writes(world, refusal(Code.QUOTA))
    await world.upsert("a", row(1, text="mine"))
    await asyncio.sleep(60)
    world.directly("a", row(1, text="new"))
    await asyncio.sleep(10)
    heal(world)
    await world.drained()
    assert texts(world) == {1: "new"} and letters(world) == [(1, True)]


@by_mirror
async def test_a_refresh_does_not_hide_a_change_from_writes_that_wait(world):
    world.configure("mirror", refresh=1.0)
    await start_with(world, 1)
    await world.ask(lambda queue: queue.commands.pause(None, True))
    await world.upsert("a", row(1, text="mine"))
    await later(world, row(1, text="new"))
    await asyncio.sleep(20)
    assert "conflicts" in world.mirror("a")["reason"]
    await world.ask(lambda queue: queue.commands.pause(None, False))
    await world.drained()
    await asyncio.sleep(1)
    assert texts(world) == {1: "new"} and world.mirror("a")["shared"]


@simulated
async def test_one_write_can_have_a_conflict_and_a_refused_row(world):
    await outage(world)
    refuse_bad_rows(world)
    await world.upsert("a", row(1, text="mine"), row(2, text=BAD), row(3, text="mine"))
    await later(world, row(1, text="new"))
    await come_back(world)
    assert texts(world) == {1: "new", 3: "mine"} and letters(world) == [(2, True)]
    assert world.state.counters.conflicts == 1


@simulated
async def test_an_append_is_kept_only_from_the_rows_that_changed(world):
    await start_with(world, 1, 2)
    await outage(world)
    appended = [{"id": key, "list": [7]} for key in (1, 2)]
    await world.write("a", Op.UPDATE, appended, field_ops={"list": "ARRAY_APPEND"})
    await later(world, row(1, text="new"))
    await come_back(world)
    assert [found["list"] for found in world.rows("a")] == [[], [7]]
    assert letters(world) == [(1, True)]


@simulated
async def test_a_filter_delete_with_too_many_rows_to_spare_is_not_sent(world, monkeypatch):
    monkeypatch.setattr(suspects, "MOST_SPARED", 1)
    await start_with(world, 1)
    await outage(world)
    await world.delete_where("a", 'text == "old"')
    await later(world, row(2, text="old"), row(3, text="old"))
    await come_back(world)
    assert keys_in(world, "a") == [1, 2, 3] and letters(world) == [(1, True)]


@simulated
async def test_the_check_waits_for_a_collection_that_is_loading_and_out_a_rate_limit(world):
    await start_with(world, 1)
    await outage(world)
    await world.upsert("a", row(1, text="mine"))
    await later(world, row(1, text="new"))
    codes = iter([Code.NOT_LOADED] * 50 + [Code.RATE_LIMIT] * 8)
    world.milvus.trouble = lambda call: (
        refusal(code) if call.method == "Query" and (code := next(codes, None)) else None
    )
    await come_back(world)
    assert texts(world) == {1: "new"}


@pytest.mark.parametrize("why", ["released", "forbidden", "reads denied"])
@simulated
async def test_late_writes_are_delivered_where_the_daemon_cannot_query(world, why):
    await outage(world)
    await world.upsert("a", row(1))
    if why == "released":
        world.model.release_all()
    else:
        code = 1401 if why == "forbidden" else Code.QUOTA
        world.milvus.trouble = lambda call: refusal(code) if call.method == "Query" else None
    await come_back(world)
    assert keys_in(world, "a") == [1]
    assert any("without a check" in entry["event"] for entry in world.logs)


@simulated
async def test_a_load_that_is_stuck_holds_late_writes_only_so_long(world):
    await outage(world)
    await world.upsert("a", row(1))
    world.milvus.trouble = lambda c: refusal(Code.NOT_LOADED) if c.method == "Query" else None
    await asyncio.sleep(6)
    world.milvus.start()
    await asyncio.sleep(500)
    assert not world.rows("a")
    await world.drained()


@simulated
async def test_a_slow_check_does_not_lead_to_another(world):
    await outage(world)
    await world.upsert("a", row(0))
    world.milvus.trouble = lambda c: Trouble(delay_s=7) if c.method == "Query" else None
    await asyncio.sleep(6)
    world.milvus.start()
    for key in range(1, 100):
        await world.upsert("a", row(key))
        await asyncio.sleep(1)
    assert not world.state.pending and len(queries(world)) < 6


@simulated(version=WITHOUT_AS_OF)
async def test_with_no_evidence_no_row_is_read(world):
    await start_with(world, 1)
    await outage(world)
    await world.delete_where("a", "x == 0")
    await come_back(world)
    assert not queries(world)


@simulated
async def test_a_new_server_that_ignores_the_time_of_a_read_is_found_out(world, monkeypatch):
    select = reads.select
    monkeypatch.setattr(reads, "select", lambda *given: select(*given[:5]))
    await start_with(world, 1)
    await outage(world)
    await world.delete_where("a", "x == 0")
    await come_back(world)
    assert [call.method for call in queries(world)] == ["Query", "Query"]  # only the trial


def beside_a_delete_in_flight(first):
    async def test(world):
        world.create("t", tenant=True)
        await world.upsert("t", row(1, text="old"), row(2, text="old"))
        await asyncio.sleep(3)
        on_writes(world, LOST_CALL)
        await (world.delete("t", 1) if first == "ids" else world.delete_where("t", "x == 9"))
        await asyncio.sleep(1)
        await outage(world)
        heal(world)
        await world.upsert("t", row(2, text="mine"))
        await asyncio.sleep(3)
        world.directly("t", row(1, text="new"), row(2, text="new"))
        await come_back(world)
        assert [found["text"] for found in world.rows("t")] == ["new", "new"]

    return test


@pytest.mark.parametrize("evidence", [simulated, by_mirror], ids=["as-of", "mirror"])
@pytest.mark.parametrize("first", ["ids", "filter"])
def test_a_delete_in_flight_excuses_no_rewrite_where_there_are_tenants(evidence, first):
    evidence(beside_a_delete_in_flight(first))()


@pytest.mark.parametrize("dropped", [True, False])
@simulated(mirrors=True)
async def test_a_partition_that_was_released_or_dropped_hides_no_conflict(world, dropped):
    world.create("t", partitions=["p"])
    await world.upsert("t", row(1), row(2))
    await world.upsert("t", row(3), partition="p")
    await asyncio.sleep(3)
    await world.call("ReleasePartitions", collection_name="t", partition_names=["p"])
    if dropped:
        await world.call("DropPartition", collection_name="t", partition_name="p")
    await asyncio.sleep(40)
    assert not world.mirror("t")["shared"]
    await outage(world)
    await world.upsert("t", row(1, text="mine"), row(2, text="mine"))
    await world.delete("t", 3)
    await asyncio.sleep(3)
    world.directly("t", row(1, text="new"), delete="id == 2")
    await come_back(world)
    assert [found["text"] for found in world.rows("t")] == ["new"]
    assert letters(world) == [(2, True)]


@simulated
async def test_an_insert_in_doubt_excuses_only_its_own_rows(world):
    world.create("t", auto_id=True)
    await world.write("t", Op.INSERT, [row(None)])
    await world.drained()
    on_writes(world, Trouble(delay_s=2, answered=False))
    await world.write("t", Op.INSERT, [row(None, x=7, text="mine")])
    await asyncio.sleep(0.1)
    await world.delete_where("t", "x == 7")
    await world.until(lambda: world.state.dead)
    await outage(world)
    heal(world)
    theirs = rows_request(
        "Insert", "t", [row(None, x=7, text="theirs")], schema(True).to_dict()["fields"]
    )
    world.model.call("Insert", theirs)
    await come_back(world)
    assert [found["text"] for found in world.rows("t")] == ["", "theirs"]


@by_mirror
async def test_a_server_that_is_catching_up_is_not_taken_to_have_as_of_reads(world, monkeypatch):
    """After a restart, a read with an old guarantee is served before the log has been replayed."""
    select = reads.select

    def lagging(collection, request, *more):
        is_old = request.consistency_level == common.Session and request.guarantee_timestamp
        return [] if is_old else select(collection, request, *more)

    await start_with(world, 1)
    await outage(world)
    await world.upsert("a", row(1, text="mine"))
    monkeypatch.setattr(reads, "select", lagging)
    await come_back(world)
    assert (texts(world), letters(world)) == ({1: "mine"}, [])


@by_mirror
async def test_a_named_mirror_answers_nothing_that_a_row_in_conflict_could_change(world):
    world.configure("mirror", collections=Patterns(["a"]))
    await start_with(world, 1, 2)
    await outage(world)
    await world.upsert("a", row(1, text="mine"), row(7, text="mine"))
    await later(world, row(1, text="new"), row(7, text="new"))
    await asyncio.sleep(6)
    world.milvus.start()
    await world.until(lambda: not world.state.pending, every_s=0.001)
    await outage(world)
    assert await world.query("a", "id == 2") == [row(2, text="old")]
    for filter in ("id == 7", 'text == "new"'):
        with pytest.raises(MilvusAway):
            await world.query("a", filter, 2)
