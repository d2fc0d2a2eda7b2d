"""From a call's items to a record's body, by way of the catalog and Milvus's rules."""

from collections.abc import Callable
from typing import Any, NamedTuple

from milvus_queue.core import ops
from milvus_queue.core.errors import Forbidden, InvalidWrite, UnknownCollection
from milvus_queue.core.ops import DELETE_OPS, Op, Request, Write
from milvus_queue.core.wire import Repack
from milvus_queue.milvus import faults, proto
from milvus_queue.milvus.catalog import Collection
from milvus_queue.milvus.checks import check_shape, check_write
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.milvus.filters.check import check_filter
from milvus_queue.milvus.filters.literals import fill_templates
from milvus_queue.queue.keeper import LOOKUP_TIMEOUT_S, Keeper
from milvus_queue.queue.parts import Parts

ALIAS_FRESH_S = 1.0

Items = tuple[Op, list[Any], bytes | None]
"""An op, its items, and the same items as msgpack if the caller sent them so."""

Decode = Callable[[Collection | None], Items]
"""Gives a call's items. It is asked again if the collection turns out to have changed."""


class Checked(NamedTuple):
    lane: str
    op: Op
    rows: int
    body: bytes


def decode_packed(request: Request, payload: bytes, collection: Collection | None) -> Items:
    """The items of a write from the socket."""
    vectors = collection.schema.float_vectors if collection else ()
    if request.packed != vectors and request.op not in DELETE_OPS:
        raise Repack("the collection has other vector fields", fields=vectors)
    items = ops.unpack_items(payload)
    if request.filter_params and request.op == Op.FILTER_DELETE:
        check_shape(request.op, items)
        return request.op, [fill_templates(items[0], request.filter_params)], None
    return request.op, items, payload


class Checker:
    def __init__(self, parts: Parts, keeper: Keeper, *, has_token: bool) -> None:
        self._parts, self._keeper, self._has_token = parts, keeper, has_token
        self._alias_seen: dict[str, float] = {}

    async def check(self, name: str, request: Request, decode: Decode) -> Checked:
        """Check against the catalog, and before any refusal against Milvus's present schema."""
        parts = self._parts
        collection = parts.catalog.known(name)
        if collection and (collection.lane == name or self._alias_is_fresh(name)):
            try:
                return await self._check_whole(collection, name, request, decode)
            except (InvalidWrite, Unsupported):
                if parts.link.away:
                    raise
        try:
            collection = await self._keeper.look_up(name)
        except Fault as fault:
            if fault.code in faults.NOT_FOUND:
                raise UnknownCollection.at(
                    f"collection not found: Milvus has no {name}; create it first"
                ) from None
            collection = parts.catalog.known(name)
        return await self._check_whole(collection, name, request, decode)

    def _alias_is_fresh(self, name: str) -> bool:
        """An alias can be moved behind the daemon's back, so it is trusted only briefly."""
        now = self._parts.now()
        age_s = now - self._alias_seen.get(name, -ALIAS_FRESH_S)
        if self._parts.link.up and age_s >= ALIAS_FRESH_S:
            self._alias_seen[name] = now
            return False
        return True

    async def _check_whole(
        self, collection: Collection | None, name: str, request: Request, decode: Decode
    ) -> Checked:
        self._require_token()  # before `decode`, whose complaints would hide the cause
        op, items, _ = decoded = decode(collection)
        checked = self.check_items(collection, name, request, decoded)
        if op == Op.FILTER_DELETE:
            await self._check_filter(collection, items[0])
        return checked

    def check_items(
        self, collection: Collection | None, name: str, request: Request, decoded: Items
    ) -> Checked:
        """All that needs no call to Milvus, which is all but a filter's text."""
        self._require_token()
        op, items, packed = decoded
        check_shape(op, items, deeply=collection is None)
        given = op, request.partition, request.namespace, request.field_ops
        if collection:
            schema = collection.schema
            write = Write(*given, collection.id, schema.fingerprint, schema.vectors, items)
            if items and check_write(collection, self._parts.link.server, write):
                packed = None
        elif op in DELETE_OPS:
            write = Write(*given, 0, 0, {}, items)
        else:
            write, packed = Write(*given, 0, 0, {}, [*map(ops.compact_floats, items)]), None
        try:
            body = write.pack(packed)
        except OverflowError:
            raise Unsupported("a write with an integer of more than 64 bits") from None
        return Checked(collection.lane if collection else name, op, len(items), body)

    def _require_token(self) -> None:
        if self._parts.link.server.wants_token and not self._has_token:
            raise Forbidden(
                "Milvus wants a token and the daemon has none, so this write could never be "
                "delivered; set [milvus] token_file and restart the daemon"
            )

    async def _check_filter(self, collection: Collection | None, text: str) -> None:
        """Milvus's verdict stands if it gives one. Otherwise, what can be seen from here."""
        if collection and self._parts.link.up:
            request = collection.request(
                "Query",
                expr=text,
                output_fields=[collection.schema.key],
                query_params=proto.pairs(limit=1),
                consistency_level=proto.common.Eventually,
            )
            try:
                await self._parts.link.call("Query", request, LOOKUP_TIMEOUT_S)
                return
            except Fault as fault:
                if fault.outcome == Outcome.ROW:
                    raise InvalidWrite.at(f"Milvus refuses the filter: {fault.reason}") from None
        check_filter(text, collection.schema if collection else None)
