"""As much of a field's type as the client needs, to convert a caller's objects for that field."""

from typing import Any, Final, TypeAlias

Kind: TypeAlias = str | list[Any] | dict[str, Any]
"""A name below, `[kind]` for an array, or `{name: kind}` for a struct or a whole row."""

PLAIN: Final = "plain"  # booleans, text and dynamic fields, which take no conversion
INTEGER: Final = "integer"
FLOAT: Final = "float"
TIME: Final = "time"
JSON: Final = "json"  # a declared JSON field, which also takes JSON text
DENSE: Final = "dense"
BINARY: Final = "binary"
SPARSE: Final = "sparse"
UNKNOWN: Final = "unknown"  # the daemon has not seen the schema
