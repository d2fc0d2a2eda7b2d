"""Damage is never served as data and never skipped in silence; salvage keeps what is sound."""

import os
import random
import shutil
from contextlib import closing

import pytest

import roll_journal.commit
import roll_journal.tail
from roll_journal import Damaged, Gap, Journal, JournalError, Segment, Shelf, UnknownFormat, prune
from roll_journal.commit import Kind, encode
from roll_journal.salvage import salvage, verify
from roll_journal.tail import tail_of
from roll_journal.writer import LiveSegment
from tests.journal.helpers import (
    bodies,
    contents,
    flip,
    overwrite,
    replayed,
    segments,
    start,
    write,
)

PAGE = os.sysconf("SC_PAGESIZE")


@pytest.fixture
def written(journal, clock, monkeypatch):
    """Sequence numbers and bodies in a sealed segment and an unsealed one, with branch pages."""
    monkeypatch.setattr(roll_journal.commit, "MERGED_RECORDS", 3)
    monkeypatch.setattr(roll_journal.tail, "TAIL_BYTES", 64 << 10)
    chance, found = random.Random(1), {}
    for _ in range(2):
        clock.now += 1800
        for _ in range(30):
            sizes = chance.choices([0, 30, 700, 5000], [2, 6, 6, 1], k=chance.randint(1, 3))
            commit = [*map(chance.randbytes, sizes)]
            found.update(zip(write(journal, *commit), commit, strict=True))
    used = journal.live.used_bytes
    journal.close()
    os.truncate(segments(journal.directory)[-1], used)
    return found


def append_to(path):
    live, added = LiveSegment(path, sync=False), {}
    first = live.last().end
    for seq in range(first, first + 8):
        added[seq] = b"%d" % seq * 400
        live.append(seq, encode(seq, seq + 1, 0.0, Kind.RECORDS, [(None, added[seq])]))
    live.abandon()
    return added


def check_read_or_salvaged(path, written):
    """Returns how many records it cost. Each of those must have been named."""
    findings, lost = verify(Segment(path)), []
    if findings.damage:
        assert path.name in findings.damage
        before = path.read_bytes()
        lost, original = salvage(Segment(path), None)
        assert original.read_bytes() == before
        findings = verify(Segment(path))
        assert findings.damage is None
    if not Segment(path).seal():
        written = written | append_to(path)
    cost = 0
    with closing(Segment(path)) as segment:
        for seq, body in written.items():
            if seq in findings.bad_bodies or any(gap.first <= seq <= gap.last for gap in lost):
                cost += 1
            else:
                assert segment.read(seq).body == body
    return cost


def sweep(tmp_path, written, which, harms, most):
    """Apply each harm to a fresh copy of one segment. None may cost more than `most` records."""
    source = segments(tmp_path)[which]
    split = Segment(segments(tmp_path)[1]).first
    own = {seq: body for seq, body in written.items() if (seq > split) == which}
    for harm, *arguments in harms(source.read_bytes()):
        (copy := tmp_path / "copy").mkdir()
        path = shutil.copy(source, copy / source.name)
        if tail_of(source).exists():
            shutil.copy(tail_of(source), copy)
        harm(path, *arguments)
        try:
            cost = check_read_or_salvaged(path, own)
            assert cost <= most
        except Exception as error:
            error.add_note(f"after {harm.__name__}{arguments}")
            raise
        shutil.rmtree(copy)


SEALED_OR_NOT = pytest.mark.parametrize("which", [0, 1], ids=["sealed", "unsealed"])


@SEALED_OR_NOT
@pytest.mark.parametrize("flips", [100, pytest.param(5000, marks=pytest.mark.soak)])
@pytest.mark.timeout(1800)
def test_a_flipped_bit_anywhere_costs_at_most_one_commit(tmp_path, written, which, flips):
    """An unsealed segment that passes its check is also written to again, as after a crash."""

    def harms(data):
        chance = random.Random(flips)
        # LMDB's own structure is at the start of each page, and just before each commit.
        starts = [place + n for place in range(0, len(data), PAGE) for n in range(48)]
        commits = [place for place in range(len(data)) if data.startswith(b"ROLL", place)]
        nodes = [place + n for place in commits for n in range(-16, 20)]
        ends = [place - n for place in range(PAGE, len(data), PAGE) for n in range(1, 100)]
        for _ in range(flips):
            places = chance.choice([range(len(data)), starts, nodes, ends])
            yield flip, chance.choice(places), 1 << chance.randrange(8)

    sweep(tmp_path, written, which, harms, most=3)


@pytest.mark.parametrize(
    "offsets",
    [[41, 44, 92, 120, 128, 136, 144], pytest.param(range(160), marks=pytest.mark.soak)],
    ids=["fields", "every byte"],
)
@pytest.mark.parametrize("more", [0, 1, 2, 3])
@pytest.mark.timeout(1800)
def test_a_flipped_bit_in_a_meta_page_never_drops_the_last_commit(
    journal, tmp_path, monkeypatch, more, offsets
):
    monkeypatch.setattr(roll_journal.tail, "TAIL_BYTES", 0)  # so that LMDB has the only copy
    written = {write(journal, b"%d" % n)[0]: b"%d" % n for n in range(4 + more)}
    used = journal.live.used_bytes
    journal.close()
    [path] = segments(tmp_path)
    sound, its_tail = path.read_bytes()[:used], tail_of(path).read_bytes()
    for place in (page + offset for page in (0, PAGE) for offset in offsets):
        for bit in (1, 2, 4) if len(offsets) < 10 else (1, 2, 4, 8, 16, 32, 64, 128):
            for old in path.parent.iterdir():
                old.unlink()
            path.write_bytes(sound)
            tail_of(path).write_bytes(its_tail)
            flip(path, place, bit)
            assert check_read_or_salvaged(path, written) == 0, (place, bit)


@SEALED_OR_NOT
def test_a_truncated_or_overwritten_segment_names_what_it_lost(tmp_path, written, which):
    def harms(data):
        chance = random.Random(2)
        for place in range(0, len(data), PAGE):
            yield os.truncate, place + chance.choice([0, 1, 100])
            yield overwrite, place, chance.choice([bytes(PAGE), chance.randbytes(512)])
        yield os.truncate, 0
        yield overwrite, 0, bytes(len(data))
        yield overwrite, data.rindex(b"ROLL") + 4, b"\x55" * 40  # version and index together

    sweep(tmp_path, written, which, harms, most=len(written))


def test_a_damaged_body_costs_one_record_and_needs_no_salvage(journal, tmp_path):
    seqs = write(journal, b"first", b"second", b"third")
    journal.close(b"state")
    [path] = segments(tmp_path)
    flip(path, b"second")
    assert verify(Segment(path))[1:] == ([seqs[1]], None)
    with closing(Shelf(path.parent)) as shelf:
        assert bodies(shelf) == [b"first", None, b"third"]


def test_a_segment_that_changes_after_its_check_is_checked_again(journal, clock, tmp_path):
    [seq] = write(journal, b"x" * 100_000)
    clock.now += 1800
    write(journal, b"y")
    assert journal.read(seq).body
    journal.rescan()
    os.truncate(segments(tmp_path)[0], 3 * PAGE)
    with pytest.raises(Damaged):
        journal.read(seq)


def test_the_loss_of_the_newest_segment_is_noticed(tmp_path, written):
    segments(tmp_path)[-1].unlink()
    [gap] = replayed(tmp_path)[1]
    assert isinstance(gap, Gap) and gap.first <= max(written) <= gap.last


def test_a_later_format_is_refused_and_left_untouched(tmp_path, clock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(roll_journal.commit, "FORMAT_VERSION", roll_journal.FORMAT_VERSION + 1)
        with closing(start(tmp_path, clock)) as journal:
            write(journal, b"a")
    before = contents(tmp_path)
    with pytest.raises(UnknownFormat, match="version 4"):
        start(tmp_path, clock)
    with pytest.raises(UnknownFormat):
        verify(Segment(segments(tmp_path)[0]))
    assert contents(tmp_path) == before


def test_an_archive_and_what_is_left_read_as_one_history(tmp_path, written):
    oldest, archive = segments(tmp_path)[0], tmp_path / "archive"
    for _ in range(2):  # as after a crash between the copy and the removal
        prune.archive(oldest, archive)
    prune.remove(oldest)
    with closing(Shelf(archive, oldest.parent)) as shelf:
        assert bodies(shelf) == [*written.values()]
    with closing(Journal(tmp_path)) as journal:
        assert isinstance(bodies(journal)[0], Gap)


def test_archiving_never_overwrites_and_never_passes_a_damaged_copy(tmp_path, written):
    oldest, archive = segments(tmp_path)[0], tmp_path / "archive"
    with pytest.raises(JournalError, match="the journal itself"):
        prune.archive(oldest, oldest.parent)
    prune.archive(oldest, archive)
    os.truncate(oldest, 3 * PAGE)
    with pytest.raises(JournalError, match="differs"):
        prune.archive(oldest, archive)
    with pytest.raises(Damaged, match="failed its check"):
        prune.archive(oldest, tmp_path / "other")
    assert oldest.exists() and not any((tmp_path / "other").iterdir())
