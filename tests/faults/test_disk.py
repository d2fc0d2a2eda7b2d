"""A disk that is full, slow or failing, and a queue at its cap."""

import json
import os
import time
from contextlib import closing, suppress

import pytest

from milvus_queue import OutcomeUnknown, QueueFull
from milvus_queue.client.protocol import Call
from roll_journal import NoSpace
from tests.faults.journals import make_journal, upsert
from tests.journal.helpers import Clock, bodies, start, tails, write
from tests.support.samples import memory
from tests.support.waiting import wait_until

SETTINGS = {"journal": {"min_free": "1MB"}, "drain": {"timeout": "1s"}}


@pytest.fixture(autouse=True)
def memories(standin):
    standin.create("memories")


def is_taken(client, key):
    with suppress(QueueFull, OutcomeUnknown):
        return client.upsert("memories", memory(key))


def fill_with_writes(client):
    """Returns the keys that were acknowledged, and the refusal."""
    keys = []
    while True:
        batch = [f"{len(keys) + n:06}" for n in range(10)]
        try:
            client.upsert("memories", [memory(key, meta={"pad": "x" * 50_000}) for key in batch])
        except QueueFull as refusal:
            return keys, refusal
        keys += batch


@pytest.mark.parametrize("disk", [32], indirect=True)
@pytest.mark.parametrize("min_free", ["1MB", pytest.param("1B", marks=pytest.mark.soak)])
def test_a_disk_filled_by_the_backlog_still_drains_and_prunes(disk, daemons, standin, min_free):
    standin.stop()
    daemon = daemons(standin, {"journal": {"min_free": min_free}}, directory=disk.path / "state")
    client = daemon.client()
    keys, refusal = fill_with_writes(client)
    assert "disk is full" in str(refusal) and "prune" in str(refusal)
    disk.fill()
    status = daemon.cli("status")
    assert (status.returncode, "disk is full" in status.stdout) == (1, True)

    standin.start()
    daemon.wait_drained(60)
    assert [*standin.by_key("memories")] == keys
    pruned = daemon.cli("prune", "--keep-size", "0B", "--json")
    assert json.loads(pruned.stdout)["freed_bytes"] > 10e6, pruned.stderr
    assert is_taken(client, "again")
    assert "Traceback" not in daemon.log_text()


@pytest.mark.parametrize("ended_by", ["kill", "stop"])  # after a stop, the next commit must roll
def test_a_daemon_starts_on_a_full_disk_drains_and_resumes(disk, daemons, standin, ended_by):
    standin.stop()
    daemon = daemons(standin, SETTINGS, directory=disk.path / "state")
    client = daemon.client()
    client.upsert("memories", memory("a"))
    getattr(daemon, ended_by)()
    disk.fill()
    standin.start()
    daemon.start().wait_drained()
    with pytest.raises(QueueFull, match="disk is full"):
        client.upsert("memories", memory("refused"))
    assert not daemon.status()["journal"]["accepting"]
    disk.free()
    client.upsert("memories", memory("b"))
    daemon.wait_drained()
    assert [*standin.by_key("memories")] == ["a", "b"]
    assert "Traceback" not in daemon.log_text()


@pytest.mark.parametrize("disk", [16], indirect=True)
def test_on_a_full_disk_all_that_the_tail_took_still_fits_in_its_segment(disk):
    journal, written = start(disk.path / "state", Clock()), []
    write(journal, b"first")
    disk.fill()
    with closing(journal):
        with pytest.raises(NoSpace):
            for number in range(100_000):
                commit = [b"%d" % number * 300] * (number % 5 + 1)
                write(journal, *commit)
                written += commit
        disk.fill()
        journal.close(b"state")
    assert tails(journal.directory) == []
    with closing(start(journal.directory, Clock())) as journal:
        assert bodies(journal) == [b"first", *written]


def test_prune_frees_a_full_disk_with_the_daemon_down(disk, daemons, standin):
    daemon = daemons(standin, SETTINGS, directory=disk.path / "state")
    daemon.client().upsert("memories", memory("a"))
    daemon.wait_drained()
    daemon.stop()
    disk.fill()
    pruned = daemon.cli("prune", "--keep-size", "0B", "--json")
    assert len(json.loads(pruned.stdout)["removed"]) == 1, pruned.stderr


def test_with_even_the_reserve_gone_the_daemon_waits_for_space(disk, daemons, standin):
    daemon = daemons(standin, SETTINGS, directory=disk.path / "state", start=False)
    make_journal(daemon, [upsert("a")])
    standin.stop()
    daemon.start().stop()
    for name in ("reserve", "pid"):
        (daemon.dir / name).unlink(missing_ok=True)
    disk.fill()
    standin.start()
    daemon.start()
    wait_until(lambda: daemon.logs("the journal cannot be written; check the disk"), 30)
    assert "disk is full" in str(daemon.status()["problems"])
    disk.free()
    daemon.wait_drained()
    assert [*standin.by_key("memories")] == ["a"]
    assert "Traceback" not in daemon.log_text()


def test_a_first_start_on_a_full_disk_says_so_and_leaves_no_damage(disk, daemons, standin):
    daemon = daemons(standin, SETTINGS, directory=disk.path / "state", start=False)
    (daemon.dir / "segments").mkdir(parents=True)
    disk.fill()
    assert daemon.start(wait=False).wait(60) == os.EX_IOERR
    assert "Free some space" in daemon.logs("cannot serve")[0]["reason"]
    disk.free()
    assert is_taken(daemon.start().client(), "a")


@pytest.fixture
def prepared(daemons, standin):
    """A daemon whose next sync will be that of a write: its journal is made, and Milvus is away."""
    standin.stop()
    daemon = daemons(standin, SETTINGS, start=False)
    make_journal(daemon, [upsert("a")])
    return daemon


def test_no_write_is_acknowledged_while_its_sync_is_blocked(prepared, strace):
    prepared.prefix = strace("fdatasync", "delay_enter=1s")
    client = prepared.start().client(timeout=60)
    client.upsert("memories", memory("b"))
    started = time.monotonic()
    client.upsert("memories", memory("c"))
    assert time.monotonic() - started >= 1


@pytest.mark.parametrize("error", ["EIO", pytest.param("ENOSPC", marks=pytest.mark.soak)])
def test_a_failed_sync_is_an_error_and_the_journal_recovers_by_itself(
    prepared, standin, strace, error
):
    prepared.prefix = strace("fdatasync", f"error={error}:when=3")
    client = prepared.start().client()
    taken = [key for key in "bcd" if is_taken(client, key)]
    assert len(taken) == 2
    assert prepared.logs("the journal cannot be written; check the disk")
    wait_until(lambda: prepared.status()["journal"]["accepting"], 30)  # with no further write
    prepared.kill()
    prepared.prefix = []
    standin.start()
    prepared.start().wait_drained()
    assert {"a", *taken} <= {*standin.by_key("memories")}


def test_a_disk_that_never_syncs_acknowledges_nothing_and_still_reports(prepared, strace):
    prepared.prefix = strace("fdatasync", "error=EIO")
    client = prepared.start().client()
    for key in "bc":
        with pytest.raises(OutcomeUnknown, match="Check the disk"):
            client.upsert("memories", memory(key))
    assert "Writes are failing" in str(prepared.status()["problems"])
    assert prepared.stop() == 0
    assert prepared.cli("verify").returncode == 0
    assert "Traceback" not in prepared.log_text()


def test_dropping_dead_letters_makes_room_with_no_restart(daemons, standin):
    standin.faults.refuse_key("bad")
    daemon = daemons(standin, {"queue": {"max_pending": 1}})
    client = daemon.client()
    assert client.wait(client.upsert("memories", memory("bad")), timeout=30).state == "dead"
    assert not is_taken(client, "a")
    client.ask(Call("dead_drop", {"ids": None}))
    assert is_taken(client, "a")
