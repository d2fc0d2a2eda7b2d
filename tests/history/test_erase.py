"""erase: afterwards no byte of the rows is on disk, and everyone else's are all there."""

import os
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from pymilvus import DataType

from milvus_queue.cli import options
from milvus_queue.history.erase import erasure, scrub
from milvus_queue.history.erase.plan import unfinished
from roll_journal.prune import exclusively
from tests.support.samples import memories_schema, memory, numbered_schema, vector
from tests.support.waiting import wait_until


def contents(path):
    try:
        return path.read_bytes()
    except FileNotFoundError:  # such as SQLite's journal, which lasts for one transaction
        return b""


class Person:
    """Every byte of this person's rows is unlike any other test's."""

    def __init__(self, tag):
        self.user, self.secret = f"ada-{tag}", f"diagnosis-{tag}"
        self.vector = [int.from_bytes(os.urandom(2)) + 0.5 for _ in range(4)]
        self.filter = f'user == "{self.user}"'

    def row(self, key, **fields):
        return memory(key, user=self.user, text=self.secret, vector=self.vector) | fields

    def traces(self, *folders):
        needles = [self.user.encode(), self.secret.encode(), struct.pack("<4f", *self.vector)]
        paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
        return sorted(p.name for p in paths if any(map(contents(p).__contains__, needles)))


@pytest.fixture
def ada(name):
    return Person(name)


def bob(key, **fields):
    return memory(key, user="bob") | fields


def erase(site, name, *words, **options):
    return site.json("erase", name, *words, "--yes", **options)


def assert_whole(site, name, rows, *archive):
    """The others' rows are there, and the history is still enough to check and to refill them."""
    assert site.milvus.rows(name) == rows
    site.run("verify")
    site.run("audit", name, *archive)
    site.run("reinject", name, "--into", site.milvus.create(f"{name}_copy"), *archive)
    site.queue.flush()
    assert site.milvus.rows(f"{name}_copy") == rows


def scatter(site, name, ada, archive):
    """Put Ada wherever the daemon can keep her. Returns the rows that must survive."""
    queue, faults = site.queue, site.milvus.faults
    site.milvus.create(name)
    queue.upsert(name, [ada.row("archived"), bob("b1"), ada.row("deleted"), bob("b2", user="eve")])
    queue.upsert(name, memory("adopted", text=ada.secret))  # hers only after the update below
    queue.flush()
    site.run("prune", "--older-than", "0", "--archive", archive)
    queue.update(name, {"id": "adopted", "user": ada.user})
    queue.delete(name, ids=["deleted"])
    queue.delete(name, filter=f'user in ["eve", "{ada.user}"] and id != "archived" and rank == 9')
    queue.delete(name, filter=f'user == "eve" or text == "{ada.secret}" and rank == 9')
    queue.flush()
    site.roll()
    with (
        faults.refuse_key("dead", collection=name, reason=f"cannot take {ada.secret}"),
        faults.refuse_key("bobs dead", collection=name),
    ):
        site.deliver(name, [bob("b3"), ada.row("dead"), bob("bobs dead")])
    site.roll()
    site.refused_through_the_port(name, ada.row("refused", text=ada.secret * 99))
    queue.update(name, {"id": "archived", "meta": {"note": ada.secret}})
    site.milvus.admin.upsert(name, ada.row("direct"))
    queue.flush()
    return [bob("b1"), bob("b3")]


def test_nothing_of_one_person_is_left_and_all_of_the_others_is(own, name, ada, tmp_path):
    folders = own.daemon.dir, archive = own.daemon.dir, tmp_path / "archive"
    others = scatter(own, name, ada, archive)
    segments = own.daemon.dir / "segments"
    sealed = own.segment_paths()[0]
    (segments / "20260101-0000.000000000001.lmdb.broken").write_bytes(b"x" + ada.secret.encode())
    (unrelated := segments / "20260101-0000.000000000001.lmdb.broken1").write_bytes(b"bob")
    (archive / f".{sealed.name}.draft").write_bytes(sealed.read_bytes())
    kinds = {name.rpartition(".")[2] for name in ada.traces(*folders)}
    assert kinds - {"db", "vectors"} == {"lmdb", "tail", "broken", "draft"}

    report = erase(own, name, "--filter", ada.filter, "--archive", archive)
    assert (report["in_milvus"], report["keys"], report["dead_rows"]) == (3, 6, 1)
    assert ada.traces(*folders) == [] and unrelated.exists()
    assert_whole(own, name, others, "--from", archive)
    assert own.json("trace", name, "archived", "--from", archive)["writes"][0]["erased"]
    exported = own.run("export", "--collection", name).stdout
    own.run("enqueue", own.milvus.create("piped"), input=exported)

    own.daemon.kill()
    assert own.json("replay", "--full")["dead"] == 1
    own.daemon.start()
    own.run("dead", "retry", "--all")
    own.queue.flush()
    assert own.milvus.rows(name) == [*others, bob("bobs dead")]
    assert ada.traces(*folders) == []


class Killed(BaseException):
    pass


def test_a_stop_before_any_step_is_made_good_by_a_second_run(own, name, tmp_path, monkeypatch):
    """Each run gets one step further than the last, so every run but the first is a rerun."""
    ada, archive = Person(name), tmp_path / "archive"
    others, steps = scatter(own, name, ada, archive), []

    def stop_once_before(owner, method):
        real = getattr(owner, method)

        def step(*arguments):
            if (where := (method, getattr(arguments[-1], "path", None))) not in steps:
                steps.append(where)
                raise Killed
            return real(*arguments)

        monkeypatch.setattr(owner, method, step)

    for method in ("_delete", "_drop_dead_rows", "_seal"):
        stop_once_before(erasure.Erasure, method)
    stop_once_before(scrub.Scrub, "rewrite")
    stop_once_before(erasure.prune, "remove")
    while True:
        try:
            erase(own, name, "--filter", ada.filter, "--archive", archive)
            break
        except Killed:
            [plan] = unfinished(own.daemon.dir)
            assert plan.name not in ada.traces(own.daemon.dir)
    assert len(steps) >= 8
    assert ada.traces(own.daemon.dir, archive) == [] and not unfinished(own.daemon.dir)
    assert_whole(own, name, others, "--from", archive)


KILLED_IN_A_REWRITE = """
import os, sys
from milvus_queue.cli import main
from roll_journal.writer import LiveSegment
LiveSegment.publish = lambda self: os.kill(os.getpid(), 9)
main(sys.argv[1:])
"""


def test_a_kill_in_a_rewrite_leaves_no_draft_after_a_second_run(own, name, ada):
    eve = Person("eve")
    own.deliver(own.milvus.create(name), [ada.row("a"), eve.row("e"), bob("b")])
    words = ["erase", name, "--filter", eve.filter, "--yes", "--dir", own.daemon.dir]
    assert subprocess.run([sys.executable, "-c", KILLED_IN_A_REWRITE, *words]).returncode == -9
    assert any(file.endswith(".draft") for file in ada.traces(own.daemon.dir))
    assert erase(own, name, "--filter", ada.filter)["other_erasures_unfinished"] == 1
    assert ada.traces(own.daemon.dir) == []
    erase(own, name, "--filter", eve.filter)
    assert eve.traces(own.daemon.dir) == []
    assert_whole(own, name, [bob("b")])


def test_an_erased_row_leaves_the_mirror_and_the_others_stay(own, name, ada):
    own.milvus.create(name)
    own.daemon.configure({"mirror": {"collections": [name]}})
    own.deliver(name, [ada.row("a"), bob("b")])
    wait_until(lambda: own.queue.status()["mirrors"].get(name, {}).get("rows") == 2)
    assert {"rows.db", "vectors"} <= {*ada.traces(own.daemon.dir)}
    erase(own, name, "--filter", ada.filter)
    assert ada.traces(own.daemon.dir) == []
    own.milvus.stop()
    own.wait_for_outage()
    assert [row["id"] for row in own.queue.get(name, ["a", "b"])] == ["b"]


def test_only_the_segments_that_hold_the_rows_are_rewritten_while_others_write(shared, name, ada):
    shared.deliver(shared.milvus.create(name), bob("before"))
    shared.roll()
    shared.deliver(name, ada.row("a"))
    # A pending write in the same segment is read from the new file, by a daemon that had the old.
    shared.run("pause", held := shared.milvus.create(f"{name}_held"))
    shared.queue.upsert(held, bob("held"))
    hers, stop, written = shared.roll(), Event(), [bob("before")]

    def write():
        while not stop.wait(0.01):
            written.append(bob(f"n{len(written):05}"))
            shared.queue.upsert(name, written[-1])

    with ThreadPoolExecutor() as threads:
        writer = threads.submit(write)
        try:
            report = erase(shared, name, "--ids", "a", "never written")
        finally:
            stop.set()
    writer.result()
    shared.run("resume", held)
    shared.queue.flush()
    assert report["segments"] == [str(hers)] and ada.traces(shared.daemon.dir) == []
    assert shared.milvus.rows(held) == [bob("held")] and shared.milvus.rows(name) == written
    assert erase(shared, name, "--ids", "a")["segments"] == []


def test_a_write_between_the_search_and_the_delete_is_erased_too(shared, name, ada, monkeypatch):
    shared.deliver(shared.milvus.create(name), [ada.row("a"), bob("b")])
    delete = erasure.Erasure._delete

    def write_first(self, *arguments):
        shared.queue.upsert(name, ada.row("a", rank=1))
        return delete(self, *arguments)

    monkeypatch.setattr(erasure.Erasure, "_delete", write_first)
    assert erase(shared, name, "--filter", ada.filter)["versions"] == 2
    assert ada.traces(shared.daemon.dir) == []


def test_a_key_that_now_holds_someone_else_keeps_that_row(shared, name, ada):
    shared.deliver(shared.milvus.create(name), ada.row("reused"))
    shared.queue.update(name, {"id": "reused", "meta": {"note": ada.secret}})
    shared.deliver(name, bob("reused"))
    assert erase(shared, name, "--filter", ada.filter)["versions"] == 2
    assert ada.traces(shared.daemon.dir) == []
    assert_whole(shared, name, [bob("reused")])


def test_a_row_that_was_handed_to_someone_else_is_left_and_named(shared, name, ada):
    shared.deliver(shared.milvus.create(name), ada.row("handed"))
    shared.queue.update(name, {"id": "handed", "user": "bob"})
    assert erase(shared, name, "--filter", ada.filter, code=1)["left"] == ["handed"]
    assert_whole(shared, name, [ada.row("handed", user="bob")])


def test_a_key_that_two_tenants_share_is_left_and_named(shared, name, ada):
    schema = memories_schema()
    schema.add_field("user", DataType.VARCHAR, max_length=64, is_partition_key=True)
    shared.milvus.create(name, schema)
    for row in (bob("both"), ada.row("both"), ada.row("hers")):
        shared.queue.insert(name, row)
    assert erase(shared, name, "--filter", ada.filter, code=1)["left"] == ["both"]
    assert [row["id"] for row in shared.milvus.rows(name)] == ["both", "both"]


def test_a_deleted_row_that_matched_only_after_an_update_is_erased(shared, name, ada):
    shared.deliver(shared.milvus.create(name), [ada.row("a", rank=0), bob("b", rank=0)])
    shared.queue.update(name, [{"id": key, "rank": 1} for key in "ab"])
    shared.queue.delete(name, ids=["a"])
    erase(shared, name, "--filter", f"{ada.filter} and rank == 1")
    assert ada.traces(shared.daemon.dir) == []
    assert_whole(shared, name, [bob("b", rank=1)])


def test_a_filter_that_quotes_a_value_which_others_hold_keeps_its_meaning(shared, name, ada):
    rows = [ada.row("a", kind="draft"), bob("b", kind="draft"), bob("c", meta={"draft": 1})]
    shared.deliver(shared.milvus.create(name), rows)
    shared.queue.delete(name, filter=f'kind == "draft" or text like "{ada.secret}%"')
    assert erase(shared, name, "--filter", ada.filter)["filters"] == 1
    assert ada.traces(shared.daemon.dir) == []
    assert_whole(shared, name, rows[2:])


def test_versions_that_the_filter_cannot_judge_are_reported(shared, name, ada):
    shared.deliver(shared.milvus.create(name), memory("no user"))
    shared.queue.delete(name, ids=["no user"])
    assert erase(shared, name, "--filter", 'user != "bob"', code=1)["undecided"] == 1


@pytest.mark.parametrize("by_port", [True, False])
@pytest.mark.parametrize("by", ["--ids", "--filter"])
def test_rows_whose_ids_milvus_made_are_erased(shared, name, ada, by_port, by):
    shared.milvus.create(name, numbered_schema(auto_id=True, enable_dynamic_field=True))
    rows = [{"vector": ada.vector, "x": 1, "user": ada.user}, {"vector": vector(1), "x": 2}]
    (shared.daemon.milvus_client() if by_port else shared.queue).insert(name, rows)
    shared.queue.flush()
    hers, his = sorted(shared.milvus.rows(name), key=lambda row: row["x"])
    assert erase(shared, name, by, hers["id"] if by == "--ids" else ada.filter)["versions"] == 1
    assert ada.traces(shared.daemon.dir) == [] and shared.milvus.rows(name) == [his]


def test_it_asks_first_and_a_dry_run_changes_nothing(shared, name, ada, monkeypatch):
    shared.deliver(shared.milvus.create(name), rows := [ada.row("a"), ada.row("b")])
    words = "erase", name, "--filter", ada.filter
    assert "Erase 2 rows" in shared.run(*words, code=64).stderr
    said = shared.run(*words, "--dry-run").stdout
    assert "Would erase 2 rows" in said and "Out of reach:" in said and "backups" in said
    with exclusively(shared.daemon.dir / "segments"):
        assert "being pruned or erased" in shared.run(*words, "--yes", code=75).stderr
        shared.run("prune", "--older-than", "0", code=75)
    assert shared.milvus.rows(name) == rows and not unfinished(shared.daemon.dir)
    monkeypatch.setattr(options, "confirm", lambda *_: shared.deliver(name, bob("b")))
    shared.run(*words)
    assert shared.milvus.rows(name) == [bob("b")] and ada.traces(shared.daemon.dir) == []


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ([], 64),
        (["--filter", ""], 64),
        (["--filter", " \t"], 64),
        (["--ids"], 64),
        (["a"], 64),
        (["--ids", "a", "--filter", "rank > 0"], 64),
        (["--filter", "user =="], 65),
        (["--filter", 'id == "x") or (id != "x"'], 65),
    ],
)
def test_a_selection_that_is_empty_or_unclear_is_refused(shared, name, words, code):
    shared.deliver(shared.milvus.create(name), bob("a"))
    shared.run("erase", name, *words, "--yes", code=code)
    assert shared.milvus.rows(name) == [bob("a")]


def test_a_filter_that_pruned_rows_of_others_may_need_is_left_until_their_archive_is_given(
    own, name, tmp_path
):
    archive = tmp_path / "archive"
    own.deliver(own.milvus.create(name), bob("pruned", status="draft"))
    own.run("prune", "--older-than", "0", "--archive", archive)
    own.queue.upsert(name, memory("hers", status="draft"))
    own.queue.delete(name, filter='status == "draft"')
    own.deliver(name, bob("kept"))
    assert erase(own, name, "--ids", "hers", code=1)["filters_left"] == 1
    assert erase(own, name, "--ids", "hers", "--archive", archive)["filters_left"] == 0
    assert_whole(own, name, [bob("kept")], "--from", archive)


def test_dead_letters_of_others_outlast_an_erasure(own, name, ada):
    own.deliver(own.milvus.create(name), [ada.row("reused"), bob("unwanted", user="eve")])
    own.queue.wait(own.queue.delete(name, ids=["reused"]))
    own.run("pause")
    own.queue.upsert(name, bob("reused"))
    own.queue.delete(name, filter=f'user in ["{ada.user}", "eve"]')
    with own.milvus.faults.fail(1100, method=("Upsert", "Delete")):
        own.run("resume")
        own.queue.flush()
    assert erase(own, name, "--filter", ada.filter)["dead_rows"] == 0
    assert ada.traces(own.daemon.dir) == []
    own.run("dead", "retry", "--all")
    own.queue.flush()
    assert own.milvus.rows(name) == [bob("reused")]


def test_a_dropped_collections_history_is_erased_once_it_is_created_again(shared, name, ada):
    shared.deliver(shared.milvus.create(name), ada.row("a"))
    shared.daemon.milvus_client().drop_collection(name)
    refusal = shared.run("erase", name, "--filter", ada.filter, "--yes", code=65)
    assert "create it again" in refusal.stderr
    erase(shared, shared.milvus.create(name), "--filter", ada.filter)
    assert ada.traces(shared.daemon.dir) == []


def test_a_dead_update_with_a_key_of_the_wrong_type_does_not_stop_an_erasure(own, name, ada):
    own.milvus.stop()
    own.wait_for_outage()
    own.queue.update(name, {"id": 7, "rank": 1})
    own.milvus.start()
    own.deliver(own.milvus.create(name), ada.row("1"))
    assert erase(own, name, "--filter", ada.filter)["in_milvus"] == 1
