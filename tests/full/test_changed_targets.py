"""Somebody changes a collection straight on Milvus while writes for it are pending."""

import time

from tests.support.samples import memories_schema, memory, numbered, numbered_schema
from tests.support.waiting import wait_until


def known(site, milvus, name, **options):
    """A new collection with row 0 in it, whose schema the daemon has seen."""
    milvus.create(name, numbered_schema(), **options)
    assert site.states(site.queue.upsert(name, numbered(0))) == ["delivered"]
    return name


def test_a_dropped_partition_holds_up_no_other(full, site, name):
    known(site, full, name, partitions=["gone", "kept"])
    with site.outage():
        lost = [site.queue.upsert(name, numbered(n), partition_name="gone") for n in (1, 2)]
        lost.append(site.queue.delete(name, filter="x == 0", partition_name="gone"))
        kept = site.queue.upsert(name, numbered(3), partition_name="kept")
        full.admin.release_partitions(name, "gone")
        full.admin.drop_partition(name, "gone")

    assert site.states(kept, *lost) == ["delivered", "dead", "dead", "dead"]
    assert full.rows(name) == [numbered(0), numbered(3)]


def test_no_old_row_reaches_a_collection_that_is_made_again_during_the_drain(full, site, name):
    schema, rows = memories_schema(dim=256), 20_000
    full.create(name, full.fit(schema))
    site.queue.wait(site.queue.upsert(name, memory("first", vector=[1.0] * 256)))
    with site.outage():
        for start in range(0, rows, 100):
            batch = [memory(f"{n}", vector=[1.0] * 256) for n in range(start, start + 100)]
            site.queue.upsert(name, batch)
        site.proxy.delay(0.2)
    wait_until(lambda: site.daemon.status()["pending"] < rows, 60)

    full.admin.drop_collection(name)
    time.sleep(3)
    full.create(name, full.fit(schema))
    site.proxy.heal()
    site.daemon.wait_drained(60)

    status = site.daemon.status()
    assert full.count(name) == 0
    assert 0 < status["dead"] == rows + 1 - status["counters"]["delivered"]
    assert site.states(site.queue.upsert(name, memory("new", vector=[1.0] * 256))) == ["delivered"]


def test_writes_that_met_a_restored_collection_are_retried_in_order(full, site, name):
    backup = [numbered(n) for n in range(4)]
    full.admin.upsert(known(site, full, name), backup)
    with site.outage():
        receipts = [
            site.queue.upsert(name, [numbered(1, x=1), numbered(4, x=7), numbered(5)]),
            site.queue.delete(name, ids=[2, 5]),
            site.queue.upsert(name, numbered(1, x=2)),
            site.queue.delete(name, filter="x == 7"),
            site.queue.upsert(name, [numbered(2, x=7)]),
        ]
        full.admin.drop_collection(name)
        full.admin.insert(full.create(name, numbered_schema()), backup)
    assert site.states(*receipts) == ["dead"] * 5
    assert full.rows(name) == backup

    retry = site.daemon.cli("dead", "retry", "--all")

    assert retry.returncode == 0, retry.stdout + retry.stderr
    assert site.states(*receipts) == ["delivered"] * 5
    assert full.rows(name) == [numbered(0), numbered(1, x=2), numbered(2, x=7), numbered(3)]
    assert full.count(name) == 4


def test_a_pending_write_follows_an_alias_that_is_moved_directly(full, site, name):
    alias, other = f"{name}_alias", full.create(f"{name}_other", numbered_schema())
    full.admin.create_alias(full.create(name, numbered_schema()), alias)
    site.queue.wait(site.queue.upsert(alias, numbered(0)))
    with site.outage():
        receipt = site.queue.upsert(alias, numbered(1))
        full.admin.alter_alias(other, alias)

    assert site.states(receipt) == ["delivered"]
    assert (full.count(name), full.count(other)) == (1, 1)


def test_a_pending_write_does_not_reach_the_collection_that_took_over_its_name(full, site, name):
    known(site, full, name)
    full.create(f"{name}_next", numbered_schema())
    with site.outage():
        receipt = site.queue.upsert(name, numbered(1))
        full.admin.rename_collection(name, f"{name}_previous")
        full.admin.rename_collection(f"{name}_next", name)
        time.sleep(1)  # a younger write could have met the rename on its way there directly

    [state] = site.states(receipt)
    assert full.count(name) == 0
    assert full.count(f"{name}_previous") == {"dead": 1, "delivered": 2}[state]


def test_a_collection_released_while_the_daemon_was_stopped_stays_released(full, site, name):
    known(site, full, name)
    assert site.queue.get(name, 0)
    site.daemon.stop()
    full.admin.release_collection(name)

    site.daemon.start()

    assert site.states(site.queue.upsert(name, numbered(1))) == ["delivered"]
    time.sleep(2)
    assert full.admin.get_load_state(name)["state"].name == "NotLoad"


def test_a_filter_delete_waits_for_a_released_collection_and_is_not_dead(full, site, name):
    known(site, full, name)
    with site.outage():
        receipts = [site.queue.delete(name, filter="x == 0"), site.queue.upsert(name, numbered(1))]
        full.admin.release_collection(name)
    assert site.queue.wait(receipts[0], 4).state == "pending"

    full.admin.load_collection(name)

    assert site.states(*receipts, timeout=40) == ["delivered"] * 2
    assert full.rows(name) == [numbered(1)]
