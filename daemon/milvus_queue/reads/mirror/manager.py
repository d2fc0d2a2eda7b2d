"""Every mirror: which collections have one, where its files are, and what the rest may ask."""

import asyncio
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import structlog
from xxhash import xxh3_64_hexdigest

from milvus_queue.concurrency.signals import Signal
from milvus_queue.core import records, timeouts
from milvus_queue.core.state import Settled
from milvus_queue.milvus.faults import Fault
from milvus_queue.reads.mirror.mirror import TICK_S, Mirror
from milvus_queue.reads.mirror.store import MirrorDamaged, Store
from milvus_queue.reads.mirror.upkeep import Upstream

log = structlog.get_logger()

FOLDER = "mirror"
_CATCH_UP_S = 2.0


def directory_of(journal_directory: Path, lane: str) -> Path:
    """Deleting it while the daemon is stopped is always safe."""
    readable = lane.replace("/", ".")[:100]
    return journal_directory / FOLDER / f"{readable}-{xxh3_64_hexdigest(lane.encode())}"


class Mirrors:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._root: Path | None = getattr(upstream.ledger.journal, "directory", None)
        self._running: dict[str, tuple[Mirror, asyncio.Task[None]]] = {}
        self._changing = asyncio.Lock()  # held to start or stop a mirror
        self._wake, self._reconfigured = Signal(), False
        upstream.ledger.state.observe(self._settled)
        upstream.ledger.effects.append(self._committed)
        upstream.link.watchers.append(self._link_changed)

    def of(self, name: str) -> Mirror | None:
        running = self._running.get(self._upstream.catalog.real(name))
        return running[0] if running else None

    def status(self) -> dict[str, dict[str, Any]]:
        return {lane: mirror.status() for lane, (mirror, _) in sorted(self._running.items())}

    def _settled(self, settled: Settled) -> None:
        if (running := self._running.get(settled.lane)) and running[0].follower:
            running[0].follower.note(settled)

    def _committed(self, first: int, heads: Sequence[records.Head | None]) -> None:
        for head in heads if self._running else ():
            for lane in (head.lane, head.into) if isinstance(head, records.Move) else ():
                if (running := self._running.get(lane)) and running[0].follower:
                    running[0].follower.note_rename()

    def _link_changed(self) -> None:
        for mirror, _ in self._running.values() if self._upstream.link.up else ():
            mirror.try_again()

    def reconfigure(self) -> None:
        self._reconfigured = True
        self._wake.fire()
        for mirror, _ in self._running.values():
            mirror.try_again()

    def _is_wanted(self, lane: str) -> bool:
        patterns, catalog = self._upstream.live.settings.mirror.collections, self._upstream.catalog
        return lane in catalog.collections and any(map(patterns.match, catalog.names_of(lane)))

    async def run(self) -> None:
        live = self._upstream.live
        if self._root is None:
            if live.settings.mirror.collections:
                log.warning("no collection is mirrored, since the journal is kept in memory")
            return
        try:
            await self._reconcile(self._root, remove_strays=True)
            while True:
                period_s = TICK_S if live.settings.mirror.collections else inf
                await self._wake.until(lambda: self._reconfigured, period_s)
                self._reconfigured = False
                await self._reconcile(self._root, remove_strays=False)
        finally:
            await asyncio.gather(*map(self._stop, [*self._running]))

    async def _reconcile(self, root: Path, *, remove_strays: bool) -> None:
        upstream = self._upstream
        async with self._changing:
            known = (
                upstream.catalog.collections if upstream.live.settings.mirror.collections else ()
            )
            wanted = set(filter(self._is_wanted, known))
            for lane in wanted - self._running.keys():
                self._start(root, lane)
            for lane in self._running.keys() - wanted:
                await (await self._stop(lane)).discard()
            kept = {directory_of(root, lane) for lane in wanted if remove_strays}
            for stray in set((root / FOLDER).glob("*")) - kept if remove_strays else ():
                await upstream.workers.run(partial(shutil.rmtree, stray, ignore_errors=True))

    def _start(self, root: Path, lane: str, empty_at: int | None = None) -> Mirror:
        mirror = Mirror(lane, directory_of(root, lane), self._upstream, empty_at)
        self._running[lane] = mirror, asyncio.create_task(mirror.run())
        return mirror

    async def _stop(self, lane: str) -> Mirror:
        mirror, task = self._running.pop(lane)
        task.cancel()
        await asyncio.wait([task])
        return mirror

    async def _rebuild(self, lane: str, empty_at: int | None = None) -> Mirror | None:
        async with self._changing:
            if lane in self._running:
                await (await self._stop(lane)).discard()
            wanted = self._root and self._is_wanted(lane)
            return self._start(self._root, lane, empty_at) if self._root and wanted else None

    async def created(self, lane: str, seq: int) -> None:
        """A call that arrived after record `seq` has created a collection that was not known.

        It cannot be read until it is loaded, so its mirror starts out empty instead of waiting.
        Creating a collection that exists succeeds too, hence the look at its size.
        """
        upstream = self._upstream
        if not self._is_wanted(lane) or upstream.senders.of(lane).behind(seq):
            return
        with suppress(Fault):
            request = upstream.catalog.collections[lane].request("GetCollectionStatistics")
            reply = await upstream.link.call(
                "GetCollectionStatistics", request, timeouts.VALIDATION_WAIT_S
            )
            is_empty = any((pair.key, pair.value) == ("row_count", "0") for pair in reply.stats)
            if is_empty and (mirror := await self._rebuild(lane, seq)):
                await mirror.caught_up(_CATCH_UP_S)

    async def scrub(self, name: str) -> None:
        """Leave in the mirror's files no byte of a row that a settled write deleted or replaced."""
        if mirror := self.of(name):
            with suppress(MirrorDamaged):
                if (follower := await mirror.caught_up(_CATCH_UP_S)) and follower.exact:
                    await follower.read(Store.scrub)
                    return
            await self._rebuild(mirror.lane)

    async def finish(self) -> None:
        """Save each mirror's position, so that the next start need not read the journal."""
        await asyncio.gather(*(mirror.save(_CATCH_UP_S) for mirror, _ in self._running.values()))
