from contextlib import contextmanager

import pytest

from tests.support.proxy import Proxy
from tests.support.waiting import wait_until


class Site:
    """A daemon that reaches Milvus through a proxy, while the test reaches it directly."""

    def __init__(self, daemon, proxy):
        self.daemon, self.proxy, self.queue = daemon, proxy, daemon.client(timeout=60)
        self._wait_until_milvus(up=True)

    @contextmanager
    def outage(self):
        self.proxy.down()
        self._wait_until_milvus(up=False)
        yield
        self.proxy.heal()
        self._wait_until_milvus(up=True)

    def states(self, *receipts, timeout=10):
        """What became of each write. Milvus has `timeout` seconds for them all."""

        def states():
            return [self.queue.wait(receipt, 0.05).state for receipt in receipts]

        wait_until(lambda: "pending" not in states(), timeout, what="the writes to settle")
        return states()

    def _wait_until_milvus(self, up):
        wait_until(lambda: self.daemon.status()["milvus"]["up"] == up, 60, what=f"{up=}")


@pytest.fixture
def sites(daemons, request):
    def make(milvus, **options):
        proxy = Proxy(milvus)
        request.addfinalizer(proxy.close)
        token = {"MILVUS_QUEUE_TOKEN": milvus.token} if milvus.token else {}
        return Site(daemons(proxy, env=token, **options), proxy)

    return make


@pytest.fixture
def site(sites, full):
    return sites(full)
