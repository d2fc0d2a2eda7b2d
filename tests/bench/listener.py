"""What the port's front costs a gRPC call, and REST beside pymilvus."""

import http.client
import time
from contextlib import closing
from functools import partial
from statistics import median

import grpc
import msgspec

from tests.bench import rows, servers
from tests.bench.report import OURS, Target, Work
from tests.bench.rows import COLLECTION
from tests.support.ports import HOST
from tests.support.raw import upsert_request

UPSERT = "/milvus.proto.milvus.MilvusService/Upsert"
BATCHES, BATCH_ROWS = 12, 1000


def _ms(call):
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000


def _front():
    """One daemon, called in turns through the front and on grpcio's private socket behind it."""
    request = upsert_request(COLLECTION, rows.schema(), rows.make(1)).SerializeToString()
    with (
        servers.sink() as milvus,
        servers.daemon(milvus, paused=True, port=True) as daemon,
        grpc.insecure_channel(f"{HOST}:{daemon.port}") as outer,
        grpc.insecure_channel(f"unix:{daemon.dir}/grpc.sock") as inner,
    ):
        calls = [partial(channel.unary_unary(UPSERT), request) for channel in (outer, inner)]
        turns = [[median(_ms(call) for _ in range(100)) for call in calls] for _ in range(15)]
        assert daemon.status()["pending"] > 0
    through, behind = map(median, zip(*turns, strict=True))
    return {"ms behind it": behind, "ms more": through - behind}


def _bulk(upserts):
    made = rows.make(BATCHES * BATCH_ROWS, lists=True)
    batches = [made[start : start + BATCH_ROWS] for start in range(0, len(made), BATCH_ROWS)]
    with servers.sink() as milvus, servers.daemon(milvus, paused=True, port=True) as daemon:
        times = upserts(daemon, batches)
        assert daemon.status()["pending"] == len(made)
    return times


def _by_pymilvus(daemon, batches):
    client = daemon.milvus_client()
    return {"ms": median(_ms(partial(client.upsert, COLLECTION, batch)) for batch in batches)}


def _by_rest(daemon, batches):
    """`ms` is from the request's first byte to the reply. Writing the JSON comes on top."""

    def post(body):
        connection.request("POST", "/v2/vectordb/entities/upsert", body)
        assert msgspec.json.decode(connection.getresponse().read())["code"] == 0

    documents = [{"collectionName": COLLECTION, "data": batch} for batch in batches]
    encoding_ms = median(_ms(partial(msgspec.json.encode, one)) for one in documents)
    with closing(http.client.HTTPConnection(HOST, daemon.port)) as connection:
        times = [_ms(partial(post, body)) for body in map(msgspec.json.encode, documents)]
    return {"ms": median(times), "ms to write the JSON": encoding_ms}


def works():
    yield Work(
        "port-front",
        "The port: what its front adds to a single-row gRPC upsert",
        {OURS: _front, "the target": lambda: {"ms more": 0.1}},
        [Target("ms more", 1)],
    )
    yield Work(
        "rest-bulk",
        "The port: a 1,000-row upsert by REST",
        {OURS: partial(_bulk, _by_rest), "pymilvus, by the port": partial(_bulk, _by_pymilvus)},
        [Target("ms", 1)],
    )
