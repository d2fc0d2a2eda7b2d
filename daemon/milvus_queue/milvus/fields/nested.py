"""JSON, arrays, and arrays of structs."""

import json
import math
from typing import Any

import msgspec
import numpy as np

from milvus_queue.core import kinds, limits
from milvus_queue.milvus.fields.base import Broken, FieldType, wrong_type
from milvus_queue.milvus.fields.scalars import Scalar
from milvus_queue.milvus.proto import Message, schema

_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode
_NOT_JSON = (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError)
_CONTAINER = 5  # values, as on the socket
TOO_MANY_VALUES = f"over {limits.CALL_VALUES:,} values (an array or an object counts {_CONTAINER})"


def has_too_many_values(text: bytes) -> bool:
    """Counted before decoding, since a decoded `{}` takes over twenty times its bytes."""
    most = limits.CALL_VALUES
    return len(text) * _CONTAINER > most and _values(text) > most and _values(_bare(text)) > most


def _values(text: bytes) -> int:
    codes = np.frombuffer(text, np.uint8)  # NumPy counts several times as fast as `bytes.count`
    commas, arrays, objects = (int(np.count_nonzero(codes == code)) for code in b",[{")
    return commas + _CONTAINER * (arrays + objects)


def _bare(text: bytes) -> bytes:
    """What lies outside the strings."""
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    return codes[~np.logical_xor.accumulate(codes == ord('"'))].tobytes()


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.JSON_DEPTH + 1):
        containers = [item for item in level if type(item) in (dict, list)]
        if not containers:
            return False
        level = [v for item in containers for v in (item.values() if type(item) is dict else item)]
    return True


def _check_depth(value: Any) -> None:
    if too_deep(value):
        raise Broken(f"is nested more than {limits.JSON_DEPTH} deep")


def _check_size(text: bytes) -> None:
    if len(text) > limits.JSON_BYTES:
        raise Broken(f"is {len(text)} bytes as JSON, over the limit of {limits.JSON_BYTES}")


def _as_pymilvus_stores(value: Any) -> Any:
    """NaN and infinity become null, and a key that is a number, a boolean or None becomes text."""
    if type(value) is dict:
        stored = {_key_text(key): _as_pymilvus_stores(item) for key, item in value.items()}
        if len(stored) < len(value):
            raise Broken("has two keys that are the same once they are strings")
        return stored
    if type(value) is list:
        return [*map(_as_pymilvus_stores, value)]
    if type(value) is bytes:
        raise Broken("must be JSON, which cannot hold bytes")
    return None if type(value) is float and not math.isfinite(value) else value


def _key_text(key: Any) -> str:
    try:
        return key if type(key) is str else json.dumps(key, allow_nan=False)
    except (TypeError, ValueError):
        raise Broken(f"must be JSON, which cannot have {key!r:.40} as a key") from None


class Json(Scalar):
    """As in pymilvus, a string is JSON text. Any other value stands for itself."""

    array = "json_data"
    kind = kinds.JSON

    def sound(self, values: list[Any]) -> bool:
        if set(map(type, values)) != {dict}:
            return False
        try:
            texts = [*map(_encode, values)]
            # The encoder bends NaN, bytes and integer keys into JSON; a round trip shows it.
            exact = [*map(_decode, texts)] == values
        except _NOT_JSON:
            return False
        longest = max(map(len, texts))
        shallow = longest <= 2 * limits.JSON_DEPTH or all(
            text.count(b"[") + text.count(b"{") <= limits.JSON_DEPTH for text in texts
        )
        return exact and shallow and longest <= limits.JSON_BYTES

    def check(self, value: Any) -> Any:
        if type(value) is str:
            _check_size(text := value.encode())
            try:
                _check_depth(_decode(text))
            except _NOT_JSON:
                raise Broken("must be valid JSON text, when given as a string") from None
            return value
        _check_depth(value)
        if type(value) is dict and not set(map(type, value)) <= {str}:
            raise Broken("must have only strings as keys, at its top level")
        stored = _as_pymilvus_stores(value)
        _check_size(_encode(stored))
        if stored is None:
            return "null"  # JSON's null, since None would be the field's
        return value if stored == value else stored

    def write(self, column: Message, values: list[Any]) -> None:
        super().write(column, [v.encode() if type(v) is str else _encode(v) for v in values])

    def read(self, column: Message) -> list[Any]:
        try:
            return [
                _decode(text)
                if text[:1] == b"{" and len(text) <= limits.JSON_BYTES
                else text.decode()
                for text in super().read(column)
            ]
        except _NOT_JSON:
            raise Broken("must be valid JSON") from None

    def plain(self, value: Any) -> Any:
        try:
            return _decode(value or "null") if type(value) is str else value
        except msgspec.DecodeError:
            return value  # Lite returns a bare JSON string without its quotes


class Array(FieldType):
    """A list of scalars or, inside a struct, of dense vectors."""

    def __init__(self, element: FieldType, element_type: int, capacity: int) -> None:
        self.element, self.element_type, self.capacity = element, element_type, capacity
        self.slot, self.kind = element.slot, [element.kind]
        self.array = "array_data" if self.slot == "scalars" else "vector_array"

    def check(self, value: Any) -> Any:
        if type(value) is not list:
            raise wrong_type("a list", value)
        if len(value) > self.capacity:
            raise Broken(f"has {len(value)} elements, over the max_capacity of {self.capacity}")
        if self.element.sound(value):
            return value
        try:
            return [*map(self.element.check, value)]
        except Broken as rule:
            raise Broken(f"each element {rule}") from None

    def write(self, column: Message, values: list[Any]) -> None:
        arrays = getattr(column, self.array)
        arrays.element_type = self.element_type
        for value in values:
            self.element.write(arrays.data.add(), value)
        if self.slot == "vectors" and values:
            column.dim = arrays.dim = arrays.data[0].dim

    def read(self, column: Message) -> list[Any]:
        return [*map(self.element.read, getattr(column, self.array).data)]

    def plain(self, value: Any) -> Any:
        return [*map(self.element.plain, value)]


class Structs(FieldType):
    """A list of dicts, which travels as one array column for each member."""

    slot = "struct_arrays"

    def __init__(self, members: dict[str, Array]) -> None:
        self.members = members
        self.kind = [{name: member.element.kind for name, member in members.items()}]

    def check(self, value: Any) -> Any:
        names = self.members.keys()
        if type(value) is not list or any(type(v) is not dict or v.keys() != names for v in value):
            raise Broken(f"must be a list of dicts with the keys {', '.join(names)}")
        arrays = []
        for name, member in self.members.items():
            try:
                arrays.append(member.check([struct[name] for struct in value]))
            except Broken as rule:
                raise Broken(f"in {name!r}, {rule}") from None
        return self._structs(arrays)

    def _structs(self, arrays: Any) -> list[dict[str, Any]]:
        return [dict(zip(self.members, one, strict=True)) for one in zip(*arrays, strict=True)]

    def write(self, column: Message, values: list[Any]) -> None:
        for name, member in self.members.items():
            kind = schema.Array if member.slot == "scalars" else schema.ArrayOfVector
            part = getattr(column.fields.add(field_name=name, type=kind), member.slot)
            member.write(part, [[struct[name] for struct in value] for value in values])

    def read(self, column: Message) -> list[Any]:
        parts = {member_name(part.field_name): part for part in column.fields}
        try:
            columns = [m.read(getattr(parts[name], m.slot)) for name, m in self.members.items()]
            return [self._structs(arrays) for arrays in zip(*columns, strict=True)]
        except (KeyError, ValueError):
            raise Broken(f"needs arrays of one length for {', '.join(self.members)}") from None

    def plain(self, value: Any) -> Any:
        members = self.members
        return [{name: members[name].element.plain(v) for name, v in s.items()} for s in value]


def member_name(name: str) -> str:
    """Milvus names a member either `member` or `struct[member]`."""
    return name.rstrip("]").rpartition("[")[2]
