"""A roll-cycle log of opaque records on LMDB: append, replay, read, verify, prune."""

from roll_journal.commit import FORMAT_VERSION, Commit, Entry, Gap, Head, Kind, Record
from roll_journal.cycle import RollCycle
from roll_journal.errors import CommitFailed, Damaged, JournalError, Locked, NoSpace, UnknownFormat
from roll_journal.journal import Journal
from roll_journal.memory import Log, MemoryJournal
from roll_journal.segment import Segment
from roll_journal.shelf import Shelf

__all__ = [
    "FORMAT_VERSION",
    "Commit",
    "CommitFailed",
    "Damaged",
    "Entry",
    "Gap",
    "Head",
    "Journal",
    "JournalError",
    "Kind",
    "Locked",
    "Log",
    "MemoryJournal",
    "NoSpace",
    "Record",
    "RollCycle",
    "Segment",
    "Shelf",
    "UnknownFormat",
]
