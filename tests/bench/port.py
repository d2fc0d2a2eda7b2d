"""Unmodified pymilvus through the port, beside the same calls straight to Lite."""

import time
from contextlib import contextmanager, suppress
from functools import partial
from statistics import median

from grpc import RpcError

from tests.bench import rows, servers
from tests.bench.report import OURS, Target, Work
from tests.bench.rows import COLLECTION

DIRECT = "pymilvus direct"


def median_ms(call, arguments):
    times = []
    for argument in arguments:
        started = time.perf_counter()
        call(argument)
        times.append(time.perf_counter() - started)
    return median(times) * 1000


@contextmanager
def _client(through_port):
    with servers.lite() as milvus:
        if not through_port:
            yield milvus.admin, milvus
            return
        with servers.daemon(milvus, port=True) as daemon:
            daemon.configure({"port": {"wait": "0s"}})  # so that a degraded read is not held
            yield daemon.milvus_client(), milvus


def _timed_upserts(client, rows_a_call, calls):
    made = rows.make(rows_a_call * calls, lists=True)
    batches = [made[start : start + rows_a_call] for start in range(0, len(made), rows_a_call)]
    return {"ms": median_ms(partial(client.upsert, COLLECTION), batches)}


def _upserts(through_port, rows_a_call, calls):
    """The drain is running, so Lite takes the same rows in both cases."""
    with _client(through_port) as (client, _):
        return _timed_upserts(client, rows_a_call, calls)


def _write_then_read(through_port):
    with _client(through_port) as (client, _):

        def step(row):
            client.upsert(COLLECTION, row)
            [found] = client.get(COLLECTION, row["id"], ["text"], consistency_level="Strong")
            assert found["text"] == row["text"]

        return {"ms": median_ms(step, rows.make(400, lists=True))}


def _floor(rows_a_call, calls):
    with servers.sink() as sink:
        return _timed_upserts(sink.admin, rows_a_call, calls)


def _reads():
    with _client(True) as (client, milvus):
        client.upsert(COLLECTION, rows.make(100, lists=True))
        ids = [[f"0-{n}"] for n in range(100)]
        turns = [
            [median_ms(partial(c.get, COLLECTION), ids) for c in (client, milvus.admin)]
            for _ in range(7)
        ]
        forwarded, direct = map(median, zip(*turns, strict=True))
        milvus.kill()

        def degraded(keys):
            with suppress(RpcError):
                client.get(COLLECTION, keys)
                raise AssertionError("the read was answered")

        return {
            "ms direct": direct,
            "ms more": forwarded - direct,
            "ms degraded": median_ms(degraded, ids[:50]),
        }


def works():
    yield Work(
        "write-read",
        "The port: one row, then a read of it",
        {OURS: partial(_write_then_read, True), DIRECT: partial(_write_then_read, False)},
        [Target("ms", 1 / 1.5)],
    )
    for name, title, size, calls, ratio in (
        ("port-one", "The port: a single-row upsert", 1, 1500, 1.5),
        ("port-bulk", "The port: a 1,000-row upsert", 1000, 12, 3),
    ):
        contenders = {
            OURS: partial(_upserts, True, size, calls),
            DIRECT: partial(_upserts, False, size, calls),
        }
        contenders["pymilvus, only acknowledged"] = partial(_floor, size, calls)
        yield Work(name, title, contenders, [Target("ms", ratio, (DIRECT,))])
    yield Work(
        "port-read",
        "The port: a read with nothing pending, and a degraded one",
        {OURS: _reads, "the target": lambda: {"ms more": 1, "ms degraded": 100}},
        [Target("ms more", 1), Target("ms degraded", 1)],
    )
