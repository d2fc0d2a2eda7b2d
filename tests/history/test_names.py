"""A history belongs to its collection, whatever names that has had."""

from tests.support.samples import memory
from tests.support.site import json_lines


def texts(site, name):
    return [line["row"].get("text") for line in site.export("--collection", name) if "row" in line]


def test_it_follows_a_rename_that_was_made_directly(own):
    own.deliver(own.milvus.create("notes"), memory("1", text="of the first"))
    own.milvus.admin.rename_collection("notes", "archive")
    own.milvus.create("notes")
    own.queue.get("archive", "1")
    own.deliver("notes", memory("1", text="of the second"))

    assert (texts(own, "archive"), texts(own, "notes")) == (["of the first"], ["of the second"])
    own.run("erase", "notes", "--ids", "1", "--yes")
    assert (texts(own, "archive"), texts(own, "notes")[0]) == (["of the first"], None)
    own.run("audit", "archive")


def test_writes_through_an_alias_stay_with_the_collection_that_got_them(own):
    for name in ("old", "new"):
        own.milvus.create(name)
    own.milvus.admin.create_alias("old", "nick")
    own.deliver("nick", memory("1", text="before"))
    own.milvus.admin.alter_alias("new", "nick")
    own.deliver("nick", memory("1", text="after"))

    assert (texts(own, "old"), texts(own, "new")) == (["before"], ["after"])
    assert [line["collection"] for line in json_lines(own.run("export").stdout)] == ["old", "new"]
    for name in ("old", "new"):
        own.run("audit", name)


def test_erase_finds_a_write_through_an_alias_that_was_never_sent(own):
    own.milvus.admin.create_alias(own.milvus.create("notes"), "nick")
    own.deliver("nick", memory("0"))
    own.run("pause")
    own.queue.upsert("nick", memory("1", text="a secret"))
    own.daemon.stop()
    own.run("clear", "notes", "--yes")
    own.milvus.admin.drop_alias("nick")
    own.daemon.start()
    own.run("resume")

    own.run("erase", "notes", "--ids", "1", "--yes")
    assert "a secret" not in own.run("export").stdout


def test_audit_waits_for_a_milvus_that_is_slow_to_describe(standin, daemons):
    standin.create("notes")
    daemon = daemons(standin)
    daemon.client().upsert("notes", memory("1"))
    daemon.wait_drained()
    standin.faults.delay(2.5, method="DescribeCollection", times=1)
    assert daemon.cli("audit", "notes").returncode == 0
