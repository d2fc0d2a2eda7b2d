"""Fixtures for the whole suite.

standin    a fresh strict stand-in for full Milvus
standins   makes more of them, with options: `standins(token="secret")`
lite       one Milvus Lite shared by many tests, so use `name` and never kill it
own_lite   a Milvus Lite for this test alone
milvus     the stand-in, then the shared Lite, then the server at MILVUS_URI if that is set
name       a collection name that no other test uses
daemons    starts the product: `daemons(standin, settings={...}, port=True)`
"""

import os
import uuid
from contextlib import ExitStack

import pytest

from tests.support.daemon import Daemon
from tests.support.lite import Lite
from tests.support.server import Server
from tests.support.standin import StandIn

REAL_URI = os.environ.get("MILVUS_URI")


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


@pytest.fixture
def real_milvus(name):
    with Server(REAL_URI, os.environ.get("MILVUS_TOKEN")) as server:
        yield server
        # The server outlives the suite, so a test takes away whatever bears its name.
        for collection in server.admin.list_collections():
            if collection.startswith(name):
                for alias in server.admin.list_aliases(collection)["aliases"]:
                    server.admin.drop_alias(alias)
                server.admin.drop_collection(collection)


@pytest.fixture(params=["standin", "lite", *(["real_milvus"] if REAL_URI else [])])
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
