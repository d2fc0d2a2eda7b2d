"""Fixtures for the whole suite.

standin    a fresh strict stand-in for full Milvus
standins   makes more of them, with options: `standins(token="secret")`
lite       one Milvus Lite shared by many tests, so use `name` and never kill it
own_lite   a Milvus Lite for this test alone
full       one full Milvus shared by many tests, or the server at MILVUS_URI; likewise use `name`
own_full   a full Milvus for this test alone
fulls      makes more of them, with options: `fulls(auth=True, settings={...})`
milvus     the stand-in, then the shared Lite, then the shared full Milvus
name       a collection name that no other test uses
daemons    starts the product: `daemons(standin, settings={...}, port=True)`

A test that uses a full Milvus has the `full` marker, and runs only with `pytest -m full`.
"""

import os
import uuid
from contextlib import ExitStack

import pytest

from tests.support.daemon import Daemon
from tests.support.full import Full
from tests.support.lite import Lite
from tests.support.server import Server
from tests.support.standin import StandIn


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"shared_full", "fulls"} & set(item.fixturenames):
            item.add_marker(pytest.mark.full)


@pytest.fixture
def name():
    return f"test_{uuid.uuid4().hex[:12]}"


@pytest.fixture
def standins():
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(StandIn(*args, **options))


@pytest.fixture
def standin(standins):
    return standins()


@pytest.fixture(scope="session")
def lite(tmp_path_factory):
    with Lite(tmp_path_factory.mktemp("lite")) as server:
        yield server


@pytest.fixture
def own_lite(tmp_path):
    with Lite(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def shared_full(tmp_path_factory):
    if uri := os.environ.get("MILVUS_URI"):
        server = Server(uri, os.environ.get("MILVUS_TOKEN") or None)
    else:
        server = Full(tmp_path_factory.mktemp("full"))
    with server:
        yield server


@pytest.fixture
def full(shared_full, name):
    with Server(shared_full.uri, shared_full.token) as server:
        yield server
        # The server may outlive the suite, and each collection on it costs CPU while idle.
        server.drop_all(name)


@pytest.fixture
def fulls(tmp_path_factory):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            Full(tmp_path_factory.mktemp("full"), **options)
        )


@pytest.fixture
def own_full(fulls):
    return fulls()


@pytest.fixture(params=["standin", "lite", pytest.param("full", marks=pytest.mark.full)])
def milvus(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def daemons():
    with ExitStack() as stack:

        def make(*args, start=True, **options):
            daemon = stack.enter_context(Daemon(*args, **options))
            # pytest shows what a test printed only if it failed, which is when the log helps.
            stack.callback(lambda: print(daemon.log_text()[-8000:]))
            return daemon.start() if start else daemon

        yield make
