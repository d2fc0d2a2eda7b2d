"""What a Search looks for, decoded. A cost is a distance, or a similarity with its sign turned."""

import uuid
from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import msgspec
import numpy as np

from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.dialect import Feature
from milvus_queue.milvus.fields.vectors import Sparse, Vector
from milvus_queue.milvus.proto import Message, common, milvus
from milvus_queue.milvus.proto import schema as schema_messages
from milvus_queue.milvus.raw_vectors import PAIR
from milvus_queue.milvus.server import Server
from milvus_queue.reads.evaluator.options import Options, decimals_of, is_on
from milvus_queue.reads.evaluator.rows import Inexact, float32_matrix, searchable
from milvus_queue.reads.evaluator.terms import Terms

MAX_VECTORS = 1024

# These say how hard an index should try, so they mean nothing to a search of every row.
_BREADTH = frozenset({"ef", "search_list", "itopk_size", "reorder_k"})
OPTIONS = _BREADTH.union(
    {"nprobe", "level", "refine_k", "search_width", "hints"},
    {"drop_ratio_search", "dim_max_score_ratio", "refine_factor"},
    {"nlist", "M", "efConstruction", "drop_ratio_build"},  # for building one; programs send them
    {"anns_field", "topk", "metric_type", "round_decimal", "radius", "range_filter"},
    {"search_iter_v2", "search_iter_batch_size", "search_iter_last_bound", "search_iter_id"},
)


class Bm25(NamedTuple):
    k1: float
    b: float
    mean_length: float = 0  # of a row, in tokens; see `sparse.with_statistics`


class Target(msgspec.Struct, frozen=True):
    field: str
    metric: str
    vectors: Any  # float32, one row each; or, for a sparse field, a list of arrays of `PAIR`
    least_cost: float
    cost_bound: float  # costs must be below it
    decimals: int  # -1 for no rounding
    has_breadth: bool  # an option ties the index's effort to the number of hits
    bm25: Bm25 | None
    # Of an iterator whose next page starts past this one's last score. So that it skips no row, a
    # page here includes all that tie with its last.
    token: str

    @property
    def sign(self) -> int:
        return _sign(self.metric)

    @property
    def queries(self) -> int:
        return len(self.vectors)

    @property
    def is_sparse(self) -> bool:
        return type(self.vectors) is list


def decode(request: Message, options: Options, collection: Collection, server: Server) -> Target:
    """Raises `Inexact`, and for a malformed option, whatever its conversion does."""
    fields = collection.schema.fields
    vector_fields = [name for name, field in fields.items() if isinstance(field.type, Vector)]
    [name] = [options["anns_field"]] if options.get("anns_field") else vector_fields
    index = _index_params(collection, name)
    metric = index.get("metric_type", "").upper()
    if options.get("metric_type", "").upper() not in ("", metric):
        raise Inexact("it names another metric than its index has")
    [given] = common.PlaceholderGroup.FromString(request.placeholder_group).placeholders
    if request.nq not in (0, len(given.values)) or not 0 < len(given.values) <= MAX_VECTORS:
        raise Inexact(f"it needs 1 to {MAX_VECTORS:,} vectors or texts")
    if request.dsl and request.dsl_type != common.BoolExprV1:
        raise ValueError("dsl_type")
    bm25 = Bm25(float(index.get("bm25_k1", 1.2)), float(index.get("bm25_b", 0.75)))
    pages = is_on(options, "search_iter_v2") and server.has(Feature.SEARCH_ITERATOR_V2)
    if pages and (len(given.values) > 1 or options["search_iter_batch_size"] != options["topk"]):
        raise Inexact("its iterator has several vectors, or two sizes")
    return Target(
        name,
        metric,
        _vectors(given, collection, name, metric),
        *_range(options, _sign(metric), pages=pages),
        decimals_of(options),
        has_breadth=not _BREADTH.isdisjoint(options),
        bm25=bm25 if metric == "BM25" else None,
        token=str(options.get("search_iter_id") or uuid.uuid4()) if pages else "",
    )


def _sign(metric: str) -> int:
    return 1 if metric == "L2" else -1


def _vectors(given: Message, collection: Collection, name: str, metric: str) -> Any:
    schema, values = collection.schema, given.values[:]
    field, dense = schema.fields[name], searchable(schema).get(name)
    if metric == "BM25" and given.type == common.VarChar:
        if name not in (terms := Terms(schema)).analyzed:
            raise Inexact(f"only Milvus has the analyzer of {name!r:.40}")
        return _pairs([terms.of_text(name, value.decode()) for value in values])
    wanted = common.PlaceholderType.Value(schema_messages.DataType.Name(field.data_type))
    if given.type != wanted or not field.type.sound(values):
        raise Inexact("it needs vectors of the field's type and dimension")
    if metric == "IP" and isinstance(field.type, Sparse) and name not in schema.outputs:
        return _pairs(values)
    if not dense or metric not in ("L2", "IP", "COSINE"):
        raise Inexact(f"only Milvus can search {name!r:.40} by {metric or 'no index'}")
    vectors = float32_matrix(dense, values)
    if metric == "COSINE" and not vectors.any(axis=1).all():
        raise Inexact("servers differ on the cosine of a zero vector")
    return vectors


def _pairs(raws: Sequence[bytes]) -> list[Any]:
    return [np.frombuffer(raw, PAIR) for raw in raws]


def _index_params(collection: Collection, field: str) -> Options:
    for index in milvus.DescribeIndexResponse.FromString(collection.indexes).index_descriptions:
        if index.field_name == field:
            params = {pair.key: pair.value for pair in index.params}
            return msgspec.json.decode(params.get("params") or "{}", type=Options) | params
    return {}


def _range(options: Options, sign: int, *, pages: bool) -> tuple[float, float]:
    """`range_filter` is the near end, and is included. `radius` is the far end, and is not."""
    with np.errstate(over="ignore"):
        near, far = (
            sign * float(np.float32(options[name] + 0)) if name in options else default
            for name, default in (("range_filter", -inf), ("radius", inf))
        )
        if not near < far or (far == inf and near != -inf):
            raise Inexact("servers differ on a range that is empty or has no radius")
        if pages and "search_iter_last_bound" in options:
            last = sign * np.float32(options["search_iter_last_bound"])
            near = max(near, float(np.nextafter(last, np.float32(inf))))
    return near, far
