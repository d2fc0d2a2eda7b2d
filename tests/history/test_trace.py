"""trace: each write that touched a row, what became of it, and what Milvus holds now."""

from tests.support.samples import memory, numbered, numbered_schema


def story(report):
    return [(write["op"], write["state"]) for write in report["writes"]]


def test_every_state_is_shown_in_order_across_segments(shared, name):
    queue = shared.queue
    shared.deliver(shared.milvus.create(name), [memory("a"), memory("aa"), memory("b", text="a")])
    with shared.milvus.faults.refuse_key("a", collection=name, reason="no room"):
        shared.deliver(name, [memory("b"), memory("a", text="refused")])
    shared.roll()
    shared.run("pause", name)
    queue.delete(name, ids=["a"])
    shared.run("clear", name, "--yes")
    queue.update(name, {"id": "a", "rank": 1})
    for _ in ("from the daemon", "from disk"):
        report = shared.json("trace", name, "a")
        assert story(report) == [
            ("upsert", "delivered"),
            ("upsert", "dead"),
            ("delete", "cleared"),
            ("update", "pending"),
        ]
        shared.roll()
    assert "no room" in report["writes"][1]["reason"]
    assert report["row"] == memory("a")  # with no pending write merged in
    assert story(shared.json("trace", name, "b")) == [("upsert", "delivered")] * 2
    text = shared.run("trace", name, "a").stdout
    assert (
        "sets rank" in text and "is in Milvus, as the upsert at" in text and "is pending." in text
    )
    shared.run("resume", name)
    shared.run("dead", "drop", "--all")


def test_only_the_filter_deletes_that_reached_the_row_are_shown(shared, name):
    queue = shared.queue
    queue.delete(shared.milvus.create(name), filter="rank == 1")
    queue.upsert(name, memory("a"))
    queue.delete(name, filter="rank == 1")
    queue.update(name, {"id": "a", "rank": 1})
    receipt = queue.delete(name, filter="rank >= 1")
    queue.update(name, {"id": "a", "rank": 2})
    queue.flush()
    report = shared.json("trace", name, "a")
    assert [w["op"] for w in report["writes"]] == ["upsert", "update", "filter-delete", "update"]
    assert report["writes"][-1]["matched"] is False and report["in_milvus"] is False
    assert f"the filter-delete at {receipt.seq} removed it" in report["verdict"]


def test_writes_that_were_sent_as_one_say_so(shared, name):
    shared.deliver(shared.milvus.create(name), memory("a"))
    shared.run("pause", name)
    seqs = [shared.queue.upsert(name, memory("a", rank=n)).seq for n in range(2)]
    shared.run("resume", name)
    shared.queue.flush()
    shared.roll()
    writes = shared.json("trace", name, "a")["writes"]
    assert [write.get("coalesced_into") for write in writes] == [None, seqs[1], None]


def test_a_truncate_is_named_and_a_write_that_milvus_refused_to_its_caller_is_not(shared, name):
    port = shared.daemon.milvus_client()
    shared.deliver(shared.milvus.create(name), memory("a"))
    shared.refused_through_the_port(name, memory("a", text="x" * 999))
    port.truncate_collection(name)
    report = shared.json("trace", name, "a")
    assert story(report) == [("upsert", "delivered"), ("truncate", "delivered")]
    assert [line["op"] for line in shared.export("--collection", name)] == ["upsert", "truncate"]
    assert "no writes" in shared.run("reinject", name, code=65).stderr


def test_a_change_past_the_queue_is_called_one(shared, name):
    shared.deliver(shared.milvus.create(name, numbered_schema()), [numbered(-1), numbered(2)])
    shared.milvus.admin.delete(name, ids=[-1])
    shared.milvus.admin.upsert(name, [numbered(2, x=5), numbered(3)])
    assert "it should be: it was changed past" in shared.json("trace", name, -1)["verdict"]
    assert "differs in x" in shared.json("trace", name, 2)["verdict"]
    assert "no write that went through" in shared.json("trace", name, 3)["verdict"]
    assert "are integers" in shared.run("trace", name, "two", code=65).stderr


def test_an_update_of_a_row_that_was_made_elsewhere_is_no_deletion(shared, name):
    shared.milvus.admin.upsert(shared.milvus.create(name), memory("theirs"))
    shared.queue.wait(shared.queue.update(name, [{"id": k, "rank": 1} for k in ("theirs", "none")]))
    assert "found no row" in shared.run("trace", name, "none").stdout
    traced = shared.run("trace", name, "theirs").stdout
    assert "found no row" not in traced and "no write that went through this queue" in traced
    audit = shared.json("audit", name, code=1)
    assert (audit["unexplained"], audit["undeleted"], audit["deleted"]) == (["theirs"], [], 0)


def test_a_row_is_found_by_the_id_that_milvus_made(shared, name):
    shared.milvus.create(name, numbered_schema(auto_id=True))
    rows = [{"vector": numbered(n)["vector"], "x": n} for n in range(2)]
    key = shared.daemon.milvus_client().insert(name, rows)["ids"][1]
    shared.roll()
    report = shared.json("trace", name, key)
    assert story(report) == [("insert", "delivered")] and "left it" in report["verdict"]


def test_pruned_history_and_an_outage_are_said_and_not_guessed_at(own, name, tmp_path):
    own.deliver(own.milvus.create(name), memory("a"))
    own.run("prune", "--older-than", "0", "--archive", tmp_path / "archive")
    report = own.json("trace", name, "a")
    assert report["gaps"] and report["in_milvus"] and "cannot tell" in report["verdict"]
    own.milvus.stop()
    own.wait_for_outage()
    report = own.json("trace", name, "a", "--from", tmp_path / "archive")
    assert story(report) == [("upsert", "delivered")] and report["in_milvus"] is None
