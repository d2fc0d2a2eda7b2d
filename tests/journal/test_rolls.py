"""Segments, the clock and checkpoints."""

import os
import resource
import shutil
import time
from pathlib import Path

import pytest

import roll_journal.journal
from roll_journal import (
    CommitFailed,
    Gap,
    Journal,
    Locked,
    RollCycle,
    Shelf,
    files,
    prune,
    tail,
    writer,
)
from tests.journal.helpers import bodies, contents, flip, replayed, segments, write


@pytest.mark.parametrize(
    ("cycle", "period"),
    [("minutely", "1047"), ("half-hourly", "1030"), ("hourly", "1000"), ("daily", "0000")],
)
def test_a_segment_is_named_for_its_period_and_first_record(
    journals, clock, tmp_path, cycle, period
):
    clock.set("2030-05-06 10:47:59")
    write(journals(cycle=RollCycle(cycle)), b"a")
    assert [path.name for path in segments(tmp_path)] == [f"20300506-{period}.000000000001.lmdb"]


@pytest.mark.parametrize(("limit", "value"), [("SEGMENT_RECORDS", 3), ("SEGMENT_BYTES", 150_000)])
def test_a_full_segment_rolls_within_its_period(journal, tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(roll_journal.journal, limit, value)
    written = [bytes([n]) * 100_000 for n in range(6)]
    for body in written:
        write(journal, body)
    assert len(segments(tmp_path)) == 3
    assert bodies(journal) == written


@pytest.mark.parametrize("jump", ["2030-05-06 09:59", "2031-05-06 10:31", "1970-01-01 00:00"])
def test_a_clock_jump_changes_a_name_and_nothing_else(journals, clock, tmp_path, jump):
    journal, seqs = journals(), []
    for moment, body in [("2030-05-06 10:31", b"1"), (jump, b"2")]:
        clock.set(moment)
        seqs += write(journal, body)
    sealed = segments(tmp_path)[0].read_bytes()
    clock.set("2030-05-06 10:32")
    journal = journals()
    seqs += write(journal, b"3")
    assert seqs == sorted(set(seqs))
    assert bodies(journal) == [b"1", b"2", b"3"]
    assert segments(tmp_path)[0].read_bytes() == sealed


def test_a_restart_across_a_roll_seals_the_old_segment(journals, clock):
    clock.set("2030-05-06 10:29")
    write(journals(), b"before")
    clock.set("2030-05-06 10:31")
    journal = journals()
    write(journal, b"after")
    assert bodies(journal) == [b"before", b"after"]
    assert [bool(segment.seal()) for segment in journal.shelf.segments] == [True, False]


def test_a_restart_within_a_period_goes_on_in_the_same_segment(journals, tmp_path):
    for body in (b"a", b"b", b"c"):
        write(journal := journals(), body)
    assert (len(segments(tmp_path)), bodies(journal)) == (1, [b"a", b"b", b"c"])


def test_idle_periods_make_no_file_and_are_no_gap(journal, clock, tmp_path):
    seqs = write(journal, b"a")
    clock.now += 4 * 1800
    seqs += write(journal, b"b")
    journal.close()
    assert len(segments(tmp_path)) == 2
    assert replayed(tmp_path, full=True)[1] == seqs


@pytest.fixture
def three(journal, clock):
    """Three segments of one record each, left as a crash leaves them."""
    seqs = []
    for body in (b"one", b"two", b"three"):
        clock.now += 1800
        seqs += write(journal, body)
    return seqs


def test_a_replay_starts_from_the_latest_checkpoint_or_the_earliest(journal, three, tmp_path):
    journal.close()
    assert replayed(tmp_path) == (b"state before 5", three[2:])
    assert replayed(tmp_path, full=True) == (b"state before 1", three)


def test_after_a_clean_close_nothing_is_replayed(journal, three, tmp_path):
    journal.close(b"final")
    assert replayed(tmp_path) == (b"final", [])


@pytest.mark.parametrize("left", [None, b"", b"\0" * 100, b"ROLL" + b"\7" * 100])
def test_a_lost_or_damaged_checkpoint_file_costs_nothing(journal, three, tmp_path, left):
    journal.close(b"final")
    copy = tmp_path / "checkpoint"
    copy.unlink() if left is None else copy.write_bytes(left)
    before = contents(tmp_path)
    assert replayed(tmp_path) == (b"state before 5", three[2:])
    assert contents(tmp_path) == before


def test_with_both_copies_of_a_checkpoint_damaged_the_one_before_serves(journal, three, tmp_path):
    journal.close()
    for path in (tmp_path / "checkpoint", segments(tmp_path)[-1]):
        flip(path, b"state before 5")
    assert replayed(tmp_path) == (b"state before 3", three[1:])


def test_a_lost_checkpoint_file_is_made_again_before_the_next_record(journals, three, tmp_path):
    (tmp_path / "checkpoint").unlink()
    journal = journals()
    [seq] = write(journal, b"four")
    journal.close()
    segments(tmp_path)[-1].unlink()
    [gap] = replayed(tmp_path)[1]
    assert gap.first <= seq <= gap.last


def test_a_removed_segment_is_named_only_to_those_who_need_it(journal, three, tmp_path):
    prune.remove(segments(tmp_path)[1])
    journal.rescan()
    assert journal.missing([three[0], three[2]]) == []
    assert journal.missing(three) == [Gap(3, 4)]
    assert bodies(journal) == [b"one", Gap(3, 4), b"three"]


@pytest.mark.parametrize("content", [b"", b"\0" * 65536])
def test_a_segment_that_was_never_published_is_ignored(journals, three, tmp_path, content):
    draft = files.draft_of(tmp_path / "segments" / "20300506-1200.000000000007.lmdb")
    draft.write_bytes(content)
    assert bodies(journals()) == [b"one", b"two", b"three"]
    assert not draft.exists()


@pytest.mark.parametrize("how", ["removed", "moved", "removed with its directory"])
@pytest.mark.parametrize("remembers_checks", [False, True])
def test_no_append_succeeds_into_a_live_segment_that_lost_its_name(
    journals, tmp_path, monkeypatch, how, remembers_checks
):
    # Waiting out the tick stands for a check that is made long after the directory last changed.
    monkeypatch.setattr(writer, "_is_past", lambda _: remembers_checks and not time.sleep(0.02))
    journal = journals()
    write(journal, b"a")
    [live] = segments(tmp_path)
    live.rename(tmp_path / "elsewhere") if how == "moved" else live.unlink()
    if "directory" in how:
        shutil.rmtree(live.parent)
    with pytest.raises(CommitFailed, match="was removed"):
        write(journal, b"b")
    assert len(journal.reread()) == 1
    write(journal, b"c")
    assert bodies(journals()) == [b"a", b"b", b"c"]


def test_a_second_opener_is_refused_whatever_files_are_removed(journal, tmp_path):
    with pytest.raises(Locked, match=f"process {os.getpid()}"):
        Journal(tmp_path)
    for path in contents(tmp_path):
        path.unlink()
    with pytest.raises(Locked):
        Journal(tmp_path, readonly=True)


@pytest.mark.parametrize("failing", range(9))
@pytest.mark.parametrize("then", ["go on", "crash"])
def test_a_roll_whose_sync_fails_loses_nothing(journals, clock, monkeypatch, failing, then):
    journal = journals()
    write(journal, b"a")
    outcomes = iter([None] * failing + [OSError(5, "Input/output error")])

    def fsync(descriptor):
        if error := next(outcomes, None):
            raise error

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        try:
            journal.roll(b"state")
        except CommitFailed:
            assert journal.reread() == []
    clock.now += 1800
    write(journals() if then == "crash" else journal, b"b")
    assert bodies(journals()) == [b"a", b"b"]


def test_a_roll_syncs_the_new_name_before_any_record_depends_on_it(journal, tmp_path, monkeypatch):
    synced = []

    def fsync(descriptor):
        synced.append((Path(f"/proc/self/fd/{descriptor}").readlink(), len(segments(tmp_path))))

    monkeypatch.setattr(os, "fsync", fsync)
    journal.roll(b"state")
    assert (tmp_path / "segments", 1) in synced
    assert synced[-1] == (tmp_path, 1)


@pytest.mark.parametrize("rolls", [300, pytest.param(2000, marks=pytest.mark.soak)])
def test_rolls_stay_within_256_descriptors_and_pruning_frees_the_space(
    journal, clock, tmp_path, monkeypatch, rolls
):
    monkeypatch.setattr(tail, "TAIL_BYTES", 32 << 10)

    def mapped():
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        seqs = []
        for number in range(rolls):
            clock.now += 1800
            seqs += write(journal, b"%d" % number)
        assert journal.missing(seqs) == []
        assert [journal.read(seq).body for seq in seqs] == [b"%d" % n for n in range(rolls)]
        assert mapped() < 12
        for path in segments(tmp_path)[:-1]:
            prune.remove(path)
        journal.rescan()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert mapped() == len(Shelf(tmp_path / "segments").segments) == 1
