"""What one caller or one collection costs the others."""

import multiprocessing
import os
import re
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import grpc
from pymilvus.grpc_gen import milvus_pb2

from milvus_queue import Client
from milvus_queue.client.protocol import Call
from tests.bench import rows, servers
from tests.bench.conflicts import OFF, WITHOUT
from tests.bench.report import OURS, Target, Work
from tests.bench.rows import COLLECTION
from tests.support.ports import HOST
from tests.support.raw import upsert_request
from tests.support.waiting import wait_until

LARGE_ROWS = 18_000  # 60 MiB
IDS = 30_000_000
HELD = 2000


def _write_until(socket, done, longest_s):
    [row] = rows.make(1)
    with Client(socket, timeout=120) as queue:
        queue.upsert("other", row)
        longest_s.value = 0
        while not done.wait(0.005):
            started = time.perf_counter()
            queue.upsert("other", row)
            longest_s.value = max(longest_s.value, time.perf_counter() - started)


@contextmanager
def longest_write(daemon, results, measure):
    """Another process writes to the collection `other` for as long as the block runs."""
    context = multiprocessing.get_context("forkserver")
    done, longest_s = context.Event(), context.Value("d", -1)
    writer = context.Process(target=_write_until, args=(daemon.socket, done, longest_s))
    writer.start()
    try:
        wait_until(lambda: longest_s.value >= 0, 60)
        yield
    finally:
        done.set()
        writer.join()
    results[measure] = longest_s.value * 1000


@contextmanager
def _port_call(daemon, method):
    with grpc.insecure_channel(f"{HOST}:{daemon.port}") as channel:
        yield channel.unary_unary(f"/milvus.proto.milvus.MilvusService/{method}")


def _peak_mb(daemon):
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())[1]) / 1e3
    )


def _large_call(method, make):
    """Until the call is delivered. With no `method`, it goes through the Python client."""
    given = make()
    with servers.sink() as milvus:
        milvus.create("other", rows.schema())
        milvus.create("numbered", rows.schema(integer_keys=True))
        with servers.daemon(milvus, port=True) as daemon, _port_call(daemon, method) as call:
            results, before, client = {}, _peak_mb(daemon), daemon.client(timeout=120)
            with longest_write(daemon, results, "ms longest write"):
                if method:
                    assert not milvus_pb2.MutationResult.FromString(call(given)).status.code
                else:
                    client.upsert(COLLECTION, given)
                client.flush()
            return results | {"MB more at its peak": _peak_mb(daemon) - before}


def _upsert():
    return upsert_request(COLLECTION, rows.schema(), rows.make(LARGE_ROWS)).SerializeToString()


def _delete():
    text = f"id in [{'1,' * IDS}1]"
    return milvus_pb2.DeleteRequest(collection_name="numbered", expr=text).SerializeToString()


def _cpu_s(daemon):
    times = Path(f"/proc/{daemon.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, times)) / os.sysconf("SC_CLK_TCK")


def _collections(count, settings=None):
    """One pending row in each."""
    with servers.sink() as milvus, servers.daemon(milvus, settings, paused=True) as daemon:
        client, [row] = daemon.client(timeout=600), rows.make(1, dim=8)
        schema = rows.schema(8)
        for number in range(count):
            milvus.admin.create_collection(f"c{number}", schema=schema)
            client.upsert(f"c{number}", row)
        results = {}
        for command in ("check", "outages", "status"):
            started = time.perf_counter()
            lines = daemon.cli(command).stdout.count("\n")
            results |= {f"s {command}": time.perf_counter() - started, f"lines of {command}": lines}
        before = _cpu_s(daemon)
        client.ask(Call("pause", {"lane": None, "paused": False}))
        client.flush()
        return {"ms of CPU a collection": (_cpu_s(daemon) - before) * 1000 / count} | results


def _held():
    """From when Milvus answers again until the last held call has its reply."""
    with (
        servers.lite() as milvus,
        servers.daemon(milvus, port=True) as daemon,
        _port_call(daemon, "GetCollectionStatistics") as call,
    ):
        request = milvus_pb2.GetCollectionStatisticsRequest(collection_name=COLLECTION)
        call(request := request.SerializeToString())
        milvus.kill()
        wait_until(lambda: not daemon.status()["milvus"]["up"], 30)
        before = daemon.rss_anon()
        calls = [call.future(request) for _ in range(HELD)]
        wait_until(lambda: daemon.status()["calls"]["held"] == HELD, 60)
        grown = daemon.rss_anon() - before
        milvus.start()
        started = time.perf_counter()
        for future in calls:
            future.result()
        return {"s": time.perf_counter() - started, "kB a call": grown / HELD / 1e3}


def works():
    calls = {
        f"{OURS}: 60 MiB by the port": partial(_large_call, "Upsert", _upsert),
        f"{OURS}: 60 MiB by the client": partial(_large_call, "", partial(rows.make, LARGE_ROWS)),
        f"{OURS}: 30,000,000 ids": partial(_large_call, "Delete", _delete),
    }
    yield Work(
        "large-call",
        "How long one large call delays another caller's small write",
        calls | {"the target": lambda: {"ms longest write": 100}},
        [Target("ms longest write", 1, ours=name) for name in calls],
    )
    yield Work(
        "collections",
        "Draining one row from each of many collections",
        {f"{count:,} collections": partial(_collections, count) for count in (1000, 10_000)}
        | {f"1,000, {OFF}": partial(_collections, 1000, WITHOUT)},
        slow=True,
    )
    yield Work("held", f"{HELD:,} held calls are served after an outage", {OURS: _held})
