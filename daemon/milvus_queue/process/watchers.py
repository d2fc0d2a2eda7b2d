"""Noticing changes to the config file and the segments. Events are hints; a timer backs them."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

import structlog
from watchfiles import Change, awatch

from milvus_queue.core.errors import QueueError
from milvus_queue.core.settings import BadSetting
from milvus_queue.process.settings import Sources, differences
from milvus_queue.service import Queue
from milvus_queue.store.maintenance import Maintenance
from roll_journal import JournalError

log = structlog.get_logger()

RECHECK_S = 5.0


async def hints(directory: Path, stop: asyncio.Event, *, poll: bool = False) -> AsyncIterator[None]:
    """Yields when something in `directory` may have changed, and now and then regardless."""
    while not stop.is_set():
        # A watch needs the directory to exist, and inotify instances can run out.
        with suppress(OSError, RuntimeError):
            async for _ in awatch(
                directory,
                watch_filter=(lambda change, _: change != Change.modified) if poll else None,
                stop_event=stop,
                recursive=False,
                debounce=500,
                rust_timeout=int(RECHECK_S * 1000),
                yield_on_timeout=True,
                force_polling=poll or None,
                poll_delay_ms=1000,
            ):
                yield
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), RECHECK_S)
            return
        yield


async def watch_settings(queue: Queue, sources: Sources, stop: asyncio.Event) -> None:
    """The file's directory is watched, since editors replace a file rather than change it."""
    if sources.file is None:
        return
    live, on_file = queue.live, queue.live.settings
    async for _ in hints(sources.file.parent, stop):
        try:
            loaded = sources.load()
        except BadSetting as error:
            if live.error != str(error):
                log.error("the config file was not applied; the old values stay", reason=str(error))
            live.error = str(error)
            continue
        live.error = None
        if loaded != on_file:
            on_file, live.settings = loaded, live.settings.with_live_values_of(loaded)
            queue.reconfigure()
            log.info(
                "the config file was applied", needs_restart=differences(live.settings, loaded)
            )


async def watch_segments(maintenance: Maintenance, stop: asyncio.Event) -> None:
    """This one polls: inotify would wake a thread for every page of every commit."""
    directory = maintenance.journal().directory / "segments"
    seen = None
    with suppress(QueueError):  # the committer has reported it
        await maintenance.trim()  # of what was pruned while the daemon was stopped
    async for _ in hints(directory, stop, poll=True):
        version = directory.stat().st_mtime_ns if directory.exists() else 0
        if version != seen:
            try:
                await maintenance.rescan()
                seen = version
            except (JournalError, OSError, QueueError) as error:
                log.error("cannot check the segments", reason=str(error))
