"""Finding a collection's sender by any of its names, and telling senders what has changed."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from math import inf
from weakref import WeakValueDictionary

from milvus_queue.concurrency.signals import now
from milvus_queue.core import records
from milvus_queue.delivery.sender import Sender
from milvus_queue.milvus.catalog import Catalog, Collection
from milvus_queue.milvus.link import Link
from milvus_queue.store.ledger import Ledger
from roll_journal import Commit


class Senders:
    def __init__(self, ledger: Ledger, catalog: Catalog, link: Link) -> None:
        self._state, self._catalog, self._link = ledger.state, catalog, link
        self._started_at, self._returns = now(), 0
        # Callers can name anything, so a sender lasts only while someone is using it. The senders of
        # real collections stay, since they remember the latest delivery.
        self._in_use: WeakValueDictionary[str, Sender] = WeakValueDictionary()
        self._kept: dict[str, Sender] = {}
        # Names that took writes or a pause while the catalog knew nothing of them.
        self._unresolved = dict.fromkeys((*self._state.lanes, *self._state.pause_exceptions))
        self.reschedule: Callable[[Sender], None] = lambda _: None
        ledger.effects.append(self._committed)
        link.watchers.append(self._link_changed)
        catalog.on_alias = self._alias_changed

    def of(self, name: str) -> Sender:
        """The sender of the collection that `name` stands for now."""
        return self.named(self._catalog.real(name))

    def named(self, lane: str) -> Sender:
        """The sender of this very name, even if it is an alias."""
        sender = self._kept.get(lane) or self._in_use.get(lane)
        if sender is None:
            sender = self._in_use[lane] = Sender(
                lane, self._state, self._catalog, self._link, self._started_at, self._reschedule
            )
        if lane in self._catalog.collections:
            self._kept[lane] = sender
        return sender

    def _reschedule(self, sender: Sender) -> None:
        self.reschedule(sender)

    def with_work(self) -> list[Sender]:
        return [*dict.fromkeys(map(self.of, self._state.lanes))]

    def all(self) -> list[Sender]:
        return [*dict.fromkeys((*self.with_work(), *self._in_use.values()))]

    def forget_the_dropped(self) -> None:
        self._kept = {
            lane: o for lane, o in self._kept.items() if lane in self._catalog.collections
        }

    def closed_to(self, name: str, holder: str = "") -> Sender | None:
        """The sender whose gate keeps out a write to `name`, unless the writer is its `holder`."""
        real = self._catalog.real(name)
        if real == holder:
            return None
        for lane in (name,) if name == real else (name, real):
            if (sender := self._kept.get(lane) or self._in_use.get(lane)) and sender.closed:
                return sender
        return None

    @asynccontextmanager
    async def gates_closed(self, names: Iterable[str]) -> AsyncIterator[None]:
        """Keep new writes out of these names, and out of the collections that they stand for."""
        async with AsyncExitStack() as gates:
            for lane in sorted({*(names := list(names)), *map(self._catalog.real, names)}):
                await gates.enter_async_context(self.named(lane).gate_closed())
            yield

    async def until(
        self,
        name: Callable[[], str],
        condition: Callable[[Sender], object],
        timeout_s: float = inf,
        *,
        urgent: bool = False,
    ) -> bool:
        """Wait on a collection's sender, and follow the name if it comes to stand for another.

        `urgent` is for a call that would not have had to wait without the queue.
        """
        deadline = now() + timeout_s

        def ends_the_wait(sender: Sender) -> object:
            return self.of(name()) is not sender or condition(sender)

        while not condition(sender := self.of(name())):
            if now() >= deadline:
                return False
            await sender.until(ends_the_wait, max(deadline - now(), 0.001), urgent=urgent)
        return True

    def is_pending(self, lane: str, seq: int) -> bool:
        return self._state.is_pending(lane, seq)

    def has_unresolved_names(self) -> bool:
        """Whether some name with writes or a pause may be an alias that the catalog lacks."""
        while self._unresolved:
            name = next(iter(self._unresolved))
            in_use = name in self._state.lanes or name in self._state.pause_exceptions
            if in_use and not self._catalog.known(name) and not self.named(name).missing:
                return True
            del self._unresolved[name]
        return False

    async def describe(self, lane: str, timeout_s: float) -> Collection:
        """Ask Milvus for the collection, and for any aliases whose writes must keep their place."""
        collection = await self._catalog.describe(lane, timeout_s)
        if self.has_unresolved_names():
            await self._catalog.learn_aliases(collection, timeout_s)
        return collection

    def _committed(self, commit: Commit) -> None:
        touched: dict[str, bool] = {}  # and whether it was by more than new writes
        for head in commit.heads:
            if head[0] == records.WRITE:
                touched.setdefault(head[1], False)
            elif head[0] == records.PAUSE and head[1] is None:
                self.retry_now()
            elif head[0] == records.MOVE:
                touched[head[1]] = touched[head[2]] = True
            elif head[0] in records.OF_A_LANE or head[0] == records.PAUSE:
                touched[head[1]] = True
        for lane, wakes_waiters in touched.items():
            if not self._catalog.known(lane):
                self._unresolved[lane] = None
            sender = self.of(lane)
            if wakes_waiters:
                sender.changed.fire()
            elif (self._state.first_pending(lane) or commit.first) < commit.first:
                continue  # more writes behind those that are pending change no phase
            self.reschedule(sender)

    def _alias_changed(self, alias: str, was: str | None) -> None:
        self._unresolved[alias] = None
        for lane in dict.fromkeys((alias, was or alias, self._catalog.real(alias))):
            self.named(lane).touch()

    def _link_changed(self) -> None:
        if self._link.away:
            self._catalog.expect_restart()
        if self._link.up and self._returns != self._link.returns:
            self._returns = self._link.returns
            self.retry_now()
        else:
            for sender in self.all():
                sender.touch()

    def retry_now(self) -> None:
        for sender in self.all():
            sender.retry_now()
