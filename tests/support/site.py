"""Fixtures for the commands' tests.

shared   one daemon and its stand-in for many tests, so use `name` and leave it running
own      the same for this test alone
"""

import io
import json
import os
from contextlib import contextmanager

import pytest
from click.testing import CliRunner
from pymilvus import MilvusException

from milvus_queue.cli import main
from milvus_queue.client import places
from tests.support.daemon import FOREIGN_VARIABLES, Daemon
from tests.support.standin import StandIn
from tests.support.waiting import wait_until


def run(*words, input=None, code=0):
    """Run a command in this process, which is quicker. A traceback fails the test."""
    data = input.encode() if isinstance(input, str) else input or b""
    stdin = io.BufferedReader(io.BytesIO(data))
    result = CliRunner().invoke(main, [*map(str, words)], input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def as_lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


class Site:
    """A daemon, its Milvus, and an operator's commands."""

    def __init__(self, daemon, milvus):
        self.daemon, self.milvus, self.queue = daemon, milvus, daemon.client(timeout=30)

    def run(self, *words, **options):
        return run(*words, "--dir", self.daemon.dir, **options)

    def json(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def export(self, *words):
        return json_lines(self.run("export", *words).stdout)

    def deliver(self, name, rows):
        self.queue.upsert(name, rows)
        self.queue.flush()

    def refused_through_the_port(self, name, row):
        """A write-through: it is in the journal, and its caller gets Milvus's refusal."""
        with pytest.raises(MilvusException):
            self.daemon.milvus_client().upsert(name, row)

    def wait_for_outage(self):
        wait_until(lambda: self.queue.status()["circuit"] != "closed", 30)

    def roll(self):
        """Seal the live segment, and return its path."""
        sealed = self.segment_paths()[-1]
        self.run("verify")
        return sealed

    def segment_paths(self):
        paths = (self.daemon.dir / "segments").glob("*.lmdb")
        return sorted(paths, key=lambda path: path.name)


@contextmanager
def site():
    settings = {"drain": {"timeout": "2s"}, "journal": {"roll_cycle": "daily"}}
    with StandIn() as milvus, Daemon(milvus, settings, port=True) as daemon:
        yield Site(daemon.start(), milvus)
        print(daemon.log_text()[-8000:])


@pytest.fixture(scope="session")
def shared():
    with site() as made:
        yield made


@pytest.fixture
def own():
    with site() as made:
        yield made


@pytest.fixture(autouse=True)
def away_from_real_daemons(monkeypatch, tmp_path):
    for variable in [name for name in os.environ if name.startswith(FOREIGN_VARIABLES)]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "user"))
    monkeypatch.setattr(places, "SYSTEM_DIRECTORY", tmp_path / "system")
    monkeypatch.setattr(places, "SYSTEM_SOCKET", tmp_path / "system.sock")
