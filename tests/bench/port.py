"""Unmodified pymilvus through the port, beside the same calls straight to Lite."""

import time
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from statistics import median

from grpc import RpcError

from tests.bench import rows, servers
from tests.bench.report import OURS, Target, Work
from tests.bench.rows import COLLECTION

DIRECT = "pymilvus direct"
# Lite's search slows with each row, so the first turns show our share best.
FIRST, TURNS = 64, 256


def median_ms(call, arguments):
    times = []
    for argument in arguments:
        started = time.perf_counter()
        call(argument)
        times.append(time.perf_counter() - started)
    return median(times) * 1000


@contextmanager
def _client(through_port, *, far=False, settings=None):
    with servers.lite() as lite, servers.far_from(lite) if far else nullcontext(lite) as milvus:
        if not through_port:
            yield milvus.admin, milvus
            return
        with servers.daemon(milvus, settings, port=True) as daemon:
            yield daemon.milvus_client(), milvus


def _timed_upserts(client, rows_a_call, calls):
    made = rows.make(rows_a_call * calls, lists=True)
    batches = [made[start : start + rows_a_call] for start in range(0, len(made), rows_a_call)]
    return {"ms": median_ms(partial(client.upsert, COLLECTION), batches)}


def _upserts(through_port, rows_a_call, calls, *, far=False):
    """The drain is running, so Lite takes the same rows in both cases."""
    with _client(through_port, far=far) as (client, _):
        return _timed_upserts(client, rows_a_call, calls)


def _get(client, row):
    return client.get(COLLECTION, row["id"], ["text"], consistency_level="Strong")[0]


def _search(client, row):
    hits = client.search(
        COLLECTION, [row["vector"]], limit=5, output_fields=["text"], consistency_level="Strong"
    )
    return hits[0][0]["entity"]


def _write_then(read, through_port, *, far=False):
    """An agent's turn. Straight to Milvus, only a Strong read is sure to see the write."""
    with _client(through_port, far=far) as (client, _):

        def turn(row):
            client.upsert(COLLECTION, row)
            assert read(client, row)["text"] == row["text"]

        made = rows.make(TURNS, lists=True)
        return {"ms at first": median_ms(turn, made[:FIRST]), "ms": median_ms(turn, made[FIRST:])}


def _far(through_port):
    return {
        "ms upsert": _upserts(through_port, 1, 500, far=True)["ms"],
        "ms upsert, get": _write_then(_get, through_port, far=True)["ms"],
        "ms upsert, search": _write_then(_search, through_port, far=True)["ms"],
    }


def _floor(rows_a_call, calls):
    with servers.sink() as sink:
        return _timed_upserts(sink.admin, rows_a_call, calls)


def _reads():
    never_held = {"port": {"wait": "0s"}}
    with _client(True, settings=never_held) as (client, milvus):
        client.upsert(COLLECTION, rows.make(100, lists=True))
        ids = [[f"0-{n}"] for n in range(100)]
        turns = [
            [median_ms(partial(c.get, COLLECTION), ids) for c in (client, milvus.admin)]
            for _ in range(7)
        ]
        forwarded, direct = map(median, zip(*turns, strict=True))
        milvus.kill()

        def degraded(keys):
            with suppress(RpcError):  # the mirror answers no Strong read
                client.get(COLLECTION, keys, consistency_level="Strong")
                raise AssertionError("the read was answered")

        return {
            "ms direct": direct,
            "ms more": forwarded - direct,
            "ms degraded": median_ms(degraded, ids[:50]),
        }


def works():
    for name, read in (("get", _get), ("search", _search)):
        yield Work(
            f"write-{name}",
            f"The port: one row, then a {name} that finds it",
            {OURS: partial(_write_then, read, True), DIRECT: partial(_write_then, read, False)},
            [Target("ms at first", 1 / 1.5), Target("ms", 1 / 1.5)],
        )
    yield Work(
        "far",
        "The port, with Milvus 2 ms away",
        {OURS: partial(_far, True), DIRECT: partial(_far, False)},
        [Target("ms upsert", 2), Target("ms upsert, get", 1), Target("ms upsert, search", 1)],
    )
    for name, title, size, calls, ratio in (
        ("port-one", "The port: a single-row upsert", 1, 1500, 1.25),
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
