"""Having Lite open each collection once, before anything else is asked of it.

Lite opens a collection on first use, with no lock. Two first calls at once each get a copy of
their own, and the writes made to one of those are lost.
"""

import asyncio
from collections.abc import Awaitable, Callable

from grpc import StatusCode

from milvus_queue.milvus.faults import Fault, Outcome

OPEN_TIMEOUT_S = 120.0


class Opener:
    def __init__(self, describe: Callable[[str], Awaitable[object]]) -> None:
        self._describe = describe
        self._open: set[str] = set()
        self._opening: dict[str, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()  # one for all, since two names can be of one collection

    def forget(self) -> None:
        """Lite may have restarted, or closed a collection."""
        self._open = set()

    async def wait_for(self, lane: str, timeout_s: float | None) -> None:
        """The opening outlives a caller that gives up, since Lite goes on with it too."""
        if lane in self._open:
            return
        if lane not in self._opening:
            self._opening[lane] = asyncio.create_task(self._open_alone(lane))
        done, _ = await asyncio.wait([self._opening[lane]], timeout=timeout_s)
        if not done:
            why = f"Milvus Lite is still opening {lane}"
            raise Fault(Outcome.UNREACHABLE, why, code=StatusCode.UNAVAILABLE, unapplied=True)

    async def _open_alone(self, lane: str) -> None:
        try:
            async with self._turn:
                opened = self._open  # an answer from before a `forget` proves nothing
                await self._describe(lane)
                opened.add(lane)
        except Fault:
            pass  # the call that is waiting will meet the same fault
        finally:
            del self._opening[lane]
