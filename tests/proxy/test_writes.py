"""What is journaled, what is forwarded, and what is refused at once."""

import grpc
import pytest
from pymilvus import DataType, FieldOp, MilvusException

from milvus_queue.core import limits
from milvus_queue.milvus.proto import SERVICE, milvus
from tests.proxy.rig import AT_ONCE, degraded, fails_with, ids
from tests.support.faults import WRITES
from tests.support.model import Code
from tests.support.raw import insert_request, upsert_request
from tests.support.samples import (
    bm25_schema,
    every_type,
    every_type_schema,
    memories_schema,
    memory,
    numbered,
    numbered_schema,
    vector,
)

KEYLESS = {"vector": vector(0), "x": 1}
ROWS = [memory("a"), memory("b")]


def test_an_acknowledgement_has_all_that_sdks_read_and_no_invented_time(rig, name):
    rig.milvus.create(name)
    reply = rig.port.raw().call(
        "Insert", insert_request(name, memories_schema(), [memory("a"), memory("b")])
    )
    assert reply.HasField("status")
    assert (reply.IDs.str_id.data, reply.succ_index) == (["a", "b"], [0, 1])
    assert (reply.insert_cnt, reply.timestamp) == (2, 0)


def column(request, name):
    return next(column for column in request.fields_data if column.field_name == name)


def replace_first(values, value):
    values[0] = value


DAMAGE = {
    "short column": lambda r: column(r, "text").scalars.string_data.data.pop(),
    "long column": lambda r: column(r, "id").scalars.string_data.data.append("c"),
    "torn vector": lambda r: column(r, "vector").vectors.float_vector.data.pop(),
    "wrong dim": lambda r: setattr(column(r, "vector").vectors, "dim", 8),
    "wrong row count": lambda r: setattr(r, "num_rows", 3),
    "no row count": lambda r: setattr(r, "num_rows", 0),
    "no columns": lambda r: r.ClearField("fields_data"),
    "no key": lambda r: r.fields_data.remove(column(r, "id")),
    "no vector": lambda r: r.fields_data.remove(column(r, "vector")),
    "column twice": lambda r: r.fields_data.append(column(r, "text")),
    "unknown column": lambda r: setattr(column(r, "text"), "field_name", "other"),
    "wrong type": lambda r: column(r, "text").scalars.long_data.data.extend([1, 2]),
    "short null flags": lambda r: column(r, "rank").valid_data.pop(),
    "null flags without values": lambda r: replace_first(column(r, "rank").valid_data, True),
    "null key": lambda r: column(r, "id").valid_data.extend([True, False]),
    "repeated key": lambda r: replace_first(column(r, "id").scalars.string_data.data, "b"),
    "broken JSON": lambda r: replace_first(column(r, "meta").scalars.json_data.data, b"{"),
    "JSON not UTF-8": lambda r: replace_first(column(r, "meta").scalars.json_data.data, b'"\xff"'),
    "deep JSON": lambda r: replace_first(column(r, "meta").scalars.json_data.data, b"[" * 60_000),
    "dynamic list": lambda r: replace_first(column(r, "$meta").scalars.json_data.data, b"[1]"),
    "dynamic clash": lambda r: replace_first(
        column(r, "$meta").scalars.json_data.data, b'{"text":1}'
    ),
    "unknown partition": lambda r: setattr(r, "partition_name", "nowhere"),
    "unknown collection": lambda r: setattr(r, "collection_name", "nowhere"),
    "unknown database": lambda r: setattr(r, "db_name", "nowhere"),
    "no collection": lambda r: r.ClearField("collection_name"),
    "namespace": lambda r: setattr(r, "namespace", "tenant"),
}


def test_a_bad_write_gets_milvus_own_refusal_or_in_an_outage_the_daemons(rig, name):
    rig.port.create(name)
    port, direct, before = rig.port.raw(), rig.milvus.raw(), rig.accepted()
    requests = {what: upsert_request(name, memories_schema(), ROWS) for what in DAMAGE}
    for what, request in requests.items():
        DAMAGE[what](request)
        if what != "deep JSON":  # which is beyond the stand-in too
            status = direct.call("Upsert", request).status
            assert status.code and port.call("Upsert", request).status == status, what
    with rig.outage():
        unknowable = ("unknown collection", "unknown database", "namespace")
        for what in requests.keys() - unknowable:
            assert port.code("Upsert", requests[what]), what
    assert (rig.accepted(), rig.daemon.status()["pending"], rig.port.rows(name)) == (before, 0, [])


BAD_FILTERS = [
    "",
    " ",
    "x >",
    "x === 1",
    "id in [1",
    "(x > 1",
    "nope > 1",
    'x == "a',
    'id in ["a"]',
]


def test_a_bad_filter_is_refused_with_milvus_there_or_away(rig, name):
    rig.port.create(name, numbered_schema())
    raw = rig.port.raw()

    def codes():
        return {text: raw.code("Delete", collection_name=name, expr=text) for text in BAD_FILTERS}

    assert codes() == dict.fromkeys(BAD_FILTERS, Code.INVALID)
    with rig.outage():
        assert codes() == dict.fromkeys(BAD_FILTERS, Code.INVALID)


def test_deletes_with_templates_and_awkward_ids_remove_only_what_they_name(any_rig, name):
    client, awkward = any_rig.client, ["a','b", 'q"r', "back\\slash", "記憶"]
    client.upsert(any_rig.port.create(name), [memory(key) for key in ["a", "b", *awkward]])
    client.delete(name, filter="id in {keys}", filter_params={"keys": awkward})
    client.delete(name, filter="text == {text}", filter_params={"text": "about b"})
    assert ids(any_rig.port.rows(name)) == ["a"]


def test_rows_without_their_function_output_are_journaled(rig, name):
    rig.port.create(name, bm25_schema())
    with rig.outage():
        rig.client.insert(name, {"id": 1, "text": "tea"})
    assert ids(rig.client.get(name, 1)) == [1]


def test_a_client_with_a_stale_schema_is_told_to_refresh_and_its_write_lands(rig, name):
    rig.client.upsert(rig.port.create(name, numbered_schema()), numbered(1))
    rig.port.raw().call(
        "AlterCollection", collection_name=name, properties=[{"key": "a", "value": "b"}]
    )
    stale = upsert_request(name, numbered_schema(), [numbered(9)], schema_timestamp=1)
    assert rig.port.raw().code("Upsert", stale) == Code.SCHEMA_MISMATCH
    rig.client.upsert(name, numbered(2))
    assert ids(rig.port.rows(name)) == [1, 2]


def test_a_daemon_with_a_stale_schema_fetches_it_before_refusing(rig, name):
    rig.port.create(name, numbered_schema())
    rig.milvus.admin.add_collection_field(name, "more", DataType.INT64, nullable=True)
    rig.milvus.admin.create_partition(name, "side")
    rig.daemon.client().upsert(name, numbered(1, more=5), partition_name="side")
    assert rig.port.rows(name) == [numbered(1, more=5)]


def test_auto_id_rows_get_milvus_own_ids_in_order_with_journaled_deletes(any_rig, name):
    client = any_rig.client
    any_rig.port.create(name, numbered_schema(auto_id=True))
    client.insert(name, KEYLESS)
    client.delete(name, filter="x == 1")
    writes = [any_rig.threads.submit(client.insert, name, KEYLESS) for _ in range(8)]
    given = sorted(key for write in writes for key in write.result()["ids"])
    assert ids(client.query(name, "x == 1")) == given
    assert len(given) == 8


def test_forwarded_writes_go_one_at_a_time_and_fetch_no_schema(rig, name):
    rig.port.create(name, numbered_schema(auto_id=True))
    rig.client.insert(name, KEYLESS)
    rig.milvus.calls.clear()
    rig.milvus.faults.delay(0.02, method=WRITES)
    list(rig.threads.map(lambda _: rig.client.insert(name, KEYLESS), range(6)))
    assert rig.milvus.peak_writes[name] == 1
    assert sum(call.collection == name for call in rig.milvus.calls_to("ShowPartitions")) < 6


def test_an_append_is_applied_once_after_queued_writes_and_refused_in_an_outage(rig, name):
    rig.port.create(name, every_type_schema())
    auto = rig.port.create(f"{name}_auto", numbered_schema(auto_id=True))

    def append():
        field_ops = {"numbers": FieldOp.array_append()}
        rig.client.upsert(name, {"id": 1, "numbers": [3]}, field_ops=field_ops)

    rig.client.upsert(name, every_type(1))
    append()
    with rig.outage():
        with degraded("field_ops", "not queued"):
            append()
        with degraded("auto_id", "not queued"):
            rig.client.insert(auto, KEYLESS)
    assert list(rig.client.get(name, 1)[0]["numbers"]) == [1, 2, 3]
    assert rig.port.rows(auto) == []


def test_a_forwarded_write_whose_reply_is_lost_is_not_sent_again(rig, name):
    rig.port.create(name, numbered_schema(auto_id=True))
    rig.milvus.faults.drop_reply(method=WRITES, times=1)
    request = insert_request(name, numbered_schema(auto_id=True), [KEYLESS])
    with fails_with(grpc.StatusCode.UNAVAILABLE):
        rig.port.raw().call("Insert", request)
    assert len(rig.milvus.rows(name)) == 1


def test_nothing_overtakes_a_forwarded_write_that_milvus_timed_out(rigs, standin):
    standin.create("auto", numbered_schema(auto_id=True))
    rig = rigs(standin, settings={"drain": {"timeout": "1s"}})
    standin.faults.fail(10001, "timed out", method="Insert", times=1)
    with pytest.raises(MilvusException, match="timed out"):
        rig.client.insert("auto", KEYLESS)
    rig.client.delete("auto", ids=[1])
    rig.daemon.wait_drained()
    insert, delete = standin.writes
    assert delete.arrived - insert.arrived >= 1


def test_a_field_newer_than_the_daemon_reaches_milvus_untouched(rig, name):
    rig.port.create(name)
    payload = upsert_request(name, memories_schema(), [memory("a")]).SerializeToString()
    payload += b"\xc0\x3e\x01"  # field 1000, set to 1
    reply = rig.port.raw().channel.unary_unary(SERVICE + "Upsert")(payload, timeout=10)
    assert milvus.MutationResult.FromString(reply).timestamp
    assert rig.milvus.writes[-1].request.SerializeToString() == payload


def test_a_message_near_the_limit_passes_both_ways_and_one_beyond_it_is_refused(rig, name):
    schema = memories_schema(max_text=65_535)
    rig.port.create(name, schema)
    rows = [memory(f"{n}", text="x" * 65_000) for n in range(1000)]
    rig.client.upsert(name, rows)
    assert sum(len(row["text"]) for row in rig.port.rows(name)) == 65_000_000
    upsert = rig.port.raw().channel.unary_unary(SERVICE + "Upsert")
    with fails_with(grpc.StatusCode.RESOURCE_EXHAUSTED, "larger than max"):
        upsert(bytes(limits.CALL_BYTES + 1), timeout=30)
    rig.client.drop_collection(name)


@pytest.mark.parametrize("method", ["Upsert", "Delete", "Query", "DropCollection", "Flush"])
def test_a_malformed_message_is_refused_and_its_connection_goes_on(rig, name, method):
    raw = rig.port.raw()
    with fails_with(grpc.StatusCode.INVALID_ARGUMENT, f"not a valid {method}"):
        raw.channel.unary_unary(SERVICE + method)(b"\xff\xff\xff", timeout=10)
    assert raw.code("GetVersion") == 0


def test_a_full_queue_refuses_the_newest_write_and_keeps_the_rest(rigs, standin):
    rig = rigs(standin, settings=AT_ONCE | {"queue": {"max_pending": 2}})
    rig.port.create("memories")
    with rig.outage():
        rig.client.upsert("memories", [memory("a"), memory("b")])
        with fails_with(grpc.StatusCode.DEADLINE_EXCEEDED, "queue is full", "max_pending"):
            rig.client.upsert("memories", memory("c"))
    assert ids(rig.port.rows("memories")) == ["a", "b"]
