"""The client for threads and plain code."""

import os
import socket
import time
from contextlib import suppress
from typing import Any, Self

from milvus_queue.client.methods import Methods, Result, ask
from milvus_queue.client.protocol import (
    RECEIVE_BYTES,
    RETRY_S,
    Address,
    Call,
    Exchange,
    Plan,
    Session,
    advance,
)
from milvus_queue.core import wire
from milvus_queue.core.answers import Receipt

_JOIN_BYTES = 64 << 10  # a payload under this is copied behind its head, to save a system call
_SEND_BUFFER_BYTES = 4 << 20


class _Connection:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._session = Session()
        self._socket: socket.socket | None = None
        self._frames = wire.FrameReader(wire.REPLY_BYTES)

    def exchange(self, call: Call, timeout_s: float, patient: bool) -> wire.Frame:
        exchange = Exchange(call, self._session, timeout_s, time.monotonic(), patient=patient)
        while True:
            try:
                return exchange.checked(self._try(exchange, call.payload))
            except OSError as error:
                self.close()
                exchange.failed(error, self._address.path)
                time.sleep(RETRY_S)

    def _try(self, exchange: Exchange, payload: bytes) -> wire.Frame:
        head = exchange.head()
        link = self._socket or self._connect(exchange)
        link.settimeout(exchange.remaining_s())
        with suppress(ConnectionError):  # the daemon may have said why it hung up
            for piece in (head + payload,) if len(payload) < _JOIN_BYTES else (head, payload):
                link.sendall(piece)
            exchange.sent = True
        while not (frame := self._frames.take()):
            if not (data := link.recv(RECEIVE_BYTES if self._frames.held else 4096)):
                raise ConnectionResetError("it closed the connection")
            self._frames.feed(data)
        return frame

    def _connect(self, exchange: Exchange) -> socket.socket:
        path = self._address.path
        self._socket = link = socket.socket(socket.AF_UNIX)
        self._frames = wire.FrameReader(wire.REPLY_BYTES)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        link.settimeout(exchange.remaining_s())
        link.connect(path)
        self._address.reached(path)
        return link

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None


class Client(Methods[Receipt, Result, dict[str, Any], None]):
    """Safe across threads and after a fork. It rides out a restart of the daemon."""

    patient = True  # whether to wait for a daemon that is not there

    def _open(self) -> None:
        self._pid = os.getpid()
        self._idle: list[_Connection] = []  # `pop` and `append` are atomic, so it needs no lock

    def _run(self, plan: Plan) -> Any:
        step = advance(plan)
        while type(step) is Call:
            step = advance(plan, self._exchange(step))
        return step

    def _exchange(self, call: Call) -> wire.Frame:
        if self._pid != os.getpid():  # the parent's connections and sessions stay the parent's
            self.close()
            self._pid = os.getpid()
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = _Connection(self._address)
        try:
            frame = connection.exchange(call, self.timeout, self.patient)
        except BaseException:
            connection.close()  # its answer may still come, and must not be taken for the next
            raise
        self._idle.append(connection)
        return frame

    def ask(self, call: Call) -> Any:
        """Make one of the daemon's calls by name. This is for the command line."""
        return self._run(ask(call))

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
