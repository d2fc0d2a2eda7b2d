"""What an older Milvus makes of a newer client's call: it drops what it does not know."""

from pymilvus.grpc_gen import schema_pb2 as types

# The feature with which each method, and each field of a request, came.
METHODS = {
    "AddCollectionField": "add_field",
    "DescribeDatabase": "describe_database",
    "TruncateCollection": "truncate",
}
REQUEST_FIELDS = {
    "expr_template_values": "templates",
    "field_ops": "field_ops",
    "namespace": "namespaces",
    "partial_update": "partial_update",
    "schema_timestamp": "schema_timestamps",
}


def knows(model, method):
    return method not in METHODS or model.has(METHODS[method])


def understood(model, request):
    """The request as this server parses it. The caller's message is left as it was."""
    fields = request.DESCRIPTOR.fields_by_name
    unknown = [n for n, feature in REQUEST_FIELDS.items() if n in fields and not model.has(feature)]
    if not unknown:
        return request
    known = type(request)()
    known.CopyFrom(request)
    for name in unknown:
        known.ClearField(name)
    if "fields_data" in fields and not model.has("nullable"):
        for column in known.fields_data:
            column.ClearField("valid_data")
    return known


def understood_schema(model, encoded):
    schema = types.CollectionSchema.FromString(encoded)
    if not model.has("namespaces"):
        schema.ClearField("enable_namespace")
    for field in schema.fields:
        field.nullable &= model.has("nullable")
    return schema
