"""Milvus's own limits slow a collection down, and make no dead letter."""

import time

from tests.support.samples import memories_schema, memory
from tests.support.waiting import wait_until

DIM = 768
RATE_MB = 0.03
ROW_BYTES = 4 * DIM


def test_a_backlog_drains_at_about_the_rate_limit(fulls, sites):
    """The backlog is many times what the limit allows in one second."""
    limits = {f"quotaAndLimits.dml.{op}Rate.max": RATE_MB for op in ("upsert", "insert", "delete")}
    milvus = fulls(settings=limits | {"quotaAndLimits.dml.enabled": True})
    milvus.create("wide", milvus.fit(memories_schema(DIM)))
    site, rows = sites(milvus), 1200
    with site.outage():
        for start in range(0, rows, 100):
            site.queue.upsert(
                "wide", [memory(f"{n}", vector=[1.0] * DIM) for n in range(start, start + 100)]
            )
    started = time.monotonic()

    site.daemon.wait_drained(2 * rows * ROW_BYTES / (RATE_MB * 2**20))

    print(f"drained in {time.monotonic() - started:.0f} s")
    assert (milvus.count("wide"), site.daemon.status()["dead"]) == (rows, 0)


def test_writes_are_kept_for_as_long_as_milvus_denies_them(fulls, sites):
    deny = "quotaAndLimits.limitWriting.forceDeny"
    milvus = fulls(settings={deny: True, "quotaAndLimits.quotaCenterCollectInterval": 0.5})
    milvus.create("notes")
    probe = {"collection_name": "notes", "expr": 'id in ["probe"]'}
    raw = milvus.raw()
    wait_until(lambda: raw.code("Delete", **probe) == 9, 30, what="the denial to take effect")
    site = sites(milvus)

    receipts = [site.queue.upsert("notes", memory(key)) for key in "ab"]
    receipts.append(site.queue.delete("notes", ids=["a"]))
    assert site.queue.wait(receipts[0], 12).state == "pending"
    milvus.settings[deny] = False
    milvus.kill()
    milvus.start()

    assert site.states(*receipts, timeout=90) == ["delivered"] * 3
    milvus.wait_readable("notes")
    assert milvus.rows("notes") == [memory("b")]
