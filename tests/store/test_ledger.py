"""The state that a journal adds up to, across rolls, clock jumps, removals and a killed repair."""

import asyncio
import os
import shutil
import threading
from contextlib import closing, suppress
from itertools import count

import pytest

import roll_journal.journal
import roll_journal.segment
from milvus_queue.core import records
from milvus_queue.core.heartbeat import Heartbeat
from milvus_queue.store import repair
from milvus_queue.store.committer import INLINE_BYTES, Committer
from milvus_queue.store.ledger import Ledger
from roll_journal import CommitFailed, Journal
from roll_journal.salvage import verify
from tests.faults.journals import upsert
from tests.journal.helpers import Clock, flip, segments


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(roll_journal.journal, "RESERVE_BYTES", 4096)
    with closing(Journal(tmp_path / "state", clock=Clock("2030-05-06 10:29"))) as journal:
        yield Ledger(journal)


def restarted(ledger, **options):
    ledger.journal.close()
    with closing(Journal(ledger.journal.directory, readonly=True)) as journal:
        again = Ledger(journal)
        again.effects.append(lambda _: pytest.fail("a replayed record had an effect"))
        again.replay(**options)
        return again


def deliver_one(ledger):
    ledger.commit([upsert("delivered")])
    ledger.commit([(records.End("memories", ledger.last), b"")])


@pytest.mark.parametrize("history", [30, pytest.param(1000, marks=pytest.mark.soak)])
def test_replay_follows_the_backlog_and_not_the_history(ledger, history):
    ledger.commit([(records.Queued("stuck", 0, 1), b"body")])
    for _ in range(history):
        deliver_one(ledger)
        ledger.roll()
    progress = []
    again = restarted(ledger, on_progress=progress.append)
    assert (again.state.pending, again.replay_records, progress[-1]) == (1, 1, 1)
    assert restarted(ledger, full=True).state.checkpoint() == again.state.checkpoint()


def test_delivered_segments_may_be_removed_by_hand(ledger):
    ledger.commit([(records.Queued("stuck", 0, 1), b"body")])
    for _ in range(3):
        ledger.roll()
        deliver_one(ledger)
    for path in segments(ledger.journal.directory)[1:-1]:
        path.unlink()
    for full in (False, True):
        assert restarted(ledger, full=full).state.checkpoint() == ledger.state.checkpoint()


def test_a_commit_held_across_a_roll_keeps_its_place_before_a_later_one(ledger, monkeypatch):
    journal, entered, release = ledger.journal, threading.Event(), threading.Event()
    append = journal.append

    def held(entries, **options):
        entered.set()
        release.wait(30)
        return append(entries, **options)

    monkeypatch.setattr(journal, "append", held)

    async def write_both():
        committer = Committer(ledger, Heartbeat(asyncio.get_running_loop().time))
        running = asyncio.create_task(committer.run())
        slow = committer.submit([upsert("k", bytes(INLINE_BYTES))])
        await asyncio.to_thread(entered.wait, 30)
        journal.clock.set("2030-05-06 10:31")
        later = committer.submit([upsert("k")])
        await asyncio.sleep(0)
        assert not slow.done() and not later.done()
        release.set()
        seqs = [await slow, await later]
        running.cancel()
        return seqs

    seqs = asyncio.run(write_both())
    assert len(segments(journal.directory)) == 2
    for state in (ledger.state, restarted(ledger).state, restarted(ledger, full=True).state):
        assert [*state.lanes["memories"].seqs] == seqs == sorted(seqs)


def test_a_full_map_is_an_error_that_keeps_every_earlier_record(ledger, monkeypatch):
    monkeypatch.setattr(roll_journal.segment, "MAP_BYTES", 1 << 20)
    with pytest.raises(CommitFailed, match="MDB_MAP_FULL"):
        for _ in range(100):
            ledger.commit([upsert("k", bytes(100_000))])
    assert restarted(ledger).state.pending == ledger.state.pending > 0


class Killed(BaseException):
    pass


def test_a_repair_that_is_cut_off_at_any_sync_can_be_run_again(ledger, tmp_path, monkeypatch):
    for key in "abc":
        ledger.roll()
        ledger.commit([upsert(key)])
    ledger.journal.close()
    oldest, _, newest = segments(ledger.journal.directory)
    os.truncate(oldest, 100)
    flip(newest, 16)

    def run(directory):
        with closing(Journal(directory, readonly=True)) as journal:
            damaged = [segment for segment in journal.shelf.segments if verify(segment).damage]
            repair.repair(journal, damaged)

    for step in count():
        directory = shutil.copytree(ledger.journal.directory, tmp_path / f"{step}")
        syncs = count()

        def fsync(descriptor, syncs=syncs, step=step):
            if next(syncs) >= step:
                raise Killed

        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(os, "fsync", fsync)
            run(directory)
        run(directory)
        with closing(Journal(directory, readonly=True)) as journal:
            (again := Ledger(journal)).replay()
        assert [*again.state.lanes["memories"].seqs] == [4, 6]
        assert again.state.fate("memories", 2)[0] == "dead"
        if next(syncs) <= step:
            break
    assert step > 5
