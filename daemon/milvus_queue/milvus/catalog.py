"""What is known of Milvus's collections, so that writes can be checked while it is away."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgpack
from xxhash import xxh3_64_digest

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.core.fold import Scope
from milvus_queue.core.ops import (
    DEFAULT_DATABASE,
    DEFAULT_PARTITION,
    DELETE_OPS,
    Write,
    lane_of,
    split_lane,
)
from milvus_queue.milvus import faults, proto
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.link import Link
from milvus_queue.milvus.proto import Message, common, milvus
from milvus_queue.milvus.schema import Schema

_LOADED = (common.LoadStateLoading, common.LoadStateLoaded)
_NO_INDEX = 700


def lane_if_valid(database: str, name: str) -> str | None:
    """Lite takes names that full Milvus refuses. The queue keeps no lane for those."""
    try:
        return lane_of(database, name)
    except InvalidWrite:
        return None


@dataclass(eq=False)
class Collection:
    lane: str
    described: Message  # its DescribeCollectionResponse
    partitions: list[str] = field(default_factory=lambda: [DEFAULT_PARTITION])
    indexes: bytes = b""  # its DescribeIndexResponse
    loaded: bool = False

    def __post_init__(self) -> None:
        self.database, self.name = split_lane(self.lane)
        self.id: int = self.described.collectionID
        self.schema = Schema(self.described)

    def may_have_partition(self, name: str) -> bool:
        """The list is short if Milvus would not give it, as for a token that may only write."""
        return name in self.partitions or self.described.num_partitions > len(self.partitions)

    def is_described_by(self, reply: Message) -> bool:
        """Whether a DescribeCollectionResponse shows this collection, with nothing changed."""
        parts = ("collectionID", "update_timestamp", "schema", "properties", "num_partitions")
        return all(getattr(reply, part) == getattr(self.described, part) for part in parts)

    def request(self, method: str, **fields: Any) -> Message:
        return proto.request_type(method)(
            db_name=self.database, collection_name=self.name, **fields
        )

    def scope(self, write: Write) -> Scope:
        """With no partition named, a delete covers them all and a row goes to the default one."""
        several = self.described.num_partitions != 1 or len(self.partitions) > 1
        if several and not self.schema.partition_key:
            fallback = "" if write.op in DELETE_OPS else DEFAULT_PARTITION
            return Scope(write.partition or fallback, write.namespace)
        return Scope(
            "" if write.partition == DEFAULT_PARTITION else write.partition, write.namespace
        )


class Catalog:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.collections: dict[str, Collection] = {}
        self.aliases: dict[str, str] = {}  # lane to lane
        self.databases: list[str] = []  # those whose collections are all here
        # After an outage, a collection that Milvus has not loaded yet still counts as loaded.
        self.reloading = True
        self._epoch = 0

    def real(self, lane: str) -> str:
        return self.aliases.get(lane, lane)

    def known(self, lane: str) -> Collection | None:
        return self.collections.get(self.aliases.get(lane, lane))

    def summary(self, lane: str) -> object:
        """Differs whenever what is kept for `lane` does."""
        found = self.known(lane)
        return found and (found.described, found.partitions, found.indexes, found.loaded)

    def outdate(self, gone: Iterable[str] = ()) -> None:
        """Milvus has changed, so no answer that is already on its way can be believed."""
        self._epoch += 1
        for lane in gone:
            self._forget(lane)
            self._link.opener.forget()

    def _forget(self, lane: str) -> None:
        self.collections.pop(lane, None)
        self.aliases = {
            name: real for name, real in self.aliases.items() if lane not in (name, real)
        }

    async def describe(self, lane: str, timeout_s: float) -> Collection:
        """Fetch the schema of a collection, or of the one behind an alias. Raises `Fault`."""
        database, name = split_lane(lane)
        request = milvus.DescribeCollectionRequest(db_name=database, collection_name=name)
        while True:
            epoch = self._epoch
            try:
                described = await self._link.call("DescribeCollection", request, timeout_s)
                if epoch == self._epoch:
                    return self._keep(lane, described)
            except Fault as fault:
                if fault.code not in faults.NOT_FOUND:
                    raise
                if epoch == self._epoch:
                    self._forget(lane)
                    raise

    def _keep(self, lane: str, described: Message) -> Collection:
        described.ClearField("request_time")
        database, name = split_lane(lane)
        # Milvus echoes an alias as `collection_name`, and gives the real name in the schema.
        real = lane_if_valid(database, described.schema.name or name)
        if not real or not any(field.is_primary_key for field in described.schema.fields):
            why = f"{lane} has no primary key, or a name that full Milvus would refuse"
            raise Fault(Outcome.NOT_NOW, why, unapplied=True)
        self.aliases.pop(real, None)
        if real != lane:
            self.collections.pop(lane, None)
            self.aliases[lane] = real
        old = self.collections.get(real)
        described.collection_name = split_lane(real)[1]
        if old and old.described == described:
            return old
        same = old and old.id == described.collectionID
        details = (old.partitions, old.indexes, old.loaded) if old and same else ()
        self.collections[real] = Collection(real, described, *details)
        return self.collections[real]

    async def refresh(self, lane: str, timeout_s: float) -> Collection:
        """Fetch all that a client may ask of a collection in an outage. Raises `Fault`."""
        while True:
            epoch = self._epoch
            collection = await self.describe(lane, timeout_s)
            partitions, indexes, load = [
                await self._optional(method, collection.request(method), timeout_s)
                for method in ("ShowPartitions", "DescribeIndex", "GetLoadState")
            ]
            if epoch == self._epoch:
                break
        collection = self.collections.get(collection.lane, collection)
        if partitions:
            collection.partitions = list(partitions.partition_names)
        if indexes is not None:
            collection.indexes = indexes.SerializeToString()
        if load:
            collection.loaded = load.state in _LOADED or (collection.loaded and self.reloading)
        return collection

    async def _optional(self, method: str, request: Message, timeout_s: float) -> Message | None:
        """None for a refusal: a token may be allowed to write and little else."""
        try:
            return await self._link.call(method, request, timeout_s)
        except Fault as fault:
            if fault.transport:
                raise
            return milvus.DescribeIndexResponse() if fault.code == _NO_INDEX else None

    async def sweep(self, timeout_s: float) -> None:
        """Refresh everything that Milvus lists. Raises `Fault` if it goes away."""
        listed = await self._optional("ListDatabases", milvus.ListDatabasesRequest(), timeout_s)
        lanes: set[str | None] = {*self.collections, *self.aliases}
        complete = []
        for database in listed.db_names if listed else [DEFAULT_DATABASE]:
            request = milvus.ShowCollectionsRequest(db_name=database)
            if shown := await self._optional("ShowCollections", request, timeout_s):
                lanes.update(lane_if_valid(database, name) for name in shown.collection_names)
                complete.append(database)
            request = milvus.ListAliasesRequest(db_name=database)
            if shown := await self._optional("ListAliases", request, timeout_s):
                lanes.update(lane_if_valid(database, name) for name in shown.aliases)
        for lane in sorted(filter(None, lanes)):
            try:
                await self.refresh(lane, timeout_s)
            except Fault as fault:
                if fault.transport:
                    raise
        self.databases = complete

    def dump(self, target: str) -> bytes:
        collections = [
            (c.lane, c.described.SerializeToString(), c.partitions, c.indexes, c.loaded)
            for c in self.collections.values()
        ]
        saved = target, self._link.server.said, collections, self.aliases, self.databases
        packed: bytes = msgpack.packb(saved)
        return xxh3_64_digest(packed) + packed

    def load(self, dumped: bytes, target: str) -> None:
        """Take back a dump, unless it is of another Milvus. Raises ValueError if it is damaged."""
        checksum, packed = dumped[:8], dumped[8:]
        if xxh3_64_digest(packed) != checksum:
            raise ValueError("it fails its checksum")
        saved_for, server, collections, aliases, databases = msgpack.unpackb(packed)
        if saved_for == target:
            self._link.server.said = server
            self.aliases, self.databases = aliases, databases
            for lane, described, *details in collections:
                parsed = milvus.DescribeCollectionResponse.FromString(described)
                self.collections[lane] = Collection(lane, parsed, *details)
