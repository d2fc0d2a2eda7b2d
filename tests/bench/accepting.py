"""How fast a write is acknowledged."""

import os
import shutil
import threading
import time
from contextlib import contextmanager
from functools import partial
from statistics import median

from milvus_queue import Client
from tests.bench import rows, servers, writers
from tests.bench.report import OURS, Target, Work

SECONDS = 2
QUEUES = {
    OURS: servers.queue_alone,
    "Redis": servers.redis,
    "huey": servers.huey,
    "persist-queue": servers.persist_queue,
}


# Holds each sync up for 5 ms, as a network disk would.
SLOW_DISK = [
    *("strace", "-f", "--seccomp-bpf", "-qq", "-o", "/dev/null"),
    *("-e", "fdatasync", "-e", "inject=fdatasync:delay_exit=5000"),
]


def _round(server, processes, rows_a_call):
    with server() as (connect, address):
        timings = writers.run(
            connect, address, processes=processes, rows_a_call=rows_a_call, seconds=SECONDS
        )
    return {
        "rows/s": len(timings.latencies) * rows_a_call / (timings.ended - timings.started),
        "ms median": timings.quantile_ms(0.5),
        "ms p99": timings.quantile_ms(0.99),
    }


def _contenders(queues, processes, rows_a_call=1):
    return {
        name: partial(_round, server, processes, rows_a_call) for name, server in queues.items()
    }


def _slow_disk_with_status():
    waits, done = [], threading.Event()

    @contextmanager
    def watched():
        with servers.queue_alone(SLOW_DISK) as (connect, socket), Client(socket) as client:

            def ask():
                while not done.wait(0.05):
                    started = time.monotonic()
                    if client.status()["pending"] > 100:
                        waits.append(time.monotonic() - started)

            asking = threading.Thread(target=ask)
            asking.start()
            yield connect, socket
            done.set()
            asking.join()

    return _round(watched, 32, 1) | {"ms for status": median(waits) * 1000}


def _disk_alone():
    """Appending and syncing the same bytes, with nothing else to do."""
    blob = writers.blob(rows.make(256))
    with servers.scratch() as directory, (directory / "file").open("wb", buffering=0) as file:
        started, calls = time.monotonic(), 0
        while time.monotonic() - started < SECONDS:
            file.write(blob)
            os.fdatasync(file)
            calls += 1
        return {"rows/s": calls * 256 / (time.monotonic() - started)}


def works():
    yield Work(
        "many",
        "32 processes, one row a call",
        _contenders(QUEUES, 32),
        [Target("rows/s", 2)],
    )
    more = {f"{OURS}, draining": servers.queue_draining, "pymilvus": servers.pymilvus}
    yield Work(
        "one",
        "One writer, one row a call",
        _contenders(QUEUES | more, 1),
        [Target("ms median", 1.25, ("Redis",))],
    )
    yield Work(
        "bulk",
        "4 processes, 256 rows a call",
        _contenders(QUEUES, 4, 256) | {"a bare file": _disk_alone},
        [Target("rows/s", 1.2, tuple(QUEUES)[1:])],
    )
    if shutil.which("strace"):
        slow = {OURS: _slow_disk_with_status} | _contenders(
            {"Redis": partial(servers.redis, SLOW_DISK)}, 32
        )
        yield Work("slow-disk", "32 processes, and a sync takes 5 ms", slow)
