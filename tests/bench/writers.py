"""Each contender's write call, and processes that time it. Only light imports belong here."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from typing import NamedTuple

import msgpack

from tests.bench import rows as bench_rows
from tests.bench.rows import COLLECTION

_packer = msgpack.Packer()


def blob(rows):
    """What a careful user of a plain queue would store: one msgpack blob a call, vectors raw."""
    return _packer.pack([{**row, "vector": row["vector"].tobytes()} for row in rows])


def queue(socket):
    from milvus_queue import Client

    client = Client(socket, timeout=60)
    return lambda rows: client.upsert(COLLECTION, rows)


def redis(socket):
    from redis import Redis

    client = Redis(unix_socket_path=str(socket), single_connection_client=True)
    return lambda rows: client.xadd(COLLECTION, {"rows": blob(rows)})


def huey(path):
    from huey.storage import SqliteStorage

    storage = SqliteStorage(COLLECTION, filename=str(path), fsync=True, timeout=120)
    return lambda rows: storage.enqueue(blob(rows))


def persist_queue(path):
    from persistqueue import SQLiteQueue

    # It keeps SQLite's default, synchronous=FULL. Its file queue does not sync each put.
    storage = SQLiteQueue(str(path), auto_commit=True, timeout=120)
    return lambda rows: storage.put(blob(rows))


def pymilvus(uri):
    from pymilvus import MilvusClient

    client = MilvusClient(uri)
    return lambda rows: client.upsert(COLLECTION, rows)


class Timings(NamedTuple):
    started: float
    ended: float
    latencies: list  # of every call, ascending

    def quantile_ms(self, share):
        return self.latencies[int(share * (len(self.latencies) - 1))] * 1000


def run(connect, address, *, processes, rows_a_call=1, seconds=None, calls=None, hot=0.0):
    """Write for `seconds`, or make `calls` calls in each process. The processes start together."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "milvus_queue"])
    barrier = context.Barrier(processes)
    with ProcessPoolExecutor(processes, context, _keep, (barrier,)) as pool:
        work = (connect, address, rows_a_call, seconds, calls, hot)
        done = [job.result() for job in [pool.submit(_write, n, *work) for n in range(processes)]]
    latencies = sorted(latency for one in done for latency in one.latencies)
    return Timings(min(one.started for one in done), max(one.ended for one in done), latencies)


_shared = {}


def _keep(barrier):
    _shared["barrier"] = barrier


def _write(writer, connect, address, rows_a_call, seconds, calls, hot):
    # Each contender gets vectors in the form that it takes fastest.
    count = (calls or max(2000 // rows_a_call, 4)) * rows_a_call
    rows = bench_rows.make(count, writer, hot=hot, lists=connect is pymilvus)
    batches = [rows[start : start + rows_a_call] for start in range(0, count, rows_a_call)]
    write = connect(address)
    write(batches[0])  # connections and schemas are fetched before the clock starts
    _shared["barrier"].wait(120)
    latencies = []
    started = now = time.monotonic()
    for batch in batches if calls else cycle(batches):
        write(batch)
        before, now = now, time.monotonic()
        latencies.append(now - before)
        if seconds and now - started > seconds:
            break
    return Timings(started, now, latencies)
