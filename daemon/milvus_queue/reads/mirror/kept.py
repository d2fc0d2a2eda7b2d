"""Mirrors whose collections have vanished from Milvus. Each may be the last copy of its rows.

A kept mirror answers no read. It is there for `reinject --from-mirror`, and goes after seven days,
or sooner if the disk runs short. A name has one: of two, the one with more rows stays.
"""

import asyncio
import shutil
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog

from milvus_queue.concurrency.workers import Workers
from milvus_queue.core.errors import InvalidRequest
from milvus_queue.core.ops import Key
from milvus_queue.milvus.filters.matcher import Filter
from milvus_queue.milvus.proto import milvus
from milvus_queue.milvus.schema import Schema
from milvus_queue.reads.mirror.store import FAILURES, Store
from roll_journal import files

log = structlog.get_logger()

T = TypeVar("T")

FOLDER = "kept"
KEEP_S = 7 * 86_400.0
_MOST = 256
_LABEL = "label"


class Label(msgspec.Struct):
    """Stands beside a mirror's files, and says all that is needed to open them."""

    lane: str
    id: int  # the collection's; 0 if the server has none
    described: bytes  # the collection's DescribeCollectionResponse
    rows: int = 0
    kept_at: float = 0

    def save(self, directory: Path) -> None:
        with files.replacing(directory / _LABEL) as file:
            file.write(msgspec.msgpack.encode(self))

    @classmethod
    def load(cls, directory: Path) -> "Label":
        return msgspec.msgpack.decode((directory / _LABEL).read_bytes(), type=cls)

    def open(self, directory: Path) -> Store:
        store = Store(
            directory, Schema(milvus.DescribeCollectionResponse.FromString(self.described))
        )
        try:
            store.verify()
        except BaseException:
            store.close()
            raise
        return store


class Kept:
    def __init__(self, folder: Path, workers: Workers, clock: Callable[[], float]) -> None:
        self._folder, self._workers, self._clock = folder, workers, clock
        self.labels: dict[str, Label] = {}  # by lane
        self._directories: dict[str, Path] = {}
        self._open: dict[str, Store] = {}  # while one is being read, page by page
        self._lock = asyncio.Lock()

    async def _run(self, work: Callable[[], T]) -> T:
        async with self._lock:
            return await self._workers.run(work)

    async def resume(self) -> None:
        for directory in sorted(self._folder.glob("*")):
            try:
                self._add(Label.load(directory), directory)
            except FAILURES:
                await self._run(partial(shutil.rmtree, directory, ignore_errors=True))

    def _add(self, label: Label, directory: Path) -> None:
        # Replaced whole, since a status report may be reading it from another thread.
        self.labels = self.labels | {label.lane: label}
        self._directories[label.lane] = directory

    async def keep(self, directory: Path) -> None:
        """Takes the closed files of a mirror, if they are worth keeping, and removes the rest."""

        def keep() -> None:
            with suppress(*FAILURES):
                label = Label.load(directory)
                with closing(label.open(directory)) as store:
                    label.rows, label.kept_at = store.header.rows, self._clock()
                if label.rows > getattr(self.labels.get(label.lane), "rows", 0):
                    self._remove(label.lane)
                    label.save(directory)
                    files.make_directory(self._folder)
                    self._add(label, directory.rename(self._folder / directory.name))
                    files.sync(self._folder)
                    log.warning(
                        "a collection has vanished from Milvus, and its mirror is kept for seven "
                        "days; see `milvus-queue reinject --from-mirror`",
                        collection=label.lane,
                        rows=label.rows,
                    )
            shutil.rmtree(directory, ignore_errors=True)

        await self._run(keep)

    async def expire(self, why_unwanted: Callable[[Label], str | None]) -> None:
        for label in sorted(self.labels.values(), key=lambda label: label.kept_at):
            if self._clock() > label.kept_at + KEEP_S:
                await self.remove(label.lane, "seven days have passed")
            elif len(self.labels) > _MOST:
                await self.remove(label.lane, f"{_MOST} newer ones are kept")
            elif why := why_unwanted(label):
                await self.remove(label.lane, why)

    async def remove(self, lane: str, why: str) -> None:
        if lane in self.labels:
            await self._run(partial(self._remove, lane))
            log.warning("a kept mirror was removed", collection=lane, reason=why)

    def _remove(self, lane: str) -> None:
        self._close(lane)
        self.labels = {name: label for name, label in self.labels.items() if name != lane}
        if directory := self._directories.pop(lane, None):
            shutil.rmtree(directory, ignore_errors=True)

    def _close(self, lane: str) -> None:
        if store := self._open.pop(lane, None):
            store.close()

    async def read(self, lane: str, work: Callable[[Store], T]) -> T:
        def on_the_store() -> T:
            if lane not in self._open:
                for other in [*self._open]:
                    self._close(other)
                self._open[lane] = self.labels[lane].open(self._directories[lane])
            self._open[lane].require_untouched()
            return work(self._open[lane])

        try:
            return await self._run(on_the_store)
        except (*FAILURES, KeyError) as error:
            raise InvalidRequest(f"the kept mirror of {lane} cannot be read: {error}") from None

    async def erase(self, lane: str, keys: list[Key], filter: str) -> None:
        def erase(store: Store) -> None:
            read = Filter(filter, store.schema, lenient=True)
            rows = [row for _, row in store.scan(read, ordered=False)] if filter else []
            with store.changing() as header:
                store.remove([*keys, *(r.key for r in rows if read.matches(r.row) is not False)])
                header.resolve(keys)
            store.scrub()
            self.labels[lane].rows = header.rows
            self.labels[lane].save(self._directories[lane])

        try:
            if lane in self.labels:
                await self.read(lane, erase)
        except InvalidRequest as error:
            await self.remove(lane, f"rows had to be erased from it, and {error}")
