"""The runbook, from an outage to a clean audit, with every command as a process."""

import json

from tests.cli.conftest import as_lines
from tests.support.samples import memory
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
