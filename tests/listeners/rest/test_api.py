"""REST through a real daemon: before Lite, and before the stand-in with a recording REST API."""

import base64
import json
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from pymilvus import AnnSearchRequest, DataType, RRFRanker, WeightedRanker

from tests.support.accounts import Account
from tests.support.daemon import Daemon
from tests.support.raw import Raw, upsert_request
from tests.support.rest import Rest, RestMock
from tests.support.samples import (
    bm25_schema,
    memories_schema,
    memory,
    numbered,
    numbered_schema,
    vector,
)
from tests.support.standin import ECHO, StandIn
from tests.support.waiting import wait_until

TOKEN = "ann:s3cret"
BIG = 2**63 - 1
SHORT = {"Request-Timeout": "1"}


@pytest.fixture(scope="module")
def shared():
    with StandIn(token=TOKEN) as standin, RestMock() as http:
        settings = {"milvus": {"rest_uri": http.uri}}
        with Daemon(standin, settings, port=True, env={"MILVUS_QUEUE_TOKEN": TOKEN}) as daemon:
            rest = Rest(daemon.start().port_uri, TOKEN)
            yield SimpleNamespace(standin=standin, http=http, daemon=daemon, rest=rest)


@pytest.fixture
def rig(shared, name):
    shared.standin.create(name)
    shared.http.requests.clear()
    shared.http.answer, shared.http.status = {"code": 0, "data": "Milvus's own"}, 200
    shared.http.hang_up = False
    yield shared
    shared.standin.faults.clear()
    assert "Traceback" not in shared.daemon.log_text(), shared.daemon.log_text()
    assert shared.daemon.status()["dead"] == 0


@contextmanager
def outage(rig):
    rig.standin.stop()
    try:
        wait_until(lambda: rig.daemon.status()["circuit"] != "closed")
        yield
    finally:
        rig.standin.start()
        wait_until(lambda: rig.daemon.status()["milvus"]["up"])


def test_writes_are_journaled_through_an_outage_in_milvus_own_reply_shapes(rig, name):
    def post(route, **body):
        return rig.rest.post(f"entities/{route}", collectionName=name, **body)

    inserted = post("insert", data=[memory("a"), memory("b")])
    assert inserted == {"code": 0, "cost": 0, "data": {"insertCount": 2, "insertIds": ["a", "b"]}}
    with outage(rig):
        upserted = post("upsert", data=[memory("c", rank=BIG, extra=[BIG])])
        assert upserted["data"] == {"upsertCount": 1, "upsertIds": ["c"]}
        assert post("upsert", data=[{"id": "b", "text": "new"}], partialUpdate=True)["code"] == 0
        deleted = post("delete", filter="id in {ids}", exprParams={"ids": ["a", 'x", "b']})
        assert deleted["data"] == {"deleteCount": 2}
        wrong = post("upsert", data=[memory("d", vector=[1])])
        assert wrong["code"] == 1804 and "dimension 4" in wrong["message"]
        listed = rig.rest.v2("collections/list", {}, SHORT)
        assert (listed.status, listed.json["code"]) == (503, 2)
        assert "is degraded" in listed.json["message"]
        with grpc.insecure_channel(rig.daemon.port_uri.removeprefix("http://")) as channel:
            health, ask = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest
            serving = health_pb2.HealthCheckResponse(status="SERVING")
            assert (
                health.Check(ask(), timeout=10) == next(health.Watch(ask(), timeout=10)) == serving
            )
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                health.Check(ask(service="other"), timeout=10)
        with Raw(rig.daemon.port_uri, token=TOKEN) as raw, pytest.raises(grpc.RpcError):
            raw.call("CheckHealth", timeout=0.3)
    rig.daemon.wait_drained()
    assert rig.standin.rows(name) == [memory("b", text="new"), memory("c", rank=BIG, extra=[BIG])]
    assert rig.http.requests == []


def test_in_an_outage_a_loose_value_is_stored_or_waits_for_milvus(rig, name):
    def upsert(row):
        return rig.rest.v2("entities/upsert", {"collectionName": name, "data": [row]}, SHORT)

    assert upsert(memory("a")).json["code"] == 0
    with outage(rig):
        assert upsert(memory("a", rank=5.0, vector="[1, 2, 3, 4]")).json["code"] == 0
        assert upsert(memory("b", text=1.5)).status == 503
    rig.daemon.wait_drained()
    assert rig.standin.rows(name) == [memory("a", rank=5, vector=[1, 2, 3, 4])]


def test_a_large_body_whose_strings_are_full_of_commas_is_stored(rig, name):
    rows = [memory(str(key), note="," * 60_000) for key in range(285)]
    assert rig.rest.post("entities/upsert", collectionName=name, data=rows)["code"] == 0
    rig.daemon.wait_drained()
    assert rig.standin.by_key(name) == {row["id"]: row for row in rows}


def test_json_of_too_many_values_is_refused_by_rest_and_not_decoded_by_grpc(rig, name):
    rows = [memory(str(key), note=[{}] * 14_000) for key in range(100)]
    refused = rig.rest.v2("entities/upsert", {"collectionName": name, "data": rows})
    assert refused.status == 413 and "8,000,000 values" in refused.json["message"]
    rig.standin.faults.fail(9, method="Upsert")  # which only a write-through would be told
    request = upsert_request(name, memories_schema(), [row | {"note": 0} for row in rows])
    [dynamic] = (column for column in request.fields_data if column.is_dynamic)
    dynamic.scalars.json_data.data[:] = [json.dumps({"note": rows[0]["note"]}).encode()] * len(rows)
    with Raw(rig.daemon.port_uri, token=TOKEN) as raw:
        assert raw.code("Upsert", request) == 9


def test_large_headers_and_compressed_messages_are_served_and_reach_milvus(rig, name):
    mesh = "x" * 500_000
    assert rig.rest.v2("collections/list", {}, {"X-Mesh": mesh[:60_000]}).status == 200
    assert rig.http.requests[0].headers["X-Mesh"] == mesh[:60_000]
    with Raw(rig.daemon.port_uri, token=TOKEN) as raw:
        echo = partial(raw.channel.unary_unary(ECHO), timeout=10, compression=grpc.Compression.Gzip)
        for size in (12_000, len(mesh)):
            assert echo(bytes(999), metadata=[*raw.metadata, ("x-mesh", mesh[:size])]) == bytes(999)
            assert rig.standin.calls_to("Echo")[-1].metadata["x-mesh"] == mesh[:size]
        with pytest.raises(grpc.RpcError, match=r"(?s)RESOURCE_EXHAUSTED.*metadata"):
            echo(b"", metadata=[*raw.metadata, ("x-mesh", mesh * 3)])


def test_a_read_waits_for_earlier_writes_then_gets_milvus_own_response(rig, name):
    rig.http.answer = lambda _: {"code": 0, "data": sorted(rig.standin.by_key(name))}
    rig.standin.faults.delay(0.05, method="Upsert")
    asks = {
        "/v2/vectordb/entities/query": {"filter": 'id != ""', "consistencylevel": "Bounded"},
        "/v2/vectordb/entities/hybrid_search": {"search": []},
        "/v2/vectordb/collections/get_stats": {},
        "/v1/vector/query": {"filter": 'id != ""'},
    }
    for number, (target, body) in enumerate(asks.items()):
        rig.rest.post("entities/upsert", collectionName=name, data=[memory(str(number))])
        reply = rig.rest.send("POST", target, {"collectionName": name, **body})
        assert (len(reply.json["data"]), reply.headers["X-From"]) == (number + 1, "mock")
    levels = [request.json.get("consistencyLevel") for request in rig.http.requests]
    assert levels == ["Strong", "Strong", None, None]
    assert "consistencylevel" not in rig.http.requests[0].json


@pytest.mark.parametrize(
    ("target", "body"),
    [
        ("/v1/vector/insert", {"data": {}}),
        ("/v2/vectordb/entities/upsert", {"data": [{"id": "x"}]}),
        ("/v2/vectordb/entities/upsert", {"data": [memory("x")], "fieldOps": [{}]}),
        ("/v2/vectordb/entities/delete", {"filter": "rank > 0"}),
        ("/v2/vectordb/collections/%64rop", {}),
        ("/v2/vectordb/collections/truncate", {}),
    ],
)
def test_what_only_milvus_can_judge_goes_as_it_came_after_earlier_writes(rig, name, target, body):
    rig.http.answer = lambda _: {"code": 1804, "message": str(sorted(rig.standin.by_key(name)))}
    rig.standin.faults.delay(0.05, method="Upsert")
    rig.rest.post("entities/upsert", collectionName=name, data=[memory("a")])
    sent = json.dumps({"collectionName": name, **body}).encode()
    assert rig.rest.send("POST", target, sent).json == {"code": 1804, "message": "['a']"}
    assert [request.body for request in rig.http.requests] == [sent]


def test_a_forwarded_write_is_held_by_a_pause_and_never_sent_twice(rig, name):
    body = {"collectionName": name, "data": {}}
    rig.daemon.cli("pause", name)
    with ThreadPoolExecutor() as threads:
        held = threads.submit(rig.rest.send, "POST", "/v1/vector/insert", body)
        refused = rig.rest.send("POST", "/v1/vector/insert", body, SHORT)
        assert refused.status == 503 and "paused" in refused.json["message"]
        assert rig.http.requests == []
        rig.http.hang_up = True
        rig.daemon.cli("resume", name)
        assert held.result().status == 502
    assert len(rig.http.requests) == 1


def test_any_other_request_passes_through_with_its_headers_and_status(rig):
    rig.http.status = 418
    reply = rig.rest.send("GET", "/new/route?a=%20", headers={"X-Mine": "1"})
    assert (reply.status, reply.json["data"]) == (418, "Milvus's own")
    [request] = rig.http.requests
    assert (request.method, request.target) == ("GET", "/new/route?a=%20")
    assert (request.headers["X-Mine"], request.headers["Authorization"]) == ("1", f"Bearer {TOKEN}")


def test_a_milvus_without_rest_v2_is_asked_by_grpc(rig, name):
    rig.http.status, rig.http.answer = 404, "404 page not found"
    rig.rest.post("entities/upsert", collectionName=name, data=[memory("a", rank=1), memory("b")])
    deleted = rig.rest.post("entities/delete", collectionName=name, filter="rank == 1")
    assert deleted["data"] == {"deleteCount": 1}
    found = rig.rest.post("entities/get", collectionName=name, id=["a", "b"], outputFields=["id"])
    assert found["data"] == [{"id": "b"}]
    assert rig.rest.post("entities/upsert", collectionName=name, data=[{}])["code"] == 1804


def test_a_caller_needs_a_token_in_any_of_the_forms_that_milvus_takes(rig, name):
    write = {"collectionName": name, "data": [memory("a")]}
    for token in (None, "wrong", TOKEN + "x", "é"):
        stranger = Rest(rig.daemon.port_uri, token)
        for target in ("/v2/vectordb/entities/upsert", "/v1/vector/insert", "/anything"):
            reply = stranger.send("POST", target, write)
            assert (reply.status, reply.json["code"]) == (401, 1800)
    assert rig.http.requests == [] and rig.standin.rows(name) == []
    for header in (TOKEN, f"Basic {base64.b64encode(TOKEN.encode()).decode()}"):
        assert rig.rest.v2("entities/upsert", write, {"Authorization": header}).json["code"] == 0


def test_a_body_that_is_not_json_is_refused_at_once(rig):
    for raw in (b"", b"{", b"[]"):
        assert rig.rest.v2("entities/insert", raw).json["code"] == 1801
    assert rig.http.requests == []


def test_the_database_is_the_bodys_or_else_the_headers(rig, name):
    write, elsewhere = {"collectionName": name, "data": [memory("a")]}, {"DB-Name": "other"}
    assert rig.rest.v2("entities/insert", write, elsewhere).json["data"] == "Milvus's own"
    reply = rig.rest.v2("entities/insert", write | {"dbName": "default"}, elsewhere)
    assert reply.json["data"]["insertCount"] == 1


def test_on_lite_the_daemon_serves_rows_itself_and_says_what_it_cannot(daemons, lite, name):
    lite.create(name, numbered_schema(enable_dynamic_field=True))
    daemon = daemons(lite, port=True)

    def post(route, headers=None, **body):
        return Rest(daemon.port_uri).v2(route, {"collectionName": name, **body}, headers).json

    rows = [numbered(1, x=1, tag="a"), numbered(2, x=2), numbered(BIG, x=3, vector=[0.1, 0, 0, 9])]
    assert post("entities/insert", data=rows)["data"]["insertIds"] == [1, 2, BIG]
    assert post("entities/get", id=str(BIG))["data"] == [rows[2]]
    as_text = {"Accept-Type-Allow-Int64": "false"}
    tagged = post("entities/query", as_text, filter="x < 2", outputFields=["tag"])
    assert tagged["data"] == [{"id": "1", "tag": "a"}]
    assert post("entities/query", outputFields=["count(*)"])["data"] == [{"count(*)": 3}]
    found = post("entities/search", data=[vector(1), vector(2)], limit=1, outputFields=["x"])
    assert found["data"] == [{"id": key, "x": key, "distance": 0} for key in (1, 2)]
    assert found["topks"] == [1, 1]
    assert post("entities/query", filter="x < 2", outputFields=[])["data"] == [{"id": 1}]
    assert post("entities/search", data=[vector(1)], limit=1)["data"] == [{"id": 1, "distance": 0}]
    with Raw(daemon.port_uri) as raw:  # Lite itself refuses these headers
        raw.metadata.append(("x-mesh", "x" * 20_000))
        assert raw.code("GetCollectionStatistics", collection_name=name) == 0
    assert post("entities/delete", filter="x > 1")["data"] == {"deleteCount": 2}
    assert post("entities/query", filter="x ==")["code"] == 1100
    assert post("entities/insert")["code"] == 1802
    assert post("entities/insert", collectionName="absent", data=rows)["code"] == 100
    for refused in (post("collections/drop"), post("entities/search", ids=[1])):
        assert refused["code"] == 10 and "Lite has no REST API" in refused["message"]
    if shutil.which("curl"):
        url, body = f"{daemon.port_uri}/v2/vectordb/entities/get", {"collectionName": name, "id": 1}
        command = ["curl", "-sS", "--noproxy", "*", "--http2", url, "-d", json.dumps(body)]
        assert [row["tag"] for row in json.loads(subprocess.check_output(command))["data"]] == ["a"]


def test_searches_by_text_by_sparse_vector_and_by_both_match_pymilvus(daemons, lite, name):
    schema = bm25_schema()
    schema.add_field("vector", DataType.FLOAT_VECTOR, dim=4)
    schema.add_field("weights", DataType.SPARSE_FLOAT_VECTOR)
    texts = ["red fox", "red red wine", "blue fox den", "green tea", "fox"]
    rows = [
        {"id": key, "text": text, "vector": vector(key), "weights": {7: key + 1.0, key: 0.5}}
        for key, text in enumerate(texts)
    ]
    lite.admin.insert(lite.create(name, schema), rows)
    rest = Rest(daemons(lite, port=True).port_uri)

    def post(route, **body):
        return rest.post(f"entities/{route}", collectionName=name, outputFields=["text"], **body)

    def assert_same(reply, direct):
        [hits] = direct
        assert hits and reply.get("topks") == [len(hits)], reply
        assert reply["data"] == [
            {"id": hit.id, "text": texts[hit.id], "distance": pytest.approx(hit.distance)}
            for hit in hits
        ]

    for field, given, plain in [
        ("terms", "red fox", "red fox"),
        ("weights", {"7": 0.5, "2": 9}, {7: 0.5, 2: 9.0}),
        ("weights", {"indices": [7, 2], "values": [0.5, 9]}, {7: 0.5, 2: 9.0}),
    ]:
        direct = lite.admin.search(name, [plain], anns_field=field, limit=3)
        assert_same(post("search", data=[given], annsField=field, limit=3), direct)
    near = {"data": [vector(1)], "ANNSFIELD": "vector", "Limit": 4, "params": None}
    near |= {"filter": "id != {key}", "exprParams": {"key": 2}, "metricType": "L2"}
    both = [near, {"data": ["fox"], "annsField": "terms", "limit": 2}]
    requests = [
        AnnSearchRequest([vector(1)], "vector", {}, 4, "id != 2"),
        AnnSearchRequest(["fox"], "terms", {}, 2),
    ]
    rrf = {"Strategy": "rrf", "params": {"k": 10}}
    weighted = {"strategy": "weighted", "params": {"weights": [0.2, 0.7], "norm_score": True}}
    for route, rerank, ranker, offset in [
        ("hybrid_search", rrf, RRFRanker(10), 0),
        ("advanced_search", weighted, WeightedRanker(0.2, 0.7), 1),
    ]:
        direct = lite.admin.hybrid_search(name, requests, ranker, limit=3, offset=offset)
        assert_same(post(route, search=both, rerank=rerank, limit=3, offset=offset), direct)
    for change, code in [({"new": 1}, 10), ({"Limit": 0}, 10), ({"Limit": "4"}, 1801)]:
        assert post("hybrid_search", search=[near | change], rerank=rrf)["code"] == code
    assert post("hybrid_search", search=both, rerank=rrf | {"new": 1})["code"] == 10


def test_a_caller_that_may_write_but_not_describe_is_judged_by_milvus(rig, name):
    bob = Account(rig.standin, f"bob_{name}")
    rig.standin.admin.create_database(name)
    rig.standin.admin.grant_privilege(f"r_bob_{name}", "Collection", "Insert", "*", db_name=name)
    rig.standin.create("new", db=name)
    reply = Rest(rig.daemon.port_uri, bob.token).post(
        "entities/insert", dbName=name, collectionName="new", data=[memory("a")]
    )
    assert reply["code"] == 0


def test_a_caller_that_hangs_up_while_its_token_waits_to_be_checked_is_never_served(rig, name):
    stranger = Account(rig.standin, name).grant("*", "Upsert", "Query", "Insert", "Delete")
    body = json.dumps({"collectionName": name, "filter": 'id in ["k"]'})
    head = f"Authorization: Bearer {stranger.token}\r\nContent-Length: {len(body)}\r\nHost: x"

    def held():
        return rig.daemon.status()["calls"]["held"]

    with outage(rig), socket.create_connection(("127.0.0.1", rig.daemon.port)) as caller:
        caller.sendall(
            f"POST /v2/vectordb/entities/delete HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()
        )
        wait_until(held)
        time.sleep(1)  # a close that comes at once counts as a half-close
        caller.close()
        wait_until(lambda: not held())


def test_a_field_that_was_added_directly_is_in_the_next_read(standin, daemons, name):
    standin.admin.upsert(standin.create(name, numbered_schema()), numbered(1))
    rest = Rest(daemons(standin, port=True).port_uri)
    query = partial(rest.post, "entities/query", collectionName=name, filter="id > 0")
    assert "more" not in query()["data"][0]
    standin.admin.add_collection_field(name, "more", DataType.INT64, nullable=True)
    assert query()["data"][0]["more"] is None
