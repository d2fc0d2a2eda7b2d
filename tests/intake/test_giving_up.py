"""A call that its caller has given up on never lands on top of that caller's next one."""

import asyncio
import signal
import time
from contextlib import suppress

import grpc
import pytest
from pymilvus import MilvusException

from milvus_queue import AsyncClient, OutcomeUnknown
from tests.support.samples import memory
from tests.support.waiting import wait_until


@pytest.fixture
def daemon(standin, daemons):
    standin.create("memories")
    daemon = daemons(standin, {"drain": {"timeout": "1s"}}, port=True)
    daemon.client().upsert("memories", memory("a", text="first"))
    daemon.wait_drained()
    return daemon


def texts(daemon, standin):
    """Once every call that was waiting has had its chance to land."""
    wait_until(lambda: not daemon.status()["calls"]["held"], 10)
    daemon.client().flush(timeout=30)
    return [row["text"] for row in standin.rows("memories")]


def test_a_delete_by_filter_that_timed_out_on_the_socket(daemon, standin):
    with standin.faults.stall(method="Query"):
        with pytest.raises(OutcomeUnknown):
            daemon.client(timeout=0.3).delete("memories", filter='id like "a%"')
        daemon.client().upsert("memories", memory("a", text="newer"))
    assert texts(daemon, standin) == ["newer"]


def test_a_delete_by_filter_that_timed_out_on_the_port(daemon, standin):
    port = daemon.milvus_client()
    port.describe_collection("memories")
    with standin.faults.stall(method=("Query", "Delete")):
        with suppress(grpc.RpcError, MilvusException):
            port.delete("memories", filter='id like "a%"', timeout=0.3)
        daemon.client().upsert("memories", memory("a", text="newer"))
    assert texts(daemon, standin) == ["newer"]


def test_an_upsert_that_timed_out_while_its_alias_was_looked_up(daemon, standin):
    # Describing the collection would also show the daemon its alias.
    with standin.faults.stall(method="DescribeCollection"):
        standin.admin.create_alias("memories", "nick")
        with pytest.raises(OutcomeUnknown):
            daemon.client(timeout=0.3).upsert("nick", memory("a", text="older"))
        daemon.client().upsert("memories", memory("a", text="newer"))
    assert texts(daemon, standin) == ["newer"]


def test_an_upsert_that_a_frozen_daemon_had_not_even_read(daemon, standin):
    patient = daemon.client()
    patient.status()  # so that its connection is the older one
    daemon.signal(signal.SIGSTOP)
    try:
        with pytest.raises(OutcomeUnknown):
            daemon.client(timeout=0.3).upsert("memories", memory("a", text="older"))
    finally:
        daemon.signal(signal.SIGCONT)
    patient.upsert("memories", memory("a", text="newer"))
    assert texts(daemon, standin) == ["newer"]
    assert daemon.status()["counters"]["accepted"] == 2


def test_an_async_call_that_was_cancelled_is_withdrawn_before_the_loop_runs_again(daemon, standin):
    async def cancel_a_write():
        async with AsyncClient(daemon.socket) as queue:
            with standin.faults.stall(method="Query"), pytest.raises(TimeoutError):
                async with asyncio.timeout(0.3):
                    await queue.delete("memories", filter='id like "a%"')
            daemon.client().upsert("memories", memory("a", text="newer"))
            time.sleep(0.3)  # with the loop blocked, asyncio has not closed the socket

    asyncio.run(cancel_a_write())
    assert texts(daemon, standin) == ["newer"]
