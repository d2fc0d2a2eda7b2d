"""Keeps the catalog fresh and on disk, and has a forgetful server load its collections again."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf

import structlog

from milvus_queue.concurrency.signals import now
from milvus_queue.concurrency.tasks import SharedLookup
from milvus_queue.core import timeouts
from milvus_queue.milvus.away import answer_within, unless_away
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.collection import Collection
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.link import Link
from milvus_queue.milvus.proto import common

log = structlog.get_logger()

LOAD_TIMEOUT_S = 120.0
SWEEP_S = 30.0
SWEEP_S_PER_COLLECTION = 0.5  # so that a large Milvus is asked no more often than a small one
# Lite counts every row to describe an index, and other callers wait meanwhile. So a slow sweep is
# followed by a rest this many times as long, up to a limit.
_REST_RATIO, _LONGEST_REST_S = 100, 600.0
# Saving writes the whole catalog. A small one is saved at every change, and a large one at most
# once in a time that grows with its size, so that learning n collections does not cost n squared.
_SMALL, _SAVE_S_PER_COLLECTION = 200, 0.002

RunAlone = Callable[[list[str], Callable[[], Awaitable[None]]], Awaitable[None]]
"""Runs a job while nothing else is sent to these collections."""


@dataclass(eq=False)
class Refresher:
    _link: Link
    _catalog: Catalog
    _run_alone: RunAlone
    _target: str  # names the Milvus that the catalog is of
    _store: Callable[[bytes], Awaitable[None]]

    def __post_init__(self) -> None:
        self._saving = asyncio.Lock()
        self._saved, self._saved_at, self._unsaved = b"", -inf, False
        self._sweep_wanted = False
        self._quick = SharedLookup(partial(self._refresh, quick=True))
        self._thorough = SharedLookup(partial(self._refresh, quick=False))
        self._catalog.watchers.append(self._name_changed)

    def _name_changed(self, lane: str) -> None:
        self._unsaved = True
        self._link.changed.fire()

    async def look_up(self, lane: str, wait_s: float = inf) -> Collection:
        """Ask Milvus about one collection now, and keep the answer. Raises `Fault`.

        Past `wait_s` the caller goes on without the answer, which is still kept when it comes.
        """
        return await answer_within(wait_s, self._quick(lane))

    async def _refresh(self, lane: str, *, quick: bool) -> Collection:
        if not await self._link.worth_calling():
            raise Fault(Outcome.UNREACHABLE, self._link.reason)
        before = self._catalog.summary(lane)
        try:
            return await unless_away(self._link, partial(self._catalog.refresh, lane, quick=quick))
        finally:
            if self._catalog.summary(lane) != before:
                await self.save()

    async def look_again(self, lanes: list[str]) -> None:
        """Learn what a call through the port has made of these collections."""
        for lane in lanes:
            with suppress(Fault):
                await answer_within(timeouts.VALIDATION_WAIT_S, self._thorough(lane))
        await self.save()

    def sweep_soon(self) -> None:
        self._sweep_wanted = True
        self._link.changed.fire()

    async def save(self, *, at_once: bool = False) -> None:
        self._unsaved = True
        if not (at_once or self._save_is_due()):
            return
        async with self._saving:
            self._unsaved, self._saved_at = False, now()
            dumped = self._catalog.dump(self._target)
            if dumped != self._saved:
                try:
                    await self._store(dumped)
                    self._saved = dumped
                except OSError as error:
                    log.warning("the catalog could not be saved; check the disk", reason=str(error))

    async def finish(self) -> None:
        if self._unsaved:
            await self.save(at_once=True)

    def _save_is_due(self) -> bool:
        size = len(self._catalog.collections)
        rested = now() >= self._saved_at + size * _SAVE_S_PER_COLLECTION
        return self._unsaved and (size <= _SMALL or rested)

    async def run(self) -> None:
        link, catalog = self._link, self._catalog
        returns, sweep_at = 0, inf

        def sweep_is_due() -> bool:
            return link.up and (link.returns != returns or self._sweep_wanted or now() >= sweep_at)

        while True:
            await link.changed.until(lambda: sweep_is_due() or self._save_is_due())
            if sweep_is_due():
                returns, self._sweep_wanted, took_s = link.returns, False, 0.0
                try:
                    listing = await catalog.list_names()
                    for lane in sorted(catalog.to_reload - catalog.unlisted):
                        await self.reload(lane)
                    # Only describing what is there says what the next sweep will cost.
                    began = now()
                    await catalog.refresh_listed(listing)
                    took_s = now() - began
                    await catalog.refresh_each(
                        sorted({*catalog.collections, *catalog.aliases} - listing.lanes)
                    )
                except Fault:
                    self._sweep_wanted = True
                    await asyncio.sleep(1)
                sweep_at = now() + self._rest_s(took_s)
            await self.save()

    def _rest_s(self, sweep_took_s: float) -> float:
        by_size = SWEEP_S_PER_COLLECTION * len(self._catalog.collections)
        return max(SWEEP_S, by_size, min(_REST_RATIO * sweep_took_s, _LONGEST_REST_S))

    async def reload(self, lane: str) -> None:
        """Load a collection that the server has released by restarting. Most clients never do.

        Raises `Fault` if Milvus gives no answer.
        """
        await self._run_alone([lane], partial(self._reload, lane))
        self._catalog.announce(lane)

    async def _reload(self, lane: str) -> None:
        link, catalog = self._link, self._catalog
        if lane not in catalog.to_reload:
            return
        collection = catalog.collections[lane]
        try:
            request = collection.request("GetLoadState")
            found = await link.call("GetLoadState", request, link.timeout_s)
            if found.state == common.LoadStateNotLoad and collection.loaded:
                request = collection.request("LoadCollection")
                await link.call("LoadCollection", request, LOAD_TIMEOUT_S)
                log.info("collection loaded again", collection=lane)
        except Fault as fault:
            if fault.transport:
                raise
            log.warning("cannot load again", collection=lane, reason=fault.reason)
        catalog.to_reload.discard(lane)
