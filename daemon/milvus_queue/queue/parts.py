"""What the queue's components share."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext

from milvus_queue.core.settings import Live
from milvus_queue.core.state import State
from milvus_queue.milvus.catalog import Catalog, lane_if_valid
from milvus_queue.milvus.channel import Transport
from milvus_queue.milvus.link import Link
from milvus_queue.queue.admission import Admission
from milvus_queue.signals import Heartbeat, Signal, Turns
from milvus_queue.store.committer import Committer
from milvus_queue.store.ledger import Ledger


async def _nothing() -> None:
    pass


class Parts:
    def __init__(
        self,
        ledger: Ledger,
        transport: Transport,
        live: Live,
        *,
        chance: Callable[[], float] = random.random,
        threads: bool = True,
    ) -> None:
        self.ledger, self.live = ledger, live
        self.state: State = ledger.state
        # Makes durable what Milvus has acknowledged, for a Milvus that does not do so itself.
        self.sync_milvus: Callable[[], Awaitable[None]] = _nothing
        self.now = asyncio.get_running_loop().time
        self.changed = Signal()  # a lane, a turn, the catalog or the link
        self.heartbeat = Heartbeat(self.now)
        self.committer = Committer(ledger, self.heartbeat, threads=threads)
        self.link = Link(
            transport,
            lambda: live.now.circuit.failures,
            self._link_changed,
            chance,
            live.now.milvus.version,
        )
        self.catalog = Catalog(self.link)
        self.reads = Admission("reads", live.now)
        self.writes = Admission("writes", live.now)
        self.sending = Turns(self.changed.fire)  # one write in flight for each collection
        self.gates = Turns(self.changed.fire)  # while a lane's is taken, its intake waits

    @property
    def timeout_s(self) -> float:
        """The deadline of one call to Milvus."""
        return self.live.now.drain.timeout

    def names_of(self, lane: str) -> list[str]:
        """A collection's own name, and then its aliases, also those that only it has listed."""
        catalog = self.catalog
        real, collection = catalog.real(lane), catalog.known(lane)
        names = [real, *(alias for alias, target in catalog.aliases.items() if target == real)]
        if collection:
            listed = (lane_if_valid(collection.database, a) for a in collection.described.aliases)
            names += [alias for alias in listed if alias and not catalog.known(alias)]
        return names

    def lanes_of(self, lane: str) -> list[str]:
        """The lanes with work for a collection: its own, and that of any alias not seen in time."""
        return [name for name in self.names_of(lane) if name in self.state.lanes]

    def is_paused(self, lane: str) -> bool:
        """Pausing or resuming a collection under any of its names applies to them all."""
        exceptions = self.state.pause_exceptions
        excepted = bool(exceptions) and not exceptions.isdisjoint(self.names_of(lane))
        return self.state.all_paused != excepted

    @asynccontextmanager
    async def turn(self, lane: str) -> AsyncIterator[str]:
        """Shut out a lane's passes, and its collection's as far as that is known. Gives its name.

        The lane's own turn is taken too, since the catalog can change its mind about an alias.
        """
        async with self.sending.take(lane):
            real = self.catalog.real(lane)
            async with self.sending.take(real) if real != lane else nullcontext():
                yield real

    def _link_changed(self) -> None:
        self.catalog.reloading |= self.link.away
        self.changed.fire()
