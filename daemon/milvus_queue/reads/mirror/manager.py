"""Every mirror: which collections have one, where its files are, and what the rest may ask."""

import asyncio
import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import structlog
from xxhash import xxh3_64_hexdigest

from milvus_queue.concurrency.signals import Signal, now
from milvus_queue.concurrency.tasks import to_the_end
from milvus_queue.core import records, timeouts
from milvus_queue.core.errors import InvalidRequest
from milvus_queue.core.ops import DEFAULT_PARTITION, Key, Row
from milvus_queue.core.settings import Patterns
from milvus_queue.core.state import Settled
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.faults import Fault
from milvus_queue.reads.mirror.kept import Label
from milvus_queue.reads.mirror.mirror import TICK_S, Mirror, status
from milvus_queue.reads.mirror.store import MirrorDamaged, Store
from milvus_queue.reads.mirror.upkeep import NoRoom, Upstream, Usage

log = structlog.get_logger()

FOLDER = "mirror"
_CATCH_UP_S = 2.0
_LONG_AGO_S = 1e12  # puts a time by the wall clock before any by the event loop's
_KEPT_MARGIN_BYTES = 64 << 20  # so that kept mirrors give way before those that answer
MOST_AUTOMATIC = 256  # each has open files, and a task
_CROWDED_OUT = (
    f"{MOST_AUTOMATIC} other automatic mirrors are in use; name it in [mirror] collections"
)


def directory_of(journal_directory: Path, lane: str) -> Path:
    """Deleting it while the daemon is stopped is always safe."""
    readable = lane.replace("/", ".")[:100]
    return journal_directory / FOLDER / f"{readable}-{xxh3_64_hexdigest(lane.encode())}"


class Mirrors:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream, self.kept = upstream, upstream.kept
        self.used: set[str] = set()  # the collections that callers have used, since the start
        self._root: Path | None = getattr(upstream.ledger.journal, "directory", None)
        self._running: dict[str, tuple[Mirror, asyncio.Task[None]]] = {}
        self._unmirrored: set[str] = set()  # names that were used, and have no mirror yet
        self._crowded_out: set[str] = set()
        self._changing = asyncio.Lock()  # held to start or stop a mirror
        self._wake = Signal()
        self.reconfigure()
        upstream.ledger.state.observe(self._settled)
        upstream.ledger.effects.append(self._committed)
        upstream.link.watchers.append(self._link_changed)

    def of(self, name: str) -> Mirror | None:
        running = self._running.get(self._upstream.catalog.real(name))
        return running[0] if running else None

    def status(self) -> dict[str, dict[str, Any]]:
        found = {lane: status("off", _CROWDED_OUT) for lane in self._crowded_out}
        found |= {lane: mirror.status() for lane, (mirror, _) in self._running.items()}
        return dict(sorted(found.items()))

    def unmatched(self) -> list[str]:
        """The names in the settings that match no collection, once Milvus has listed them."""
        catalog, names = self._upstream.catalog, self._named
        lanes = [*self._running, *catalog.aliases, *catalog.collections] if names else []
        unmatched = [name for name in names if not any(map(Patterns([name]).match, lanes))]
        return unmatched if catalog.databases else []

    def note_use(self, name: str) -> Mirror | None:
        """A caller has read, written or loaded the collection. Gives its mirror, if it has one."""
        if mirror := self.of(name):
            mirror.note_use()
        elif known := self._upstream.catalog.known(name):
            self.used.add(known.lane)
            if self._root and self._is_automatic:
                self._unmirrored.add(name)
                self._wake.fire()
        return mirror

    def _settled(self, settled: Settled) -> None:
        if running := self._running.get(settled.lane):
            running[0].note_settled(settled)
        elif settled.sent:
            self.note_use(settled.lane)

    def _committed(self, first: int, heads: Sequence[records.Head | None]) -> None:
        used = ""
        for head in heads:
            if isinstance(head, records.Queued):
                if head.lane != used:
                    self.note_use(used := head.lane)
            elif isinstance(head, records.Move):
                for running in filter(None, map(self._running.get, (head.lane, head.into))):
                    if running[0].follower:
                        running[0].follower.note_rename()

    async def has_whole(self, collection: Collection) -> bool:
        mirror = self.of(collection.lane)
        return bool(mirror and mirror.has_rows and await mirror.caught_up(timeouts.RECOVERY_S))

    async def differing(
        self, collection: Collection, keys: Sequence[Key], rows: dict[Key, Row]
    ) -> dict[Key, Row | None]:
        mirror = self.of(collection.lane)
        with suppress(MirrorDamaged):
            if keys and mirror and (follower := await mirror.caught_up(timeouts.RECOVERY_S)):
                return await follower.read(partial(follower.differing, keys, rows))
        return {}

    async def outdate(self, collection: Collection, keys: set[Key]) -> None:
        with suppress(MirrorDamaged):
            if (mirror := self.of(collection.lane)) and mirror.follower:
                await mirror.follower.change(lambda store: store.header.outdate(keys))
                # A later fetch could take in a change that the next check must see.
                await mirror.is_exact_within(_CATCH_UP_S)

    def _link_changed(self) -> None:
        for mirror, _ in self._running.values() if self._upstream.link.up else ():
            mirror.try_again()

    def reconfigure(self) -> None:
        settings = self._upstream.live.settings.mirror
        self._named, self._is_automatic = settings.named, settings.automatic
        self._reconfigured = True
        self._wake.fire()
        for mirror, _ in self._running.values():
            mirror.try_again()

    def _is_named(self, lane: str) -> bool:
        return any(map(self._named.match, self._upstream.catalog.names_of(lane)))

    async def run(self) -> None:
        if self._root is None:
            if self._named:
                log.warning("no collection is mirrored, since the journal is kept in memory")
            return
        try:
            await self._resume(self._root)
            due_at = -inf
            while True:
                # This looks at every mirror, so it must not happen for each new collection.
                if self._reconfigured or now() >= due_at:
                    self._reconfigured, due_at = False, now() + TICK_S
                    await self._reconcile(self._root)
                    await self.kept.expire(self._why_unwanted)
                await self._start_used(self._root)
                has_any = self._named or self._running or self.kept.labels
                await self._wake.until(
                    lambda: self._reconfigured or self._unmirrored - self._crowded_out,
                    due_at - now() if has_any else inf,
                )
        finally:
            await asyncio.gather(*map(self._stop, [*self._running]))

    def _why_unwanted(self, kept: Label) -> str | None:
        if (name := self._upstream.catalog.cached_name_of(kept.id)) not in (None, kept.lane):
            return f"its collection was only renamed, to {name}"
        try:
            self._upstream.require_room(_KEPT_MARGIN_BYTES)
        except NoRoom as why:
            return str(why)
        return None if self._named or self._is_automatic else "mirrors are turned off"

    async def _resume(self, root: Path) -> None:
        """Start the mirrors that have files, and set aside the files that no collection has."""
        await self.kept.resume()
        upstream, strays = self._upstream, set((root / FOLDER).glob("*"))
        for lane in upstream.catalog.collections if strays else ():
            directory, automatic = directory_of(root, lane), not self._is_named(lane)
            if directory in strays and (self._is_automatic or not automatic):
                strays.remove(directory)
                # Which was used last is not saved, but the latest change is near enough.
                changed_at = max((path.stat().st_mtime for path in directory.glob("*")), default=0)
                self._start(root, lane, Usage(automatic, changed_at - _LONG_AGO_S))
        unwanted = {directory_of(root, lane) for lane in upstream.catalog.collections if strays}
        for stray in strays:
            if stray in unwanted:
                await upstream.workers.run(partial(shutil.rmtree, stray, ignore_errors=True))
            else:
                await self.kept.keep(stray)

    async def _reconcile(self, root: Path) -> None:
        catalog = self._upstream.catalog
        async with self._changing:
            named = set(filter(self._is_named, catalog.collections if self._named else ()))
            for lane in named - self._running.keys():
                self._start(root, lane, Usage(automatic=False))
            for lane, (mirror, _) in [*self._running.items()]:
                mirror.usage.automatic = lane not in named
                if lane not in catalog.collections:
                    await self._remove(lane, may_be_last_copy=True)
                elif not (lane in named or self._is_automatic):
                    await self._remove(lane)
            self._crowded_out &= catalog.collections.keys() if self._is_automatic else set()
            self._keep_within_size()

    async def _start_used(self, root: Path) -> None:
        async with self._changing:
            names, self._unmirrored = self._unmirrored, set()
            known = filter(None, map(self._upstream.catalog.known, names))
            if self._is_automatic and (lanes := {collection.lane for collection in known}):
                await self._start_automatic(root, lanes)

    def _automatic(self) -> list[Mirror]:
        """The one that has gone unused longest comes first."""
        mirrors = (mirror for mirror, _ in self._running.values() if mirror.usage.automatic)
        return sorted(mirrors, key=lambda mirror: mirror.usage.used_at)

    async def _start_automatic(
        self, root: Path, lanes: set[str], empty_at: int | None = None
    ) -> None:
        """At the limit only an idle mirror makes way, or busy ones would push each other out."""
        others = self._automatic()
        room, idle = MOST_AUTOMATIC - len(others), [m for m in others if not m.usage.may_query]
        for lane in sorted(lanes - self._running.keys()):
            if room <= 0 and idle:
                room += 1
                await self._remove(idle.pop(0).lane)
            if room > 0:
                room -= 1
                self._start(root, lane, Usage(automatic=True, used_at=now()), empty_at)
            else:
                self._crowded_out.add(lane)

    def _keep_within_size(self) -> None:
        most = self._upstream.live.settings.mirror.max_size
        sizes = {m: m.follower.size for m in self._automatic() if m.follower}
        excess = sum(size for size in sizes.values() if size <= most) - most
        for mirror, size in sizes.items():
            if excess > 0 and size <= most:  # one that is too large by itself turns itself off
                excess -= size
                mirror.make_way()

    def _start(self, root: Path, lane: str, usage: Usage, empty_at: int | None = None) -> None:
        mirror = Mirror(lane, directory_of(root, lane), self._upstream, usage, empty_at)
        self._running[lane] = mirror, asyncio.create_task(mirror.run())
        self._crowded_out.discard(lane)

    async def _remove(self, lane: str, *, may_be_last_copy: bool = False) -> None:
        async def stop_and_discard() -> None:
            await (await self._stop(lane)).discard(may_be_last_copy=may_be_last_copy)

        if running := self._running.get(lane):
            if may_be_last_copy:
                await running[0].save(_CATCH_UP_S)
            await to_the_end(stop_and_discard())  # or files could be left that nothing knows of

    async def _stop(self, lane: str) -> Mirror:
        mirror, task = self._running.pop(lane)
        task.cancel()
        await asyncio.wait([task])
        return mirror

    async def rebuild(self, lane: str, empty_at: int | None = None) -> Mirror | None:
        """Start the collection's mirror afresh. If Milvus has no rows, the old one is kept."""
        async with self._changing:
            old = self.of(lane)
            await self._remove(lane, may_be_last_copy=empty_at is not None)
            if self._root and lane in self._upstream.catalog.collections:
                if self._is_named(lane):
                    self._start(self._root, lane, Usage(automatic=False), empty_at)
                elif self._is_automatic:
                    await self._start_automatic(self._root, {lane}, empty_at)
                self._reconfigured = True
                self._wake.fire()
            if (new := self.of(lane)) and old and empty_at is None:
                new.usage.shared_at = old.usage.shared_at
            return new

    async def created(self, lane: str, seq: int, arrived_at: float) -> None:
        """A call that arrived after record `seq` has created a collection that was not known.

        It cannot be read until it is loaded, so its mirror starts out empty instead of waiting.
        """
        upstream = self._upstream
        is_wanted = self._root and (self._is_automatic or self._is_named(lane))
        collection = upstream.catalog.collections.get(lane)
        if is_wanted and collection and not upstream.senders.of(lane).behind(seq):
            with suppress(Fault):
                is_new = await self._is_new(collection, arrived_at)
                if is_new and (mirror := await self.rebuild(lane, seq)):
                    await mirror.caught_up(_CATCH_UP_S)

    async def _is_new(self, collection: Collection, since: float) -> bool:
        """Creating a collection that exists succeeds too. Raises `Fault`.

        Full Milvus's statistics leave out rows that are not flushed, so its age counts as well.
        """
        link, method = self._upstream.link, "GetCollectionStatistics"
        reply = await link.call(method, collection.request(method), timeouts.VALIDATION_WAIT_S)
        if not any((pair.key, pair.value) == ("row_count", "0") for pair in reply.stats):
            return False
        created_s = collection.described.created_utc_timestamp / 1000
        clock_s = created_s and collection.id and await link.clock_s()
        return not clock_s or clock_s - created_s <= now() - since + timeouts.UNDER_WAY_S

    async def page(self, name: str, after: Key | None) -> dict[str, Any]:
        """Rows for a refill, from the kept mirror if there is one. Raises `InvalidRequest`."""

        def page(store: Store) -> dict[str, Any]:
            header, schema, rows = store.header, store.schema, store.page(after)
            by_partition = defaultdict(list)
            for _, row, partition in rows:
                written = {name: row[name] for name in row if name not in schema.outputs}
                by_partition["" if partition == DEFAULT_PARTITION else partition].append(written)
            about = {"is_whole": header.complete and not header.doubts, "vectors": schema.vectors}
            return about | {"rows": dict(by_partition), "last": rows[-1].key if rows else None}

        if name in self.kept.labels:
            return await self.kept.read(name, page)
        if self._upstream.senders.of(name).pending:
            raise InvalidRequest(f"the mirror of {name} lacks its pending writes; `drain` first")
        with suppress(MirrorDamaged):
            if (mirror := self.of(name)) and (follower := await mirror.caught_up(_CATCH_UP_S)):
                return await follower.read(page)
        raise InvalidRequest(f"{name} has no mirror; `milvus-queue status` lists those there are")

    async def scrub(self, names: list[str], keys: list[Key], filter: str) -> None:
        """Leave in the mirror's files no byte of a row that a settled write deleted or replaced.

        Nor of one that matches `filter` here, and that another writer has changed since.
        `names` are the collection's own, and then those that it had before.
        """
        catalog = self._upstream.catalog
        if self._root and self._running:  # the rows may also be in the mirror of an earlier name
            with suppress(Fault):
                await catalog.list_names()
                await catalog.refresh_each(sorted(catalog.unlisted & self._running.keys()))
            await self._reconcile(self._root)
        if (mirror := self.of(names[0])) and not await self._scrubbed(mirror, filter):
            await self.rebuild(mirror.lane)
        # A mirror under another name may be of this collection still.
        its_id = known.id if (known := catalog.known(names[0])) else 0
        for lane, (other, _) in [*self._running.items()]:
            if lane != names[0] and (lane in names or 0 != its_id == other.collection_id):
                await self.rebuild(lane)
        await self.kept.expire(self._why_unwanted)
        for name in names:
            await self.kept.erase(name, keys, filter)

    async def _scrubbed(self, mirror: Mirror, filter: str) -> bool:
        with suppress(MirrorDamaged):
            if follower := await mirror.caught_up(_CATCH_UP_S):
                await follower.outdate_matching(filter)
                if await mirror.is_exact_within(_CATCH_UP_S):
                    await follower.read(Store.scrub)
                    return True
        return False

    async def finish(self) -> None:
        """Save each mirror's position, so that the next start need not read the journal."""
        await asyncio.gather(*(mirror.save(_CATCH_UP_S) for mirror, _ in self._running.values()))
