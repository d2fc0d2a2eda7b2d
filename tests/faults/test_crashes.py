"""Kills and power cuts at random moments, under load."""

import os
import random
import signal
import time
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import pytest

from roll_journal import Damaged, Gap, Journal, JournalError
from tests.faults.load import Load
from tests.journal.helpers import Clock, bodies, flip, replayed, start, tails, write
from tests.support.samples import memory
from tests.support.server import Server
from tests.support.waiting import wait_until

SETTINGS = {"drain": {"timeout": "1s"}, "journal": {"min_free": "1MB", "roll_cycle": "minutely"}}
LONG = [pytest.mark.soak, pytest.mark.timeout(3600)]
ROOMY = pytest.mark.parametrize("disk", [1024], indirect=True)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


class Trial:
    """A daemon, its Milvus, and a way to stop them both dead."""

    def __init__(self, daemons, milvus, disk=None, prefix=()):
        self._disk, self._embedded = disk, milvus == "embedded"
        directory = disk and disk.path / "state"
        self.daemon = daemons(
            milvus, SETTINGS, port=self._embedded, directory=directory, prefix=prefix
        )
        self._standin = None if self._embedded else milvus
        self._ask_milvus(lambda milvus: milvus.create("memories"))

    def _ask_milvus(self, question):
        if self._standin:
            return question(self._standin)
        wait_until(lambda: self.daemon.status()["milvus"]["up"], 60, what="the embedded Milvus")
        with Server(self.daemon.port_uri) as server:
            return question(server)

    def rows(self):
        return self._ask_milvus(lambda milvus: milvus.rows("memories"))

    def flush(self):
        """Lite then replaces its log with data files."""
        self._ask_milvus(lambda milvus: milvus.admin.flush("memories"))

    def _children(self):
        return [entry["pid"] for entry in self.daemon.logs("embedded Milvus Lite started")[-1:]]

    def crash(self):
        children = self._children()
        if self._disk:
            # With the power gone nothing runs on to see its writes fail.
            for pid in (self.daemon.pid, *children):
                os.kill(pid, signal.SIGSTOP)
            self._disk.cut_power()
            for pid in children:
                os.kill(pid, signal.SIGKILL)
        self.daemon.kill()
        wait_until(lambda: all(map(has_ended, children)), 30, what="Lite to end with the daemon")
        if self._disk:
            self._disk.reboot()

    def _await_delivery(self, load):
        before = self.daemon.status()["counters"]["delivered"]
        load.run(5)
        wait_until(
            lambda: self.daemon.status()["counters"]["delivered"] > before, 90, what="a delivery"
        )

    def run(self, crashes):
        daemon, chance = self.daemon, random.Random(crashes)
        with closing(Load(daemon, "memories")) as load:
            for number in range(crashes):
                if self._embedded or number % 2 == 0:
                    self._await_delivery(load)
                if self._embedded and number % 2:
                    self.flush()
                load.run(chance.randrange(1, 120))
                self.crash()
                if number % 10 == 9 and not self._embedded:  # and once more, while it starts
                    daemon.start(wait=False)
                    time.sleep(chance.uniform(0.1, 0.8))
                    self.crash()
                daemon.start()
            load.finish()
        daemon.wait_drained(120)
        counters = daemon.status()["counters"]
        acknowledged = sum(receipt.count for receipt in load.receipts)
        assert (counters["accepted"], counters["delivered"]) == (acknowledged, acknowledged)
        assert len({receipt.seq for receipt in load.receipts}) == len(load.receipts)
        assert self.rows() == [load.rows[key] for key in sorted(load.rows)]
        assert daemon.cli("verify").returncode == 0
        assert "Traceback" not in daemon.log_text()
        print(f"{crashes} crashes, {len(load.receipts)} calls, {acknowledged} rows")


@pytest.mark.parametrize("kills", [3, pytest.param(180, marks=LONG)])
def test_kills_lose_repeat_and_reorder_nothing(daemons, standin, kills):
    Trial(daemons, standin).run(kills)


@pytest.mark.parametrize("kills", [1, pytest.param(20, marks=LONG)])
def test_kills_end_the_embedded_milvus_too_and_lose_nothing(daemons, kills):
    Trial(daemons, "embedded").run(kills)


@ROOMY
@pytest.mark.parametrize("cuts", [2, pytest.param(30, marks=LONG)])
def test_power_cuts_lose_nothing(disk, daemons, standin, cuts):
    Trial(daemons, standin, disk).run(cuts)


@ROOMY
@pytest.mark.parametrize("cuts", [1, pytest.param(20, marks=LONG)])
def test_power_cuts_lose_nothing_from_the_embedded_milvus(disk, daemons, cuts):
    Trial(daemons, "embedded", disk).run(cuts)


@ROOMY
def test_a_power_cut_just_after_a_flush_brings_back_no_old_delete(disk, daemons):
    trial = Trial(daemons, "embedded", disk)
    client = trial.daemon.client()
    client.wait(client.delete("memories", ids=["a"]))
    client.wait(client.upsert("memories", memory("a")))
    trial.flush()
    trial.crash()
    client = trial.daemon.start().client()
    client.wait(client.update("memories", {"id": "a", "text": "new"}), timeout=60)
    assert trial.rows() == [memory("a") | {"text": "new"}]


@ROOMY
def test_control_a_power_cut_is_fatal_when_the_journal_does_not_sync(
    disk, daemons, standin, strace
):
    trial = Trial(daemons, standin, disk, strace("fdatasync", "retval=0"))
    with trial.daemon.client() as client:
        receipts = [client.delete("memories", ids=[f"{n}"]) for n in range(50)]
    trial.crash()
    with closing(Journal(trial.daemon.dir)) as journal, suppress(Damaged):
        list(journal.replay()[1])
        assert journal.missing([receipts[-1].seq])


@ROOMY
@pytest.mark.soak
def test_control_a_power_cut_is_fatal_when_the_embedded_milvus_is_not_synced(disk, daemons, strace):
    trial = Trial(daemons, "embedded", disk)
    daemon = trial.daemon
    # A new segment needs fsync too, so the journal must go on in one that is already there.
    daemon.stop()
    daemon.configure({"journal": {"roll_cycle": "daily"}})
    daemon.start().cli("resume")
    daemon.kill()
    daemon.prefix = strace("fsync", "retval=0")  # the journal's commits use fdatasync
    client = daemon.start().client()
    assert client.wait(client.upsert("memories", memory("a")), timeout=90).state == "delivered"
    trial.crash()
    assert daemon.start().status()["counters"]["delivered"] == 1
    assert trial.rows() == []


def test_a_power_cut_and_then_a_flipped_bit_in_the_last_commit_lose_nothing(disk):
    """The mark that says the last commit was acknowledged is lost in the cut."""
    clock, written = Clock(), []
    for commits in (3, 300):  # the second time, the tail has been written over
        with closing(start(disk.path / "state", clock)) as journal:
            for _ in range(commits):
                written.append(b"body %05d" % len(written))
                write(journal, written[-1])
            disk.cut_power()
        disk.reboot()
        [tail] = tails(disk.path / "state")
        flip(tail, tail.read_bytes().index(written[-1]), 1)
        with closing(start(disk.path / "state", clock)) as journal:
            assert bodies(journal) == written


def test_a_power_cut_at_any_step_of_a_roll_or_a_close_loses_nothing(disk, monkeypatch):
    clock, written, real_fsync = Clock(), [], os.fsync
    for step in count():
        journal, syncs = start(disk.path / "state", clock), count()
        written.append(b"%d" % step)
        write(journal, written[-1])

        def fsync(descriptor, syncs=syncs, step=step):
            if next(syncs) == step:
                disk.cut_power()
            real_fsync(descriptor)

        with monkeypatch.context() as patch, closing(journal), suppress(JournalError, OSError):
            patch.setattr(os, "fsync", fsync)
            journal.roll(b"state")
            write(journal, b"after the roll")
            written.append(b"after the roll")
            journal.close(b"state")
        disk.reboot()
        with closing(start(disk.path / "state", clock)) as journal:
            assert bodies(journal) == written
        assert not any(isinstance(found, Gap) for found in replayed(disk.path / "state")[1])
        if next(syncs) <= step:
            break
    assert step > 6
