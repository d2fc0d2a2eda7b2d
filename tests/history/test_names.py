"""A history belongs to its collection, whatever names that has had."""

import pytest

from tests.support.samples import memory, numbered, numbered_schema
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


def holds_the_secret(site):
    files = (path for path in site.daemon.dir.rglob("*") if path.is_file())
    return any(b"a secret" in path.read_bytes() for path in files)


def test_erase_finds_a_write_that_was_retried_after_its_alias_moved(own):
    own.milvus.admin.create_alias(own.milvus.create("old"), "nick")
    own.milvus.create("new")
    own.deliver("nick", memory("0"))
    own.run("pause", "old")
    own.queue.upsert("nick", memory("1", text="a secret"))
    own.queue.wait(own.queue.upsert("new", memory("2")))
    own.milvus.admin.alter_alias("new", "nick")
    own.run("resume", "old")
    own.run("erase", "new", "--ids", "1", "--yes")
    assert not holds_the_secret(own)


def test_erase_finds_an_unsent_write_of_a_collection_that_was_renamed(own):
    own.deliver(own.milvus.create("notes"), memory("1"))
    own.run("pause")
    own.queue.upsert("notes", memory("1", text="a secret"))
    own.run("clear", "notes", "--yes")
    own.run("resume")
    own.milvus.admin.rename_collection("notes", "archive")
    own.run("erase", "archive", "--ids", "1", "--yes")
    assert not holds_the_secret(own)


@pytest.mark.parametrize("version", ["v2.4.15", "v2.6.17"])  # only one checks a schema's timestamp
def test_erase_finds_a_write_through_that_met_a_swap_of_names(own, version):
    own.milvus.model.version = version
    for name in ("notes", "fresh"):
        own.milvus.create(name, numbered_schema(auto_id=True, enable_dynamic_field=True))
    port, row = own.daemon.milvus_client(), {k: v for k, v in numbered(0).items() if k != "id"}
    port.insert("notes", row)
    own.milvus.admin.rename_collection("notes", "old")
    own.milvus.admin.rename_collection("fresh", "notes")
    [key] = port.insert("notes", row | {"note": "a secret"})["ids"]
    own.run("erase", "notes", "--ids", key, "--yes")
    assert not holds_the_secret(own)


def test_audit_waits_for_a_milvus_that_is_slow_to_describe(standin, daemons):
    standin.create("notes")
    daemon = daemons(standin)
    daemon.client().upsert("notes", memory("1"))
    daemon.wait_drained()
    standin.faults.delay(2.5, method="DescribeCollection", times=1)
    assert daemon.cli("audit", "notes").returncode == 0
