"""Descriptions and lists of what the catalog holds. Each function answers the RPC of its name.

A list's columns are all filled and equally long, because some SDKs index one by another.
"""

from pymilvus.grpc_gen import milvus_pb2 as milvus

from tests.support.model.collection import LOGICAL_BITS
from tests.support.model.fields import key_values


def list_databases(model, _, request):
    databases = model.databases.values()
    return milvus.ListDatabasesResponse(
        db_names=model.databases,
        db_ids=[database.id for database in databases],
        created_timestamp=[0] * len(databases),
    )


def describe_database(model, database, request):
    return milvus.DescribeDatabaseResponse(db_name=database.name, dbID=database.id)


def describe_collection(model, database, request):
    by_id = (c for c in database.collections.values() if c.id == request.collectionID)
    collection = next(by_id, None) or database.find(request.collection_name)
    return milvus.DescribeCollectionResponse(
        schema=collection.schema,
        collectionID=collection.id,
        collection_name=request.collection_name,  # echoed, even if it is an alias
        db_name=database.name,
        aliases=database.aliases_of(collection),
        created_timestamp=collection.created,
        created_utc_timestamp=collection.created >> LOGICAL_BITS,
        update_timestamp=collection.updated if model.has("schema_timestamps") else 0,
        consistency_level=collection.consistency_level,
        properties=key_values(collection.properties),
        shards_num=1,
        physical_channel_names=["dml_0"],
        virtual_channel_names=[f"dml_0_{collection.id}v0"],
        num_partitions=len(collection.partitions),
    )


def has_collection(model, database, request):
    return milvus.BoolResponse(value=database.get(request.collection_name) is not None)


def show_collections(model, database, request):
    collections = list(database.collections.values())
    loading = {}
    if request.type == milvus.InMemory:
        named = [database.find(name) for name in request.collection_names]
        for collection in named:
            collection.require_loaded()
        collections = named or [collection for collection in collections if collection.loaded]
        loading = {
            "inMemory_percentages": [100] * len(collections),
            "query_service_available": [True] * len(collections),
        }
    return milvus.ShowCollectionsResponse(
        collection_names=[collection.name for collection in collections],
        collection_ids=[collection.id for collection in collections],
        **_creation_times(collections),
        **loading,
    )


def get_collection_statistics(model, database, request):
    count = len(database.find(request.collection_name).visible())
    return milvus.GetCollectionStatisticsResponse(stats=key_values({"row_count": str(count)}))


def describe_alias(model, database, request):
    collection = database.find_alias(request.alias)
    return milvus.DescribeAliasResponse(
        db_name=database.name, alias=request.alias, collection=collection.name
    )


def list_aliases(model, database, request):
    name = request.collection_name
    aliases = database.aliases_of(database.find(name)) if name else database.aliases
    return milvus.ListAliasesResponse(db_name=database.name, collection_name=name, aliases=aliases)


def has_partition(model, database, request):
    partitions = database.find(request.collection_name).partitions
    return milvus.BoolResponse(value=request.partition_name in partitions)


def show_partitions(model, database, request):
    collection = database.find(request.collection_name)
    names, percentages = collection.partitions, []
    if request.type == milvus.InMemory:
        named = [collection.named_partition(name) for name in request.partition_names]
        collection.require_loaded(named)
        names = named or [name for name in names if name not in collection.released_partitions]
        percentages = [100] * len(names)
    partitions = [collection.partition_facts[name] for name in names]
    return milvus.ShowPartitionsResponse(
        partition_names=names,
        partitionIDs=[partition.id for partition in partitions],
        inMemory_percentages=percentages,
        **_creation_times(partitions),
    )


def _creation_times(things):
    return {
        "created_timestamps": [thing.created for thing in things],
        "created_utc_timestamps": [thing.created >> LOGICAL_BITS for thing in things],
    }
