"""How fast rows reach Milvus."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from redis import Redis

from milvus_queue.client.protocol import Call
from tests.bench import redis_worker, rows, servers, writers
from tests.bench.conflicts import OFF, WITHOUT
from tests.bench.report import OURS, Target, Work
from tests.bench.rows import COLLECTION

AGENTS = 8
# pymilvus gets fewer rows, as Lite slows down the more it holds.
OUR_ROWS, PYMILVUS_ROWS, SINK_ROWS = 16_000, 4000, 64_000
AGENT_ROWS = 500
REDIS = "Redis and a batching worker"


def _require_all(milvus, count, hot):
    made = (rows.make(count // AGENTS, writer, dim=1, hot=hot) for writer in range(AGENTS))
    expected = len({row["id"] for some in made for row in some})
    [found] = milvus.admin.query(COLLECTION, "id != ''", output_fields=["count(*)"])
    if found["count(*)"] != expected:
        raise AssertionError(f"Milvus holds {found['count(*)']} rows, not {expected}")


def _agents_through_the_queue(hot):
    with servers.lite() as milvus, servers.daemon(milvus) as daemon:
        timings = writers.run(
            writers.queue, daemon.socket, processes=AGENTS, calls=AGENT_ROWS, hot=hot
        )
        daemon.client().flush(600)
        elapsed = time.monotonic() - timings.started
        _require_all(milvus, AGENTS * AGENT_ROWS, hot)
    return {"rows/s": AGENTS * AGENT_ROWS / elapsed}


def _agents_through_redis(hot):
    with (
        servers.lite() as milvus,
        servers.redis() as (connect, socket),
        servers.redis_worker(socket, milvus),
        Redis(unix_socket_path=str(socket)) as redis,
    ):
        timings = writers.run(connect, socket, processes=AGENTS, calls=AGENT_ROWS, hot=hot)
        while not redis_worker.is_done(redis):
            time.sleep(0.005)
        elapsed = time.monotonic() - timings.started
        _require_all(milvus, AGENTS * AGENT_ROWS, hot)
    return {"rows/s": AGENTS * AGENT_ROWS / elapsed}


def _agents_direct(hot):
    with servers.lite() as milvus:
        timings = writers.run(
            writers.pymilvus, milvus.uri, processes=AGENTS, calls=AGENT_ROWS, hot=hot
        )
    return {"rows/s": AGENTS * AGENT_ROWS / (timings.ended - timings.started)}


def _backlog(server, count, settings=None):
    """A backlog of single-row writes, which is the most work for each row."""
    with server() as milvus, servers.daemon(milvus, settings, paused=True) as daemon:
        writers.run(writers.queue, daemon.socket, processes=AGENTS, calls=count // AGENTS)
        client = daemon.client()
        started = time.monotonic()
        client.ask(Call("pause", {"lane": None, "paused": False}))
        client.flush(600)
        elapsed = time.monotonic() - started
        if (counters := client.status()["counters"])["delivered"] < count:
            raise AssertionError(f"not everything was delivered: {counters}")
    return {"rows/s": count / elapsed}


def _pymilvus_threads(server, count, rows_a_call, threads):
    made = rows.make(count, lists=True)
    batches = [made[start : start + rows_a_call] for start in range(0, count, rows_a_call)]
    with server() as milvus, ThreadPoolExecutor(threads) as pool:
        upsert = partial(milvus.admin.upsert, COLLECTION)
        upsert(batches[0])
        started = time.monotonic()
        list(pool.map(upsert, batches))
        return {"rows/s": count / (time.monotonic() - started)}


def works():
    for name, title, hot, ratio in (
        ("agents", "8 agents of 500 single-row writes, until all is in Lite", 0.0, 5),
        ("hot", "The same, 90% rewrites of hot keys", 0.9, 8),
    ):
        contenders = {
            OURS: partial(_agents_through_the_queue, hot),
            "pymilvus": partial(_agents_direct, hot),
            REDIS: partial(_agents_through_redis, hot),
        }
        targets = [Target("rows/s", ratio, ("pymilvus",)), Target("rows/s", 2, (REDIS,))]
        yield Work(name, title, contenders, targets)
    yield Work(
        "backlog",
        "A backlog drains into Lite",
        {
            OURS: partial(_backlog, servers.lite, OUR_ROWS),
            "pymilvus, a row a call, 8 threads": partial(
                _pymilvus_threads, servers.lite, PYMILVUS_ROWS, 1, 8
            ),
        },
        [Target("rows/s", 4)],
    )
    yield Work(
        "sink",
        "A backlog drains into a server that only acknowledges",
        {
            OURS: partial(_backlog, servers.sink, SINK_ROWS),
            f"{OURS}, {OFF}": partial(_backlog, servers.sink, SINK_ROWS, WITHOUT),
            "pymilvus, 1,000 rows a call": partial(
                _pymilvus_threads, servers.sink, SINK_ROWS // 2, 1000, 1
            ),
        },
        [Target("rows/s", 3)],
    )
