"""A write that Milvus will never take is refused or dead, and holds up no other."""

from contextlib import suppress

import pytest
from pymilvus import MilvusException

from milvus_queue import InvalidWrite
from tests.support.samples import memory, numbered, numbered_schema

WRONGLY_TYPED = ["id in ['1']", "x == 'a'", "x > 1.5", "nowhere > 1"]


def test_json_that_is_no_object_is_never_left_pending(full, site, name):
    if full.has("any_json_value"):
        pytest.skip("this server stores any JSON value")
    full.create(name)
    site.queue.wait(site.queue.upsert(name, memory("first")))
    bad = []
    with site.outage():
        before = site.queue.upsert(name, memory("before"))
        for value in ([1, 2], 7, True):
            with suppress(InvalidWrite):
                bad.append(site.queue.upsert(name, memory(f"bad {value}", meta=value)))
        after = site.queue.upsert(name, memory("after"))

    assert site.states(before, after, *bad) == ["delivered"] * 2 + ["dead"] * len(bad)
    assert [row["id"] for row in full.rows(name)] == ["after", "before", "first"]


def test_a_bad_row_for_a_collection_never_seen_is_dead_alone(full, site, name):
    with site.outage():
        full.create(name)
        bad = site.queue.upsert(name, memory("bad", vector=[1.0]))
        good = site.queue.upsert(name, memory("good"))

    assert site.states(bad, good) == ["dead", "delivered"]


def test_a_wrongly_typed_filter_is_refused(full, sites, name):
    full.create(name, numbered_schema())
    site = sites(full, port=True)
    port = site.daemon.milvus_client(token=full.token or "")

    for text in WRONGLY_TYPED:
        with pytest.raises(InvalidWrite):
            site.queue.delete(name, filter=text)
        with pytest.raises(MilvusException):
            port.delete(name, filter=text)

    assert site.states(site.queue.upsert(name, numbered(1))) == ["delivered"]
    assert site.daemon.status()["dead"] == 0


def test_bad_filters_taken_in_an_outage_are_dead_promptly(full, site, name):
    with site.outage():
        # The daemon has not seen this schema, so it cannot judge the types.
        full.create(name, numbered_schema())
        before = site.queue.upsert(name, numbered(1))
        bad = [site.queue.delete(name, filter=text) for text in WRONGLY_TYPED]
        after = site.queue.upsert(name, numbered(2))

    assert site.states(before, after, *bad) == ["delivered"] * 2 + ["dead"] * len(bad)
    assert full.rows(name) == [numbered(1), numbered(2)]


def test_a_filter_that_is_too_new_for_the_server_holds_up_nothing(full, site, name):
    if full.has("like_anywhere"):
        pytest.skip("this server has the syntax")
    site.queue.wait(site.queue.upsert(full.create(name), memory("first")))
    bad = []
    with site.outage():
        for text in ('text like "%first"', "text is null"):
            with suppress(InvalidWrite):
                bad.append(site.queue.delete(name, filter=text))
        after = site.queue.upsert(name, memory("after"))

    assert site.states(after, *bad) == ["delivered"] + ["dead"] * len(bad)
    assert full.count(name) == 2


def test_an_update_never_replaces_the_row_on_a_server_without_updates(full, site, name):
    if full.has("partial_update"):
        pytest.skip("this server has partial updates")
    with site.outage():
        full.admin.upsert(full.create(name), memory("a", mood="calm"))
        with suppress(InvalidWrite):
            site.queue.upsert(name, memory("a", text="new"), partial_update=True)
    site.daemon.wait_drained()

    with pytest.raises(InvalidWrite, match=r"needs Milvus 2\.6\.2"):
        site.queue.update(name, {"id": "a", "text": "new"})
    assert full.rows(name) == [memory("a", mood="calm")]


def test_keys_that_milvus_misreads_in_a_filter_can_be_deleted(full, site, name):
    numbers, rare = full.create(f"{name}_numbers", numbered_schema()), "\U00020bb7"
    full.admin.insert(numbers, [numbered(-(2**63)), numbered(1)])
    full.admin.insert(full.create(name), [memory(rare), memory("\u0bb7"), memory("b", text=rare)])

    receipts = [
        site.queue.delete(numbers, ids=[-(2**63)]),
        site.queue.delete(name, ids=[rare]),
        site.queue.delete(name, filter="text == {text}", filter_params={"text": rare}),
    ]

    assert site.states(*receipts) == ["delivered"] * 3
    assert [row["id"] for row in full.rows(numbers) + full.rows(name)] == [1, "\u0bb7"]
