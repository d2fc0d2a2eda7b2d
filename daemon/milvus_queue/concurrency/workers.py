"""Threads for long work, which on the event loop would hold up every other caller."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class Workers:
    """Each kind of work has its own, so that a commit never queues behind a scan."""

    def __init__(self, name: str, threads: int) -> None:
        """With no threads, as in the simulation, work is done on the spot."""
        self._pool = ThreadPoolExecutor(threads, name) if threads else None

    async def run(self, work: Callable[[], T]) -> T:
        """A cancelled caller still waits for work that has begun, so its locks cover all of it."""
        if self._pool is None:
            return work()
        submitted = self._pool.submit(work)
        finished = asyncio.wrap_future(submitted)
        try:
            return await asyncio.shield(finished)
        except asyncio.CancelledError:
            if not submitted.cancel():
                with suppress(Exception):
                    await finished
            raise
