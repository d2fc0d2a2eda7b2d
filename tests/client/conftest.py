"""One stand-in and one daemon for all the tests of a module that need not kill either."""

import pytest

from tests.support.daemon import Daemon
from tests.support.standin import StandIn


@pytest.fixture(scope="module")
def server():
    with StandIn() as standin:
        yield standin


@pytest.fixture(scope="module")
def daemon(server):
    with Daemon(server) as shared:
        yield shared.start()


@pytest.fixture
def queue(daemon):
    with daemon.client() as client:
        yield client
