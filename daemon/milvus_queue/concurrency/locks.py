"""Locks on names, of which one holder may take several."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from itertools import takewhile

from milvus_queue.concurrency.signals import Signal


class NameLocks:
    """A holder joins the queue of each of its names in one step, and goes on when it is at the
    front of them all. So every queue has its holders in the same order, and they cannot deadlock.
    """

    def __init__(self, on_release: Callable[[str], None] = lambda name: None) -> None:
        self._queues: dict[str, list[Signal]] = {}
        self._sharers: set[Signal] = set()
        self._on_release = on_release

    def __contains__(self, name: str) -> bool:
        """Whether someone holds the name, or waits for it."""
        return name in self._queues

    def __bool__(self) -> bool:
        return bool(self._queues)

    @asynccontextmanager
    async def holding(self, names: Iterable[str], *, shared: bool = False) -> AsyncIterator[None]:
        """Holders that are `shared`, and next to each other in a queue, go on together."""
        holder, queues = Signal(), {name: self._queues.setdefault(name, []) for name in names}
        if shared:
            self._sharers.add(holder)
        for queue in queues.values():
            queue.append(holder)
        try:
            await holder.until(lambda: all(holder in self._front(q) for q in queues.values()))
            yield
        finally:
            self._sharers.discard(holder)
            for name, queue in queues.items():
                queue.remove(holder)
                for following in self._front(queue):
                    following.fire()
                if not queue:
                    del self._queues[name]
            for name in queues:
                self._on_release(name)

    def _front(self, queue: list[Signal]) -> list[Signal]:
        return [*takewhile(self._sharers.__contains__, queue)] or queue[:1]
