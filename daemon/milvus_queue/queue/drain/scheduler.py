"""Deciding which lanes send, and when; and waiting for them."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

from milvus_queue.milvus.consistency import Delivered
from milvus_queue.milvus.faults import Fault
from milvus_queue.queue.drain.passes import STUCK_S, Courier
from milvus_queue.queue.keeper import LOOKUP_TIMEOUT_S
from milvus_queue.queue.parts import Parts
from milvus_queue.signals import IDLE_WAKE_S

# A lane that keeps up rests between passes, so that a trickle is sent in batches. The rest grows
# with the number of lanes, so that together they cost no more than one does.
LINGER_S, _LONGEST_LINGER_S = 0.02, 2.0
_PASS_SLACK_S = 60.0


class Drain:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self.started_at = parts.now()
        self.couriers: dict[str, Courier] = {}
        self.active: set[str] = set()
        self.delivered: dict[str, Delivered] = {}
        self.stopping = False
        self._noticed = False
        self._attempt: asyncio.Task[dict[str, Any]] | None = None
        parts.ledger.effects.append(self._notice)

    def _notice(self) -> None:
        """Commits can come by the thousand each second; the lanes look at most once a linger."""
        if not self._noticed:
            self._noticed = True
            asyncio.get_running_loop().call_later(LINGER_S, self._look)

    def _look(self) -> None:
        self._noticed = False
        self._parts.changed.fire()

    def courier(self, lane: str) -> Courier:
        if lane not in self.couriers:
            self.couriers[lane] = Courier(self._parts, lane, self.delivered, self.started_at)
        return self.couriers[lane]

    async def run(self) -> None:
        parts = self._parts
        seen = None
        async with asyncio.TaskGroup() as passes:
            while True:
                parts.heartbeat.expect("drain", IDLE_WAKE_S + _PASS_SLACK_S)
                if parts.link.up and seen != (now := (parts.link.returns, parts.catalog.reloading)):
                    seen = now
                    await self._milvus_is_back()
                else:
                    await parts.changed.wait(self._start_passes(passes))

    async def _milvus_is_back(self) -> None:
        parts = self._parts
        # A name taken on trust in the outage may be an alias, whose writes must keep their place.
        for lane in [lane for lane in parts.state.lanes if not parts.catalog.known(lane)]:
            parts.heartbeat.expect("drain", _PASS_SLACK_S)
            with suppress(Fault):
                if parts.link.up:
                    await parts.catalog.describe(lane, LOOKUP_TIMEOUT_S)
        self.retry_now()

    def retry_now(self) -> None:
        """Something has changed, so a lane that was stuck is worth trying and waiting for."""
        for courier in self.couriers.values():
            courier.make_due()
            courier.stuck_at = self._parts.now() + STUCK_S
        self._parts.changed.fire()

    def _start_passes(self, passes: asyncio.TaskGroup) -> float:
        """Start what is due, longest waiting first. Returns how long until more may be."""
        parts, now = self._parts, self._parts.now()
        for lane in self.couriers.keys() - parts.state.lanes.keys() - self.active:
            if (
                self.couriers[lane].due_at <= now
                and parts.catalog.real(lane) not in parts.sending.users
            ):
                del self.couriers[lane]
        wake_at = now + IDLE_WAKE_S
        for courier in sorted(map(self.courier, parts.state.lanes), key=attrgetter("due_at")):
            if len(self.active) >= parts.live.now.drain.concurrency:
                break
            if courier.due_at > now:  # and so is every one after it
                return min(wake_at, courier.due_at) - now
            if (due_at := self._due_at(courier)) > now:
                wake_at = min(wake_at, due_at)
            else:
                self.active.add(courier.lane)
                passes.create_task(self._pass(courier))
        return wake_at - now

    def _due_at(self, courier: Courier) -> float:
        parts = self._parts
        busy = (
            courier.lane in self.active or parts.catalog.real(courier.lane) in parts.sending.users
        )
        return float("inf") if busy or self.stopping else max(courier.due_at, courier.allowed_at())

    async def _pass(self, courier: Courier) -> None:
        parts = self._parts
        try:
            async with parts.turn(courier.lane) as turn:
                parts.heartbeat.expect(courier.part, 5 * parts.timeout_s + _PASS_SLACK_S)
                if not self.stopping:
                    await courier.make_pass(
                        turn, min(LINGER_S * len(self.couriers), _LONGEST_LINGER_S)
                    )
        finally:
            parts.heartbeat.rest(courier.part)
            self.active.discard(courier.lane)

    # Waiting

    def hurry(self, lanes: Iterable[str]) -> None:
        """Someone is waiting, so do not linger. A lane that is backing off still does."""
        for courier in map(self.courier, lanes):
            if not courier.hurried:  # else each new waiter would wake all the earlier ones
                courier.hurried = True
                if not courier.failures:
                    courier.make_due()
                self._parts.changed.fire()

    def behind(self, lanes: Iterable[str], seq: int) -> list[str]:
        """Those of `lanes` in which a write up to `seq` is pending."""
        first = self._parts.state.first_pending
        return [lane for lane in lanes if (first(lane) or seq + 1) <= seq]

    def is_stuck(self, lane: str) -> bool:
        courier, parts = self.courier(lane), self._parts
        failing = courier.fault is not None and parts.now() > courier.stuck_at
        return parts.link.away or parts.is_paused(lane) or failing

    async def catch_up(self, lanes: list[str], timeout_s: float) -> bool:
        """Wait for the writes acknowledged so far, for only as long as that looks possible."""
        seq = self._parts.ledger.last
        if lanes := self.behind(lanes, seq):
            self.hurry(lanes)

            def decided() -> bool:
                behind = self.behind(lanes, seq)
                return not behind or any(map(self.is_stuck, behind))

            await self._parts.changed.until(decided, timeout_s)
        return not self.behind(lanes, seq)

    @asynccontextmanager
    async def quiet_turn(self, lane: str, timeout_s: float) -> AsyncIterator[bool]:
        """The collection's turn to send, and whether it came with no earlier call able to land."""
        parts = self._parts
        deadline = parts.now() + timeout_s

        def quiet() -> bool:
            lanes = (parts.state.lanes[name] for name in parts.lanes_of(lane))
            return not any(one.late or one.flight for one in lanes)

        while True:
            async with parts.sending.take(parts.catalog.real(lane)):
                if quiet() or parts.link.away or parts.is_paused(lane) or parts.now() >= deadline:
                    yield quiet()
                    return
            await parts.changed.until(lambda: quiet() or parts.link.away, min(timeout_s, 1))

    async def attempt(self, timeout_s: float) -> dict[str, Any]:
        """Try every lane now, and report. A second caller joins the first."""
        if self._attempt is None or self._attempt.done():
            self._attempt = asyncio.create_task(self._try_now(timeout_s))
        return await asyncio.shield(self._attempt)

    async def _try_now(self, timeout_s: float) -> dict[str, Any]:
        parts = self._parts
        link, state = parts.link, parts.state
        before, seq, probes = replace(state.counters), parts.ledger.last, link.probes
        lanes = list(state.lanes)
        passes = {lane: self.courier(lane).passes for lane in lanes}
        link.probe_even_if_open()
        self.retry_now()

        def stalled(lane: str) -> bool:
            courier = self.courier(lane)
            tried = (
                courier.passes > passes[lane] and courier.failures and not parts.catalog.reloading
            )
            return parts.is_paused(lane) or courier.gives_way() or bool(tried and link.up)

        def result() -> str | None:
            if not (behind := self.behind(lanes, seq)):
                return "drained"
            if link.probes > probes and link.circuit.state == "open":
                return "circuit-open"
            return "no-progress" if all(map(stalled, behind)) else None

        await parts.changed.until(result, timeout_s)
        succeeded, failed, dead, count = (
            getattr(state.counters, name) - getattr(before, name)
            for name in ("delivered", "failed", "dead", "passes")
        )
        return {
            "result": result() or "timeout",
            "attempted": succeeded + failed + dead,
            "succeeded": succeeded,
            "failed": failed,
            "dead": dead,
            "passes": count,
            "pending": state.pending,
        }
