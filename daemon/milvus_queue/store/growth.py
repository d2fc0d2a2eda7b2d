"""The journal's size on disk, and how fast it grows."""

from collections import deque
from contextlib import suppress
from pathlib import Path

from milvus_queue.concurrency.signals import now
from roll_journal import Journal

_SAMPLE_S, _SAMPLES = 60.0, 60  # so the rate is that of the last hour


class Growth:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._sealed: dict[Path, int] = {}  # sizes, since a journal may have thousands of segments
        self.bytes = self._size()
        self._grown = 0  # in all; pruning does not take from it
        self._samples = deque([(now(), 0)], maxlen=_SAMPLES + 1)

    def _size(self) -> int:
        live, known, self._sealed = self._journal.live, self._sealed, {}
        for segment in self._journal.shelf.segments:
            if segment is not live:
                with suppress(FileNotFoundError):
                    path = segment.path
                    self._sealed[path] = known.get(path) or path.stat().st_size
        return sum(self._sealed.values()) + (live.used_bytes if live else 0)

    def files_changed(self) -> None:
        self._sealed.clear()

    def measure(self) -> None:
        before, self.bytes = self.bytes, self._size()
        self._grown += max(self.bytes - before, 0)
        if now() >= self._samples[-1][0] + _SAMPLE_S:
            self._samples.append((now(), self._grown))

    def seconds_to_add(self, size: int) -> int | None:
        """At the present rate. None if the journal is not growing."""
        since, grown_then = self._samples[0]
        grown = self._grown - grown_then
        return round(max(size, 0) * max(now() - since, _SAMPLE_S) / grown) if grown else None
