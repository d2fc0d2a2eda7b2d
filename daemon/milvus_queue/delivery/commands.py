"""Waiting for delivery, and an operator's say over it: wait, flush, drain, pause and clear."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import structlog

from milvus_queue.concurrency.signals import now
from milvus_queue.core import records
from milvus_queue.core.answers import WriteState
from milvus_queue.core.errors import Overloaded
from milvus_queue.delivery.sender import Sender
from milvus_queue.delivery.senders import Senders
from milvus_queue.milvus.catalog import Catalog
from milvus_queue.milvus.link import Link
from milvus_queue.store.committer import Committer
from milvus_queue.store.ledger import Ledger

log = structlog.get_logger()

_UNKNOWN = "this daemon's journal did not issue the receipt, so it cannot know the write's fate"
_LOOK_AT_THE_CIRCUIT_S = 0.1


class Commands:
    def __init__(
        self, ledger: Ledger, committer: Committer, link: Link, catalog: Catalog, senders: Senders
    ) -> None:
        self._ledger, self._state, self._committer = ledger, ledger.state, committer
        self._link, self._catalog, self._senders = link, catalog, senders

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
            return state.past.home(*state.latest(lane, seq)[-1])

        await self._senders.until(home, lambda _: state.fate(lane, seq)[0] != "pending", timeout_s)
        return state.fate(lane, seq)

    async def flush(self, timeout_s: float, only: str | None = None) -> list[str]:
        """Wait for every write so far, or one collection's. Returns the lanes still behind."""
        seq, deadline = self._ledger.last, now() + timeout_s
        names = self._catalog.names_of(only) if only else None
        for sender in self._senders.with_work():
            sender.hurry()
        # Writes under an alias move to their collection's lane, so the lanes are listed afresh.
        while (lanes := self._behind(seq, names)) and now() < deadline:
            for lane in lanes:
                name = partial(str, lane)
                await self._senders.until(
                    name, lambda sender: not sender.behind(seq), deadline - now()
                )
        return lanes

    def _behind(self, seq: int, lanes: Iterable[str] | None = None) -> list[str]:
        """The lanes in which a write up to `seq` is pending."""
        first = self._state.first_pending
        return [name for name in lanes or self._state.lanes if (first(name) or inf) <= seq]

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

        while untried := [o for o in map(self._senders.of, self._behind(seq)) if not tried(o)]:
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
            "result": stuck if self._behind(seq) else "drained",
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
        await self._committer.submit([(records.pause(name, paused), b"") for name in names])
        log.info("delivery paused" if paused else "delivery resumed", collection=real or "all")
        for sender in [self._senders.of(lane)] if lane else self._senders.all():
            sender.retry_now()
            if paused and sender.sending:
                async with sender.turn():
                    pass

    @asynccontextmanager
    async def gate_closed(self, name: str) -> AsyncIterator[str]:
        """Keep others' writes out of a collection, for a command. Gives the collection's lane."""
        if (sender := self._senders.of(name)).closed:
            raise Overloaded(
                f"{sender.lane} is already held by another command; try again when it ends"
            )
        async with sender.gate_closed():
            await self._committer.sync()
            yield sender.lane

    async def clear(self, lane: str | None) -> dict[str, int]:
        """Give up what is pending now. Returns the rows cleared in each lane."""
        last, cleared = self._ledger.last, {}
        while names := [n for n in self._behind(last) if self._is_named(n, lane)]:
            for name in names:
                sender = self._senders.of(name)
                async with sender.turn():
                    await self._committer.sync()
                    if (pending := sender.lanes().get(name)) and self._behind(last, [name]):
                        span = pending.span(0, last)
                        seqs, rows = pending.seqs[span], sum(pending.sizes[span])
                        await self._committer.record(records.clear(name, last))
                        self._ledger.release(seqs)
                        cleared[name] = rows
                        log.warning("pending writes cleared", collection=name, rows=rows)
        return cleared

    def _is_named(self, name: str, wanted: str | None) -> bool:
        return wanted is None or self._catalog.real(name) == self._catalog.real(wanted)
