"""Databases, collections, aliases and partitions. Each function answers the RPC of its name."""

from pymilvus.grpc_gen import common_pb2 as common
from pymilvus.grpc_gen import milvus_pb2 as milvus
from pymilvus.grpc_gen import schema_pb2 as types

from tests.support.model.collection import DEFAULT_PARTITION, Collection
from tests.support.model.fields import pairs
from tests.support.model.refusal import Code, Refusal

LOGICAL_BITS = 18


class Database:
    def __init__(self, name):
        self.name = name
        self.collections = {}
        self.aliases = {}

    def get(self, name):
        return self.collections.get(name) or self.aliases.get(name)

    def find(self, name):
        if collection := self.get(name):
            return collection
        raise Refusal(
            f"collection not found[database={self.name}][collection={name}]", Code.NO_COLLECTION
        )

    def require_unused(self, name):
        if self.get(name):
            raise Refusal(f"the name {name} is taken by a collection or an alias")

    def aliases_of(self, collection):
        return [alias for alias, target in self.aliases.items() if target is collection]


def create_database(model, _, request):
    if request.db_name in model.databases:
        raise Refusal(f"database already exists: {request.db_name}")
    model.databases[request.db_name] = Database(request.db_name)


def drop_database(model, _, request):
    if database := model.databases.get(request.db_name):
        if database.collections or database.name == "default":
            raise Refusal(f"database {database.name} is the default one or is not empty")
        del model.databases[database.name]


def list_databases(model, _, request):
    return milvus.ListDatabasesResponse(db_names=model.databases)


def describe_database(model, database, request):
    return milvus.DescribeDatabaseResponse(db_name=database.name)


def create_collection(model, database, request):
    name = request.collection_name
    if name in database.collections and database.collections[name].definition == request.schema:
        return
    database.require_unused(name)
    schema = types.CollectionSchema.FromString(request.schema)
    database.collections[name] = Collection(request, schema, model.new_id(), model.timestamp())


def drop_collection(model, database, request):
    if collection := database.get(request.collection_name):
        if database.aliases_of(collection):
            raise Refusal(f"collection {collection.name} cannot be dropped while it has aliases")
        del database.collections[collection.name]


def rename_collection(model, database, request):
    if request.oldName in database.aliases:
        raise Refusal("a collection cannot be renamed through an alias")
    collection = database.find(request.oldName)
    target = model.database(request.newDBName or database.name)
    target.require_unused(request.newName)
    del database.collections[collection.name]
    collection.name = collection.schema.name = request.newName
    target.collections[collection.name] = collection


def truncate_collection(model, database, request):
    collection = database.find(request.collection_name)
    collection.copies.clear()
    collection.removed.clear()


def alter_collection(model, database, request):
    collection = database.find(request.collection_name)
    collection.properties |= pairs(request.properties)
    for key in request.delete_keys:
        collection.properties.pop(key, None)
    collection.schema_changed(model.timestamp())


def alter_collection_field(model, database, request):
    collection = database.find(request.collection_name)
    field = next((f for f in collection.schema.fields if f.name == request.field_name), None)
    if field is None:
        raise Refusal(f"field {request.field_name} does not exist")
    params = pairs(field.type_params) | pairs(request.properties)
    del field.type_params[:]
    field.type_params.extend(_key_values(params))
    collection.schema_changed(model.timestamp())


def add_collection_field(model, database, request):
    collection = database.find(request.collection_name)
    field = types.FieldSchema.FromString(request.schema)
    if field.name in collection.fields or not field.nullable:
        raise Refusal("an added field must be nullable and have a new name")
    collection.schema.fields.append(field)
    collection.schema_changed(model.timestamp())
    for copy in collection.visible() + [copy for _, copy in collection.removed]:
        copy.row[field.name] = collection.fields[field.name].default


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
        update_timestamp=collection.updated,
        consistency_level=collection.consistency_level,
        properties=_key_values(collection.properties),
        shards_num=1,
        num_partitions=len(collection.partitions),
    )


def has_collection(model, database, request):
    return milvus.BoolResponse(value=database.get(request.collection_name) is not None)


def show_collections(model, database, request):
    collections = database.collections.values()
    return milvus.ShowCollectionsResponse(
        collection_names=database.collections,
        collection_ids=[c.id for c in collections],
        created_timestamps=[c.created for c in collections],
        created_utc_timestamps=[c.created >> LOGICAL_BITS for c in collections],
    )


def get_collection_statistics(model, database, request):
    count = len(database.find(request.collection_name).visible())
    return milvus.GetCollectionStatisticsResponse(stats=_key_values({"row_count": str(count)}))


def create_alias(model, database, request):
    collection = database.find(request.collection_name)
    if request.alias not in database.aliases_of(collection):
        database.require_unused(request.alias)
    database.aliases[request.alias] = collection


def alter_alias(model, database, request):
    describe_alias(model, database, request)
    database.aliases[request.alias] = database.find(request.collection_name)


def drop_alias(model, database, request):
    database.aliases.pop(request.alias, None)


def describe_alias(model, database, request):
    if request.alias not in database.aliases:
        raise Refusal(f"alias not found[alias={request.alias}]", Code.NO_ALIAS)
    return milvus.DescribeAliasResponse(
        db_name=database.name, alias=request.alias, collection=database.aliases[request.alias].name
    )


def list_aliases(model, database, request):
    name = request.collection_name
    aliases = database.aliases_of(database.find(name)) if name else database.aliases
    return milvus.ListAliasesResponse(db_name=database.name, collection_name=name, aliases=aliases)


def create_partition(model, database, request):
    collection = database.find(request.collection_name)
    if collection.partition_key:
        raise Refusal("partitions cannot be created in partition key mode")
    if request.partition_name not in collection.partitions:
        collection.partitions.append(request.partition_name)


def drop_partition(model, database, request):
    collection, name = database.find(request.collection_name), request.partition_name
    if name not in collection.partitions:
        return
    if collection.named_partition(name) == DEFAULT_PARTITION:
        raise Refusal("the default partition cannot be dropped")
    if collection.loaded and name not in collection.released_partitions:
        raise Refusal("a loaded partition cannot be dropped, release it first", Code.UNTYPED)
    for key in list(collection.copies):
        collection.remove(key, name)
    collection.partitions.remove(name)
    collection.released_partitions.discard(name)


def has_partition(model, database, request):
    partitions = database.find(request.collection_name).partitions
    return milvus.BoolResponse(value=request.partition_name in partitions)


def show_partitions(model, database, request):
    partitions = database.find(request.collection_name).partitions
    return milvus.ShowPartitionsResponse(partition_names=partitions)


def _key_values(mapping):
    return [common.KeyValuePair(key=key, value=value) for key, value in mapping.items()]
