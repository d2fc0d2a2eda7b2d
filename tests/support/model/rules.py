"""What full Milvus demands of a value. Milvus Lite lets most of these pass."""

import json
import math
import struct
from itertools import pairwise

from pymilvus.grpc_gen import schema_pb2 as types

from tests.support.model.fields import META
from tests.support.model.refusal import Code, Refusal

MAX_JSON_BYTES = 65_536
MAX_SPARSE_INDEX = 2**32 - 2
INTEGER_RANGES = {types.Int8: range(-(2**7), 2**7), types.Int16: range(-(2**15), 2**15)}

# A half-precision number is NaN or infinite when all of its exponent bits are set.
EXPONENT_BITS = {types.Float16Vector: 0x7C00, types.BFloat16Vector: 0x7F80}


def check_scalars(field, values):
    if field.type == types.VarChar:
        longest = max((len(value.encode()) for value in values), default=0)
        if longest > field.max_length:
            raise Refusal(
                f"length of varchar field {field.name} exceeds max length, "
                f"length: {longest}, max length: {field.max_length}"
            )
    allowed = INTEGER_RANGES.get(field.type)
    if allowed and not all(value in allowed for value in values):
        raise Refusal(f"a value of field {field.name} is out of range")
    # Milvus's `checkArrayElement` does not look at the value of a float.
    is_lone_float = field.type in (types.Float, types.Double) and not field.element_type
    if is_lone_float and not all(map(math.isfinite, values)):
        raise _not_finite(field)


def check_dense(field, flat):
    if field.type == types.FloatVector:
        # Finite float32 values cannot overflow a double, so one sum judges them all.
        if not math.isfinite(sum(flat)):
            raise _not_finite(field)
    elif mask := EXPONENT_BITS.get(field.type):
        for (bits,) in struct.iter_unpack("<H", flat):
            if bits & mask == mask:
                raise _not_finite(field)


def check_sparse(field, entries):
    if any(earlier[0] >= later[0] for earlier, later in pairwise(entries)):
        raise Refusal(f"unsorted or repeated indices in sparse field {field.name}")
    for index, weight in entries:
        if not math.isfinite(weight):
            raise _not_finite(field)
        if weight < 0 or index > MAX_SPARSE_INDEX:
            raise Refusal(f"negative value or index too large in sparse field {field.name}")


def within_capacity(field, items):
    if len(items) > field.max_capacity:
        raise Refusal(f"array field {field.name} exceeds max capacity ({field.max_capacity})")
    return items


def parse_json(field, text):
    if len(text) > MAX_JSON_BYTES:
        raise Refusal(f"json field {field.name} exceeds max length ({MAX_JSON_BYTES})")
    try:
        return _STRICT_JSON.decode(text.decode())
    except ValueError as error:
        raise _bad_json(field, f"is not valid json: {error}") from None


def check_objects(field, values):
    if not all(isinstance(value, dict) for value in values):
        raise _bad_json(field, "must hold a json object")


def _bad_json(field, why):
    # Milvus passes on its JSON library's error as a failure of I/O, which sounds transient.
    reason = f"field {field.name} {why}"
    if field.name == META:
        return Refusal(reason, Code.IO_FAILED, older=Code.UNTYPED)
    return Refusal(reason, older=Code.IO_FAILED)


def _refuse_constant(name):
    raise ValueError(f"{name} is not a json value")


_STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


def _not_finite(field):
    # Milvus gives this one no type, so the code alone does not tell it from a passing failure.
    return Refusal(f"a value of field {field.name} is not a number or infinity", Code.UNTYPED)
