"""The stand-in's faults and switches do what they say, so other tests can lean on them."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from grpc import StatusCode
from pymilvus.grpc_gen import common_pb2 as common

from tests.support.faults import WRITES
from tests.support.raw import upsert_request
from tests.support.samples import memories_schema, memory
from tests.support.standin import ECHO, ECHO_STREAM
from tests.support.waiting import wait_until


@pytest.fixture
def raw(standin):
    standin.create("memories")
    raw = standin.raw()
    # Connect now, so that no short deadline is spent on the handshake.
    raw.call("CheckHealth")
    return raw


def upsert(*keys, collection="memories"):
    return upsert_request(collection, memories_schema(), [memory(key) for key in keys])


def stored(standin):
    return "".join(standin.by_key("memories"))


@contextmanager
def grpc_error(code):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code


def test_a_failure_hits_only_what_it_matches_and_only_so_often(standin, raw):
    standin.create("other")
    standin.faults.fail(9, method=WRITES, collection="memories", times=2)
    assert raw.code("Upsert", upsert("a", collection="other")) == 0
    assert raw.code("DescribeCollection", collection_name="memories") == 0
    assert [raw.code("Upsert", upsert(key)) for key in "abc"] == [9, 9, 0]
    assert stored(standin) == "c"


def test_an_abort_lasts_until_it_is_cleared(standin, raw):
    with standin.faults.abort(StatusCode.INTERNAL, when=lambda request: request.num_rows > 1):
        raw.call("Upsert", upsert("a"))
        with grpc_error(StatusCode.INTERNAL):
            raw.call("Upsert", upsert("b", "c"))
    raw.call("Upsert", upsert("d", "e"))
    assert stored(standin) == "ade"


@pytest.mark.parametrize(
    ("hang", "code"), [(False, StatusCode.UNAVAILABLE), (True, StatusCode.DEADLINE_EXCEEDED)]
)
def test_a_dropped_reply_leaves_the_write_applied(standin, raw, hang, code):
    standin.faults.drop_reply(hang)
    with grpc_error(code):
        raw.call("Upsert", upsert("a"), timeout=0.5)
    assert stored(standin) == "a"


@pytest.mark.parametrize(("apply", "expected"), [(True, "ab"), (False, "b")])
def test_a_stalled_write_can_land_after_its_deadline(standin, raw, apply, expected):
    stall = standin.faults.stall(times=1)
    with grpc_error(StatusCode.DEADLINE_EXCEEDED):
        raw.call("Upsert", upsert("a"), timeout=0.3)
    raw.call("Upsert", upsert("b"))
    assert stored(standin) == "b"
    stall.release(apply)
    assert stored(standin) == expected
    assert standin.peak_writes["memories"] == 2


def test_a_frozen_server_answers_once_it_thaws(standin, raw):
    with ThreadPoolExecutor() as pool:
        with standin.faults.freeze() as freeze:
            probe = pool.submit(raw.call, "CheckHealth")
            freeze.wait()
            assert not probe.done()
        assert probe.result().isHealthy


def test_a_refused_key_spoils_every_batch_that_holds_it(standin, raw):
    standin.faults.refuse_key("b", 65535)
    assert raw.code("Upsert", upsert("a", "b")) == 65535
    assert raw.code("Delete", collection_name="memories", expr='id in ["b"]') == 65535
    assert raw.code("Upsert", upsert("c")) == 0
    assert [call.keys for call in standin.writes] == [["a", "b"], ["b"], ["c"]]
    assert standin.peak_writes["memories"] == 1


def test_a_restart_keeps_the_rows_and_loses_stalled_calls(standin, raw):
    raw.call("Upsert", upsert("a"))
    stall = standin.faults.stall(times=1)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(raw.call, "Upsert", upsert("b"))
        wait_until(lambda: stall.hits)
        standin.stop()
        with grpc_error(StatusCode.UNAVAILABLE):
            held.result()
    standin.start(release=True)
    stall.release()
    assert stored(standin) == "a"
    assert standin.raw().code("Query", collection_name="memories", expr='id == "a"') == 101


def test_a_token_tls_and_a_size_limit_are_enforced(standins):
    standin = standins(token="secret", tls=True, max_message_bytes=1000)
    assert standin.raw().code("CheckHealth", timeout=5) == 0
    assert 0 < standin.calls[0].time_remaining < 6
    with grpc_error(StatusCode.UNAUTHENTICATED):
        standin.raw(token="wrong").call("CheckHealth")
    with grpc_error(StatusCode.RESOURCE_EXHAUSTED):
        standin.raw().call("Delete", expr="x" * 2000)


def test_the_echo_methods_return_their_bytes(raw):
    assert raw.channel.unary_unary(ECHO)(b"\xff") == b"\xff"
    assert list(raw.channel.stream_stream(ECHO_STREAM)(iter([b"1", b"2"]))) == [b"1", b"2"]


def test_a_stale_read_sees_only_what_it_asks_for(standin, raw):
    def seen(**level):
        reply = raw.call("Query", collection_name="memories", expr='id != ""', **level)
        return "".join(reply.fields_data[0].scalars.string_data.data)

    raw.call("Upsert", upsert("a"))
    standin.model.stale_reads = True
    written = raw.call("Upsert", upsert("b")).timestamp
    raw.call("Delete", collection_name="memories", expr='id == "a"')
    assert seen(use_default_consistency=True, guarantee_timestamp=1) == "a"
    assert seen(consistency_level=common.Session, guarantee_timestamp=written) == "ab"
    assert seen(consistency_level=common.Strong) == "b"


def test_an_unsorted_page_still_holds_the_lowest_keys(standin, raw):
    raw.call("Upsert", upsert(*"abcdefgh"))
    standin.model.sorted_queries = False
    page = [row["id"] for row in standin.admin.query("memories", limit=6)]
    assert page != sorted(page) == list("abcdef")


def test_a_key_is_unique_across_namespaces(standin):
    standin.create("memories", memories_schema(enable_namespace=True))
    raw, request = standin.raw(), upsert("a")
    assert raw.code("Upsert", request) == 1100
    for namespace in ("first", "second"):
        request.namespace = namespace
        assert raw.code("Upsert", request) == 0
    assert standin.rows("memories", namespace="first") == []
    assert standin.rows("memories", namespace="second") == [memory("a")]
