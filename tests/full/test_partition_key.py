"""An insert never removes the row of another partition, or of another partition-key value."""

import pytest

from tests.support.samples import numbered, numbered_schema
from tests.support.waiting import wait_until


@pytest.fixture
def tenants(full, name):
    schema = numbered_schema(partition_key_field="x", enable_dynamic_field=True)
    return full.create(name, schema, num_partitions=2)


def notes(milvus, name):
    """For each tenant, the notes that it reads."""
    return {x: [row["note"] for row in milvus.rows(name, filter=f"x == {x}")] for x in range(3)}


def test_tenants_that_insert_one_key_keep_a_row_each(full, sites, tenants):
    site = sites(full, port=True)
    port = site.daemon.milvus_client(token=full.token or "")

    if full.has("partition_key_upsert"):
        site.queue.wait(site.queue.insert(tenants, numbered(1, x=0, note="replaced")))
    site.queue.wait(site.queue.insert(tenants, numbered(1, x=0, note="delivered alone")))
    with site.outage():
        port.insert(tenants, numbered(1, x=1, note="through the port"))
        site.queue.insert(tenants, numbered(1, x=2, note="in the same pass"))
    site.daemon.wait_drained()

    expected = {0: ["delivered alone"], 1: ["through the port"], 2: ["in the same pass"]}
    assert (notes(full, tenants), full.count(tenants)) == (expected, 3)


def test_each_inserted_row_is_found_by_a_filter_on_its_tenant(full, site, tenants):
    rows = [numbered(key, x=key % 3, note=f"{key:02}") for key in range(30)]
    site.queue.wait(site.queue.insert(tenants, rows))
    assert notes(full, tenants) == {x: [row["note"] for row in rows[x::3]] for x in range(3)}


@pytest.mark.parametrize("mishap", ["cut", "kill"])
def test_an_insert_that_is_sent_again_neither_removes_nor_repeats(full, sites, tenants, mishap):
    site = sites(full, settings={"drain": {"timeout": "3s"}})
    site.queue.wait(site.queue.insert(tenants, numbered(1, x=0, note="first")))

    site.proxy.stall_replies_after(b"second")
    receipt = site.queue.insert(tenants, numbered(1, x=1, note="second"))
    wait_until(lambda: full.count(tenants) == 2, 20)
    if mishap == "kill":
        site.daemon.kill()
    site.proxy.cut()
    site.proxy.heal()
    if mishap == "kill":
        site.daemon.start()

    assert site.states(receipt, timeout=30) == ["delivered"]
    assert (notes(full, tenants), full.count(tenants)) == ({0: ["first"], 1: ["second"], 2: []}, 2)


def test_an_upsert_moves_the_row_as_it_does_directly(full, site, tenants):
    full.needs("partition_key_upsert")
    with site.outage():
        for x in range(2):
            site.queue.insert(tenants, numbered(1, x=x, note="inserted"))
        site.queue.upsert(tenants, numbered(1, x=2, note="upserted"))
    site.daemon.wait_drained()

    assert (notes(full, tenants), full.count(tenants)) == ({0: [], 1: [], 2: ["upserted"]}, 1)


def test_an_insert_replaces_only_the_row_in_its_own_partition(full, site, name):
    full.create(name, numbered_schema(), partitions=["side"])
    for x, partition in enumerate(["side", "", "side"]):
        site.queue.wait(site.queue.insert(name, numbered(1, x=x), partition_name=partition))

    assert full.rows(name, partition_names=["side"]) == [numbered(1, x=2)]
    assert full.rows(name, partition_names=["_default"]) == [numbered(1, x=1)]
    assert full.count(name) == 2
