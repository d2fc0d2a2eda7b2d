"""Removing sealed segments. Nothing else in this package deletes a record."""

import filecmp
import shutil
from pathlib import Path

from roll_journal import files
from roll_journal.errors import Damaged, JournalError
from roll_journal.salvage import verify
from roll_journal.segment import Segment
from roll_journal.tail import tail_of


def archive(path: Path, directory: Path) -> None:
    """Copy a segment into `directory` and verify the copy. Safe to repeat after a crash."""
    files.make_directory(directory)
    copy = directory / path.name
    if not copy.exists():
        with path.open("rb") as source, files.replacing(copy) as target:
            shutil.copyfileobj(source, target)
    elif copy.samefile(path):
        raise JournalError(f"{directory} is the journal itself; archive to another directory")
    elif not filecmp.cmp(path, copy, shallow=False):
        raise JournalError(f"{copy} exists and differs from {path}; archive to another directory")
    files.sync(directory)
    if damage := verify(Segment(copy)).damage:
        copy.unlink()
        raise Damaged(f"the archive copy of {path} failed its check, so it stays: {damage}")


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    tail_of(path).unlink(missing_ok=True)  # a crash may have left it
    files.sync(path.parent)
