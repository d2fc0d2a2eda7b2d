"""The calls that deliver writes."""

from milvus_queue.core.fold import Scope
from milvus_queue.core.ops import DEFAULT_PARTITION, Key, Op, Row
from milvus_queue.milvus.catalog import Collection
from milvus_queue.milvus.columns import read_columns, write_columns
from milvus_queue.milvus.filters.literals import keys_filter
from milvus_queue.milvus.proto import Message, common, schema
from milvus_queue.milvus.server import Server

Call = tuple[str, Message]


def _scoped(collection: Collection, method: str, scope: Scope, **fields: object) -> Call:
    if scope.namespace is not None:
        fields["namespace"] = scope.namespace
    return method, collection.request(method, **fields)


def rows_call(
    collection: Collection,
    server: Server,
    op: Op,
    scope: Scope,
    rows: list[Row],
    field_ops: dict[str, str] | None = None,
) -> Call:
    """A whole row goes as an Upsert, so that a resend cannot duplicate it.

    Lite merges on Upsert and replaces on Insert, so there it goes as an Insert.
    """
    partial = op in (Op.UPDATE, Op.PARTIAL_UPSERT)
    insert = op == Op.INSERT or (server.lite and not partial and not collection.schema.auto_id)
    method, request = _scoped(
        collection,
        "Insert" if insert else "Upsert",
        scope,
        partition_name=scope.partition,
        num_rows=len(rows),
        schema_timestamp=collection.described.update_timestamp,
    )
    write_columns(request.fields_data, collection.schema, rows, partial=partial)
    if partial:
        request.partial_update = True
    for name, field_op in (field_ops or {}).items():
        request.field_ops.append(schema.FieldPartialUpdateOp(field_name=name, op=field_op))
    return method, request


def delete_call(collection: Collection, scope: Scope, filter: str) -> Call:
    fields = {"partition_name": scope.partition, "consistency_level": common.Strong}
    return _scoped(collection, "Delete", scope, expr=filter, **fields)


def existence_call(collection: Collection, scope: Scope, keys: list[Key]) -> Call:
    """Which of `keys` an update in `scope` would find."""
    key = collection.schema.key
    return _scoped(
        collection,
        "Query",
        scope,
        expr=keys_filter(key, keys),
        output_fields=[key],
        partition_names=[]
        if collection.schema.partition_key
        else [scope.partition or DEFAULT_PARTITION],
        consistency_level=common.Strong,
    )


def found_keys(collection: Collection, reply: Message) -> list[Key]:
    key = collection.schema.key
    columns = [column for column in reply.fields_data if column.field_name == key]
    return [row[key] for row in read_columns(columns, collection.schema)]
