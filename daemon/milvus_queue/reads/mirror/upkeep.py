"""Keeping an open mirror: applying what settles, and fetching from Milvus when that is due."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import inf

import structlog

from milvus_queue.concurrency.signals import Signal, now
from milvus_queue.concurrency.workers import Workers
from milvus_queue.core import timeouts
from milvus_queue.core.circuit import backoff_s
from milvus_queue.core.ops import Key
from milvus_queue.core.settings import Live
from milvus_queue.delivery.senders import Senders
from milvus_queue.milvus.away import unless_away
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.faults import Fault
from milvus_queue.milvus.link import Link
from milvus_queue.reads.evaluator.rows import Inexact, require_plain, searchable
from milvus_queue.reads.fetcher import Fetcher
from milvus_queue.reads.mirror.copier import Copier
from milvus_queue.reads.mirror.follower import Follower
from milvus_queue.reads.mirror.kept import Kept
from milvus_queue.reads.mirror.lookout import Count, Sighting, Verdict
from milvus_queue.reads.mirror.store import Store
from milvus_queue.store.ledger import Ledger
from roll_journal import Damaged

log = structlog.get_logger()

FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.2, 60.0
_SAVE_POSITION_S = 60.0  # a start reads the journal from the position that was last saved
# After a piece of work, this many times its length passes before the next.
_NAMED_REST, _AUTOMATIC_REST = 3, 20
_COUNT_EVERY_S, _IN_USE_S, _HOUR_S, _DAY_S = 30.0, 600.0, 3600.0, 86_400.0
_AUTOMATIC_ROWS = 100_000
_COPIES_AT_ONCE = 2
_SPARE_BYTES = 16 << 20


class Replaced(Exception):
    """The files are of another collection, schema, server or journal."""


class Vanished(Replaced):
    """Milvus has lost the collection, or has another in its place."""


class NoRoom(Exception):
    """The mirror would take disk space that the journal may need."""


class WritesAreWaiting(Exception):
    """The rows must not be brought up to date now."""


@dataclass
class Usage:
    """Why a collection has a mirror. This outlives the mirror's files."""

    automatic: bool
    used_at: float = -inf  # the latest read or write through the daemon
    must_make_way: bool = False
    shared_at: float | None = None  # as its last files had it

    @property
    def may_query(self) -> bool:
        """Some services bill each read, so a collection that nobody uses costs none."""
        return not self.automatic or now() < self.used_at + _IN_USE_S


@dataclass(frozen=True)
class Upstream:
    """What every mirror is kept from."""

    ledger: Ledger
    link: Link
    catalog: Catalog
    senders: Senders
    workers: Workers
    live: Live
    kept: Kept
    copying: set[str] = field(default_factory=set)

    def collection(self, lane: str) -> Collection:
        """Raises `Inexact` for one that cannot be mirrored."""
        if (collection := self.catalog.collections.get(lane)) is None:
            raise Vanished
        require_plain(collection)
        return collection

    def identity_of(self, collection: Collection) -> str:
        state, journal = self.ledger.state, getattr(self.ledger.journal, "identity", "")
        origin = journal, state.target, state.target_since, collection.id
        return f"{origin!r} {collection.schema.fingerprint}"

    def require_source(self, source: str, collection: Collection) -> None:
        """`source` is the identity of the collection that a mirror's rows are of."""
        if (identity := self.identity_of(collection)) != source:
            only_its_schema = identity.rpartition(" ")[0] == source.rpartition(" ")[0]
            raise Replaced if only_its_schema and collection.id else Vanished

    def require_room(self, more_bytes: int = 0) -> None:
        """A mirror gives way well before the journal would have to refuse a write."""
        kept_free = self.live.settings.journal.min_free * 2 + _SPARE_BYTES
        if self.ledger.journal.free_bytes() < kept_free + more_bytes:
            raise NoRoom("it would leave less disk than twice [journal] min_free")


class Upkeep:
    """Raises `Inexact`, `Replaced`, `NoRoom` and the store's errors, which all end the mirror."""

    def __init__(
        self, follower: Follower, upstream: Upstream, usage: Usage, changed: Signal, *, copy: bool
    ) -> None:
        """With `copy`, a copy is due whatever the age of the rows."""
        self._follower, self._upstream, self._usage = follower, upstream, usage
        self._changed, self._clock = changed, upstream.ledger.journal.clock
        self._lane = follower.collection.lane
        age_s = self._clock() - (follower.header.copied_at or 0)
        self._copy_wanted = copy or age_s < 0  # the clock was set back, so the age is unknown
        self._copied_at = now() - max(age_s, 0)  # by a clock that is never set back
        self._copy_at = self._retry_at = self._scan_at = self._count_at = self._counted_at = -inf
        self._apply_at, self._traffic, self._failures = -inf, 0, 0
        self._save_at = now() + _SAVE_POSITION_S
        self.has_conflict = self.is_judging = False
        self.delay: str | None = None  # why a fetch that is due has not happened

    def try_again(self) -> None:
        self._retry_at, self._failures = -inf, 0

    def age_s(self) -> float | None:
        """Since the start of the latest whole copy: what other hosts wrote later may be missing."""
        copied_at = self._follower.header.copied_at
        return copied_at and round(max(self._clock() - copied_at, now() - self._copied_at), 3)

    def save_soon(self) -> None:
        self._save_at = -inf

    def has_to_save(self) -> bool:
        unsaved = self._follower.header.applied < self._upstream.ledger.last
        return self._follower.behind or (unsaved and now() >= self._save_at)

    async def follow(self, *, may_lag: bool = False) -> None:
        """Check that the mirror may go on, apply what has settled, and judge what was seen.

        With `may_lag` it gives way while writes are coming in or draining, since the journal has
        what it still lacks.
        """
        follower, upstream, more = self._follower, self._upstream, True
        counters = upstream.ledger.state.counters
        traffic, self._traffic = self._traffic, counters.accepted + counters.delivered
        may_lag &= self._traffic > traffic
        while more:
            follower.require_sound()
            upstream.require_source(
                follower.header.source, now_known := upstream.collection(self._lane)
            )
            follower.collection = follower.lookout.collection = now_known
            self._require_size(follower.header.rows, follower.size)
            upstream.require_room()
            rests = may_lag and now() < self._apply_at and follower.lag < _AUTOMATIC_ROWS
            if more := self.has_to_save() and not rests:
                began = now()
                more = await follower.catch_up()
                self._apply_at = now() + (now() - began) * _AUTOMATIC_REST
                self._save_at = now() + _SAVE_POSITION_S
            if not more:
                await self._judge_sightings()
            self._changed.fire()

    def _require_size(self, rows: int, size: int) -> None:
        settings, automatic = self._upstream.live.settings.mirror, self._usage.automatic
        if rows > settings.max_rows:
            raise Inexact(
                f"the collection has over {settings.max_rows:,} rows; raise [mirror] max_rows"
            )
        if automatic and rows > _AUTOMATIC_ROWS:
            raise Inexact(
                f"the collection has over {_AUTOMATIC_ROWS:,} rows; name it in [mirror] collections"
            )
        if automatic and size > settings.max_size:
            raise Inexact("the collection is larger than [mirror] max_size; raise that, or name it")
        if automatic and self._usage.must_make_way:
            raise NoRoom("it made way for mirrors that were used later; raise [mirror] max_size")

    async def _judge_sightings(self) -> None:
        follower, lookout, began = self._follower, self._follower.lookout, now()
        verdict = Verdict(other_writer=self.has_conflict)
        if lookout.is_due(applied := follower.header.applied) or self.has_conflict:
            sightings, self.has_conflict, self.is_judging = [*lookout.due(applied)], False, True
            if follower.whole:
                judge = partial(lookout.judge, sightings, verdict, may_scan=began >= self._scan_at)
                await follower.read(judge)
            if verdict.scanned:
                self._scan_at = now() + (now() - began) * _AUTOMATIC_REST
            if verdict.recount:
                self._count_at = self._counted_at = -inf
            if verdict.other_writer:
                await self._note_other_writer(verdict.outdated)
            self.is_judging = False

    async def _note_other_writer(self, outdated: set[Key]) -> None:
        def note(store: Store) -> None:
            store.header.shared_at = self._clock()
            store.header.outdate(outdated)

        if self._follower.header.shared_at is None:
            log.info("another writer is changing the collection", collection=self._lane)
            self._copy_wanted |= self._usage.automatic
        await self._follower.change(note)

    @property
    def has_to_judge(self) -> bool:
        is_due = self._follower.lookout.is_due(self._follower.header.applied)
        return is_due or self.has_conflict or self.is_judging

    def refresh_s(self) -> float:
        is_alone = self._usage.automatic and self._follower.header.shared_at is None
        return self._upstream.live.settings.mirror.refresh or (_DAY_S if is_alone else _HOUR_S)

    async def fetch_if_due(self) -> None:
        follower, upstream, usage = self._follower, self._upstream, self._usage
        old = self._copy_wanted or (self.age_s() or 0) >= self.refresh_s()
        copy = (old or not follower.whole) and now() >= self._copy_at and usage.may_query
        count = follower.exact and usage.used_at > self._counted_at and now() >= self._count_at
        is_due = copy or follower.header.doubts or (count and usage.may_query)
        if not (is_due and upstream.link.up and now() >= self._retry_at):
            return
        if not follower.collection.loaded or follower.collection.released:
            self.delay = f"the collection is not {'wholly ' * follower.collection.loaded}loaded"
            return
        try:
            self.delay = None
            await self._copier().resolve_doubts()
            copy &= len(upstream.copying) < _COPIES_AT_ONCE
            if count and (not copy or self._is_needed_as_it_is()):  # a copy counts too
                await self._count()
            if copy:
                await self._copy()
            self._failures = 0
        except WritesAreWaiting:
            self.delay = "its rows are kept as they are, to check waiting writes for conflicts"
        except Fault as fault:
            self._failures += 1
            rest_s = backoff_s(self._failures, FIRST_BACKOFF_S, LONGEST_BACKOFF_S, 1)
            self._retry_at = now() + rest_s
            self.delay = f"Milvus does not give its rows: {fault.reason[:200]}"

    def _is_needed_as_it_is(self) -> bool:
        """Taking in another writer's change would hide it from the check for conflicts."""
        upstream = self._upstream
        if self._follower.whole and upstream.live.settings.drain.conflicts == "keep":
            with suppress(Damaged):
                return upstream.senders.of(self._lane).has_waited(timeouts.UNDER_WAY_S)
        return False

    def _require_no_wait(self) -> None:
        if self._is_needed_as_it_is():
            raise WritesAreWaiting

    def _copier(self) -> Copier:
        link, senders, workers = self._upstream.link, self._upstream.senders, self._upstream.workers
        fetcher = Fetcher(self._follower.collection, link, senders, workers)
        return Copier(self._follower, fetcher, link, self._require_no_wait)

    async def _count(self) -> int:
        follower, began, since = self._follower, now(), self._follower.header.applied
        was_exact = follower.exact
        rows = await self._copier().count()
        self._counted_at = began
        self._count_at = now() + max(_COUNT_EVERY_S, (now() - began) * _AUTOMATIC_REST)
        if was_exact:
            follower.lookout.note(Sighting(since, follower.tried, Count(rows)))
        return rows

    async def _copy(self) -> None:
        follower, upstream, began, started_at = self._follower, self._upstream, now(), self._clock()
        self._require_no_wait()
        upstream.copying.add(self._lane)
        try:
            await unless_away(upstream.link, partial(upstream.catalog.refresh, self._lane))
            await self.follow()
            rows = await self._count()
            await self.follow()
            # With no ids to tell by, an empty collection may be a new one of the same name.
            is_settled = follower.exact and follower.tried <= follower.header.applied
            if is_settled and follower.header.rows and not (rows or follower.collection.id):
                raise Vanished
            dims = sum(dense.dim for dense in searchable(follower.collection.schema).values())
            self._require_size(rows, rows * 4 * dims)
            upstream.require_room(max(rows - follower.header.rows, 0) * 4 * dims)
            await self._copier().copy_all(started_at, self.follow)
        finally:
            upstream.copying.discard(self._lane)
        self._copied_at = began
        await self.follow()
        if started_at - (follower.header.shared_at or inf) > _DAY_S:
            await follower.change(lambda store: setattr(store.header, "shared_at", None))
        rest = _AUTOMATIC_REST if self._usage.automatic else _NAMED_REST
        self._copy_wanted, self._copy_at = False, now() + (now() - began) * rest
        log.info("mirror copied", collection=self._lane, rows=follower.header.rows)
