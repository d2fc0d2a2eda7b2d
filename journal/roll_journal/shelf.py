"""Reading across segments, in order, with only a few of them open at a time."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from roll_journal.commit import Commit, Gap, Kind, Record
from roll_journal.cycle import parse_name
from roll_journal.errors import Damaged
from roll_journal.segment import Segment

MAX_OPEN = 8


class Shelf:
    """The segments in one directory or several, such as an archive and a journal's own."""

    def __init__(self, *directories: Path) -> None:
        self.directories = directories
        self.segments: list[Segment] = []
        self._firsts: list[int] = []
        self._open: dict[Segment, None] = {}  # least recently used first
        self.rescan()

    def rescan(self) -> None:
        """Notice new and removed files, and close the rest so that removal frees the space."""
        self.close()
        known = {segment.path: segment for segment in self.segments}
        paths = [path for directory in self.directories for path in directory.glob("*.lmdb")]
        found = (known.get(path) or Segment(path) for path in paths if parse_name(path))
        by_first = {segment.first: segment for segment in found}
        self._firsts = sorted(by_first)
        self.segments = [by_first[first] for first in self._firsts]

    def put(self, segment: Segment) -> None:
        """Make `segment` the newest, in place of any other object for the same file."""
        if self._firsts and self._firsts[-1] == segment.first:
            self.segments[-1].close()
            self.segments[-1] = segment
        else:
            self.segments.append(segment)
            self._firsts.append(segment.first)

    def find(self, seq: int) -> Segment | None:
        """The only segment that can hold `seq`."""
        place = bisect_right(self._firsts, seq)
        return self.segments[place - 1] if place else None

    def use(self, segment: Segment) -> Segment:
        """Count `segment` as open, closing another if that makes too many."""
        self._open.pop(segment, None)
        self._open[segment] = None
        if len(self._open) > MAX_OPEN:
            oldest = next(iter(self._open))
            del self._open[oldest]
            oldest.close()
        return segment

    def read(self, seq: int, body: bool = True) -> Record:
        segment = self.find(seq)
        if segment is None:
            raise Damaged(f"record {seq} is not in the journal: it was removed or lost")
        return self.use(segment).read(seq, body)

    def commits(self, start: int, stop: int | None = None) -> Iterator[Commit]:
        """Commits from `start`, in segments that begin before `stop`. Gaps come as `LOST`."""
        seq = start
        for segment in self.segments[max(bisect_right(self._firsts, start) - 1, 0) :]:
            if stop is not None and segment.first >= stop:
                return
            if segment.first > seq:
                yield Commit(seq, segment.first, 0, Kind.LOST)
            for commit in self.use(segment).commits(seq):
                yield commit
                seq = commit.end
            self.use(segment)  # a paused reader may have reopened it after it was closed

    def records(self, start: int, stop: int | None = None) -> Iterator[Record | Gap]:
        for commit in self.commits(start, stop):
            yield from self.records_of(commit, start)

    def records_of(self, commit: Commit, start: int) -> Iterable[Record | Gap]:
        if commit.kind == Kind.RECORDS:
            return map(self.read, range(max(start, commit.first), commit.end))
        return [commit.gap] if commit.kind == Kind.LOST else []

    def missing(self, seqs: Sequence[int], end: int) -> list[Gap]:
        """The gaps that hold any of the ascending `seqs`, from reading every index around them."""
        gaps = []
        place = 0
        while place < len(seqs):
            seq = seqs[place]
            following = bisect_right(self._firsts, seq)
            stop = self._firsts[following] if following < len(self._firsts) else end
            commits = self.commits(seq, stop) if following else ()
            for commit in commits:
                if commit.kind == Kind.LOST and seqs[place] < commit.end:
                    gaps.append(commit.gap)
                seq = commit.end
                place = bisect_right(seqs, seq - 1, place)
                if place == len(seqs) or seqs[place] >= stop:
                    break
            else:
                before = self.find(seq)
                gaps.append(Gap(self.use(before).last().end if before else 1, stop - 1))
                place = bisect_right(seqs, max(stop - 1, seqs[place]), place)
        return gaps

    def close(self) -> None:
        while self._open:
            self._open.popitem()[0].close()
