"""What Milvus's methods do, as far as the queue must know."""

WRITES = frozenset({"Insert", "Upsert", "Delete"})
READS = frozenset({"Query", "Search", "HybridSearch"})

FLUSHES = frozenset({"Flush", "FlushAll"})
STATISTICS = frozenset({"GetCollectionStatistics", "GetPartitionStatistics"})
# These act on the rows as they stand, so earlier writes must have arrived.
AFTER_WRITES = FLUSHES | STATISTICS | {"GetNamespaceStats", "CreateSnapshot", "Import"}

REMOVALS = frozenset({"DropCollection", "RenameCollection", "DropAlias", "AlterAlias"})
RELEASES = frozenset({"ReleaseCollection", "ReleasePartitions"})
LOADS = frozenset({"LoadCollection", "LoadPartitions"})

# These would redirect, revive, invalidate or strand a pending write, so none may be pending.
FENCED = frozenset(
    {*REMOVALS, *RELEASES, "TruncateCollection", "DropPartition", "DropNamespace", "CreateAlias"}
    | {"AlterCollection", "AlterCollectionField", "AlterCollectionSchema"}
    | {"AddCollectionField", "AddCollectionStructField", "AddCollectionFunction"}
    | {"AlterCollectionFunction", "DropCollectionFunction"}
)

# These would undo a drop, so they wait for one that is under way or may still land.
CREATIONS = frozenset({"CreateCollection", "CreatePartition"})
# The others among these only change what the catalog holds.
CHANGES = frozenset(
    {*FENCED, *CREATIONS, *LOADS, "CreateIndex", "AlterIndex", "DropIndex"}
    | {"CreateDatabase", "AlterDatabase", "DropDatabase", "RestoreSnapshot"}
)

HEALTH = frozenset({"CheckHealth", "GetComponentStates"})

_READ_ONLY = frozenset(
    {*READS, "Connect", "AllocTimestamp", "CheckHealth", "BatchDescribeCollection"}
    | {"RunAnalyzer", "CalcDistance", "ComputePhraseMatchSlop"}
)
_READ_ONLY_PREFIXES = ("Describe", "Get", "Has", "List", "Show", "Select")


def is_read_only(method: str) -> bool:
    return method in _READ_ONLY or method.startswith(_READ_ONLY_PREFIXES)


def is_safe_to_repeat(method: str) -> bool:
    return is_read_only(method) or method in RELEASES or method.startswith(("Load", "Flush"))
