"""A mirror's answer to a read: its rows, with the pending writes laid over them."""

from msgspec.structs import replace

from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.filters.matcher import Filter
from milvus_queue.milvus.proto import Message
from milvus_queue.milvus.server import Server
from milvus_queue.reads.evaluator import questions, replies, sparse
from milvus_queue.reads.evaluator.matches import Found, find, fuse, merge
from milvus_queue.reads.evaluator.pending import Pending
from milvus_queue.reads.evaluator.questions import Question
from milvus_queue.reads.evaluator.rows import Inexact, Table
from milvus_queue.reads.evaluator.targets import Target
from milvus_queue.reads.mirror.store import Store
from milvus_queue.reads.snapshots import Snapshot


class InDoubt(Inexact):
    """The answer depends on rows that only Milvus can settle."""


def answer(
    method: str, request: Message, snapshot: Snapshot, server: Server, store: Store
) -> bytes:
    """The store must have every write from before the snapshot's. Raises `Inexact`."""
    question = answerable(method, request, snapshot.pending.effects.collection, server)
    found = [_find(one, snapshot, store) for one in question.parts]
    return replies.encode(question, fuse(question, found) if question.fusion else found[0])


def answerable(method: str, request: Message, collection: Collection, server: Server) -> Question:
    """Raises `Inexact` for a read that no mirror answers."""
    question = questions.decode(method, request, collection, server)
    if not all(one.filter.runs_on(server) for one in question.parts):
        raise Inexact("whether its filter is valid can be told only by Milvus")
    return question


def _find(question: Question, snapshot: Snapshot, store: Store) -> Found:
    pending = snapshot.pending
    if (target := question.target) and target.bm25:
        question = replace(question, target=_with_statistics(question, target, snapshot, store))
    parts = [find(question, table) for table in _pending_rows(question, snapshot, store)]
    return merge(question, [*parts, _from_store(question, pending, store)])


def _pending_rows(question: Question, snapshot: Snapshot, store: Store) -> list[Table]:
    pending, among = snapshot.pending, question.filter.keys
    _require_no_doubt(question, pending, store)
    open_keys = pending.open_keys(among)
    if max(store.ahead_until(open_keys).values(), default=0) >= snapshot.first_append:
        raise Inexact("a pending change to an array may have been made already")
    return pending.tables(among, store.get(open_keys), question.selects)


def _with_statistics(
    question: Question, target: Target, snapshot: Snapshot, store: Store
) -> Target:
    """Every live row counts towards a BM25 score, whatever the search's filter and partitions."""
    pending, collection = snapshot.pending, question.collection
    if collection.released:
        raise Inexact("servers differ on BM25's statistics while a partition is released")
    everything = replace(question, filter=Filter("", collection.schema), partitions=frozenset())
    tables = _pending_rows(everything, snapshot, store)
    gone, spares = store.slots_of(pending.touched(None)), pending.spares()
    for step in pending.filter_deletes:
        assert step.filter
        for slot, stored in store.scan(step.filter, ordered=False):
            if (is_spared := spares(stored)) is None:
                raise Inexact("which rows a pending delete takes can be told only by Milvus")
            gone += [] if is_spared else [slot]
    holders = [(store.postings(target.field), gone)]
    return sparse.with_statistics(
        target, holders + [(t.postings(target.field), []) for t in tables]
    )


def _require_no_doubt(question: Question, pending: Pending, store: Store) -> None:
    """A row that may have been deleted does not matter to a read that leaves it out either way."""
    header, among = store.header, question.filter.keys
    doubts = (header.doubts if among is None else header.doubts & among) - pending.known.keys()
    is_here_or_gone = header.only_deletes_in_doubt and doubts.isdisjoint(header.conflicts)
    if doubts and is_here_or_gone and doubts.isdisjoint(pending.open):
        spares, rows = pending.spares(), store.get(doubts).values()
        doubts = {row.key for row in rows if False not in (spares(row), question.selects(row))}
    if doubts:
        raise InDoubt


def _from_store(question: Question, pending: Pending, store: Store) -> Found:
    counts_all = question.outputs is None and question.filter.is_empty and not question.partitions
    if counts_all and not pending.filter_deletes:
        return Found(count=store.header.rows - len(store.slots_of(pending.touched(None))))
    return find(question, store, pending.spares())
