"""Booleans, numbers and text."""

import math
import re
from datetime import datetime
from typing import Any

from milvus_queue.milvus.fields.base import Broken, FieldType, Unsupported, wrong_type
from milvus_queue.milvus.proto import Message

_WKT = re.compile(
    r"\s*(MULTI)?(POINT|LINESTRING|POLYGON|GEOMETRYCOLLECTION)\s*(Z|M|ZM)?\s*(EMPTY|\(.*\))\s*",
    re.IGNORECASE | re.DOTALL,
)


class Scalar(FieldType):
    array: str  # the member of a ScalarField that holds this type

    def write(self, column: Message, values: list[Any]) -> None:
        data = getattr(column, self.array)
        data.SetInParent()
        data.data.extend(values)

    def read(self, column: Message) -> list[Any]:
        found = column.WhichOneof("data")
        if found not in (None, self.array):
            raise Broken(f"must be sent as {self.array}, not {found}")
        values: list[Any] = getattr(column, self.array).data[:]
        return values


class Bool(Scalar):
    array = "bool_data"

    def sound(self, values: list[Any]) -> bool:
        return set(map(type, values)) == {bool}

    def check(self, value: Any) -> Any:
        if type(value) is not bool:
            raise wrong_type("true or false", value)
        return value


class Integer(Scalar):
    def __init__(self, bits: int) -> None:
        self.array = "long_data" if bits == 64 else "int_data"
        self.least, self.most = -(1 << bits - 1), (1 << bits - 1) - 1

    def sound(self, values: list[Any]) -> bool:
        integers = set(map(type, values)) == {int}
        return integers and self.least <= min(values) and max(values) <= self.most

    def check(self, value: Any) -> Any:
        if type(value) is not int:
            raise wrong_type("an integer", value)
        if not self.least <= value <= self.most:
            raise Broken(f"must be from {self.least} to {self.most}, not {value}")
        return value


class Float(Scalar):
    def __init__(self, bits: int) -> None:
        self.array = "double_data" if bits == 64 else "float_data"
        self.most = math.nextafter(math.inf, 0) if bits == 64 else 3.4028234663852886e38

    def sound(self, values: list[Any]) -> bool:
        return set(map(type, values)) <= {float, int} and sum(map(abs, values)) <= self.most

    def check(self, value: Any) -> Any:
        if type(value) not in (float, int):
            raise wrong_type("a number", value)
        if not abs(value) <= self.most:
            raise Broken(f"must be finite (no NaN or infinity) and fit its type, not {value}")
        return value


class Text(Scalar):
    array = "string_data"

    def __init__(self, max_bytes: float = math.inf) -> None:
        self.max_bytes = max_bytes

    def sound(self, values: list[Any]) -> bool:
        if set(map(type, values)) != {str}:
            return False
        longest = max(map(len, values))
        ascii_only = longest * 4 <= self.max_bytes or all(map(str.isascii, values))
        return ascii_only and longest <= self.max_bytes

    def check(self, value: Any) -> Any:
        if type(value) is not str:
            raise wrong_type("a string", value)
        if (size := len(value.encode())) > self.max_bytes:
            raise Broken(f"is {size} bytes long as UTF-8, over the max_length of {self.max_bytes}")
        return value


class Notation(Scalar):
    """Text in a notation that Milvus parses. SDKs differ on the array that carries it."""

    def read(self, column: Message) -> list[Any]:
        found = column.WhichOneof("data")
        if found not in (None, "string_data", self.array):
            raise Unsupported(f"a column sent as {found}")
        return list(getattr(column, found).data) if found else []


class Timestamp(Notation):
    array = "string_data"

    def check(self, value: Any) -> Any:
        try:
            datetime.fromisoformat(value)
        except (TypeError, ValueError):
            raise Broken("must be an ISO 8601 time, such as 2027-01-01T10:00:00Z") from None
        return value


class Geometry(Notation):
    array = "geometry_wkt_data"

    def check(self, value: Any) -> Any:
        if type(value) is not str or len(value) > 1 << 24 or not _WKT.fullmatch(value):
            raise Broken("must be well-known text, such as POINT (1 2)")
        return value
