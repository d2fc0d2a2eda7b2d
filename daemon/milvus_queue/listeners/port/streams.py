"""Streams, and calls that the daemon has never heard of, which may be streams."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from grpc import StatusCode
from grpc.aio import EOF, AioRpcError

from milvus_queue.concurrency.admission import Admission
from milvus_queue.core import limits
from milvus_queue.core.errors import Overloaded
from milvus_queue.delivery.advice import Advice
from milvus_queue.milvus.channel import Channel, Headers
from milvus_queue.milvus.faults import from_rpc
from milvus_queue.proxy.call import Call
from milvus_queue.proxy.router import Router

_FIRST_MESSAGE_S, _END_S = 1.0, 0.1


class Streams:
    def __init__(
        self, calls: Router, admission: Admission, advice: Advice, channel: Channel
    ) -> None:
        self._calls, self._admission, self._advice = calls, admission, advice
        self._channel = channel
        self._open = 0

    async def relay(self, path: str, headers: Headers, context: Any) -> None:
        if self._open >= limits.CONNECTIONS:
            raise Overloaded(f"milvus-queue is overloaded: {self._open} streams are open")
        self._open += 1
        try:
            await self._relay(path, headers, context)
        finally:
            self._open -= 1

    async def _relay(self, path: str, headers: Headers, context: Any) -> None:
        operation = path.rpartition("/")[2][:80]
        call = Call(operation, b"", headers, context.time_remaining())
        await self._calls.await_milvus(call)
        # Only its start is admitted: a stream can stay open for days.
        async with self._admission.admit(0):
            requests = await _requests(context)
            upstream = self._channel.stream(path, requests, context.time_remaining(), call.headers)
        try:
            async for reply in upstream:
                await context.write(reply)
        except AioRpcError as error:
            if error.code() == StatusCode.UNAVAILABLE:
                raise self._advice.no_result(operation, None) from None
            raise from_rpc(error, 0) from error
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise self._advice.degraded(operation, None) from None
        finally:
            upstream.cancel()


async def _requests(context: Any) -> bytes | AsyncIterator[bytes]:
    """The caller's only message if it sends one and ends, and otherwise all as they come.

    If Milvus refuses a stream while a message is going out, gRPC reports INTERNAL in place of the
    refusal, and SDKs retry that for minutes. A lone message goes out with no such risk.
    """
    early: list[bytes] = []
    reading = asyncio.ensure_future(context.read())
    context.add_done_callback(lambda _: reading.cancel())
    await asyncio.wait([reading], timeout=_FIRST_MESSAGE_S)
    if reading.done() and reading.result() is not EOF:
        early.append(reading.result())
        reading = asyncio.ensure_future(context.read())
        await asyncio.wait([reading], timeout=_END_S)
        if reading.done() and reading.result() is EOF:
            return early[0]

    async def as_they_come() -> AsyncIterator[bytes]:
        if early:
            yield early.pop()
        message = await reading
        while message is not EOF:
            yield message
            message = await context.read()

    return as_they_come()
