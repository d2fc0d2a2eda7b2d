"""A schema's fields as plain objects, which are far quicker to consult than protobuf messages."""

from dataclasses import dataclass

from pymilvus.grpc_gen import common_pb2 as common
from pymilvus.grpc_gen import schema_pb2 as types

META = "$meta"


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    type: int
    id: int = 0
    element_type: int = 0
    dim: int = 0
    max_length: int = 65_535
    max_capacity: int = 4096
    nullable: bool = False
    default: object = None
    computed: bool = False
    members: tuple = ()

    @property
    def optional(self):
        return self.nullable or self.default is not None

    @property
    def is_vector(self):
        return types.BinaryVector <= self.type <= types.ArrayOfVector


DYNAMIC = Field(META, types.JSON)


def pairs(messages):
    return {pair.key: pair.value for pair in messages}


def key_values(mapping):
    return [common.KeyValuePair(key=key, value=value) for key, value in mapping.items()]


def fields_of(schema):
    """Every field that a row can hold, by name, with the hidden dynamic one last."""
    fields = [_field(field) for field in schema.fields]
    fields += [
        Field(
            struct.name,
            types.ArrayOfStruct,
            struct.fieldID,
            nullable=struct.nullable,
            members=tuple(_field(member) for member in struct.fields),
        )
        for struct in schema.struct_array_fields
    ]
    if schema.enable_dynamic_field:
        fields.append(DYNAMIC)
    return {field.name: field for field in fields}


def _field(message):
    params = pairs(message.type_params)
    sizes = {
        key: int(params[key]) for key in ("dim", "max_length", "max_capacity") if key in params
    }
    defaults = message.default_value.ListFields()
    return Field(
        message.name,
        message.data_type,
        message.fieldID,
        message.element_type,
        nullable=message.nullable,
        default=defaults[0][1] if defaults else None,
        computed=message.is_function_output,
        **sizes,
    )
