"""From a REST request to the equivalent gRPC call, and from that call's reply to a response.

    the request                              its gRPC call        the response
    a v2 write or read that is understood    says all of it       the daemon's, or Milvus's own
    anything else                            holds only names     Milvus's own

So a request that the daemon cannot read still waits, and holds others up, as the gRPC call would.
"""

import base64
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote

import msgspec
from multidict import MultiMapping

from milvus_queue.concurrency.signals import now
from milvus_queue.concurrency.workers import Workers
from milvus_queue.core.errors import MilvusAway
from milvus_queue.intake.intake import LARGE_BYTES
from milvus_queue.listeners.rest import reads, routes, writes
from milvus_queue.listeners.rest.body import Body, Form, require
from milvus_queue.listeners.rest.http_relay import HttpRelay
from milvus_queue.listeners.rest.replies import RestError
from milvus_queue.listeners.rest.values import Spelling
from milvus_queue.milvus import privileges, proto
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.channel import Headers
from milvus_queue.milvus.collection import Collection, lane_if_valid
from milvus_queue.milvus.dialect import Feature
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.milvus.fields.scalars import Integer
from milvus_queue.milvus.http import HttpChannel, HttpRequest, HttpResponse
from milvus_queue.milvus.link import Link, decode_reply
from milvus_queue.milvus.proto import Message
from milvus_queue.proxy.call import Call
from milvus_queue.proxy.router import Router

_FORMS: dict[str, type[Form]] = {
    "entities/insert": writes.Insert,
    "entities/upsert": writes.Upsert,
    "entities/delete": writes.Delete,
    "entities/get": reads.Get,
    "entities/query": reads.Query,
    "entities/search": reads.Search,
    "entities/hybrid_search": reads.HybridSearch,
    "entities/advanced_search": reads.HybridSearch,
    "collections/get_stats": reads.CollectionStats,
    "partitions/get_stats": reads.PartitionStats,
    "collections/flush": reads.Flush,
}
_FALSE = ("0", "f", "false")
_NO_REST = (
    "has no REST API, and the daemon itself serves only writes, reads, statistics "
    f"and flush under {routes.V2}. Use a gRPC SDK on this port for"
)


class _GrpcCall(NamedTuple):
    method: str
    request: Message
    spell: Callable[[Message], HttpResponse] | None = None  # None if `request` holds only names
    refusal: RestError | None = None
    integer_keys: bool = False

    def response(self, reply: Message) -> HttpResponse:
        assert self.spell, "only Milvus can serve a call that holds only names"
        return self.spell(reply)


@dataclass(eq=False)
class RestApi:
    _calls: Router
    _link: Link
    _catalog: Catalog
    _workers: Workers
    _http: HttpChannel

    async def admit(self, headers: MultiMapping[str], deadline: float) -> None:
        await self._calls.admit(_call(routes.OTHER, b"", headers, deadline))

    async def answer(self, request: HttpRequest, deadline: float) -> HttpResponse:
        rpc = await self._translate(request, deadline)
        call = _call_of(rpc.method, rpc.request, request, deadline)
        relay = HttpRelay(self._http, request, rpc.method, call.payload)
        relay.refusal, relay.integer_keys = rpc.refusal, rpc.integer_keys
        if rpc.spell:
            relay.by_grpc = partial(self._by_grpc, rpc.method, call.headers)
        if self._link.server.dialect.has_rest:
            call.send = relay.send
        call.received = request.body
        call.opaque, call.size = not rpc.spell, max(call.size, len(request.body))
        try:
            reply = await self._calls.serve(call)
        except MilvusAway as away:
            detail = f" Last, {relay.fault.reason}." if relay.fault else ""
            raise MilvusAway(f"{away}{detail}") from None
        if not (response := relay.response_behind(reply)):
            message = self._successful(rpc.method, reply)
            try:
                response = rpc.response(message)
            except Unsupported:  # it has a field that was added since the schema was cached
                await self._describe(call.database, rpc.request.collection_name, request, deadline)
                response = (await self._translate(request, deadline)).response(message)
        response.headers.extend(call.reply_headers)
        return response

    async def _by_grpc(
        self, method: str, headers: Headers, payload: bytes, timeout_s: float | None
    ) -> bytes:
        return await self._link.send(proto.SERVICE + method, payload, timeout_s, headers)

    def _successful(self, method: str, reply: bytes) -> Message:
        message = decode_reply(method, reply)
        if fault := self._link.fault_in(message):
            assert isinstance(fault.code, int)
            raise RestError(fault.code, proto.status_of(message).reason)
        return message

    async def _translate(self, request: HttpRequest, deadline: float) -> _GrpcCall:
        path, _, query = request.target.partition("?")
        path, dialect = unquote(path), self._link.server.dialect
        method = routes.METHODS.get(path, routes.OTHER)
        is_routed = request.method == "POST" and method != routes.OTHER
        form = _FORMS.get(path.removeprefix(routes.V2)) if is_routed else None
        if not (dialect.has_rest or form):
            raise RestError.no_rest(f"{dialect.name} {_NO_REST} anything else")
        body = Body(request.body if is_routed else msgspec.json.encode(dict(parse_qsl(query))))
        header = request.headers.get("DB-Name") if path.startswith(routes.V2) else None
        database = body.name("dbName") or _text(header or "")
        refusal = None
        try:
            if form:
                return await self._understand(method, form, body, database, request, deadline)
        except RestError as doubt:
            if self._link.away or not dialect.has_rest:  # otherwise Milvus is the judge
                raise
            refusal = RestError(doubt.code, str(doubt))
        except Fault as fault:
            if not privileges.is_denial(fault):  # a caller may write what it may not describe
                raise
        except Unsupported as what:
            refusal = RestError.no_rest(f"{dialect.name} {_NO_REST} {what}")
            if not dialect.has_rest:
                raise refusal from None
        return _GrpcCall(method, routes.names_only(method, database, body), refusal=refusal)

    async def _understand(
        self,
        method: str,
        form: type[Form],
        body: Body,
        database: str,
        request: HttpRequest,
        deadline: float,
    ) -> _GrpcCall:
        """Raises `RestError` or `Unsupported` for a request that no gRPC call could stand for."""
        filled, name = body.fill(form), body.name("collectionName")
        require(collectionName=name)
        catalog, lane = self._catalog, lane_if_valid(database, name)
        spelling = Spelling(
            native=self._link.server.has(Feature.NATIVE_REST),
            int64=request.headers.get("Accept-Type-Allow-Int64", "").lower() not in _FALSE,
        )

        def translate(collection: Collection) -> _GrpcCall:
            message = filled.request(collection, spelling)
            message.db_name = database
            if proto.has_option(method, "collection_name"):  # a flush has a list instead
                message.collection_name = name
            schema = collection.schema
            spell = partial(filled.response, collection=collection, spelling=spelling)
            return _GrpcCall(
                method, message, spell, None, isinstance(schema.fields[schema.key].type, Integer)
            )

        if lane and (known := catalog.known(lane)):
            with suppress(RestError):
                if len(request.body) < LARGE_BYTES:
                    return translate(known)
                return await self._workers.run(partial(translate, known))
        # A refusal must rest on the present schema, and go only to a caller who may see that.
        described = await self._describe(database, name, request, deadline)
        return translate(Collection(lane or name, described))

    async def _describe(
        self, database: str, name: str, request: HttpRequest, deadline: float
    ) -> Message:
        """As the request's caller. The catalog learns the answer too."""
        ask = proto.request_type("DescribeCollection")(db_name=database, collection_name=name)
        describe = _call_of("DescribeCollection", ask, request, deadline)
        return self._successful(describe.method, await self._calls.serve(describe))


def _call(method: str, payload: bytes, headers: MultiMapping[str], deadline: float) -> Call:
    token = [("authorization", authorization_of(headers))]
    return Call(method, payload, token, max(deadline - now(), 0))


def _call_of(method: str, message: Message, request: HttpRequest, deadline: float) -> Call:
    call = _call(method, message.SerializeToString(), request.headers, deadline)
    call.request = message
    return call


def authorization_of(headers: MultiMapping[str]) -> str:
    """The caller's token, as a gRPC SDK would present it. Empty if there is none."""
    given = headers.get("Authorization", "").encode(errors="surrogateescape")
    scheme, _, token = given.partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64encode(base64.b64decode(token, validate=True)).decode()
    return base64.b64encode(token if scheme == b"Bearer" else given).decode()


def _text(header: str) -> str:
    return header.encode(errors="replace").decode()
