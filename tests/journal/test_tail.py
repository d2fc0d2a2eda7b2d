"""The write-ahead tail: one sync a commit, torn writes dropped, and damage never skipped."""

import errno
import os
import random
import shutil
import threading
from contextlib import closing
from itertools import product

import pytest

from roll_journal import CommitFailed, Damaged, Gap, Journal, Kind, Segment, Shelf, pages, tail
from roll_journal.commit import encode
from roll_journal.salvage import salvage, verify
from roll_journal.tail import BLOCK_BYTES, SMALL_BYTES
from tests.journal.helpers import (
    bodies,
    contents,
    flip,
    overwrite,
    replayed,
    segments,
    tails,
    write,
)

SECTOR = 512


@pytest.fixture(autouse=True)
def short_tail(monkeypatch):
    """Room for eight commits of one block."""
    monkeypatch.setattr(tail, "TAIL_BYTES", 19 * BLOCK_BYTES)


@pytest.fixture
def written(journal):
    """Bodies in a tail that is on its second round: the last three are in it and nowhere else."""
    found = [b"body %02d" % number for number in range(12)]
    for body in found:
        write(journal, body)
    stored = segments(journal.directory)[0].read_bytes()
    assert [body for body in found if body not in stored] == found[-3:]
    return found


def read_back(directory):
    with closing(Shelf(directory / "segments")) as shelf:
        return bodies(shelf)


def test_a_small_commit_costs_one_sync_and_leaves_lmdb_alone(journal, tmp_path, monkeypatch):
    write(journal, b"first")
    before, synced = segments(tmp_path)[0].read_bytes(), []
    for name in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, name, lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    write(journal, b"second", b"third")
    assert synced == [tails(tmp_path)[0].stat().st_ino]
    assert segments(tmp_path)[0].read_bytes() == before


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_sizes_kills_and_rolls_reads_back_with_its_times(journals, clock, seed):
    chance, journal, expected = random.Random(seed), journals(), {}
    for _ in range(150):
        clock.now += chance.choices([0.25, 1800], [40, 1])[0]
        sizes = chance.choices([0, 50, 4000, SMALL_BYTES], [5, 20, 5, 1], k=chance.randint(1, 4))
        commit = [*map(chance.randbytes, sizes)] + [b"x"] * chance.choice([0, 0, 60, 200])
        expected.update(zip(write(journal, *commit), product([clock.now], commit), strict=True))
        if chance.random() < 0.08:
            journal = journals()
        seq = chance.choice([*expected][-300:])
        assert (journal.read(seq, body=False).time, journal.read(seq).body) == expected[seq]
    for source in (journal, None):
        found = (source or journals()).records(1)
        assert [(seq, (time, body)) for seq, time, _, body in found] == [*expected.items()]


def test_a_reader_that_pauses_while_the_tail_moves_sees_each_record_once(journal):
    for body in (b"a", b"b", b"c"):
        write(journal, body)
    reader = journal.records(1)
    assert next(reader).body == b"a"
    journal.roll(b"state")
    assert journal.read(2).body == b"a"  # opens the sealed file, which the reader must share
    assert [record.body for record in reader] == [b"b", b"c"]


@pytest.mark.parametrize("size", [10, 6000])
@pytest.mark.parametrize("left", ["as it was", "garbage"])
def test_a_torn_write_is_whole_or_dropped_and_harms_no_earlier_commit(
    journals, journal, written, tmp_path, size, left
):
    """Each sector of the last write reached the disk or did not. Its mark was never written."""
    [path], last, chance = tails(tmp_path), b"z" * size, random.Random(size)
    before = path.read_bytes()
    write(journal, last)
    after = path.read_bytes()
    journal.close()
    blocks = range(3 * BLOCK_BYTES, len(after), BLOCK_BYTES)
    touched = [at for at in blocks if before[at:][:BLOCK_BYTES] != after[at:][:BLOCK_BYTES]]
    outcomes = set()
    for share in [0.2, 0.5, 0.8, 0.95] * 15 + [0]:
        path.write_bytes(before)
        for at in range(touched[0], touched[-1] + BLOCK_BYTES, SECTOR):
            if chance.random() < share:
                overwrite(path, at, after[at : at + SECTOR])
            elif left == "garbage":
                overwrite(path, at, chance.randbytes(SECTOR))
        if left == "garbage":  # the mark of the commit before goes to the disk with this one
            overwrite(path, 2 * BLOCK_BYTES, chance.randbytes(SECTOR))
        found = read_back(tmp_path)
        assert found in (written, [*written, last])
        outcomes.add(len(found))
    assert len(outcomes) == 2
    write(journals(), b"next")
    assert bodies(journals()) == [*written, b"next"]


def test_one_flipped_bit_or_lost_block_costs_nothing(journal, written, tmp_path):
    journal.close()
    [path], chance = tails(tmp_path), random.Random(0)
    sound = path.read_bytes()
    for block in range(0, len(sound), BLOCK_BYTES):
        for place in [0, 8, 11, *chance.sample(range(12, 90), 5)]:
            flip(path, block + place, 1 << chance.randrange(8))
            assert read_back(tmp_path) == written
            path.write_bytes(sound)
        overwrite(path, block, bytes(BLOCK_BYTES))
        assert read_back(tmp_path) == written
        path.write_bytes(sound)


def without_mark(path, body):
    overwrite(path, 2 * BLOCK_BYTES, bytes(BLOCK_BYTES))
    flip(path, body)


HARMS = {  # each with the places, from the end, of the bodies that it costs
    "removed": (lambda path: path.unlink(), [3, 2, 1]),
    "emptied": (lambda path: os.truncate(path, 0), [3, 2, 1]),
    "zeroed": (lambda path: overwrite(path, 0, bytes(path.stat().st_size)), [3, 2, 1]),
    "cut after a commit": (lambda path: os.truncate(path, 7 * BLOCK_BYTES), [1]),
    "its end zeroed": (lambda path: overwrite(path, 5 * BLOCK_BYTES, bytes(50_000)), [2, 1]),
    "both copies of the last": (lambda path: flip(path, b"body 11"), [1]),
    "both copies of another": (lambda path: flip(path, b"body 10"), [2]),
    "those and the mark": (lambda path: without_mark(path, b"body 10"), [2]),
    "another segment's": (lambda path: tail.Tail.create(path, 7).close(), [3, 2, 1]),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_lost_commit_stops_a_replay_and_salvage_names_it(journal, written, tmp_path, harm):
    do_harm, places = HARMS[harm]
    end = journal.end
    journal.close()
    [segment], [path] = segments(tmp_path), tails(tmp_path)
    do_harm(path)
    with pytest.raises(Damaged, match=path.name):
        replayed(tmp_path)
    assert path.name in verify(Segment(segment)).damage

    evidence = contents(segment.parent)
    lost, _ = salvage(Segment(segment), None)
    assert all(any(gap.first <= end - place <= gap.last for gap in lost) for place in places)
    kept = [body for body in read_back(tmp_path) if not isinstance(body, Gap)]
    assert kept == [body for at, body in enumerate(written) if len(written) - at not in places]
    assert {*evidence.values()} < {*contents(segment.parent).values()}
    assert (tails(tmp_path), verify(Segment(segment)).damage) == ([], None)


def test_salvage_of_a_ruined_lmdb_file_takes_what_the_tail_has(journal, written, tmp_path):
    journal.close()
    os.truncate(segments(tmp_path)[0], 0)
    salvage(Segment(segments(tmp_path)[0]), None)
    kept = [body for body in read_back(tmp_path) if not isinstance(body, Gap)]
    assert kept == written[3:8] + written[-3:]  # the first round's last five were not written over


def test_a_body_that_looks_like_a_frame_is_never_taken_for_a_commit(journal, tmp_path):
    write(journal, b"first")
    forged = tail._frame(encode(50, 51, 0.0, Kind.RECORDS, [(None, b"forged")]), 1)
    frame = tail._frame(encode(3, 4, journal.clock(), Kind.RECORDS, [(("head", 9000), forged)]), 1)
    body = (bytes(BLOCK_BYTES - frame.index(forged[:12])) + forged).ljust(9000)
    write(journal, body)
    assert tails(tmp_path)[0].read_bytes().index(forged) % BLOCK_BYTES == 0
    journal.close()
    assert read_back(tmp_path) == [b"first", body]


@pytest.mark.parametrize("ending", ["roll", "close"])
def test_a_sealed_segment_needs_no_tail_and_none_keeps_its_bytes(
    journal, written, tmp_path, ending
):
    getattr(journal, ending)(b"state")
    sealed = segments(tmp_path)[0]
    assert [path for path, data in contents(tmp_path).items() if b"body " in data] == [sealed]
    (tmp_path / "alone" / "segments").mkdir(parents=True)
    shutil.copy(sealed, tmp_path / "alone" / "segments")
    assert read_back(tmp_path / "alone") == written


def test_a_tail_that_a_crash_left_beside_its_sealed_segment_is_removed(
    journals, journal, written, tmp_path
):
    [path] = tails(tmp_path)
    stale = path.read_bytes()
    journal.close(b"state")
    path.write_bytes(stale)
    assert (bodies(journals()), tails(tmp_path)) == (written, [])


def test_the_tail_of_a_removed_segment_is_kept_as_evidence(journals, journal, written, tmp_path):
    journal.close()
    segments(tmp_path)[0].unlink()
    journals()
    [kept] = (tmp_path / "segments").iterdir()
    assert kept.name.endswith(".tail.broken") and written[-1] in kept.read_bytes()


@pytest.mark.parametrize("noticed_by", ["append", "rescan", "roll"])
@pytest.mark.parametrize("harm", ["removed", "emptied", "another segment's"])
def test_a_tail_lost_under_the_writer_costs_nothing(
    journals, journal, written, tmp_path, harm, noticed_by
):
    HARMS[harm][0](tails(tmp_path)[0])
    if noticed_by == "append":
        with pytest.raises(CommitFailed, match="was removed"):
            write(journal, b"unsure")
        assert [commit.heads for commit in journal.reread()] == [(("head", 6),)]
        written.append(b"unsure")
    elif noticed_by == "rescan":
        assert journal.rescan()
    else:
        journal.roll(b"state")
    for body in (b"a", b"b"):
        write(journal, body)
    assert bodies(journals()) == [*written, b"a", b"b"]


@pytest.mark.parametrize("call", ["pwrite", "fdatasync"])
@pytest.mark.parametrize("then", ["reread", "close"])
def test_after_a_failed_write_no_sequence_number_has_two_meanings(
    journals, journal, written, monkeypatch, call, then
):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    end = journal.end
    with monkeypatch.context() as patch, pytest.raises(CommitFailed, match="Input/output"):
        patch.setattr(os, call, fail)
        write(journal, b"unsure")
    if then == "reread":
        assert [(commit.first, commit.end) for commit in journal.reread()] == [(end, end + 1)]
    else:
        journal.close(b"a state that lacks it")
        journal = journals()
    unsure = [b"unsure"] * (then == "reread" or call == "fdatasync")
    write(journal, b"next")
    assert bodies(journals()) == [*written, *unsure, b"next"]


def test_a_commit_that_a_kill_left_unsynced_is_synced_by_the_next_start(
    journals, written, tmp_path, monkeypatch
):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    journals()
    assert tails(tmp_path)[0].stat().st_ino in synced


def test_reads_go_on_while_another_thread_appends_and_rolls(journal):
    known = {write(journal, b"first")[0]: b"first"}
    chance = random.Random(0)

    def work(number):
        if number % 12 == 11:
            journal.roll(b"state")
        else:
            added[write(journal, b"%d" % number)[0]] = b"%d" % number

    for number in range(150):
        added, recent = {}, [*known][-30:]
        worker = threading.Thread(target=work, args=[number])
        worker.start()
        while worker.is_alive():
            seq = chance.choice(recent)
            assert journal.read(seq).body == known[seq]
            assert [record.seq for record in journal.records(recent[0])][: len(recent)] == recent
        known |= added
    assert (len(known), bodies(journal)) == (139, [*known.values()])


def test_a_prepared_segment_is_read_with_no_further_check(journals, journal, written, monkeypatch):
    journal.close(b"state")
    with closing(Journal(journal.directory)) as again:
        again.preparation(2)()
        monkeypatch.setattr(pages, "problem", lambda path: "checked again")
        assert again.read(2).body == written[0]


def test_a_replay_reads_no_bodies(journal, tmp_path, monkeypatch):
    for _ in range(20):
        write(journal, bytes(1 << 20))
    journal.roll(b"state")
    journal.close()
    monkeypatch.setattr(Segment, "_open", lambda self: pytest.fail("LMDB would load the bodies"))
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
    assert len([*Segment(segments(tmp_path)[0]).commits()]) == 21
    assert sum(sizes) < 1 << 20
