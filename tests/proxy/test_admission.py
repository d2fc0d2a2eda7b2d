"""The limiters over both ways in, against a Milvus that has stopped answering reads."""

import asyncio
import queue
from contextlib import suppress
from types import SimpleNamespace

import grpc
import pytest

from milvus_queue import Overloaded
from milvus_queue.concurrency.admission import Admission
from milvus_queue.core import limits
from milvus_queue.core.settings import Admission as Bounds
from milvus_queue.core.settings import Settings
from milvus_queue.listeners.port.receiver import AT_ONCE as READ_AT_ONCE
from milvus_queue.listeners.port.receiver import Receiver
from milvus_queue.milvus.proto import SERVICE, milvus
from tests.proxy.rig import AT_ONCE, fails_with, ids
from tests.support.faults import READS
from tests.support.samples import memory
from tests.support.waiting import wait_until

CALLERS = 500


def burst(rig, count, padding=0, connections=10):
    request = milvus.QueryRequest(collection_name="memories", expr='id == "a"' + " " * padding)
    payload = request.SerializeToString()
    calls = [
        rig.port.raw().channel.unary_unary(SERVICE + "Query")
        for _ in range(min(count, connections))
    ]
    return [calls[n % len(calls)].future(payload, timeout=120) for n in range(count)]


def gauges(rig):
    reads = rig.limiter("reads")
    return reads["active"], reads["waiting"], reads["shed"]


def test_500_callers_are_served_or_shed_in_flat_memory_while_writes_go_on(rigs, standin):
    rig = rigs(standin, settings=AT_ONCE | {"admission": {"capacity": 16, "max_queue": 84}})
    client, own = rig.client, rig.daemon.client()
    client.upsert(rig.port.create("memories"), memory("a"))
    with standin.faults.stall(method=READS):
        calls, memory_after = [], []
        # gRPC may buffer a whole wave before the daemon sheds it, so the later ones are small.
        for callers in [CALLERS] + [100] * 10:
            calls += burst(rig, callers, padding=100_000, connections=callers // 50)
            expected = 16, 84, len(calls) - 100
            wait_until(lambda want=expected: gauges(rig) == want, 60, what="the burst to be shed")
            memory_after.append(rig.daemon.rss_anon())
        assert memory_after[-1] - memory_after[0] < 50e6  # the shed calls carried 100 MB
        with pytest.raises(Overloaded, match="16 reads are running and 84 waiting"):
            own.get("memories", "a")
        own.upsert("memories", memory("b"))
        rig.port.client().upsert("memories", memory("c"))  # a new client can still start
        rig.daemon.wait_drained()
    shed = [call.exception() for call in calls if call.exception()]
    assert len(calls) - len(shed) == 100
    assert {error.code() for error in shed} == {grpc.StatusCode.DEADLINE_EXCEEDED}
    assert all("overloaded" in error.details() for error in shed)
    reads = rig.limiter("reads")
    assert (reads["active"], reads["active_bytes"], reads["waits"]) == (0, 0, 84)
    assert reads["wait_s"] > reads["longest_wait_s"] > 0
    assert ids(standin.rows("memories")) == ["a", "b", "c"]
    logged = [entry["total"] for entry in rig.daemon.logs("call shed")]
    assert logged == [1, 1000]


def test_a_burst_of_large_messages_is_not_taken_into_memory_at_once(rigs, standin):
    standin.create("memories")
    rig = rigs(standin, settings=AT_ONCE | {"admission": {"capacity": 1, "max_queue": 0}})
    with standin.faults.stall(method=READS) as stall:
        held = burst(rig, 1)
        stall.wait()
        before = peak = rig.daemon.rss_anon()
        calls = burst(rig, 100, padding=6_000_000, connections=100)

        def all_shed():
            nonlocal peak
            peak = max(peak, rig.daemon.rss_anon())
            return all(call.done() for call in calls)

        wait_until(all_shed, 90, interval=0.005)
    assert all("overloaded" in call.exception().details() for call in calls)
    assert peak - before < 300e6  # of the 600 MB that were on their way
    assert not held[0].exception()


def test_only_a_few_messages_are_read_at_once_and_too_many_arrivals_are_shed():
    async def run():
        receiver, sent, reading = Receiver(), asyncio.Event(), []

        async def read():
            reading.append(None)
            await sent.wait()
            return b"message"

        context = SimpleNamespace(read=read)
        calls = asyncio.gather(*(receiver.receive(context) for _ in range(limits.CONNECTIONS)))
        await asyncio.sleep(0)
        assert len(reading) == READ_AT_ONCE
        with pytest.raises(Overloaded):
            await receiver.receive(context)
        sent.set()
        assert await calls == [b"message"] * limits.CONNECTIONS

    asyncio.run(run())


def test_callers_that_never_send_their_message_keep_nobody_out(rig):
    raw, silent = rig.port.raw(), queue.Queue()
    start = raw.channel.stream_unary(SERVICE + "Upsert").future
    calls = [start(iter(silent.get, None)) for _ in range(READ_AT_ONCE)]
    try:
        assert raw.code("GetVersion", timeout=30) == 0
    finally:
        for _ in calls:
            silent.put(None)
    assert {call.exception().code() for call in calls} == {grpc.StatusCode.INVALID_ARGUMENT}


def test_the_switch_lets_waiters_through_and_bounds_callers_again_with_no_restart(rigs, standin):
    standin.create("memories")
    rig = rigs(standin, settings=AT_ONCE | {"admission": {"capacity": 1, "max_queue": 2}})
    with standin.faults.stall(method=READS) as stall:
        calls = burst(rig, 3)
        wait_until(lambda: gauges(rig) == (1, 2, 0))
        rig.daemon.configure({"admission": {"disabled": True}})
        stall.wait(3, timeout=30)
        calls += burst(rig, 5)
        stall.wait(8)
        rig.daemon.configure({"admission": {"disabled": False, "max_queue": 0}})
        wait_until(lambda: not rig.limiter("reads")["disabled"], 30)
        with fails_with(grpc.StatusCode.DEADLINE_EXCEEDED, "overloaded"):
            burst(rig, 1)[0].result()
    assert not any(call.exception() for call in calls)


def one_at_a_time(test):
    async def run():
        admission = Admission("reads", Settings(admission=Bounds(capacity=1)))
        async with asyncio.timeout(10):
            await test(admission)
        limiter = admission.limiter
        assert (limiter.active, limiter.active_bytes, limiter.waiting_bytes) == (0, 0, 0)

    return lambda: asyncio.run(run())


async def enter(admission):
    async with admission.admit(5):
        pass


@one_at_a_time
async def test_a_waiter_cancelled_before_or_just_as_its_turn_comes_leaks_nothing(admission):
    held = admission.limiter.ask(1, 0)
    early, late, last = (asyncio.create_task(enter(admission)) for _ in range(3))
    await asyncio.sleep(0)
    early.cancel()
    with suppress(asyncio.CancelledError):
        await early
    admission.limiter.release(held, 0)
    late.cancel()
    await last
