import pytest

import roll_journal.journal
from tests.journal.helpers import Clock, start


@pytest.fixture(autouse=True)
def small_reserve(monkeypatch):
    monkeypatch.setattr(roll_journal.journal, "RESERVE_BYTES", 4096)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def journals(tmp_path, clock):
    """Opens the journal in `tmp_path`. The one before it is dropped, as a crash would drop it."""
    opened = []

    def restart(**options):
        if opened:
            opened.pop().close()
        opened.append(start(tmp_path, clock, **options))
        return opened[0]

    yield restart
    for journal in opened:
        journal.close()


@pytest.fixture
def journal(journals):
    return journals()
