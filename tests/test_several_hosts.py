"""Real daemons with no settings, beside each other and beside copies of their own state."""

import json
import shutil
import time
import urllib.request

import pytest

from milvus_queue.core.timeouts import LATE_S
from tests.support.proxy import Proxy
from tests.support.samples import every_type, every_type_schema, memory
from tests.support.waiting import wait_until


def await_mirror(daemon, name, rows):
    def is_ready():
        mirror = daemon.status()["mirrors"].get(name, {})
        return (mirror.get("state"), mirror.get("rows")) == ("ready", rows)

    wait_until(is_ready, 60)


def cut_off(daemon, proxy):
    proxy.down()
    wait_until(lambda: not daemon.status()["milvus"]["up"], 30)


def texts(milvus, name):
    return {found["id"]: found["text"] for found in milvus.rows(name)}


def test_a_host_that_was_cut_off_destroys_nothing_newer(milvus, name, daemons):
    def note(key, text):
        return milvus.fit(memory(key, text=text))

    milvus.create(name)
    with Proxy(milvus.uri) as proxy:
        a, b = daemons(proxy, port=True, http=True), daemons(milvus, port=True)
        on_a, on_b = a.milvus_client(), b.milvus_client()
        on_a.upsert(name, [note("swept", "junk"), *(note(k, "old") for k in ("k1", "k2", "k3"))])
        on_a.upsert(name, [note("ada", "old"), note("mine", "old")])
        await_mirror(a, name, 6)
        cut_off(a, proxy)
        receipt = a.client().upsert(name, [note(key, "a") for key in ("k1", "k2", "mine")])
        on_a.upsert(name, note("ada", "a"))
        on_a.delete(name, ids=["k3"])
        on_a.delete(name, filter='text == "junk"')
        written_at = time.monotonic()

        time.sleep(1.5)
        on_b.upsert(name, [note("k1", "b"), note("k3", "b"), note("new", "junk")])
        on_b.delete(name, ids=["k2"])
        assert b.cli("erase", name, "--ids", "ada", "--yes").returncode == 0
        time.sleep(max(written_at + LATE_S + 0.5 - time.monotonic(), 0))
        proxy.heal()
        a.wait_drained(60)

        assert texts(milvus, name) == {"k1": "b", "k3": "b", "mine": "a", "new": "junk"}
        letters = json.loads(a.cli("dead", "list", "--json").stdout)
        assert [(one["rows"], one["conflict"]) for one in letters] == [(2, True)] + [(1, True)] * 3
        assert b.status()["healthy"]
        assert "another writer" in a.client().wait(receipt).reason
        assert "5 in conflict" in a.cli("status").stdout
        assert "conflict: another writer" in a.cli("trace", name, "new").stdout
        assert "filter-delete at" in a.cli("trace", name, "swept").stdout.split("\n\n")[-1]
        exported = map(json.loads, a.cli("export").stdout.splitlines())
        assert [(one["filter"], one["state"]) for one in exported if "filter" in one] == [
            ('(text == "junk") and not (id in ["new"])', "delivered"),
            ('(text == "junk") and id in ["new"]', "dead"),
        ]
        metrics = urllib.request.urlopen(f"{a.http_url}/metrics").read().decode()
        assert "milvus_queue_conflicts_total 5.0" in metrics
        assert a.cli("drain").returncode == a.cli("dead", "retry", "--all").returncode == 1
        wait_until(lambda: a.status()["mirrors"][name]["shared"])

        assert a.cli("dead", "retry", "--all", "--force").returncode == 0
        assert a.cli("drain").returncode == 0
        assert texts(milvus, name) == dict.fromkeys(("ada", "k1", "k2", "mine"), "a")


def test_a_lone_host_takes_no_rounding_or_respelling_for_another_writer(milvus, name, daemons):
    def odd(key, **more):
        values = {"float32": 0.1, "doc": '{"b": 1.0, "a": [1e3]}', "usually": None}
        values |= {"sparse": {7: 0.1, 1: 0.0}, "vector": [0.1, -0.0, 1e-40, 3.3]}
        values |= {"nothing": None, "wide": 2**63 - 1, "deep": {"z": 1, "a": 0.1}}
        return milvus.fit(every_type(key, lite=True, **values | more))

    milvus.create(name, milvus.fit(every_type_schema(lite=True)))
    with Proxy(milvus.uri) as proxy:
        daemon = daemons(proxy, {"mirror": {"refresh": "1s"}})
        queue = daemon.client()
        queue.get(name, 1)
        await_mirror(daemon, name, 0)
        queue.upsert(name, [odd(1), odd(2), odd(3)])
        if milvus.has("partial_update"):
            queue.flush()
            queue.update(name, {"id": 2, "float32": 0.3, "more": 1.0})
        await_mirror(daemon, name, 3)
        assert len(queue.query(name, "id > 0", output_fields=["*"])) == 3
        queue.search(name, [[1, 2, 3, 4]], anns_field="vector", output_fields=["*"])
        cut_off(daemon, proxy)
        queue.upsert(name, [odd(1, text="late"), odd(2, text="late")])
        queue.delete(name, filter="int32 == 3")
        time.sleep(LATE_S + 0.5)
        proxy.heal()
        daemon.wait_drained(60)
        copies = len(daemon.logs("mirror copied"))
        wait_until(lambda: len(daemon.logs("mirror copied")) > copies, 120)
        assert texts(milvus, name) == {1: "late", 2: "late"}
        assert daemon.status()["healthy"] and not daemon.status()["mirrors"][name]["shared"]


@pytest.mark.parametrize("restored", ["elsewhere", "in its place", "over its files"])
def test_a_copied_state_directory_sends_nothing_unasked(standin, name, daemons, tmp_path, restored):
    standin.create(name)
    daemon = daemons(standin)
    daemon.status()
    standin.stop()
    daemon.client().upsert(name, memory("a", text="old"))
    daemon.stop()
    backup = shutil.copytree(daemon.dir, daemon.home / "backup")
    standin.start()
    daemon.start().wait_drained()  # the original is not paused
    daemon.client().delete(name, ids=["a"])
    daemon.wait_drained()
    daemon.stop()

    if restored == "elsewhere":
        daemon = daemons(standin, directory=backup, start=False)
    else:
        shutil.rmtree(daemon.dir if restored == "in its place" else daemon.dir / "segments")
        shutil.copytree(backup, daemon.dir, dirs_exist_ok=True)
    daemon.start().kill()
    daemon.start()
    assert daemon.cli("drain").returncode == 1 and not standin.rows(name)
    said = daemon.cli("status").stdout
    assert "is a copy" in said and f"clear {name}" in said
    daemon.cli("clear", name, "--yes")
    daemon.cli("resume")
    daemon.client().upsert(name, memory("b"))
    daemon.wait_drained()
    assert [*texts(standin, name)] == ["b"] and daemon.status()["healthy"]
