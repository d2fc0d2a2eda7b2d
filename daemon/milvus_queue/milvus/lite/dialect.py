"""Where Milvus Lite behaves unlike full Milvus."""

from milvus_queue.milvus.dialect import UNTYPED, Dialect, Feature, Grammar, Release
from milvus_queue.milvus.lite import values
from milvus_queue.milvus.proto import Message

VERSION_PREFIX = "milvus_lite"
_INVALID, _UNEXPECTED = 6, 1


class Lite(Dialect):
    name = "Milvus Lite"
    features = frozenset(
        {
            Feature.PLACES_UPSERTS,
            Feature.PARTIAL_UPDATE,
            Feature.NATIVE_REST,
            Feature.HYBRID_SEARCH,
            Feature.RANKING_FUNCTIONS,
        }
    )
    has_rest = takes_large_headers = checks_tokens = False
    probe_method = "GetVersion"
    replacing_method = "Insert"  # its Upsert merges into the old row, and its Insert replaces
    describes_aliases = False
    has_one_key_space = True
    has_one_view = True
    sorts_queries = False
    reads_everything = True
    lists_deleted_ids = True
    forgets_loads = True
    needs_locks = True
    check_values = staticmethod(values.check_values)

    def code_of(self, status: Message) -> int:
        """Lite has one code for everything that is invalid, a missing database included."""
        no_database = "database" in status.reason.lower() and "not exist" in status.reason
        code = super().code_of(status)
        return {_INVALID: 800 if no_database else 1100, _UNEXPECTED: UNTYPED}.get(code, code)

    def grammar(self, release: Release | None) -> Grammar:
        return Grammar.LITE

    def spell(self, filter: str) -> str:
        """Lite reads raw UTF-8 right, and refuses most escapes."""
        return filter
