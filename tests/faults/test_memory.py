"""Memory and open files under a huge backlog, and under long steady load."""

import asyncio
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from pymilvus.grpc_gen import milvus_pb2

from milvus_queue import AsyncClient
from tests.support.samples import memories_schema
from tests.support.standin import StandIn
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

VECTOR = np.linspace(0, 1, 768, dtype=np.float32)
# Left to itself glibc keeps the 5 MB that a batch has freed at some times, and returns it at
# others. That swing is larger than the leaks which these tests look for.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": 128 * 1024}


class Sink(StandIn):
    """Counts the rows that it is sent, and keeps none.

    To the daemon someone has deleted them, so a late write to a delivered key is a conflict.
    """

    received = 0

    def _serve(self, method, request, context):
        self.calls.clear()
        if method != "Upsert":
            return super()._serve(method, request, context)
        self.received += request.num_rows
        return milvus_pb2.MutationResult(upsert_cnt=request.num_rows)


@pytest.fixture
def sink():
    with Sink() as server:
        server.create("memories", memories_schema(dim=768, max_text=400))
        yield server


def row(number):
    return {"id": f"{number}", "vector": VECTOR, "text": "x" * 300, "meta": {"turn": number}}


def write_singly(daemon, numbers):
    """One row a call, which is the most that a pending row can cost."""

    async def write():
        remaining = iter(numbers)
        async with AsyncClient(socket=daemon.socket, timeout=120) as client:

            async def writer():
                for number in remaining:
                    await client.upsert("memories", row(number))

            await asyncio.gather(*(writer() for _ in range(48)))

    asyncio.run(write())


def test_a_million_rows_build_up_replay_and_drain_within_350_mb(daemons, sink):
    rows, warm_up = 1_000_000, 20_000
    daemon = daemons(sink)
    write_singly(daemon, [rows])  # a key that is not in the backlog
    daemon.wait_drained()
    # With a mirror, the drain checks the whole backlog for conflicts, which takes memory too.
    wait_until(lambda: daemon.logs("mirror copied"))
    sink.stop()
    write_singly(daemon, range(warm_up))
    empty = daemon.rss_anon()
    samples = []
    for first in range(warm_up, rows, warm_up):
        write_singly(daemon, range(first, first + warm_up))
        samples.append(daemon.rss_anon())
    built = max(samples)

    def sample_until(done):
        samples.clear()
        wait_until(lambda: samples.append(daemon.rss_anon()) or done(), 1800, interval=0.02)
        return max(samples)

    daemon.kill()
    daemon.start(wait=False)
    replayed = sample_until(lambda: len(daemon.logs("ready")) == 2)
    assert daemon.status()["pending"] == rows
    sink.start()
    drained = sample_until(lambda: not daemon.status()["pending"])
    print(f"{empty=:,} {built=:,} {replayed=:,} {drained=:,}")
    assert sink.received == rows + 1
    assert max(built, replayed, drained) <= 350e6
    assert (max(built, replayed) - empty) / (rows - warm_up) <= 64


def test_ten_minutes_of_steady_load_leave_memory_and_open_files_flat(daemons, sink):
    """The keys repeat, since a mirror takes memory for each row that it has."""
    daemon = daemons(sink, {"journal": {"roll_cycle": "minutely"}}, env=STEADY_HEAP)
    client, samples, started = daemon.client(), [], time.monotonic()
    with ThreadPoolExecutor(8) as writers:
        for second in range(600):
            rows = (row(n % 10_000) for n in range(second * 200, (second + 1) * 200))
            list(writers.map(partial(client.upsert, "memories"), rows))
            daemon.status()  # on a new connection
            time.sleep(max(started + second + 1 - time.monotonic(), 0))
            mappings = Path(f"/proc/{daemon.pid}/maps").read_text().count(".lmdb")
            samples.append((daemon.rss_anon(), daemon.open_files(), mappings))
    early, late = (
        [*map(statistics.median, zip(*part, strict=True))]
        for part in (samples[120:240], samples[480:])
    )
    print("each half minute:", samples[::30])
    assert late[0] - early[0] < 3e6
    assert late[1] <= early[1] + 1
    assert late[2] <= early[2] + 1


def test_a_collection_that_outgrows_its_mirror_takes_no_more_memory(daemons, sink):
    """An automatic mirror ends at 100,000 rows."""
    daemon, samples = daemons(sink, env=STEADY_HEAP), []
    for first in range(0, 400_000, 20_000):
        write_singly(daemon, range(first, first + 20_000))
        daemon.wait_drained()
        samples.append(daemon.rss_anon())
    print("each 20,000 rows:", samples)
    assert max(samples) <= 150e6
    assert statistics.median(samples[15:]) - statistics.median(samples[10:15]) < 3e6
