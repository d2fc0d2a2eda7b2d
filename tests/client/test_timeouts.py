"""A call ends on time, whatever the daemon and the client's other calls are doing."""

import asyncio
import signal
import socket
import time

import pytest

from milvus_queue import AsyncClient, Client, DaemonUnavailable, OutcomeUnknown
from milvus_queue.client.aio import MAX_CONNECTIONS
from tests.support.faults import WRITES
from tests.support.samples import memory


def test_waits_leave_connections_for_every_other_call(server, daemon, name):
    stuck, free = server.create(name), server.create(f"{name}_free")

    async def use(stall):
        async with AsyncClient(daemon.socket, timeout=60) as queue:
            receipt = await queue.upsert(stuck, memory("a"))
            waits = [asyncio.create_task(queue.wait(receipt)) for _ in range(MAX_CONNECTIONS + 9)]
            await asyncio.sleep(0.05)

            assert (await queue.wait(await queue.upsert(free, memory("b")))).state == "delivered"
            assert await queue.get(free, "b", ["id"], timeout=5) == [{"id": "b"}]
            assert (await queue.status())["pending"] == 1
            # This one finds no connection free before its time is up.
            assert (await queue.wait(receipt, timeout=0.05)).state == "pending"
            assert not any(wait.done() for wait in waits)

            stall.release()
            assert {receipt.state for receipt in await asyncio.gather(*waits)} == {"delivered"}

    with server.faults.stall(method=WRITES, collection=stuck) as stall:
        asyncio.run(use(stall))


@pytest.fixture
def deaf_daemon(tmp_path):
    """A socket that takes connections, and never reads."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "s"))
        listener.listen()
        yield tmp_path / "s"


@pytest.mark.parametrize(
    ("ids", "error"),
    [(["a"], OutcomeUnknown), (["a" * 1000] * 20_000, DaemonUnavailable)],
    ids=["while receiving", "while sending"],
)
def test_a_blocking_call_times_out_on_a_daemon_that_does_not_answer(deaf_daemon, ids, error):
    started = time.monotonic()

    with Client(deaf_daemon, timeout=0.2) as queue, pytest.raises(error, match="timed out"):
        queue.delete("memories", ids)

    assert 0.2 <= time.monotonic() - started < 5


@pytest.mark.timeout(20, method="thread")
def test_signals_do_not_put_off_a_timeout(deaf_daemon):
    before = signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    try:
        with Client(deaf_daemon, timeout=0.3) as queue, pytest.raises(DaemonUnavailable):
            queue.status()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
