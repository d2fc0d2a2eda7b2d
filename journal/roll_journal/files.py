"""File operations that survive a power cut, and the lock on a journal's directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from roll_journal.errors import Locked


def sync(path: Path) -> None:
    """Flush a file, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_directory(path: Path) -> None:
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
        _give_to_owner(path)
        sync(path.parent)


def open_private(path: Path) -> BinaryIO:
    """Open for reading and writing, creating the file for its directory's owner alone."""
    file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
    _give_to_owner(path)
    return file


def _give_to_owner(path: Path) -> None:
    # A file that root made during maintenance must not lock the journal's own user out.
    if os.geteuid() == 0:
        parent = path.parent.stat()
        os.chown(path, parent.st_uid, parent.st_gid, follow_symlinks=False)


def draft_of(path: Path) -> Path:
    """Where a file is built before `publish` gives it its name."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    return draft


def publish(draft: Path, path: Path) -> None:
    sync(draft)
    draft.replace(path)
    sync(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file so that a crash leaves either all of the old one or all of the new."""
    draft = draft_of(path)
    try:
        with open_private(draft) as file:
            yield file
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def lock(directory: Path, *, sign: bool) -> BinaryIO:
    """Take the journal's lock, which lasts until the returned file is closed."""
    file = open_private(directory / "lock")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        with file:
            writer = file.read().strip().decode(errors="replace") or "unknown"
        raise Locked(
            f"{directory} is already in use (its last writer was process {writer}); "
            "stop that process or choose another directory"
        ) from None
    if sign:
        with suppress(OSError):  # only a courtesy, so a full disk must not fail the lock
            os.pwrite(file.fileno(), str(os.getpid()).encode().ljust(16), 0)
    return file
