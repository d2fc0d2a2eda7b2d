"""Checking a segment in full, and rebuilding a damaged one from what is still sound."""

import heapq
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from roll_journal import commit as codec
from roll_journal import files, tail
from roll_journal.commit import Commit, Gap, Kind
from roll_journal.errors import Damaged, UnknownFormat
from roll_journal.journal import beyond
from roll_journal.segment import Segment
from roll_journal.writer import LiveSegment


class Findings(NamedTuple):
    records: int
    bad_bodies: list[int]  # their heads are sound, so the segment can still be replayed
    damage: str | None  # what stopped the check


def verify(segment: Segment) -> Findings:
    """Check the structure, the sequence and every checksum of a segment that is not changing."""
    records, bad_bodies = 0, []
    try:
        for commit in segment.commits():
            seqs = range(commit.first, commit.first + len(commit.heads))
            bad_bodies += [seq for seq in seqs if segment.read(seq).body is None]
            records += len(seqs)
    except Damaged as error:
        return Findings(records, bad_bodies, str(error))
    finally:
        segment.close()
    return Findings(records, bad_bodies, None)


def salvage(segment: Segment, following: int | None) -> tuple[list[Gap], Path]:
    """Rebuild `segment`, given where the next one starts. Returns the loss and the original."""
    end = _known_end(segment) or min(following or beyond(segment.first), beyond(segment.first))
    rebuilt = LiveSegment(segment.path, draft=True, sync=False)
    lost = []
    seq, time = segment.first, 0.0
    try:
        for commit, value in _survivors(segment, end):
            if commit.first > seq:
                lost.append(_fill(rebuilt, seq, commit.first, time))
            if commit.first >= seq:
                rebuilt.append(commit.first, value)
                seq, time = commit.end, commit.time
        if seq < end:
            lost.append(_fill(rebuilt, seq, end, time))
        rebuilt.write_seal(end, time)
        original = files.broken_name(segment.path)
        os.link(segment.path, original)
        if (its_tail := tail.tail_of(segment.path)).exists():
            os.link(its_tail, files.broken_name(its_tail))
        rebuilt.publish()
        its_tail.unlink(missing_ok=True)
    finally:
        rebuilt.abandon()
    return lost, original


def _known_end(segment: Segment) -> int | None:
    try:
        return segment.last().end
    except Damaged:
        return None
    finally:
        segment.close()


def _fill(segment: LiveSegment, first: int, end: int, time: float) -> Gap:
    segment.append(first, codec.encode(first, end, time, Kind.LOST))
    return Gap(first, end - 1)


def _survivors(segment: Segment, end: int) -> Iterator[tuple[Commit, bytes]]:
    """The sound commits of the file and the tail, in order. Where both have one, the file leads."""
    in_tail = tail.scan(tail.tail_of(segment.path), segment.first).commits
    values = (commit.value for _, commit in sorted(in_tail.items()) if commit.end <= end)
    return heapq.merge(
        _sound_commits(segment.path, segment.first, end),
        ((codec.decode(value), value) for value in values),
        key=lambda found: found[0].first,
    )


def _sound_commits(path: Path, first: int, end: int) -> Iterator[tuple[Commit, bytes]]:
    """Find commits by their magic, since LMDB's own pages are what cannot be trusted."""
    if path.stat().st_size == 0:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        found: dict[int, tuple[tuple[float, int, int], Commit, int, int]] = {}
        start = data.find(codec.MAGIC)
        while start >= 0:
            step = 1
            with suppress(Damaged, UnknownFormat), memoryview(data)[start:] as value:
                commit = codec.decode(value)
                if commit.kind != Kind.SEAL and first <= commit.first < commit.end <= end:
                    size = codec.offsets(value, commit)[-1]
                    # Freed pages hold copies, and attempts that failed before the one that counts.
                    merit = commit.time, commit.end, (sound := _sound_bodies(value, commit))
                    if commit.first not in found or found[commit.first][0] <= merit:
                        found[commit.first] = merit, Commit(*commit[:4]), start, size
                    # Other commits may have been written over the end of a stale copy.
                    step = size if sound == len(commit.heads) else 1
            start = data.find(codec.MAGIC, start + step)
        for _, (_, commit, start, size) in sorted(found.items()):
            yield commit, data[start : start + size].ljust(size, b"\0")


def _sound_bodies(value: memoryview, commit: Commit) -> int:
    starts, places = codec.offsets(value, commit), range(len(commit.heads))
    return sum(codec.record(value, commit, starts, place).body is not None for place in places)
