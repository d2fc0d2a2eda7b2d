"""A Milvus with a daemon in front of it, and the steps that tests of the port share."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from tests.support.server import Server
from tests.support.waiting import wait_until

NO_MIRROR = {"mirror": {"collections": []}}
AT_ONCE = {"port": {"wait": "0s"}} | NO_MIRROR
"""The settings of a daemon that holds no call."""


class Rig(ExitStack):
    """`port` is a `Server`, so whatever a test does to Milvus it can do through the daemon."""

    def __init__(self, milvus, daemon):
        super().__init__()
        self.milvus, self.daemon = milvus, daemon
        self.threads = ThreadPoolExecutor()
        self.callback(self.threads.shutdown, wait=False)
        self.port = self.enter_context(Server(daemon.port_uri, milvus.token))
        self.wait_up()

    @property
    def client(self):
        return self.port.admin

    def wait_up(self):
        wait_until(lambda: self.daemon.status()["milvus"]["up"], 60, what="Milvus to be found")

    def wait_away(self):
        wait_until(lambda: self.daemon.status()["circuit"] != "closed", 60, what="the outage")

    @contextmanager
    def outage(self):
        self.milvus.kill()
        try:
            self.wait_away()
            yield
        finally:
            self.milvus.start()
            self.wait_up()

    @contextmanager
    def paused(self, name):
        assert self.daemon.cli("pause", name).returncode == 0
        try:
            yield
        finally:
            self.daemon.cli("resume", name)

    def limiter(self, kind):
        return self.daemon.status()["admission"][kind]

    def held(self):
        return self.daemon.status()["calls"]["held"]

    def accepted(self):
        return self.daemon.status()["counters"]["accepted"]

    def begin(self, call, *args, **options):
        """Start a call that must wait, or a read. Returns its future once the daemon has it."""

        def seen():
            status = self.daemon.status()
            return status["admission"]["reads"]["admitted"] + status["calls"]["held_total"]

        before = seen()
        future = self.threads.submit(call, *args, **options)
        wait_until(lambda: seen() > before or future.done(), what="the call to arrive")
        return future


@contextmanager
def fails_with(code, *words):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code() == code, caught.value.details()
    for word in words:
        assert word in caught.value.details()


def degraded(*words):
    return fails_with(grpc.StatusCode.DEADLINE_EXCEEDED, "is degraded", *words)


def ids(rows):
    return sorted(row["id"] for row in rows)
