"""Keeps the catalog fresh and on disk, and loads again what was loaded before an outage."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog

from milvus_queue.milvus.catalog import Collection
from milvus_queue.milvus.faults import Fault, Outcome
from milvus_queue.milvus.proto import common
from milvus_queue.queue.parts import Parts

log = structlog.get_logger()

LOOKUP_TIMEOUT_S = 2.0
LOAD_TIMEOUT_S = 120.0
SWEEP_S = 30.0
SWEEP_S_PER_COLLECTION = 0.5  # so that a large Milvus is asked no more often than a small one


class Keeper:
    def __init__(self, parts: Parts, store: Callable[[bytes], Awaitable[None]]) -> None:
        self._parts, self._store = parts, store
        self._saving = asyncio.Lock()
        self._saved = b""
        self._sweep_wanted = False

    async def look_up(self, lane: str) -> Collection:
        """Ask Milvus about one collection now, and keep the answer. Raises `Fault`."""
        catalog, link = self._parts.catalog, self._parts.link
        if not await link.worth_calling():
            raise Fault(Outcome.UNREACHABLE, link.reason)
        before = catalog.summary(lane)
        try:
            return await catalog.refresh(lane, LOOKUP_TIMEOUT_S)
        finally:
            if catalog.summary(lane) != before:
                await self.save()

    def sweep_soon(self) -> None:
        self._sweep_wanted = True
        self._parts.changed.fire()

    async def save(self) -> None:
        async with self._saving:
            dumped = self._parts.catalog.dump(self._parts.state.target)
            if dumped != self._saved:
                try:
                    await self._store(dumped)
                    self._saved = dumped
                except OSError as error:
                    log.warning("the catalog could not be saved; check the disk", reason=str(error))

    async def run(self) -> None:
        parts = self._parts
        link, catalog = parts.link, parts.catalog
        returns = 0

        def wanted() -> bool:
            return link.up and (catalog.reloading or link.returns != returns or self._sweep_wanted)

        while True:
            pause_s = max(SWEEP_S, SWEEP_S_PER_COLLECTION * len(catalog.collections))
            await parts.changed.until(wanted, pause_s)
            if not link.up:
                continue
            returns, self._sweep_wanted = link.returns, False
            try:
                if catalog.reloading:
                    await self._reload()
                    catalog.reloading = not link.up or link.returns != returns
                    parts.changed.fire()
                await catalog.sweep(parts.timeout_s)
            except Fault:
                self._sweep_wanted = True
                await asyncio.sleep(1)
            await self.save()

    async def _reload(self) -> None:
        """Lite comes back with every collection released, and most clients never load again."""
        parts = self._parts
        for collection in [c for c in parts.catalog.collections.values() if c.loaded]:
            try:
                request = collection.request("GetLoadState")
                found = await parts.link.call("GetLoadState", request, parts.timeout_s)
                if found.state == common.LoadStateNotLoad and collection.loaded:
                    async with parts.sending.take(collection.lane):
                        request = collection.request("LoadCollection")
                        await parts.link.call("LoadCollection", request, LOAD_TIMEOUT_S)
                    log.info("collection loaded again", collection=collection.lane)
            except Fault as fault:
                if fault.transport:
                    raise
                log.warning("cannot load again", collection=collection.lane, reason=fault.reason)

    async def changed_in_milvus(self, lanes: list[str]) -> None:
        """A call through the port has changed these collections, or may have."""
        catalog = self._parts.catalog
        catalog.outdate()
        for lane in lanes:
            with suppress(Fault):
                if not self._parts.link.away:
                    await catalog.refresh(lane, LOOKUP_TIMEOUT_S)
        await self.save()
