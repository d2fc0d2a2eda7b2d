"""What can go wrong with a journal, split by what the caller should do next."""


class JournalError(Exception):
    """The base of every error that this package raises."""


class Locked(JournalError):
    """Another process has the journal open."""


class Damaged(JournalError):
    """Stored bytes are missing or are not the ones written. Salvage is the way on."""


class UnknownFormat(JournalError):
    """A later release wrote this journal. It must be left untouched."""


class NoSpace(JournalError):
    """There was no room to append. Nothing was recorded."""


class CommitFailed(JournalError):
    """An append failed part-way and may still be on disk. Call `reread` before the next."""
