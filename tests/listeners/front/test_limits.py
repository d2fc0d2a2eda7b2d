"""The front and the HTTP server in this process, with short limits, before an API that echoes."""

import asyncio
import gzip
import socket
import ssl
import time
from contextlib import asynccontextmanager
from functools import partial, wraps
from pathlib import Path

import msgspec
import pytest
import uvloop

from milvus_queue.core import limits
from milvus_queue.listeners.front import acceptor as front_server
from milvus_queue.listeners.front import connection
from milvus_queue.listeners.front.acceptor import Front
from milvus_queue.listeners.front.tunnel import Tunnel
from milvus_queue.listeners.rest import http_connection, replies
from milvus_queue.listeners.rest import http_server as rest_server
from milvus_queue.listeners.rest.http_server import RestServer
from tests.support.certificate import make_certificate
from tests.support.ports import HOST

LIMIT = 300_000
SOON_S = 10


class Echo:
    def __init__(self):
        self.open = asyncio.Event()
        self.open.set()
        self.begun = 0

    async def admit(self, headers, deadline):
        pass

    async def answer(self, request, deadline):
        self.begun += 1
        if request.target == "/busy":
            time.sleep(0.5)
        if request.target in ("/wait", "/busy"):
            await self.open.wait()
        return replies.success(size=len(request.body))


class Port:
    def __init__(self, tls):
        self.api = Echo()
        self.rest = RestServer(self.api)
        self.front = Front(partial(Tunnel, Path("/nowhere")), self.rest.connection, tls)
        listener = socket.create_server((HOST, 0))
        self.address = listener.getsockname()
        self.front.serve(listener)
        self.writers = []

    async def send(self, *parts, **options):
        reader, writer = await asyncio.open_connection(*self.address, **options)
        self.writers.append(writer)
        for part in parts:
            writer.write(part)
            await asyncio.sleep(0.005)
        return reader

    async def stop(self, grace_s=SOON_S):
        await self.front.finish_calls(lambda: self.rest.in_flight, grace_s)
        await self.rest.stop(SOON_S)
        await self.front.close()


@asynccontextmanager
async def serving(tls=None):
    port = Port(tls)
    try:
        async with asyncio.timeout(3 * SOON_S):
            yield port
    finally:
        for writer in port.writers:
            writer.transport.abort()
        await port.stop()


def on_uvloop(test):
    return wraps(test)(lambda *args, **options: uvloop.run(test(*args, **options)))


def post(body=b"", *headers, path="/", length=None):
    framing = [f"Content-Length: {length or len(body)}"] * (length != "chunked")
    lines = [f"POST {path} HTTP/1.1", "Host: x", *framing, *headers, "", ""]
    return "\r\n".join(lines).encode() + body


async def reply(reader):
    status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = dict(line.lower().split(": ", 1) for line in lines)
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    return int(status.split()[1]), headers, msgspec.json.decode(body) if body[:1] == b"{" else body


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "CALL_BYTES", LIMIT)
    monkeypatch.setattr(rest_server, "_LARGE_BODIES_BYTES", LIMIT)
    monkeypatch.setattr(front_server, "_FLUSH_S", 0.05)


@pytest.fixture
def impatient(monkeypatch):
    for module in (connection, front_server):
        monkeypatch.setattr(module, "OPENING_S", 0.3)
    monkeypatch.setattr(http_connection, "_HEADERS_S", 0.3)
    monkeypatch.setattr(rest_server, "_STALL_S", 0.3)


@pytest.fixture
def tls(tmp_path):
    cert_file, key_file = make_certificate().write(tmp_path)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(cert_file, key_file)
    return server, ssl.create_default_context(cafile=cert_file)


@on_uvloop
async def test_a_request_is_routed_even_if_its_first_bytes_come_one_by_one():
    async with serving() as port:
        request = post(b"abc")
        reader = await port.send(*(request[at : at + 1] for at in range(6)), request[6:])
        assert (await reply(reader))[2] == {"code": 0, "size": 3}


@on_uvloop
async def test_bytes_of_neither_protocol_are_refused_at_once():
    async with serving() as port:
        for junk in (b"\x16\x03\x01\x02\x00", b"hello\n", b"PRI * HTTP/2.0\r\n\r\nXX", b"A" * 9):
            reader = await port.send(junk)
            assert (await reply(reader))[0] == 400
            await reader.read()
        assert port.api.begun == 0


@on_uvloop
async def test_stalls_are_cut_off_while_idle_and_slow_to_answer_connections_stay(impatient):
    async with serving() as port:
        port.api.open.clear()
        idle, waiting = await port.send(post()), await port.send(post(path="/wait"))
        await reply(idle)
        silent = [await port.send(first) for first in (b"", b"PO", b"PRI * HT")]
        starts = (b"POST / HTTP/1.1\r\nHo", post(b"ab", length=9))
        stalled = [await port.send(start) for start in starts]
        second = await port.send(post())
        await reply(second)
        port.writers[-1].write(b"POST / HT")
        assert [await reader.read() for reader in silent] == [b""] * 3
        assert [(await reply(reader))[0] for reader in (*stalled, second)] == [408] * 3
        port.api.open.set()
        port.writers[0].write(post())
        assert [(await reply(reader))[0] for reader in (idle, waiting)] == [200, 200]


@on_uvloop
async def test_a_caller_that_half_closes_gets_every_reply_however_late():
    async with serving() as port:
        port.api.open.clear()
        requests = [post(b"abc"), post(bytes(LIMIT), path="/busy"), post(path="/wait") + post()]
        readers = []
        for request in requests:
            readers.append(await port.send())
            port.writers[-1].write(request)
            port.writers[-1].write_eof()
        await until(lambda: port.api.begun == 3)
        await asyncio.sleep(0.4)
        port.api.open.set()
        replies = [await reader.read() for reader in readers]
        assert [text.count(b"HTTP/1.1 200 OK") for text in replies] == [1, 1, 2]


@on_uvloop
async def test_a_caller_that_was_kept_waiting_for_100_continue_may_still_half_close(monkeypatch):
    async with serving() as port:
        admit = port.api.admit

        async def admit_slowly(*given):
            await asyncio.sleep(0.5)
            return await admit(*given)

        monkeypatch.setattr(port.api, "admit", admit_slowly)
        reader = await port.send(post(b"", "Expect: 100-continue", length=3, path="/wait"))
        port.api.open.clear()
        assert (await reply(reader))[0] == 100
        port.writers[0].write(b"abc")
        port.writers[0].write_eof()
        await asyncio.sleep(0.1)
        port.api.open.set()
        assert b"HTTP/1.1 200 OK" in await reader.read()


@on_uvloop
async def test_a_caller_that_gives_up_or_is_cut_short_has_its_request_dropped():
    async with serving() as port:
        port.api.open.clear()
        for request in (post(path="/wait"), post(b"ab", length=9)):
            await port.send(request)
        await until(lambda: port.rest.in_flight == 2)
        await asyncio.sleep(0.5)
        for writer in port.writers:
            writer.close()
        await asyncio.wait_for(until(lambda: not port.rest.in_flight), SOON_S)
        assert port.api.begun == 1


@on_uvloop
async def test_headers_are_taken_up_to_their_limit_on_each_request():
    def header(size):
        return "X-Mesh: " + "x" * size

    async with serving() as port:
        reader = await port.send()
        many = [f"X-{number}: 1" for number in range(1000)]
        large = post(b"", header(limits.HEADER_BYTES - 100))
        for request in (large, large, post(b"", *many), post(path="/?" + "x" * 100_000)):
            port.writers[0].write(request)
            assert (await reply(reader))[0] == 200
        reader = await port.send(b"POST / HTTP/1.1\r\n", header(limits.HEADER_BYTES).encode())
        assert (await reply(reader))[0] == 431 and b"1 MiB" in await reader.read()


@on_uvloop
async def test_chunks_trailers_and_http_1_0_are_taken():
    async with serving() as port:
        chunks = b"2;note=1\r\nab\r\n1\r\nc\r\n0\r\nX-Sum: 3\r\n\r\n"
        for request in (
            post(chunks, "Transfer-Encoding: chunked", length="chunked"),
            post(b"abc").replace(b"HTTP/1.1", b"HTTP/1.0"),
            post(gzip.compress(b"abc"), "Content-Encoding: gzip"),
        ):
            assert (await reply(await port.send(request)))[2]["size"] == 3


@on_uvloop
async def test_a_body_over_the_limit_is_refused_however_it_is_sent():
    big = bytes(LIMIT + 1)
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(big), big)
    async with serving() as port:
        for request in (
            post(length=LIMIT + 1),  # on the headers alone
            post(chunked, "Transfer-Encoding: chunked", length="chunked"),
            post(gzip.compress(big), "Content-Encoding: gzip"),
        ):
            status, _, body = await reply(await port.send(request))
            assert (status, body["code"]) == (413, 1102)
        assert (await reply(await port.send(post(b"junk", "Content-Encoding: gzip"))))[0] == 400
        assert (await reply(await port.send(post(bytes(LIMIT)))))[2]["size"] == LIMIT


@on_uvloop
async def test_large_bodies_take_turns_and_small_ones_pass_them():
    async with serving() as port:
        port.api.open.clear()
        large = [await port.send(post(bytes(LIMIT), path="/wait")) for _ in range(3)]
        await until(lambda: port.api.begun)
        assert (await reply(await port.send(post(b"small"))))[0] == 200
        assert port.api.begun == 2
        await asyncio.sleep(0.5)
        port.writers[0].transport.abort()  # a caller that hangs up gives its room back
        await until(lambda: port.api.begun == 3)
        port.api.open.set()
        assert [(await reply(reader))[0] for reader in large[1:]] == [200, 200]


@on_uvloop
async def test_what_curl_and_java_add_to_a_request_does_no_harm():
    async with serving() as port:
        reader = await port.send(post(b"", "Expect: 100-continue", length=3))
        assert (await reply(reader))[0] == 100
        port.writers[0].write(b"abc")
        assert (await reply(reader))[2]["size"] == 3
        upgrade = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMA")
        for _ in range(2):
            port.writers[0].write(post(b"abcd", *upgrade))
            assert (await reply(reader))[2]["size"] == 4


@on_uvloop
async def test_a_web_page_cannot_use_the_port():
    async with serving() as port:
        assert (await reply(await port.send(post(b"{}", "Origin: null"))))[0] == 403
        assert port.api.begun == 0


@on_uvloop
async def test_connections_over_the_limit_are_closed_until_there_is_room(monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)
    async with serving() as port:
        kept = [await port.send(b"P") for _ in range(2)]
        assert await (await port.send()).read() == b""
        port.writers[0].write(post(b"", "Connection: close")[1:])
        assert b" 200 " in await kept[0].read()
        await asyncio.sleep(0.05)
        assert (await reply(await port.send(post())))[0] == 200


@on_uvloop
async def test_tls_gives_http_1_to_a_client_that_offers_both_and_drops_a_stall(tls, impatient):
    server, client = tls
    async with serving(server) as port:
        for offered, chosen in ((["h2"], "h2"), (["h2", "http/1.1"], "http/1.1")):
            client.set_alpn_protocols(offered)
            reader = await port.send(post() * (chosen != "h2"), ssl=client)
            assert port.writers[-1].get_extra_info("ssl_object").selected_alpn_protocol() == chosen
        assert (await reply(reader))[0] == 200
        assert await (await port.send(b"\x16\x03")).read() == b""


@on_uvloop
async def test_a_stop_finishes_what_has_begun_and_tells_the_client_to_reconnect():
    async with serving() as port:
        port.api.open.clear()
        waiting = await port.send(post(path="/wait"))
        uploading = await port.send(post(b"a", length=2))
        await until(lambda: port.rest.in_flight == 2)
        stopping = asyncio.create_task(port.stop())
        await asyncio.sleep(0)
        with pytest.raises(ConnectionRefusedError):
            await port.send()
        port.writers[1].write(b"b")
        port.api.open.set()
        for reader in (waiting, uploading):
            status, headers, _ = await reply(reader)
            assert (status, headers["connection"]) == (200, "close")
        await stopping


@on_uvloop
async def test_a_request_that_outlasts_the_grace_is_told_why():
    async with serving() as port:
        port.api.open.clear()
        waiting = await port.send(post(path="/wait"))
        await until(lambda: port.api.begun)
        await port.stop(grace_s=0.05)
        status, _, body = await reply(waiting)
        assert status == 503 and "stopping" in body["message"]
