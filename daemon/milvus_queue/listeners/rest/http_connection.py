"""One HTTP/1.1 connection: aiohttp's protocol, with limits on headers and a rule for half-closing.

A caller that stops sending may still be reading, or may have given up, and TCP shows both alike.
An end that comes straight after a whole request is taken for a half-close, and gets its reply.
A later one is taken for a hang-up, so that a held call does not run after its caller has left.
"""

import asyncio
import logging
from http import HTTPStatus

from aiohttp import StreamReader, web
from aiohttp.streams import EMPTY_PAYLOAD

from milvus_queue.core import limits

_HEADERS_S = 5.0  # as in Milvus
_HEADER_COUNT = 1024
# Counted in ticks, since a clock would run on while the loop is too busy to notice the end.
_HALF_CLOSE_TICKS, _TICK_S = 3, 0.1
# aiohttp logs each malformed request with a traceback that quotes it, token and all.
_SILENT = logging.Logger("aiohttp", logging.CRITICAL + 1)


class HttpConnection(web.RequestHandler):
    def __init__(self, server: web.Server, loop: asyncio.AbstractEventLoop) -> None:
        most = 2 * limits.HEADER_BYTES  # aiohttp has no limit on the total, so ours comes first
        super().__init__(
            server,
            loop=loop,
            logger=_SILENT,
            access_log=_SILENT,
            max_line_size=most,
            max_field_size=most,
            max_headers=_HEADER_COUNT,
        )
        self._body: StreamReader = EMPTY_PAYLOAD
        self._header_bytes = 0
        self._timer: asyncio.TimerHandle | None = None  # for the headers, then for a half-close
        self._in_request = self._kept_waiting = self._half_closed = self._leaving = False

    def data_received(self, data: bytes) -> None:
        if not (self._in_request or self._timer) and data.strip():
            self._timer = self._loop.call_later(
                _HEADERS_S, self._refuse, HTTPStatus.REQUEST_TIMEOUT
            )
        before = self._request_count, self._body.total_bytes
        super().data_received(data)
        # Bytes that neither complete a request's headers nor add to its body: headers or trailers.
        progress = before != (self._request_count, self._body.total_bytes)
        self._header_bytes = 0 if progress else self._header_bytes + len(data)
        if self._header_bytes > limits.HEADER_BYTES:
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)

    def _refuse(self, status: HTTPStatus) -> None:
        head = f"HTTP/1.1 {status} {status.phrase}\r\nConnection: close\r\n\r\n"
        rule = f"send at most {limits.HEADER_BYTES >> 20} MiB of headers, within {_HEADERS_S:g} s"
        if self.transport:
            self.transport.write(f"{head}milvus-queue: {rule}\n".encode())
        self.force_close()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Whether to stay open for the reply, which the event loop cannot do under TLS."""
        owes_reply = bool(self._in_request or self._timer or self._messages)
        plain = self.transport is not None and not self.transport.get_extra_info("sslcontext")
        self._half_closed = owes_reply and plain and self._body.is_eof() and not self._kept_waiting
        return self._half_closed

    def begin_request(self, body: StreamReader) -> None:
        self._stop_timer()
        self._in_request, self._body = True, body

    def await_half_close(self, ticks: int = _HALF_CLOSE_TICKS) -> None:
        """For when the caller starts to wait for the daemon."""
        self._kept_waiting |= not ticks
        if ticks:
            self._timer = self._loop.call_later(_TICK_S, self.await_half_close, ticks - 1)

    def await_body(self) -> None:
        """The time that the body takes is the caller's own. One that has sent none of it, as with
        `Expect: 100-continue`, cannot have given up on a whole request yet.
        """
        self._stop_timer()
        self._kept_waiting &= self._body.total_bytes > 0 or self._body.is_eof()

    def end_request(self) -> bool:
        """Whether the connection must close after the reply."""
        self._stop_timer()
        self._in_request = self._kept_waiting = False
        spent = self._half_closed and not self._messages
        return self._leaving or spent or not self._body.is_eof()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def ask_to_reconnect(self) -> None:
        self._leaving = True
