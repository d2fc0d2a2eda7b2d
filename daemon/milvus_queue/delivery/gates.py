"""Keeping new writes out of a collection while it is dropped, altered, refilled or retried."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager

from milvus_queue.concurrency.locks import NameLocks
from milvus_queue.concurrency.signals import Signal
from milvus_queue.core import timeouts
from milvus_queue.core.errors import Overloaded
from milvus_queue.milvus.catalog import Catalog


class Gates:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._opened = catalog, Signal()
        self._closed = NameLocks(lambda name: self._opened.fire())

    def closed(self, names: Iterable[str]) -> AbstractAsyncContextManager[None]:
        """Close these names, and the collections that they stand for."""
        return self._closed.holding(n for name in names for n in (name, self._catalog.real(name)))

    def keep_out(self, name: str, holder: str = "") -> bool:
        """Whether a write to `name` must wait. `holder` is the gate that its caller has closed."""
        if not self._closed or (real := self._catalog.real(name)) == holder:
            return False
        return name in self._closed or real in self._closed

    async def wait(self, name: str) -> None:
        if not await self._opened.until(lambda: not self.keep_out(name), timeouts.GATE_WAIT_S):
            raise Overloaded(
                f"{self._catalog.real(name)} takes no writes while it is being refilled, dropped "
                "or altered; try again shortly"
            )
