"""A call is told that it was not carried out only if that is so."""

import asyncio

import grpc
import pytest
from msgspec.structs import replace

from milvus_queue.core.errors import OutcomeUnknown, QueueFull
from milvus_queue.core.settings import Queue
from tests.simulation.milvus import LOST_REPLY, refusal
from tests.simulation.setups import on_writes
from tests.simulation.world import row, simulated
from tests.support.model import Code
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
