"""Disk space that is held back, so that a full disk can still record deliveries and be pruned."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from roll_journal import files
from roll_journal.errors import NoSpace


class Reserve:
    def __init__(self, path: Path, most_bytes: int) -> None:
        self._path, self._most_bytes = path, most_bytes
        self.owed_bytes = 0  # what the file lacks of its full size

    def _full_size(self) -> int:
        return min(self._most_bytes, shutil.disk_usage(self._path.parent).total // 16)

    def refill(self) -> None:
        size, path = self._full_size(), self._path
        if shutil.disk_usage(path.parent).free > 3 * size:
            with suppress(OSError), files.open_private(path) as file:
                os.posix_fallocate(file.fileno(), 0, size)
        self.owed_bytes = max(size - (path.stat().st_size if path.exists() else 0), 0)

    def spend_on(self, write: Callable[[], None]) -> None:
        """Run `write`. If the disk is full, give up the reserve and run `write` again."""
        try:
            write()
        except NoSpace:
            if not self._path.exists():
                raise
            self.owed_bytes = self._full_size()
            self._path.unlink()
            files.sync(self._path.parent)  # some file systems free the blocks only then
            write()
