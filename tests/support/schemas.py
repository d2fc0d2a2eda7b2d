"""The product's view of a sample schema, with no server."""

from pymilvus.client.prepare import Prepare

from milvus_queue.milvus.proto import milvus
from milvus_queue.milvus.schema import Schema


def described(schema, name="sample"):
    declared = Prepare.get_schema_from_collection_schema(name, schema)
    return milvus.DescribeCollectionResponse(schema=declared, num_partitions=1)


def schema_of(schema):
    return Schema(described(schema))
