"""Each entry of the runbook, walked step by step."""

import json
from datetime import UTC, datetime

import pytest

from tests.support.accounts import Account
from tests.support.faults import WRITES
from tests.support.full import ROOT_TOKEN
from tests.support.samples import memory
from tests.support.site import Site, as_lines
from tests.support.standin import StandIn
from tests.support.waiting import wait_until


def test_outage_backlog_refusal_retry_prune_drop_refill_and_audit(own, tmp_path):
    milvus, archive = own.milvus, tmp_path / "archive"

    def cli(*words, code=0, input=None):
        done = own.daemon.cli(*words, input=input)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    milvus.create("memories")
    cli("enqueue", "memories", input=as_lines(memory(f"old{n}") for n in range(20)))
    cli("drain")

    milvus.stop()
    cli("enqueue", "memories", input=as_lines(map(memory, ["new", "bad"])))
    cli("enqueue", "memories", "--op", "delete", input='"old3"\n')
    wait_until(lambda: own.queue.status()["circuit"] != "closed", 30)
    report = cli("status", code=1)
    assert "3 of 1,000,000 rows" in report and "waiting for Milvus" in report
    assert "Next: Writes are kept" in report
    assert json.loads(cli("drain", "--json", code=1))["result"] == "circuit-open"

    refusal = milvus.faults.refuse_key("bad", reason="no room for this one")
    milvus.start()
    own.queue.flush()
    assert "milvus-queue dead list" in cli("status", code=1)
    [letter] = json.loads(cli("dead", "list", "--json"))
    assert "no room for this one" in letter["reason"]
    assert '"id":"bad"' in cli("dead", "show", letter["id"])
    assert "needed by 1 dead letter" in cli("prune", "--older-than", "0")

    refusal.clear()
    cli("dead", "retry", "--all")
    cli("drain")
    assert "Health    ok" in cli("status")
    expected = milvus.rows("memories")
    assert len(expected) == 21

    cli("prune", "--older-than", "0", "--archive", archive)
    assert cli("export") == ""
    assert "use --from" in own.run("audit", "memories", code=1).stderr
    own.deliver("memories", memory("zlate"))

    milvus.model.drop("memories")
    milvus.create("memories")
    assert "22 missing" in cli("audit", "memories", "--from", archive, code=1)
    cli("reinject", "memories", "--from", archive)
    assert "Milvus agrees" in cli("audit", "memories", "--from", archive)
    assert milvus.rows("memories") == [*expected, memory("zlate")]


def test_restoring_milvus_from_a_backup_while_writes_are_pending(own, tmp_path):
    milvus, queue, again = own.milvus, own.queue, tmp_path / "again.jsonl"
    own.deliver(milvus.create("memories"), [memory("kept"), memory("changed"), memory("deleted")])
    backup_began, backup = datetime.now(UTC).isoformat(), milvus.rows("memories")
    queue.delete("memories", ids=["deleted"])
    own.deliver("memories", [memory("changed", text="second"), memory("new")])
    milvus.stop()
    queue.upsert("memories", memory("changed", text="third"))

    own.run("pause", "memories")
    milvus.start()
    milvus.model.drop("memories")
    milvus.admin.insert(milvus.create("memories"), backup)
    states = "--state", "delivered", "--state", "pending"
    exported = own.run("export", "--collection", "memories", "--since", backup_began, *states)
    again.write_text(exported.stdout)
    own.run("clear", "memories", "--yes")
    own.run("enqueue", "memories", again)
    own.run("resume", "memories")

    own.run("audit", "memories")
    expected = [memory("changed", text="third"), memory("kept"), memory("new")]
    assert milvus.rows("memories") == expected and queue.status()["dead"] == 0


@pytest.mark.parametrize("by", ["copying", "reinject"])
def test_moving_to_another_milvus(own, by):
    own.deliver(own.milvus.create("memories"), [memory("a"), memory("b")])
    with StandIn() as new:
        new.create("memories")
        if by == "copying":
            own.run("pause")
            own.queue.delete("memories", ids=["a"])
            new.admin.insert("memories", own.milvus.rows("memories"))
        else:
            own.queue.delete("memories", ids=["a"])
            own.run("drain")
        own.daemon.stop()
        own.daemon.milvus = new.uri
        own.daemon.start("--retarget").stop()
        own.daemon.start()
        own.run(*(["resume"] if by == "copying" else ["reinject", "memories"]))

        own.run("audit", "memories")
        assert new.rows("memories") == [memory("b")]


def test_rotating_the_daemons_token(daemons, tmp_path):
    with StandIn(token=ROOT_TOKEN) as milvus:
        milvus.create("memories")
        old, new = (Account(milvus, user).grant("*", "Upsert", "Query") for user in ("old", "new"))
        (token := tmp_path / "token").write_text(f"{old.token}\n")
        site = Site(daemons(milvus, {"milvus": {"token_file": token}}), milvus)
        site.deliver("memories", memory("before"))

        old.change_password()  # too early, which must lose nothing
        site.queue.upsert("memories", memory("between"))
        wait_until(lambda: "token" in site.daemon.cli("status").stdout, 30)
        token.write_text(f"{new.token}\n")
        site.daemon.stop()
        site.daemon.start()

        site.run("drain")
        assert milvus.rows("memories") == [memory("before"), memory("between")]


def test_milvus_reaching_its_disk_quota(own):
    own.deliver(own.milvus.create("memories"), memory("a"))
    own.milvus.create("unused")
    agent = own.daemon.milvus_client()
    with own.milvus.faults.fail(9, "disk quota exceeded", method=WRITES):
        agent.upsert("memories", memory("b"))
        wait_until(lambda: own.queue.status()["collections"]["memories"]["held_by"], 30)
        assert "disk quota exceeded" in own.run("status", code=1).stdout
        assert len(agent.get("memories", ["a", "b"])) == 2
        agent.drop_collection("unused")
    own.queue.flush()
    assert own.milvus.rows("memories") == [memory("a"), memory("b")]
    assert own.json("status")["dead"] == 0
