"""The Unix socket: connections, their frames, and the limits on both."""

import asyncio
import os
import select
import socket
import struct
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

from milvus_queue.concurrency.tasks import Background
from milvus_queue.core import limits, wire
from milvus_queue.core.errors import InvalidWrite, Overloaded, QueueError
from milvus_queue.core.tracebacks import stripped
from milvus_queue.listeners.failures import own_fault
from roll_journal import JournalError

ARRIVING_BYTES = 192 << 20  # of frames that are not whole yet, over all connections
STALL_S = 30.0  # a connection that sits mid-frame, or reads no reply, is closed after this
_STALL_UNDER_PRESSURE_S = 1.0
_ADMITTED = ("write", "read")  # only these count against a limiter, so only these bring a payload
_CREDENTIALS = struct.Struct("3i")


@dataclass
class Caller:
    operator: bool  # root, or the daemon's own user
    is_waiting: Callable[[], bool]  # it has not hung up, even if the loop has yet to notice
    until_hang_up: AsyncExitStack = field(default_factory=AsyncExitStack)
    closed_gate: str = ""  # the lane whose gate it has closed


Reply = Callable[[object], None]


class Handler(Protocol):
    journal: str  # its identity, which every reply carries

    def write(self, arguments: Any, payload: bytes, caller: Caller, reply: Reply) -> None: ...
    async def handle(self, frame: wire.Frame, caller: Caller) -> object: ...


class SocketServer:
    def __init__(self, handler: Handler, on_malformed: Callable[[QueueError], None]) -> None:
        self.handler, self.on_malformed = handler, on_malformed
        self.loop = asyncio.get_running_loop()
        self.connections: dict[Connection, None] = {}  # in order, since the clock has ties
        self.arriving = 0
        self.tasks = Background()
        self._servers: list[asyncio.Server] = []

    async def serve(self, listener: socket.socket) -> None:
        # As a plain server: one for Unix sockets would unlink the path, which may be systemd's.
        server = await self.loop.create_server(
            lambda: Connection(self), sock=listener, backlog=socket.SOMAXCONN
        )
        self._servers.append(server)

    def close_stalled(self, after_s: float = STALL_S) -> None:
        for connection in list(self.connections):
            if connection.stalled and self.loop.time() - connection.active_at >= after_s:
                connection.hang_up()

    def make_room(self) -> bool:
        """Close the connection that has been idle longest; its client will connect again."""
        since = self.loop.time() - _STALL_UNDER_PRESSURE_S  # a newer one's call may be on its way
        idle = (
            c
            for c in self.connections
            if not c.busy and not c.caller.closed_gate and c.active_at <= since
        )
        oldest = min(idle, key=lambda connection: connection.active_at, default=None)
        if oldest:
            oldest.hang_up()
        return oldest is not None

    def close(self) -> None:
        for server in self._servers:
            server.close()
        for connection in list(self.connections):
            connection.hang_up()


class Connection(asyncio.Protocol):
    """Serves one call at a time."""

    _transport: asyncio.Transport

    def __init__(self, server: SocketServer) -> None:
        self._server = server
        self._frames = wire.FrameReader(limits.CALL_BYTES)
        self._task: asyncio.Task[None] | None = None
        self._unread = False  # the client is not reading its replies
        self._paused = False
        self._hang_ups = select.poll()
        self.caller = Caller(False, self._is_open)
        self.busy: object = None  # the name of the call that is being served
        self.active_at = server.loop.time()

    @property
    def stalled(self) -> bool:
        return self._unread or (not self.busy and self._frames.buffered > 0)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        server = self._server
        if len(server.connections) >= limits.CONNECTIONS and not server.make_room():
            self._refuse(Overloaded(f"all {limits.CONNECTIONS} connections are busy; try again"))
            return
        peer = transport.get_extra_info("socket")
        credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self.caller.operator = _CREDENTIALS.unpack(credentials)[1] in (0, os.geteuid())
        self._hang_ups.register(peer.fileno(), select.POLLHUP)
        server.connections[self] = None

    def _is_open(self) -> bool:
        """A caller that gives up hangs up before it makes its next call, by any connection."""
        return not (self._transport.is_closing() or self._hang_ups.poll(0))

    def data_received(self, data: bytes) -> None:
        server = self._server
        self.active_at = server.loop.time()
        self._frames.feed(data)
        server.arriving += len(data)
        if server.arriving > ARRIVING_BYTES:
            server.close_stalled(_STALL_UNDER_PRESSURE_S)
            if server.arriving > ARRIVING_BYTES and not self._frames.ready and not self.busy:
                self._refuse(Overloaded("too many large calls are arriving at once; try again"))
                return
        if self.busy or self._unread:
            self._pause_reading()
        else:
            self._serve_next()

    def _pause_reading(self) -> None:
        if not self._paused and not self._transport.is_closing():
            self._paused = True
            self._transport.pause_reading()

    def pause_writing(self) -> None:
        self._unread, self.active_at = True, self._server.loop.time()

    def resume_writing(self) -> None:
        self._unread = False
        self._server.loop.call_soon(self._serve_next)

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()

    def hang_up(self) -> None:
        self._transport.abort()
        self._forget()

    def _refuse(self, error: QueueError) -> None:
        self._transport.write(wire.encode_error(error))
        self.hang_up()

    def _forget(self) -> None:
        self._server.connections.pop(self, None)
        self._server.arriving -= self._frames.buffered
        self._frames = wire.FrameReader(0)
        # A write's session, and any gate, stay taken until the intake gives its outcome.
        if self.busy != "write":
            if self._task:
                self._task.cancel()
            self._open_gate()

    def _open_gate(self) -> None:
        if self.caller.closed_gate:
            self.caller.closed_gate = ""
            self._server.tasks.start(self.caller.until_hang_up.aclose())

    def _serve_next(self) -> None:
        if self.busy or self._unread or self._transport.is_closing():
            return
        server = self._server
        try:
            frame = self._take_frame()
        except InvalidWrite as error:
            server.on_malformed(error)
            self._refuse(error)
            return
        if frame is None:
            if self._paused:
                self._paused = False
                self._transport.resume_reading()
            return
        name, arguments, payload = frame
        self.busy = name or True
        if name == "write":
            server.handler.write(arguments, payload, self.caller, self._reply)
        else:
            self._task = server.tasks.start(self._answer(frame))

    def _take_frame(self) -> wire.Frame | None:
        before = self._frames.buffered
        try:
            frame = self._frames.take()
        finally:
            self._server.arriving -= before - self._frames.buffered
        if frame and frame[2] and frame[0] not in _ADMITTED:
            raise InvalidWrite.at(f"malformed frame: a call of {frame[0]!r:.40} has no payload")
        return frame

    async def _answer(self, frame: wire.Frame) -> None:
        try:
            self._reply(await self._server.handler.handle(frame, self.caller))
        except Exception as error:
            self._reply(error)

    def _reply(self, outcome: object) -> None:
        if isinstance(outcome, Exception):
            reply = wire.encode_error(self._for_the_caller(outcome))
        else:
            reply = wire.encode_reply(outcome, self._server.handler.journal)
        self.busy, self._task, self.active_at = None, None, self._server.loop.time()
        if self._transport.is_closing():
            self._open_gate()
            return
        self._transport.write(reply)
        if self._frames.buffered or self._paused:
            self._pause_reading()  # a client that sends ahead must not fill memory
            self._server.loop.call_soon(self._serve_next)  # nor starve the rest

    def _for_the_caller(self, error: Exception) -> QueueError:
        if isinstance(error, QueueError):
            return stripped(error)
        if isinstance(error, JournalError | OSError):
            return QueueError(str(error))
        failure = own_fault(error, str(self.busy))
        return failure if self.busy == "write" else QueueError(str(failure))
