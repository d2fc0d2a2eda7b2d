"""Milvus's column encoding, both ways. Reading a column also judges every value in it."""

import json
import struct
from dataclasses import replace

from pymilvus.grpc_gen import schema_pb2 as types

from tests.support.model import rules
from tests.support.model.fields import META
from tests.support.model.refusal import Code, Refusal

# For each scalar type: where its values travel, and what stands in for a null in a reply.
SCALARS = {
    types.Bool: ("bool_data", False),
    types.Int8: ("int_data", 0),
    types.Int16: ("int_data", 0),
    types.Int32: ("int_data", 0),
    types.Int64: ("long_data", 0),
    types.Float: ("float_data", 0.0),
    types.Double: ("double_data", 0.0),
    types.VarChar: ("string_data", ""),
    types.Text: ("string_data", ""),
    types.Timestamptz: ("string_data", ""),
    types.Geometry: ("geometry_wkt_data", ""),
    types.JSON: ("json_data", None),
    types.Array: ("array_data", ()),
}

# For each vector type that travels as bytes: where, and the bits in one dimension.
PACKED = {
    types.BinaryVector: ("binary_vector", 1),
    types.Int8Vector: ("int8_vector", 8),
    types.Float16Vector: ("float16_vector", 16),
    types.BFloat16Vector: ("bfloat16_vector", 16),
}

SPARSE_PAIR = struct.Struct("<If")


def read_column(field, column, count):
    """One value for each of `count` rows, with nulls and defaults filled in."""
    if column.type != field.type:
        raise Refusal(f"field {field.name} was sent as {types.DataType.Name(column.type)}")
    if field.members:
        return _read_structs(field, column, count)
    holder = column.vectors if field.is_vector else column.scalars
    values = _read_vectors(field, holder) if field.is_vector else _read_scalars(field, holder)
    valid = column.valid_data or holder.valid_data
    if len(valid) != (count if field.optional else 0):
        raise Refusal(f"the length of valid_data of field {field.name} is wrong")
    if len(values) != (sum(valid) if valid else count):
        raise Refusal(f"field {field.name} has {len(values)} values for {count} rows")
    if not valid:
        return values
    present = iter(values)
    return [next(present) if flag else field.default for flag in valid]


def write_column(field, values):
    """A column as the server sends it: scalars are padded where null, and vectors are not."""
    column = types.FieldData(
        type=field.type, field_name=field.name, field_id=field.id, is_dynamic=field.name == META
    )
    if field.members:
        for member in field.members:
            cells = [row and [item[member.name] for item in row] for row in values]
            column.struct_arrays.fields.append(write_column(member, cells))
        return column
    if field.nullable:
        column.valid_data.extend(value is not None for value in values)
    if field.is_vector:
        _write_vectors(field, column.vectors, [value for value in values if value is not None])
    else:
        _write_scalars(field, column.scalars, values)
    return column


def _element(field):
    return replace(field, type=field.element_type)


def _read_scalars(field, scalars):
    slot, _ = SCALARS[field.type]
    if scalars.WhichOneof("data") not in (slot, None):
        raise Refusal(f"the values of field {field.name} are not in {slot}")
    values = list(getattr(scalars, slot).data)
    if field.type == types.JSON:
        return [rules.parse_json(field, text) for text in values]
    if field.type == types.Array:
        element = _element(field)
        return [rules.within_capacity(field, _read_scalars(element, cell)) for cell in values]
    rules.check_scalars(field, values)
    return values


def _write_scalars(field, scalars, values):
    slot, padding = SCALARS[field.type]
    target = getattr(scalars, slot)
    target.SetInParent()
    if field.type == types.JSON:
        target.data.extend(json.dumps(value, ensure_ascii=False).encode() for value in values)
    elif field.type == types.Array:
        target.element_type = field.element_type
        for value in values:
            _write_scalars(_element(field), target.data.add(), value or padding)
    else:
        target.data.extend(padding if value is None else value for value in values)


def _read_vectors(field, vectors):
    if field.type == types.SparseFloatVector:
        return [_read_sparse(field, row) for row in vectors.sparse_float_vector.contents]
    if field.type == types.ArrayOfVector:
        cells = vectors.vector_array.data
        return [rules.within_capacity(field, _read_vectors(_element(field), c)) for c in cells]
    if field.type == types.FloatVector:
        flat, width = list(vectors.float_vector.data), field.dim
    else:
        slot, bits = PACKED[field.type]
        flat, width = getattr(vectors, slot), field.dim * bits // 8
    if flat and (vectors.dim != field.dim or len(flat) % width):
        reason = f"the dim of field {field.name} is not the schema's dim ({field.dim})"
        raise Refusal(reason, older=Code.UNTYPED if len(flat) % width else None)
    rules.check_dense(field, flat)
    return [flat[start : start + width] for start in range(0, len(flat), width)]


def _write_vectors(field, vectors, values):
    vectors.dim = field.dim
    if field.type == types.SparseFloatVector:
        sparse = vectors.sparse_float_vector
        sparse.contents.extend(
            b"".join(SPARSE_PAIR.pack(*pair) for pair in value.items()) for value in values
        )
        vectors.dim = sparse.dim = max((index + 1 for row in values for index in row), default=0)
    elif field.type == types.ArrayOfVector:
        vectors.vector_array.dim = field.dim
        vectors.vector_array.element_type = field.element_type
        for value in values:
            _write_vectors(_element(field), vectors.vector_array.data.add(), value)
    elif field.type == types.FloatVector:
        vectors.float_vector.SetInParent()
        for value in values:
            vectors.float_vector.data.extend(value)
    else:
        setattr(vectors, PACKED[field.type][0], b"".join(values))


def _read_sparse(field, row):
    if len(row) % SPARSE_PAIR.size:
        raise Refusal(f"a sparse vector in field {field.name} is cut short")
    entries = list(SPARSE_PAIR.iter_unpack(row))
    rules.check_sparse(field, entries)
    return dict(entries)


def _read_structs(field, column, count):
    sent = {member.field_name: member for member in column.struct_arrays.fields}
    names = [member.name for member in field.members]
    if sorted(sent) != sorted(names):
        raise Refusal(f"struct field {field.name} needs exactly the members {names}")
    members = [read_column(member, sent[member.name], count) for member in field.members]
    rows = []
    for cells in zip(*members, strict=True):
        if len({None if cell is None else len(cell) for cell in cells}) > 1:
            raise Refusal(f"the members of struct field {field.name} differ in length")
        if cells[0] is None:
            rows.append(None)
        else:
            rows.append([dict(zip(names, item, strict=True)) for item in zip(*cells, strict=True)])
    return rows
