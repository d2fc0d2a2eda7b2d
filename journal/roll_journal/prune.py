"""Removing sealed segments. Only this and `rewrite` take anything out of a journal."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from roll_journal import files
from roll_journal.commit import Kind
from roll_journal.errors import Damaged, JournalError, Locked
from roll_journal.salvage import verify
from roll_journal.segment import Segment
from roll_journal.shelf import Shelf
from roll_journal.tail import tail_of


@contextmanager
def exclusively(segments: Path) -> Iterator[None]:
    """Keep out other processes that remove or rewrite sealed segments. Appends go on."""
    with ExitStack() as stack:
        try:
            stack.enter_context(files.lock(segments, sign=False))
        except Locked:
            raise Locked(f"{segments} is being pruned or erased; try again afterwards") from None
        yield


def archive(path: Path, directory: Path) -> None:
    """Copy a segment into `directory` and verify the copy. Safe to repeat after a crash."""
    files.make_directory(directory)
    copy = directory / path.name
    if not copy.exists():
        if (newest := Shelf(directory).segments[-1:]) and _are_strangers(newest[0], Segment(path)):
            raise JournalError(
                f"{directory} is the archive of another journal; archive to another directory"
            )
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


def _are_strangers(*segments: Segment) -> bool:
    """A segment opens with a checkpoint, whose head is its journal's identity."""
    identities = set()
    for segment in segments:
        with closing(segment), suppress(Damaged):  # `verify` is there to report that
            if (first := next(segment.commits())).kind == Kind.CHECKPOINT:
                identities.add(first.heads[0])
    return len(identities) > 1


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    tail_of(path).unlink(missing_ok=True)  # a crash may have left it
    files.sync(path.parent)
