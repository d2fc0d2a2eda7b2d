"""Refusing a filter that Milvus would surely refuse, for when Milvus is not there to say so."""

from contextlib import suppress

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.milvus.filters.conditions import Conditions
from milvus_queue.milvus.filters.operands import Operands
from milvus_queue.milvus.filters.syntax import BadFilter, FilterTooLarge, parse
from milvus_queue.milvus.schema import Schema


def check_filter(text: str, schema: Schema | None) -> None:
    """Raises `InvalidWrite` for bad syntax and, given a schema, for a wrong name or type.

    A filter that is too large to read quickly passes, and so does any part of one that is not
    evaluated here: Milvus judges those.
    """
    try:
        with suppress(FilterTooLarge):
            tree = parse(text)
            if schema:
                Conditions(Operands(schema, {}, partial=False), schema.key).of(tree)
    except BadFilter as why:
        raise InvalidWrite.at(f"cannot parse the filter {text[:120]!r}: {why}") from None
