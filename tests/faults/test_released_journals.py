"""Journals written by earlier releases, each with a pending write of every kind."""

import json
import shutil
from pathlib import Path

import pytest

from tests.faults.fixture.make import create_collections
from tests.support.samples import memory, numbered, numbered_schema

ARCHIVES = sorted(Path(__file__).with_name("fixture").glob("journal-*.tar.xz"))


def test_the_first_release_is_among_them():
    assert ARCHIVES[0].name == "journal-0.1.0.tar.xz"


@pytest.mark.filterwarnings("ignore:Python 3.14 will:DeprecationWarning")
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_released_journal_opens_and_drains(daemons, standin, archive):
    create_collections(standin)
    standin.create("later", numbered_schema())
    daemon = daemons(standin, {"drain": {"timeout": "1s"}}, start=False)
    shutil.unpack_archive(archive, daemon.dir)
    assert daemon.cli("verify").returncode == 0
    assert json.loads(daemon.cli("replay", "--full", "--json").stdout)["pending"] == 12

    daemon.start("--retarget").wait_drained()
    assert standin.rows("memories") == [
        memory("a", rank=0, text="updated"),
        memory("b", rank=1, text="in part"),
        memory("e", rank=4),
        memory("f", mood="calm"),
    ]
    assert standin.rows("numbers") + standin.rows("later") == [numbered(1, x=7), numbered(2)]
    status = daemon.status()
    assert (status["dead"], status["counters"]["cleared"]) == (1, 1)
    assert "injected bad row" in daemon.cli("dead", "list").stdout
