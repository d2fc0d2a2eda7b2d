"""Insert, Upsert and Delete from an SDK: turning them into ops, and answering as Milvus would."""

from collections import Counter
from contextlib import suppress
from typing import Any

import msgspec

from milvus_queue.core import limits
from milvus_queue.core.errors import InvalidWrite, UnknownCollection
from milvus_queue.core.ops import Key, Op, Request, split_lane
from milvus_queue.milvus import proto, provisional
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.columns import read_columns
from milvus_queue.milvus.dialect import Feature
from milvus_queue.milvus.fields.base import Unsupported
from milvus_queue.milvus.fields.nested import TOO_MANY_VALUES, has_too_many_values
from milvus_queue.milvus.filters.literals import fill_templates, parse_keys
from milvus_queue.milvus.filters.matcher import provisional_keys
from milvus_queue.milvus.proto import Message, common, milvus, namespace_of, unknown_option
from milvus_queue.milvus.schema import Schema
from milvus_queue.milvus.server import Server

# A request that sets any other field means something that a journaled op would not keep.
_UNDERSTOOD = frozenset(
    {"base", "db_name", "collection_name", "partition_name", "namespace", "hash_keys"}
    | {"fields_data", "num_rows", "schema_timestamp", "partial_update"}
    | {"expr", "expr_template_values", "consistency_level"}
)
_FIELD_OPS = {1: "ARRAY_APPEND", 2: "ARRAY_REMOVE"}


class StaleSchema(InvalidWrite):
    """The SDK built its columns for an older schema. Told so, it refreshes and sends again."""


def request_of(lane: str, message: Message) -> Request:
    """Its op is not known until the message is decoded against the schema."""
    database, collection = split_lane(lane)
    partition = getattr(message, "partition_name", "")
    namespace = getattr(message, "namespace_name", None) or namespace_of(message)  # of a drop
    return Request(database, collection, Op.UNKNOWN, partition, namespace, _field_ops(message))


def _field_ops(message: Message) -> dict[str, str] | None:
    given = getattr(message, "field_ops", ())
    return {one.field_name: _FIELD_OPS.get(one.op, "UNKNOWN") for one in given if one.op} or None


def why_not_queueable(
    method: str, request: Message, collection: Collection, *, queue_auto_id: bool
) -> str | None:
    """For a write whose caller needs Milvus's own answer: what kind of write it is."""
    if option := unknown_option(request, _UNDERSTOOD):
        return f"a write with {option}"
    # Whether Milvus minds a namespace that is missing or unwanted depends on its version.
    if (namespace_of(request) is not None) != collection.schema.namespaces:
        return "a write that differs from its collection in the use of namespaces"
    # A collection is queued for wholly or not at all. If its deletes were queued and its inserts
    # were not, a program that replaces a row in an outage would lose both versions.
    schema = collection.schema
    if schema.auto_id and not queue_auto_id:
        return "a write to a collection with auto_id"
    if schema.unsupported or schema.takes_outputs:
        return "a write to a collection with fields that the journal cannot hold"
    if method != "Delete" and request.num_rows > limits.CALL_ROWS:
        return f"a write of more than {limits.CALL_ROWS:,} rows"
    return None


def decode(method: str, request: Message, collection: Collection) -> tuple[Op, list[Any]]:
    """Raises `InvalidWrite`, `Unsupported`."""
    schema = collection.schema
    if method == "Delete":
        text = _filter_of(request)
        keys = parse_keys(text, schema.key)
        return (Op.FILTER_DELETE, [text]) if keys is None else (Op.DELETE, keys)
    if request.schema_timestamp not in (0, collection.described.update_timestamp):
        raise StaleSchema.at(f"the schema of {collection.lane} has changed; describe it again")
    documents = (column.scalars.json_data.data for column in request.fields_data)
    if has_too_many_values(b"".join(map(b"".join, documents))):
        raise Unsupported(f"a write whose JSON holds {TOO_MANY_VALUES}")
    rows = read_columns(request.fields_data, schema, request.num_rows)
    if not rows:
        raise InvalidWrite.at("a write needs at least one row, and its key")
    if method == "Insert":
        return Op.INSERT, rows
    partial = request.partial_update or _field_ops(request)
    return Op.PARTIAL_UPSERT if partial else Op.UPSERT, rows


def check_request(method: str, collection: Collection, server: Server, items: list[Any]) -> None:
    """Milvus's rules for one request, which the queue's own batches would otherwise hide."""
    key, several = collection.schema.key, method == "Upsert" and len(items) > 1
    if several and key in items[0] and server.has(Feature.REFUSES_REPEATED_KEYS):
        _refuse_repeats([row[key] for row in items], key)


def needs_milvus_to_answer(op: Op, collection: Collection) -> bool:
    """For a count of the rows that match, for keys that it makes, or to say if a row exists."""
    return collection.schema.makes_keys(op) or op in (Op.FILTER_DELETE, Op.PARTIAL_UPSERT)


def makes_keys(method: str, collection: Collection | None) -> bool:
    """As `Schema.makes_keys`, for a request that has not been decoded."""
    return collection is not None and collection.schema.auto_id and method != "Delete"


def _refuse_repeats(keys: list[Any], field: str) -> None:
    if len(set(keys)) < len(keys):
        [(key, _)] = Counter(keys).most_common(1)
        raise InvalidWrite.at(f"duplicate primary key {key!r:.80} in one upsert", field=field)


def without_templates(request: Message, server: Server) -> bytes:
    """A Delete as the drain would send it, so that it works on a server that lacks templates."""
    plain = proto.copy_of(request)
    plain.expr = server.dialect.spell(_filter_of(request))
    plain.ClearField("expr_template_values")
    return bytes(plain.SerializeToString())


def _filter_of(request: Message) -> str:
    return fill_templates(request.expr, template_values(request))


def template_values(request: Message) -> dict[str, Any]:
    """The values that a request's filter names in braces. Raises `InvalidWrite`."""
    return {name: _template(value) for name, value in request.expr_template_values.items()}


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


def acknowledgement(
    method: str, op: Op, items: list[Any], collection: Collection, server: Server
) -> Message:
    """The timestamp stays 0: an invented one would come back as a read's guarantee."""
    reply = milvus.MutationResult(status=common.Status())
    if op == Op.FILTER_DELETE:
        return reply  # how many rows match is not known until delivery
    setattr(reply, f"{method.lower()}_cnt", len(items))
    if op != Op.DELETE:
        reply.succ_index.extend(range(len(items)))
        schema = collection.schema  # keys that Milvus has yet to make are left out
        items = [] if schema.auto_id else [row[schema.key] for row in items]
    if items and (op != Op.DELETE or server.dialect.lists_deleted_ids):
        (reply.IDs.str_id if type(items[0]) is str else reply.IDs.int_id).data.extend(items)
    return reply


def provisional_keys_in(request: Message, schema: Schema) -> list[Key]:
    """Those that a read or a write names."""
    if not schema.auto_id:
        return []
    if isinstance(request, milvus.HybridSearchRequest):
        return [key for search in request.requests for key in provisional_keys_in(search, schema)]
    if hasattr(request, "fields_data"):
        given = [
            column.scalars for column in request.fields_data if column.field_name == schema.key
        ]
        keys = [key for one in given for key in (*one.long_data.data, *one.string_data.data)]
        return [inner for key in keys if (inner := provisional.inner_of(schema, key))]
    with suppress(InvalidWrite):  # Milvus refuses such templates too
        text = request.dsl if isinstance(request, milvus.SearchRequest) else request.expr
        return provisional_keys(text, schema, template_values(request))
    return []


def refusal(error: InvalidWrite, method: str = "Insert") -> Message:
    code, legacy_code = {
        UnknownCollection: (100, common.CollectionNotExists),
        StaleSchema: (109, common.SchemaMismatch),
    }.get(type(error), (1100, common.IllegalArgument))
    status = common.Status(code=code, error_code=legacy_code, reason=str(error))
    return proto.reply_type(method)(status=status)
