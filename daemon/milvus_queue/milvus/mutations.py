"""Insert, Upsert and Delete from an SDK: turning them into ops, and answering as Milvus would."""

from collections import Counter
from typing import Any

import msgspec
from google.protobuf.unknown_fields import UnknownFieldSet

from milvus_queue.core import limits
from milvus_queue.core.errors import InvalidWrite, UnknownCollection
from milvus_queue.core.ops import Op
from milvus_queue.milvus.catalog import Collection
from milvus_queue.milvus.columns import read_columns
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.milvus.filters.literals import fill_templates, parse_keys
from milvus_queue.milvus.proto import Message, common, milvus, namespace_of
from milvus_queue.milvus.server import Feature, Server

METHODS = frozenset({"Insert", "Upsert", "Delete"})

# A request that sets any other field means something that a journaled op would not keep.
_UNDERSTOOD = frozenset(
    {"base", "db_name", "collection_name", "partition_name", "namespace", "hash_keys"}
    | {"fields_data", "num_rows", "schema_timestamp", "partial_update"}
    | {"expr", "expr_template_values", "consistency_level"}
)


class StaleSchema(InvalidWrite):
    """The SDK built its columns for an older schema. Told so, it refreshes and sends again."""


def require_journalable(method: str, request: Message, collection: Collection) -> None:
    """Raises `Unsupported` for a write whose caller needs Milvus's own answer."""
    used = {field.name for field, _ in request.ListFields()}
    if (extra := used - _UNDERSTOOD) or len(UnknownFieldSet(request)):
        raise Unsupported(f"a write with {min(extra, default='options newer than the daemon')}")
    # Whether Milvus minds a namespace that is missing or unwanted depends on its version.
    if (namespace_of(request) is not None) != collection.schema.namespaces:
        raise Unsupported("a write that differs from its collection in the use of namespaces")
    if method == "Delete":
        return
    schema = collection.schema
    if schema.auto_id:
        raise Unsupported("a write with auto_id")
    if schema.unsupported or schema.takes_outputs:
        raise Unsupported("a write with fields that the journal cannot hold")
    if request.num_rows > limits.CALL_ROWS:
        raise Unsupported(f"a write of more than {limits.CALL_ROWS:,} rows")


def decode(
    method: str, request: Message, collection: Collection, server: Server
) -> tuple[Op, list[Any]]:
    """Raises `InvalidWrite`, `Unsupported`."""
    schema = collection.schema
    require_journalable(method, request, collection)
    if method == "Delete":
        values = {name: _template(value) for name, value in request.expr_template_values.items()}
        text = fill_templates(request.expr, values)
        keys = parse_keys(text, schema.key)
        if keys and len(keys) > limits.CALL_ROWS:
            keys = None  # as a filter it is still one call to Milvus
        return (Op.FILTER_DELETE, [text]) if keys is None else (Op.DELETE, keys)
    if request.schema_timestamp not in (0, collection.described.update_timestamp):
        raise StaleSchema.at(f"the schema of {collection.lane} has changed; describe it again")
    rows = read_columns(request.fields_data, schema, request.num_rows)
    if not rows:
        raise InvalidWrite.at("a write needs at least one row, and its key")
    if method == "Insert":
        return Op.INSERT, rows
    if len(rows) > 1 and schema.key in rows[0] and server.has(Feature.REFUSES_REPEATED_KEYS):
        _refuse_repeats([row[schema.key] for row in rows], schema.key)
    return Op.PARTIAL_UPSERT if request.partial_update else Op.UPSERT, rows


def _refuse_repeats(keys: list[Any], field: str) -> None:
    if len(set(keys)) < len(keys):
        [(key, _)] = Counter(keys).most_common(1)
        raise InvalidWrite.at(f"duplicate primary key {key!r:.80} in one upsert", field=field)


def _template(value: Message) -> Any:
    """A TemplateValue, or the TemplateArrayValue inside one, as plain Python."""
    set_fields = value.ListFields()
    if not set_fields:
        return []
    [(field, content)] = set_fields
    if field.name == "array_val":
        return _template(content)
    if field.name == "array_data":
        return [*map(_template, content.data)]
    if field.name == "json_data":
        try:
            return [*map(msgspec.json.decode, content.data)]
        except (msgspec.DecodeError, RecursionError):
            raise InvalidWrite.at("a filter's template value is not valid JSON") from None
    return list(content.data) if field.message_type else content


def acknowledgement(method: str, op: Op, items: list[Any], key: str, server: Server) -> Message:
    """The timestamp stays 0: an invented one would come back as a read's guarantee."""
    reply = milvus.MutationResult(status=common.Status())
    if op == Op.FILTER_DELETE:
        return reply  # how many rows match is not known until delivery
    setattr(reply, f"{method.lower()}_cnt", len(items))
    if op != Op.DELETE:
        reply.succ_index.extend(range(len(items)))
        items = [row[key] for row in items]
    if items and (op != Op.DELETE or server.lite):  # only Lite lists the ids of a delete
        (reply.IDs.str_id if type(items[0]) is str else reply.IDs.int_id).data.extend(items)
    return reply


def refusal(error: InvalidWrite) -> Message:
    code, legacy_code = {
        UnknownCollection: (100, common.CollectionNotExists),
        StaleSchema: (109, common.SchemaMismatch),
    }.get(type(error), (1100, common.IllegalArgument))
    status = common.Status(code=code, error_code=legacy_code, reason=str(error))
    return milvus.MutationResult(status=status)
