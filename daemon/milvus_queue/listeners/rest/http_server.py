"""HTTP/1.1 on the port: taking whole requests off the network, within limits."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, Protocol

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from multidict import MultiMapping

from milvus_queue.concurrency.signals import Signal
from milvus_queue.core import limits
from milvus_queue.core.errors import Overloaded, QueueError
from milvus_queue.listeners.failures import own_fault
from milvus_queue.listeners.rest import replies
from milvus_queue.listeners.rest.http_connection import HttpConnection
from milvus_queue.listeners.rest.replies import RestError
from milvus_queue.milvus.dialect import UNTYPED
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.http import HttpRequest, HttpResponse

_DEFAULT_TIMEOUT_S = 30.0  # Milvus's own, for a request with no Request-Timeout header
_LONGEST_TIMEOUT_S = 86_400
_STALL_S = 30.0  # a body that has stalled keeps its room from others
_SMALL_BODY_BYTES = 64 << 10
_LARGE_BODIES_BYTES = 4 * limits.CALL_BYTES  # in memory at once; the rest stay with their senders


class Api(Protocol):
    async def admit(self, headers: MultiMapping[str], deadline: float) -> None:
        """Refuse a caller on the headers alone, so that a stranger's body is never read."""

    async def answer(self, request: HttpRequest, deadline: float) -> HttpResponse: ...


class RestServer:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._loop = asyncio.get_running_loop()
        self._server = web.Server(self._handle, handler_cancellation=True)
        self._free_bytes = _LARGE_BODIES_BYTES
        self._freed = Signal()
        self._requests: set[asyncio.Task[Any]] = set()

    def connection(self) -> HttpConnection:
        return HttpConnection(self._server, self._loop)

    @property
    def in_flight(self) -> int:
        return len(self._requests)

    async def stop(self, grace_s: float) -> None:
        """A request that is still waiting is told so, since HTTP clients do not retry a reset."""
        if requests := list(self._requests):
            for request in requests:
                request.cancel()
            await asyncio.wait(requests, timeout=grace_s)
        await self._server.shutdown(grace_s)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection, task = request.protocol, asyncio.current_task()
        assert isinstance(connection, HttpConnection) and task
        connection.begin_request(request.content)
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)  # aiohttp sends the reply in this task too
        try:
            answer = await self._answer(request, connection)
        except asyncio.CancelledError:
            if request.transport is None:
                raise  # the caller has hung up
            task.uncancel()
            why = "milvus-queue is stopping, and Milvus had not answered; a write may still land"
            answer = RestError(replies.UNAVAILABLE, why, HTTPStatus.SERVICE_UNAVAILABLE).response()
        finally:
            is_last = connection.end_request()
        response = web.Response(status=answer.status, headers=answer.headers, body=answer.body)
        if is_last:
            response.force_close()
        return response

    async def _answer(self, request: web.BaseRequest, connection: HttpConnection) -> HttpResponse:
        try:
            deadline = self._loop.time() + _timeout_s(request.headers)
            _refuse_browsers(request.headers)
            _limit_size(request.content_length or 0)
            connection.await_half_close()
            await self._api.admit(request.headers, deadline)
            connection.await_body()
            async with self._body(request, deadline) as body:
                connection.await_half_close()
                target = request.rel_url.raw_path_qs
                whole = HttpRequest(request.method, target, request.headers, body)
                return await self._api.answer(whole, deadline)
        except RestError as refusal:
            return refusal.response()
        except (QueueError, Fault) as error:
            return RestError.of(error).response()
        except Exception as error:
            return RestError.of(own_fault(error, request.path)).response()

    @asynccontextmanager
    async def _body(self, request: web.BaseRequest, deadline: float) -> AsyncIterator[bytes]:
        """Room for all of a large body is taken at once, or several half-read ones could jam."""
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks, size, reserved = [], 0, 0
        try:
            while chunk := await self._read(request, deadline):
                chunks.append(chunk)
                size += len(chunk)
                _limit_size(size)
                if size > _SMALL_BODY_BYTES and not reserved:
                    compressed = hdrs.CONTENT_ENCODING in request.headers
                    wanted = (not compressed and request.content_length) or limits.CALL_BYTES
                    await self._reserve(wanted, deadline)
                    reserved = wanted
            if reserved > size:
                self._release(reserved - size)
                reserved = size
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._release(reserved)

    async def _read(self, request: web.BaseRequest, deadline: float) -> bytes:
        try:
            async with asyncio.timeout_at(min(self._loop.time() + _STALL_S, deadline)):
                return await request.content.readany()
        except TimeoutError:
            why = "the request's body did not arrive in time, so nothing was done"
            raise RestError(replies.TIMED_OUT, why, HTTPStatus.REQUEST_TIMEOUT) from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            why = "the request's body is cut short, or is not in the encoding that it states"
            raise RestError(replies.NOT_JSON, why, HTTPStatus.BAD_REQUEST) from None

    async def _reserve(self, size: int, deadline: float) -> None:
        wait_s = deadline - self._loop.time()
        if not await self._freed.until(lambda: self._free_bytes >= size, wait_s):
            raise Overloaded("milvus-queue is overloaded with large REST requests; try again soon")
        self._free_bytes -= size

    def _release(self, size: int) -> None:
        if size:
            self._free_bytes += size
            self._freed.fire()


def _timeout_s(headers: MultiMapping[str]) -> float:
    try:
        seconds = int(headers.get("Request-Timeout", ""))
    except ValueError:
        return _DEFAULT_TIMEOUT_S
    return min(seconds, _LONGEST_TIMEOUT_S) if seconds > 0 else _DEFAULT_TIMEOUT_S


def _refuse_browsers(headers: MultiMapping[str]) -> None:
    """Any web page can make a browser POST to loopback, and the browser then adds this header."""
    if hdrs.ORIGIN in headers:
        why = "milvus-queue refuses requests from web pages; send this with no Origin header"
        raise RestError(UNTYPED, why, HTTPStatus.FORBIDDEN)


def _limit_size(size: int) -> None:
    if size > limits.CALL_BYTES:
        why = f"the body is over {limits.CALL_BYTES >> 20} MiB; send fewer rows in each request"
        raise RestError(replies.TOO_LARGE, why, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
