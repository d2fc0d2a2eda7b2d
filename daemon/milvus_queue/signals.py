"""Waiting for a condition, taking turns, and noticing what has stopped."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

IDLE_WAKE_S = 15.0


class Signal:
    """Fired when something has changed; each waiter then looks for itself."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(min(timeout_s, IDLE_WAKE_S)):
                await self._event.wait()
        except TimeoutError:
            pass

    async def until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        now = asyncio.get_running_loop().time
        deadline = now() + timeout_s
        while not condition():
            if now() >= deadline:
                return False
            await self.wait(max(deadline - now(), 0.001))
        return True


class Turns:
    """A fair lock for each name, which exists only while someone holds it or waits."""

    def __init__(self, on_release: Callable[[], None]) -> None:
        self._locks: dict[str, asyncio.Lock] = {}
        self._on_release = on_release
        self.users: Counter[str] = Counter()

    @asynccontextmanager
    async def take(self, name: str) -> AsyncIterator[None]:
        lock = self._locks.setdefault(name, asyncio.Lock())
        self.users[name] += 1
        try:
            async with lock:
                yield
        finally:
            self.users[name] -= 1
            if not self.users[name]:
                del self.users[name], self._locks[name]
            self._on_release()


class Heartbeat:
    """Each part promises when it will next be heard from. A broken promise fails liveness."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._promises: dict[str, float] = {}

    def expect(self, part: str, within_s: float) -> None:
        self._promises[part] = self._now() + within_s

    def rest(self, part: str) -> None:
        self._promises.pop(part, None)

    def overdue(self) -> list[str]:
        """Safe to call from another thread."""
        now = self._now()
        return [part for part, due in self._promises.copy().items() if due < now]
