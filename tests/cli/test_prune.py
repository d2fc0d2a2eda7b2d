"""segments and prune."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from milvus_queue.cli import segments
from milvus_queue.client.protocol import Call
from tests.support.samples import memory
from tests.support.site import json_lines, run, site
from tests.support.waiting import wait_until

# Runs a command, and dies with no clean-up just before its Nth change to the file system.
KILLED_AT_STEP = """
import os, sys
from milvus_queue.cli import main, segments
left = int(sys.argv.pop(1))
def step(event, _):
    global left
    if event in ("os.remove", "os.rename", "os.mkdir", "fcntl.flock") and not (left := left - 1):
        os._exit(137)
sys.addaudithook(step)
main()
"""


def fill(site):
    """Three segments. A paused write pins the second, and the third is live."""
    site.milvus.create("free")
    site.milvus.create("stuck")
    site.deliver("free", memory("a"))
    first = site.roll()
    site.run("pause", "stuck")
    site.queue.upsert("stuck", memory("s"))
    pinned = site.roll()
    site.queue.wait(site.queue.upsert("free", memory("b")))
    return first, pinned, site.segment_paths()[-1]


def keys(text):
    return [line["row"]["id"] for line in json_lines(text)]


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def crashed():
    with site() as made:
        fill(made)
        made.daemon.kill()
        yield made.daemon.dir


@pytest.fixture
def journal(crashed, tmp_path):
    return shutil.copytree(
        crashed, tmp_path / "state", ignore=shutil.ignore_patterns("*.sock", "reserve")
    )


@pytest.mark.parametrize("daemon", ["up", "stopped", "killed"])
def test_prune_does_what_its_dry_run_said_and_spares_what_is_needed(own, daemon):
    first, pinned, live = fill(own)
    {"up": list, "stopped": own.daemon.stop, "killed": own.daemon.kill}[daemon]()
    assert "1 pending write to stuck" in own.run("segments").stdout
    planned = own.json("prune", "--older-than", "0", "--dry-run")
    assert own.segment_paths() == [first, pinned, live]
    assert own.json("prune", "--older-than", "0") == planned | {"dry_run": False}
    assert planned["removed"] == [first.name, live.name]
    assert planned["kept"] == [{"name": pinned.name, "needed_by": ["1 pending write to stuck"]}]
    assert own.json("prune", "--older-than", "0")["removed"] == []
    if daemon == "up":
        assert not [path for path in files_held_by(own.daemon.pid) if ".lmdb (deleted)" in path]
        own.daemon.kill()
    own.daemon.start()
    own.run("resume")
    own.queue.flush()
    assert own.milvus.rows("stuck") == [memory("s")]
    assert own.queue.status()["counters"]["delivered"] == 3


def files_held_by(pid):
    yield from Path(f"/proc/{pid}/maps").read_text().splitlines()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            yield str(descriptor.readlink())


def test_looking_and_a_dry_run_change_no_file(journal, tmp_path):
    before = contents(journal)
    run("segments", "--dir", journal)
    run("export", "--dir", journal)
    run("prune", "--older-than", "0", "--dry-run", "--archive", tmp_path / "new", "--dir", journal)
    assert contents(journal) == before and not (tmp_path / "new").exists()


def test_young_segments_stay_and_a_size_takes_only_the_oldest(journal):
    def removed(*words):
        return json.loads(run("prune", *words, "--json", "--dir", journal).stdout)["removed"]

    found = json.loads(run("segments", "--json", "--dir", journal).stdout)
    total = sum(segment["bytes"] for segment in found)
    assert removed("--older-than", "1h") == removed("--keep-size", f"{total}B") == []
    assert removed("--keep-size", f"{total - 1}B") == [found[0]["name"]]


def test_a_prune_killed_at_any_step_loses_nothing_and_can_be_run_again(journal, tmp_path):
    for step in count(1):
        state, archive = shutil.copytree(journal, tmp_path / f"s{step}"), tmp_path / f"a{step}"
        words = ["prune", "--older-than", "0", "--archive", archive, "--dir", state]
        code = subprocess.call([sys.executable, "-B", "-c", KILLED_AT_STEP, str(step), *words])
        assert code in (0, 137)
        assert json.loads(run("replay", "--json", "--dir", state).stdout)["pending"] == 1
        run(*words)
        run("verify", "--dir", state)
        assert keys(run("export", "--from", archive).stdout) == ["a", "b"]
        assert keys(run("export", "--dir", state).stdout) == ["s"]
        shutil.rmtree(state)
        if not code:
            break
    assert step > 10


def test_a_segment_stays_if_its_archive_copy_cannot_be_trusted(journal, tmp_path):
    oldest = min((journal / "segments").glob("*.lmdb"))
    (archive := tmp_path / "archive").mkdir()
    (archive / oldest.name).write_text("another journal's")
    for target in (archive, journal / "segments"):
        refused = run("prune", "--older-than", "0", "--archive", target, "--dir", journal, code=74)
        assert "another directory" in refused.stderr and oldest.exists()


def test_two_journals_never_share_an_archive(journal, own, tmp_path):
    archive, sealed = tmp_path / "archive", own.roll()
    (older := tmp_path / "older").mkdir()
    shutil.copy(sealed, older / f"20200101-0000{sealed.name[13:]}")
    refused = run("prune", "--older-than", "0", "--archive", older, "--dir", journal, code=74)
    assert "another journal" in refused.stderr
    run("prune", "--older-than", "0", "--archive", archive, "--dir", journal)
    shutil.copytree(older, archive, dirs_exist_ok=True)
    for command in ("export", "verify"):
        assert "two journals" in run(command, "--from", archive, "--dir", journal, code=65).stderr


@pytest.mark.parametrize("is_pending", [False, True])
def test_only_a_record_that_is_needed_keeps_the_segment_that_it_slips_into(
    own, monkeypatch, is_pending
):
    own.deliver(own.milvus.create("free"), memory("a"))
    choose = segments._choose

    def choose_and_then_write(*arguments):
        own.run("pause")
        if is_pending:
            own.queue.upsert("free", memory("b"))
        return choose(*arguments)

    monkeypatch.setattr(segments, "_choose", choose_and_then_write)
    assert bool(own.json("prune", "--keep-size", "0B")["freed_bytes"]) != is_pending


def test_a_state_directory_is_no_archive(journal):
    assert "no segments" in run("export", "--from", journal, code=66).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to work in another user's directory")
def test_root_leaves_no_file_that_the_daemons_user_cannot_open(journal):
    for path in [journal, *journal.rglob("*")]:
        os.chown(path, 4242, 4242)
    run("prune", "--older-than", "0", "--archive", journal / "archive", "--dir", journal)
    assert {path.stat().st_uid for path in journal.rglob("*")} == {4242}


def test_rm_of_an_unneeded_segment_is_harmless_and_of_a_needed_one_is_reported(own, tmp_path):
    first, pinned, _ = fill(own)
    first.unlink()
    wait_until(lambda: own.daemon.logs("segment removed"), 30)
    assert "Segment" not in own.run("status", code=1).stdout
    shutil.move(pinned, tmp_path)
    wait_until(lambda: f"Segment {pinned.name} was removed" in own.run("status", code=1).stdout, 30)
    shutil.move(tmp_path / pinned.name, pinned)
    wait_until(lambda: "Segment" not in own.run("status", code=1).stdout, 30)
    own.run("resume")
    own.queue.flush()
    own.run("status")
    assert own.milvus.rows("stuck") == [memory("s")]


def test_a_named_socket_that_is_down_never_leads_to_another_journal(journal, tmp_path, monkeypatch):
    shutil.copytree(journal, tmp_path / "user" / "milvus-queue")
    monkeypatch.setenv("MILVUS_QUEUE_SOCKET", str(tmp_path / "other.sock"))
    assert "--dir" in run("prune", "--older-than", "0", code=66).stderr


@pytest.mark.parametrize("many", [60, pytest.param(2000, marks=pytest.mark.soak)])
def test_many_needed_segments_keep_no_more_files_open_than_ten(own, name, many):
    own.run("pause", own.milvus.create(name))
    held = []
    for target in (10, many):
        while len(own.segment_paths()) < target:
            own.queue.upsert(name, memory("a"))
            own.queue.ask(Call("roll", {}))
        own.daemon.kill()
        own.daemon.start()
        assert len(own.json("segments")) >= target
        held.append(sum(".lmdb" in path for path in files_held_by(own.daemon.pid)))
    assert held[1] <= held[0]


def test_checkpoints_forget_dropped_letters_once_their_history_is_pruned(own, name):
    def checkpoint_bytes():
        own.run("verify")  # which rolls
        return (own.daemon.dir / "checkpoint").stat().st_size

    own.milvus.create(name)
    with own.milvus.faults.fail(1100, method="Upsert"):
        for number in range(100):
            own.queue.upsert(name, memory(str(number)))
        own.queue.flush()
    own.run("dead", "drop", "--all", "--yes")
    before = checkpoint_bytes()
    own.run("prune", "--older-than", "0")
    own.deliver(name, memory("later"))
    assert checkpoint_bytes() < before - 200
