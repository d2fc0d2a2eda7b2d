"""What the queue's components share."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from milvus_queue.core.state import State
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.channel import Transport
from milvus_queue.milvus.link import Link
from milvus_queue.service.admission import Admission
from milvus_queue.service.committer import Committer
from milvus_queue.service.ledger import Ledger
from milvus_queue.service.settings import Live
from milvus_queue.service.signals import Heartbeat, Signal, Turns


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
        self.link = Link(transport, lambda: live.now.circuit.failures, self._link_changed, chance)
        self.catalog = Catalog(self.link)
        self.reads = Admission("reads", live.now)
        self.writes = Admission("writes", live.now)
        self.sending = Turns(self.changed.fire)  # one write in flight for each collection
        self.gates = Turns(self.changed.fire)  # while a lane's is taken, its intake waits

    @property
    def timeout_s(self) -> float:
        """The deadline of one call to Milvus."""
        return self.live.now.drain.timeout

    def lanes_of(self, lane: str) -> list[str]:
        """The lanes with work for a collection: its own, and that of any alias not seen in time."""
        real = self.catalog.real(lane)
        aliases = (alias for alias, target in self.catalog.aliases.items() if target == real)
        return [name for name in (real, *aliases) if name in self.state.lanes]

    def _link_changed(self) -> None:
        self.catalog.reloading |= self.link.away
        self.changed.fire()
