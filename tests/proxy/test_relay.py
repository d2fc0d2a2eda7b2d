"""Every other call goes on as it came: bytes, headers, deadline, errors and streams."""

import queue

import grpc
import pytest
from grpc import StatusCode

from tests.proxy.rig import degraded, fails_with
from tests.support.model import Code
from tests.support.standin import ECHO, ECHO_STREAM
from tests.support.waiting import wait_until

HEADERS = (("dbname", "default"), ("client-request-id", "7"), ("trace-bin", b"\x00\xff"))


@pytest.mark.parametrize("method", ["Echo", "ShowCollections"])
def test_headers_and_the_deadline_reach_milvus(rig, method):
    call = rig.port.raw().channel.unary_unary(ECHO.replace("Echo", method))
    call(b"", metadata=HEADERS, timeout=100)
    call(b"", metadata=HEADERS)
    timed, endless = [c for c in rig.milvus.calls_to(method) if "trace-bin" in c.metadata]
    assert timed.metadata.items() >= set(HEADERS)
    assert 50 < timed.time_remaining < 103  # gRPC rounds a deadline up at each hop
    assert endless.time_remaining is None


def test_an_unknown_method_is_relayed_as_bytes(rig):
    channel, payload = rig.port.raw().channel, b"\xff" * (5 << 20)
    assert channel.unary_unary(ECHO)(payload, timeout=30) == payload


def test_a_method_that_milvus_lacks_too_is_always_unimplemented(any_rig):
    path = "/milvus.proto.milvus.ClientTelemetryService/ClientHeartbeat"
    heartbeat = any_rig.port.raw().channel.unary_unary(path)
    for _ in range(30):
        with fails_with(StatusCode.UNIMPLEMENTED):
            heartbeat(b"", timeout=30)


def test_a_stream_flows_both_ways_and_holds_no_grant(rig):
    outgoing = queue.Queue()
    replies = rig.port.raw().channel.stream_stream(ECHO_STREAM)(iter(outgoing.get, None))
    for payload in (b"one", b"", b"three"):
        outgoing.put(payload)
        assert next(replies) == payload
    assert rig.limiter("reads")["active"] == 0
    outgoing.put(None)
    assert list(replies) == []


def test_a_stream_that_an_outage_cuts_or_prevents_is_degraded(rig):
    outgoing, stream = queue.Queue(), rig.port.raw().channel.stream_stream(ECHO_STREAM)
    replies = stream(iter(outgoing.get, None), timeout=60)
    outgoing.put(b"one")
    next(replies)
    with rig.outage():
        with degraded():
            next(replies)
        with degraded("EchoStream"):
            next(stream(iter([b"two"])))
    outgoing.put(None)


@pytest.mark.parametrize("method", ["Echo", "GetLoadingProgress"])
def test_milvus_own_grpc_error_is_relayed(rig, method):
    rig.milvus.faults.abort(StatusCode.PERMISSION_DENIED, "not yours", method=method)
    with fails_with(StatusCode.PERMISSION_DENIED, "not yours"):
        rig.port.raw().channel.unary_unary(ECHO.replace("Echo", method))(b"", timeout=10)


def test_an_error_in_the_body_is_relayed(rig):
    assert rig.port.raw().code("Query", collection_name="nowhere") == Code.NO_COLLECTION


def test_a_caller_that_leaves_frees_its_grant(rig, name):
    raw = rig.port.raw()
    with rig.milvus.faults.stall(method="Query") as stall:
        call = raw.stub.Query.future(raw.request("Query", collection_name=rig.port.create(name)))
        stall.wait()
        call.cancel()
        wait_until(lambda: rig.limiter("reads")["active"] == 0)
    with pytest.raises(grpc.FutureCancelledError):
        call.result()
