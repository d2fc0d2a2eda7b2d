"""A call is told that it was not carried out only if that is so."""

import asyncio

import grpc
import pytest
from msgspec.structs import replace

from milvus_queue.core.errors import MilvusAway, OutcomeUnknown, QueueFull
from milvus_queue.core.settings import Admission, Queue
from milvus_queue.proxy.call import Call
from tests.simulation.milvus import LOST_REPLY, Trouble, refusal
from tests.simulation.setups import heal, on_writes, outage
from tests.simulation.world import GaveUp, row, rows_request, schema, simulated
from tests.support.model import Code
from tests.support.raw import authorization
from tests.support.samples import numbered, numbered_schema


@pytest.mark.parametrize("sent", [False, True])
@simulated
async def test_a_delete_that_a_full_queue_cannot_take(world, sent):
    await world.upsert("a", row(1))
    await world.drained()
    world.queue.live.settings = replace(world.settings, queue=Queue(max_pending=1))
    await world.queue.commands.pause("b", True)
    await world.upsert("b", row(1))
    on_writes(world, LOST_REPLY if sent else refusal(Code.INTERNAL))
    await world.queue.commands.pause("a", not sent)
    with pytest.raises(OutcomeUnknown if sent else QueueFull) as failure:
        await world.call("Delete", collection_name="a", expr="x == 0", timeout_s=3)
    await asyncio.sleep(60)
    assert ("not carried out" in str(failure.value)) == bool(world.rows("a")) == (not sent)


@pytest.mark.parametrize("method", ["Insert", "CreatePartition"])
def test_a_call_that_the_sdk_resends_after_a_lost_reply(standin, daemons, method):
    standin.create("auto", numbered_schema(auto_id=True))
    port = daemons(standin, {"port": {"wait": "1s"}}, port=True).milvus_client()
    port.describe_collection("auto")

    def call(n):
        if method == "Insert":
            port.insert("auto", {k: v for k, v in numbered(n).items() if k != "id"})
        else:
            port.create_partition("auto", f"p{n}")

    standin.faults.drop_reply(method=method, times=1)
    standin.faults.abort(when=lambda _: standin.calls_to(method))
    with pytest.raises(grpc.RpcError, match="may have taken effect") as resent:
        call(1)
    assert "not carried out" not in resent.value.details()
    assert len(standin.calls_to(method)) == 1
    with pytest.raises(grpc.RpcError, match="was not carried out"):
        call(2)


@simulated
async def test_a_call_whose_caller_was_cut_off_is_in_doubt_until_a_repeat_is_answered(world):
    world.create("auto", auto_id=True)

    def insert(timeout_s):
        return world.call_with_rows("Insert", "auto", [row(None)], timeout_s=timeout_s)

    on_writes(world, Trouble(2))
    with pytest.raises(GaveUp):
        await insert(1)
    await asyncio.sleep(2)
    await outage(world)
    with pytest.raises(OutcomeUnknown, match="may have taken effect"):
        await insert(3)
    heal(world)
    world.milvus.start()
    await insert(30)
    await outage(world)
    with pytest.raises(MilvusAway, match="was not carried out"):
        await insert(3)


@simulated
async def test_a_change_that_is_admitted_after_its_deadline_is_not_sent(world):
    world.queue.live.settings = replace(world.settings, admission=Admission(capacity=1))
    world.queue.reconfigure()
    world.milvus.trouble = lambda call: Trouble(4) if call.method == "Query" else None
    slow = asyncio.create_task(world.call("Query", collection_name="b", expr="id > 0"))
    await asyncio.sleep(0.1)
    with pytest.raises(GaveUp):
        await world.call("CreatePartition", collection_name="a", partition_name="p", timeout_s=1)
    await slow
    await asyncio.sleep(5)
    assert world.model.collection("a").partitions == ["_default"]


@simulated
async def test_a_drop_that_timed_out_does_not_land_after_the_next_creation(world):
    world.create("c", partitions=["p"])
    world.model.collection("c").loaded = False
    world.milvus.trouble = lambda call: Trouble(3) if call.method == "DropPartition" else None
    with pytest.raises(GaveUp):
        await world.call("DropPartition", collection_name="c", partition_name="p", timeout_s=1)
    await world.call("CreatePartition", collection_name="c", partition_name="p")
    await asyncio.sleep(30)
    assert world.model.collection("c").partitions == ["_default", "p"]


@pytest.mark.parametrize("has_deadline", [True, False])
@simulated
async def test_a_call_that_landed_while_its_callers_rights_were_being_learnt(world, has_deadline):
    world.milvus.root_token = "root:secret"
    world.create("auto", auto_id=True)
    world.restart()
    await asyncio.sleep(5)
    world.queue.rights.roster.save = lambda: asyncio.sleep(3)
    request = rows_request("Insert", "auto", [row(None)], schema(auto_id=True).to_dict()["fields"])
    if has_deadline:
        assert not (await world.call("Insert", request, 0.5)).status.code
        return
    payload, headers = (
        request.SerializeToString(),
        [("authorization", authorization("root:secret"))],
    )
    with pytest.raises(GaveUp):
        await world.ask(lambda queue: queue.calls.serve(Call("Insert", payload, headers)), 0.5)
    await outage(world)
    with pytest.raises(OutcomeUnknown):
        await world.call("Insert", request, 3)
