"""A Query, Search or HybridSearch, decoded. Whatever is not understood in it makes it inexact."""

import re
from collections.abc import Hashable
from typing import NamedTuple

from google.protobuf.message import DecodeError
from msgspec import Struct
from msgspec.structs import replace

from milvus_queue.core.errors import InvalidWrite
from milvus_queue.milvus import consistency
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.columns import COUNT
from milvus_queue.milvus.dialect import Feature
from milvus_queue.milvus.fields.vectors import Sparse
from milvus_queue.milvus.filters.matcher import Filter
from milvus_queue.milvus.filters.quotes import fields_in
from milvus_queue.milvus.filters.syntax import BadFilter, FilterTooLarge
from milvus_queue.milvus.mutations import template_values
from milvus_queue.milvus.proto import Message, copy_of, milvus, unknown_option
from milvus_queue.milvus.schema import DYNAMIC, Schema
from milvus_queue.milvus.server import Server
from milvus_queue.reads.evaluator import rankers, targets
from milvus_queue.reads.evaluator.options import (
    Malformed,
    Options,
    decimals_of,
    options_in,
    window_of,
)
from milvus_queue.reads.evaluator.rows import Inexact, Stored, require_plain, require_room
from milvus_queue.reads.evaluator.targets import Target

_UNDERSTOOD = frozenset(
    {"base", "db_name", "collection_name", "partition_names", "output_fields"}
    | {"guarantee_timestamp", "consistency_level", "use_default_consistency"}
    | {"expr", "expr_template_values", "query_params", "not_return_all_meta"}
    | {"dsl", "dsl_type", "placeholder_group", "nq", "search_params"}
    | {"requests", "rank_params"}
)
_OPTIONS = frozenset({"offset", "iterator", "collection_id"})
_HYBRID_OPTIONS = rankers.OPTIONS | {"limit", "offset", "round_decimal"}
# Each search of a hybrid one takes these from the whole, whatever it says itself.
_SHARED = (
    *("db_name", "collection_name", "partition_names", "output_fields"),
    *("guarantee_timestamp", "consistency_level", "use_default_consistency"),
)
_MOST_SEARCHES = 1024
_VALUES = re.compile(r""""[^"]*"?|'[^']*'?|[-\d., ]+""")


class Outputs(NamedTuple):
    names: list[str]  # as a reply lists them
    fields: list[str]
    dynamic: frozenset[str] | None  # the dynamic keys; None for all of them


class Fusion(NamedTuple):
    """What a HybridSearch looks for. A row's cost is its ranker's score with the sign turned."""

    searches: list["Question"]
    shares: list[rankers.Share]
    queries: int
    decimals: int
    sign: int = -1


class Question(Struct, frozen=True):
    collection: Collection
    filter: Filter
    partitions: frozenset[str]  # empty for all of them
    outputs: Outputs | None  # None for a count
    offset: int
    end: int | None  # offset + limit
    target: Target | None = None
    fusion: Fusion | None = None
    is_iterator: bool = False

    @property
    def ranked_by(self) -> Target | Fusion | None:
        return self.target or self.fusion

    @property
    def parts(self) -> list["Question"]:
        """The searches of a hybrid one, or else just itself."""
        return self.fusion.searches if self.fusion else [self]

    @property
    def effort(self) -> int:
        """Roughly, how many times over each row is worked on."""
        vectors = self.ranked_by.queries if self.ranked_by else 1
        return vectors + len(self.filter.text) // 100

    def selects(self, stored: Stored) -> bool | None:
        if self.partitions and stored.partition not in self.partitions:
            return False
        return self.filter.matches(stored.row)


def decode(method: str, request: Message, collection: Collection, server: Server) -> Question:
    """Raises `Inexact`, also for a request that Milvus would refuse."""
    require_plain(collection)
    is_hybrid = method == "HybridSearch"
    if option := unknown_option(
        request, _UNDERSTOOD | {"function_score"} if is_hybrid else _UNDERSTOOD
    ):
        raise Inexact(f"it uses {option}")
    partitions = frozenset(request.partition_names)
    if partitions and (
        collection.schema.partition_key or not partitions.issubset(collection.partitions)
    ):
        raise Inexact("it names a partition that the collection is not known to have")
    if not partitions.isdisjoint(collection.released):
        raise Malformed("it names a partition that is not loaded")
    if collection.released:
        partitions = partitions or frozenset(collection.partitions).difference(collection.released)
        if not partitions:
            raise Malformed("no partition is loaded")
    read = Filter("", collection.schema) if is_hybrid else filter_of(request, collection.schema)
    names = [*request.output_fields]
    counts = method == "Query" and [name.strip().lower() for name in names] == [COUNT]
    _require_loaded(collection, {*(() if counts else names), *fields_in(read.text)})
    outputs = None if counts else _outputs(names, collection, server, with_key=method == "Query")
    question = Question(collection, read, partitions, outputs, 0, None)
    try:
        return _DECODERS[method](request, question, server)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError, DecodeError) as error:
        raise Malformed(f"an option is missing or malformed ({error!r:.80})") from None


def _options(pairs: Message, known: frozenset[str], collection: Collection) -> Options:
    options = options_in(pairs, _OPTIONS | known)
    if int(options.get("collection_id", 0)) not in (0, collection.id) and collection.id:
        raise Malformed("its iterator began on another collection of this name")
    return options


def _query(request: Message, question: Question, server: Server) -> Question:
    iterates, counts = consistency.is_iterator(request), question.outputs is None
    known = frozenset({"limit", "reduce_stop_for_best" if iterates else "limit"})
    options = _options(request.query_params, known, question.collection)
    if "limit" in options and not counts:
        offset, end = window_of(options["limit"], options)
        return replace(question, offset=offset, end=end, is_iterator=iterates)
    if "limit" in options or int(options.get("offset", 0)) or iterates:
        raise Inexact("servers differ on an offset with no limit, and on a limited count")
    if question.filter.is_empty and not counts and not server.dialect.reads_everything:
        raise Malformed("a query with no filter needs a limit")
    return question


def _search(request: Message, question: Question, server: Server) -> Question:
    options = _options(request.search_params, targets.OPTIONS, question.collection)
    offset, end = window_of(options["topk"], options)
    target = targets.decode(request, options, question.collection, server)
    _require_loaded(question.collection, {target.field})
    if (iterates := consistency.is_iterator(request)) and target.bm25:
        raise Inexact("an iterator goes by scores, and each write changes those of BM25")
    return replace(question, offset=offset, end=end, target=target, is_iterator=iterates)


def _hybrid(request: Message, question: Question, server: Server) -> Question:
    if not server.may_have(Feature.HYBRID_SEARCH):
        raise Inexact("this Milvus has no hybrid search")
    if not 0 < len(request.requests) <= _MOST_SEARCHES:
        raise Malformed(f"it needs 1 to {_MOST_SEARCHES:,} searches")
    searches = [decode("Search", one, question.collection, server) for one in searches_in(request)]
    wanted = [one.target for one in searches if one.target]
    [queries] = {target.queries for target in wanted}
    if queries * len(searches) > targets.MAX_VECTORS or any(one.is_iterator for one in searches):
        raise Inexact(f"it has over {targets.MAX_VECTORS:,} vectors or texts, or an iterator")
    require_room(question.collection, queries * sum(one.end or 0 for one in searches))
    options = options_in(request.rank_params, _HYBRID_OPTIONS)
    offset, end = window_of(options["limit"], options)
    shares = rankers.decode(request, options, wanted, server)
    fusion = Fusion(searches, shares, queries, decimals_of(options))
    return replace(question, offset=offset, end=end, fusion=fusion)


_DECODERS = {"Query": _query, "Search": _search, "HybridSearch": _hybrid}


def searches_in(hybrid: Message) -> list[Message]:
    """Each as a request that can stand alone."""
    shared = milvus.SearchRequest(**{name: getattr(hybrid, name) for name in _SHARED})
    searches = [*map(copy_of, hybrid.requests)]
    for search in searches:
        for name in _SHARED:
            search.ClearField(name)
        search.MergeFrom(shared)
    return searches


def kind_of(request: Message) -> Hashable:
    """The same for reads that differ only in their values. It is quick, and so it is rough."""
    first = request.requests[0] if getattr(request, "requests", None) else request
    is_query = isinstance(first, milvus.QueryRequest)
    filter = first.expr if is_query else getattr(first, "dsl", "")
    options = first.query_params if is_query else getattr(first, "search_params", ())
    field = "" if is_query else next((o.value for o in options if o.key == "anns_field"), "")
    is_strong = consistency.is_strong(request)
    return _VALUES.sub("", filter[:200]), len(options), field, is_strong


def _require_loaded(collection: Collection, names: set[str]) -> None:
    """Some servers refuse a field that is not loaded, some leave it out, and some fetch it."""
    fields = collection.schema.fields
    used = {name if name in fields else DYNAMIC for name in names}
    if collection.unloaded and ("*" in names or not used.isdisjoint(collection.unloaded)):
        raise Inexact(f"the field {collection.unloaded[0]} is not loaded")


def filter_of(request: Message, schema: Schema) -> Filter:
    """Raises `Inexact`."""
    try:
        text = request.expr if isinstance(request, milvus.QueryRequest) else request.dsl
        return Filter(text, schema, template_values(request))
    except (BadFilter, InvalidWrite) as why:
        raise Malformed(f"its filter cannot be read: {why}") from None
    except FilterTooLarge as why:
        raise Inexact(str(why)) from None


def _outputs(
    asked: list[str], collection: Collection, server: Server, *, with_key: bool
) -> Outputs:
    schema = collection.schema
    hidden = {name for name in schema.outputs if isinstance(schema.fields[name].type, Sparse)}
    everything = [name for name in schema.fields if name not in hidden] + [DYNAMIC] * schema.dynamic
    if not asked and server.dialect.reads_everything:
        asked = [name for name in everything if name != schema.key]
    names = [name for given in asked for name in (everything if given == "*" else [given])]
    names = [*dict.fromkeys(names + [schema.key] * with_key)]
    dynamic = frozenset(names) - schema.fields.keys()
    for name in names:
        plain_key = schema.dynamic and (name == DYNAMIC or (name.isascii() and name.isidentifier()))
        if name in hidden or (name in dynamic and not plain_key):
            raise Inexact(f"the output field {name!r:.40} is not one that is returned here")
    fields = [name for name in schema.fields if name in names]
    return Outputs(names, fields, None if DYNAMIC in dynamic else dynamic)
