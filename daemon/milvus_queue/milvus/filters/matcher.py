"""Whether a filter matches a row: yes, no, or None where that is not sure on every server."""

from collections.abc import Callable, Mapping
from typing import Any

from milvus_queue.core.ops import Row
from milvus_queue.milvus.filters.conditions import UNSURE, Condition, Conditions
from milvus_queue.milvus.filters.operands import Operands
from milvus_queue.milvus.filters.syntax import BadFilter, FilterTooLarge, parse
from milvus_queue.milvus.schema import Schema
from milvus_queue.milvus.server import Server


class Filter:
    """A filter that is bound to a schema. Raises `BadFilter`, `FilterTooLarge`.

    Rows are as the journal or `read_columns` gives them: dynamic keys stand beside the fields, and
    a string in a JSON field is JSON text. With `partial`, what a row leaves out is unknown, rather
    than null or the field's default. An empty filter matches every row.
    """

    def __init__(
        self,
        text: str,
        schema: Schema,
        templates: Mapping[str, Any] | None = None,
        *,
        partial: bool = False,
    ) -> None:
        operands = Operands(schema, templates or {}, partial=partial)
        self.text = text
        self.is_empty = not text or text.isspace()
        condition = Condition(lambda row: True)
        if not self.is_empty:
            condition = Conditions(operands, schema.key).of(parse(text, templates or ()))
        self.matches = condition.holds
        self.keys = condition.keys  # if not None, no row under any other key matches
        self.needle = condition.needle  # if not empty, only a row with this string matches
        self._refused_by = operands.refused_by

    def runs_on(self, server: Server) -> bool:
        """False if the server may refuse a construct that other servers take."""
        return server.grammar not in self._refused_by


def matcher(text: str, schema: Schema, *, partial: bool = False) -> Callable[[Row], bool | None]:
    """`Filter.matches`, but a filter that cannot be read gives None for every row."""
    try:
        return Filter(text, schema, partial=partial).matches
    except (BadFilter, FilterTooLarge):
        return UNSURE.holds
