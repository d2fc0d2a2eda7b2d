"""File operations that survive a power cut, and the lock on a journal's directory."""

import errno
import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from roll_journal.errors import CommitFailed, JournalError, Locked, NoSpace

_SEARCH_BYTES = 256 << 10  # small enough to stay in the processor's cache


def failure(what: str, error: Exception) -> JournalError:
    """The error to raise when a write to disk has failed with `error`."""
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return (NoSpace if full else CommitFailed)(f"{what}: {error}")


def sync(path: Path) -> None:
    """Flush a file, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def still_named(path: Path, opened: os.stat_result) -> os.stat_result | None:
    """An open file's present status, or None if `path` no longer leads to that file."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found if os.path.samestat(found, opened) else None


def holds_any(path: Path, needles: Sequence[bytes]) -> bool:
    """Whether any of these byte strings is in the file."""
    overlap = max(map(len, needles), default=0)
    window = bytearray(_SEARCH_BYTES + overlap)
    with path.open("rb", buffering=0) as file:
        for start in range(0, os.fstat(file.fileno()).st_size if needles else 0, _SEARCH_BYTES):
            size = os.preadv(file.fileno(), [window], start)
            if any(window.find(needle, 0, size) >= 0 for needle in needles):
                return True
    return False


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
    # In a container, root may be running without the right to change owners.
    if os.geteuid() == 0 and (parent := path.parent.stat()).st_uid != 0:
        with suppress(PermissionError):
            os.chown(path, parent.st_uid, parent.st_gid, follow_symlinks=False)


def draft_of(path: Path) -> Path:
    """Where a file is built before `publish` gives it its name."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    return draft


def broken_name(path: Path) -> Path:
    """A free name under which to keep a damaged file."""
    names = (Path(f"{path}.broken{number or ''}") for number in count())
    return next(name for name in names if not name.exists())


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


@contextmanager
def lock(directory: Path, *, sign: bool) -> Iterator[int]:
    """Lock the directory itself, which removing a file cannot undo. Gives its descriptor."""
    descriptor, signature = os.open(directory, os.O_RDONLY | os.O_DIRECTORY), directory / "pid"
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            writer = signature.read_text(errors="replace").strip() if signature.exists() else ""
            raise Locked(
                f"{directory} is already in use (its last writer was process "
                f"{writer or 'unknown'}); stop that process or choose another directory"
            ) from None
        if sign:
            # Only a courtesy, so a full disk must not fail the lock.
            with suppress(OSError), open_private(signature) as file:
                file.write(str(os.getpid()).encode().ljust(16))
        yield descriptor
    finally:
        os.close(descriptor)
