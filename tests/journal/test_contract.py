"""What the journal on disk and the one in memory both promise."""

import pytest

from roll_journal import Damaged, Gap, MemoryJournal, Record
from tests.journal.helpers import write


@pytest.fixture(params=["disk", "memory"])
def log(request, journals, clock):
    return journals() if request.param == "disk" else MemoryJournal(1 << 20, clock)


def test_a_new_journal_replays_nothing(log):
    checkpoint, commits = log.replay()
    assert (checkpoint, list(commits), log.end) == (None, [], 1)


def test_sequence_numbers_are_contiguous_across_commits(log):
    seqs = write(log, b"a", b"b") + write(log, b"c")
    assert seqs == [*range(seqs[0], seqs[0] + 3)]
    assert log.end == seqs[-1] + 1


@pytest.mark.parametrize("size", [1, 2030, 4096, 3 << 20])
def test_a_record_reads_back_with_its_time_head_and_body(log, clock, size):
    _, seq, _ = write(log, b"before", b"x" * size, b"after")
    assert log.read(seq) == Record(seq, clock.now, ("head", size), b"x" * size)
    assert log.read(seq, body=False).head == ("head", size)


@pytest.mark.parametrize("head", [None, "é", {1: (2, b"3")}, {(1, 2): -0.5}, 2**64 - 1])
def test_a_head_is_anything_that_msgpack_carries(log, head):
    write(log, b"first")
    assert log.read(log.append([(head, b"body")]).first).head == head


def test_records_can_start_in_the_middle_of_a_commit(log):
    seqs = write(log, b"a", b"b") + write(log, b"c")
    assert [record.body for record in log.records(seqs[1])] == [b"b", b"c"]
    assert list(log.records(log.end)) == []


def test_a_record_that_was_never_written_is_an_error(log):
    write(log, b"a")
    for seq in (0, log.end):
        with pytest.raises(Damaged, match=f"record {seq} "):
            log.read(seq)


def test_forgetting_one_record_leaves_the_others(log):
    first, second, third = write(log, b"a", b"b", b"c")
    log.forget([second])
    assert log.missing([first, third]) == []
    assert [log.read(first).body, log.read(third).body] == [b"a", b"c"]


def test_rereading_after_a_good_commit_finds_nothing_new(log):
    [seq] = write(log, b"a")
    assert log.reread() == []
    assert write(log, b"b") == [seq + 1]


def test_memory_is_given_back_and_the_gap_is_named():
    log = MemoryJournal(1 << 20)
    first, _ = write(log, b"a" * 1000, b"b")
    before = log.free_bytes()
    log.forget([first])
    assert log.free_bytes() >= before + 1000
    assert next(log.records(1)) == Gap(first, first)
