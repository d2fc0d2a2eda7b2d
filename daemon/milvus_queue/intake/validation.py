"""The door: from a call's items to a record's body, by way of the catalog and Milvus's rules."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from milvus_queue.concurrency.signals import now
from milvus_queue.core import ops
from milvus_queue.core.errors import Forbidden, InvalidWrite, UnknownCollection
from milvus_queue.core.ops import DELETE_OPS, ITEMLESS_OPS, Op, Request, Write
from milvus_queue.core.wire import Repack
from milvus_queue.milvus import faults, writes
from milvus_queue.milvus.catalog import Catalog, Collection
from milvus_queue.milvus.checks import check_shape, check_write
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.milvus.filters.check import check_filter
from milvus_queue.milvus.filters.literals import fill_templates
from milvus_queue.milvus.link import Link
from milvus_queue.milvus.refresher import LOOKUP_TIMEOUT_S, Refresher

ALIAS_FRESH_S = 1.0
# Milvus's rules for these concern each item by itself, so many writes can be checked as one.
_CHECKED_ITEM_BY_ITEM = frozenset({Op.UPSERT, Op.INSERT, Op.UPDATE, Op.DELETE})


class Decoded(NamedTuple):
    op: Op
    items: list[Any]
    packed: bytes | None = None  # the same items as msgpack, if the caller sent them so


Decode = Callable[[Collection | None], Decoded]
"""Gives a call's items. It is asked again if the collection turns out to have changed."""


def decode_packed(request: Request, payload: bytes, collection: Collection | None) -> Decoded:
    """The items of a write from the socket."""
    if request.op in ITEMLESS_OPS:
        raise InvalidWrite.at(f"a {request.op.word} cannot be queued; send it through the port")
    vectors = collection.schema.float_vectors if collection else ()
    if request.packed != vectors and request.op not in DELETE_OPS:
        kinds = collection.schema.kinds if collection else None
        raise Repack("the collection has other vector fields", fields=vectors, kinds=kinds)
    items = ops.unpack_items(payload)
    if request.filter_params and request.op == Op.FILTER_DELETE:
        check_shape(request.op, items)
        return Decoded(request.op, [fill_templates(items[0], request.filter_params)])
    return Decoded(request.op, items, payload)


def write_of(collection: Collection | None, request: Request, op: Op, items: list[Any]) -> Write:
    options = op, request.partition, request.namespace, request.field_ops
    if collection is None:
        return Write(*options, 0, 0, {}, items)
    schema = collection.schema
    return Write(*options, collection.id, schema.fingerprint, schema.vectors, items)


def body_of(write: Write, packed: bytes | None) -> bytes:
    try:
        return write.pack(packed)
    except OverflowError:
        raise Unsupported("a write with an integer of more than 64 bits") from None


class Validator:
    def __init__(
        self, link: Link, catalog: Catalog, refresher: Refresher, *, has_token: bool
    ) -> None:
        self._link, self._catalog, self._refresher = link, catalog, refresher
        self._has_token = has_token
        self._alias_seen: dict[str, float] = {}

    def should_look_up(self, name: str) -> bool:
        """An alias can be moved behind the daemon's back, so it is trusted only briefly."""
        if name in self._catalog.collections or self._link.away:
            return False
        if name in self._catalog.aliases:
            if not self._link.up or now() < self._alias_seen.get(name, 0):
                return False
            self._alias_seen[name] = now() + ALIAS_FRESH_S
        return True

    async def look_up(self, name: str) -> None:
        """Bring the catalog up to date, if Milvus answers. Raises `UnknownCollection`."""
        try:
            await self._refresher.look_up(name)
        except Fault as fault:
            if fault.code in faults.NOT_FOUND:
                raise UnknownCollection.at(
                    f"collection not found: Milvus has no {name}; create it first"
                ) from None

    def require_token(self) -> None:
        if self._link.server.wants_token and not self._has_token:
            raise Forbidden(
                "Milvus wants a token and the daemon has none, so this write could never be "
                "delivered; set [milvus] token_file and restart the daemon"
            )

    def check(self, collection: Collection | None, write: Write) -> bool:
        """All that needs no call to Milvus. Returns whether it has changed the items."""
        check_shape(write.op, write.items, deeply=collection is None)
        if collection:
            return bool(write.items) and check_write(collection, self._link.server, write)
        if write.op not in DELETE_OPS:
            write.items[:] = map(ops.compact_floats, write.items)
        return write.op not in DELETE_OPS

    def can_check_together(self, collection: Collection | None, write: Write) -> bool:
        plain = write.op in _CHECKED_ITEM_BY_ITEM and not write.field_ops
        return plain and collection is not None and not collection.schema.auto_id

    def all_sound(self, collection: Collection | None, alike: Sequence[Write]) -> bool:
        """Whether each of these writes passes `check` unchanged. If not, their items may have."""
        together = alike[0]._replace(items=[item for write in alike for item in write.items])
        try:
            return not self.check(collection, together)
        except InvalidWrite:
            return False

    async def check_filter(self, collection: Collection | None, write: Write) -> None:
        """Milvus's verdict stands if it gives one. Otherwise, what can be seen from here."""
        [text] = write.items
        if collection and self._link.up:
            fault = await self._trial(collection, write.namespace, text)
            if fault is None:
                return
            # Older servers give no code to a bad filter. If reads work without it, it is the cause.
            if fault.outcome == Outcome.ROW or (
                fault.outcome == Outcome.AMBIGUOUS
                and not await self._trial(collection, write.namespace, "")
                and (again := await self._trial(collection, write.namespace, text))
                and again.may_be_row_fault
            ):
                raise InvalidWrite.at(f"Milvus refuses the filter: {fault.reason}")
        check_filter(text, collection.schema if collection else None)

    async def _trial(
        self, collection: Collection, namespace: str | None, text: str
    ) -> Fault | None:
        try:
            await self._link.call(*writes.trial_call(collection, namespace, text), LOOKUP_TIMEOUT_S)
        except Fault as fault:
            return fault
        return None
