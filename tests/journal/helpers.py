"""A clock that tests set, and the few steps that every user of a journal takes."""

from contextlib import closing
from datetime import datetime

from roll_journal import Journal, Kind


class Clock:
    def __init__(self, moment="2030-05-06 10:00"):
        self.set(moment)

    def set(self, moment):
        self.now = datetime.fromisoformat(f"{moment}Z").timestamp()

    def __call__(self):
        return self.now


def start(directory, clock, **options):
    journal = Journal(directory, clock=clock, **options)
    try:
        list(journal.replay()[1])
        journal.resume()
    except BaseException:
        journal.close()
        raise
    return journal


def write(journal, *bodies):
    """One commit. Returns its sequence numbers."""
    if journal.due():
        journal.roll(b"state before %d" % journal.end)
    commit = journal.append([(("head", len(body)), body) for body in bodies])
    return [*range(commit.first, commit.end)]


def bodies(source):
    return [getattr(record, "body", record) for record in source.records(1)]


def replayed(directory, *, full=False):
    """The checkpoint, and the records and gaps after it."""
    with closing(Journal(directory, readonly=True)) as journal:
        checkpoint, commits = journal.replay(full=full)
        found = []
        for commit in commits:
            if commit.kind == Kind.LOST:
                found.append(commit.gap)
            elif commit.kind == Kind.RECORDS:
                found += range(commit.first, commit.end)
        return checkpoint, found


def segments(directory):
    return sorted((directory / "segments").glob("*.lmdb"), key=lambda path: path.name[14:])


def tails(directory):
    return sorted((directory / "segments").glob("*.tail"))


def overwrite(path, place, data):
    with path.open("r+b") as file:
        file.seek(place)
        file.write(data)


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def flip(path, place, mask=0xFF):
    """`place` is an offset, or bytes to look for: then every copy of them is damaged."""
    data = bytearray(path.read_bytes())
    if isinstance(place, int):
        data[place] ^= mask
    else:
        assert place in data
        data = data.replace(place, bytes([place[0] ^ mask]) + place[1:])
    overwrite(path, 0, data)
