"""What the port answers from the catalog in an outage: enough for a client to start and write."""

from collections.abc import Callable

from milvus_queue.core.ops import split_lane
from milvus_queue.milvus import proto
from milvus_queue.milvus.catalog import Catalog, Collection
from milvus_queue.milvus.proto import Message, common, milvus
from milvus_queue.milvus.server import Server


def _indexes(collection: Collection, request: Message) -> Message | None:
    known = milvus.DescribeIndexResponse.FromString(collection.indexes).index_descriptions
    found = [
        index
        for index in known
        if request.index_name in ("", index.index_name)
        and request.field_name in ("", index.field_name)
    ]
    return milvus.DescribeIndexResponse(index_descriptions=found) if found else None


def _if_loaded(reply: Message) -> Callable[[Collection, Message], Message | None]:
    return lambda collection, _: reply if collection.loaded else None


# The catalog can be a little behind, so it never says that something does not exist.
_OF_A_COLLECTION: dict[str, Callable[[Collection, Message], Message | None]] = {
    "DescribeCollection": lambda collection, _: collection.described,
    "HasCollection": lambda *_: milvus.BoolResponse(value=True),
    "DescribeIndex": _indexes,
    "LoadCollection": _if_loaded(common.Status()),
    "GetLoadingProgress": _if_loaded(milvus.GetLoadingProgressResponse(progress=100)),
    "GetLoadState": _if_loaded(milvus.GetLoadStateResponse(state=common.LoadStateLoaded)),
    "ShowPartitions": lambda collection, _: milvus.ShowPartitionsResponse(
        partition_names=collection.partitions
    ),
    "HasPartition": lambda collection, request: (
        milvus.BoolResponse(value=True) if request.partition_name in collection.partitions else None
    ),
}

METHODS = frozenset(
    {*_OF_A_COLLECTION, "Connect", "GetVersion", "ListDatabases", "ShowCollections"}
)


def answer(
    catalog: Catalog, server: Server, method: str, request: Message, database: str, lane: str | None
) -> Message | None:
    """The reply to one of `METHODS`, or None if the catalog does not hold it."""
    reply = None
    if method == "Connect":
        reply = milvus.ConnectResponse(server_info=common.ServerInfo.FromString(server.info))
    elif method == "GetVersion" and server.version:
        reply = milvus.GetVersionResponse(version=server.version)
    elif method == "ListDatabases" and catalog.databases:
        reply = milvus.ListDatabasesResponse(db_names=catalog.databases)
    elif method == "ShowCollections" and database in catalog.databases:
        names = [name for home, name in map(split_lane, catalog.collections) if home == database]
        wanted = [name for name in names if name in (request.collection_names or names)]
        reply = milvus.ShowCollectionsResponse(collection_names=wanted)
    elif method in _OF_A_COLLECTION and lane and (collection := catalog.known(lane)):
        reply = _OF_A_COLLECTION[method](collection, request)
    if reply is not None:
        proto.status_of(reply).SetInParent()  # some SDKs fail on a reply that has no status
    return reply
