"""How one kind of server differs from another. `lite/` has the only dialect besides this one."""

from enum import Enum, Flag, auto
from typing import NamedTuple

from milvus_queue.core.ops import Row
from milvus_queue.milvus.filters.literals import respell_for_full_milvus
from milvus_queue.milvus.proto import Message
from milvus_queue.milvus.schema import Schema

UNTYPED = 65535
"""The code of any error to which Milvus has given no code of its own."""

_LEGACY_NOT_FOUND = 4


Release = tuple[int, int, int]


class _Support(NamedTuple):
    name: str
    since: Release


class Feature(Enum):
    # Milvus 2.3 had releases whose Upsert hashed the wrong field (milvus-io/milvus#30772).
    PLACES_UPSERTS = _Support("upserting into the partition key's partition", (2, 4, 0))
    HYBRID_SEARCH = _Support("a hybrid search", (2, 4, 0))
    AS_OF_READS = _Support("a read as of a past time", (2, 5, 0))  # and it must pass a trial
    SEARCH_ITERATOR_V2 = _Support("a search iterator that goes by the last score", (2, 5, 5))
    ADDS_FIELDS = _Support("adding a field to a collection", (2, 6, 0))
    RANKING_FUNCTIONS = _Support("a ranker as a function, or without norm_score", (2, 6, 0))
    PARTIAL_UPDATE = _Support("an update or a partial upsert", (2, 6, 2))
    NAMESPACES = _Support("a namespace", (2, 6, 2))
    REFUSES_REPEATED_KEYS = _Support("refusing a key twice in one upsert", (2, 6, 8))
    FIELD_OPS = _Support("field_ops", (2, 6, 17))
    NATIVE_REST = _Support("JSON fields and arrays as plain JSON in REST", (3, 0, 1))


class Grammar(Flag):
    """The parsers of filters. Each refuses something that another takes."""

    LITE = auto()
    V2_3 = auto()
    V2_4 = auto()  # also an unknown release: it may lack what is new, but is not sure to
    NEW = auto()
    OLD = V2_3 | V2_4
    FULL = OLD | NEW
    ALL = FULL | LITE


class Dialect:
    """Full Milvus. The rest of the daemon asks these questions, and never whether it is Lite."""

    name = "Milvus"
    features: frozenset[Feature] | None = None  # None where they follow from the release
    has_rest = True  # it serves the REST API
    takes_large_headers = True  # over 8 KiB, as a service mesh may add
    checks_tokens = True  # it can be set up to refuse a caller
    # Not CheckHealth, which polls every node of a cluster and is slow if any one is.
    probe_method = "GetComponentStates"
    replacing_method = "Upsert"  # stores a row whole, and can be repeated
    describes_aliases = True  # a collection's description lists them
    has_one_key_space = False  # a key has one row, whatever its partition
    has_one_view = False  # every read sees every write, whatever its consistency level
    sorts_queries = True  # by key, and not only for an iterator
    reads_everything = False  # for a read that names no fields, or has no filter and no limit
    lists_deleted_ids = False  # in its reply to a delete by id
    forgets_loads = False  # it restarts with every collection released
    needs_locks = False  # some calls to a collection go wrong if they overlap

    def code_of(self, status: Message) -> int:
        """The code that full Milvus gives to this failure."""
        # DescribeCollection reports a missing collection in the old forms, with no code.
        absent = status.error_code == _LEGACY_NOT_FOUND or "can't find collection" in status.reason
        return int(status.code or (100 if absent else UNTYPED))

    def check_values(self, schema: Schema, rows: list[Row]) -> None:
        """Raises `InvalidWrite` if this server refuses a value that its field's type takes."""

    def grammar(self, release: Release | None) -> Grammar:
        if release and release < (2, 4, 0):
            return Grammar.V2_3
        return Grammar.NEW if release and release >= (2, 5, 0) else Grammar.V2_4

    def spell(self, filter: str) -> str:
        """The filter, in a spelling that this server's parser reads right."""
        return respell_for_full_milvus(filter)
