"""Answering a read from Milvus and the pending writes together, without waiting for delivery.

    answer = merge(Milvus's answer, less the rows that pending writes touch; those rows as they end)

Milvus gets the caller's read under the caller's token, so a caller that Milvus refuses sees no
pending row. The one exception is a query whose every row is pending, to which Milvus has nothing to
add: if it has just answered a query, and the caller is known to have the right, it is not asked.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import TypeVar
from weakref import WeakKeyDictionary

from milvus_queue.concurrency.signals import now
from milvus_queue.concurrency.tasks import meanwhile
from milvus_queue.concurrency.workers import Workers
from milvus_queue.core import timeouts
from milvus_queue.core.ops import Key
from milvus_queue.delivery.sender import Sender
from milvus_queue.delivery.senders import Senders
from milvus_queue.milvus import consistency, provisional
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.dialect import Feature
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.filters.literals import keys_filter
from milvus_queue.milvus.filters.quotes import fields_in
from milvus_queue.milvus.link import Link, decode_reply
from milvus_queue.milvus.proto import Message
from milvus_queue.milvus.walk import MAX_PAGE
from milvus_queue.reads.evaluator import questions, replies, subqueries
from milvus_queue.reads.evaluator.matches import Found, find, fuse, merge
from milvus_queue.reads.evaluator.options import Malformed
from milvus_queue.reads.evaluator.pending import Pending
from milvus_queue.reads.evaluator.questions import Question
from milvus_queue.reads.evaluator.rows import Inexact, Stored
from milvus_queue.reads.fetcher import Fetcher
from milvus_queue.reads.snapshots import Snapshot, Snapshots

MAX_KEYS = 10_000  # that one filter leaves out
MAX_PARTITIONS = 32  # that are asked, one by one, for the rows that pending writes change
_SPARE_HITS = 10
_KEY_BYTES, _HIT_BYTES = 256, 2048  # guesses, which only decide whether work is worth a thread
_FEW_ROWS = 256  # merging this many is quicker than delivering them

T = TypeVar("T")

Ask = Callable[[Message, set[Key]], Awaitable[bytes]]
"""Takes a request to Milvus as the caller, and gives the reply, which may be a refusal.

The keys are those that pending writes touch.
"""


@dataclass(eq=False)
class Overlay:
    """Raises `Inexact`, `Malformed` if Milvus refuses, and whatever `ask` does."""

    _link: Link
    _senders: Senders
    _snapshots: Snapshots
    _workers: Workers
    answered: int = 0
    _readable_until: WeakKeyDictionary[Sender, float] = field(default_factory=WeakKeyDictionary)

    async def is_quick(self, request: Message, name: str) -> bool:
        """Whether merging adds no call to Milvus, and gives what waiting for delivery would."""
        collection = self._senders.shared.catalog.known(name)
        is_few = self._senders.of(name).pending <= _FEW_ROWS
        # Only Milvus can keep an iterator's later pages to the view of its first.
        if collection and is_few and not consistency.is_iterator(request):
            with suppress(Inexact):
                return (await self._snapshots.take(collection)).pending.is_self_contained
        return False

    async def decode(
        self, method: str, request: Message, collection: Collection, size: int
    ) -> Question:
        work = partial(questions.decode, method, request, collection, self._link.server)
        return await self._workers.run(work, size)

    async def merged(
        self,
        method: str,
        request: Message,
        question: Question,
        ask: Ask,
        has_right: Callable[[], bool],
    ) -> bytes:
        if any(one.target and (one.target.bm25 or one.target.token) for one in question.parts):
            raise Inexact("Milvus's part of a BM25 search or a search iterator cannot be set apart")

        async def find_all() -> Found:
            if not question.fusion:
                return await self._find(method, request, question, ask, has_right)
            pairs = zip(questions.searches_in(request), question.parts, strict=True)
            return fuse(question, [await self._find("Search", *pair, ask) for pair in pairs])

        if self._may_name_a_new_field(question):
            found, _ = await meanwhile(find_all(), partial(self._require_schema, question))
        else:
            found = await find_all()
        reply = await self._workers.run(partial(replies.encode, question, found), _size_of([found]))
        self.answered += 1
        return reply

    def _may_name_a_new_field(self, question: Question) -> bool:
        """A name that is cached as a dynamic key may be a field by now, with a default."""
        schema = question.collection.schema
        if not (schema.dynamic and self._link.server.may_have(Feature.ADDS_FIELDS)):
            return False
        return any(fields_in(part.filter.text) - schema.fields.keys() for part in question.parts)

    async def _require_schema(self, question: Question) -> None:
        cached = question.collection
        with suppress(Fault):
            present = await self._senders.shared.catalog.describe(cached.lane)
            if present.schema.fingerprint != cached.schema.fingerprint:
                raise Inexact("the collection's schema has just changed")

    async def _find(
        self,
        method: str,
        request: Message,
        question: Question,
        ask: Ask,
        has_right: Callable[[], bool] = lambda: False,
    ) -> Found:
        sender = self._senders.of(question.collection.lane)
        if not sender.held_up and sender.pending > MAX_KEYS:
            raise _too_many()  # and reading them all, again after each pass, would slow delivery
        snapshot, among = await self._snapshots.take(question.collection), question.filter.keys
        pending = snapshot.pending
        if question.is_iterator and pending.first_keyless < inf:
            raise Inexact("an iterator cannot go on from a provisional key")
        hidden = await self._touched(pending, among)
        open_keys = pending.open_keys(among)
        earlier = await self._rows(self._fetcher(pending), open_keys) if open_keys else {}
        if self._is_overtaken(snapshot, has_open_keys=bool(open_keys)):
            raise Inexact("pending writes were being delivered during the read")

        def find_own() -> list[Found]:
            tables = pending.tables(among, earlier, question.selects)
            return [find(question, table) for table in tables]

        size = inf if earlier else snapshot.size if among is None else len(among) * _HIT_BYTES
        own = partial(self._workers.run, find_own, size * question.effort)
        is_all_pending = method == "Query" and among and hidden >= among and not open_keys
        if is_all_pending and self._would_be_served(question, sender) and has_right():
            parts = await own()
        else:
            asking = self._from_milvus(method, request, question, hidden, ask)
            theirs, ours = await meanwhile(asking, own)
            parts = [theirs, *ours]
            if method == "Query":
                self._readable_until[sender] = now() + timeouts.READABLE_TRUST_S
        if pending.first_keyless < inf and self._may_have_sent(snapshot, pending.first_keyless):
            raise Inexact("rows that have no keys yet were being delivered during the read")
        return await self._workers.run(partial(merge, question, parts), _size_of(parts))

    def _would_be_served(self, question: Question, sender: Sender) -> bool:
        is_well = self._link.up and not sender.fault and question.collection.loaded
        is_recent = now() < self._readable_until.get(sender, -inf)
        return is_well and is_recent and question.filter.runs_on(self._link.server)

    async def _without(self, request: Message, collection: Collection, keys: set[Key]) -> Message:
        work = partial(subqueries.without_keys, request, collection.schema, keys, self._link.server)
        return await self._workers.run(work, request.ByteSize() + len(keys) * _KEY_BYTES)

    async def _touched(self, pending: Pending, among: frozenset[Key] | None) -> set[Key]:
        """Milvus says which rows the deletes by filter match, so it need not be guessed."""
        schema, texts = pending.effects.schema, defaultdict(list)
        keys = {key for key in pending.touched(among) if not provisional.inner_of(schema, key)}
        for step in pending.filter_deletes if len(keys) <= MAX_KEYS else ():
            assert step.filter
            texts[step.partition].append(f"({step.filter.text})")
        fetcher = self._fetcher(pending)
        for partition, terms in texts.items():
            text = " or ".join(terms)
            if among is not None:
                text = f"({text}) and {keys_filter(fetcher.collection.schema.key, among)}"
            matched = await _or_inexact(fetcher.keys(text, partition))
            if partition and not self._link.server.dialect.has_one_key_space:
                await self._rows(fetcher, matched)  # makes sure that no key has a row elsewhere
            keys.update(matched)
        if texts:
            # A row that is already gone matched nothing here, so an older view must not show it.
            self._senders.of(fetcher.collection.lane).require_latest_view()
        if len(keys) > MAX_KEYS:
            raise _too_many()
        return keys

    def _is_overtaken(self, snapshot: Snapshot, *, has_open_keys: bool) -> bool:
        """Whether what was just fetched may be too new for the snapshot's writes to apply to."""
        sender = self._senders.of(snapshot.pending.effects.collection.lane)
        # Milvus may have taken part of the first run. That is safe to apply again; no more is.
        if has_open_keys and self._may_have_sent(snapshot, snapshot.first_append):
            return True
        has_fetched = has_open_keys or bool(snapshot.pending.filter_deletes)
        return has_fetched and sender.may_have_sent_after(snapshot.seqs[-1])

    def _may_have_sent(self, snapshot: Snapshot, seq: float) -> bool:
        """Whether Milvus may have the write at `seq`, or any of the snapshot's has settled."""
        lanes = self._senders.of(snapshot.pending.effects.collection.lane).lanes().values()
        return any(lane.tried >= seq for lane in lanes) or not self._snapshots.is_unsettled(
            snapshot
        )

    async def _rows(self, fetcher: Fetcher, keys: list[Key]) -> dict[Key, Stored]:
        if len(keys) > MAX_KEYS or len(fetcher.partitions) > MAX_PARTITIONS:
            raise _too_many()
        rows: dict[Key, Stored] = {}
        for page in fetcher.pages(keys):
            rows |= await _or_inexact(fetcher.rows(page, fetcher.partitions))
        return rows

    def _fetcher(self, pending: Pending) -> Fetcher:
        return Fetcher(pending.effects.collection, self._link, self._senders, self._workers)

    async def _from_milvus(
        self, method: str, request: Message, question: Question, hidden: set[Key], ask: Ask
    ) -> Found:
        server, end = self._link.server, question.end

        async def first(asked: Message, count: int | None) -> Found:
            answer = await ask(subqueries.from_the_start(asked, question, count, server), hidden)
            if fault := self._link.fault_in(reply := decode_reply(method, answer)):
                # The caller's own read may be sound, and only this rewriting of it not.
                raise Malformed(f"Milvus refused its part ({fault.reason[:200]})")
            return await self._workers.run(partial(replies.decode, question, reply), len(answer))

        if question.target and end:
            # A long list of keys in its filter makes a search much slower, and few of them are
            # ever near. So first ask for a few hits more than are wanted, and drop those rows.
            spare = 0 if question.target.has_breadth else min(len(hidden), max(end, _SPARE_HITS))
            count = min(end + spare, MAX_PAGE)
            found = (await first(request, count)).hits
            kept = [[hit for hit in hits if hit.key not in hidden] for hits in found]
            if all(len(k) >= end or len(f) < count for k, f in zip(kept, found, strict=True)):
                return Found(hits=kept)
        return await first(await self._without(request, question.collection, hidden), end)


def _size_of(parts: list[Found]) -> int:
    return sum(len(hits) for part in parts for hits in part.hits) * _HIT_BYTES


async def _or_inexact(fetching: Awaitable[T]) -> T:
    try:
        return await fetching
    except Fault as fault:
        raise Inexact(
            f"Milvus did not give the rows that pending writes touch: {fault.reason}"
        ) from None


def _too_many() -> Inexact:
    return Inexact(
        f"pending writes touch over {MAX_KEYS:,} rows, or rows in over {MAX_PARTITIONS} partitions"
    )
