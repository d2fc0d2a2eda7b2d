"""Waiting for delivery, and an operator's say over it: wait, flush, drain, pause and clear."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

import structlog

from milvus_queue.concurrency.signals import now
from milvus_queue.core import records, timeouts
from milvus_queue.core.answers import WriteState
from milvus_queue.core.errors import Overloaded
from milvus_queue.delivery.gates import Gates
from milvus_queue.delivery.names import Names
from milvus_queue.delivery.sender import Sender
from milvus_queue.delivery.senders import Senders
from milvus_queue.milvus.away import answer_within
from milvus_queue.milvus.faults import Fault
from milvus_queue.store.committer import Committer

log = structlog.get_logger()

_UNKNOWN = "this daemon's journal did not issue the receipt, so it cannot know the write's fate"
_LOOK_AT_THE_CIRCUIT_S = 0.1


@dataclass(eq=False)
class Commands:
    _committer: Committer
    _senders: Senders
    _names: Names
    _gates: Gates

    def __post_init__(self) -> None:
        shared = self._senders.shared
        self._ledger, self._state = shared.ledger, shared.ledger.state
        self._link, self._catalog = shared.link, shared.catalog

    async def wait(
        self, lane: str, seq: int, timeout_s: float, journal: str | None = None
    ) -> tuple[WriteState, str | None]:
        """`journal` is the identity of the one that issued the receipt, if the caller knows it."""
        if (
            journal not in (None, self._ledger.journal.identity)
            or not 0 <= seq <= self._ledger.last
        ):
            return "unknown", _UNKNOWN
        state = self._state

        def home() -> str:
            holders = (state.lane_holding(*write) for write in state.latest(lane, seq))
            return next(filter(None, holders), lane)

        def is_settled(sender: Sender) -> bool:
            fate, _ = state.fate(lane, seq)
            return fate != "pending" and not (fate == "dead" and sender.retrying)

        await self._senders.until(home, is_settled, timeout_s)
        return state.fate(lane, seq)

    async def flush(self, timeout_s: float, only: str | None = None) -> list[str]:
        """Wait for every write so far, or one collection's. Returns those still behind."""
        seq, deadline = self._ledger.last, now() + timeout_s
        if only:
            await self._resolve_if_possible(only, timeout_s)
        for sender in self._senders.with_work():
            sender.hurry()
        # A lane can pass from one sender to another, so they are listed afresh.
        while (behind := self._senders_behind(seq, only)) and now() < deadline:
            for sender in behind:
                await sender.until(lambda one: not one.behind(seq), max(deadline - now(), 0))
        return [sender.lane for sender in behind]

    def _senders_behind(self, seq: int, only: str | None = None) -> list[Sender]:
        senders = [self._senders.of(only)] if only else self._senders.all()
        return [sender for sender in senders if sender.behind(seq)]

    async def _resolve_if_possible(self, name: str, timeout_s: float = inf) -> None:
        """With no answer from Milvus, the cache says which names are the collection's."""
        if self._link.up and self._names.needs_resolving(name):
            with suppress(Fault):
                wait_s = min(timeout_s, timeouts.VALIDATION_WAIT_S)
                await answer_within(wait_s, self._names.resolve(name))

    def _lanes_behind(self, seq: int, collection: str | None = None) -> list[str]:
        """The lanes, of one collection or of all, in which a write up to `seq` is pending."""
        names = self._catalog.names_of(collection) if collection else self._state.lanes
        return [name for name in names if (self._state.first_pending(name) or inf) <= seq]

    async def drain(self, timeout_s: float) -> dict[str, Any]:
        """Try to deliver every write acknowledged so far, now, and report."""
        state, link = self._state, self._link
        before, seq, probes = replace(state.counters), self._ledger.last, link.probes
        deadline = now() + timeout_s
        passes = {sender: sender.passes for sender in self._senders.with_work()}
        link.probe_now(even_if_open=True)
        self._senders.retry_now()

        def circuit_open() -> bool:
            return link.probes > probes and link.circuit.state == "open"

        def stalled(sender: Sender) -> bool:
            failed = sender.passes > passes.setdefault(sender, sender.passes) and sender.failures
            reloading = sender.lane in self._catalog.to_reload
            return sender.paused or bool(failed and link.up and not reloading)

        def tried(sender: Sender) -> bool:
            return not sender.behind(seq) or stalled(sender) or circuit_open()

        while untried := [o for o in self._senders_behind(seq) if not tried(o)]:
            for sender in untried:
                while not tried(sender) and now() < deadline:
                    await sender.until(tried, min(deadline - now(), _LOOK_AT_THE_CIRCUIT_S))
            if now() >= deadline:
                break
        stuck = "circuit-open" if circuit_open() else "timeout" if untried else "no-progress"
        succeeded, failed, dead, count = (
            getattr(state.counters, name) - getattr(before, name)
            for name in ("delivered", "failed", "dead", "passes")
        )
        return {
            "result": stuck if self._senders_behind(seq) else "drained",
            "attempted": succeeded + failed + dead,
            "succeeded": succeeded,
            "failed": failed,
            "dead": dead,
            "passes": count,
            "pending": state.pending,
        }

    async def pause(self, lane: str | None, paused: bool) -> None:
        """Once a pause has returned, no write to the collection is in flight."""
        real, *aliases = self._catalog.names_of(lane) if lane else [None]
        # An alias may have been paused under its own name, before it was known to be one.
        names = [real, *(name for name in aliases if name in self._state.pause_exceptions)]
        await self._committer.submit([(records.Pause(name, paused), b"") for name in names])
        log.info("delivery paused" if paused else "delivery resumed", collection=real or "all")
        for sender in [self._senders.of(lane)] if lane else self._senders.all():
            if paused and sender.sending:
                await self._senders.run([sender.lane, *sender.lanes()], self._committer.sync)

    @asynccontextmanager
    async def gate_closed(self, name: str) -> AsyncIterator[str]:
        """Keep others' writes out of a collection, for a command. Gives the collection's lane."""
        lane = self._catalog.real(name)
        if self._gates.keep_out(lane):
            raise Overloaded(f"{lane} is already held by another command; try again when it ends")
        async with self._gates.closed([lane]):
            await self._committer.sync()
            yield lane

    async def clear(self, collection: str | None) -> dict[str, int]:
        """Give up what is pending now. Returns the rows cleared from each collection."""
        last, cleared = self._ledger.last, Counter[str]()
        if collection:
            await self._resolve_if_possible(collection)
        while lanes := self._lanes_behind(last, collection):
            for lane in lanes:
                if rows := await self._senders.run([lane], partial(self._clear, lane, last)):
                    cleared[self._catalog.real(lane)] += rows
        return dict(cleared)

    async def _clear(self, name: str, last: int) -> int:
        await self._committer.sync()
        if (self._state.first_pending(name) or inf) > last:
            return 0
        lane = self._state.lanes[name]
        span = lane.span(0, last)
        seqs, rows = lane.seqs[span], sum(lane.sizes[span])
        await self._committer.record(records.Clear(name, last))
        self._ledger.release(seqs)
        log.warning("pending writes cleared", collection=name, rows=rows)
        return rows
