"""Keeping apart the calls that Milvus Lite cannot take side by side. It has no locks of its own.

- Lite opens a collection on first use. Two first calls at once each get a copy of their own, and
  the writes made to one of those are lost. So the daemon opens each collection first, alone.
- While Lite moves its newest rows from memory to a file, a read misses them and a write can be
  lost. A Flush does that, and so does any write that finds the memory full. So reads of a
  collection share its lock, and a call that can change it has the lock alone.
- While Lite drops, renames or truncates a collection, even a call that only describes it can open
  it again, and leave a folder that blocks its name. So calls that read no rows share a second lock,
  on the collection's files, and those three have that one alone too.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from grpc import StatusCode

from milvus_queue.concurrency.locks import NameLocks
from milvus_queue.milvus import methods
from milvus_queue.milvus.faults import Fault, Outcome

OPEN_TIMEOUT_S = 120.0
_READ_ROWS = methods.READS | methods.STATISTICS
_CLOSE_FILES = frozenset({"DropCollection", "RenameCollection", "TruncateCollection"})


class Locks:
    def __init__(self, describe: Callable[[str], Awaitable[object]]) -> None:
        self._describe = describe
        self.real: Callable[[str], str] = lambda lane: lane  # gives an alias's collection
        self._locks = NameLocks()
        self._open: set[str] = set()
        self._opening: dict[str, asyncio.Task[None]] = {}
        self._opening_lock = asyncio.Lock()  # one for all, since two names can be of one collection

    def forget_opened(self) -> None:
        """Lite may have restarted, or closed a collection."""
        self._open = set()

    @asynccontextmanager
    async def holding(
        self, method: str, lanes: Sequence[str], timeout_s: float | None
    ) -> AsyncIterator[None]:
        """Make one call inside this. Raises `Fault` if it could not start in time."""
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(timeout_s):
                    for lane in lanes:
                        await self._opened(lane)
                    await held.enter_async_context(self._locked(method, lanes))
            except TimeoutError:
                why = f"Milvus Lite is busy with an earlier call to {lanes[0]}"
                code = StatusCode.UNAVAILABLE
                raise Fault(Outcome.UNREACHABLE, why, code=code, unapplied=True) from None
            yield

    def _locked(self, method: str, lanes: Sequence[str]) -> AbstractAsyncContextManager[None]:
        rows = [*map(self.real, lanes)]
        files = [f"files of {name}" for name in rows]
        if methods.is_read_only(method):
            return self._locks.holding(rows if method in _READ_ROWS else files, shared=True)
        return self._locks.holding(rows + files if method in _CLOSE_FILES else rows)

    async def _opened(self, lane: str) -> None:
        """The opening outlives a caller that gives up, since Lite goes on with it too."""
        if lane not in self._open:
            if lane not in self._opening:
                self._opening[lane] = asyncio.create_task(self._open_alone(lane))
            await asyncio.wait([self._opening[lane]])

    async def _open_alone(self, lane: str) -> None:
        try:
            async with self._locked("DescribeCollection", [lane]), self._opening_lock:
                opened = self._open  # an answer from before `forget_opened` proves nothing
                await self._describe(lane)
                opened.add(lane)
        except Fault:
            pass  # the call that is waiting will meet the same fault
        finally:
            del self._opening[lane]
