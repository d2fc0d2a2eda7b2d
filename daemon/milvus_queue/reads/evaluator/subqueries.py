"""The requests that get Milvus's part of an answer, when this host has the rest."""

from collections.abc import Collection as Keys
from copy import copy

from milvus_queue.core.ops import Key
from milvus_queue.milvus.filters.literals import keys_filter
from milvus_queue.milvus.proto import Message, common, milvus, pairs
from milvus_queue.milvus.schema import Schema
from milvus_queue.milvus.server import Server
from milvus_queue.reads.evaluator.questions import Question, filter_of


def without_keys(request: Message, schema: Schema, keys: Keys[Key], server: Server) -> Message:
    """A copy of a Query, Search or HybridSearch that leaves these rows out. Raises `Inexact`."""
    narrowed = copy(request)
    hybrid = isinstance(narrowed, milvus.HybridSearchRequest)
    left_out = f"not ({server.dialect.spell(keys_filter(schema.key, keys))})"
    for part in (narrowed.requests if hybrid else [narrowed]) if keys else ():
        # Only a filter that parses is sure to stay inside the brackets that are put around it.
        given = filter_of(part, schema)
        text = left_out if given.is_empty else f"({given.text}) and {left_out}"
        if isinstance(part, milvus.QueryRequest):
            part.expr = text
        else:
            part.dsl, part.dsl_type = text, common.BoolExprV1
    return narrowed


def from_the_start(
    request: Message, question: Question, count: int | None, server: Server
) -> Message:
    """A copy that asks for the first `count` rows, unrounded, so that others can be merged in."""
    widened = copy(request)
    if count is None:
        return widened
    if question.target:
        options, changes = widened.search_params, {"topk": count, "round_decimal": -1}
    else:
        options, changes = widened.query_params, {"limit": count}
        if not server.dialect.sorts_queries:
            changes["iterator"] = True
    kept = [(p.key, p.value) for p in options if p.key != "offset" and p.key not in changes]
    del options[:]
    options.extend(pairs(**dict(kept), **changes))
    return widened
