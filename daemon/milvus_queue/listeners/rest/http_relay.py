"""Sending one REST request on to Milvus, when the queue says that its turn has come.

The queue speaks Milvus's gRPC messages. So it is given a stub of the gRPC reply, which holds the
outcome, and the caller is given Milvus's HTTP response, byte for byte.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import msgspec
from grpc import StatusCode

from milvus_queue.listeners.rest import replies
from milvus_queue.listeners.rest.replies import RestError
from milvus_queue.listeners.rest.routes import V2
from milvus_queue.milvus import methods, proto
from milvus_queue.milvus.dialect import UNTYPED
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.http import HttpChannel, HttpRequest, HttpResponse, NoRest
from milvus_queue.milvus.proto import common

ByGrpc = Callable[[bytes, float | None], Awaitable[bytes]]

_SUCCESS = (0, 200)  # REST v1 and the first v2 releases say 200
_REFUSED_BY_REST = range(1800, 1900)  # before anything was done
_GATEWAY_ERRORS = (502, 503, 504)
_CONSISTENCY = ("consistency_level", "use_default_consistency", "guarantee_timestamp")


class _Outcome(msgspec.Struct):
    code: int
    message: str = ""
    data: msgspec.Raw = msgspec.Raw(b"null")


class _Ids(msgspec.Struct, rename="camel"):
    insert_ids: list[int | str] = []
    upsert_ids: list[int | str] = []


class HttpRelay:
    def __init__(
        self, http: HttpChannel, request: HttpRequest, method: str, payload: bytes
    ) -> None:
        self._http, self._request, self._method, self._payload = http, request, method, payload
        self.by_grpc: ByGrpc | None = None  # set if the gRPC call says all that the request does
        self.refusal: RestError | None = None  # the daemon's verdict, for a Milvus with no REST
        self.integer_keys = False
        self.fault: Fault | None = None  # why the latest attempt got no response
        self._stub: bytes | None = None
        self._response: HttpResponse | None = None

    def response_behind(self, reply: bytes) -> HttpResponse | None:
        """None if the reply is a real one: from the journal, the daemon's own reads, or gRPC."""
        return self._response if reply is self._stub else None

    async def send(self, payload: bytes, timeout_s: float | None) -> bytes:
        """A `Send`. `payload` may have been changed by the queue."""
        request = self._request if payload == self._payload else self._changed(payload)
        if request is None and self.by_grpc:
            return await self.by_grpc(payload, timeout_s)
        try:
            response = await self._http.send(request or self._request, timeout_s)
            outcome = _outcome(response)
        except NoRest as absent:
            if self.by_grpc:
                return await self.by_grpc(payload, timeout_s)
            refusal = self.refusal or RestError.no_rest(str(absent))
            return self._stub_for(refusal.response(), _Outcome(replies.INVALID, str(refusal)))
        except Fault as fault:
            if self.by_grpc and fault.unapplied:
                return await self.by_grpc(payload, timeout_s)
            self.fault = fault
            raise
        if response.status == HTTPStatus.NOT_FOUND:  # Milvus has had REST v2 since 2.4
            if self.by_grpc:
                return await self.by_grpc(payload, timeout_s)
            response = self.refusal.response() if self.refusal else response
        return self._stub_for(response, outcome)

    def _changed(self, payload: bytes) -> HttpRequest | None:
        """The request with the payload's new consistency. None if REST cannot say what changed."""
        if self._method not in methods.READS or not self._request.target.startswith(V2):
            return None
        before, after = map(proto.request_type(self._method).FromString, (self._payload, payload))
        # REST cannot name a timestamp, and only Strong is sure to cover one.
        level = b'"Bounded"' if after.consistency_level == common.Bounded else b'"Strong"'
        for field in _CONSISTENCY:
            before.ClearField(field)
            after.ClearField(field)
        with suppress(ValueError, RecursionError):
            if before == after:
                given = msgspec.json.decode(self._request.body, type=dict[str, msgspec.Raw])
                body = {k: v for k, v in given.items() if k.lower() != "consistencylevel"}
                body["consistencyLevel"] = msgspec.Raw(level)
                return self._request._replace(body=msgspec.json.encode(body))
        return None

    def _stub_for(self, response: HttpResponse, outcome: _Outcome) -> bytes:
        stub = proto.reply_type(self._method)()
        status = proto.status_of(stub)
        status.reason = outcome.message[:1000] or "answered by REST"
        if outcome.code not in _SUCCESS:
            refused = outcome.code in _REFUSED_BY_REST or not 0 < outcome.code <= UNTYPED
            status.code = replies.INVALID if refused else outcome.code
        elif self._method in ("Insert", "Upsert"):
            with suppress(ValueError):  # the history keeps the keys that Milvus made
                self._add_ids(stub.IDs, msgspec.json.decode(outcome.data, type=_Ids))
        self._response, self._stub = response, stub.SerializeToString()
        return bytes(self._stub)

    def _add_ids(self, into: Any, given: _Ids) -> None:
        ids = given.insert_ids or given.upsert_ids
        if self.integer_keys:
            into.int_id.data.extend(map(int, ids))
        else:
            into.str_id.data.extend(map(str, ids))


def _outcome(response: HttpResponse) -> _Outcome:
    """Raises `Fault` if the response is a gateway's, and says that Milvus is not there."""
    reason = f"HTTP {response.status}"
    if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return _Outcome(replies.INVALID, reason)
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(response.body, type=_Outcome)
    if response.status in _GATEWAY_ERRORS:
        raise Fault(Outcome.TIMED_OUT, f"{reason} from a gateway", code=StatusCode.UNAVAILABLE)
    may_land = (
        response.status in (HTTPStatus.OK, HTTPStatus.REQUEST_TIMEOUT) or response.status >= 500
    )
    return _Outcome(replies.TIMED_OUT if may_land else replies.INVALID, reason)
