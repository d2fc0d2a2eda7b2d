"""What is known of Milvus's collections and aliases, so that writes can be validated while it is
away. It is a cache: whoever needs the truth about a name calls `describe`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial

import msgpack

from milvus_queue.concurrency.tasks import SharedLookup
from milvus_queue.core.checksums import verified, with_checksum
from milvus_queue.core.ops import (
    DEFAULT_DATABASE,
    split_lane,
)
from milvus_queue.milvus import faults
from milvus_queue.milvus.away import unless_away
from milvus_queue.milvus.collection import Collection, lane_if_valid, lanes_in
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.link import Link
from milvus_queue.milvus.proto import Message, common, milvus
from milvus_queue.milvus.refused import RefusedCalls

LOADED = (common.LoadStateLoading, common.LoadStateLoaded)
_NO_INDEX = 700
_CHANGED_NAMES = 1000  # that are told apart; past this, every lookup under way starts again


@dataclass
class DatabaseDetails:
    """What only the answers in an outage need. Milvus may refuse the daemon any of it."""

    listed: bytes = b""  # the ListDatabasesResponse
    described: dict[str, bytes] = field(default_factory=dict)  # each DescribeDatabaseResponse
    with_aliases: list[str] = field(default_factory=list)  # those whose aliases are all here


@dataclass
class Listing:
    """Every name that Milvus shows the daemon."""

    details: DatabaseDetails
    lanes: set[str] = field(default_factory=set)
    databases: list[str] = field(default_factory=list)  # those whose collections are all listed


class Catalog:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.collections: dict[str, Collection] = {}
        self.aliases: dict[str, str] = {}  # an alias's lane, and its collection's
        self.databases: list[str] = []  # those whose collections are all here
        self.details = DatabaseDetails()
        self.to_reload: set[str] = set()  # loaded before an outage, by a server that forgets that
        self.unlisted: set[str] = set()  # cached, but Milvus's latest list left them out
        # Each is told of every name that has come to mean something else, or has gained an alias.
        self.watchers: list[Callable[[str], None]] = []
        self.on_rename: Callable[[str], None] = lambda new_name: None
        self._aliases_of: dict[str, list[str]] = {}
        self._name_of: dict[int, str] = {}  # by collection id
        self._default_database = ""  # a hosted service may have a name of its own for it
        self._changes = 0  # a count, by which a lookup knows those that came after it began
        self._changed_at: dict[str, int] = {}  # by name
        self._all_changed_at = 0
        self._lookups = SharedLookup(self._describe)
        self._refused = RefusedCalls(link)
        link.locks.real = self.real

    def real(self, lane: str) -> str:
        return self.aliases.get(lane, lane)

    def known(self, lane: str) -> Collection | None:
        return self.collections.get(self.aliases.get(lane, lane))

    def names_of(self, lane: str) -> list[str]:
        """A collection's own name, and then its aliases."""
        real = self.real(lane)
        return [real, *self._aliases_of.get(real, ())]

    def probably_exists(self, lane: str) -> bool:
        return lane in self.collections and lane not in self.unlisted

    def announce(self, *lanes: str | None) -> None:
        for lane in filter(None, lanes):
            for watcher in self.watchers:
                watcher(lane)

    def _point(self, alias: str, real: str | None) -> None:
        """With None, the name is no alias."""
        if (old := self.aliases.get(alias)) == real:
            return
        if old:
            del self.aliases[alias]
            self._aliases_of[old].remove(alias)
            if not self._aliases_of[old]:
                del self._aliases_of[old]
        if real:
            self.aliases[alias] = real
            self._aliases_of.setdefault(real, []).append(alias)
        self.announce(alias, old, real)

    def _note_aliases(self, collection: Collection, aliases: set[str]) -> None:
        """A list may be out of date, so it never overrules what was learnt of the name itself."""
        for alias in sorted(aliases):
            if not self.known(alias):
                self._point(alias, collection.lane)

    def note_use(self) -> None:
        """A client is at work, and may ask in an outage for what Milvus once refused to say."""
        self._refused.forget_if_old()

    def expect_restart(self) -> None:
        """Milvus may have restarted."""
        if self._link.server.dialect.forgets_loads:
            self.to_reload |= {lane for lane, found in self.collections.items() if found.loaded}

    def summary(self, lane: str) -> object:
        """Differs whenever what is kept for `lane` does."""
        found = self.known(lane)
        return found and (found.described, *found.details)

    def outdate(self, lanes: Sequence[str] = ()) -> None:
        """These collections have changed or, with none named, any may have.

        So no answer about them that is already on its way can be believed.
        """
        self._changes += 1
        self._changed_at |= dict.fromkeys([*lanes, *map(self.real, lanes)], self._changes)
        if not lanes or len(self._changed_at) > _CHANGED_NAMES:
            self._all_changed_at, self._changed_at = self._changes, {}

    def _is_unchanged(self, lane: str, since: int) -> bool:
        changed_at = (self._changed_at.get(name, 0) for name in self.names_of(lane))
        return max(self._all_changed_at, *changed_at) <= since

    def remove(self, lanes: Iterable[str]) -> None:
        """Milvus has just dropped these names, or given them another meaning."""
        self.outdate()
        self._link.locks.forget_opened()
        for lane in lanes:
            self._forget(lane)

    def _forget(self, lane: str) -> None:
        self._forget_collection(lane)
        self._point(lane, None)

    def _forget_collection(self, lane: str) -> None:
        if gone := self.collections.pop(lane, None):
            self._name_of.pop(gone.id, None)
        self.to_reload.discard(lane)
        self.unlisted.discard(lane)
        for alias in [*self._aliases_of.get(lane, ())]:
            self._point(alias, None)

    async def describe(self, lane: str) -> Collection:
        """Ask Milvus which collection a name means now, and cache the answer. Raises `Fault`."""
        return await self._lookups(lane)

    async def _describe(self, lane: str) -> Collection:
        database, name = split_lane(lane)
        request = milvus.DescribeCollectionRequest(db_name=database, collection_name=name)
        while True:
            since = self._changes
            try:
                described = await self._call("DescribeCollection", request)
                if self._is_unchanged(lane, since):
                    collection = self._keep(lane, described)
                    self._note_aliases(collection, collection.aliases)
                    return collection
            except Fault as fault:
                if fault.code not in faults.NOT_FOUND:
                    raise
                if self._is_unchanged(lane, since):
                    self._forget(lane)
                    raise

    def _keep(self, lane: str, described: Message) -> Collection:
        described.ClearField("request_time")
        database, name = split_lane(lane)
        # Milvus echoes an alias as `collection_name`, and gives the real name in the schema.
        if database == DEFAULT_DATABASE:
            self._default_database = described.db_name
        real = self._lane_of(database, described.schema.name or name)
        if not real or not any(field.is_primary_key for field in described.schema.fields):
            why = f"{lane} has no primary key, or a name that full Milvus would refuse"
            raise Fault(Outcome.NOT_NOW, why, unapplied=True)
        self._point(real, None)
        if real != lane:
            self._forget_collection(lane)
            self._point(lane, real)
        self.unlisted.discard(real)
        old = self.collections.get(real)
        described.collection_name = split_lane(real)[1]
        if old and old.described == described:
            return old
        if old and old.id == described.collectionID:
            self.collections[real] = Collection(real, described, *old.details)
        else:
            self._add(Collection(real, described))
        return self.collections[real]

    def _lane_of(self, database: str, name: str) -> str | None:
        return lane_if_valid("" if database == self._default_database else database, name)

    def _add(self, collection: Collection) -> None:
        """A collection has one name, so finding its id under another shows that it was renamed."""
        lane = collection.lane
        if replaced := self.collections.get(lane):
            self._name_of.pop(replaced.id, None)
        if old_name := self._name_of.get(collection.id):
            self._forget_collection(old_name)
        self.collections[lane] = collection
        if collection.id:
            self._name_of[collection.id] = lane
        if old_name or replaced:
            self.on_rename(lane)
        self.announce(lane)

    async def aliases_of(self, collection: Collection) -> set[str]:
        """As Milvus lists them, for a collection that has just been described. Raises `Fault`."""
        if self._link.server.dialect.describes_aliases:
            return collection.aliases
        listed = await self._ask_of(collection, "ListAliases")
        aliases = lanes_in(collection.database, listed.aliases if listed else ())
        self._note_aliases(collection, aliases)
        return aliases

    async def name_of(self, database: str, collection_id: int) -> str | None:
        """What Milvus calls the collection with this id now, if it has it. Raises `Fault`."""
        request = milvus.DescribeCollectionRequest(db_name=database, collectionID=collection_id)
        try:
            described = await self._call("DescribeCollection", request)
        except Fault as fault:
            if fault.transport or fault.code == faults.RATE_LIMIT:
                raise
            return None
        return self._lane_of(described.db_name or database, described.schema.name)

    def cached_name_of(self, collection_id: int) -> str | None:
        return self._name_of.get(collection_id)

    async def refresh(self, lane: str, *, quick: bool = False) -> Collection:
        """Fetch all that a client may ask of a collection in an outage. Raises `Fault`.

        With `quick`, an unchanged collection keeps the indexes that are known. A server may count
        every row to describe them.
        """
        self._refused.forget()  # someone is waiting for the truth, which is not so in a sweep
        return await self._refresh(lane, quick=quick)

    async def _refresh(self, lane: str, *, quick: bool = False) -> Collection:
        while True:
            since, before = self._changes, self.known(lane)
            collection = await self.describe(lane)
            ask = partial(self._ask_of, collection)
            keeps_indexes = quick and collection is before and collection.indexes
            partitions = await ask("ShowPartitions")
            indexes = None if keeps_indexes else await ask("DescribeIndex")
            load = await ask("GetLoadState")
            released = await self._released(collection, partitions, load)
            if self._is_unchanged(lane, since):
                break
        collection = self.collections.get(collection.lane, collection)
        if partitions:
            collection.partitions = list(partitions.partition_names)
            collection.partition_details = partitions.SerializeToString()
        if indexes is not None:
            collection.indexes = indexes.SerializeToString()
        if load:
            collection.loaded = load.state in LOADED or collection.lane in self.to_reload
            collection.released = collection.released if released is None else released
            collection.unloaded = collection.unloaded if collection.loaded else []
        return collection

    async def _released(
        self, collection: Collection, partitions: Message | None, load: Message | None
    ) -> list[str] | None:
        """None if Milvus does not say. A collection counts as loaded if any partition is."""
        names = partitions.partition_names if partitions else ()
        if (
            len(names) < 2
            or collection.schema.partition_key
            or not load
            or load.state not in LOADED
        ):
            return []
        request = collection.request("ShowPartitions", type=milvus.InMemory)
        shown = await self._optional("ShowPartitions", request)
        return shown and sorted(set(names).difference(shown.partition_names))

    async def _call(self, method: str, request: Message) -> Message:
        link = self._link
        return await unless_away(link, partial(link.call, method, request, link.timeout_s))

    async def _ask_of(self, collection: Collection, method: str) -> Message:
        lasting = () if collection.loaded else (_NO_INDEX,)  # loading takes an index
        return await self._optional(method, collection.request(method), *lasting)

    async def _optional(self, method: str, request: Message, *lasting: int) -> Message | None:
        """None for a refusal: a token may be allowed to write and little else."""
        key = method, request.SerializeToString()
        call = partial(self._link.call, method, request, self._link.timeout_s)
        try:
            return await self._refused.unless_refused(key, call, *lasting)
        except Fault as fault:
            if fault.transport:
                raise
            return milvus.DescribeIndexResponse() if fault.code == _NO_INDEX else None

    async def list_names(self) -> Listing:
        """Raises `Fault` if Milvus goes away."""
        cached = {*self.collections}
        listed = await self._optional("ListDatabases", milvus.ListDatabasesRequest())
        found = Listing(details=DatabaseDetails(listed.SerializeToString() if listed else b""))
        for database in listed.db_names if listed else [DEFAULT_DATABASE]:
            request = milvus.ShowCollectionsRequest(db_name=database)
            if shown := await self._optional("ShowCollections", request):
                found.lanes |= lanes_in(database, shown.collection_names)
                found.databases.append(database)
            request = milvus.ListAliasesRequest(db_name=database)
            if shown := await self._optional("ListAliases", request):
                found.lanes |= lanes_in(database, shown.aliases)
                found.details.with_aliases.append(database)
            request = milvus.DescribeDatabaseRequest(db_name=database)
            if described := await self._optional("DescribeDatabase", request):
                found.details.described[database] = described.SerializeToString()
        self.unlisted = {n for n in cached - found.lanes if split_lane(n)[0] in found.databases}
        return found

    async def refresh_listed(self, listing: Listing) -> None:
        await self.refresh_each(sorted(listing.lanes))
        self.databases, self.details = listing.databases, listing.details

    async def refresh_each(self, lanes: Iterable[str]) -> None:
        """Raises `Fault` only if Milvus goes away."""
        for lane in lanes:
            try:
                await self._refused.unless_refused(lane, partial(self._refresh, lane))
            except Fault as fault:
                if fault.transport:
                    raise

    def dump(self, target: str) -> bytes:
        collections = [
            (c.lane, c.described.SerializeToString(), *c.details) for c in self.collections.values()
        ]
        saved = target, self._link.server.greeting, collections, self.aliases, self.databases
        return with_checksum(msgpack.packb((*saved, astuple(self.details))))

    def load(self, dumped: bytes, target: str) -> None:
        """Take back a dump, unless it is of another Milvus. Raises ValueError if it is damaged."""
        packed = verified(dumped)
        # Release 0.1.0 kept no details of databases or partitions.
        saved_for, server, collections, aliases, databases, *more = msgpack.unpackb(packed)
        if saved_for == target:
            self._link.server.greeting = server
            self.databases = databases
            self.details = DatabaseDetails(*more[0]) if more else DatabaseDetails()
            for alias, real in aliases.items():
                self._point(alias, real)
            for lane, described, *details in collections:
                parsed = milvus.DescribeCollectionResponse.FromString(described)
                self._add(Collection(lane, parsed, *details))
            self.expect_restart()
