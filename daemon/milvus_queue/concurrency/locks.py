"""Locks on names, of which one holder may take several."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from milvus_queue.concurrency.signals import Signal


class NameLocks:
    """A holder joins the queue of each of its names in one step, and goes on when it is first in
    them all. So every queue has its holders in the same order, and they cannot deadlock.
    """

    def __init__(self, on_release: Callable[[str], None]) -> None:
        self._queues: dict[str, list[Signal]] = {}
        self._on_release = on_release

    def __contains__(self, name: str) -> bool:
        """Whether someone holds the name, or waits for it."""
        return name in self._queues

    def __bool__(self) -> bool:
        return bool(self._queues)

    @asynccontextmanager
    async def holding(self, names: Iterable[str]) -> AsyncIterator[None]:
        holder, queues = Signal(), {name: self._queues.setdefault(name, []) for name in names}
        for queue in queues.values():
            queue.append(holder)
        try:
            await holder.until(lambda: all(queue[0] is holder for queue in queues.values()))
            yield
        finally:
            for name, queue in queues.items():
                queue.remove(holder)
                if queue:
                    queue[0].fire()
                else:
                    del self._queues[name]
            for name in queues:
                self._on_release(name)
