"""Keeping an open mirror: applying what settles, and fetching from Milvus when that is due."""

from dataclasses import dataclass
from functools import partial
from math import inf

import structlog

from milvus_queue.concurrency.signals import Signal, now
from milvus_queue.concurrency.workers import Workers
from milvus_queue.core.circuit import backoff_s
from milvus_queue.core.settings import Live
from milvus_queue.delivery.senders import Senders
from milvus_queue.milvus.away import unless_away
from milvus_queue.milvus.catalog import Catalog, Collection
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link
from milvus_queue.reads.evaluator.rows import Inexact, require_plain, searchable
from milvus_queue.reads.fetcher import Fetcher
from milvus_queue.reads.mirror.copier import Copier
from milvus_queue.reads.mirror.follower import Follower
from milvus_queue.store.ledger import Ledger

log = structlog.get_logger()

FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.2, 60.0
_SAVE_POSITION_S = 60.0  # a start reads the journal from the position that was last saved
_REST_SHARE = 3  # after a copy, this many times its length passes before the next
_SPARE_BYTES = 16 << 20


class Replaced(Exception):
    """The files are of another collection, schema, server or journal."""


class NoRoom(Exception):
    """The mirror would take disk space that the journal may need."""


@dataclass(frozen=True)
class Upstream:
    """What every mirror is kept from."""

    ledger: Ledger
    link: Link
    catalog: Catalog
    senders: Senders
    workers: Workers
    live: Live

    def collection(self, lane: str) -> Collection:
        """Raises `Inexact` for one that cannot be mirrored."""
        if (collection := self.catalog.collections.get(lane)) is None:
            raise Replaced
        require_plain(collection)
        return collection

    def identity_of(self, collection: Collection) -> str:
        state, journal = self.ledger.state, getattr(self.ledger.journal, "identity", "")
        origin = collection.id, collection.schema.fingerprint
        return repr((journal, state.target, state.target_since, *origin))

    def require_room(self, more_bytes: int = 0) -> None:
        """A mirror gives way well before the journal would have to refuse a write."""
        kept_free = self.live.settings.journal.min_free * 2 + _SPARE_BYTES
        if self.ledger.journal.free_bytes() < kept_free + more_bytes:
            raise NoRoom("it would leave less disk than twice [journal] min_free")


class Upkeep:
    """Raises `Inexact`, `Replaced`, `NoRoom` and the store's errors, which all end the mirror."""

    def __init__(
        self, follower: Follower, upstream: Upstream, changed: Signal, *, copy: bool
    ) -> None:
        """With `copy`, a copy is due whatever the age of the rows."""
        self._follower, self._upstream, self._changed = follower, upstream, changed
        self._copy_wanted = copy
        self._copy_at, self._retry_at, self._failures = -inf, -inf, 0
        self._save_at = now() + _SAVE_POSITION_S
        self.delay: str | None = None  # why a fetch that is due has not happened

    def try_again(self) -> None:
        self._retry_at, self._failures = -inf, 0

    def age_s(self) -> float | None:
        """Since the start of the latest whole copy: what other hosts wrote later may be missing."""
        copied_at = self._follower.header.copied_at
        return copied_at and round(max(self._upstream.ledger.journal.clock() - copied_at, 0), 3)

    def save_soon(self) -> None:
        self._save_at = -inf

    def has_to_save(self) -> bool:
        unsaved = self._follower.header.applied < self._upstream.ledger.last
        return self._follower.behind or (unsaved and now() >= self._save_at)

    async def follow(self) -> None:
        """Check that the mirror may go on, and apply what has settled."""
        follower, upstream, more = self._follower, self._upstream, True
        while more:
            follower.require_sound()
            follower.collection = upstream.collection(follower.collection.lane)
            if upstream.identity_of(follower.collection) != follower.header.source:
                raise Replaced
            self._require_rows(follower.header.rows)
            upstream.require_room()
            if more := self.has_to_save():
                more = await follower.catch_up()
                self._save_at = now() + _SAVE_POSITION_S
            self._changed.fire()

    def _require_rows(self, rows: int) -> None:
        if rows > (most := self._upstream.live.settings.mirror.max_rows):
            raise Inexact(f"the collection has over {most:,} rows; raise [mirror] max_rows")

    async def fetch_if_due(self) -> None:
        follower, upstream = self._follower, self._upstream
        old = self._copy_wanted or (self.age_s() or 0) >= upstream.live.settings.mirror.refresh
        copy = (old or follower.missed or not follower.header.complete) and now() >= self._copy_at
        if not (upstream.link.up and (copy or follower.header.doubts) and now() >= self._retry_at):
            return
        if not follower.collection.loaded:
            self.delay = "the collection is not loaded"
            return
        try:
            self.delay = None
            await (self._copy() if copy else self._copier().resolve_doubts())
            self._failures = 0
        except Fault as fault:
            self._failures += 1
            self._retry_at = now() + backoff_s(
                self._failures, FIRST_BACKOFF_S, LONGEST_BACKOFF_S, 1
            )
            self.delay = f"Milvus does not give its rows: {fault.reason[:200]}"

    def _copier(self) -> Copier:
        link, senders, workers = self._upstream.link, self._upstream.senders, self._upstream.workers
        return Copier(
            self._follower, Fetcher(self._follower.collection, link, senders, workers), link
        )

    async def _copy(self) -> None:
        follower, upstream, began = self._follower, self._upstream, now()
        started_at, lane = upstream.ledger.journal.clock(), follower.collection.lane
        await unless_away(upstream.link, partial(upstream.catalog.refresh, lane))
        await self.follow()
        copier = self._copier()
        self._require_rows(rows := await copier.count())
        row_bytes = 4 * sum(dense.dim for dense in searchable(follower.collection.schema).values())
        upstream.require_room(max(rows - follower.header.rows, 0) * row_bytes)
        await copier.copy_all(started_at, self.follow)
        self._copy_wanted, self._copy_at = False, now() + (now() - began) * _REST_SHARE
        log.info("mirror copied", collection=lane, rows=follower.header.rows)
