"""The client for threads and plain code."""

import os
import select
import socket
import struct
import time
from contextlib import suppress
from typing import Any, Self

from milvus_queue.client.methods import Methods, Result
from milvus_queue.client.protocol import AGAIN, RETRY_S, Address, Call, Session
from milvus_queue.core import wire
from milvus_queue.core.answers import Receipt
from milvus_queue.socket_paths import short_path

_SEND_BUFFER_BYTES, _RECEIVE_BYTES = 4 << 20, 256 << 10
_FIRST_BYTES = 400  # of a reply: enough for a receipt, and quick to allocate
# The socket blocks in the kernel for this long, which is enough for most calls and spares them the
# `poll` that `settimeout` puts before each send and receive. Only a slower call goes on to poll.
_BLOCK_TIMEVAL = struct.pack("ll", 0, 20_000)
_LONGEST_POLL_S = 3600  # `poll` overflows on a timeout of weeks


class _Connection:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._session = Session()
        self._socket: socket.socket | None = None
        self._frames = wire.FrameReader(wire.REPLY_BYTES)

    def exchange(self, call: Call, patient: bool) -> wire.Frame:
        while True:
            pieces = head, payload = call.frame(self._session)
            try:
                link = self._socket or self._connect()
                try:
                    if (sent := link.sendmsg(pieces)) < len(head) + len(payload):
                        _send_rest(link, pieces, sent, call)
                    call.sent = True
                except ConnectionError:
                    pass  # the daemon may have said why it hung up
                frames, size, reply = self._frames, _FIRST_BYTES, None
                while not reply:
                    try:
                        data = link.recv(size)
                    except BlockingIOError:
                        _poll(link, select.POLLIN, call)
                        continue
                    if not data:
                        raise ConnectionResetError("it closed the connection")
                    frames.feed(data)
                    reply, size = frames.take(), _RECEIVE_BYTES
                if call.in_doubt:
                    call.settle_doubt(reply)
                return reply
            except OSError as error:
                self.hang_up()
                call.failed(error, self._address.path, patient=patient)
                time.sleep(RETRY_S)
            except BaseException:
                self.hang_up()  # its answer may still come, and must not be taken for the next
                raise

    def _connect(self) -> socket.socket:
        path = self._address.path
        self._socket = link = socket.socket(socket.AF_UNIX)
        self._frames = wire.FrameReader(wire.REPLY_BYTES)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _BLOCK_TIMEVAL)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _BLOCK_TIMEVAL)
        link.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        with short_path(path) as address:
            link.connect(str(address))
        self._address.reached(path)
        return link

    def hang_up(self) -> None:
        """Withdraw the open call. Closing would not, if a forked child has the socket too."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None


def _send_rest(link: socket.socket, pieces: tuple[bytes, bytes], sent: int, call: Call) -> None:
    for piece in pieces:
        while sent < len(piece):
            _poll(link, select.POLLOUT, call)
            with suppress(BlockingIOError):
                sent += link.send(memoryview(piece)[sent:])
        sent -= len(piece)


def _poll(link: socket.socket, event: int, call: Call) -> None:
    """Wait until the socket is ready. Raises `TimeoutError` at the call's deadline."""
    poller = select.poll()
    poller.register(link, event)
    while not poller.poll(min(call.remaining_s(), _LONGEST_POLL_S) * 1000):
        pass


class Client(Methods[Receipt, Result, dict[str, Any], None]):
    """Safe across threads and after a fork. It rides out a restart of the daemon."""

    patient = True  # whether to wait for a daemon that is not there

    def _open(self) -> None:
        self._pid = os.getpid()
        self._idle: list[_Connection] = []  # `pop` and `append` are atomic, so it needs no lock

    def _run(self, call: Call) -> Any:
        if self._pid != os.getpid():  # the parent's connections and sessions stay the parent's
            self.close()
            self._pid = os.getpid()
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = _Connection(self._address)
        call.begin(self.timeout)
        try:
            while (result := call.answer(connection.exchange(call, self.patient))) is AGAIN:
                pass
            return result
        finally:
            self._idle.append(connection)

    def ask(self, call: Call) -> Any:
        """Make one of the daemon's calls by name. This is for the command line."""
        return self._run(call)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
