"""The gRPC method behind each REST route. It decides what a request waits for and holds up."""

from milvus_queue.listeners.rest.body import Body
from milvus_queue.milvus import methods, proto
from milvus_queue.milvus.proto import Message

V1, V2 = "/v1/vector/", "/v2/vectordb/"
OTHER = "RestRequest"  # stands for a route that touches no collection, or that is new to us

_V1_METHODS = {
    "collections": "ShowCollections",
    "collections/create": "CreateCollection",
    "collections/describe": "DescribeCollection",
    "collections/drop": "DropCollection",
    "insert": "Insert",
    "upsert": "Upsert",
    "delete": "Delete",
    "get": "Query",
    "query": "Query",
    "search": "Search",
}
_V2_METHODS = {
    "entities/insert": "Insert",
    "entities/upsert": "Upsert",
    "entities/delete": "Delete",
    "entities/get": "Query",
    "entities/query": "Query",
    "entities/search": "Search",
    "entities/hybrid_search": "HybridSearch",
    "entities/advanced_search": "HybridSearch",
    "collections/list": "ShowCollections",
    "collections/has": "HasCollection",
    "collections/describe": "DescribeCollection",
    "collections/get_stats": "GetCollectionStatistics",
    "collections/get_load_state": "GetLoadState",
    "collections/create": "CreateCollection",
    "collections/drop": "DropCollection",
    "collections/truncate": "TruncateCollection",
    "collections/rename": "RenameCollection",
    "collections/load": "LoadCollection",
    "collections/refresh_load": "LoadCollection",
    "collections/release": "ReleaseCollection",
    "collections/flush": "Flush",
    "collections/alter_properties": "AlterCollection",
    "collections/drop_properties": "AlterCollection",
    "collections/add_function": "AddCollectionFunction",
    "collections/alter_function": "AlterCollectionFunction",
    "collections/drop_function": "DropCollectionFunction",
    "collections/add_function_field": "AlterCollectionSchema",
    "collections/drop_function_field": "AlterCollectionSchema",
    "collections/fields/add": "AddCollectionField",
    "collections/fields/drop": "AlterCollectionSchema",
    "collections/fields/alter_properties": "AlterCollectionField",
    "collections/struct_fields/add": "AddCollectionStructField",
    "partitions/list": "ShowPartitions",
    "partitions/has": "HasPartition",
    "partitions/get_stats": "GetPartitionStatistics",
    "partitions/create": "CreatePartition",
    "partitions/drop": "DropPartition",
    "partitions/load": "LoadPartitions",
    "partitions/release": "ReleasePartitions",
    "indexes/list": "DescribeIndex",
    "indexes/describe": "DescribeIndex",
    "indexes/create": "CreateIndex",
    "indexes/drop": "DropIndex",
    "indexes/alter_properties": "AlterIndex",
    "indexes/drop_properties": "AlterIndex",
    "aliases/list": "ListAliases",
    "aliases/describe": "DescribeAlias",
    "aliases/create": "CreateAlias",
    "aliases/drop": "DropAlias",
    "aliases/alter": "AlterAlias",
    "databases/list": "ListDatabases",
    "databases/describe": "DescribeDatabase",
    "databases/create": "CreateDatabase",
    "databases/drop": "DropDatabase",
    "jobs/import/create": "Import",
    "snapshots/create": "CreateSnapshot",
    "users/update_password": "UpdateCredential",
    "users/drop": "DeleteCredential",
    "users/grant_role": "OperateUserRole",
    "users/revoke_role": "OperateUserRole",
    "roles/drop": "DropRole",
    "roles/grant_privilege": "OperatePrivilege",
    "roles/revoke_privilege": "OperatePrivilege",
    "roles/grant_privilege_v2": "OperatePrivilegeV2",
    "roles/revoke_privilege_v2": "OperatePrivilegeV2",
}
METHODS = {V1 + route: method for route, method in _V1_METHODS.items()} | {
    V2 + route: method for route, method in _V2_METHODS.items()
}
# Where a gRPC request has one of these fields, it is filled from this key of the body.
_NAMES = {
    "collection_name": "collectionName",
    "partition_name": "partitionName",
    "alias": "aliasName",
    "oldName": "collectionName",
    "newName": "newCollectionName",
    "newDBName": "newDbName",
}
_LEVELS = dict(proto.common.ConsistencyLevel.items())


def names_only(method: str, database: str, body: Body) -> Message:
    """The gRPC request, with no more in it than the queue needs to order the call."""
    # An older pymilvus has no message for a newer method, and any with the same names will do.
    request = proto.request_type(method if method in proto.METHODS else "DropCollection")()
    given = {field: body.name(key) for field, key in _NAMES.items()} | {"db_name": database}
    fields = request.DESCRIPTOR.fields_by_name
    for field in given.keys() & fields.keys():
        setattr(request, field, given[field])
    if "collection_names" in fields and given["collection_name"]:
        request.collection_names.append(given["collection_name"])
    if method in methods.READS:
        level = body.name("consistencyLevel")
        request.use_default_consistency = level not in _LEVELS
        request.consistency_level = _LEVELS.get(level, 0)
    return request
