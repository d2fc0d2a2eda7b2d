"""The socket's limits, and clients that misbehave. One daemon takes it all, and must go on."""

import os
import resource
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

import msgpack
import pytest

from milvus_queue import Client, InvalidWrite, Overloaded, QueueError
from milvus_queue.client.protocol import Call
from milvus_queue.core import limits, wire
from milvus_queue.core.errors import Forbidden
from milvus_queue.core.ops import Op
from milvus_queue.listeners.socket.unix_server import ARRIVING_BYTES
from tests.support.daemon import Daemon
from tests.support.samples import memory
from tests.support.standin import StandIn
from tests.support.waiting import wait_until

MEMORY_CAP = 700e6
NOBODY = 65534


@pytest.fixture(scope="module")
def shared():
    with StandIn() as standin, Daemon(standin) as daemon:
        standin.create("memories")
        yield daemon.start()


@pytest.fixture
def daemon(shared):
    yield shared
    wait_until(lambda: shared.open_files() < 100, 60, what="closed connections to be noticed")
    with Client(shared.socket, timeout=60) as client:
        assert client.wait(client.upsert("memories", memory("a")), timeout=60).state == "delivered"
    assert "Traceback" not in shared.log_text()
    status = Path(f"/proc/{shared.pid}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < MEMORY_CAP


def connected(daemon):
    link = socket.socket(socket.AF_UNIX)
    link.connect(str(daemon.socket))
    link.settimeout(60)
    return link


@pytest.fixture
def connect(daemon):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(connected(daemon))


def prefix(head_size, payload_size):
    return struct.pack("<4sII", wire.MAGIC, head_size, payload_size)


def frame(head, payload=b""):
    head = head if type(head) is bytes else msgpack.packb(head)
    return prefix(len(head), len(payload)) + head + payload


def write(payload, op=Op.UPSERT, session=None):
    request = ["default", "memories", op, "", None, None, None, ["vector"], session]
    return frame(["write", request], payload)


def reply(link):
    frames = wire.FrameReader(wire.REPLY_BYTES)
    while not (found := frames.take()):
        data = link.recv(1 << 16)
        assert data, "it hung up with no reply"
        frames.feed(data)
    return Call("any", {}).answer(found)


def ask(link, data):
    with suppress(ConnectionError):
        link.sendall(data)
    return reply(link)


def array_of(count, item=b""):
    return b"\xdd" + struct.pack(">I", count) + item * count


MALFORMED = {
    "HTTP": (lambda: b"GET / HTTP/1.1\r\n\r\n", "malformed frame"),
    "a head that is not msgpack": (lambda: frame(b"\xc1"), "malformed frame"),
    "an empty head": (lambda: frame(b""), "malformed frame"),
    "a head nested without end": (lambda: frame(b"\x91" * 100_000), "malformed frame"),
    "an unknown call": (lambda: frame([["x"], {}]), "no call"),
    "bad arguments": (lambda: frame(["wait", {"seq": "x"}]), "bad arguments"),
    "an unknown op": (lambda: write(b"\x90", op=77), "malformed frame"),
    "a huge session id": (lambda: write(b"\x90", session=bytes(65)), "session id"),
    "a payload that nothing bounds": (lambda: frame(["status", {}], b"x"), "no payload"),
    "rows that are cut short": (lambda: write(b"\x92\x80"), "cannot be decoded"),
    "rows that are not a list": (lambda: write(b"\x01"), "must be a list"),
    "text that is not UTF-8": (lambda: write(b"\x91\xa1\xff"), "cannot be decoded"),
    "a call over the size limit": (lambda: prefix(9, limits.CALL_BYTES + 1), "64 MiB"),
    "a head over the size limit": (lambda: prefix(2**32 - 1, 0), "1 MiB"),
    "too many rows": (lambda: write(array_of(limits.CALL_ROWS + 1, b"\x80")), "100,000 rows"),
    "a huge count and no rows": (lambda: write(array_of(2**32 - 1)), "cannot be decoded"),
    "rows nested without end": (lambda: write(b"\x91" * 5000 + b"\1"), "200 deep"),
    "too many values": (
        lambda: write(array_of(600, array_of(100_000, b"\x80"))),
        "8,000,000 values",
    ),
    "a field with a huge name": (
        lambda: write(msgpack.packb([memory("a") | {"k" * (2 << 20): float("nan")}])),
        "row 0",
    ),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_or_oversized_call_is_refused_with_its_cause(daemon, connect, case):
    make, cause = MALFORMED[case]
    accepted = daemon.status()["counters"]["accepted"]
    with pytest.raises(QueueError, match=cause):
        ask(connect(), make())
    assert daemon.status()["counters"]["accepted"] == accepted


def test_the_limits_on_rows_and_nesting_are_exact(daemon):
    def nested(depth):
        return memory("deep", meta=msgpack.unpackb(b"\x91" * depth + b"\1"))

    client = daemon.client(timeout=60)
    ids = [*map(str, range(limits.CALL_ROWS + 1))]
    assert client.delete("memories", ids=ids[1:]).count == limits.CALL_ROWS
    client.upsert("memories", nested(limits.JSON_DEPTH))
    with pytest.raises(InvalidWrite, match="100,000 rows"):
        client.delete("memories", ids=ids)
    with pytest.raises(InvalidWrite, match="200 deep"):
        client.upsert("memories", nested(limits.JSON_DEPTH + 1))


def test_a_frame_that_stalls_or_is_abandoned_records_nothing_and_holds_up_nobody(daemon, connect):
    data = write(msgpack.packb([memory("a")]))
    accepted = daemon.status()["counters"]["accepted"]
    stalled = connect()
    stalled.sendall(data[:-1])
    for cut in (1, 12, 20, len(data) - 1):
        with connect() as vanishing:
            vanishing.sendall(data[:cut])
    daemon.client().upsert("memories", memory("b"))
    assert daemon.status()["counters"]["accepted"] == accepted + 1
    assert ask(stalled, data[-1:])[1] == 1


def test_a_client_that_never_reads_is_made_to_wait(daemons, standin):
    daemon = daemons(standin)  # the shared one's mirror may still be taking in earlier tests' rows
    with connected(daemon) as deaf:
        before = daemon.rss_anon()
        deaf.settimeout(1)
        with pytest.raises(TimeoutError):
            deaf.sendall(frame(["status", {}]) * 1_000_000)
        assert daemon.rss_anon() - before < 15e6
        assert daemon.client().upsert(standin.create("memories"), memory("b")).count == 1


def test_large_frames_that_never_end_share_one_budget_and_block_no_small_call(daemon, connect):
    before, almost = daemon.rss_anon(), bytes(limits.CALL_BYTES - 1)
    for _ in range(8):
        link = connect()
        try:
            link.sendall(prefix(0, limits.CALL_BYTES))
            link.sendall(almost)
        except ConnectionError:
            with pytest.raises(Overloaded, match="too many large calls"):
                reply(link)
    assert daemon.client().upsert("memories", memory("b")).count == 1
    assert daemon.rss_anon() - before < ARRIVING_BYTES + 80e6


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2 * limits.CONNECTIONS:
        pytest.skip("the limit on open files is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def is_served(link):
    with suppress(Overloaded):
        return ask(link, frame(["status", {}]))


def test_idle_connections_make_way_for_new_ones(many_files, daemon, connect):
    idle = [connect() for _ in range(limits.CONNECTIONS)]
    for _ in range(50):
        wait_until(lambda: is_served(connect()), 30, interval=0.1)
    assert idle[0].recv(1) == b""
    assert daemon.open_files() < limits.CONNECTIONS + 40


def test_when_every_connection_is_busy_the_newest_is_refused(many_files, daemons, standin):
    daemon = daemons(standin)
    with ExitStack() as stack:
        links = []
        for _ in range(limits.CONNECTIONS + 1):
            links.append(link := stack.enter_context(connected(daemon)))
            with suppress(ConnectionError):
                link.sendall(frame(["tail", {"start": 10**9, "timeout": 120}]))
        with pytest.raises(Overloaded, match="connections are busy"):
            reply(links[-1])
    wait_until(lambda: daemon.open_files() < 100, 60)
    assert daemon.status()["pending"] == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="calling as another user needs root")
def test_another_user_may_write_but_not_operate(daemons, standin):
    standin.create("memories")
    daemon = daemons(standin)
    assert [path.stat().st_mode & 0o777 for path in (daemon.dir, daemon.socket)] == [0o700, 0o600]
    for path, mode in [(daemon.home, 0o711), (daemon.dir, 0o711), (daemon.socket, 0o666)]:
        path.chmod(mode)
    client = daemon.client()
    os.seteuid(NOBODY)  # a connection keeps the identity that it was made with
    try:
        client.status()
    finally:
        os.seteuid(0)
    assert client.wait(client.upsert("memories", memory("a")), timeout=30).state == "delivered"
    for name in (
        "pause",
        "clear",
        "dead_list",
        "dead_retry",
        "close_gate",
        "roll",
        "segments",
        "tail",
    ):
        with pytest.raises(Forbidden, match="root and the daemon's own user"):
            client.ask(Call(name, {}))
