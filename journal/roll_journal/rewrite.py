"""Rewriting a finished segment, so that some bytes are no longer anywhere in its file.

The new file is built from nothing, so it has no free page with an old copy. It takes the old one's
name in one step. A process that has the old file open reads that until it closes the segment.
"""

from collections.abc import Callable

import lmdb
from xxhash import xxh3_64_intdigest as checksum

from roll_journal import commit as codec
from roll_journal import files
from roll_journal.commit import Commit, Entry, Kind, Record
from roll_journal.segment import Segment
from roll_journal.tail import tail_of
from roll_journal.writer import LiveSegment

Edit = Callable[[Kind, Record], Entry]
"""Gives the head and the body that a record or a checkpoint is to have."""


def rewrite(segment: Segment, edit: Edit) -> None:
    """Sequence numbers and times stay. A damaged body stays damaged, and loses its bytes."""
    try:
        _rewrite(segment, edit)
    except (OSError, lmdb.Error) as error:
        raise files.failure(f"cannot rewrite {segment.path}", error) from None
    finally:
        segment.close()


def _rewrite(segment: Segment, edit: Edit) -> None:
    last = segment.last()
    rebuilt = LiveSegment(segment.path, draft=True, sync=False)
    try:
        for commit in segment.commits():
            rebuilt.append(commit.first, _edited(segment, commit, edit))
        rebuilt.write_seal(last.end, last.time)
        rebuilt.publish()
        tail_of(segment.path).unlink(missing_ok=True)  # a crash may have left it
    finally:
        rebuilt.abandon()


def _edited(segment: Segment, commit: Commit, edit: Edit) -> bytes:
    heads, bodies, checksums = [], [], []
    for seq in range(commit.first, commit.first + len(commit.heads)):
        record = segment.read(seq)
        damaged = record.body is None
        head, body = (record.head, b"") if damaged else edit(Kind(commit.kind), record)
        heads.append(head)
        bodies.append(body)
        checksums.append(checksum(body) ^ damaged)
    sizes = [*map(len, bodies)]
    return codec.pack(commit._replace(heads=heads, sizes=sizes, checksums=checksums), bodies)
