"""status, drain, pause, resume, clear, dead and ids."""

import json

import pytest

from tests.support.faults import WRITES
from tests.support.samples import memory, numbered, numbered_schema
from tests.support.site import json_lines
from tests.support.waiting import wait_until


def test_status_has_the_promised_keys_and_is_what_the_client_sees(shared):
    report = json.loads(shared.daemon.cli("status", "--json").stdout)
    promised = {"pending", "max_pending", "dead", "circuit", "draining", "oldest_pending_s"}
    assert report.keys() == shared.queue.status().keys() >= promised | {"collections"}
    assert report["replay"].keys() >= {"records", "seconds"}
    counters = {"accepted", "rejected", "delivered", "coalesced", "failed", "passes"}
    assert report["counters"].keys() >= counters


def test_a_pause_holds_delivery_through_a_restart_and_can_be_lifted_for_one(own):
    for name in "ab":
        own.milvus.create(name)
    own.run("pause")
    receipts = [own.queue.upsert(name, memory("x")) for name in "ab"]
    own.daemon.kill()
    own.daemon.start()
    assert "Next: Run `milvus-queue resume`" in own.run("status", code=1).stdout
    assert own.json("drain", code=1)["result"] == "no-progress"
    assert not own.milvus.writes
    own.run("resume", "a")
    assert own.queue.wait(receipts[0]).state == "delivered"
    assert own.queue.wait(receipts[1], timeout=0).state == "pending"
    own.run("resume")
    assert own.json("drain")["result"] == "drained"
    own.run("status")


def test_a_pause_of_a_misspelt_name_warns(shared, name):
    assert "check the name" in shared.run("pause", name).stderr
    shared.run("resume", name)


def test_clear_asks_first_and_its_writes_stay_in_the_history(shared, name):
    shared.run("pause", shared.milvus.create(name))
    receipt = shared.queue.upsert(name, [memory("a"), memory("b")])
    refused = shared.run("clear", name, code=64).stderr
    assert "(2 rows now)" in refused and "--yes" in refused
    assert shared.json("clear", name, "--yes")["cleared"] == 2
    shared.run("resume", name)
    assert shared.queue.wait(receipt).state == "cleared"
    assert shared.milvus.rows(name) == []
    assert len(shared.export("--collection", name)) == 2


def test_drain_says_when_it_ran_out_of_time(shared, name):
    with shared.milvus.faults.stall(method=WRITES, collection=shared.milvus.create(name)):
        shared.queue.upsert(name, memory("a"))
        assert shared.json("drain", "--timeout", "100ms", code=1)["result"] == "timeout"
    shared.queue.flush()


def test_retry_does_not_overwrite_a_newer_write(shared, name):
    shared.milvus.create(name)
    with shared.milvus.faults.fail(1100, "bad\nrow \x1b[2J", keys={"safe", "stale", "junk"}):
        safe, stale, junk = (
            shared.queue.upsert(name, memory(k)) for k in ("safe", "stale", "junk")
        )
        wait_until(lambda: shared.queue.status()["dead"] == 3, 90)
    shared.deliver(name, memory("stale", text="newer"))
    table = shared.run("dead", "list").stdout
    assert len(table.splitlines()) == 4 and "\x1b" not in table
    assert shared.json("dead", "show", junk.seq)[0]["writes"][0]["row"] == memory("junk")
    assert shared.run("dead", "drop", junk.seq).stdout == "Dropped 1 dead letter.\n"
    report = shared.run("dead", "retry", "--all").stdout
    assert "later writes replace them: 1 row." in report
    assert shared.queue.wait(safe).state == "delivered"
    assert shared.queue.wait(stale).state == "delivered"
    assert shared.milvus.rows(name) == [memory("safe"), memory("stale", text="newer")]


@pytest.mark.parametrize("consistency", ["strict", "stable-rows"])
def test_ids_pages_filters_and_limits(shared, name, consistency):
    shared.milvus.create(name, numbered_schema())
    shared.queue.upsert(name, [numbered(key, x=key % 2) for key in range(49, -50, -1)])

    def ids(*words):
        done = shared.run("ids", name, "--consistency", consistency, "--page", 16, "--json", *words)
        return json_lines(done.stdout), json.loads(done.stderr)

    found, report = ids()
    assert found == list(range(-49, 50)) and report["rows"] == 99
    assert report.get("complete", False) == (consistency == "strict")
    assert ids("--filter", "x == 1 or id == 0")[0] == sorted([0, *range(-49, 50, 2)])
    found, report = ids("--limit", 20)
    assert found == list(range(-49, -29)) and not report["complete"]


def test_ids_and_audit_work_on_lite(daemons, lite, name):
    daemon, keys = daemons(lite), [f"k{n * 7 % 50}" for n in range(50)] + ['q"', "b\\", "n\n", "记"]
    daemon.client().upsert(lite.create(name), [*map(memory, keys)])
    assert json_lines(daemon.cli("ids", name, "--page", 1, "--json").stdout) == sorted(keys)
    assert daemon.cli("audit", name).returncode == 0


def test_commands_reach_a_collection_in_another_database(shared, name):
    shared.milvus.create(name, db="other")
    shared.run("enqueue", f"other/{name}", input=json.dumps(memory("a")))
    assert shared.run("ids", f"other/{name}").stdout == "a\n"
    assert shared.json("audit", f"other/{name}")["expected"] == 1


def test_in_memory_delivers_says_that_it_is_not_durable_and_keeps_no_rows(daemons, standin, name):
    daemon = daemons(standin, {"queue": {"max_memory": "3kB"}}, args=["--in-memory"])
    queue = daemon.client()
    standin.create(name)
    for key in range(40):  # far more than fits at once
        receipt = queue.wait(queue.upsert(name, memory(str(key))))
        assert (receipt.state, receipt.durable) == ("delivered", False)
    assert "in memory only" in daemon.cli("status").stdout
    assert "--in-memory" in daemon.cli("export").stderr
    assert {path.name for path in daemon.dir.iterdir()} <= {"queue.sock", "pid"}


def test_clear_and_pause_work_with_the_daemon_down(own):
    kept, cleared = map(own.milvus.create, ("kept", "cleared"))
    own.milvus.stop()
    receipts = [own.queue.upsert(name, memory("a")) for name in (kept, cleared)]
    own.daemon.kill()
    assert own.json("clear", cleared, "--yes")["cleared"] == 1
    own.run("pause", kept)
    own.milvus.start()
    own.daemon.start()
    assert [own.queue.wait(one, 0.2).state for one in receipts] == ["pending", "cleared"]
    own.run("resume", kept)
    own.queue.flush()
    assert (own.milvus.rows(kept), own.milvus.rows(cleared)) == ([memory("a")], [])


def test_a_receipt_from_before_a_restart_in_memory_is_unknown(standin, daemons):
    daemon = daemons(standin, args=["--in-memory"])
    queue = daemon.client()
    daemon.cli("pause", standin.create("memories"))
    lost = queue.upsert("memories", memory("lost"))
    daemon.kill()
    daemon.start()
    for number in range(lost.seq):  # so that its sequence number is given out again
        queue.wait(queue.upsert("memories", memory(str(number))))
    assert queue.wait(lost).state == "unknown"


def test_status_gives_the_journals_size_and_when_its_disk_will_be_full(own):
    own.run("pause", name := own.milvus.create("memories"))
    before = own.queue.status()["journal"]["bytes"]
    own.queue.upsert(name, [memory(str(n), text="x" * 250) for n in range(4000)])
    journal = own.queue.status()["journal"]
    grown = journal["bytes"] - before
    assert 1_000_000 < grown < 2_000_000
    # A daemon under a minute old takes its growth so far for that of a minute.
    assert journal["full_in_s"] == pytest.approx(60 * journal["free_bytes"] / grown, rel=0.5)
    assert "at this rate" in own.run("status", code=1).stdout
