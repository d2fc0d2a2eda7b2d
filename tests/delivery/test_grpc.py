"""The drain of a real daemon, where gRPC or the process itself matters."""

import os
import sys
import urllib.error
import urllib.request

from tests.support.faults import WRITES
from tests.support.samples import memories_schema, memory, numbered, numbered_schema
from tests.support.waiting import wait_until


def test_batches_are_split_to_fit_milvus_and_only_the_oversize_row_is_dead(standins, daemons):
    standin = standins(max_message_bytes=1 << 20)
    schema = memories_schema(max_text=65_535)
    for number in range(35):
        schema.add_field(f"more{number}", schema.fields[2].dtype, max_length=65_535, nullable=True)
    standin.create("memories", schema)
    daemon = daemons(standin)
    rows = [memory(str(key), text="t" * 30_000) for key in range(100)]
    rows.insert(50, memory("huge", **{f"more{n}": "m" * 60_000 for n in range(35)}))
    client = daemon.client()
    outcome = client.wait(client.upsert("memories", rows), timeout=60)
    assert outcome.state == "dead" and "larger than max" in outcome.reason
    assert standin.by_key("memories").keys() == set(map(str, range(100)))
    assert daemon.status()["dead"] == 1


def test_a_fractional_deadline_ends_each_attempt_and_holds_up_nothing_else(standin, daemons):
    standin.create("memories")
    daemon = daemons(standin, settings={"drain": {"timeout": "0.2s"}})
    client = daemon.client()
    stall = standin.faults.stall(method=WRITES)
    client.upsert("memories", memory("a"))
    stall.wait(hits=3, timeout=30)
    assert all(call.time_remaining < 0.25 for call in standin.writes)
    standin.stop()
    client.upsert("memories", memory("b"))
    wait_until(lambda: daemon.status()["circuit"] != "closed", 30)
    frozen = standin.faults.freeze()
    standin.start()
    frozen.wait(timeout=30)
    client.upsert("memories", memory("c"))
    assert daemon.status()["pending"] == 3
    assert daemon.stop(timeout=14) == 0


def test_a_dropped_reply_never_duplicates_a_row(standin, daemons):
    standin.create("own", numbered_schema())
    standin.create("auto", numbered_schema(auto_id=True))
    client = daemons(standin, settings={"drain": {"timeout": "2s"}}).client()
    for name in ("own", "auto"):
        standin.faults.drop_reply(method=WRITES, collection=name, times=1)
    own = client.insert("own", numbered(1))
    auto = client.insert("auto", {"vector": numbered(1)["vector"], "x": 0})
    assert client.wait(own, timeout=30).state == "delivered"
    assert "in doubt" in client.wait(auto, timeout=30).reason
    assert (len(standin.rows("own")), len(standin.rows("auto"))) == (1, 1)


def test_a_backlog_of_every_kind_survives_kills_during_an_outage(standin, daemons):
    standin.create("numbers", numbered_schema())
    daemon = daemons(standin)
    client = daemon.client()
    client.wait(client.upsert("numbers", [numbered(1), numbered(2), numbered(3, x=9)]), timeout=30)
    standin.stop()
    client.insert("numbers", numbered(4))
    client.update("numbers", {"id": 1, "x": 9})
    client.delete("numbers", ids=[2])
    daemon.stop()
    daemon.start()
    client.delete("numbers", filter="x == 9")
    client.upsert("numbers", numbered(3, x=9))
    daemon.kill()
    daemon.start()
    assert daemon.status()["pending"] == 5
    standin.start()
    daemon.wait_drained()
    assert standin.rows("numbers") == [numbered(3, x=9), numbered(4)]


def broken_daemon(daemons, standin, tmp_path, statement, **options):
    """A daemon that runs `statement` in place of sending, and is quick to call a pass hung."""
    (tmp_path / "sitecustomize.py").write_text(
        "import asyncio\n"
        "from milvus_queue.delivery import passes, target\n"
        "passes.SLACK_S = 0\n"
        f"async def write(*_):\n    {statement}\n"
        "target.Target.write = write\n"
    )
    standin.create("memories")
    settings = {"drain": {"timeout": "0.4s"}}
    path = os.pathsep.join([str(tmp_path), *sys.path])
    daemon = daemons(standin, settings=settings, env={"PYTHONPATH": path}, **options)
    daemon.client().upsert("memories", memory("a"))
    return daemon


def test_a_drain_that_raises_holds_its_collection_and_loses_nothing(standin, daemons, tmp_path):
    daemon = broken_daemon(daemons, standin, tmp_path, "raise RuntimeError('a broken drain')")
    wait_until(lambda: "a broken drain" in str(daemon.status()["problems"]))
    assert daemon.stop() == 0
    daemon.env.clear()
    daemon.start().wait_drained()
    assert standin.rows("memories") == [memory("a")]


def test_a_drain_that_hangs_fails_liveness_while_the_backlog_ages(standin, daemons, tmp_path):
    daemon = broken_daemon(daemons, standin, tmp_path, "await asyncio.Event().wait()", http=True)

    def failing():
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                f"{daemon.http_url}/livez"
            ).close()
        except urllib.error.HTTPError as error:
            return error.code

    assert wait_until(failing, 30, interval=0.2) == 503
    status = daemon.status()
    assert not status["healthy"] and status["oldest_pending_s"] >= 2 * 0.4
