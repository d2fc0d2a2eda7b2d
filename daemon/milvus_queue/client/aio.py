"""The client for asyncio."""

import asyncio
import os
import socket
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, Self, TypeAlias, TypeVar
from weakref import WeakValueDictionary

from milvus_queue.client.methods import Methods, Result
from milvus_queue.client.protocol import AGAIN, RETRY_S, Address, Call, Session
from milvus_queue.core import wire
from milvus_queue.core.answers import Receipt
from milvus_queue.socket_paths import short_path

T = TypeVar("T")
Later: TypeAlias = Coroutine[Any, Any, T]

# Each kind of call has connections of its own, so calls that wait never hold up the others.
MAX_CONNECTIONS = 64  # for one kind of call; for waits and for reads, for one collection
MAX_WAITING = 256  # for waits and for reads, over all collections


class _Stream(asyncio.Protocol):
    transport: asyncio.Transport
    link: socket.socket

    def __init__(self) -> None:
        self._frames = wire.FrameReader(wire.REPLY_BYTES)
        self.reply: asyncio.Future[wire.Frame] = asyncio.get_running_loop().create_future()
        self.unsent = False  # the connection ended with part of a call still in its buffer

    def data_received(self, data: bytes) -> None:
        self._frames.feed(data)
        if (frame := self._frames.take()) and not self.reply.done():
            self.reply.set_result(frame)

    def connection_lost(self, error: Exception | None) -> None:
        self.unsent = isinstance(error, BrokenPipeError)
        if not self.reply.done():
            self.reply.set_exception(ConnectionResetError("it closed the connection"))
            self.reply.exception()  # nobody need be waiting


class _Connection:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._session = Session()
        self._stream: _Stream | None = None

    async def exchange(self, call: Call) -> wire.Frame:
        while True:
            head, payload = call.frame(self._session)
            try:
                async with asyncio.timeout(call.remaining_s()):
                    reply = await self._try(call, head + payload)
                if call.in_doubt:
                    call.settle_doubt(reply)
                return reply
            except OSError as error:
                self.hang_up()
                call.failed(error, self._address.path)
                await asyncio.sleep(RETRY_S)
            except BaseException:
                self.hang_up()  # its answer may still come, and must not be taken for the next
                raise

    async def _try(self, call: Call, frame: bytes) -> wire.Frame:
        stream = self._stream
        if stream is None or stream.transport.is_closing():
            stream = self._stream = await self._connect()
        else:
            stream.reply = asyncio.get_running_loop().create_future()
        stream.transport.write(frame)
        sent_before, call.sent = call.sent, True
        try:
            return await stream.reply
        finally:
            call.sent = sent_before or not stream.unsent

    async def _connect(self) -> _Stream:
        # Connected here, as asyncio mistakes a full backlog on a Unix socket for a connection.
        path, link = self._address.path, socket.socket(socket.AF_UNIX)
        try:
            link.setblocking(False)
            with short_path(path) as address:
                link.connect(str(address))
            loop = asyncio.get_running_loop()
            transport, stream = await loop.create_unix_connection(_Stream, sock=link)
        except BaseException:
            link.close()
            raise
        stream.transport, stream.link = transport, link
        self._address.reached(path)
        return stream

    def hang_up(self) -> None:
        """Withdraw the open call now. asyncio would close the socket only after the next call."""
        if self._stream:
            with suppress(OSError):
                self._stream.link.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        if self._stream:
            with suppress(RuntimeError):  # its loop has closed
                self._stream.transport.abort()
            self._stream = None


class AsyncClient(Methods[Later[Receipt], Later[Result], Later[dict[str, Any]], Later[None]]):
    """`Client`'s methods, each to be awaited. Any number of tasks may share it."""

    def _open(self) -> None:
        self._owner: object = None
        self._idle: list[_Connection] = []
        self._limits: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()

    async def _run(self, call: Call) -> Any:
        if self._owner != (owner := (os.getpid(), asyncio.get_running_loop())):
            self._owner, self._idle = owner, []  # connections belong to one loop of one process
            self._limits.clear()
            self._writes = asyncio.Semaphore(MAX_CONNECTIONS)
            self._prompt_calls = asyncio.Semaphore(MAX_CONNECTIONS)
        call.begin(self.timeout)
        if call.wait_s is not None:
            async with AsyncExitStack() as held:
                if await self._take_waiting_slot(call, held):
                    return await self._send(call)
            # Its time ran out behind other calls. The daemon still answers it, with no wait.
            call.wait_s = 0.0
            call.begin(self.timeout)
        async with self._writes if call.name == "write" else self._prompt_calls:
            return await self._send(call)

    async def _take_waiting_slot(self, call: Call, held: AsyncExitStack) -> bool:
        """Whether a call that may wait got a connection before its time ran out."""
        collection = str(call.arguments.get("lane") or call.arguments.get("collection"))
        with suppress(TimeoutError):
            async with asyncio.timeout(call.wait_s):
                for key, most in (
                    ((call.name, collection), MAX_CONNECTIONS),
                    (call.name, MAX_WAITING),
                ):
                    limit = self._limits.setdefault(key, asyncio.Semaphore(most))
                    await held.enter_async_context(limit)
                return True
        return False

    async def _send(self, call: Call) -> Any:
        idle = self._idle
        connection = idle.pop() if idle else _Connection(self._address)
        try:
            while (result := call.answer(await connection.exchange(call))) is AGAIN:
                pass
            return result
        finally:
            idle.append(connection)

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
