"""Threads for the work of local reads, which would otherwise hold up every caller's writes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_THREADS = 4


class Workers:
    """They are apart from the loop's default pool, so that a commit never queues behind a scan."""

    def __init__(self, *, threads: bool = True) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "reads") if threads else None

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
